"""Show the bundles that the clusters themselves list, which needs no hub and no controller.

Health and drift come from the inventories. With a project, its plan adds what is pending, the
stages, and the clusters that have yet to get a bundle. Only the kubeconfig's owner sees this.
"""

import time
from typing import Any, NoReturn

from msgspec import structs

from flotil import fleet as fleets
from flotil import project as projects
from flotil.errors import InputError
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import Member
from flotil.output.documents import revision_data
from flotil.output.rollback import target_lines
from flotil.project import Project
from flotil.ui import documents as d
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import LoadingError, NotFoundError, error_data
from flotil.ui.sources import changes, direct_documents, states
from flotil.ui.sources.base import Inventory, Source, dependency
from flotil.ui.sources.direct_cache import DirectCache
from flotil.ui.sources.operations import Lifecycle

_MAX_NOTICES = 10


class DirectSource(Source):
    def __init__(self, fleet: Fleet, project: Project | None, refresh: float) -> None:
        super().__init__(refresh)
        self.info = _info_of(fleet, project)
        self._cache = DirectCache(fleet, project, refresh, self.changes.send)
        self._built_at: tuple[int, int] | None = None
        self._built: dict[str, d.Bundle] = {}

    async def run(self) -> NoReturn:
        await self._cache.run()

    async def overview(self, viewer: Viewer) -> d.Overview:
        cache, rows = self._cache, self._rows()
        errors = filter(None, (cache.members.error, cache.plan_error))
        notices = [d.Notice(severity="error", message=each.message) for each in errors]
        for member, reader in cache.readers():
            if only := reader.only_namespace:
                text = f"You may not list all namespaces of {member.name}, so this is only {only}."
                notices.append(d.Notice(severity="warning", message=text))
        return d.Overview(
            loading=cache.is_loading,
            notices=notices[:_MAX_NOTICES],
            clusters=states.worst_first(map(self._cluster, cache.members.chosen.values())),
            projects=list(direct_documents.project_rows(cache, rows)),
            bundles=states.worst_first(rows.values()),
        )

    async def bundle(self, viewer: Viewer, bundle: str) -> d.BundleDetail:
        cache, row = self._cache, self._find(bundle)
        statuses = [each.status for _, each in cache.installed(bundle) if each.status]
        newest = max(statuses, key=lambda each: each.summary.updated, default=None)
        needs = {
            name: [each.name for each in declared.bundle._spec.depends_on]
            for name, declared in (cache.project.declared.items() if cache.project else ())
        }
        rows, plan = {each.name: each for each in self._rows().values()}, cache.plan_of(bundle)
        rollback = d.Action(action="rollback")
        if all(each.has_controller for each in statuses):
            reason = "A hub's controller drives it. Open the dashboard with --hub."
            rollback = d.Action(action="rollback", allowed=False, reason=reason)
        return d.BundleDetail(
            **structs.asdict(row),
            clusters=states.worst_first(map(self._cluster, self._members_of(row).values())),
            sources=revision_data("", newest.sources if newest else ())["sources"],
            stages=list(direct_documents.stages_of(cache, row)),
            depends_on=[dependency(name, rows.get(name)) for name in needs.get(row.name, ())],
            dependents=[dependency(n, rows.get(n)) for n, own in needs.items() if row.name in own],
            warnings=list(plan.warnings) if plan else [],
            actions=[rollback] if statuses and not row.departed else [],
        )

    async def pending(self, viewer: Viewer, bundle: str) -> d.Pending:
        self._find(bundle)
        if self._cache.project is None:
            note = "Only a project's files tell what is pending. Open the dashboard with -p."
            return d.Pending(notes=[note])
        if error := self._cache.plan_error:
            return d.Pending(errors=[error_data(error)])
        if (plan := self._cache.plan_of(bundle)) is None:
            raise LoadingError
        return d.Pending(
            groups=changes.groups_of(plan),
            notes=[f"{each.cluster}: {each.reason}" for each in plan.clusters if each.deferred],
            errors=[error_data(e, each.cluster) for each in plan.clusters for e in each.errors],
        )

    async def preview(self, viewer: Viewer, request: d.ActionRequest) -> d.Preview:
        name, keywords = self._rollback_of(request)
        async with self._cache.open_fleet() as fleet:
            if project := self._cache.project:
                whole = await projects.plan_rollback(project, fleet, **keywords)
                plan, digest = whole[name], whole.digest
            else:
                plan = await fleets.plan_rollback(name, fleet, **keywords)
                digest = plan.digest
        going = [each.plan for each in plan.clusters if each.plan and each.ok]
        groups = changes.groups_of(plan)
        return d.Preview(
            action=request.action,
            title=f"Bundle {name}",
            digest=digest,
            effects=[line.text for line in target_lines(going)],
            notes=[str(each) for each in plan.clusters if each.reason],
            groups=groups,
            destructive=changes.is_destructive(groups),
            refusal=error_data(plan.errors[0]) if plan.errors and not going else None,
        )

    async def confirm(self, viewer: Viewer, request: d.ActionRequest) -> d.Outcome:
        name, keywords = self._rollback_of(request)
        keywords |= {"expect": request.digest, "message": request.message or ""}
        try:
            async with self._cache.open_fleet() as fleet:
                if project := self._cache.project:
                    result = (await projects.rollback(project, fleet, **keywords))[name]
                else:
                    result = await fleets.rollback(name, fleet, **keywords)
        finally:
            self._cache.members.ask_now()
        return d.Outcome(state="RolledBack", message=str(result))

    async def _inventory(self, viewer: Viewer, bundle: str, cluster: str) -> Inventory | None:
        if (member := self._members_of(self._find(bundle)).get(cluster)) is None:
            raise NotFoundError("such cluster of this bundle")
        error = self._cache.error_of(member.id)
        for holder, found in self._cache.installed(bundle):
            if holder.id == member.id:
                name, namespace = found.summary.name, found.summary.namespace
                return Inventory(name, namespace, cluster, None, member, member._load(None), error)
        if error:
            raise error.with_traceback(None)
        return None

    async def _lifecycle(self, viewer: Viewer) -> Lifecycle:
        found = [reader.lifecycle for _, reader in self._cache.readers()]
        return Lifecycle(
            [each for some in found for each in some.definitions],
            [each for some in found for each in some.operations],
            [each for some in found for each in some.errors],
        )

    def _cluster(self, member: Member) -> d.Cluster:
        found = self._cache.members.document(member.id, member.name)
        if (error := self._cache.error_of(member.id)) and found.state == "Reachable":
            return structs.replace(found, severity="unknown", message=error.message)
        return found

    def _members_of(self, row: d.Bundle) -> dict[str, Member]:
        used = {cluster for cell in row.cells for cluster in cell.clusters}
        return {str(k): each for k, each in self._cache.members.chosen.items() if str(k) in used}

    def _find(self, bundle: str) -> d.Bundle:
        if (row := self._rows().get(bundle)) is None:
            raise LoadingError if self._cache.is_loading else NotFoundError(f"bundle {bundle}")
        return row

    def _rows(self) -> dict[str, d.Bundle]:
        """Build the rows again after a change, and every few seconds as they age."""
        if self._built_at != (now := (self.changes.count, int(time.monotonic() / 5))):
            self._built_at, self._built = now, direct_documents.bundle_rows(self._cache)
        return self._built

    def _rollback_of(self, request: d.ActionRequest) -> tuple[str, dict[str, Any]]:
        if request.action != "rollback" or request.bundle is None:
            raise InputError(
                "without a hub's controller, the only action is the rollback of a bundle",
                remedy="Open the dashboard with --hub.",
            )
        row = self._find(request.bundle)
        which = {"only": [row.name]} if self._cache.project else {"namespace": row.namespace}
        return row.name, {"to": request.to, **which}


def _info_of(fleet: Fleet, project: Project | None) -> d.SourceInfo:
    if project:
        return d.SourceInfo(mode="project", title=project.name)
    names = [each.name for each in fleet._registry.members]
    if fleet._registry.identity is None and len(names) == 1:
        return d.SourceInfo(mode="context", title=names[0])
    return d.SourceInfo(mode="fleet", title=fleet._registry.identity or "Fleet")
