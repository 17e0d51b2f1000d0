"""Move the secrets in an app's spec to Secrets, and refuse an app whose secrets cannot move."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from flotil.errors import InputError
from flotil.manifests import Json, dig, dump_yaml, parse_documents
from flotil.manifests.parsed_document import FieldPath
from flotil.project.importers.model import App, Finding, NeededSecret, NewFile, Severity
from flotil.project.importers.rendering import files_of, render_source, with_paths
from flotil.project.importers.secret_values import SecretFinder, split_values
from flotil.sources import ciphertext
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget
from flotil.spec.errors import FieldError, format_path
from flotil.util.text import join_first

_LOGIN = re.compile(r"((?:https?|oci)://)([^/]*)@(.*)", re.DOTALL)
_URLS = (("", "url"), ("git", "url"), ("oci", "url"), ("helm", "repo"), ("helm", "chart"))
_PATHS_NAMED = 8


class SecretExtraction:
    """Takes the secrets out of one app on one cluster."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._spec: Json = _copy(app.spec)
        self.secrets: list[NeededSecret] = []
        self.findings: list[Finding] = []

    async def run(self, loader: Loader, secret_vars: Mapping[str, str]) -> App:
        """Return the app without its secrets. Raises FieldError if one has to stay in it."""
        app, spec = self._app, self._spec
        for index, source in enumerate(spec.get("sources") or ()):
            suffix = f"-{index + 1}" if index else ""
            if dig(source, "helm", "values"):
                await self._move_values(loader, source, suffix)
            self._move_login(source, suffix)
        self._move_variables(secret_vars)
        self._refuse_the_rest()
        return replace(app, spec=spec)

    def _add(self, purpose: str, data: Mapping[str, str], paths: tuple[str, ...] = ()) -> str:
        name, namespace = f"{self._app.name}-flotil-{purpose}", self._spec.get("namespace") or ""
        self.secrets.append(
            NeededSecret(
                cluster=self._app.cluster, namespace=namespace, name=name, data=data, paths=paths
            )
        )
        return name

    def _note(self, setting: str, problem: str, remedy: str) -> None:
        app = self._app
        self.findings.append(
            Finding(app.origin, setting, problem, remedy, app.name, Severity.NOTE, app.cluster)
        )

    async def _move_values(self, loader: Loader, source: Json, suffix: str) -> None:
        app, helm = self._app, source["helm"]
        substitutes = bool(self._spec.get("substitute"))
        rendered = await self._render(loader, source) if app.rendered is None else app.rendered
        has_variables = substitutes and not app.literal_values
        finder = SecretFinder(app.secrets, rendered, has_variables=has_variables)
        if paths := finder.paths(helm["values"]):
            helm["values"], secret = split_values(helm["values"], paths)
            names = tuple(map(format_path, paths))
            name = self._add(f"values{suffix}", {"values.yaml": dump_yaml([secret])}, names)
            helm.setdefault("valuesFrom", []).append({"kind": "Secret", "name": name})
            if has_variables and "${" in dump_yaml([secret]):
                raise FieldError(
                    ("values",),
                    f"a secret among {join_first(names, _PATHS_NAMED)} is in one text or list with "
                    "a variable, which is not replaced in a Secret",
                    "Put that secret in a variable from a Secret, and import again.",
                )
            problem = f"These values are secret: {join_first(names, _PATHS_NAMED)}."
            self._note("values", problem, f"The Bundle reads them from the Secret {name}.")
        if substitutes and app.literal_values:
            helm["values"] = _escaped(helm["values"])

    async def _render(self, loader: Loader, source: Json) -> list[Json] | None:
        """Render without what needs a cluster. Return None if that fails."""
        app, unread = self._app, ("valuesFrom", "postRenderers")
        helm = {key: item for key, item in source["helm"].items() if key not in unread}
        alone = {key: source[key] for key in ("git", "oci") if key in source} | {"helm": helm}
        target = RenderTarget(bundle=app.name, namespace=self._spec.get("namespace"))
        try:
            return [each.body for each in await render_source(loader, alone, target)]
        except InputError:
            problem = (
                "The chart could not be rendered here, so secrets among the values were found "
                "only by their keys and their form."
            )
            self._note("values", problem, "Read the values that were written before you commit.")
            return None

    def _move_login(self, source: Json, suffix: str) -> None:
        for section, key in _URLS:
            holder = source.get(section) or {} if section else source
            if isinstance(url := holder.get(key), str) and (found := _LOGIN.fullmatch(url)):
                user, _, password = map(unquote, found[2].partition(":"))
                holder[key] = found[1] + found[3]
                if "secretRef" not in holder:
                    login = {"username": user, "password": password}
                    name = self._add(f"login{suffix}{f'-{section}' * bool(section)}", login)
                    holder["secretRef"] = {"name": name}
                    remedy = f"The Bundle reads it from the Secret {name}."
                    self._note(f"{section}.{key}".lstrip("."), "The URL holds a login.", remedy)

    def _move_variables(self, of_cluster: Mapping[str, str]) -> None:
        spec = self._spec
        plain, secret = split_variables(spec.get("vars") or {}, self._app.secrets)
        secret |= of_cluster if spec.get("substitute") else {}
        if secret:
            spec["vars"] = {name: text for name, text in plain.items() if name not in secret}
            name = self._add("vars", secret)
            spec.setdefault("varsFrom", []).append({"kind": "Secret", "name": name})
            problem = f"These variables are secret: {join_first(sorted(secret), _PATHS_NAMED)}."
            self._note("vars", problem, f"The Bundle reads them from the Secret {name}.")

    def _refuse_the_rest(self) -> None:
        """Look at what cannot be read from a Secret: patches, other fields and new files."""
        finder = SecretFinder(self._app.secrets, has_variables=True)
        distinctive = finder.credentials
        remedy = "Move it to a Secret or to a file that SOPS encrypts, and import again."

        def check_file(path: Path | NewFile) -> str:
            for name, data in files_of(path).items() if isinstance(path, NewFile) else ():
                text = data.decode(errors="replace")
                is_clear = "templates/" not in name and any(map(_has_data, _documents(text)))
                if is_clear or any(secret in text for secret in distinctive):
                    raise FieldError((), f"{name} would hold a secret in the clear", remedy)
            return ""

        spec = with_paths(self._spec, check_file)
        for source in spec.get("sources") or ():
            (source.get("helm") or {}).pop("values", None)
        for path, patch, target in _patches(spec):
            edits_secret = dig(target, "kind") == "Secret" and _sets_data(patch)
            if edits_secret or _has_data(patch) or SecretFinder(distinctive).paths(patch):
                raise FieldError(path, "the patch holds a secret in the clear", remedy)
        if paths := SecretFinder(has_variables=True).paths(spec):
            raise FieldError(paths[0], "holds a secret in the clear", remedy)


def split_variables(
    variables: Mapping[str, str], known: frozenset[str] = frozenset()
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the plain variables and the secret ones."""
    return split_values(dict(variables), SecretFinder(known).paths(dict(variables)))


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else value


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def _documents(text: str) -> list[Any]:
    with contextlib.suppress(InputError):
        return [value for value, _ in parse_documents(text.encode(), "")]
    return []


def _patches(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any, Any]]:
    """Take each patch out of a spec, and yield it parsed, with its path and its target."""
    if isinstance(value, dict):
        if patch := value.pop("patch", None):
            for each in (_documents(patch) or [patch]) if isinstance(patch, str) else [patch]:
                yield (*path, "patch"), each, value.get("target")
        for key, item in value.items():
            yield from _patches(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _patches(item, (*path, index))


def _has_data(document: Any) -> bool:
    return dig(document, "kind") == "Secret" and _sets_data(document)


def _sets_data(patch: Any) -> bool:
    """Whether a Secret, or a patch of one, has a value that is not encrypted or a variable."""
    if isinstance(patch, list):
        fields = ("/data", "/stringData")
        data = [dig(each, "value") for each in patch if str(dig(each, "path")).startswith(fields)]
    else:
        data = [dig(patch, "data"), dig(patch, "stringData")]
    texts = ciphertext.scalar_texts(data)
    return any("${" not in text and not ciphertext.in_value(text) for text in texts)
