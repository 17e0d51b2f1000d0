"""Turn a render and its Bundle's settings into the bytes that history stores, and back."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import replace

import msgspec
from msgspec import structs

from flotil.engine.model.rendered import Release, Rendered
from flotil.kube import decode_payload
from flotil.manifests import Json, Manifest
from flotil.sources.model import GeneratedRecord, Omissions
from flotil.spec import BundleSpec
from flotil.util.derivation import scalars
from flotil.util.masking import DerivedValue, GeneratedValue, Masker
from flotil.util.secret_forms import MIN_SECRET_LENGTH

SCALE = 4
"""How many times larger than an inventory a snapshot may be."""

# These make the manifests, or say where, when and as whom they go. They are never stored.
_NOT_STORED = {
    *("sources", "decryption", "vars", "substitute", "overrides", "labels", "depends_on"),
    *("clusters", "rollout", "suspend", "interval", "drift", "service_account_name"),
    *("revision_history_limit", "notify"),
}
_NOT_CONTENT = {*_NOT_STORED, "timeout", "wait_timeout", "deletion_policy"}
_DEFAULTS = BundleSpec()
# Checksums are masked only in a bundle that has some secret, so this stands in for unused ones.
_UNUSED = "flotil-unused-secret-value"


class _Secrets(msgspec.Struct, omit_defaults=True):
    plain: list[str] = []
    derived: list[str] = []
    generated: dict[str, str] = {}


class _Snapshot(msgspec.Struct, kw_only=True, omit_defaults=True):
    manifests: list[Manifest]
    spec: Json
    secrets: _Secrets
    omissions: Omissions
    generated: tuple[GeneratedRecord, ...] = ()
    releases: tuple[Release, ...] = ()
    variables: frozenset[str] = frozenset()


def identity_of(rendered: Rendered, spec: BundleSpec) -> bytes:
    """Digest the objects in any order, with their secret values, and the settings they go by."""

    def digest(value: Json) -> bytes:
        return hashlib.sha256(msgspec.json.encode(value, order="sorted")).digest()

    objects = sorted(digest(each.body) for each in rendered.manifests)
    return hashlib.sha256(b"".join([digest(_settings(spec, _NOT_CONTENT)), *objects])).digest()


def encode(rendered: Rendered, spec: BundleSpec) -> bytes:
    secrets = _Secrets()
    for value in _secrets_in_use(rendered):
        if isinstance(value, GeneratedValue):
            secrets.generated[str(value)] = value.inputs
        else:
            (secrets.derived if isinstance(value, DerivedValue) else secrets.plain).append(
                str(value)
            )
    snapshot = _Snapshot(
        manifests=rendered.manifests,
        spec=_settings(spec, _NOT_STORED),
        secrets=secrets,
        omissions=rendered.omissions,
        generated=rendered.generated,
        releases=rendered.releases,
        variables=rendered.variables,
    )
    return msgspec.json.encode(snapshot)


def decode(compressed: bytes, spec: BundleSpec) -> Rendered:
    """Return the render, with `spec` for the fields that are not stored. Raises ValueError."""
    found = msgspec.convert(decode_payload(compressed, SCALE), _Snapshot)
    stored = msgspec.convert(found.spec, BundleSpec)
    generated = (GeneratedValue.of(*pair) for pair in found.secrets.generated.items())
    rendered = Rendered(
        manifests=found.manifests,
        secrets=frozenset(
            (*found.secrets.plain, *map(DerivedValue, found.secrets.derived), *generated)
        ),
        omissions=found.omissions,
        generated=found.generated,
        releases=tuple(replace(each, is_new=False) for each in found.releases),
        variables=found.variables,
    )
    own = {name: getattr(spec, name) for name in _NOT_STORED}
    return replace(rendered, spec=structs.replace(stored, **own))


def _settings(spec: BundleSpec, without: set[str]) -> Json:
    """Defaults are left out, so that a field which a later release adds changes no digest."""
    return {
        field.encode_name: value
        for field in structs.fields(spec)
        if field.name not in without
        and (value := getattr(spec, field.name)) != getattr(_DEFAULTS, field.name)
    }


def _secrets_in_use(rendered: Rendered) -> Iterable[str]:
    """Leave out the values that are in no object, which nobody could read on the cluster."""
    if not rendered.secrets:
        return ()
    masker = Masker(rendered.secrets)
    bodies = (each.body for each in rendered.manifests if masker.may_hold_secret(each.body))
    fields = {text for body in bodies for text in scalars(body, keys=True)}
    text = "\0".join(filter(masker.is_secret, fields))

    def is_verbatim(value: str) -> bool:
        if value in fields or base64.b64encode(value.encode(errors="replace")).decode() in fields:
            return True
        is_searched = len(value.strip()) >= MIN_SECRET_LENGTH
        return is_searched and not isinstance(value, DerivedValue) and value in text

    used = set(filter(is_verbatim, rendered.secrets))
    # A search for one value's other forms is slow, so it covers only the fields that have any.
    rest = rendered.secrets - used
    if others := "\0".join(filter(Masker(rest).is_secret, fields)) if rest else "":
        used.update(value for value in rest if Masker([value]).is_secret(others))
    return sorted(used) or [_UNUSED]
