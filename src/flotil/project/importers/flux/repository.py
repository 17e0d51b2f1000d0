"""Find the clusters of a Flux repository, and follow each one's Kustomizations to the end."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import (
    Json,
    ObjectRef,
    Origin,
    dig,
    manifests_from_objects,
    parse_documents,
    read_manifests,
)
from flotil.manifests.variables import opts_out
from flotil.project.importers.fields import Fields, unreadable
from flotil.project.importers.flux import building
from flotil.project.importers.flux.model import (
    HELM_RELEASE,
    HOME,
    KUSTOMIZATION,
    SOURCES,
    FluxObject,
    Installation,
    is_flux_group,
)
from flotil.project.importers.flux.post_build import is_ready, scope_of, settle
from flotil.project.importers.flux.sources import identity, locate, note_unread, source_ref
from flotil.project.importers.flux.variables import names_in_text
from flotil.project.importers.model import Finding, ImportedCluster, ImportRequest, Severity
from flotil.sources.content import LOCAL_TREE
from flotil.sources.files import read_content
from flotil.sources.model import SourceAccess
from flotil.sources.session import SourceContext
from flotil.spec.document import read_with_lines
from flotil.util.tasks import gather
from flotil.util.text import join_first

_BUILDS_AT_ONCE = 4
_MAX_OBJECTS = 20_000
_SHARED_FOLDERS = ("base", "common", "shared", "components", "templates")


@dataclass(frozen=True)
class Document:
    """A Flux object as it is written."""

    file: Path
    body: Json
    line_of: Callable[[Any], int]

    def is_a(self, kind: tuple[str, str]) -> bool:
        group = str(self.body.get("apiVersion")).partition("/")[0]
        return (group, self.body.get("kind")) == kind


def _documents(file: Path) -> list[Document]:
    name = LOCAL_TREE.name(file)
    data = read_content(file, name)
    found = read_with_lines(data, name) if b"fluxcd." in data or b"sync:" in data else []
    return [Document(file, body, lines) for body, lines in found if isinstance(body, dict)]


async def read_repository(request: ImportRequest) -> tuple[list[Installation], list[Finding]]:
    assert request.path
    if not os.path.exists(request.path):  # noqa: PTH110
        raise LOCAL_TREE.error(request.path, "no such file or folder", "Check the path.")
    if not request.path.is_dir():
        raise LOCAL_TREE.error(
            request.path, "not a folder", "Name the repository, or a cluster's folder."
        )
    reader = _Reader(request, request.path)
    try:
        return await reader.read()
    finally:
        await reader.context.close()


class _Reader:
    def __init__(self, request: ImportRequest, given: Path) -> None:
        self.context = SourceContext(SourceAccess())
        self._request, self._given = request, given
        self._documents = cache(_documents)
        self._used: set[str] = set()
        self._slots = asyncio.Semaphore(_BUILDS_AT_ONCE)
        # Paths stay relative if the user's is, so that messages are short.
        spell = Path if given.is_absolute() else lambda path: Path(os.path.relpath(path))
        self._spell: Callable[[Path], Path] = spell
        real = given.resolve()
        self._top = next((x for x in (real, *real.parents) if os.path.lexists(x / ".git")), None)

    async def read(self) -> tuple[list[Installation], list[Finding]]:
        documents, broken = self._scan()
        entries = self._entries(documents)
        if not entries:
            raise (
                broken[0]
                if broken
                else LOCAL_TREE.error(
                    self._given, "it holds no Flux Kustomization or HelmRelease", "Check the path."
                )
            )
        names = _cluster_names(entries)
        chosen = list(dict.fromkeys(self._request.environments)) or list(names)
        if unknown := [each for each in chosen if each not in names]:
            remedy = f"The folders of clusters are: {join_first(list(names))}."
            raise InputError(f"{self._given}: it has no cluster {unknown[0]}", remedy=remedy)
        contexts = self._request.contexts
        if contexts and len(contexts) != len(chosen):
            raise InputError(
                f"{self._given}: the contexts do not match its clusters, {join_first(chosen)}",
                remedy="Give one context for each cluster, in that order, or none.",
            )
        found = []
        for at, name in enumerate(chosen):
            flux = Installation(ImportedCluster(name, contexts[at] if contexts else None))
            await self._expand(flux, names[name], documents)
            found.append(flux)
        return found, [] if self._request.environments else self._unused(documents, broken)

    def _scan(self) -> tuple[list[Document], list[InputError]]:
        documents, broken = [], []
        for folder, folders, files in os.walk(self._given):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(x for x in files if x.endswith((".yaml", ".yml"))):
                try:
                    documents += self._documents(self._spell(Path(folder, name).resolve()))
                except InputError as error:
                    broken.append(error)
        for each in documents:
            for group, kind in (KUSTOMIZATION, HELM_RELEASE):
                is_in_group = str(each.body.get("apiVersion")).startswith(f"{group}/")
                if is_in_group and "kind" in each.body and each.body["kind"] != kind:
                    fields = Fields(each.body, LOCAL_TREE.name(each.file), each.line_of)
                    broken.append(fields.error("kind", f"must be {kind}"))
        return documents, broken

    def _unused(self, documents: list[Document], broken: list[InputError]) -> list[Finding]:
        """Report what no cluster's folder leads to, since a cluster may have been missed."""
        findings = []
        remedy = "If a cluster applies it, import that cluster's folder, or the cluster itself."
        for each in documents:
            if os.path.realpath(each.file) not in self._used and (
                each.is_a(KUSTOMIZATION) or each.is_a(HELM_RELEASE)
            ):
                origin = Origin(LOCAL_TREE.name(each.file), each.line_of(()))
                problem = "No Kustomization that was read leads to it."
                findings.append(
                    Finding(origin, each.body["kind"], problem, remedy, "", Severity.NOTE)
                )
        remedy = "Correct it if Flux uses it."
        return findings + [unreadable(error, self._given, remedy) for error in broken]

    def _entries(self, documents: list[Document]) -> list[Path]:
        """Find the folders that clusters start from, by the most certain sign that there is."""
        own = [each for each in documents if each.is_a(KUSTOMIZATION)]
        given = self._given.resolve()

        def around(file: Path, path: object) -> Path | None:
            """Return the folder above a file whose path ends in `path`."""
            parts = Path(os.path.normpath(f"./{path}")).parts if isinstance(path, str) else ()
            above = file.resolve().parents
            return next((x for x in above if parts and x.parts[-len(parts) :] == parts), None)

        # `flux bootstrap` writes a Kustomization that applies its own folder.
        found = [
            around(x.file, dig(x.body, "spec", "path"))
            for x in own
            if x.file.parent.name == dig(x.body, "metadata", "name")
            or x.file.name.startswith("gotk-")
        ]
        for each in documents:
            sync = dig(each.body, "spec", "sync") or dig(
                each.body, "spec", "values", "instance", "sync"
            )
            if isinstance(path := dig(sync, "path"), str) and dig(sync, "url"):
                found.append((self._top or given) / os.path.normpath(f"./{path}"))
        certain = [x for x in found if x and os.path.isdir(x) and x.is_relative_to(given)]  # noqa: PTH112
        files = [each.file.resolve() for each in own]
        by_name = [
            folder
            for file in files
            for folder in file.parents
            if folder.parent.name == "clusters"
            and folder.is_relative_to(given)
            and folder.name not in _SHARED_FOLDERS
            and not any(x.is_relative_to(folder) or folder.is_relative_to(x) for x in certain)
            and (not certain or any(x.parent == folder.parent for x in certain))
        ]
        if certain or by_name:
            return sorted({*certain, *by_name})
        paths = [dig(each.body, "spec", "path") for each in own]
        tops = [
            file.parent
            for file, its in zip(files, paths, strict=True)
            if not any(around(file, path) for path in paths if path != its)
        ]
        if tops:
            return [Path(os.path.commonpath(tops))]
        return [given] if own or any(each.is_a(HELM_RELEASE) for each in documents) else []

    def _root_of(self, entry: Path, documents: list[Document]) -> Path:
        """Find the root of the source: the folder above the entry in which most paths exist."""
        inside = (
            x for x in documents if x.is_a(KUSTOMIZATION) and x.file.resolve().is_relative_to(entry)
        )
        paths = [path for each in inside if (path := _path_of(each.body))]
        limit = self._top or Path(entry.anchor)
        above = [
            x
            for x in (self._top, self._given.resolve(), entry, *entry.parents)
            if x and x.is_relative_to(limit) and entry.is_relative_to(x)
        ]
        return max(above, key=lambda root: sum(os.path.isdir(root / x) for x in paths))  # noqa: PTH112

    async def _expand(self, flux: Installation, entry: Path, documents: list[Document]) -> None:
        root = self._root_of(entry, documents)
        flux.root = self._spell(root)
        flux.checkouts = {identity(url): folder for url, folder in self._request.repos.items()}
        with suppress(OSError):
            config = ((self._top or root) / ".git/config").read_text(errors="replace")
            flux.own_urls = frozenset(map(identity, re.findall(r"(?m)^\s*url\s*=\s*(\S+)", config)))
        start = await self._start(flux, entry, root)
        pending = [x for x in flux.of_kind(KUSTOMIZATION) if x is not start or not x.is_assumed]
        done = {start, *pending}
        while pending:
            # A source, or the ConfigMap of some variables, may come from another Kustomization.
            ready = [each for each in pending if is_ready(each, flux)] or pending[:1]
            pending = [each for each in pending if each not in ready]
            results = await gather(self._build(each, flux) for each in ready)
            for each, built in zip(ready, results, strict=True):
                try:
                    if built:
                        self._add(each, built, flux)
                except InputError as error:
                    each.fail(error)
            pending += [each for each in flux.of_kind(KUSTOMIZATION) if each not in done]
            done.update(pending)
            if len(flux.objects) > _MAX_OBJECTS:
                raise LOCAL_TREE.error(entry, f"it leads to more than {_MAX_OBJECTS} Flux objects")

    async def _start(self, flux: Installation, entry: Path, root: Path) -> FluxObject:
        """Read the cluster's folder. Return the Kustomization that applies it, or a stand-in."""
        path = entry.relative_to(root).as_posix()
        source = {"kind": "GitRepository", "name": HOME}
        body = {"spec": {"path": path, "prune": True, "sourceRef": source}}
        ref = ObjectRef(*KUSTOMIZATION, HOME, HOME)
        start = FluxObject(ref, Fields(body, LOCAL_TREE.name(self._spell(entry))), is_assumed=True)
        flux.own_source = ObjectRef(SOURCES, "GitRepository", HOME, HOME)
        location = locate(start, start.spec.section("sourceRef"), flux)
        self._add(start, await building.build(start, location, self.context), flux)
        own = flux.of_kind(KUSTOMIZATION)
        for each in own:
            if _path_of(each.fields.value) == path and self._is_own(each, flux):
                # It may patch or substitute, so all that it applies is read again.
                flux.own_source = source_ref(each, each.spec.section("sourceRef"))
                kept = {k: v for k, v in flux.objects.items() if k == flux.own_source}
                flux.objects, each.parent = {each.ref: each, **kept}, None
                flux.declared.clear()
                for other in kept.values():
                    other.parent = each
                return each
        # The Flux Operator makes the source itself, and it may be an OCIRepository.
        for each in own:
            with suppress(InputError):
                used = source_ref(each, each.spec.section("sourceRef"))
                if used.name == used.namespace and used.kind != "ExternalArtifact":
                    flux.own_source = used
                    source |= {"kind": used.kind, "name": used.name, "namespace": used.namespace}
                    start.ref = ObjectRef(*KUSTOMIZATION, used.namespace, used.name)
        flux.objects = {start.ref: start} | flux.objects
        return start

    def _is_own(self, kustomization: FluxObject, flux: Installation) -> bool:
        """Whether a Kustomization with the path of a cluster's folder means this repository's."""
        ref = source_ref(kustomization, kustomization.spec.section("sourceRef"))
        source = flux.objects.get(ref)
        is_known = source and identity(source.spec.text("url")) in flux.own_urls
        return (
            bool(is_known)
            or ref.name == ref.namespace
            or not source
            or _path_of(kustomization.fields.value) != "."
        )

    async def _build(self, kustomization: FluxObject, flux: Installation) -> building.Built | None:
        try:
            if kustomization.failure or "kubeConfig" in kustomization.spec:
                return None
            location = locate(kustomization, kustomization.spec.section("sourceRef"), flux)
            if location.folder is None:
                note_unread(kustomization, location)
                return None
            async with self._slots:
                return await building.build(kustomization, location, self.context)
        except InputError as error:
            kustomization.fail(error)
            return None

    def _add(self, owner: FluxObject, built: building.Built, flux: Installation) -> None:
        """Substitute in a build's output, and note the objects in it."""
        self._used.update(map(os.path.realpath, built.files))
        scope, contents, unset = scope_of(owner, flux), built.contents, set[str]()
        name = f"the output of {owner.ref}"
        for text in built.documents:
            try:
                body = written = _parsed(text, name)
            except InputError:
                for file in built.files:  # The file's own error has a line.
                    read_manifests(read_content(file, str(file)), LOCAL_TREE.name(file))
                raise
            own_unset = set[str]() if is_flux_group(ObjectRef.of(body).group) else unset
            if scope and "$" in text and not opts_out(body, Origin(name)):
                body = _parsed(flux.late.substitute(text, scope, name, own_unset), name)
            contents.objects.append(body)
            ref = ObjectRef.of(body)
            if not is_flux_group(ref.group):
                flux.declared[ref] = owner, body
                contents.as_written[ref] = written
                continue
            fields = partial(self._fields, written, built.files, owner)
            found = settle(body, fields, flux.late)
            found.parent = owner
            if own_unset:
                problem = f"Nothing sets {join_first(sorted(own_unset))}, which was left empty."
                found.report(found.fields, "spec", problem, _EMPTY, Severity.NOTE)
            flux.objects.setdefault(found.ref, found)
        if contents.is_whole:
            contents.mentions = names_in_text("".join(built.documents))
        contents.unset, owner.contents = sorted(unset), contents

    def _fields(self, written: Json, files: list[Path], owner: FluxObject, body: Json) -> Fields:
        """Give an object the lines of the document that it came from, rather than of a patch."""
        name = written["metadata"]["name"]

        def likeness(document: Document) -> tuple[bool, ...]:
            meta = document.body.get("metadata")
            return (
                str(dig(meta, "name")) in name,
                dig(document.body, "spec", "interval") is not None,
                dig(meta, "name") == name,
                dig(meta, "namespace") == dig(written, "metadata", "namespace"),
                str(dig(written, "metadata", "namespace")) in document.file.parts,
                dig(document.body, "spec", "path") == dig(written, "spec", "path"),
            )

        found = []
        for file in files:
            with suppress(InputError):
                found += [
                    x
                    for x in self._documents(self._spell(file))
                    if x.body.get("kind") == written["kind"]
                ]
        if best := max(found, key=likeness, default=None):
            return Fields(body, LOCAL_TREE.name(best.file), best.line_of)
        return Fields(body, owner.fields.file, lambda _: owner.fields.origin().line)


_EMPTY = "Check that this is meant. Newer versions of Flux refuse it."


def _path_of(kustomization: Json) -> str:
    """Return its path from the root of a source, or nothing if that root is an artifact's."""
    if dig(kustomization, "spec", "sourceRef", "kind") == "ExternalArtifact":
        return ""
    return os.path.normpath(f"./{dig(kustomization, 'spec', 'path') or ''}")


def _parsed(text: str, name: str) -> Json:
    values = [value for value, _ in parse_documents(text.encode(errors="replace"), name)]
    if len(found := manifests_from_objects(values, name)) != 1:
        raise InputError(f"{name}: a variable splits an object in two", remedy="Correct its value.")
    return found[0].body


def _cluster_names(entries: list[Path]) -> dict[str, Path]:
    """Name each cluster after its folder, with the folders above it if that name is taken."""
    for depth in range(1, max(len(each.parts) for each in entries) + 1):
        names = {"-".join(each.parts[1:][-depth:]) or "cluster": each for each in entries}
        if len(names) == len(entries):
            break
    return names
