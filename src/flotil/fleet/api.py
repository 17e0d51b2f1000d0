"""The public verbs for an open fleet. Each does on many clusters what `flotil` does on one.

`timeout` applies to each cluster separately, from when its run starts. A failure on one cluster is
reported in its outcome, and InputError means that nothing was written anywhere. An option that is
None takes its value from the Bundle's field of the same name.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from flotil.engine import Bundle, Event, Options, Renderer, Run, Verb, as_tuple, render_offline
from flotil.fleet.bundle_scope import visible_fleet
from flotil.fleet.member_runner import outcome_for
from flotil.fleet.model import FleetError, FleetPlan, FleetResult, FleetStatus, Outcome, Phase
from flotil.fleet.preparation import (
    build_dispatcher,
    open_fleet_run,
    prepare_rollback,
    select_members,
    source_loader,
)
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import Member
from flotil.fleet.removal import FleetRemoval
from flotil.fleet.request import FleetRequest, check_not_suspended
from flotil.notify import hook


async def _run_notifying(*arguments: Any, **options: Any) -> Any:
    from flotil.fleet.notifications import run_bundle

    return await run_bundle(*arguments, **options)


_notifying = hook.through(_run_notifying, hook.has_notify)


@_notifying
async def apply(
    bundle: Bundle,
    fleet: Fleet,
    *,
    vars: Mapping[str, str] | None = None,
    wait: bool = True,
    expect: str | None = None,
    approve: Iterable[str] = (),
    skip_earlier_stages: bool = False,
    fail_fast: bool = False,
    adopt: bool | Iterable[str] | None = None,
    adopt_from: Iterable[str] = (),
    prune_first: Iterable[str] = (),
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    create_namespace: bool | None = None,
    take_over: bool = False,
    no_hooks: bool | None = None,
    message: str = "",
    rollback_on_failure: bool | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> FleetResult:
    """Roll the bundle out to the members that it selects, then clean up the deselected ones.

    `adopt` is a flag for all members, or the names of some. `approve` names stages, and `expect`
    is the digest of a reviewed plan. A run that is narrowed to later stages needs the earlier ones
    to have passed, unless `skip_earlier_stages` is set. Raises `InputError` or
    `UnexpectedPlanError` before any write, or `FleetError` with the result.
    """
    options = Options(
        wait=wait,
        fail_fast=fail_fast,
        message=message,
        rollback_on_failure=rollback_on_failure,
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        create_namespace=create_namespace,
        no_hooks=no_hooks,
        take_over=take_over,
        timeout=timeout,
        wait_timeout=wait_timeout,
        adopt_from=as_tuple(adopt_from),
        prune_first=as_tuple(prune_first),
    )
    request = FleetRequest(
        bundle=bundle,
        options=options,
        vars=vars,
        expect=expect,
        approve=as_tuple(approve),
        skip_earlier_stages=skip_earlier_stages,
        max_parallel=max_parallel,
        on_event=on_event,
    )
    check_not_suspended(request)
    adopt_on = None if adopt is None else _member_names(fleet, adopt)
    async with open_fleet_run(replace(request, adopt_on=adopt_on), fleet) as run:
        return _raise_if_failed(await run.apply())


async def plan(
    bundle: Bundle,
    fleet: Fleet,
    *,
    vars: Mapping[str, str] | None = None,
    adopt: bool | Iterable[str] | None = None,
    adopt_from: Iterable[str] = (),
    prune_first: Iterable[str] = (),
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    create_namespace: bool | None = None,
    take_over: bool = False,
    no_hooks: bool | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetPlan:
    """Return what `apply` would do with the same arguments in all stages, without writing."""
    options = Options(
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        create_namespace=create_namespace,
        no_hooks=no_hooks,
        take_over=take_over,
        timeout=timeout,
        adopt_from=as_tuple(adopt_from),
        prune_first=as_tuple(prune_first),
    )
    request = FleetRequest(bundle=bundle, options=options, vars=vars, max_parallel=max_parallel)
    adopt_on = None if adopt is None else _member_names(fleet, adopt)
    async with open_fleet_run(replace(request, adopt_on=adopt_on), fleet) as run:
        return await run.plan()


async def render(
    bundle: Bundle, fleet: Fleet, cluster: str, *, vars: Mapping[str, str] | None = None
) -> list[dict[str, Any]]:
    """Render one member's objects, with Secrets unmasked. It connects only if a source needs to."""
    request, member = FleetRequest(bundle=bundle, vars=vars), fleet._named(cluster)
    fleet = fleet._view(fleet.members, frozenset([member.name]))
    fleet, _ = select_members(request, fleet, staged=False, offline=True)
    needs_exports = any(each.vars.keys() - set(vars or ()) for each in request.spec.depends_on)
    async with source_loader(bundle, fleet) as loader:
        renderer = Renderer(bundle, loader)
        runner = build_dispatcher(request, fleet, [], renderer).runner
        if renderer.needs_cluster(bundle._sources) or needs_exports:
            async with runner.open(member) as run:
                rendered = await runner.render(member, run)
        else:
            rendered = await renderer.render(runner.offline_target(member))
    return render_offline(rendered, bundle)


async def status(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    vars: Mapping[str, str] | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetStatus:
    """Read the revision, health and drift on each member, without writing anything.

    If `bundle` is a name, every member is read and drift is judged from the inventories.
    """
    request = _request(bundle, namespace, Options(timeout=timeout), max_parallel)
    async with open_fleet_run(replace(request, vars=vars), fleet, staged=False) as run:
        return await run.status()


async def plan_destroy(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    orphan: Iterable[str] = (),
    keep_adopted: bool | Iterable[str] = False,
    deletion_policy: str | None = None,
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    take_over: bool = False,
    no_hooks: bool | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetPlan:
    """Return what `destroy` would do with the same arguments, without writing anything."""
    options = Options(
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        no_hooks=no_hooks,
        deletion_policy=deletion_policy,
        take_over=take_over,
        timeout=timeout,
    )
    request = _request(bundle, namespace, options, max_parallel)
    return await _removal(request, fleet, orphan, keep_adopted).plan()


@_notifying
async def destroy(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    wait: bool = True,
    orphan: Iterable[str] = (),
    keep_adopted: bool | Iterable[str] = False,
    deletion_policy: str | None = None,
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    take_over: bool = False,
    no_hooks: bool | None = None,
    confirmed: FleetPlan | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> FleetResult:
    """Delete the bundle from every member that holds it for this fleet, selected or not.

    On the members named in `orphan` it is released instead. `keep_adopted` releases only the
    adopted objects, and is a flag for all members or the names of some.
    """
    options = Options(
        wait=wait,
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        no_hooks=no_hooks,
        deletion_policy=deletion_policy,
        take_over=take_over,
        timeout=timeout,
        wait_timeout=wait_timeout,
    )
    request = replace(_request(bundle, namespace, options, max_parallel), on_event=on_event)
    check_not_suspended(request)
    return _raise_if_failed(await _removal(request, fleet, orphan, keep_adopted).execute(confirmed))


async def plan_release(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    objects: Iterable[str] | None = None,
    take_over: bool = False,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetPlan:
    """Return what `release` would do with the same arguments, without writing anything."""
    only = None if objects is None else as_tuple(objects)
    options = Options(only=only, take_over=take_over, timeout=timeout)
    request = _request(bundle, namespace, options, max_parallel)
    return await _removal(request, fleet, orphan=True).plan()


async def release(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    objects: Iterable[str] | None = None,
    take_over: bool = False,
    confirmed: FleetPlan | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> FleetResult:
    """Stop managing a bundle, or only these `objects` (KIND/NAME), and leave them running."""
    only = None if objects is None else as_tuple(objects)
    options = Options(only=only, take_over=take_over, timeout=timeout)
    request = replace(_request(bundle, namespace, options, max_parallel), on_event=on_event)
    check_not_suspended(request)
    return _raise_if_failed(await _removal(request, fleet, orphan=True).execute(confirmed))


async def plan_rollback(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    to: int | None = None,
    allow_mass_delete: bool = False,
    no_hooks: bool | None = None,
    take_over: bool = False,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetPlan:
    """Return what `rollback` would do with the same arguments, without writing anything."""
    options = Options(
        allow_mass_delete=allow_mass_delete, no_hooks=no_hooks, take_over=take_over, timeout=timeout
    )
    request = _request(bundle, namespace, options, max_parallel)
    return await prepare_rollback(request, fleet, to).plan()


@_notifying
async def rollback(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    to: int | None = None,
    message: str = "",
    wait: bool = True,
    expect: str | None = None,
    confirmed: FleetPlan | None = None,
    allow_mass_delete: bool = False,
    no_hooks: bool | None = None,
    take_over: bool = False,
    max_parallel: int | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> FleetResult:
    """Return each member that took the last release to its own last good revision, all at once.

    `to` is the number of a record, which must be the same release on every member.
    """
    options = Options(
        message=message,
        wait=wait,
        allow_mass_delete=allow_mass_delete,
        no_hooks=no_hooks,
        take_over=take_over,
        timeout=timeout,
        wait_timeout=wait_timeout,
    )
    request = _request(bundle, namespace, options, max_parallel)
    request = replace(request, expect=expect, on_event=on_event)
    check_not_suspended(request)
    return _raise_if_failed(await prepare_rollback(request, fleet, to).execute(confirmed))


async def check_removed(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetResult:
    """Check that no member still has the bundle's inventory, or a leftover of any kind.

    It writes nothing. Leftovers are reported as a `NotRemovedError` in the outcome, and not raised.
    """
    request = _request(bundle, namespace, Options(timeout=timeout), max_parallel)
    fleet = visible_fleet(bundle, fleet)
    dispatcher = build_dispatcher(request, fleet, fleet._narrowed)

    async def check(member: Member, run: Run) -> Outcome:
        await run.check_removed()
        return outcome_for(member, Phase.REMOVED)

    found = await dispatcher.run_all(fleet._narrowed, lambda m: dispatcher.runner.run(m, check))
    return FleetResult(bundle=request.name, clusters=tuple(found), seconds=dispatcher.elapsed)


def _request(
    bundle: Bundle | str, namespace: str | None, options: Options, limit: int | None
) -> FleetRequest:
    return FleetRequest(bundle=bundle, namespace=namespace, options=options, max_parallel=limit)


def _removal(
    request: FleetRequest,
    fleet: Fleet,
    orphan: bool | Iterable[str],
    keep_adopted: bool | Iterable[str] = False,
) -> FleetRemoval:
    fleet = visible_fleet(request.bundle, fleet)
    dispatcher = build_dispatcher(replace(request, verb=Verb.DESTROY), fleet, fleet._narrowed)
    release_on, keep_adopted_on = _member_names(fleet, orphan), _member_names(fleet, keep_adopted)
    return FleetRemoval(dispatcher, release_on, keep_adopted_on)


def _member_names(fleet: Fleet, which: bool | Iterable[str]) -> frozenset[str]:
    """Resolve an argument that is either a flag for all members or the names of some."""
    if isinstance(which, bool):
        return frozenset(member.name for member in fleet.members if which)
    return frozenset(fleet._named(name).name for name in as_tuple(which))


def _raise_if_failed(result: FleetResult) -> FleetResult:
    if result.errors:
        raise FleetError(result)
    return result
