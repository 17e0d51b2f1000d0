"""Translate an Application's Kustomize options, which edit the folder's own kustomization."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json, parse_documents
from flotil.project.importers.argocd.model import text_map
from flotil.project.importers.argocd.source_context import AppSource
from flotil.project.importers.fields import Fields
from flotil.sources.files import read_content

FILE_NAMES = ("kustomization.yaml", "kustomization.yml", "Kustomization")


def translate(source: AppSource, build_options: str) -> Json:
    options, checkout = source.fields.section("kustomize"), source.checkout
    folder = checkout.root / source.path if checkout and checkout.root else None
    options.ignore("forceCommonLabels", "forceCommonAnnotations")

    def filled(key: str) -> dict[str, str]:
        return {k: source.substitute(v, options, key) for k, v in text_map(options, key).items()}

    labels: Json = {"pairs": filled("commonLabels")}
    if options.flag("labelIncludeTemplates"):
        labels["includeTemplates"] = True
    if not options.flag("labelWithoutSelector"):
        labels = {"pairs": labels["pairs"], "includeSelectors": True}
    components = options.texts("components")
    if folder and options.flag("ignoreMissingComponents"):
        components = [each for each in components if (folder / each).exists()]
    substitutes = options.flag("commonAnnotationsEnvsubst")
    build: Json = {key: options.text(key) for key in ("namePrefix", "nameSuffix", "namespace")} | {
        "images": [
            _image(source.substitute(text, options, "images")) for text in options.texts("images")
        ],
        "replicas": [_replicas(each) for each in options.sections("replicas")],
        "labels": [labels] if labels["pairs"] else [],
        "commonAnnotations": (
            filled("commonAnnotations") if substitutes else text_map(options, "commonAnnotations")
        ),
        "patches": [_patch(each, folder) for each in options.sections("patches")],
        "components": components,
    }
    if "LoadRestrictionsNone" in build_options:
        build["loadRestrictor"] = "none"
    if folder and any(body.get("helmCharts") for _, body in kustomizations(folder)):
        build["enableHelm"] = True
    if options.text("version"):
        problem = "flotil runs the kustomize on your PATH."
        source.findings.note(options, "version", problem, "Install that version if the diff asks.")
    spec: Json = {"kustomize": checkout.place(source.path) if checkout else source.path}
    build = {key: value for key, value in build.items() if value}
    return spec | ({"build": build} if build else {})


def kustomizations(folder: Path, seen: set[Path] | None = None) -> Iterator[tuple[Path, Json]]:
    """Yield the kustomization of a folder and of each local base. Kustomize reports a bad one."""
    seen = set() if seen is None else seen
    with suppress(InputError, OSError, ValueError):
        file = next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)
        if file is None or folder.resolve() in seen:
            return
        seen.add(folder.resolve())
        for body, _ in parse_documents(read_content(file, str(file)), str(file)):
            if isinstance(body, dict):
                yield folder, body
                for entry in entries(body):
                    yield from kustomizations(folder / entry, seen)


def entries(body: Json) -> list[str]:
    lists = (body.get(key) for key in ("resources", "bases", "components"))
    return [e for each in lists if isinstance(each, list) for e in each if isinstance(e, str)]


def _image(text: str) -> Json:
    """Read `[NAME=]IMAGE[:TAG][@DIGEST]`, as `kustomize edit set image` does."""
    name, renames, image = text.rpartition("=")
    image, _, digest = image.partition("@")
    image, tag = found.groups() if (found := re.fullmatch("(.*):([^:/]*)", image)) else (image, "")
    fields = {"name": name or image, "newName": renames and image, "newTag": tag, "digest": digest}
    return {key: value for key, value in fields.items() if value not in ("", "*")}


def _replicas(entry: Fields) -> Json:
    if not re.fullmatch("[0-9]{1,9}", count := str(entry.take("count", object))):
        raise entry.error("count", "must be a whole number")
    return {"name": entry.required("name"), "count": int(count)}


def _patch(entry: Fields, folder: Path | None) -> Json:
    text = entry.text("patch")
    if path := entry.text("path"):
        if not (folder and (folder / path).resolve().is_relative_to(folder.resolve())):
            raise entry.error("path", "is not a file of the kustomization's folder")
        text = read_content(folder / path, str(folder / path)).decode(errors="replace")
    more = {key: entry.take(key, dict) for key in ("target", "options")}
    return {"patch": text} | {key: value for key, value in more.items() if value}
