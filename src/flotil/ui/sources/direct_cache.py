"""Keep each cluster's bundles and, if there is a project, its latest plan."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import NoReturn

from flotil import project as projects
from flotil.engine import BundleSummary, Cluster
from flotil.errors import FlotilError
from flotil.fleet.model import FleetPlan
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import ClusterId, Member
from flotil.project import Project, ProjectPlan
from flotil.project.target import fleet_for
from flotil.ui.sources.inventories import ClusterReader, Installed
from flotil.ui.sources.members import Members, reopened
from flotil.util.tasks import task_group

_CLUSTERS_AT_ONCE = 16
_PLAN_EVERY = 4
"""A plan renders every source, so it is made this many times more rarely than a status."""
_PLAN_SECONDS = 60.0


class DirectCache:
    """A bundle's ID is PROJECT/NAME or, without a project, its inventory's NAMESPACE/NAME."""

    def __init__(
        self, fleet: Fleet, project: Project | None, refresh: float, on_change: Callable[[], object]
    ) -> None:
        self.project, self.refresh = project, refresh
        self.members = Members(self.open_fleet, refresh, on_change, self._read)
        self.plan_error: FlotilError | None = None
        self._fleet, self._on_change = fleet, on_change
        self._readers: dict[ClusterId, ClusterReader] = {}
        self._slots = asyncio.Semaphore(_CLUSTERS_AT_ONCE)
        self._plan: ProjectPlan | None = None

    @property
    def is_loading(self) -> bool:
        is_planning = self.project is not None and not (self._plan or self.plan_error)
        is_reading = any(map(self.is_awaited, self.members.chosen))
        return is_planning or is_reading or not self.members.is_read

    def is_awaited(self, cluster: ClusterId) -> bool:
        """Whether its first reading is still under way."""
        probe, reader = self.members.probes.get(cluster), self._readers.get(cluster)
        return not (probe and probe.error) and not (reader and reader.is_read)

    def readers(self) -> Iterator[tuple[Member, ClusterReader]]:
        chosen = self.members.chosen
        return ((chosen[key], each) for key, each in self._readers.items() if key in chosen)

    def installed(self, bundle: str) -> Iterator[tuple[Member, Installed]]:
        return ((m, each.bundles[bundle]) for m, each in self.readers() if bundle in each.bundles)

    def error_of(self, cluster: ClusterId) -> FlotilError | None:
        """Say why a member does not tell its bundles."""
        probe, reader = self.members.probes.get(cluster), self._readers.get(cluster)
        return (probe.error if probe else None) or (reader.error if reader else None)

    def plan_of(self, bundle: str) -> FleetPlan | None:
        plans = (*self._plan.bundles, *self._plan.departed) if self._plan else ()
        return next((each for each in plans if each.bundle == bundle.partition("/")[2]), None)

    @contextlib.asynccontextmanager
    async def open_fleet(self) -> AsyncIterator[Fleet]:
        async with contextlib.AsyncExitStack() as stack:
            fleet = await stack.enter_async_context(reopened(self._fleet))
            if self.project:
                fleet = await stack.enter_async_context(fleet_for(self.project, fleet))
            yield fleet

    async def run(self) -> NoReturn:
        async with task_group() as tasks:
            if self.project:
                tasks.create_task(self._keep_planning(self.project.path))
            await self.members.run()

    async def _read(self, member: Member) -> None:
        if member.id not in self._readers:
            self._readers[member.id] = ClusterReader(self._id_of, self._on_change)
        await self._readers[member.id].read(member, self._slots)

    async def _keep_planning(self, path: Path) -> NoReturn:
        """Read the project's files anew each time, so that an edit shows as pending."""
        while True:
            async with self.members.then_pause(self.refresh * _PLAN_EVERY):
                try:
                    self.project = await asyncio.to_thread(Project.from_file, path)
                    async with self.open_fleet() as fleet:
                        self._plan = await projects.plan(self.project, fleet, timeout=_PLAN_SECONDS)
                    self.plan_error = None
                except FlotilError as error:
                    self.plan_error = error
                self._on_change()

    def _id_of(self, summary: BundleSummary, cluster: Cluster) -> str | None:
        if (project := self.project) is None:
            return f"{summary.namespace}/{summary.name}"
        key = f"{project.name}/{summary.name}"
        if declared := project.declared.get(summary.name):
            is_own = summary.namespace == (declared.bundle.namespace or cluster.namespace)
            return key if is_own else None
        departed = self.plan_of(key)
        plans = (each.plan for each in departed.clusters) if departed else ()
        return key if any(each and each.namespace == summary.namespace for each in plans) else None
