"""Tell the engine what the other bundles of a project declare on a cluster, when it asks.

The answer comes from the commit that the asking Bundle names. It never depends on whether the other
Bundles have seen that commit, or exist yet, so an object that moves is never pruned.
"""

import contextlib
from dataclasses import replace
from functools import partial

from msgspec import structs

from flotil.controller.bundle import holds, revisions
from flotil.controller.bundle.artifacts import ArtifactUnavailableError, SourceArtifact
from flotil.controller.bundle.resources import BundleResource, project_keys
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.target import stored
from flotil.controller.target.context import TargetContext
from flotil.controller.target.dependencies import DependencyPendingError, dependency_variables
from flotil.engine import BundleId, Declaration, ProjectScope, render_with_secrets
from flotil.errors import FlotilError
from flotil.fleet.member_runner import render_for_member
from flotil.fleet.policy.selection import matches
from flotil.manifests import ObjectRef
from flotil.project.unknown import STAND_INS, stand_ins


def project_scope(ctx: TargetContext, *, outdated: bool = False) -> ProjectScope | None:
    """Return None for a bundle without a project, or with one that is being deleted."""
    link, known = ctx.bundle.project, dict[str, Declaration | None]()
    if link is None or link.state == "Deleting":
        return None

    async def declared(name: str) -> Declaration | None:
        if name not in known:
            try:
                known[name] = await _declaration(ctx, name, scope)
            except ArtifactUnavailableError as error:
                raise error.cause from None
        return known[name]

    bundles = {name: namespace or None for name, namespace in link.bundles.items()}
    scope = ProjectScope(name=link.project, bundles=bundles, declared=declared, outdated=outdated)
    return scope


def rollback_scope(ctx: TargetContext) -> ProjectScope | None:
    """Like `project_scope`, but from the other bundles' stored manifests, which need no source.

    A bundle that is not back yet is taken to declare its earlier content as well. So an object that
    the bad commit moved here is kept for it, whether or not it is going to return.
    """
    if (scope := project_scope(ctx)) is None:
        return None
    cache, rendered = ctx.hub.cache, scope.declared
    others = {b.key.name: b for key in project_keys(ctx.bundle) for b in cache.by_project.get(key)}

    async def declared(name: str) -> Declaration | None:
        other = others.get(name)
        if other is None or not other.selects(ctx.member):
            return None
        target = cache.target(other, ctx.member.id)
        if target is None or not target.status.namespace:
            return None if other.status.hold else await rendered(name)
        status, place = target.status, BundleId(name, target.status.namespace)
        own = stored.pin_of(status)
        earlier = [each for each in status.pinned if each is not own and not each.undone]
        is_back = status.hold and status.hold.record
        if not (pins := [*filter(None, [own]), *([] if is_back else earlier[:1])]):
            return await rendered(name)
        async with ctx.run(other=place) as run:
            inventory = await run.read_inventory()
        first, *rest = [await stored.read_pinned(ctx, each, inventory, other) for each in pins]
        manifests = [each for content in (*rest, first) for each in content.rendered.manifests]
        return Declaration(
            first.bundle, place.namespace, replace(first.rendered, manifests=manifests)
        )

    # Objects can move back only from a bundle that goes back too.
    is_alone = not any(
        _goes_back(ctx, each) for each in others.values() if each.key != ctx.bundle.key
    )
    return replace(scope, declared=declared, outdated=is_alone)


def _goes_back(ctx: TargetContext, other: BundleResource) -> bool:
    hold, target = other.status.hold, ctx.hub.cache.target(other, ctx.member.id)
    if not (hold and target):
        return False
    part = holds.part_in(hold, target.status)
    return (
        part.state in ("RollingBack", "RolledBack") if part else holds.is_due(hold, target.status)
    )


async def _declaration(ctx: TargetContext, name: str, scope: ProjectScope) -> Declaration | None:
    hub, link, namespace = ctx.hub, ctx.bundle.project, ctx.bundle.key.namespace
    assert link is not None
    async with hub.commits.open(namespace, link.source, link.commit, {}) as commit:
        spec = commit.additions(link).spec_for(commit.bundle(name, None)._spec)
        if not matches(spec.clusters, ctx.member):
            return None
        other = hub.cache.bundles.items.get(ObjectKey(namespace, name))
        theirs = other and other.project
        same = theirs and (theirs.name, theirs.commit) == (link.name, link.commit)
        exports = stand_ins(spec)
        opening: contextlib.AbstractAsyncContextManager[SourceArtifact]
        if other and same and revisions.is_published(other):
            status = other.status
            pins = structs.replace(
                ctx.target.spec, rollout_id=status.rollout_id, sources=status.sources
            )
            opening = hub.artifacts.pinned(other, pins, ctx.member)
            with contextlib.suppress(DependencyPendingError):
                exports = await dependency_variables(hub, other, ctx.member, wait=False)
        else:
            opening = hub.artifacts.sibling(ctx.bundle, name)
        async with opening as artifact, ctx.run(artifact.bundle, project=scope) as run:
            member = artifact.additions.add_to(ctx.member)
            render = partial(render_for_member, run, artifact.renderer, member)
            rendered = await render_with_secrets(render, exports, exports.keys())
    if any(STAND_INS[0] in str(ObjectRef.of(each.body)) for each in rendered.manifests):
        raise FlotilError(f"bundle {name} names objects by exports that are not there yet")
    return Declaration(artifact.bundle, run.bundle_id.namespace, rendered)
