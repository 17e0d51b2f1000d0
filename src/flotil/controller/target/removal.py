"""Remove a bundle from one cluster, using only its inventory, so that no source is needed.

The bundle stays if another driver has taken it, or a selected alias of the cluster needs it.
"""

from functools import partial

from flotil.controller.bundle import revisions
from flotil.controller.bundle.resources import BUNDLES, DEPARTED, HANDED_OVER, HANDING_OVER, TARGETS
from flotil.controller.runtime.controller import RequeueError
from flotil.controller.runtime.last_applied import DroppedNullError
from flotil.controller.target.actions import is_orphaning
from flotil.controller.target.claims import InventoryClaim
from flotil.controller.target.context import TargetContext
from flotil.controller.target.dependencies import (
    DependencyPendingError,
    check_dependents_gone,
    dependents,
)
from flotil.controller.target.siblings import project_scope
from flotil.controller.target.status import TargetProgress
from flotil.engine import (
    Action,
    BundleError,
    Inventory,
    Options,
    Plan,
    Verb,
    awaits_handover,
    removal_needs_consent,
)
from flotil.errors import FlotilError, InputError
from flotil.manifests import dig
from flotil.util.text import join_first


async def remove(ctx: TargetContext) -> None:
    """Write the status, and raise RequeueError until the removal is done."""
    writer = ctx.writer
    try:
        if cause := await ctx.hub.installation.uninstall_reason(ctx.bundle.meta, BUNDLES, TARGETS):
            reason, message = "LeftAlone", cause
        elif writer.status.taken_back or not writer.status.namespace:
            reason, message = "LeftAlone", "the controller has nothing there"
        else:
            reason, message = await _remove(ctx)
    except DependencyPendingError as error:
        await writer.set_phase("Waiting", "Dependent", error.message)
        raise RequeueError from None
    except FlotilError as error:
        await ctx.report_failure(error)
    finally:
        ctx.state.disconnect()
    if writer.status.phase != "Removed" and writer.status.namespace:
        await ctx.event(reason, message)
    await writer.set_phase("Removed", reason, message)


async def depart(ctx: TargetContext) -> None:
    """Drop the inventory of a bundle that left its project, if other bundles have its objects."""
    writer = ctx.writer
    try:
        message = "the controller has nothing there"
        if writer.status.namespace and not writer.status.taken_back:
            _, message = await _remove(ctx, unasked=True)
    except _NeedsApprovalError as error:
        await writer.set_phase("Deselected", DEPARTED, error.message)
    except DependencyPendingError as error:
        await writer.set_phase("Waiting", HANDING_OVER, error.message)
        raise RequeueError from None
    except FlotilError as error:
        await ctx.report_failure(error)
    else:
        forgotten = {"namespace": "", "inventory": "", "content": "", "content_ready": False}
        await writer.set_phase("Removed", HANDED_OVER, message, **forgotten)
    finally:
        ctx.state.disconnect()


class _NeedsApprovalError(FlotilError):
    code = "departed"


def _check_only_hands_over(plan: Plan, inventory: Inventory) -> None:
    takers = {change.handover for change in plan.select(Action.KEEP)}
    # One that keeps objects of its own would otherwise drop out of the status unseen.
    if plan.errors or takers == {""} or removal_needs_consent(plan, inventory):
        raise _NeedsApprovalError("it has left the project, and its removal has not been approved")
    if takers := takers - {""}:
        raise DependencyPendingError(
            f"waiting for {join_first(sorted(takers))} to take its objects"
        )


async def _remove(ctx: TargetContext, *, unasked: bool = False) -> tuple[str, str]:
    """Return the reason and the message. If `unasked`, it deletes none of the user's objects."""
    bundle, orphan = ctx.bundle, is_orphaning(ctx.bundle, ctx.target)
    if not unasked:
        await _check_its_turn(ctx)
    await ctx.connect()
    _, inventory = await ctx.read_inventory()
    claims = ctx.claims(is_alias=partial(_is_needed_by_alias, ctx))
    match claims.claim(inventory):
        case InventoryClaim.FOREIGN | InventoryClaim.OTHER_TENANT:
            return "LeftAlone", f"the bundle is driven by {inventory.driver}"
        case InventoryClaim.ALIAS:
            return "LeftAlone", "another registration of the same cluster has the bundle"
    if not orphan:
        _check_deletion_groups(ctx, inventory)
    open_run = partial(ctx.run, claims=claims, stored=inventory.header, project=project_scope(ctx))
    confirmed = None
    if unasked:
        if inventory.meta is None:
            return "LeftAlone", "its inventory is gone"
        async with open_run(verb=Verb.DESTROY) as run:
            _check_only_hands_over(confirmed := await run.preview(), inventory)
    # Forget the inventory first, so that its absence is not mistaken for another driver's work.
    await ctx.writer.update(inventory="")
    progress = TargetProgress()
    approval = revisions.token(bundle.status.rollout_id, revisions.DESTROY_BEYOND)
    options = Options(
        no_hooks=bundle.spec.no_hooks,
        delete_data=bundle.spec.delete_data,
        allow_mass_delete=approval in bundle.status.approved,
    )
    verb = Verb.RELEASE if orphan and not unasked else Verb.DESTROY
    with ctx.measured("release" if orphan else "destroy"):
        async with (
            ctx.writer.reporting_progress("Removing", progress),
            open_run(
                verb=verb,
                options=Options() if unasked else options,
                confirmed=confirmed,
                on_event=progress.on_event,
            ) as run,
        ):
            result = await run.execute()
    if awaits_handover(result):
        raise DependencyPendingError("waiting for other bundles of the project to take objects")
    # The run has awaited each deletion, and an entry leaves only once its object is gone.
    kept = {each.ref for each in result.objects if each.action is Action.KEEP}
    _, inventory = await ctx.read_inventory()
    if inventory.driver == claims.driver and (left := inventory.entries.keys() - kept):
        message = f"still there: {join_first(sorted(map(str, left)))}"
        raise BundleError(ctx.member.id.name, message, retryable=True)
    message = f"{result.stats}: {join_first(sorted(map(str, kept)))}" if kept else str(result.stats)
    return "Orphaned" if orphan else "Destroyed", message


async def _check_its_turn(ctx: TargetContext) -> None:
    bundle, cache = ctx.bundle, ctx.hub.cache
    if not bundle.meta.deleting:
        _check_selected_are_identified(ctx)
    if bundle.project:
        # A Project marks all that are to go before it deletes any, which the cache may not show.
        for other, _ in dependents(cache, bundle.key, ctx.member.id):
            await cache.bundles.refresh(other.key)
    check_dependents_gone(cache, bundle, ctx.member.id)


def _check_deletion_groups(ctx: TargetContext, inventory: Inventory) -> None:
    """Refuse a group that an earlier release stored with a blank `names:`, meaning all."""
    bundle, spec = ctx.bundle, ctx.target.spec
    if (
        isinstance(bundle.problem, DroppedNullError)
        and inventory.has_deletion_groups
        and revisions.matches_spec(bundle, spec.rollout_id, spec.sources)
    ):
        raise InputError(
            f"its deletion groups were stored from a spec with a mistake: {bundle.problem.message}",
            remedy="Set spec.deletionPolicy to orphan, and remove the objects yourself.",
        )


def _check_selected_are_identified(ctx: TargetContext) -> None:
    for target in ctx.hub.cache.by_bundle.get(ctx.bundle.key):
        if target.spec.action == "Deploy" and not target.status.inventory:
            message = f"waiting until {target.cluster.name} is known to be another cluster"
            raise DependencyPendingError(message)


def _is_needed_by_alias(ctx: TargetContext, inventory: Inventory) -> bool:
    bundle, other = ctx.bundle, ctx.other_member(inventory.member)
    if other and (other.paused or (bundle.selects(other) and not bundle.meta.deleting)):
        return True
    if bundle.has_departed:  # Every target is still to deploy, so only the one that wrote it acts.
        return bool(other and ctx.hub.cache.target(bundle, other.id))
    uid = dig(inventory.meta, "uid")
    return not bundle.meta.deleting and any(
        target.spec.action == "Deploy" and target.status.inventory == uid
        for target in ctx.hub.cache.by_bundle.get(bundle.key)
    )
