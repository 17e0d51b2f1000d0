"""Name a revision: digest a set of objects, whatever their files and their order.

The name is 12 hex digits for the objects as the sources give them. If variables, labels or
overrides change them on every cluster, a dot and 6 digits for those follow.

It is shown and stored in the open, so it covers no secret. Otherwise it would confirm guesses.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from flotil.engine.masking.secret_fields import add_declared_secrets, map_scalars
from flotil.engine.model.bundle import Bundle
from flotil.engine.model.rendered import Rendered
from flotil.manifests import Json
from flotil.sources.model import LoadResult
from flotil.sources.work_tree import WorkTree, commit_of
from flotil.util.derivation import scalars
from flotil.util.masking import DerivedValue, Masker

_MIN_SUBSTRING_LENGTH = 4
# Charts put a checksum of their Secrets on a Pod template, to restart it when they change.
_CHECKSUM = re.compile(r"[0-9a-f]{32,128}")
_VARIABLE = re.compile(r"\$\{\W*([A-Za-z0-9_]+)")


def revision_of(loaded: LoadResult) -> str:
    values = [value for value in loaded.secrets if not isinstance(value, DerivedValue)]
    secrets = {*values, *map(_base64, values)} - {""}
    # A Secret's value may be in any object, but a decrypted value only in its source's objects.
    anywhere, from_sources = Masker(), Masker(loaded.secrets)
    add_declared_secrets(anywhere, [manifest.body for manifest in loaded.manifests])
    exposed = loaded.sensitive | loaded.templated
    contents = []
    for manifest in loaded.manifests:
        body = manifest.body
        if (body["apiVersion"], body["kind"]) == ("v1", "Secret"):
            body = _keys_only(body)
        if secrets and id(manifest) in exposed:
            body = map_scalars(body, lambda value: _blanked(value, secrets))
        elif id(manifest) in loaded.templated:
            body = _without_checksums(body)
        for masker in (anywhere, from_sources) if id(manifest) in exposed else (anywhere,):
            if masker.may_hold_secret(body):
                body = masker.mask_data(body)
        contents.append(msgspec.json.encode(body, order="sorted"))
    return hashlib.sha256(b"\n".join(sorted(contents))).hexdigest()[:12]


def named(
    rendered: Rendered,
    bundle: Bundle,
    loaded: LoadResult,
    substituted: Sequence[int],
    run_vars: Mapping[str, str],
    work_tree: WorkTree,
) -> Rendered:
    """Complete the name and commit of a render. `substituted` are the objects with variables."""
    templates = [loaded.manifests[position].body for position in substituted]
    settings = _settings(rendered, bundle, templates, run_vars)
    suffix = hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:6]
    return replace(
        rendered,
        revision=f"{rendered.revision}.{suffix}" if any(settings) else rendered.revision,
        commit=commit_of(rendered.sources),
        work_tree=work_tree,
    )


def has_same_sources(revision: str, other: str) -> bool:
    """Whether two revisions have the same objects before variables, labels and overrides.

    A cluster keeps its revision while nothing changes there, as when its own variable wins over
    the one that changed, or an earlier release, which named only the objects, applied it.
    """
    return revision.partition(".")[0] == other.partition(".")[0]


async def with_commit(rendered: Rendered) -> Rendered:
    """Add the commit of local paths. This runs Git, so call it only for a run that has changes."""
    tree = rendered.work_tree
    if tree is None or (rendered.commit and not tree.has_sources):
        return rendered
    commit, dirty = await tree.describe()
    return replace(rendered, commit=commit or rendered.commit, dirty=dirty, work_tree=None)


def _settings(
    rendered: Rendered, bundle: Bundle, templates: Sequence[Json], run_vars: Mapping[str, str]
) -> tuple[object, ...]:
    """Return the variables, labels and overrides that all clusters share, less any secret."""
    spec, labels = bundle._spec, dict(bundle.labels)
    variables = {**spec.vars, **run_vars} if spec.substitute else {}
    if not (variables or spec.overrides):
        return (labels, {}, [])
    secrets = [each.body for each in rendered.manifests if each.body["kind"] == "Secret"]
    private = [body for body in templates if body["kind"] == "Secret"]
    shared = []
    masker = Masker(rendered.secrets)
    add_declared_secrets(masker, secrets)
    for override in spec.overrides:
        if secrets and override.target.kind in (None, "Secret"):
            private.append({"patch": override.patch})
            patch = override.patch
            values = [step.get("value") for step in patch] if isinstance(patch, list) else patch
            masker.add(scalars(values))
        elif override.clusters is None:
            shared.append(msgspec.to_builtins(override))
    used = _variables_in([templates, shared]) - _variables_in(private)
    public = {name: variables[name] for name in used & variables.keys()}
    return labels, masker.mask_data(public), masker.mask_data(shared)


def _variables_in(value: Any) -> set[str]:
    return set(_VARIABLE.findall(msgspec.json.encode(value).decode()))


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()


def _keys_only(secret: Json) -> Json:
    """Reduce data to keys, and annotations too, as kubectl's last-applied one holds the values."""

    def keys(value: Any) -> list[str]:
        return sorted(value) if isinstance(value, dict) else []

    meta = {**secret["metadata"], "annotations": keys(secret["metadata"].get("annotations"))}
    values = {section: keys(secret.get(section)) for section in ("data", "stringData")}
    return {**secret, **values, "metadata": meta}


def _blanked(value: Any, secrets: set[str]) -> Any:
    text = value if isinstance(value, str) else json.dumps(value)
    hidden = text in secrets or any(len(s) >= _MIN_SUBSTRING_LENGTH and s in text for s in secrets)
    return None if hidden or _CHECKSUM.fullmatch(text) else value


def _without_checksums(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: None if key.startswith("checksum/") else _without_checksums(item)
        for key, item in value.items()
    }
