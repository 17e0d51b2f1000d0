"""Read the documents of a given kind from a flotil file, with line numbers in the errors.

A file may hold one document of each kind, or several Bundles in a project, and each reader takes
its own. Anything else in the file is an error, because it would otherwise be ignored.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

from flotil.errors import InputError, Remedy, Suggestion
from flotil.manifests import dig, limits
from flotil.manifests.documents import iter_documents
from flotil.manifests.objects import Json, Origin
from flotil.manifests.parsed_document import Document, FieldPath
from flotil.spec.decoder import convert
from flotil.spec.errors import FieldError, closest_match, safe_key, suggest

T = TypeVar("T")

KINDS = ("Bundle", "Fleet", "ClusterDef", "Project")
SERVER_METADATA = (
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
)
"""An API server adds these to metadata. They are ignored in a file, as `status` is."""

_MANIFESTS = Suggestion("Pass manifests with -f, or name their file under a Bundle's spec.sources.")


@dataclass
class _Outline:
    """The position of each field in a document.

    The manifest reader is built for speed. It keeps lines only near the top of a document, and lets
    a repeated key replace the first, as kubectl does. Here that could silently drop a `keep` rule.
    """

    lines: dict[FieldPath, int] = field(default_factory=dict)
    """The line of each key and list item. A repeated key has the line of its last use."""
    repeated: list[FieldPath] = field(default_factory=list)
    scalar_text: dict[FieldPath, str] = field(default_factory=dict, repr=False)
    """The text of each scalar, before YAML turned it into a number or a boolean."""


@dataclass(frozen=True)
class Located(Generic[T]):
    """A decoded document, which knows the line of each of its fields."""

    value: T
    file: str
    _document: Document = field(repr=False)
    _outline: _Outline = field(repr=False)

    def where(self, path: FieldPath) -> str:
        return str(Origin(self.file, _line(path, self._document, self._outline)))

    def keys(self, path: FieldPath) -> set[str]:
        """Return the keys that are written with a value in the map at `path`."""
        written = dig(self._document.value, *map(str, path)) or {}
        return {key for key, value in written.items() if value is not None}

    def error(self, path: FieldPath, problem: str, remedy: Remedy = "") -> InputError:
        return FieldError(path, problem, remedy).error(self.where(path))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Turn a FieldError into an InputError with its file and line."""
        try:
            yield
        except FieldError as problem:
            raise self.error(problem.path, problem.text, problem.remedy) from None


def read_document(data: bytes, file: str, kind: str, cls: type[T], check: Callable[[T], None]) -> T:
    """Decode the document as `cls`. `check` raises FieldError for rules that go beyond types."""
    [found] = read_located(data, file, kind, cls)
    with found.checking():
        limits.within_memory(file, lambda: check(found.value))
    return found.value


def read_located(
    data: bytes, file: str, kind: str, cls: type[T], *, several: bool = False
) -> list[Located[T]]:
    """Decode the documents of a kind as `cls`. There is one, or with `several` at least one."""

    def read() -> Iterator[Located[T]]:
        picked = _pick(data, file, kind, several)
        outlines = _outlines(data)
        for number, document in picked:
            outline = outlines.get(number, _Outline())
            with Located(None, file, document, outline).checking():
                if outline.repeated:
                    remedy = "Merge the two, or remove one."
                    raise FieldError(outline.repeated[0], "written twice", remedy)
                value = convert(_as_declared(document.value), cls, (), outline.scalar_text)
            yield Located(value, file, document, outline)

    return limits.within_memory(file, lambda: list(read()))


def kinds_in(data: bytes, file: str) -> set[str]:
    """Return the kinds of the documents in a file that one of the readers has accepted."""
    return {str(dig(document.value, "kind")) for document in iter_documents(data, file)}


def read_with_lines(data: bytes, file: str) -> list[tuple[Any, Callable[[FieldPath], int]]]:
    """Read the documents of any YAML file, each with a function that gives a field's line."""
    documents = list(iter_documents(data, file))
    outlines = functools.cache(lambda: _outlines(data))

    def line_of(index: int, path: FieldPath) -> int:
        number = sum(isinstance(each.value, dict) for each in documents[:index])
        is_map = isinstance(documents[index].value, dict)
        outline = outlines().get(number) if is_map else None
        return _line(path, documents[index], outline or _Outline())

    return [(each.value, functools.partial(line_of, at)) for at, each in enumerate(documents)]


def _as_declared(value: Json) -> Json:
    declared = {key: item for key, item in value.items() if key != "status"}
    if isinstance(meta := value.get("metadata"), dict):
        declared["metadata"] = {k: v for k, v in meta.items() if k not in SERVER_METADATA}
    return declared


def _pick(data: bytes, file: str, kind: str, several: bool) -> list[tuple[int, Document]]:
    picked: list[tuple[int, Document]] = []
    others: list[str] = []
    for number, document in enumerate(iter_documents(data, file)):
        origin = Origin(file, document.line_of(()))
        if "kind" in document.repeated and "metadata" in document.repeated:
            raise InputError(
                f"{file}:{min(document.repeated.values())}: "
                "a second object starts in the same document",
                remedy="Put a line of `---` between objects.",
            )
        found = _kind_of(document.value, origin, kind)
        if found in KINDS and found != kind:
            others.append(found)
        elif several or not picked:
            picked.append((number, document))
        else:
            for each in (picked[0][1], document):
                if (misspelt := each.value.get("kind")) != kind:
                    where = Origin(file, _line(("kind",), each, _Outline()))
                    raise InputError(
                        f"{where}: kind: unknown value", remedy=suggest(str(misspelt), KINDS)
                    )
            raise InputError(
                f"{origin}: a second {kind}; a file holds only one",
                remedy=f"Give each {kind} its own file.",
            )
    if not picked:
        only = f", only a {others[0]}" if others else ""
        raise InputError(f"{file}: the file holds no {kind}{only}", remedy=_header_remedy(kind))
    return picked


def _kind_of(value: Any, origin: Origin, wanted: str) -> str | None:
    """Refuse a document that is clearly not flotil's. A mere typo gets a better error later."""
    start = _header_remedy(wanted)
    if not isinstance(value, dict):
        raise InputError(f"{origin}: not a {wanted}: it is not a map of fields", remedy=start)
    version, kind = value.get("apiVersion"), value.get("kind")
    if not (isinstance(version, str) and isinstance(kind, str)):
        if not any(closest_match(key, ("apiVersion", "kind"), 0.8) for key in islice(value, 100)):
            problem = f"not a {wanted}: it has no apiVersion or kind"
            raise InputError(f"{origin}: {problem}", remedy=start)
        return kind if isinstance(kind, str) else None
    if closest_match(version.partition("/")[0], ["flotil.dev"], 0.7):
        return kind
    remedy = _MANIFESTS if wanted == "Bundle" else start
    if kind in KINDS:
        raise InputError(
            f"{origin}: apiVersion: not flotil's {kind}", remedy=(_header_remedy(kind), _MANIFESTS)
        )
    problem = f"this is a manifest of kind {safe_key(kind)}, not a {wanted}"
    raise InputError(f"{origin}: {problem}", remedy=remedy)


def _header_remedy(kind: str) -> str:
    return f"A {kind} file starts with `apiVersion: flotil.dev/v1alpha1` and `kind: {kind}`."


def _line(path: FieldPath, document: Document, outline: _Outline) -> int:
    """Find the line of a field, or of its nearest parent that is written in the file."""
    for length in range(len(path), 0, -1):
        if path[:length] in outline.lines:
            return outline.lines[path[:length]]
    value, present = document.value, 0
    for step in path:
        if not isinstance(value, dict | list) or (isinstance(value, dict) and step not in value):
            break
        parent: Any = value
        value, present = parent[step], present + 1
    return document.line_of(path[:present])


def _outlines(data: bytes) -> dict[int, _Outline]:
    """Outline each map, by its number. The manifest reader has limited their size and depth."""
    import yaml

    from flotil.manifests.yaml_dialect import normalize_separators

    def visit(found: _Outline, node: yaml.Node, path: FieldPath, seen: set[int]) -> _Outline:
        if isinstance(node, yaml.ScalarNode):
            found.scalar_text[path] = node.value
        # An alias is the same node as its anchor, which has already been visited.
        if id(node) in seen:
            return found
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                if id(item) not in seen:
                    found.lines[(*path, index)] = item.start_mark.line + 1
                visit(found, item, (*path, index), seen)
        elif isinstance(node, yaml.MappingNode):
            for key, item in node.value:
                at = (*path, str(key.value))
                if at in found.lines and key.value != "<<":
                    found.repeated.append(at)
                found.lines[at] = key.start_mark.line + 1
                visit(found, item, at, seen)
        return found

    text = normalize_separators(data.decode(json.detect_encoding(data)).encode())
    try:
        roots = list(yaml.compose_all(text, yaml.CBaseLoader))
    except yaml.YAMLError:
        # kubectl accepts a few forms that libyaml does not. The reader's own lines are used then.
        return {}
    maps = (root for root in roots if isinstance(root, yaml.MappingNode))
    return {number: visit(_Outline(), root, (), set()) for number, root in enumerate(maps)}
