"""The public verbs for one cluster. Each is one call with one deadline.

One cluster is a fleet of one, so a Bundle means the same here as in `flotil.fleet`. An option that
is None takes its value from the Bundle's field of the same name. `flotil.fleet` is imported only
where it is needed, because it is slow to load.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

from flotil.engine import (
    Bundle,
    BundleStatus,
    Cluster,
    DeadlineError,
    Event,
    Options,
    Plan,
    Request,
    Result,
    Run,
    Verb,
    as_tuple,
)
from flotil.errors import ClusterError, FlotilError
from flotil.notify import hook
from flotil.spec import BundleSpec


async def _run_notifying(*arguments: Any, **options: Any) -> Any:
    from flotil.fleet.notifications import run_bundle

    return await run_bundle(*arguments, **options)


_notifying = hook.through(_run_notifying, hook.has_notify)


@_notifying
async def apply(
    bundle: Bundle,
    cluster: Cluster,
    *,
    vars: Mapping[str, str] | None = None,
    wait: bool = True,
    fail_fast: bool = False,
    expect: str | None = None,
    approve: Iterable[str] = (),
    skip_earlier_stages: bool = False,
    adopt: bool | None = None,
    adopt_from: Iterable[str] = (),
    prune_first: Iterable[str] = (),
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    create_namespace: bool | None = None,
    no_hooks: bool | None = None,
    take_over: bool = False,
    message: str = "",
    rollback_on_failure: bool | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> Result:
    """Create and update the bundle's objects, await them, then prune what it no longer declares.

    `adopt_from` names bundles as NAME or NAMESPACE/NAME, and `prune_first` objects as KIND/NAME.
    `expect` is the `digest` of a reviewed plan, and `approve` names stages of the rollout.
    `wait_timeout` limits each wait, as for one object to be ready, and `timeout` the whole run.
    With `rollback_on_failure`, the result of a failed run says in `rollback` what was restored.
    Raises `InputError` before any write, or `RunError` with the result. If the task is
    cancelled, the inventory is saved and the lock is released first.
    """
    options = Options(
        wait=wait,
        fail_fast=fail_fast,
        message=message,
        rollback_on_failure=rollback_on_failure,
        adopt=adopt,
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
    approve = as_tuple(approve)
    may_roll_back = rollback_on_failure or bundle._spec.rollback_on_failure
    if bundle._spec.stages or approve or expect is not None or may_roll_back:
        from flotil.fleet import single_cluster
        from flotil.fleet.request import FleetRequest

        staged = FleetRequest(
            bundle=bundle,
            options=options,
            vars=vars,
            expect=expect,
            approve=approve,
            skip_earlier_stages=skip_earlier_stages,
            on_event=on_event,
        )
        return await single_cluster.apply_in_stages(staged, cluster)
    request = Request(bundle=bundle, options=options)
    async with _open_run(request, cluster, vars, on_event=on_event, writes=True) as run:
        try:
            rendered = await run.render(vars)
        except FlotilError as error:
            if not isinstance(error, DeadlineError):  # It may be the cluster that hangs.
                await run.record_failure(error)
            if isinstance(error, ClusterError):  # Sources and dependencies may read from it.
                raise run.failure(error) from None
            raise
        return await run.execute(rendered)


async def plan(
    bundle: Bundle,
    cluster: Cluster,
    *,
    vars: Mapping[str, str] | None = None,
    adopt: bool | None = None,
    adopt_from: Iterable[str] = (),
    prune_first: Iterable[str] = (),
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    create_namespace: bool | None = None,
    no_hooks: bool | None = None,
    take_over: bool = False,
    timeout: float | None = None,
) -> Plan:
    """Return what `apply` would do with the same arguments, without writing anything.

    Whatever the cluster would refuse is listed in `Plan.errors` instead of being raised.
    """
    from flotil.fleet.digest import plan_digest

    options = Options(
        adopt=adopt,
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        create_namespace=create_namespace,
        no_hooks=no_hooks,
        take_over=take_over,
        timeout=timeout,
        adopt_from=as_tuple(adopt_from),
        prune_first=as_tuple(prune_first),
    )
    if bundle._spec.stages:
        from flotil.fleet import single_cluster
        from flotil.fleet.request import FleetRequest

        request = FleetRequest(bundle=bundle, options=options, vars=vars)
        return await single_cluster.plan_in_stages(request, cluster)
    async with _open_run(Request(bundle=bundle, options=options), cluster, vars) as run:
        planned = await run.preview(await run.render(vars))
    return replace(planned, digest=plan_digest([planned]))


async def plan_destroy(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    no_hooks: bool | None = None,
    keep_adopted: bool = False,
    deletion_policy: str | None = None,
    take_over: bool = False,
    timeout: float | None = None,
) -> Plan:
    """Return what `destroy` would do with the same arguments, without writing anything."""
    options = Options(
        keep_adopted=keep_adopted,
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        no_hooks=no_hooks,
        deletion_policy=deletion_policy,
        take_over=take_over,
        timeout=timeout,
    )
    request = Request(verb=Verb.DESTROY, bundle=bundle, namespace=namespace, options=options)
    async with _open_run(request, cluster) as run:
        return await run.preview()


@_notifying
async def destroy(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    wait: bool = True,
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    no_hooks: bool | None = None,
    keep_adopted: bool = False,
    deletion_policy: str | None = None,
    take_over: bool = False,
    confirmed: Plan | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> Result:
    """Delete the objects that a bundle's inventory lists. A missing bundle is not an error.

    Given a `confirmed` plan, it refuses to remove anything that the plan does not show.
    """
    options = Options(
        wait=wait,
        keep_adopted=keep_adopted,
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        no_hooks=no_hooks,
        deletion_policy=deletion_policy,
        take_over=take_over,
        timeout=timeout,
        wait_timeout=wait_timeout,
    )
    request = Request(verb=Verb.DESTROY, bundle=bundle, namespace=namespace, options=options)
    request = replace(request, confirmed=confirmed)
    async with _open_run(request, cluster, on_event=on_event, writes=True) as run:
        return await run.execute()


async def plan_release(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    objects: Iterable[str] | None = None,
    take_over: bool = False,
    timeout: float | None = None,
) -> Plan:
    """Return what `release` would do with the same arguments, without writing anything."""
    only = None if objects is None else as_tuple(objects)
    options = Options(only=only, take_over=take_over, timeout=timeout)
    request = Request(verb=Verb.RELEASE, bundle=bundle, namespace=namespace, options=options)
    async with _open_run(request, cluster) as run:
        return await run.preview()


async def release(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    objects: Iterable[str] | None = None,
    take_over: bool = False,
    confirmed: Plan | None = None,
    timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> Result:
    """Stop managing a bundle, or only these `objects` (KIND/NAME), and leave them running."""
    only = None if objects is None else as_tuple(objects)
    options = Options(only=only, take_over=take_over, timeout=timeout)
    request = Request(verb=Verb.RELEASE, bundle=bundle, namespace=namespace, options=options)
    request = replace(request, confirmed=confirmed)
    async with _open_run(request, cluster, on_event=on_event, writes=True) as run:
        return await run.execute()


async def plan_rollback(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    to: int | None = None,
    allow_mass_delete: bool = False,
    no_hooks: bool | None = None,
    take_over: bool = False,
    timeout: float | None = None,
) -> Plan:
    """Return what `rollback` would do with the same arguments, without writing anything.

    Raises `RollbackError` if there is nothing to go back to.
    """
    from flotil.fleet import single_cluster
    from flotil.fleet.request import FleetRequest

    options = Options(
        allow_mass_delete=allow_mass_delete, no_hooks=no_hooks, take_over=take_over, timeout=timeout
    )
    request = FleetRequest(bundle=bundle, namespace=namespace, options=options)
    return await single_cluster.plan_rollback(request, cluster, to)


@_notifying
async def rollback(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    to: int | None = None,
    message: str = "",
    wait: bool = True,
    expect: str | None = None,
    confirmed: Plan | None = None,
    allow_mass_delete: bool = False,
    no_hooks: bool | None = None,
    take_over: bool = False,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> Result:
    """Apply the stored manifests of the last good revision, or of the record numbered `to`.

    It reads no source. Calling it again finishes the same rollback, and goes no further back. Given
    a `confirmed` plan, or the digest of one as `expect`, it changes only what that plan shows.
    """
    from flotil.fleet import single_cluster
    from flotil.fleet.request import FleetRequest

    options = Options(
        message=message,
        wait=wait,
        allow_mass_delete=allow_mass_delete,
        no_hooks=no_hooks,
        take_over=take_over,
        timeout=timeout,
        wait_timeout=wait_timeout,
    )
    request = FleetRequest(
        bundle=bundle, namespace=namespace, options=options, expect=expect, on_event=on_event
    )
    return await single_cluster.roll_back(request, cluster, to, confirmed)


async def status(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    vars: Mapping[str, str] | None = None,
    namespace: str | None = None,
    timeout: float | None = None,
) -> BundleStatus:
    """Read the health and drift of a bundle's objects, without writing anything.

    Drift is judged from the manifests if `bundle` is a Bundle, and from the inventory if a name.
    """
    request = Request(bundle=bundle, namespace=namespace, options=Options(timeout=timeout))
    async with _open_run(request, cluster, vars) as run:
        return await run.status(None if isinstance(bundle, str) else await run.render(vars))


def _open_run(
    request: Request,
    cluster: Cluster,
    vars: Mapping[str, str] | None = None,
    *,
    on_event: Callable[[Event], object] | None = None,
    writes: bool = False,
) -> AbstractAsyncContextManager[Run]:
    """Start the engine. Only a Bundle that sets some field needs the fleet's checks first."""
    bundle = request.bundle
    if isinstance(bundle, str) or (request.spec == BundleSpec() and not bundle._hub_namespace):
        return nullcontext(Run(request, cluster, on_event))
    from flotil.fleet import single_cluster

    return single_cluster.open_run(request, cluster, vars or {}, on_event, writes=writes)
