"""Read an Argo CD from a repository: find the top Applications, and work out what they make."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json, Manifest, Origin, dig
from flotil.project.importers.argocd import children, generators, settings, sources
from flotil.project.importers.argocd.kustomize import entries, kustomizations
from flotil.project.importers.argocd.model import (
    APPLICATION,
    APPLICATION_SET,
    GROUP,
    IN_CLUSTER,
    SECRET_TYPE,
    Installation,
    Node,
    argo_kind,
    fields_at,
)
from flotil.project.importers.argocd.repositories import Repositories
from flotil.project.importers.fields import Fields, read_fields
from flotil.project.importers.model import Finding, ImportedCluster, Severity
from flotil.sources.content import LOCAL_TREE
from flotil.sources.files import has_kustomization, read_content
from flotil.sources.loader import Loader
from flotil.spec.base import SUBDOMAIN

_MAX_DEPTH = 20
_SETTING_MARKS = (SECRET_TYPE, settings.SETTINGS, "AppProject")


@dataclass
class _Entry:
    """A file, kustomization or chart that someone may have applied to start Argo CD off."""

    path: Path
    objects: list[Fields] = field(default_factory=list)
    failure: InputError | None = None
    nodes: list[Node] = field(default_factory=list)
    reads: set[Path] = field(default_factory=set)
    """The folders and files that its Applications, or theirs, deploy."""


@dataclass
class RepositoryReader:
    repositories: Repositories
    loader: Loader
    namespace: str | None

    async def read(self, path: Path, environments: tuple[str, ...]) -> list[Installation]:
        """A chart that needs one of its `values-NAME.yaml` files gives an Argo CD for each."""
        is_chart = (path / "Chart.yaml").is_file()
        files = sorted(path.glob("values-*.yaml")) if is_chart else []
        variants = {file.stem.removeprefix("values-"): file for file in files}
        if unknown := sorted(set(environments) - variants.keys()):
            known = f"There are {', '.join(variants)}." if variants else "Leave the option out."
            raise InputError(f"{path}: has no environment {unknown[0]}", remedy=known)
        if not environments:
            found = [await self._entry(each) for each in _candidates(path)]
            argo = await self._installation(IN_CLUSTER, found)
            failures = [entry.failure for entry in found if entry.failure]
            if failures and not (variants or argo.nodes):
                raise failures[0]
            if not (variants and all(node.failure for node in argo.nodes)):
                return [argo]
        return [
            await self._installation(name, [await self._entry(path, variants[name])])
            for name in environments or variants
        ]

    async def _entry(self, path: Path, *values: Path) -> _Entry:
        try:
            if path.is_dir():
                chart: Json = {"helm": {"chart": path, "valuesFiles": list(values)}}
                spec = {"kustomize": path} if has_kustomization(path) else chart
                namespace = self.namespace or "argocd"
                objects = _wrapped(await children.render([spec], "argocd", namespace, self.loader))
            else:
                name = LOCAL_TREE.name(path)
                objects = read_fields(read_content(path, name), name)
                objects += [item for each in objects for item in _items(each)]
                _check_kinds(objects)
        except InputError as error:
            return _Entry(path, failure=error)
        return _Entry(path, [each for each in objects if _is_relevant(each.value)])

    async def _installation(self, name: str, found: list[_Entry]) -> Installation:
        apps = (o for entry in found for o in entry.objects if argo_kind(o.value))
        homes = [
            home for o in apps if isinstance(home := dig(o.value, "metadata", "namespace"), str)
        ]
        namespace = self.namespace or max(homes, key=homes.count, default="argocd")
        argo = Installation(home=ImportedCluster(name), namespace=namespace)
        for each in (o for entry in found for o in entry.objects if settings.is_setting(o.value)):
            settings.record(argo, each)
        # An app may register a cluster, which a generator that was expanded before it selects.
        for _ in range(2):
            known = list(argo.destinations)
            for entry in found:
                entry.nodes = []
                try:
                    await self._add(entry.objects, None, entry, argo)
                except InputError as error:
                    entry.failure = error
            if sorted(map(repr, known)) == sorted(map(repr, argo.destinations)):
                break
        _keep_top_entries(found, argo)
        return argo

    async def _add(
        self, objects: list[Fields], parent: Node | None, entry: _Entry, argo: Installation
    ) -> None:
        added = []
        for fields in objects:
            kind, meta = argo_kind(fields.value), fields.section("metadata")
            if parent and settings.is_setting(fields.value):
                settings.record(argo, fields)
            if kind in (APPLICATION, APPLICATION_SET):
                default = parent.spec.section("destination").text("namespace") if parent else ""
                namespace = meta.text("namespace") or default or argo.namespace
                node = Node(kind, namespace, meta.required("name"), fields, parent)
                for key, text in (("name", node.name), ("namespace", namespace)):
                    if not re.fullmatch(SUBDOMAIN, text):
                        raise meta.error(key, "is not a valid name for an object")
                # An app of apps may list itself.
                if all(node.key != above.key for above in node.ancestors()):
                    added.append(node)
        entry.nodes += added
        for node in added:
            try:
                if len(list(node.ancestors())) > _MAX_DEPTH:
                    raise InputError(f"Applications are nested more than {_MAX_DEPTH} deep")
                await self._add(await self._made_by(node, entry, argo), node, entry, argo)
            except InputError as error:
                node.failure = error

    async def _made_by(self, node: Node, entry: _Entry, argo: Installation) -> list[Fields]:
        if node.kind == APPLICATION_SET:
            return await generators.expand(node, argo.destinations, self.repositories)
        found = await sources.translate(node, argo, self.repositories)
        paths = (s.checkout.root / s.path for s in found.used if s.checkout and s.checkout.root)
        entry.reads.update(path.resolve() for path in paths)
        if not (argo.is_home(node) and children.may_make_applications(found)):
            return []
        namespace = node.spec.section("destination").text("namespace", "default")
        try:
            made = await children.render(found.specs, node.name, namespace, self.loader)
        except InputError as error:
            node.unrendered = error
            return []
        node.rendered = [each.body for each in made]
        return _wrapped(made)


def _is_relevant(body: Json) -> bool:
    return bool(argo_kind(body)) or settings.is_setting(body)


def _check_kinds(objects: list[Fields]) -> None:
    """A misspelt kind would otherwise pass for one of another project of Argo's."""
    for each in objects:
        is_like_one = any(dig(each.value, "spec", key) for key in ("destination", "generators"))
        if is_like_one and GROUP in str(each.value.get("apiVersion")) and not argo_kind(each.value):
            raise each.error("kind", f"must be {APPLICATION} or {APPLICATION_SET}")


def _items(fields: Fields) -> list[Fields]:
    return fields.sections("items") if str(fields.value.get("kind")).endswith("List") else []


def _wrapped(manifests: list[Manifest]) -> list[Fields]:
    """An object gets the lines of the local file that declares it, if that is no template."""
    relevant = [manifest for manifest in manifests if _is_relevant(manifest.body)]
    written: dict[tuple[str, str, str], Fields] = {}
    for origin in {each.origin.file for each in relevant}:
        place = Path(origin)
        files = children.inputs_of(place) if place.is_dir() else [place]
        for file in (each for each in files if children.mentions_argo(each, *_SETTING_MARKS)):
            with suppress(InputError):
                for fields in read_fields(read_content(file, origin), LOCAL_TREE.name(file)):
                    written[origin, *_identity(fields.value)] = fields
    return [_placed(m, written.get((m.origin.file, *_identity(m.body)))) for m in relevant]


def _identity(body: Json) -> tuple[str, str]:
    return str(body.get("kind")), str(dig(body, "metadata", "name"))


def _placed(manifest: Manifest, written: Fields | None) -> Fields:
    if written is None:
        return fields_at(manifest.body, manifest.origin)
    return Fields(manifest.body, written.file, lambda path: written.origin(*path).line)


def _candidates(path: Path) -> list[Path]:
    """List the charts, kustomizations and files that mention Argo CD and are part of no other."""
    if not path.is_dir():
        return [path]
    found = list(_mentions(path))
    used: set[str] = set()
    for folder in filter(Path.is_dir, found):
        for at, body in kustomizations(folder):
            patches = body.get("patches"), body.get("patchesStrategicMerge")
            files = (dig(p, "path") or p for x in patches if isinstance(x, list) for p in x)
            names = (name for name in (*entries(body), *files) if isinstance(name, str))
            used.update(os.path.realpath(at / name) for name in names)
    return [each for each in found if os.path.realpath(each) not in used]


def _mentions(folder: Path) -> Iterator[Path]:
    is_chart = (folder / "Chart.yaml").is_file()
    if is_chart or has_kustomization(folder):
        if any(map(children.mentions_argo, children.inputs_of(folder))):
            yield folder
        if is_chart:
            return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _mentions(path)
        elif children.mentions_argo(path, *_SETTING_MARKS):
            yield path


def _keep_top_entries(found: list[_Entry], argo: Installation) -> None:
    """Drop the entries that an Application of another deploys. Of two namesakes, the first wins."""
    kept: dict[tuple[str, str, str], Node] = {}
    read: set[Path] = set()
    for entry in sorted(found, key=lambda each: -len(each.nodes)):
        place = entry.path.resolve()
        if place in read or (entry.failure and not read.isdisjoint(place.parents)):
            continue
        if entry.failure:
            problem = f"It mentions Argo CD, and cannot be read: {entry.failure.message}."
            remedy = entry.failure.remedy or "If it declares Applications, import from the cluster."
            name = LOCAL_TREE.name(entry.path)
            origin = Origin(name)
            argo.findings.append(Finding(origin, "file", problem, remedy, name, Severity.SKIPPED))
        read |= entry.reads
        # A file may hold a parent together with its children, which then count as children.
        tops = {node: [node, *node.ancestors()][-1] for node in entry.nodes}
        sizes = Counter(tops.values())
        for node in sorted(entry.nodes, key=lambda each: -sizes[tops[each]]):
            if node.parent and kept.get(node.parent.key) is not node.parent:
                continue
            first = kept.setdefault(node.key, node)
            if first.spec.value != node.spec.value and not (first.parent and place.parent in read):
                problem = f"{first.fields.origin()} has another {node.kind} of this name."
                remedy = "If this one is for another Argo CD, import its folder by itself."
                finding = node.metadata.finding(
                    "name", problem, remedy, node.name, Severity.PARTIAL
                )
                argo.findings.append(finding)
    argo.nodes = list(kept.values())
