"""Treat one connected cluster as a fleet of one, so that a Bundle means the same on both."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import replace

from flotil.engine import (
    Cluster,
    Event,
    Plan,
    PlanChangedError,
    Progress,
    Request,
    Result,
    Run,
    RunError,
)
from flotil.errors import FlotilError, InputError
from flotil.fleet.bundle_scope import config_loader_for
from flotil.fleet.member_runner import outcome_for
from flotil.fleet.model import (
    FleetPlan,
    FleetResult,
    Phase,
    PhaseChanged,
    StageChanged,
    UnexpectedPlanError,
)
from flotil.fleet.policy.bare_contexts import check_take_over
from flotil.fleet.preparation import (
    check_context_namespaces,
    open_fleet_run,
    prepare_rollback,
    select_members,
)
from flotil.fleet.registry.base import FleetRegistry
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import context_member
from flotil.fleet.request import FleetRequest, check_not_suspended

_ANNOUNCED = {Phase.SOAKING: "soaking", Phase.ROLLING_BACK: "rolling back"}


@contextlib.asynccontextmanager
async def open_run(
    request: Request,
    cluster: Cluster,
    vars: Collection[str],
    on_event: Callable[[Event], object] | None,
    *,
    writes: bool,
) -> AsyncIterator[Run]:
    """Start a run outside any rollout, with a fleet's checks and ServiceAccount impersonation."""
    if writes:
        check_not_suspended(request)
    async with _fleet_of(cluster) as fleet, contextlib.AsyncExitStack() as stack:
        [member] = fleet.members
        check_context_namespaces(request, fleet, [member])
        if not request.verb.removes:
            select_members(request, fleet, staged=False)
            check = functools.partial(check_take_over, request.spec, member.name, vars)
            request = replace(request, check_take_over=check)
        if (load := config_loader_for(request, fleet)(member)) is not member._load:
            cluster = await stack.enter_async_context(Cluster(load, None, cluster._concurrency))
        yield Run(request, cluster, on_event)


async def apply_in_stages(request: FleetRequest, cluster: Cluster) -> Result:
    """Apply through the gates of the cluster's stage, with one cluster's events and errors."""

    async def apply(request: FleetRequest, fleet: Fleet) -> FleetResult:
        async with open_fleet_run(request, fleet) as run:
            return await run.apply()

    return await _execute(request, cluster, apply)


async def roll_back(
    request: FleetRequest, cluster: Cluster, to: int | None, confirmed: Plan | None
) -> Result:
    async def execute(request: FleetRequest, fleet: Fleet) -> FleetResult:
        shown = None
        if confirmed and not confirmed.rollback:
            raise InputError("the confirmed plan is not a rollback's", remedy="Use plan_rollback.")
        if confirmed:
            outcome = replace(outcome_for(fleet.members[0], Phase.READ), plan=confirmed)
            shown = FleetPlan(bundle=request.name, clusters=(outcome,), digest=confirmed.digest)
        return await prepare_rollback(request, fleet, to).execute(shown)

    return await _execute(request, cluster, execute)


async def plan_rollback(request: FleetRequest, cluster: Cluster, to: int | None) -> Plan:
    request = replace(request, concurrency=cluster._concurrency)
    async with _fleet_of(cluster) as fleet:
        whole = await prepare_rollback(request, fleet, to).plan()
    [outcome] = whole.clusters
    if outcome.plan is None:
        raise outcome.errors[0]
    return replace(outcome.plan, digest=whole.digest)


async def _execute(
    request: FleetRequest,
    cluster: Cluster,
    verb: Callable[[FleetRequest, Fleet], Awaitable[FleetResult]],
) -> Result:
    check_not_suspended(request)
    bundle, on_event = request.bundle, request.on_event

    def forward(event: Event) -> None:
        assert on_event is not None
        if isinstance(event, PhaseChanged) and event.phase in _ANNOUNCED:
            message = f"{_ANNOUNCED[event.phase]} {event.reason}"
            on_event(Progress(cluster=cluster.name, message=message))
        elif not isinstance(event, PhaseChanged | StageChanged):
            on_event(event if event.cluster else replace(event, cluster=cluster.name))

    request = replace(request, on_event=on_event and forward, concurrency=cluster._concurrency)
    result: Result | None = None
    errors: tuple[FlotilError, ...]
    try:
        async with _fleet_of(cluster) as fleet:
            whole = await verb(request, fleet)
        errors, result = whole.errors, whole.clusters[0].result
    except UnexpectedPlanError as error:
        [outcome] = error.plan.clusters
        changed = PlanChangedError(cluster.name, error.message, remedy=error.suggestions)
        errors = (changed,) if outcome.plan else outcome.errors
    if result is None:
        if isinstance(errors[0], InputError):
            raise errors[0]
        own = None if isinstance(bundle, str) else bundle.namespace
        namespace = own or request.namespace or cluster.namespace
        result = Result(cluster=cluster.name, bundle=request.name, namespace=namespace, objects=())
    if errors:
        raise RunError(replace(result, errors=errors))
    return result


async def plan_in_stages(request: FleetRequest, cluster: Cluster) -> Plan:
    """Plan the cluster's part of a rollout, with the approval and the stages that it waits for."""
    request = replace(request, concurrency=cluster._concurrency)
    async with _fleet_of(cluster) as fleet, open_fleet_run(request, fleet) as run:
        whole = await run.plan()
    [outcome] = whole.clusters
    if outcome.plan is None:
        raise outcome.errors[0]
    earlier = (f"stage {each.name}: {each.reason}" for each in whole.stages if each.reason)
    return replace(
        outcome.plan,
        warnings=(*whole.warnings, *earlier, *outcome.plan.warnings),
        digest=whole.digest,
        approval=next((each.approval for each in whole.stages if each.approval), ""),
    )


def _fleet_of(cluster: Cluster) -> Fleet:
    member = context_member(cluster.name, cluster._load_target)
    return Fleet(FleetRegistry([member], user_is_given=cluster._user_is_given))
