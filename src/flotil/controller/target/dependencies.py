"""Enforce `dependsOn`, which orders the Bundles of one namespace on each cluster separately.

Exports are read from the member when they are needed, and are kept only in memory.
"""

from collections.abc import Collection, Mapping
from typing import Any

from flotil.controller.bundle import revisions
from flotil.controller.bundle.resources import BundleCache, BundleResource, TargetResource
from flotil.controller.bundle.status import MASS_DELETE
from flotil.controller.hub import HubContext
from flotil.controller.runtime.informer import ObjectKey
from flotil.engine import Driver, Options, Request, Run, export_as_text
from flotil.errors import FlotilError
from flotil.fleet.policy.selection import assign_stages
from flotil.fleet.registry.member import ClusterId, Member
from flotil.manifests import dig
from flotil.spec.project_link import ProjectLink
from flotil.spec.run_settings import Dependency
from flotil.spec.status import BundleResourceStatus

# The dependency is ready, so its exports were all there a moment ago.
_EXPORTS_TIMEOUT = 15.0
_HEALTHY = ("Ready", "Drifted")


class DependencyPendingError(FlotilError):
    """Another Bundle must be deployed or removed first on this cluster."""

    code = "dependency"


def find_cycle(bundle: BundleResource, bundles: Mapping[ObjectKey, BundleResource]) -> str:
    """Return a path from the Bundle back to itself, such as `a -> b -> a`, or ""."""
    namespace, first = bundle.key
    paths, seen = [(bundle, first)], set()
    while paths:
        here, path = paths.pop()
        for name in (dependency.name for dependency in here.spec.depends_on):
            if name == first:
                return f"{path} -> {name}"
            if name not in seen and (onward := bundles.get(ObjectKey(namespace, name))):
                seen.add(name)
                paths.append((onward, f"{path} -> {name}"))
    return ""


def dependents(
    cache: BundleCache, key: ObjectKey, cluster: ClusterId
) -> list[tuple[BundleResource, TargetResource]]:
    return [
        (bundle, target)
        for bundle in cache.by_dependency.get(key)
        if (target := cache.target(bundle, cluster))
    ]


def check_dependents_gone(cache: BundleCache, bundle: BundleResource, cluster: ClusterId) -> None:
    """Wait for a dependent that is also being removed, since its finalizers may need this one."""
    if find_cycle(bundle, cache.bundles.items):
        return
    for other, target in dependents(cache, bundle.key, cluster):
        is_marked = other.project and other.project.allows_removal
        is_leaving = other.meta.deleting or is_marked or target.spec.action == "Remove"
        if is_leaving and target.status.phase != "Removed":
            message = f"waiting for bundle {other.key.name}, which depends on it, to be removed"
            raise DependencyPendingError(message)


async def dependency_variables(
    hub: HubContext, bundle: BundleResource, member: Member, *, wait: bool = True
) -> dict[str, str]:
    """Read the dependencies' exports. With `wait`, each must be ready on the member."""
    needed = [each for each in bundle.spec.depends_on if wait or each.vars]
    ready = [(each, *_ready(hub.cache, bundle, each, member, wait)) for each in needed]
    found = {}
    for dependency, other, target in ready:
        try:
            keys = dependency.vars.values()
            exports = await _exports(hub, other, target, member, keys) if keys else {}
            for name, key in dependency.vars.items():
                found[name] = export_as_text(dependency, key, dig(exports, *key.split(".")))
        except FlotilError:
            if is_current(other, target):
                raise
            message = f"waiting for bundle {dependency.name}: its exports are not there yet"
            raise DependencyPendingError(message) from None
    return found


def _ready(
    cache: BundleCache, bundle: BundleResource, dependency: Dependency, member: Member, wait: bool
) -> tuple[BundleResource, TargetResource]:
    other = cache.bundles.items.get(ObjectKey(bundle.key.namespace, dependency.name))
    target = cache.target(other, member.id) if other else None
    if other is None:
        why = f"there is none of that name in namespace {bundle.key.namespace}"
    elif other.meta.deleting:
        why = "it is being deleted"
    elif dependency.namespace and dependency.namespace != _namespace_of(other, target):
        why = f"its spec.namespace is not {dependency.namespace}"
    elif target is None or target.spec.action != "Deploy":
        why = "it is not on this cluster"
    elif not wait and target.status.applied_rollout_id:
        return other, target
    elif other.status.hold:
        why = "it has been rolled back, and is held"
    elif bundle.project and other.project and not _share_commit(bundle.project, other.project):
        why = "it is at another commit of the project"
    elif not (is_current(other, target) or _awaits_approval(other, target, member)):
        why = "it is not ready on this cluster"
    else:
        return other, target
    raise DependencyPendingError(f"waiting for bundle {dependency.name}: {why}")


def _share_commit(one: ProjectLink, other: ProjectLink) -> bool:
    return one.name != other.name or one.commit == other.commit


def is_current(bundle: BundleResource, target: TargetResource) -> bool:
    """Whether the bundle is ready on the cluster with its newest content."""
    return (
        bundle.status.observed_generation == bundle.meta.generation
        and not bundle.status.hold
        and target.status.applied_rollout_id == bundle.status.rollout_id
        and target.status.phase in _HEALTHY
        and target.has_content
        and not bundle.is_behind(target)
    )


def _awaits_approval(bundle: BundleResource, target: TargetResource, member: Member) -> bool:
    """Whether the bundle is healthy on the cluster, and only an approval lets its change through.

    A change that is on its way is waited for, since the dependent's may need it.
    """
    status, there = bundle.status, target.status
    if status.observed_generation != bundle.meta.generation or not there.applied_rollout_id:
        return False
    if there.reason == MASS_DELETE:
        return there.rollout_id == status.rollout_id and _offers(status, revisions.MASS_DELETE)
    if there.phase not in _HEALTHY or target.is_admitted:
        return False
    if not target.has_change:
        return _offers(status, "stage-")
    stages = assign_stages(bundle.spec.rollout, [bundle.view_of(member)])
    gate = next(stage.approval for stage in stages if stage.clusters)
    start = revisions.token(status.rollout_id, f"stage-{gate}")
    is_closed = gate and all(token.rpartition("-")[0] != start for token in status.approved)
    return bool(is_closed) or _offers(status, "stage-")


def _offers(status: BundleResourceStatus, action: str) -> bool:
    start = revisions.token(status.rollout_id, action)
    return any(each.token.startswith(start) for each in status.awaiting)


def _namespace_of(bundle: BundleResource, target: TargetResource | None) -> str | None:
    return bundle.spec.namespace or (target.status.namespace if target else None) or None


async def _exports(
    hub: HubContext,
    bundle: BundleResource,
    target: TargetResource,
    member: Member,
    keys: Collection[str],
) -> dict[str, Any]:
    """Read only what `keys` need, since another export may come with a change that is held back."""
    wanted = [
        export
        for export in bundle.spec.exports
        if any(
            f"{key}.".startswith(f"{export.key}.") or export.key.startswith(f"{key}.")
            for key in keys
        )
    ]
    tenant = bundle.key.namespace, bundle.spec.service_account_name
    names = {export.target_name for export in wanted if export.target_name}
    members = hub.members_for(bundle).values() if names else ()
    others = await hub.connections.resolve_target_names(names, members, *tenant)
    request = Request(
        bundle=bundle.key.name,
        namespace=_namespace_of(bundle, target),
        options=Options(timeout=_EXPORTS_TIMEOUT),
        driver=Driver.controller(hub.identity, *bundle.key),
    )
    borrowed = hub.connections.borrow(member, *tenant)
    async with borrowed as connection, Run(request, connection.cluster(others)) as run:
        return await run.read_exports(wanted)
