"""Turn a release's layers of values into the user's own files, and one layer on top of them."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import Json, parse_documents
from flotil.project.importers.fields import Fields
from flotil.project.importers.helmfile.program import Helmfile, State
from flotil.project.importers.model import NewFile
from flotil.project.importers.releases import with_large_numbers_as_text
from flotil.project.importers.source_folding import difference
from flotil.sources import ciphertext
from flotil.sources.files import read_content
from flotil.sources.helm.set_values import parse_value, with_value
from flotil.sources.helm.values import merge
from flotil.util.derivation import scalars

_REFERENCE = re.compile(r"\bref\+\w+://")
_FETCHES = re.compile(r"\bref\+\w+://|fetchSecretValue|expandSecretRefs")
_WORDS = {"y": True, "yes": True, "on": True, "n": False, "no": False, "off": False}


@dataclass
class ReleaseValues:
    files: list[Path | NewFile] = field(default_factory=list)
    values: Json = field(default_factory=dict, repr=False)
    """What must be merged over `files`."""
    merged: Json = field(default_factory=dict, repr=False)
    secrets: set[str] = field(default_factory=set, repr=False)
    templates: list[Path] = field(default_factory=list)


def read_values(helmfile: Helmfile, state: State, index: int, release: Fields) -> ReleaseValues:
    """Raises InputError if the values cannot be carried over."""
    found, embedded = ReleaseValues(), state.embedded["releases"][index]
    merged: Json = {}
    in_files: Json = {}
    for key in ("values", "secrets"):
        entries = list(_present(state, release, key))
        if len(entries) != len(layers := embedded.get(key) or []):
            raise release.error(key, "helmfile read other files than these name")
        for entry, layer in zip(entries, layers, strict=True):
            data = read_content(entry, helmfile.name(entry)) if isinstance(entry, Path) else b""
            text = ciphertext.text_of(data)
            if (
                isinstance(entry, Path)
                and entry.suffix != ".gotmpl"
                and not _REFERENCE.search(text)
            ):
                layer = _parsed(data, helmfile.name(entry))
                is_own = not helmfile.is_remote(entry)
                if is_own or ciphertext.in_file(data):
                    in_files = merge(in_files, layer)
                    found.files.append(entry if is_own else NewFile(entry.name, data))
            elif isinstance(entry, Path):
                layer = _as_helm_reads(layer or {}, text)
                found.templates.append(entry)
                if _FETCHES.search(text):
                    known = set(scalars(state.listed.get("renderedvalues")))
                    found.secrets |= {s for s in scalars(layer) if s not in text and s not in known}
            elif not isinstance(layer, dict):
                raise release.error(key, "an entry is neither a file nor a map")
            merged = merge(merged, layer)
    found.merged = merged = _with_set_values(merged, state, release)
    found.values = difference(merged, in_files)
    if ciphertext.in_value(found.values):
        remedy = "Keep encrypted values in a file of their own, whose lists `set` does not change."
        raise release.error("secrets", "encrypted values are mixed with others", remedy)
    if any(map(_REFERENCE.search, scalars(found.values))):
        remedy = "Move it to a values file, where helmfile resolves it, and import again."
        raise release.error("values", "a `ref+` address is among the inline values", remedy)
    if difference(merge(in_files, found.values), merged):
        remedy = "Remove the values that a later layer replaces, and import again."
        raise release.error("values", "one layer clears a map that a later one fills", remedy)
    if state.undecrypted and len(others := state.undecrypted.get("releases") or ()) > index:
        found.secrets |= _given(embedded) - _given(others[index])
    return found


def _given(release: Json) -> set[str]:
    return set(scalars([release.get(key) for key in ("values", "set", "setString")]))


def _present(state: State, release: Fields, key: str) -> Iterator[object]:
    """Yield each entry, with a Path for a local file. One that helmfile skipped is left out."""
    prefix = release.text("valuesPathPrefix")
    for entry in release.take(key, list) or ():
        if not isinstance(entry, str) or "::" in entry or "://" in entry:
            yield entry
        else:
            pattern = os.path.join(glob.escape(str(state.file.parent)), prefix + entry)  # noqa: PTH118
            yield from map(Path, glob.glob(os.path.normpath(pattern), include_hidden=True))  # noqa: PTH207


def _parsed(data: bytes, name: str) -> Json:
    values: Json = {}
    for document, origin in parse_documents(data, name):
        if not isinstance(document, dict):
            raise InputError(f"{origin}: values must be a map, as in `replicaCount: 2`")
        values = merge(values, document)
    if ciphertext.mac_of(values):
        del values["sops"]
    return values


def _as_helm_reads(value: Any, template: str, key: str = "") -> Any:
    """Helm takes a bare `no` in a rendered file for false, where helmfile prints it as text."""
    if isinstance(value, dict):
        return {name: _as_helm_reads(item, template, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_helm_reads(item, template) for item in value]
    if key and isinstance(value, str) and value.lower() in _WORDS:
        written = re.findall(rf"(?<![-\w]){re.escape(key)}: +(.*)", template)
        bare = rf"{value}\b.*|\{{\{{(?!.*(?:quote|toYaml|toJson)).*"
        if any(re.fullmatch(bare, text) for text in written) and f'"{value}"' not in written:
            return _WORDS[value.lower()]
    return value


def _with_set_values(values: Json, state: State, release: Fields) -> Json:
    """Apply `set`, `env` and `setString`, in the order in which Helm applies its flags."""
    typed, texts, files = [], [], []
    for key in ("set", "env", "setString"):
        for entry in release.sections(key):
            name, text, file = entry.required("name"), entry.text("value"), entry.text("file")
            items = [str(item) for item in entry.take("values", list) or ()]
            if key == "env" and (text := os.environ.get(text)) is None:  # type: ignore[assignment]
                raise entry.error("value", "this environment variable is not set")
            if key == "setString" and (text or items):
                texts.append((entry, name, text or items))
            elif file and not text:
                path = state.file.parent / file
                files.append((entry, name, ciphertext.text_of(read_content(path, str(path)))))
            elif text or items or key == "env":
                typed.append((entry, name, [*map(_typed, items)] if items else _typed(text)))
    for entry, name, value in (*typed, *texts, *files):
        try:
            values = with_value(values, name, value)
        except (InputError, ValueError):
            raise entry.error("name", "not a path that Helm can set") from None
    return values


def _typed(text: str) -> Any:
    """helmfile escapes commas and braces, so a value is never a list. Helm keeps its quotes."""
    return with_large_numbers_as_text(parse_value(re.sub(r"""[{},]|^['"]""", r"\\\g<0>", text)))
