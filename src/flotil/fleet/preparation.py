"""Set up one run on a fleet, and reject bad input before any cluster is contacted."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace

from msgspec import structs

from flotil.engine import (
    Bundle,
    Driver,
    Renderer,
    Request,
    check_bundle_name,
    check_namespace,
    check_run_variables,
)
from flotil.errors import InputError
from flotil.fleet.bundle_scope import config_loader_for, visible_fleet, with_named_contexts
from flotil.fleet.dispatch import Dispatcher
from flotil.fleet.member_runner import MemberRunner
from flotil.fleet.policy.bare_contexts import check_contexts
from flotil.fleet.policy.selection import MemberSelection, select
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import Member
from flotil.fleet.request import FleetRequest
from flotil.fleet.rollback_run import FleetRollback
from flotil.fleet.run import FleetRun
from flotil.sources.loader import Loader
from flotil.sources.model import ConfigReader, SourceAccess


@contextlib.asynccontextmanager
async def open_fleet_run(
    request: FleetRequest, fleet: Fleet, *, staged: bool = True
) -> AsyncIterator[FleetRun]:
    """Select the members and load the sources. If not `staged`, `spec.rollout` is not checked."""
    fleet, selection = select_members(request, fleet, staged=staged)
    bundle, selected = request.bundle, selection.selected
    if isinstance(bundle, str):
        yield FleetRun(build_dispatcher(request, fleet, selected), selection)
        return
    async with source_loader(bundle, fleet) as loader:
        renderer = Renderer(bundle, loader)
        dispatcher = build_dispatcher(request, fleet, selected, renderer)
        # Renders can be checked up front, unless they need a dependency's exports from a cluster.
        if any(each.vars for each in request.spec.depends_on):
            selected = []
        active = (member for member in selected if not member.paused)
        await renderer.prepare([dispatcher.runner.offline_target(member) for member in active])
        yield FleetRun(dispatcher, selection)


def prepare_rollback(request: FleetRequest, fleet: Fleet, to: int | None) -> FleetRollback:
    """Select the members, and load no source."""
    fleet, selection = select_members(request, fleet, staged=False)
    return FleetRollback(build_dispatcher(request, fleet, selection.selected), selection, to)


def select_members(
    request: Request, fleet: Fleet, *, staged: bool = True, offline: bool = False
) -> tuple[Fleet, MemberSelection]:
    """Return the fleet as the Bundle sees it, and the members and stages that it selects."""
    fleet, registered = visible_fleet(request.bundle, fleet), fleet._registry.identity is not None
    spec = request.spec if staged else structs.replace(request.spec, rollout=None)
    if not registered:
        fleet = with_named_contexts(spec, fleet, offline=offline)
        check_contexts(spec, fleet.members)
    return fleet, select(request.name, spec, fleet.members, only=fleet._only, registered=registered)


def source_loader(bundle: Bundle, fleet: Fleet, access: SourceAccess | None = None) -> Loader:
    """Return a loader that reads ConfigMap and Secret sources from the hub, if there is one."""
    hub, namespace = fleet._registry.client, bundle._hub_namespace or fleet._registry.namespace
    return Loader(access, ConfigReader(hub, namespace or hub.namespace) if hub else None)


def build_dispatcher(
    request: FleetRequest, fleet: Fleet, members: Sequence[Member], renderer: Renderer | None = None
) -> Dispatcher:
    """Check the request, and return the dispatcher that will run it on these members."""
    check_context_namespaces(request, fleet, members)
    check_bundle_name(request.name)
    bundle, given, spec = request.bundle, request.namespace, request.spec
    if given is not None:
        check_namespace(given)
    if isinstance(bundle, Bundle):
        if given and (own := bundle.namespace) and own != given:
            message = f"bundle {bundle.name} has the namespace {own!r}, but {given!r} was given"
            raise InputError(message)
        check_run_variables(spec, request.vars)
    # Bare contexts that cannot differ are not recorded, so that runs on one and on several agree.
    varies = spec.overrides or spec.substitute or any(s.varies_by_cluster for s in spec.sources)
    may_differ = len(fleet._narrowed) != 1 and bool(varies)
    # Each connection costs a handshake, so the more clusters run at once, the fewer each gets.
    at_once = min(len(members), request.max_parallel or len(members))
    runner = MemberRunner(
        request=replace(request, driver=Driver.command_line(fleet._registry.identity)),
        renderer=renderer,
        loader_for=config_loader_for(request, fleet),
        concurrency=request.concurrency or max(4, min(64, 80 // max(at_once, 1))),
        records_member=fleet._registry.identity is not None or may_differ,
    )
    return Dispatcher(fleet, runner)


def check_context_namespaces(request: Request, fleet: Fleet, members: Iterable[Member]) -> None:
    """Refuse a Bundle whose only namespace, `metadata.namespace`, is not that of each context.

    Without a hub, the user probably meant it as the place to deploy to. But the bundle goes to the
    context's namespace, and may already run there, so neither is guessed.
    """
    bundle = request.bundle
    if isinstance(bundle, str) or fleet._registry.client or not (written := bundle._hub_namespace):
        return
    if bundle.namespace is not None or request.namespace is not None:
        return
    # A member that cannot be loaded fails alone, when it is run.
    for context in filter(None, (member._config_or_none() for member in members)):
        if written != context.namespace:
            raise InputError(
                f"bundle {bundle.name} has metadata.namespace {written} and no spec.namespace, "
                f"so on {context.name} it would go to the context's namespace, {context.namespace}",
                remedy=f"Set spec.namespace: {written}. If the bundle already runs in "
                f"{context.namespace}, set spec.namespace: {context.namespace} to keep it there.",
            )
