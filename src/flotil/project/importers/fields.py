"""Read another tool's settings, so that each one that is not consumed becomes a finding."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from flotil.errors import InputError
from flotil.manifests import Json, Origin
from flotil.manifests.parsed_document import FieldPath
from flotil.project.importers.model import Finding, Severity
from flotil.spec.document import read_with_lines
from flotil.spec.errors import FieldError, format_path

T = TypeVar("T")

_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "a map",
}


class Fields:
    """A map in a document, which records the fields that were taken from it.

    A field of the wrong type raises an InputError with its file and line.
    """

    def __init__(
        self,
        value: Json,
        file: str,
        line_of: Callable[[FieldPath], int] = lambda _: 0,
        path: FieldPath = (),
    ) -> None:
        self.value, self.file, self.path, self._line_of = value, file, path, line_of
        self._taken: set[str] = set()
        self._children: dict[str, list[Fields]] = {}

    def __contains__(self, key: str) -> bool:
        return self.value.get(key) is not None

    def origin(self, *path: str | int) -> Origin:
        return Origin(self.file, self._line_of((*self.path, *path)))

    def error(self, key: str, problem: str, remedy: str = "") -> InputError:
        return FieldError((*self.path, key), problem, remedy).error(str(self.origin(key)))

    def take(self, key: str, kind: type[T]) -> T | None:
        """Consume a field with all that is below it. Pass `object` to accept any type."""
        self._taken.add(key)
        found = self.value.get(key)
        if found is None or (isinstance(found, kind) and (kind, type(found)) != (int, bool)):
            return found
        raise self.error(key, f"must be {_TYPE_NAMES[kind]}")

    def text(self, key: str, default: str = "") -> str:
        return self.take(key, str) or default

    def required(self, key: str) -> str:
        if not (found := self.text(key)):
            raise self.error(key, "is missing")
        return found

    def flag(self, key: str, default: bool = False) -> bool:
        return default if (found := self.take(key, bool)) is None else found

    def texts(self, key: str) -> list[str]:
        found = self.take(key, list) or []
        if not all(isinstance(item, str) for item in found):
            raise self.error(key, "must be a list of strings")
        return found

    def section(self, key: str) -> "Fields":
        """Enter a map, whose own fields must then be taken. An absent one is empty."""
        if key not in self._children:
            self._children[key] = [self._child(self.take(key, dict) or {}, key)]
        return self._children[key][0]

    def sections(self, key: str) -> "list[Fields]":
        """Enter each map of a list."""
        if key not in self._children:
            found = self.take(key, list) or []
            if not all(isinstance(item, dict) for item in found):
                raise self.error(key, "must be a list of maps")
            self._children[key] = [self._child(item, key, at) for at, item in enumerate(found)]
        return self._children[key]

    def ignore(self, *keys: str) -> None:
        """Consume fields that have no bearing on what is deployed, or on how."""
        self._taken.update(keys)

    def finding(
        self,
        key: str,
        problem: str,
        remedy: str,
        app: str = "",
        severity: Severity = Severity.PARTIAL,
        cluster: str = "",
    ) -> Finding:
        """Consume a field by reporting it."""
        self._taken.add(key)
        setting = format_path((*self.path, key))
        return Finding(self.origin(key), setting, problem, remedy, app, severity, cluster)

    def leftovers(self, app: str = "", cluster: str = "") -> Iterator[Finding]:
        """Report each field that has a value and was not consumed, here and in sections."""
        for key, value in self.value.items():
            if key not in self._taken and value not in (None, "", [], {}):
                problem = "A Bundle has no counterpart."
                remedy = "Check whether the app needs it before you adopt."
                yield self.finding(key, problem, remedy, app, cluster=cluster)
            for child in self._children.get(key, ()):
                yield from child.leftovers(app, cluster)

    def _child(self, value: Json, *path: str | int) -> "Fields":
        return Fields(value, self.file, self._line_of, (*self.path, *path))


def read_fields(data: bytes, file: str) -> list[Fields]:
    """Read the documents of a file that are maps, with the line of each field."""
    documents = read_with_lines(data, file)
    return [Fields(value, file, lines) for value, lines in documents if isinstance(value, dict)]


def unreadable(error: InputError, path: Path, remedy: str) -> Finding:
    """Note a file that was passed over, at the place that the error names, or else at `path`."""
    place = re.match(r"(.*?)(?::(\d+))?: ", error.message)
    origin = Origin(place[1], int(place[2] or 0)) if place else Origin(str(path))
    problem = f"It cannot be read: {error.message[place.end() if place else 0 :]}."
    return Finding(origin, "file", problem, remedy, "", Severity.NOTE)


def once_each(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Keep the first place of each setting, and count the others."""
    groups: dict[tuple[str, str], dict[object, Finding]] = {}
    for each in findings:
        groups.setdefault((each.setting, each.problem), {})[each.origin] = each
    for first, *others in (group.values() for group in groups.values()):
        more = f" It is also in {len(others)} other {'places' if others[1:] else 'place'}."
        yield replace(first, problem=first.problem + more * bool(others))
