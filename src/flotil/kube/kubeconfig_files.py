"""Find kubeconfig files and merge them as kubectl does.

The first file to name a cluster, user or context defines it wholly, and each entry remembers its
file, since its paths are relative to that. Errors name fields and never quote their values.
"""

import base64
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from flotil import manifests
from flotil.errors import InputError
from flotil.manifests import Json

MAX_BYTES = 64 * 2**20

T = TypeVar("T")
_SHAPES: dict[type, str] = {str: "a string", bool: "true or false", list: "a list", dict: "a map"}


@dataclass(frozen=True)
class Section:
    """A map in a kubeconfig, read field by field. A null field is an absent one."""

    file: Path
    label: str
    fields: Json = field(repr=False)

    def error(self, problem: str, remedy: str = "") -> InputError:
        where = f"{self.file}: {self.label}" if self.label else self.file
        return InputError(f"{where}: {problem}", remedy=remedy)

    def text(self, key: str) -> str:
        return self._typed(key, self.fields.get(key), str)

    def flag(self, key: str) -> bool:
        return self._typed(key, self.fields.get(key), bool)

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(self._typed(name, item, str) for name, item in self._items(key))

    def section(self, key: str) -> "Section":
        return self._child(key, self.fields.get(key))

    def sections(self, key: str) -> "list[Section]":
        return [self._child(name, item) for name, item in self._items(key)]

    def path(self, key: str) -> str | None:
        value = self.text(key)
        return str(self.file.absolute().parent / value) if value else None

    def data(self, key: str) -> bytes | None:
        try:
            return base64.b64decode("".join(self.text(key).split()), validate=True) or None
        except ValueError:
            raise self.error(f"{key} is not base64") from None

    def read(self, key: str) -> bytes | None:
        """The content of the file that a field names."""
        path = self.path(key)
        try:
            return Path(path).read_bytes() if path else None
        except (OSError, ValueError) as error:
            # A key or token pasted where its path belongs must not be shown.
            value = self.text(key)
            shown = f" {path}" if len(value) < 100 and value.isprintable() else ""
            why = getattr(error, "strerror", "not a path")
            raise self.error(f"cannot read {key}{shown}: {why}") from None

    def _items(self, key: str) -> list[tuple[str, Any]]:
        items = self._typed(key, self.fields.get(key), list)
        return [(f"{key}[{index}]", item) for index, item in enumerate(items)]

    def _child(self, name: str, value: Any) -> "Section":
        label = f"{self.label}: {name}" if self.label else name
        return Section(self.file, label, self._typed(name, value, dict))

    def _typed(self, name: str, value: Any, shape: type[T]) -> T:
        if value is None:
            return shape()
        if not isinstance(value, shape):
            quotable = shape is str and not isinstance(value, list | dict)
            raise self.error(
                f"{name} must be {_SHAPES[shape]}", "Put it in quotes." if quotable else ""
            )
        return value


@dataclass
class Merged:
    searched: list[Path]
    found: list[Path] = field(default_factory=list)
    current_context: str = ""
    clusters: dict[str, Section] = field(default_factory=dict)
    users: dict[str, Section] = field(default_factory=dict)
    contexts: dict[str, Section] = field(default_factory=dict)


def merge(kubeconfig: str | os.PathLike[str] | None) -> Merged:
    """Read the given file, else those in `KUBECONFIG` that exist, else `~/.kube/config`."""
    merged = Merged([Path(kubeconfig)] if kubeconfig else _default_files())
    for file in merged.searched:
        try:
            with file.open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not kubeconfig:
                continue
            raise InputError(f"cannot read kubeconfig {file}: {error.strerror}") from None
        root = _parse(data, file)
        merged.found.append(file)
        merged.current_context = merged.current_context or root.text("current-context")
        merged.clusters = _named(root, "cluster") | merged.clusters
        merged.users = _named(root, "user") | merged.users
        merged.contexts = _named(root, "context") | merged.contexts
    return merged


def _default_files() -> list[Path]:
    if listed := os.environ.get("KUBECONFIG"):
        return [Path(name) for name in dict.fromkeys(listed.split(os.pathsep)) if name]
    # Path.home() raises for a user with no home, as in many containers.
    return [Path(os.path.expanduser("~"), ".kube", "config")]  # noqa: PTH111


def _parse(data: bytes, file: Path) -> Section:
    if len(data) > MAX_BYTES:
        raise InputError(f"{file}: a kubeconfig may hold {MAX_BYTES // 2**20} MiB at most")
    documents = manifests.parse_documents(data, str(file))
    # kubectl reads the first document only.
    body: Any = next((body for body, _ in documents if body is not None), {})
    if not isinstance(body, dict) or body.get("kind") not in (None, "", "Config"):
        raise InputError(
            f"{file}: not a kubeconfig",
            remedy="A kubeconfig is a map of kind Config. If this one is base64, decode it.",
        )
    return Section(file, "", body)


def _named(root: Section, what: str) -> dict[str, Section]:
    entries: dict[str, Section] = {}
    for item in root.sections(f"{what}s"):
        name = item.text("name")
        if name in entries:
            raise root.error(f"{what} {name!r} is defined twice")
        entries[name] = Section(root.file, f"{what} {name!r}", item.section(what).fields)
    return entries
