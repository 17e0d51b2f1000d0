"""Build a Kustomization's folder as Flux does, with no network and no decryption."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json, dump_yaml, parse_documents, read_manifests
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux.ignore_files import ignored_below
from flotil.project.importers.flux.model import Contents, FluxObject, Location, NotImportedError
from flotil.project.importers.flux.sources import path_in
from flotil.project.importers.model import Severity
from flotil.sources.content import LOCAL_TREE
from flotil.sources.files import has_kustomization, read_content, read_file
from flotil.sources.kustomize.builder import check_line_ends
from flotil.sources.kustomize.command import build_error
from flotil.sources.kustomize.edits import edited_kustomization
from flotil.sources.kustomize.mirror import build_with
from flotil.sources.kustomize.scanner import REMOTE, Scanner
from flotil.sources.session import SourceContext
from flotil.spec.decoder import convert
from flotil.spec.errors import FieldError
from flotil.spec.globs import FileFilter
from flotil.spec.kustomize import BuildSpec

_NO_FETCH = ("resources", "bases", "components")


@dataclass(frozen=True)
class Built:
    documents: list[str]
    """The text of each object, as Kustomize wrote it."""
    files: list[Path]
    """The resources and patches that it read."""
    contents: Contents


def edits_of(fields: Fields) -> Json:
    """Read the patches and images of a Kustomization or a post-renderer."""
    patches = [
        _present(patch=x.required("patch"), target=_target(x)) for x in fields.sections("patches")
    ]
    patches += ({"patch": each} for each in fields.take("patchesStrategicMerge", list) or ())
    patches += (
        _present(patch=each.take("patch", list), target=_target(each))
        for each in fields.sections("patchesJson6902")
    )
    images = [
        _present(
            name=each.required("name"), **{k: each.text(k) for k in ("newName", "newTag", "digest")}
        )
        for each in fields.sections("images")
    ]
    return _present(patches=patches, images=[each for each in images if len(each) > 1])


def _target(patch: Fields) -> Json:
    return _present(**patch.take("target", dict) or {})


def _present(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def build_of(kustomization: FluxObject, folder: Path | None) -> Json:
    """Return the `build` of a source, less what depends on the folder's files."""
    spec = kustomization.spec
    components = spec.texts("components")
    if folder and spec.flag("ignoreMissingComponents"):
        components = [each for each in components if os.path.lexists(folder / each)]
    return _present(
        namespace=spec.text("targetNamespace"),
        namePrefix=spec.text("namePrefix"),
        nameSuffix=spec.text("nameSuffix"),
        components=components,
    ) | edits_of(spec)


async def build(kustomization: FluxObject, location: Location, context: SourceContext) -> Built:
    assert location.folder
    spec = kustomization.spec
    folder = location.folder / path_in(location, spec, "path", spec.text("path"))
    if not os.path.isdir(folder):  # noqa: PTH112
        problem = f"{LOCAL_TREE.name(folder)} is not a folder."
        raise NotImportedError(spec, "path", problem, "Correct the path.")
    contents = Contents(
        [], is_generated=not has_kustomization(folder), is_local=not location.remote
    )
    if contents.is_generated:
        extra = location.source.spec.take("ignore", str) if location.source else None
        contents.ignored = ignored_below(folder, location.folder, extra)
        _report_hidden(kustomization, folder)
    given = build_of(kustomization, folder) | {"generate": True, "loadRestrictor": "none"}
    try:
        settings = convert(given, BuildSpec, ("spec",))
    except FieldError as error:
        raise error.error(str(spec.origin())) from None
    chosen = FileFilter(exclude=tuple(contents.ignored))
    edited = edited_kustomization(folder, LOCAL_TREE, settings, chosen)
    scanner = Scanner(LOCAL_TREE, context.access, edited, settings)
    scanner.check(folder)
    contents.is_whole, fetches = not scanner.partial, scanner.partial or scanner.names_urls
    # The second scan refuses whatever would still be fetched.
    scanner = Scanner(
        LOCAL_TREE, context.access, edited | dict(_without_remotes(scanner)), settings
    )
    scanner.offline = fetches
    scanner.check(folder)
    done = await build_with({}, scanner, context)
    for file in scanner.inputs:
        data = read_content(file, scanner.name(file))
        check_line_ends(data, scanner.name(file))
        if done.status:  # This gives a line, which Kustomize does not.
            is_blamed = "accumulating resources" in done.stderr and file.name in done.stderr
            (read_manifests if is_blamed else parse_documents)(data, scanner.name(file))
        elif not data:
            problem = f"{scanner.name(file)} is empty, which flotil takes for a failed write."
            kustomization.report(spec, "path", problem, "Put a comment in it.")
    if done.status:
        raise build_error(scanner.name(folder), done.stderr)
    contents.reads_outside = any(map(scanner.outside_files, scanner.configs))
    for each in scanner.generator_inputs:
        contents.generator_files[read_content(each.path, scanner.name(each.path))] = each.path
    documents = re.split(r"(?m)^---\n", done.stdout.decode(errors="replace"))
    return Built([each for each in documents if each.strip()], list(scanner.inputs), contents)


def _without_remotes(scanner: Scanner) -> Iterator[tuple[Path, bytes]]:
    for config in scanner.configs:
        for document in config.documents[:1] if config.file else ():
            lists = {
                k: v
                for k in _NO_FETCH
                if isinstance(document, dict) and isinstance(v := document.get(k), list)
            }
            local = {k: [x for x in v if not REMOTE.match(str(x))] for k, v in lists.items()}
            if config.file and local != lists:
                # A patch that names an object of the remote base would now fail.
                patches = [x for x in document.get("patches") or () if "target" in x]
                kept = document | local | {"patches": patches, "patchesStrategicMerge": []}
                yield config.file, dump_yaml([kept]).encode()


def _report_hidden(kustomization: FluxObject, folder: Path) -> None:
    for current, folders, files in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if name not in (".git", ".github", ".circleci")
            and not has_kustomization(Path(current, name))
        ]
        for path in (Path(current, name) for name in files if name.endswith((".yaml", ".yml"))):
            if "/." in f"/{path.relative_to(folder)}":
                with suppress(InputError):
                    if re.search(rb"(?m)^kind:", read_file(path)):
                        problem = (
                            f"Flux applies {LOCAL_TREE.name(path)}, and flotil skips hidden files."
                        )
                        kustomization.report(
                            kustomization.spec, "path", problem, "Rename it.", Severity.PARTIAL
                        )
