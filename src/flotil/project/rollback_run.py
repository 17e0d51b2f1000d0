"""Roll some bundles of a project back, on each cluster after those of them that depend on it."""

import asyncio
import time
from collections import defaultdict
from dataclasses import replace

from flotil.errors import InputError, Suggestion
from flotil.fleet.digest import rollback_digest
from flotil.fleet.model import FleetPlan, FleetResult, Outcome
from flotil.fleet.registry.member import Member
from flotil.fleet.request import check_not_suspended
from flotil.fleet.rollback_run import FleetRollback
from flotil.project.model import ProjectPlan, ProjectResult, UnexpectedProjectPlanError
from flotil.project.preparation import place_bundles
from flotil.project.run import not_selected
from flotil.project.session import Session, SlotCoordinator
from flotil.util.tasks import gather


class ProjectRollback:
    """One rollback of the session's bundles. Each has its own history, and its own target."""

    def __init__(self, session: Session, to: int | None) -> None:
        if to is not None and len(session.chosen) > 1:
            raise InputError(
                "each bundle numbers its own history, so a number can be given for only one",
                remedy=Suggestion("Name that bundle with --only."),
            )
        self.session, self._started = session, time.monotonic()
        self.placements = place_bundles(session, staged=False)
        self.ended = defaultdict[tuple[str, str], asyncio.Event](asyncio.Event)
        self._rollbacks = {}
        for name, placement in self.placements.items():
            request = replace(session.template, bundle=session.bundles[name], expect=None)
            coordinator = _DependentsFirst(self, name)
            dispatcher = session.dispatcher(
                session.runner_for(request), coordinator, placement.fleet
            )
            self._rollbacks[name] = FleetRollback(dispatcher, placement.selection, to)

    async def plan(self) -> ProjectPlan:
        async def plan(name: str) -> FleetPlan:
            rollback = self._rollbacks.get(name)
            return await rollback.plan() if rollback else not_selected(FleetPlan, name)

        bundles = tuple(await gather(map(plan, self.session.chosen)))
        plans = [each.plan for bundle in bundles for each in bundle.clusters if each.plan]
        name = self.session.project.name
        return ProjectPlan(project=name, bundles=bundles, digest=rollback_digest(plans))

    async def execute(self, confirmed: ProjectPlan | None) -> ProjectResult:
        session = self.session
        for name in self.placements:
            check_not_suspended(replace(session.template, bundle=session.bundles[name]))
        if (expect := session.template.expect) is not None:
            confirmed = confirmed or await self.plan()
            if confirmed.digest != expect.strip().lower():
                raise UnexpectedProjectPlanError(confirmed, expect)
        shown = {each.bundle: each for each in confirmed.bundles} if confirmed else {}

        async def execute(name: str) -> FleetResult:
            if (rollback := self._rollbacks.get(name)) is None:
                return not_selected(FleetResult, name)
            nothing = FleetPlan(bundle=name, clusters=())
            return await rollback.execute(shown.get(name, nothing) if confirmed else None)

        return ProjectResult(
            project=session.project.name,
            bundles=tuple(await gather(map(execute, session.chosen))),
            seconds=time.monotonic() - self._started,
        )


class _DependentsFirst(SlotCoordinator):
    """A bundle goes back even if a dependent could not, since it may be the cause of that."""

    def __init__(self, rollback: ProjectRollback, name: str) -> None:
        super().__init__(rollback.session)
        self._rollback, self._name = rollback, name

    async def before_removal(self, member: Member) -> None:
        for other in self._session.project.graph.all_dependents(self._name):
            placement = self._rollback.placements.get(other)
            if placement and any(m.name == member.name for m in placement.selection.selected):
                await self._rollback.ended[other, member.name].wait()

    def finished(self, outcome: Outcome) -> None:
        self._rollback.ended[self._name, outcome.cluster].set()
