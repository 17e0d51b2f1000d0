"""Read a Bundle from a file or from Python data. Both get the same checks."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from flotil.errors import InputError
from flotil.manifests.documents import documents
from flotil.manifests.objects import Origin
from flotil.manifests.parsed import Document, FieldPath
from flotil.manifests.values import NotJsonError, json_copy
from flotil.spec.checks import check_spec
from flotil.spec.outline import Outline, outline
from flotil.spec.problems import Problem, closest, shown
from flotil.spec.shape import convert
from flotil.spec.types import BundleFile, BundleSpec

_START = "A Bundle file starts with `apiVersion: flotil.dev/v1alpha1` and `kind: Bundle`."
_MANIFESTS = "Pass manifests with -f, or name their file under a Bundle's spec.sources."


def read_bundle_file(data: bytes, file: str) -> BundleFile:
    """Read a file that holds exactly one Bundle. Source paths stay as written."""
    document = _only_document(data, file)
    places = outline(data)
    try:
        if places.repeated:
            raise Problem(places.repeated[0], "written twice", "Merge the two, or remove one.")
        bundle = convert(document.value, BundleFile)
        if not bundle.spec.sources:
            raise Problem(("spec", "sources"), "no sources", "List one, like `- path: deploy/`.")
        check_spec(bundle.spec)
    except Problem as problem:
        raise problem.error(str(Origin(file, _line(problem.path, document, places)))) from None
    return bundle


def spec_from_mapping(spec: Mapping[str, Any]) -> BundleSpec:
    """Copy and check a spec spelt as in the file. It need not have sources."""
    try:
        result = convert(json_copy(spec), BundleSpec, ("spec",))
        check_spec(result)
    except NotJsonError as error:
        remedy = "Use only dicts with string keys, lists, strings, numbers and bools."
        raise Problem(("spec", *error.path), str(error), remedy).error() from None
    except Problem as problem:
        raise problem.error() from None
    return result


def _only_document(data: bytes, file: str) -> Document:
    found = list(islice(documents(data, file), 2))
    if not found:
        raise InputError(f"{file}: the file holds no Bundle", remedy=_START)
    _check_is_bundle(found[0].value, Origin(file, found[0].line_of(())))
    if len(found) > 1:
        raise InputError(
            f"{file}:{found[1].line_of(())}: a second document; a Bundle file holds exactly one",
            remedy=f"Give each Bundle its own file. {_MANIFESTS}",
        )
    return found[0]


def _check_is_bundle(value: Any, origin: Origin) -> None:
    """Tell another sort of file from a Bundle with a mistake, which gets a finer error later."""
    if not isinstance(value, dict):
        raise InputError(f"{origin}: not a Bundle: it is not a map of fields", remedy=_START)
    version, kind = value.get("apiVersion"), value.get("kind")
    if not (isinstance(version, str) and isinstance(kind, str)):
        if not any(closest(key, ("apiVersion", "kind"), 0.8) for key in islice(value, 100)):
            raise InputError(f"{origin}: not a Bundle: it has no apiVersion or kind", remedy=_START)
    elif closest(version.partition("/")[0], ["flotil.dev"], 0.7):
        if kind in ("Fleet", "ClusterDef"):
            problem = f"kind {kind} is not supported by this release of flotil"
            raise InputError(f"{origin}: {problem}", remedy=_START)
    elif kind == "Bundle":
        raise InputError(
            f"{origin}: apiVersion: not flotil's Bundle", remedy=f"{_START} {_MANIFESTS}"
        )
    else:
        raise InputError(
            f"{origin}: this is a manifest of kind {shown(kind)}, not a Bundle", remedy=_MANIFESTS
        )


def _line(path: FieldPath, document: Document, places: Outline) -> int:
    """The line of a field, or of its nearest parent that is written in the file."""
    for length in range(len(path), 0, -1):
        if path[:length] in places.lines:
            return places.lines[path[:length]]
    value, present = document.value, 0
    for step in path:
        if isinstance(value, dict) and step not in value:
            break
        value, present = value[step], present + 1
    return document.line_of(path[:present])
