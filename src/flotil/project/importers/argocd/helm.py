"""Translate a Helm source. Values files come first, then inline values, then the parameters."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from flotil.errors import InputError
from flotil.manifests import Json, parse_documents
from flotil.manifests.merging import merge_patches
from flotil.project.importers.argocd import helm_parameters
from flotil.project.importers.argocd.model import UnsupportedError, embedded
from flotil.project.importers.argocd.repositories import Checkout, without_login
from flotil.project.importers.argocd.source_context import AppSource, inside
from flotil.project.importers.fields import Fields
from flotil.sources.files import read_content

# flotil decrypts SOPS files by itself, so it needs none of the schemes of helm-secrets.
_SECRETS_SCHEME = re.compile(r"^secrets(?:\+[-\w]+://[^?]*\?|://)")


class _File(NamedTuple):
    checkout: Checkout | None
    """It is None for a file in a packaged chart."""
    path: str


def translate(source: AppSource) -> Json:
    options = source.fields.section("helm")
    options.ignore("version", "skipTests")
    files = list(_values_files(source, options))
    home = source.checkout or next((each.checkout for each in files if each.checkout), None)
    # A source reads one repository. From the first file of another, the values are copied.
    kept = next((at for at, f in enumerate(files) if f.checkout not in (None, home)), len(files))
    values: Json = {}
    for file in files[kept:]:
        values = merge_patches(values, _values_in(file, options))
    if files[kept:]:
        problem = f"A source reads one repository, so {files[kept].path} was copied from another."
        source.findings.note(options, "valueFiles", problem, "Make later changes in the copy.")
    values = merge_patches(values, _inline_values(options))
    spec: Json = _chart(source) | {
        "releaseName": options.text("releaseName") or source.app.name,
        "namespace": _namespace(source, options),
        "skipCRDs": options.flag("skipCrds"),
        "skipSchemaValidation": options.flag("skipSchemaValidation"),
        "valuesFiles": [
            file.checkout.place(file.path) if file.checkout else f"chart://{file.path}"
            for file in files[:kept]
        ],
        "values": _with_parameters(values, source, options, files[:kept]),
    }
    helm = {"helm": {key: value for key, value in spec.items() if value}}
    return {"git": home.git, **helm} if home and home.git else helm


def _chart(source: AppSource) -> Json:
    fields = source.fields
    if checkout := source.checkout:
        return {"chart": f"./{source.path}" if checkout.git else checkout.place(source.path)}
    url, version = without_login(fields.text("repoURL")), fields.text("targetRevision")
    if url.startswith("oci://"):
        return {"chart": url.rstrip("/"), "version": version}
    repo = url if "://" in url else f"oci://{url}"
    return {"chart": fields.required("chart"), "repo": repo, "version": version}


def _namespace(source: AppSource, options: Fields) -> str:
    own = options.text("namespace")
    if own in ("", source.app.spec.section("destination").text("namespace")):
        return ""
    problem = "Objects that name no namespace go to this one, where Argo CD uses the destination's."
    source.findings.note(options, "namespace", problem, "Check that the diff creates nothing.")
    return own


def _locate(source: AppSource, options: Fields, key: str, text: str) -> _File:
    ref, _, rest = text.partition("/")
    if ref in source.refs:
        path = source.substitute(rest, options, key).lstrip("/")
        return _File(source.refs[ref], inside(options, key, path))
    if re.fullmatch(r"\$(?!ARGOCD_)[-\w]+", ref):
        raise options.error(key, f"uses {ref}, but no source has that ref")
    path = source.substitute(text, options, key)
    if "://" in path:
        problem = "A Bundle reads no values from a URL."
        raise UnsupportedError(options, key, problem, "Save the file in the repository.")
    start = source.path if source.checkout else "."
    return _File(source.checkout, inside(options, key, posixpath.join(start, path).lstrip("/")))


def _values_files(source: AppSource, options: Fields) -> Iterator[_File]:
    optional = options.flag("ignoreMissingValueFiles")
    texts = (_SECRETS_SCHEME.sub("", text) for text in options.texts("valueFiles"))
    files = [_locate(source, options, "valueFiles", text) for text in texts]
    for file in files:
        is_glob = bool(re.search(r"[*?\[]", file.path))
        if not (file.checkout and file.checkout.root):
            if is_glob or (optional and file.path != "values.yaml"):
                problem = f"{file.path} was not read, and a Bundle needs each file to exist."
                source.findings.partial(options, "valueFiles", problem, "List those that exist.")
            yield file
        elif is_glob:
            root = file.checkout.root
            pattern = re.sub(r"\*\*+(?!/)|(?<=[^/])\*\*+", "*", file.path)
            paths = sorted(each.relative_to(root).as_posix() for each in root.glob(pattern))
            if not (paths or optional):
                raise options.error("valueFiles", f"{file.path} matches no file")
            problem = f"The files that {file.path} matches are listed one by one."
            source.findings.note(options, "valueFiles", problem, "Add new ones to valuesFiles.")
            yield from (f for path in paths if (f := _File(file.checkout, path)) not in files)
        elif (file.checkout.root / file.path).is_file():
            yield file
        elif optional:
            problem = f"{file.path} does not exist, so it is left out."
            source.findings.note(options, "valueFiles", problem, "List it once you create it.")
        else:
            raise options.error("valueFiles", f"{file.path} is not in the repository")


def _read(file: _File, options: Fields, key: str) -> bytes:
    if file.checkout is None:
        problem = f"The import would have to read {file.path} from the packaged chart."
        raise UnsupportedError(options, key, problem, "Move that file to a Git repository.")
    return read_content(file.checkout.require() / file.path, file.checkout.name(file.path))


def _values_in(file: _File, options: Fields) -> Json:
    values = _parsed(_read(file, options, "valueFiles"), file.path)
    if "sops" in values:
        problem = f"{file.path} is encrypted, and its values would have to be copied."
        raise UnsupportedError(options, "valueFiles", problem, "Move it to the chart's repository.")
    return values


def _parsed(data: bytes, name: str) -> Json:
    values: Json = {}
    for document, origin in parse_documents(data, name):
        if not isinstance(document, dict):
            raise InputError(f"{origin}: values must be a map")
        values = merge_patches(values, document)
    return values


def _inline_values(options: Fields) -> Json:
    """With `valuesObject`, Argo CD does not read `values` at all."""
    options.ignore("values")
    if (given := options.take("valuesObject", dict)) is not None:
        return given
    if not isinstance(values := embedded(options, "values") or {}, dict):
        raise options.error("values", "must hold a map")
    return values


def _with_parameters(values: Json, source: AppSource, options: Fields, files: list[_File]) -> Json:
    settings: list[tuple[Fields, Any]] = []
    for entry in sorted(options.sections("parameters"), key=lambda p: p.flag("forceString")):
        text, is_text = (
            source.substitute(entry.text("value"), entry, "value"),
            entry.flag("forceString"),
        )
        if helm_parameters.is_large_number(text) and not is_text:
            problem = "The number is given as a string, or Helm would print it with an exponent."
            source.findings.note(entry, "value", problem, "Check that the diff shows no change.")
        settings.append((entry, helm_parameters.parse_value(text, as_string=is_text)))
    for entry in options.sections("fileParameters"):
        file = _locate(source, entry, "path", entry.required("path"))
        problem = f"The text of {file.path} was copied into the values."
        source.findings.note(entry, "path", problem, "Make later changes in the copy.")
        settings.append((entry, _read(file, entry, "path").decode(errors="replace")))
    for entry, value in settings:
        if (path := helm_parameters.parse_name(entry.required("name"))) is None:
            raise entry.error("name", "is not the name of a value, such as image.tag or hosts[0]")
        below: Json = {}
        for file in files if any(isinstance(step, int) for step in path) else ():
            below = merge_patches(below, _values_in(file, options))
        values = helm_parameters.with_value(values, path, value, below)
    return values
