"""Read what `helm template` prints, and compare two renders."""

import copy
import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, TypeAlias

from flotil.manifests import (
    Json,
    Manifest,
    ObjectRef,
    Origin,
    dig,
    limits,
    manifests_from_objects,
    parse_documents,
)
from flotil.manifests.parsed_document import FieldPath
from flotil.sources.content import printable
from flotil.spec.errors import format_path
from flotil.util.text import join_first

HOOK = "helm.sh/hook"
_SOURCE = re.compile(rb"^---\r?\n# Source: [^/\n]*(.*)\n", re.MULTILINE)
_FROM_CRDS = re.compile(r"(?:/charts/[^/]+)*/crds/")
_WEIGHT = f"{HOOK}-weight"
_PASSING_TESTS = {"test", "test-success"}
_TESTS = {*_PASSING_TESTS, "test-failure"}
_AFTER_EVERY_HOOK = 1_000_000

CrdCache: TypeAlias = dict[tuple[bytes, bytes], list[Manifest]]
"""A chart's parsed crds/ files. They can be most of its output, and never vary between renders."""

FieldPaths: TypeAlias = dict[tuple[str, ObjectRef], tuple[FieldPath, ...]]
"""Field paths in some of a render's objects, keyed by `key_of`."""


def read_output(
    output: bytes, label: str, crds: CrdCache, *, tests: bool = False
) -> list[Manifest]:
    """Parse the objects. Test hooks are dropped, or with `tests` become the last post hooks.

    Origins have no line, as Helm does not report one.
    """
    limits.reserve_to_parse(label, output, len(output))
    pieces = [b"", *_SOURCE.split(output)]
    manifests = []
    for path, text in zip(pieces[::2], pieces[1::2], strict=True):
        inside = printable(path.decode(errors="replace"))
        origin = Origin(label + inside, from_crds=bool(_FROM_CRDS.match(inside)))
        with limits.separate_quota():
            found = crds.get((path, text)) or _objects(text, origin, tests=tests)
        if origin.from_crds:
            crds[path, text] = found
        manifests += found
    return manifests


def _objects(text: bytes, origin: Origin, *, tests: bool) -> list[Manifest]:
    name = f"{origin}, as rendered"
    bodies = [body for body, _ in parse_documents(text, name) if body]
    if tests:
        bodies = [
            _as_post_hook(body) if _events(body) <= _PASSING_TESTS else body for body in bodies
        ]
    bodies = [body for body in bodies if not _events(body) <= _TESTS]
    return [Manifest(each.body, origin) for each in manifests_from_objects(bodies, name)]


def _events(body: Any) -> set[str]:
    hooks = str(dig(body, "metadata", "annotations", HOOK))
    return {hook.strip().lower() for hook in hooks.split(",")}


def _as_post_hook(test: Json) -> Json:
    """Tests keep their order among themselves. Helm takes a weight that is no number for 0."""
    annotations = test["metadata"]["annotations"]
    own = str(annotations.get(_WEIGHT))
    weight = _AFTER_EVERY_HOOK + (int(own) if re.fullmatch(r"[-+]?[0-9]{1,9}", own) else 0)
    annotations = annotations | {HOOK: "post-install,post-upgrade", _WEIGHT: str(weight)}
    return test | {"metadata": test["metadata"] | {"annotations": annotations}}


def is_hook(manifest: Manifest) -> bool:
    annotations = manifest.body["metadata"].get("annotations") or {}
    return HOOK in annotations or "argocd.argoproj.io/hook" in annotations


def key_of(manifest: Manifest) -> tuple[str, ObjectRef]:
    """Identify an object across renders. The file is included, since two hooks may share a name."""
    return manifest.origin.file, ObjectRef.of(manifest.body)


def value_at(value: Any, path: FieldPath) -> Any:
    """Return the value at a path, or None if there is none."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def with_fields(body: Json, other: Json | None, paths: Iterable[FieldPath]) -> Json | None:
    """Copy a body with the other's values at these paths. Return None if either lacks one."""
    body = copy.deepcopy(body)
    for path in paths:
        value = value_at(other, path)
        if not path or value is None or value_at(body, path) is None:
            return None
        value_at(body, path[:-1])[path[-1]] = value
    return body


def intermittent_objects(first: list[Manifest], second: list[Manifest]) -> list[str]:
    """Describe each object that only one of the renders has."""
    return [
        f"{origin}: {ObjectRef.of(one or other)} is not in every render"
        for origin, one, other in _pairs(first, second)
        if one is None or other is None
    ]


def describe_differences(first: list[Manifest], second: list[Manifest]) -> list[str]:
    """Name the differing fields of each object, but not their values, which may be secret."""
    found = []
    for (file, ref), paths in differing_fields(first, second).items():
        fields = [format_path(path) for path in paths]
        what = ref.kind if "metadata.name" in fields else ref
        found.append(f"{file}: {what} differs from one render to the next, at {join_first(fields)}")
    return found


def differing_fields(first: list[Manifest], second: list[Manifest]) -> FieldPaths:
    """Find the fields that differ, in the objects that both renders have."""
    return {
        (origin.file, ObjectRef.of(one)): paths
        for origin, one, other in _pairs(first, second)
        if one and other and (paths := tuple(_differing(one, other, ())))
    }


def _pairs(first: list[Manifest], second: list[Manifest]) -> Iterator[tuple[Origin, Any, Any]]:
    """Pair up the objects that each template produced. A missing one is None."""
    for origin in dict.fromkeys(each.origin for each in (*first, *second)):
        ours, theirs = ([m.body for m in side if m.origin == origin] for side in (first, second))
        for one, other in zip_longest(ours, theirs):
            yield origin, one, other


def _differing(one: Any, other: Any, path: FieldPath) -> Iterator[FieldPath]:
    if one == other:
        return
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from _differing(one[key], other[key], (*path, key))
    elif isinstance(one, list) and isinstance(other, list) and _in_same_order(one, other):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from _differing(*pair, (*path, index))
    else:
        yield path


def _in_same_order(one: list[Any], other: list[Any]) -> bool:
    """A list whose items move, as with the `keys` function, must be treated as a single field."""
    return len(one) == len(other) and not any(
        ours != theirs and ours in other for ours, theirs in zip(one, other, strict=True)
    )
