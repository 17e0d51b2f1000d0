"""Show the bundles that the clusters themselves list, which needs no hub and no controller.

Health and drift come from the inventories. With a project, its plan adds what is pending, the
stages, and the clusters that have yet to get a bundle. Only the kubeconfig's owner sees this.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any, NoReturn

from msgspec import structs

from flotil import fleet as fleets
from flotil import project as projects
from flotil.engine import BundleSummary, Cluster, Plan
from flotil.errors import FlotilError, InputError
from flotil.fleet.model import FleetPlan, Phase
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import ClusterId, Member
from flotil.output.documents import revision_data
from flotil.output.rollback import target_lines
from flotil.project import Project, ProjectPlan
from flotil.project.target import fleet_for
from flotil.ui import documents as d
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import LoadingError, NotFoundError, error_data
from flotil.ui.sources import changes, states
from flotil.ui.sources.base import Inventory, Source, dependency
from flotil.ui.sources.inventories import ClusterReader, Installed
from flotil.ui.sources.members import Members, reopened
from flotil.ui.sources.operations import Lifecycle
from flotil.util.tasks import task_group

_CLUSTERS_AT_ONCE = 16
_PLAN_EVERY = 4
"""A plan renders every source, so it is made this many times more rarely than a status."""
_PLAN_SECONDS = 60.0
_STALE_SECONDS = 60.0


class DirectSource(Source):
    def __init__(self, fleet: Fleet, project: Project | None, refresh: float) -> None:
        super().__init__(refresh)
        self._fleet, self._project = fleet, project
        self.info = _info_of(fleet, project)
        self._members = Members(self._open_fleet, refresh, self.changes.send, self._read)
        self._readers: dict[ClusterId, ClusterReader] = {}
        self._slots = asyncio.Semaphore(_CLUSTERS_AT_ONCE)
        self._plan: ProjectPlan | None = None
        self._plan_error: FlotilError | None = None
        self._rows_at: tuple[int, int] | None = None
        self._built: dict[str, d.Bundle] = {}

    async def run(self) -> NoReturn:
        async with task_group() as tasks:
            if self._project:
                tasks.create_task(self._keep_planning(self._project))
            await self._members.run()

    async def overview(self, viewer: Viewer) -> d.Overview:
        members, rows = self._members, self._rows()
        clusters = [self._cluster(each) for each in members.chosen.values()]
        errors = filter(None, (members.error, self._plan_error))
        notices = [d.Notice(severity="error", message=each.message) for each in errors]
        for key, member in members.chosen.items():
            if (reader := self._readers.get(key)) and reader.only_namespace:
                text = f"You may not list all namespaces of {member.name}, so this is only "
                notices.append(d.Notice(severity="warning", message=text + reader.only_namespace))
        return d.Overview(
            loading=self._is_loading,
            notices=notices[:10],
            clusters=states.worst_first(clusters),
            projects=list(self._project_rows(rows)),
            bundles=states.worst_first(rows.values()),
        )

    async def bundle(self, viewer: Viewer, bundle: str) -> d.BundleDetail:
        row, plan, project = self._find(bundle), self._plan_of(bundle), self._project
        used = {cluster for cell in row.cells for cluster in cell.clusters}
        members = [each for each in self._members.chosen.values() if str(each.id) in used]
        statuses = [each.status for _, each in self._installed(bundle) if each.status]
        newest = max(statuses, key=lambda each: each.summary.updated, default=None)
        needs = {
            name: [each.name for each in declared.bundle._spec.depends_on]
            for name, declared in (project.declared.items() if project else ())
        }
        rows = {each.name: each for each in self._rows().values()}
        rollback = d.Action(action="rollback")
        if statuses and all(each.has_controller for each in statuses):
            reason = "A hub's controller drives it. Open the dashboard with --hub."
            rollback = d.Action(action="rollback", allowed=False, reason=reason)
        return d.BundleDetail(
            **structs.asdict(row),
            clusters=states.worst_first(map(self._cluster, members)),
            sources=revision_data("", newest.sources if newest else ())["sources"],
            stages=list(self._stages(row, plan)),
            depends_on=[dependency(name, rows.get(name)) for name in needs.get(row.name, ())],
            dependents=[dependency(n, rows.get(n)) for n, own in needs.items() if row.name in own],
            warnings=list(plan.warnings) if plan else [],
            actions=[rollback] if statuses and not row.departed else [],
        )

    async def pending(self, viewer: Viewer, bundle: str) -> d.Pending:
        self._find(bundle)
        if self._project is None:
            note = "Only a project's files tell what is pending. Open the dashboard with -p."
            return d.Pending(notes=[note])
        if self._plan_error:
            return d.Pending(errors=[error_data(self._plan_error)])
        if (plan := self._plan_of(bundle)) is None:
            raise LoadingError
        return d.Pending(
            groups=changes.groups_of(plan),
            notes=[f"{each.cluster}: {each.reason}" for each in plan.clusters if each.deferred],
            errors=[error_data(e, each.cluster) for each in plan.clusters for e in each.errors],
        )

    async def preview(self, viewer: Viewer, request: d.ActionRequest) -> d.Preview:
        row, keywords = self._rollback_of(request)
        async with self._open_fleet() as fleet:
            if self._project:
                whole = await projects.plan_rollback(self._project, fleet, **keywords)
                plan, digest = whole[row.name], whole.digest
            else:
                plan = await fleets.plan_rollback(row.name, fleet, **keywords)
                digest = plan.digest
        going = [each.plan for each in plan.clusters if each.plan and each.ok]
        groups = changes.groups_of(plan)
        return d.Preview(
            action=request.action,
            title=f"Bundle {row.name}",
            digest=digest,
            effects=[line.text for line in target_lines(going)],
            notes=[str(each) for each in plan.clusters if each.reason],
            groups=groups,
            destructive=changes.is_destructive(groups),
            refusal=error_data(plan.errors[0]) if plan.errors and not going else None,
        )

    async def confirm(self, viewer: Viewer, request: d.ActionRequest) -> d.Outcome:
        row, keywords = self._rollback_of(request)
        keywords |= {"expect": request.digest, "message": request.message or ""}
        async with self._open_fleet() as fleet:
            if self._project:
                result = (await projects.rollback(self._project, fleet, **keywords))[row.name]
            else:
                result = await fleets.rollback(row.name, fleet, **keywords)
        self._members.ask_now()
        return d.Outcome(state="RolledBack", message=str(result))

    async def _inventory(self, viewer: Viewer, bundle: str, cluster: str) -> Inventory | None:
        if not any(cluster in cell.clusters for cell in self._find(bundle).cells):
            raise NotFoundError("such cluster of this bundle")
        for member, found in self._installed(bundle):
            if str(member.id) == cluster:
                name, namespace = found.summary.name, found.summary.namespace
                return Inventory(name, namespace, cluster, None, member, member._load(None))
        if error := next((e for m, e in self._unread() if str(m.id) == cluster), None):
            raise error.with_traceback(None)
        return None

    async def _lifecycle(self, viewer: Viewer) -> Lifecycle:
        found = [r.lifecycle for key, r in self._readers.items() if key in self._members.chosen]
        return Lifecycle(
            [each for some in found for each in some.definitions],
            [each for some in found for each in some.operations],
            [each for some in found for each in some.errors],
        )

    @contextlib.asynccontextmanager
    async def _open_fleet(self) -> AsyncIterator[Fleet]:
        async with contextlib.AsyncExitStack() as stack:
            fleet = await stack.enter_async_context(reopened(self._fleet))
            if self._project:
                fleet = await stack.enter_async_context(fleet_for(self._project, fleet))
            yield fleet

    async def _read(self, member: Member) -> None:
        if member.id not in self._readers:
            self._readers[member.id] = ClusterReader(self._id_of, self.changes.send)
        await self._readers[member.id].read(member, self._slots)

    async def _keep_planning(self, project: Project) -> NoReturn:
        """Read the project's files anew each time, so that an edit shows as pending."""
        while True:
            try:
                self._project = project = await asyncio.to_thread(Project.from_file, project.path)
                async with self._open_fleet() as fleet:
                    self._plan = await projects.plan(project, fleet, timeout=_PLAN_SECONDS)
                self._plan_error = None
            except FlotilError as error:
                self._plan_error = error
            self.changes.send()
            await self._members.pause(self._refresh * _PLAN_EVERY)

    def _id_of(self, summary: BundleSummary, cluster: Cluster) -> str | None:
        if (project := self._project) is None:
            return f"{summary.namespace}/{summary.name}"
        key = f"{project.name}/{summary.name}"
        if declared := project.declared.get(summary.name):
            is_own = summary.namespace == (declared.bundle.namespace or cluster.namespace)
            return key if is_own else None
        departed = self._plan_of(key)
        plans = (each.plan for each in departed.clusters) if departed else ()
        return key if any(each and each.namespace == summary.namespace for each in plans) else None

    @property
    def _is_loading(self) -> bool:
        members = self._members
        answering = (key for key, each in members.probes.items() if each.state == "Reachable")
        readers = [self._readers.get(key) for key in answering]
        is_planning = self._project is not None and not (self._plan or self._plan_error)
        return members.is_loading or is_planning or not all(r and r.is_read for r in readers)

    def _cluster(self, member: Member) -> d.Cluster:
        found, reader = self._members.document(member.id, member.name), self._readers.get(member.id)
        if reader and reader.error and found.state == "Reachable":
            return structs.replace(found, severity="unknown", message=reader.error.message)
        return found

    def _installed(self, bundle: str) -> Iterator[tuple[Member, Installed]]:
        for key, member in self._members.chosen.items():
            if (reader := self._readers.get(key)) and bundle in reader.bundles:
                yield member, reader.bundles[bundle]

    def _unread(self) -> Iterator[tuple[Member, FlotilError]]:
        """Yield the members that do not tell their bundles, and so may have any."""
        for key, member in self._members.chosen.items():
            probe, reader = self._members.probes.get(key), self._readers.get(key)
            if error := (probe and probe.error) or (reader and reader.error):
                yield member, error

    def _plan_of(self, bundle: str) -> FleetPlan | None:
        plans = (*self._plan.bundles, *self._plan.departed) if self._plan else ()
        return next((each for each in plans if each.bundle == bundle.partition("/")[2]), None)

    def _find(self, bundle: str) -> d.Bundle:
        if (row := self._rows().get(bundle)) is None:
            raise LoadingError if self._is_loading else NotFoundError(f"bundle {bundle}")
        return row

    def _rows(self) -> dict[str, d.Bundle]:
        """Build the rows again after a change, and every few seconds as they age."""
        if self._rows_at != (now := (self.changes.count, int(time.monotonic() / 5))):
            readers = (r for key, r in self._readers.items() if key in self._members.chosen)
            keys = {key for reader in readers for key in reader.bundles}
            if project := self._project:
                keys |= {f"{project.name}/{name}" for name in project.declared}
            self._rows_at, self._built = now, {key: self._row(key) for key in keys}
        return self._built

    def _cells(self, bundle: str) -> dict[str, d.Cell]:
        plan, cells = self._plan_of(bundle), {}
        outdated = time.time() - max(_STALE_SECONDS, self._refresh * 4)
        for member, found in self._installed(bundle):
            since = states.time_of(found.time) if found.time < outdated else None
            cells[member.id] = states.stale(found.cell, since)
        unread = {member.id: error for member, error in self._unread()}
        for outcome in plan.clusters if plan else ():
            if (cell := cells.get(outcome.id)) is None:
                if outcome.selected and outcome.id in self._members.chosen:
                    cells[outcome.id] = _not_installed(outcome.plan)
            elif not outcome.selected or outcome.phase is Phase.PAUSED:
                state = "Paused" if outcome.selected else "Deselected"
                severity = states.worst((cell.severity, "warning"))
                cells[outcome.id] = structs.replace(cell, state=state, severity=severity)
            elif outcome.plan and outcome.plan.has_changes:
                is_new = outcome.plan.revision != cell.revision
                cells[outcome.id] = structs.replace(cell, pending=is_new)
        for key, error in unread.items():
            if plan is None or key in cells:
                probe, old = self._members.probes[key], cells.get(key) or _not_installed(None)
                state = "Unreachable" if probe.state == "Unreachable" else "Unreadable"
                message = probe.message or error.message
                cells[key] = states.unknown(old, state, message, probe.last_seen)
        return {str(key): cell for key, cell in cells.items()}

    def _row(self, bundle: str) -> d.Bundle:
        namespace, _, name = bundle.partition("/")
        cells, project = states.group_cells(self._cells(bundle)), self._project
        declared = project.declared.get(name) if project else None
        nowhere = "Loading" if self._is_loading else "Absent"
        first = cells[0] if cells else d.Cell(state=nowhere, severity=states.severity_of(nowhere))
        counts = Counter({cell: len(cell.clusters) for cell in cells if cell.revision})
        usual = counts.most_common(1)[0][0] if counts else first
        is_suspended = declared is not None and declared.bundle._spec.suspend
        return d.Bundle(
            id=bundle,
            name=name,
            namespace=(declared and declared.bundle.namespace) or ("" if project else namespace),
            project=project.name if project else None,
            severity=first.severity,
            state=first.state,
            message=first.message,
            revision=usual.revision,
            commit=usual.commit,
            version=usual.version,
            ready=sum(len(c.clusters) for c in cells if c.state == "Ready" and not c.pending),
            selected=sum(len(c.clusters) for c in cells if c.state != "Deselected"),
            suspended="suspended by spec.suspend" if is_suspended else None,
            departed=project is not None and declared is None,
            cells=cells,
        )

    def _project_rows(self, rows: dict[str, d.Bundle]) -> Iterator[d.Project]:
        if project := self._project:
            first = next(iter(states.worst_first(rows.values())), None)
            error = self._plan_error
            yield d.Project(
                id=project.name,
                name=project.name,
                namespace="",
                severity="error" if error or not first else first.severity,
                state="Failed" if error or not first else first.state,
                message=error.message if error else first.message if first else "",
                bundles=[f"{project.name}/{name}" for name in project.declared],
            )

    def _stages(self, row: d.Bundle, plan: FleetPlan | None) -> Iterator[d.Stage]:
        """No rollout runs here, so a stage is done once its clusters are ready and up to date."""
        declared = self._project.declared.get(row.name) if self._project else None
        if not (plan and declared and (stages := declared.bundle._spec.stages)):
            return
        ids = {each.cluster: str(each.id) for each in plan.clusters}
        cells = {cluster: cell for cell in row.cells for cluster in cell.clusters}
        for index, stage in enumerate(plan.stages):
            own = [cells[ids[name]] for name in stage.clusters if ids.get(name) in cells]
            ready = sum(each.state == "Ready" and not each.pending for each in own)
            failed = sum(each.state in ("Failed", "Unreachable") for each in own)
            state = "Done" if ready == len(own) else "Blocked" if failed else "Pending"
            yield d.Stage(
                name=stage.name,
                clusters=[ids[name] for name in stage.clusters if ids.get(name) in cells],
                state="AwaitingApproval" if stage.approval else state,
                reason=f"apply it with --approve {stage.approval}" if stage.approval else "",
                soak_seconds=stage.soak,
                approval=stage.approval or None,
                needs_approval=bool(stages[min(index, len(stages) - 1)].approval),
                ready=ready,
                failed=failed,
            )

    def _rollback_of(self, request: d.ActionRequest) -> tuple[d.Bundle, dict[str, Any]]:
        if request.action != "rollback" or request.bundle is None:
            raise InputError(
                "without a hub's controller, the only action is the rollback of a bundle",
                remedy="Open the dashboard with --hub.",
            )
        row = self._find(request.bundle)
        which = {"only": [row.name]} if self._project else {"namespace": row.namespace}
        return row, {"to": request.to, **which}


def _not_installed(plan: Plan | None) -> d.Cell:
    return d.Cell(state="Absent", severity="warning", health="NotFound", pending=plan is not None)


def _info_of(fleet: Fleet, project: Project | None) -> d.SourceInfo:
    if project:
        return d.SourceInfo(mode="project", title=project.name)
    names = [each.name for each in fleet._registry.members]
    if fleet._registry.identity is None and len(names) == 1:
        return d.SourceInfo(mode="context", title=names[0])
    return d.SourceInfo(mode="fleet", title=fleet._registry.identity or "Fleet")
