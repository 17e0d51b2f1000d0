"""Lay folded Bundles out as files, and write all of them or none, over no other file."""

import contextlib
import glob
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from flotil.errors import InputError
from flotil.manifests import Json, dig
from flotil.project.documents import format_document
from flotil.project.importers.folding import FoldedBundle
from flotil.project.importers.model import App, ImportedCluster, NewFile
from flotil.project.importers.rendering import files_of, with_paths
from flotil.project.layout import to_name
from flotil.project.loader import Project
from flotil.spec.project import PROJECT_FILE

FLEET_FILE = "fleet.yaml"
REPORT_FILE = "IMPORT.md"
_ANOTHER_FOLDER = "Choose another folder for the project."


def bundle_path(bundle: FoldedBundle) -> str:
    return f"{to_name(bundle.apps[0].group) or 'apps'}/{bundle.name}/bundle.yaml"


def lay_out(
    name: str, bundles: Sequence[FoldedBundle], fleet: Sequence[ImportedCluster], out: Path
) -> dict[str, bytes]:
    """Return the project's files by their paths from `out`. The Project file is the last."""
    out, files, listed = out.resolve(), dict[str, bytes](), []
    for bundle in bundles:
        path = bundle_path(bundle)
        files |= _bundle_files(bundle, path, out)
        group = path.partition("/")[0]
        # A glob in a folder that exists could match files that are not the project's.
        listed.append(glob.escape(path) if (out / group).exists() else f"{group}/*/bundle.yaml")
    spec: Json = {"bundles": list(dict.fromkeys(listed))}
    if fleet:
        spec["fleet"] = FLEET_FILE
        clusters = [_fleet_entry(cluster) for cluster in fleet]
        files[FLEET_FILE] = format_document("Fleet", name, {"clusters": clusters}).encode()
    return files | {PROJECT_FILE: format_document("Project", name, spec).encode()}


def _fleet_entry(cluster: ImportedCluster) -> Json:
    entry = {"name": cluster.name, "context": cluster.context or cluster.name}
    more = {"labels": dict(cluster.labels), "vars": dict(cluster.vars)}
    return entry | {key: value for key, value in more.items() if value}


def _bundle_files(bundle: FoldedBundle, path: str, out: Path) -> dict[str, bytes]:
    folder = PurePosixPath(path).parent
    placed: dict[str, object] = {"bundle.yaml": None}

    def spell(file: Path | NewFile) -> str:
        if isinstance(file, Path):
            return os.path.relpath(file.parent.resolve() / file.name, out / folder)
        name, (stem, suffix), number = file.name, os.path.splitext(file.name), 1  # noqa: PTH122
        while placed.setdefault(name, file) != file:
            number += 1
            name = f"{stem}-{number}{suffix}"
        for relative, data in files_of(replace(file, name=name)).items():
            if relative.startswith("/") or ".." in relative.split("/"):
                raise InputError(f"{bundle.apps[0].origin}: a file's name leads out of its folder")
            files[str(folder / relative)] = data
        return name

    files: dict[str, bytes] = {}
    text = format_document("Bundle", bundle.name, with_paths(bundle.spec, spell))
    return {path: text.encode()} | files


def refuse_inside_source(apps: Sequence[App], out: Path, names: Sequence[str]) -> None:
    """A new file in a folder of manifests or a chart would be deployed, by the old tool too."""
    root = out.resolve()
    above = {folder: name for name in names for folder in (root / name).parents}
    for app, source in ((one, each) for one in apps for each in one.spec["sources"]):
        generated = source.get("kustomize") if dig(source, "build", "generate") else None
        for path in (source.get("path"), dig(source, "helm", "chart"), generated):
            if isinstance(path, Path) and (name := above.get(path.resolve())):
                raise InputError(
                    f"{out / name} would be inside {path}, so {app.name} would read the project's "
                    "own files",
                    remedy=_ANOTHER_FOLDER,
                )


def refuse_existing(out: Path, names: Sequence[str]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder", remedy=_ANOTHER_FOLDER)
    if taken := next((out / name for name in names if os.path.lexists(out / name)), None):
        raise InputError(f"{taken} exists already", remedy=_ANOTHER_FOLDER)
    folders = (out / folder for name in names for folder in PurePosixPath(name).parents[:-1])
    if link := next((folder for folder in folders if folder.is_symlink()), None):
        raise InputError(f"{link} is a link to another folder", remedy=_ANOTHER_FOLDER)


def write(out: Path, files: Mapping[str, bytes]) -> None:
    """Create the files and check that they load. On any failure, remove them again.

    A new folder appears by one rename, so that not even a kill leaves a part of it.
    """
    out = out.resolve()
    root = path = out if out.exists() else out.with_name(f".{out.name}-{secrets.token_hex(4)}")
    with contextlib.ExitStack() as undo:
        try:
            for name, data in files.items():
                path = root / name
                for folder in [each for each in reversed(path.parents) if not each.is_dir()]:
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                with path.open("xb") as file:
                    undo.callback(path.unlink)
                    file.write(data)
            Project.from_file(root)
            if root != out:
                root.rename(out)
        except OSError as error:
            shown = out / path.relative_to(root)
            raise InputError(f"{shown} cannot be written: {error.strerror}") from None
        undo.pop_all()
