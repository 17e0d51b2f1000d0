"""Answer operators in a target's status, once its reconcile has ended.

The status acknowledges a request to reconcile. While something waits for an approval it also shows
the plan, so that an approver needs no access to the cluster, the sources or their keys.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Literal

from msgspec import structs

from flotil.controller.bundle import holds
from flotil.controller.bundle.resources import DEPARTED
from flotil.controller.bundle.status import MASS_DELETE
from flotil.controller.runtime.conditions import describe_error
from flotil.controller.runtime.controller import RequeueError
from flotil.controller.target import stored
from flotil.controller.target.actions import TargetAction, action_for, is_orphaning
from flotil.controller.target.context import TargetContent, TargetContext
from flotil.controller.target.plan_summary import summarize_plan
from flotil.controller.target.siblings import project_scope, rollback_scope
from flotil.engine import BundleId, Options, Plan, RollbackError, Verb, records_of
from flotil.errors import FlotilError
from flotil.fleet.policy.selection import assign_stages
from flotil.spec import BundleSpec
from flotil.spec.plan_summary import PlanSummary

_REMOVALS = (TargetAction.DEPART, DEPARTED), (TargetAction.REMOVE, MASS_DELETE)


@contextlib.asynccontextmanager
async def answering_requests(ctx: TargetContext) -> AsyncIterator[None]:
    """Wrap a reconcile. One that fails is answered too, but not one that is cancelled."""
    try:
        yield
    except RequeueError:
        await _answer(ctx)
        raise
    await _answer(ctx)


async def _answer(ctx: TargetContext) -> None:
    action, status = action_for(ctx.bundle, ctx.target, ctx.member), ctx.writer.status
    if action is TargetAction.SUSPEND:
        return
    plans = []
    if action is TargetAction.DEPLOY and status.phase != "Unreachable":
        if status.reason == MASS_DELETE and (content := ctx.state.content):
            if holds.is_under_way(status):
                planning = _plan_rollback(ctx, content)
            else:
                planning = _plan_apply(ctx, content, allow_mass_delete=True)
            plans.append(await _summary("apply", content.digest, planning))
        if (part := status.hold) and part.unpinned and not part.record and ctx.bundle.status.hold:
            plans.append(await _summary("apply", part.unpinned, _plan_rollback(ctx, part.unpinned)))
        plans += await _held_back(ctx)
        plans += [
            await _removal(ctx, each.uid, BundleId(each.bundle, each.namespace))
            for each in status.departed
            if each.needs_approval
        ]
    elif action is TargetAction.LEAVE or (action, status.reason) in _REMOVALS:
        try:
            plans.append(await _removal(ctx, ""))
        finally:
            ctx.state.disconnect()
    reconciled = ctx.bundle.reconcile_id if action is TargetAction.DEPLOY else status.reconciled
    if (status.plans, status.reconciled) != (tuple(plans), reconciled):
        await ctx.writer.update(plans=tuple(plans), reconciled=reconciled)


async def _held_back(ctx: TargetContext) -> list[PlanSummary]:
    """Plan a change that needs its stage's approval, or say that it needs none."""
    status, content, spec = ctx.writer.status, ctx.state.proposed, ctx.bundle.spec
    if ctx.bundle.status.hold or not any(stage.approval for stage in spec.stages):
        return []
    if not (content and status.proposal and status.proposal.content == content.digest):
        return []
    if content.digest == status.content:
        return []
    [stage] = (each for each in assign_stages(spec.rollout, [ctx.member]) if each.clusters)
    if stage.approval is None:
        return [PlanSummary(verb="apply", subject=content.digest, stage="")]
    summary = await _summary("apply", content.digest, _plan_apply(ctx, content))
    return [structs.replace(summary, stage=stage.approval)]


async def _plan_apply(
    ctx: TargetContext, content: TargetContent, *, allow_mass_delete: bool = False
) -> Plan:
    await ctx.connect()
    options = Options(take_over=True, allow_mass_delete=allow_mass_delete)
    async with ctx.run(content.bundle, options, project=project_scope(ctx)) as run:
        return await run.preview(content.rendered)


async def _plan_rollback(ctx: TargetContext, destination: TargetContent | str) -> Plan:
    """Plan the return to the content that was chosen, or to the stored manifests of a digest."""
    await ctx.connect()
    status, (_, inventory) = ctx.writer.status, await ctx.read_inventory()
    if isinstance(destination, str):
        record = next((each for each in records_of(inventory) if each.digest == destination), None)
        if record is None:
            raise RollbackError(ctx.member.name, "the manifests to return to are no longer stored")
        pin, destination = await stored.read_unpinned(ctx, record, inventory)
        status = structs.replace(status, pinned=(pin,), content=pin.content)
    options = Options(take_over=True, allow_mass_delete=True)
    async with ctx.run(destination.bundle, options, project=rollback_scope(ctx)) as run:
        return await run.preview(
            await stored.as_rollback(run, status, destination.rendered, inventory)
        )


async def _removal(ctx: TargetContext, subject: str, other: BundleId | None = None) -> PlanSummary:
    """Plan the removal of the Bundle's own inventory, or of a departed one of its project."""
    spec, releases = ctx.bundle.spec, is_orphaning(ctx.bundle, ctx.target)
    if other:
        link, key = ctx.bundle.project, ctx.bundle.key._replace(name=other.name)
        moved = ctx.hub.cache.bundles.items.get(key) if link and key.name in link.bundles else None
        spec = moved.spec if moved else BundleSpec()
        releases = spec.deletion_policy == "orphan"

    async def plan() -> Plan:
        await ctx.connect()
        async with ctx.run(other=other) as run:
            header = (await run.read_inventory()).header
        options = Options(
            no_hooks=spec.no_hooks,
            delete_data=spec.delete_data,
            allow_mass_delete=ctx.writer.status.reason == MASS_DELETE,
        )
        verb, scope = Verb.RELEASE if releases else Verb.DESTROY, project_scope(ctx)
        opening = ctx.run(None, options, verb=verb, other=other, stored=header, project=scope)
        async with opening as run:
            return await run.preview()

    return await _summary("release" if releases else "destroy", subject, plan())


async def _summary(
    verb: Literal["apply", "destroy", "release"], subject: str, planning: Awaitable[Plan]
) -> PlanSummary:
    try:
        return summarize_plan(await planning, verb, subject)
    except FlotilError as error:
        return PlanSummary(verb=verb, subject=subject, errors=(describe_error(error)[:600],))
