"""Write a starting project for the manifests, charts and Kustomize overlays in a folder."""

import contextlib
import glob
import itertools
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flotil.engine import Bundle, render_bundle
from flotil.errors import InputError
from flotil.manifests import Json, dig, kinds
from flotil.project import layout
from flotil.project.candidates import Candidate, FolderScan, holds_only, identity
from flotil.project.documents import format_document
from flotil.project.layout import Draft
from flotil.project.loader import Project
from flotil.sources.files import read_file
from flotil.spec import read_fleet_file
from flotil.spec.project import PROJECT_FILE
from flotil.util.tasks import for_each

_LABEL = "env"
_RENDERS_AT_ONCE = 4
_PROGRAMS = {"helm": ["helm"], "kustomize": ["kustomize", "kubectl"]}


class NewBundle(NamedTuple):
    name: str
    sources: dict[str, str]
    """The environment of each path, which is empty for all."""
    depends_on: list[str]


@dataclass(frozen=True, kw_only=True)
class NewProject:
    """The files of a project that is yet to be written, by their paths from `root`."""

    name: str
    root: Path
    files: dict[str, str]
    bundles: list[NewBundle]
    existing: list[str]
    """The Bundle files that were there already."""
    new_fleet: str
    """The Fleet file, if it is among `files`."""
    notes: list[str]

    def write(self) -> None:
        """Create the files and check that they load. On any failure, remove them again."""
        with contextlib.ExitStack() as undo:
            try:
                for name, text in self.files.items():
                    path = self.root / name
                    if not path.parent.is_dir():
                        path.parent.mkdir()
                        undo.callback(path.parent.rmdir)
                    with path.open("x", encoding="utf-8") as file:
                        undo.callback(path.unlink)
                        file.write(text)
            except OSError as error:
                raise InputError(f"{path} cannot be written: {error.strerror}") from None
            Project.from_file(self.root)
            undo.pop_all()


async def draft_project(folder: Path, name: str | None = None) -> NewProject:
    """Render what the folder holds, and arrange it into bundles. It writes nothing."""
    if not os.path.isdir(folder):  # noqa: PTH112
        raise InputError(f"{folder} is not a folder")
    if os.path.lexists(folder / PROJECT_FILE):
        raise InputError(
            f"{folder / PROJECT_FILE} exists already",
            remedy="To add a bundle, write its Bundle file and list it under spec.bundles.",
        )
    scan = FolderScan(folder.resolve())
    if name is not None and name != layout.to_name(name):
        remedy = "Use up to 48 lower-case letters, digits and '-'."
        raise InputError(f"{name!r} is not a valid project name", remedy=remedy)
    name = name or layout.to_name(scan.root.name) or "project"
    await for_each(scan.candidates, lambda each: _render(scan, each), _RENDERS_AT_ONCE)
    drafts = layout.group_environments(scan, [e for e in scan.candidates if e.objects])
    fleet, selectors = _fleet(scan, drafts)
    drafts = layout.resolve_duplicates(scan, drafts)
    if not (drafts or scan.bundles):
        message = f"{folder} has no manifests, chart or kustomization to make a bundle of"
        remedy = "Correct those files." if scan.notes else "Name the folder that does."
        raise InputError("\n".join([message, *scan.notes]), remedy=remedy)
    layout.assign_names(drafts, name, [n for names in scan.bundles.values() for n in names])
    layout.infer_dependencies(drafts)
    home = _unused(scan.root, "bundles", "")
    files = {f"{home}/{d.name}.yaml": _bundle_file(scan, d, selectors) for d in drafts}
    existing = [scan.relative(path) for path in scan.bundles]
    spec: Json = {"bundles": [*map(glob.escape, existing), *[f"{home}/*.yaml"] * bool(drafts)]}
    new_fleet = _unused(scan.root, "fleet", ".yaml") if selectors and not fleet else ""
    if new_fleet:
        clusters = [{"name": n, "context": n, "labels": {_LABEL: n}} for n in sorted(selectors)]
        hint = "# Set each context to that of your cluster for the environment.\n"
        files[new_fleet] = hint + format_document("Fleet", name, {"clusters": clusters})
    if fleet or new_fleet:
        spec["fleet"] = fleet or new_fleet
    files[PROJECT_FILE] = format_document("Project", name, spec)
    for draft in drafts:
        for ref in sorted(draft.shared):
            scan.notes.append(f"{draft.name} shares {ref}, which another bundle declares alike")
    return NewProject(
        name=name,
        root=folder,
        files=files,
        bundles=[
            NewBundle(
                each.name,
                {scan.relative(part.path): part.environment for part in each.parts},
                each.depends_on,
            )
            for each in drafts
        ],
        existing=existing,
        new_fleet=new_fleet,
        notes=sorted(scan.notes),
    )


async def _render(scan: FolderScan, candidate: Candidate) -> None:
    """Find its objects as a run would. What does not render is left out, with the reason."""
    if any("${" in str(path) for path in (candidate.path, *candidate.files)):
        scan.leave_out(candidate.path, "a Bundle would take ${ in a path for a variable")
        candidate.files.clear()
    elif candidate.kind != "path":
        source = _source(candidate, str(candidate.path), "")
        try:
            name = layout.to_name(candidate.path.name) or "bundle"
            bundle = Bundle.from_path(name=name, spec={"sources": [source]})
            candidate.built = await render_bundle(bundle)
        except InputError as error:
            if not any(map(shutil.which, _PROGRAMS[candidate.kind])):
                raise
            scan.leave_out(candidate.path, error.message)
        else:
            if not candidate.built:
                scan.leave_out(candidate.path, "it renders no objects")
    if tool := next(filter(None, (_deployer(scan, b) for b in candidate.objects.values())), ""):
        scan.leave_out(candidate.path, f"it would have {tool} deploy these files a second time")
        candidate.built, candidate.files = [], {}


def _deployer(scan: FolderScan, body: Json) -> str:
    """Name the tool that this object tells to deploy a folder, if it may be one of these."""
    kind, path = identity(body).group_kind, dig(body, "spec", "source", "path")
    if kind == ("argoproj.io", "Application") and isinstance(path, str):
        return "Argo CD" * os.path.isdir(scan.root / path)  # noqa: PTH112
    return "Flux" * (kind == ("kustomize.toolkit.fluxcd.io", "Kustomization"))


def _fleet(scan: FolderScan, drafts: Iterable[Draft]) -> tuple[str, dict[str, Json]]:
    """Return the one Fleet file that exists, if any, and the selector for each environment."""
    wanted = {name for draft in drafts for name in draft.environments}
    if len(scan.fleets) != 1:
        for path in scan.fleets:
            scan.leave_out(path, "a project has one Fleet file, and there are several")
        return "", {name: {"selector": {"matchLabels": {_LABEL: name}}} for name in wanted}
    [path] = scan.fleets
    file = scan.relative(path)
    clusters = read_fleet_file(read_file(path, file), file).spec.clusters
    selectors = {
        name: {"names": names}
        for name in wanted
        if (names := [c.name for c in clusters if name in (c.name, *c.labels.values())])
    }
    for draft in drafts:
        for part in [each for each in draft.parts if each.environment not in ("", *selectors)]:
            reason = f"no cluster in {file} has {part.environment} as its name or a label"
            scan.leave_out(part.path, reason)
            draft.parts.remove(part)
    return file, selectors


def _bundle_file(scan: FolderScan, draft: Draft, selectors: dict[str, Json]) -> str:
    spec: Json = {}
    namespaces = {body["metadata"].get("namespace") for body in draft.bodies if _is_placed(body)}
    if len(namespaces) == 1 and (namespace := namespaces.pop()) not in (None, "", "default"):
        spec |= {"namespace": namespace, "createNamespace": True}
    if draft.depends_on:
        spec["dependsOn"] = [{"name": name} for name in draft.depends_on]
    if draft.environments and (len(draft.parts) == 1 or draft.environments != selectors.keys()):
        spec["clusters"] = _any_of(sorted(draft.environments), selectors)
    spec["sources"] = []
    for part in draft.parts:
        # The root will hold flotil's own files too, which are not manifests.
        whole = part.kind != "path" or (
            part.path != scan.root and holds_only(part.path, set(part.files))
        )
        for path in [part.path] if whole else part.files:
            source = _source(part, f"../{scan.relative(path)}".removesuffix("/."), draft.name)
            chosen = {"clusters": selectors[part.environment]} if len(draft.parts) > 1 else {}
            spec["sources"].append(source | chosen)
    if draft.shared:
        targets = (
            {"kind": r.kind, "namespace": r.namespace, "name": r.name} for r in sorted(draft.shared)
        )
        spec["objects"] = [
            {"target": {key: value for key, value in each.items() if value}, "shared": True}
            for each in targets
        ]
    return format_document("Bundle", draft.name, spec)


def _is_placed(body: Json) -> bool:
    """Whether the object is in a namespace, or would go to the bundle's for all that is known."""
    return bool(body["metadata"].get("namespace")) or (
        identity(body).group_kind not in kinds.CLUSTER_SCOPED
    )


def _any_of(environments: list[str], selectors: dict[str, Json]) -> Json:
    if len(environments) == 1:
        return selectors[environments[0]]
    if names := [name for each in environments for name in selectors[each].get("names", ())]:
        return {"names": list(dict.fromkeys(names))}
    among = {"key": _LABEL, "operator": "In", "values": environments}
    return {"selector": {"matchExpressions": [among]}}


def _source(candidate: Candidate, path: str, bundle: str) -> Json:
    if candidate.kind != "helm":
        return {candidate.kind: path}
    release = layout.to_name(candidate.chart_name) or "chart"
    return {"helm": {"chart": path} | ({} if release == bundle else {"releaseName": release})}


def _unused(root: Path, stem: str, suffix: str) -> str:
    stems = itertools.chain(
        [stem], (f"flotil-{stem}{n if n > 1 else ''}" for n in itertools.count(1))
    )
    return next(each + suffix for each in stems if not os.path.lexists(root / (each + suffix)))
