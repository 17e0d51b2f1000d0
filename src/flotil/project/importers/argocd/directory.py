"""Translate a source of plain manifests, so that a Bundle reads the files that Argo CD reads."""

import os
import re
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json, dig, parse_documents
from flotil.project.importers.argocd.globs import matches_text
from flotil.project.importers.argocd.model import UnsupportedError
from flotil.project.importers.argocd.source_context import AppSource
from flotil.sources.files import read_content

_SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet")


def translate(source: AppSource) -> Json:
    options, checkout = source.fields.section("directory"), source.checkout
    include, exclude = options.text("include"), options.text("exclude")
    recurses = options.flag("recurse")
    # Argo CD's `*` crosses folders.
    includes, excludes = ([re.sub(r"\*+", "**", g)] if g else [] for g in (include, exclude))
    excludes += [] if recurses else ["*/**"]
    if checkout and checkout.root:
        folder = checkout.root / source.path
        files = [
            name
            for name in _files(folder, recurses=recurses)
            if matches_text(include or "*", name) and not (exclude and matches_text(exclude, name))
        ]
        if any(name.endswith(".jsonnet") for name in files):
            raise UnsupportedError(
                source.fields,
                "path",
                "The folder has Jsonnet files, which a Bundle does not evaluate.",
                "Write what `jsonnet` prints to a folder, and give that folder a Bundle.",
            )
        options.ignore("jsonnet")
        others = [name for name in files if not _holds_manifests(folder / name)]
        hidden = [name for name in files if re.search(r"(?:^|/)\.", name) and name not in others]
        if hidden:
            problem = f"Argo CD reads {hidden[0]}, and flotil skips names that start with a dot."
            source.findings.partial(source.fields, "path", problem, "Rename it.")
        if len(others) == len(files):
            problem = "The folder has no manifests."
            raise UnsupportedError(source.fields, "path", problem, "Add a Bundle once it has some.")
        excludes += [re.sub(r"([*?\[{])", r"[\1]", n) for n in others if not n.startswith(".")]
    spec = {"path": checkout.place(source.path) if checkout else source.path}
    return spec | {key: v for key, v in (("include", includes), ("exclude", excludes)) if v}


def _files(folder: Path, *, recurses: bool) -> list[str]:
    found = []
    for at, names, files in os.walk(folder):
        names[:] = [name for name in names if recurses and name != ".git"]
        found += [Path(at, name) for name in files if name.endswith(_SUFFIXES)]
    return sorted(file.relative_to(folder).as_posix() for file in found if file.is_file())


def _holds_manifests(file: Path) -> bool:
    """Argo CD passes over a file that is marked, or that does not look like manifests."""
    data = read_content(file, str(file))
    if not data.strip() or b"+argocd:skip-file-rendering" in data:
        return False
    if all(word in data for word in (b"apiVersion", b"kind", b"metadata")):
        return True
    try:
        return all(dig(value, "kind") for value, _ in parse_documents(data, str(file)))
    except InputError:
        return False
