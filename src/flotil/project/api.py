"""The public verbs for a project. Each does for all its bundles what `flotil.fleet` does for one.

`target` is an open Fleet, or one Cluster. `only` names the bundles to run, and leaves the others as
they are. `timeout` applies to each bundle on each cluster, from when its turn comes, and
`max_parallel` to each bundle's clusters. InputError means that nothing was written anywhere.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from flotil.engine import Cluster, Event, Options, Verb, as_tuple
from flotil.errors import InputError
from flotil.fleet.api import _member_names
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.request import FleetRequest
from flotil.project.checks import check_variables, chosen_bundles
from flotil.project.loader import Project
from flotil.project.model import ProjectError, ProjectPlan, ProjectResult, ProjectStatus
from flotil.project.notifications import notifying
from flotil.project.removal import ProjectRemoval
from flotil.project.rendering import render_for, render_without_cluster
from flotil.project.rollback_run import ProjectRollback
from flotil.project.run import ProjectRun, read_status
from flotil.project.session import Session
from flotil.project.target import fleet_for


@notifying
async def apply(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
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
) -> ProjectResult:
    """Roll every bundle out, on each cluster after the bundles that it depends on.

    `approve` takes BUNDLE/STAGE, */STAGE, or a STAGE that only one bundle gates. Without `wait`, a
    bundle is still awaited if another depends on it. Raises `InputError` or
    `UnexpectedProjectPlanError` before any write, or `ProjectError` with the result.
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
        bundle=project.name,
        options=options,
        vars=vars,
        expect=expect,
        approve=as_tuple(approve),
        skip_earlier_stages=skip_earlier_stages,
        max_parallel=max_parallel,
        on_event=on_event,
    )
    async with _open(project, target, only, request, adopt) as session:
        return _raise_if_failed(await ProjectRun(session).apply())


async def plan(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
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
) -> ProjectPlan:
    """Return what `apply` would do with the same arguments, without writing anything.

    Each bundle is previewed as if its dependencies were already applied.
    """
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
    request = FleetRequest(
        bundle=project.name, options=options, vars=vars, max_parallel=max_parallel
    )
    async with _open(project, target, only, request, adopt) as session:
        return await ProjectRun(session).plan()


async def render(
    project: Project,
    target: Fleet | Cluster | None = None,
    cluster: str | None = None,
    *,
    only: Iterable[str] | None = None,
    vars: Mapping[str, str] | None = None,
) -> dict[str, list[dict[str, Any]]]:
    """Return each bundle's objects for one cluster, or for none, with Secrets unmasked.

    `cluster` names a member of the fleet. It is contacted only for a source or an export.
    """
    if target is None:
        if cluster is not None:
            raise InputError(f"there is no fleet in which to find {cluster!r}", remedy="Give one.")
        check_variables(project, vars)
        return await render_without_cluster(project, chosen_bundles(project, only), vars or {})
    if isinstance(target, Fleet) and cluster is not None:
        target = target._view(target.members, frozenset([target._named(cluster).name]))
    async with _open(
        project, target, only, FleetRequest(bundle=project.name, vars=vars)
    ) as session:
        if len(members := session.fleet._narrowed) != 1:
            raise InputError("a render is for one cluster of the fleet", remedy="Name one.")
        return await render_for(session, members[0])


async def status(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    vars: Mapping[str, str] | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> ProjectStatus:
    """Read each bundle's revision, health and drift on each cluster, without writing anything."""
    options = Options(timeout=timeout)
    request = FleetRequest(
        bundle=project.name, options=options, vars=vars, max_parallel=max_parallel
    )
    async with _open(project, target, only, request) as session:
        return await read_status(session)


async def plan_destroy(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    orphan: Iterable[str] = (),
    keep_adopted: bool | Iterable[str] = False,
    deletion_policy: str | None = None,
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    take_over: bool = False,
    no_hooks: bool | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> ProjectPlan:
    """Return what `destroy` would do with the same arguments, without writing anything."""
    options = Options(
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        no_hooks=no_hooks,
        deletion_policy=deletion_policy,
        take_over=take_over,
        timeout=timeout,
    )
    async with _open(project, target, only, _removing(project, options, max_parallel)) as session:
        return await _removal(session, orphan, keep_adopted).plan()


@notifying
async def destroy(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    wait: bool = True,
    orphan: Iterable[str] = (),
    keep_adopted: bool | Iterable[str] = False,
    deletion_policy: str | None = None,
    allow_mass_delete: bool = False,
    delete_data: bool | None = None,
    take_over: bool = False,
    no_hooks: bool | None = None,
    confirmed: ProjectPlan | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> ProjectResult:
    """Delete each bundle, after those that depend on it. It stays wherever one of those does."""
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
    request = replace(_removing(project, options, max_parallel), on_event=on_event)
    async with _open(project, target, only, request) as session:
        return _raise_if_failed(await _removal(session, orphan, keep_adopted).execute(confirmed))


async def plan_release(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    take_over: bool = False,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> ProjectPlan:
    """Return what `release` would do with the same arguments, without writing anything."""
    request = _removing(project, Options(take_over=take_over, timeout=timeout), max_parallel)
    async with _open(project, target, only, request) as session:
        return await _removal(session, orphan=True).plan()


async def release(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    take_over: bool = False,
    confirmed: ProjectPlan | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> ProjectResult:
    """Stop managing the bundles, and leave their objects running."""
    request = _removing(project, Options(take_over=take_over, timeout=timeout), max_parallel)
    async with _open(project, target, only, replace(request, on_event=on_event)) as session:
        return _raise_if_failed(await _removal(session, orphan=True).execute(confirmed))


async def plan_rollback(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str],
    to: int | None = None,
    allow_mass_delete: bool = False,
    no_hooks: bool | None = None,
    take_over: bool = False,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> ProjectPlan:
    """Return what `rollback` would do with the same arguments, without writing anything."""
    options = Options(
        allow_mass_delete=allow_mass_delete, no_hooks=no_hooks, take_over=take_over, timeout=timeout
    )
    request = FleetRequest(bundle=project.name, options=options, max_parallel=max_parallel)
    async with _open(project, target, only or (), request) as session:
        return await ProjectRollback(session, to).plan()


@notifying
async def rollback(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str],
    to: int | None = None,
    message: str = "",
    wait: bool = True,
    expect: str | None = None,
    confirmed: ProjectPlan | None = None,
    allow_mass_delete: bool = False,
    no_hooks: bool | None = None,
    take_over: bool = False,
    max_parallel: int | None = None,
    timeout: float | None = None,
    wait_timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> ProjectResult:
    """Roll back the bundles in `only`, each after those of them that depend on it."""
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
        bundle=project.name,
        options=options,
        expect=expect,
        max_parallel=max_parallel,
        on_event=on_event,
    )
    async with _open(project, target, only or (), request) as session:
        return _raise_if_failed(await ProjectRollback(session, to).execute(confirmed))


@contextlib.asynccontextmanager
async def _open(
    project: Project,
    target: Fleet | Cluster,
    only: Iterable[str] | None,
    request: FleetRequest,
    adopt: bool | Iterable[str] | None = None,
) -> AsyncIterator[Session]:
    chosen = chosen_bundles(project, only)
    if isinstance(target, Cluster):
        request = replace(request, concurrency=target._concurrency)
    async with fleet_for(project, target) as fleet:
        request = replace(request, adopt_on=None if adopt is None else _member_names(fleet, adopt))
        async with Session(project, fleet, request, chosen, is_whole=only is None) as session:
            yield session


def _removing(project: Project, options: Options, limit: int | None) -> FleetRequest:
    return FleetRequest(verb=Verb.DESTROY, bundle=project.name, options=options, max_parallel=limit)


def _removal(
    session: Session, orphan: bool | Iterable[str], keep_adopted: bool | Iterable[str] = False
) -> ProjectRemoval:
    fleet = session.fleet
    return ProjectRemoval(session, _member_names(fleet, orphan), _member_names(fleet, keep_adopted))


def _raise_if_failed(result: ProjectResult) -> ProjectResult:
    if result.errors:
        raise ProjectError(result)
    return result
