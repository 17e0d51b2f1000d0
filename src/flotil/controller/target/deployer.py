"""Keep one cluster at exactly the content that its stage has admitted.

If that content is not in memory, is not stored and cannot be rendered again, the cluster is only
inspected.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from msgspec import structs

from flotil.controller.bundle import holds, revisions
from flotil.controller.bundle.resources import TAKE_OVER
from flotil.controller.project.commits import SourceMovedError
from flotil.controller.runtime.controller import RequeueError
from flotil.controller.target import aliases, claims, stored
from flotil.controller.target.claims import ClaimChecker, InventoryClaim
from flotil.controller.target.content import ContentSelector
from flotil.controller.target.context import TargetContent, TargetContext
from flotil.controller.target.dependencies import DependencyPendingError
from flotil.controller.target.rollback import TargetRollback
from flotil.controller.target.siblings import project_scope, rollback_scope
from flotil.controller.target.status import TargetProgress
from flotil.engine import (
    Applied,
    BundleNotFoundError,
    Drift,
    Event,
    Inventory,
    Options,
    ProjectScope,
    RunError,
    awaits_handover,
)
from flotil.errors import FlotilError
from flotil.fleet.policy.selection import assign_stages
from flotil.kube import UnreachableError
from flotil.manifests import kinds
from flotil.readiness import Health
from flotil.spec.rollback_request import RESUME
from flotil.spec.status import TakeOverStatus
from flotil.util.text import join_first

_HOW_TO_TAKE_OVER = f"To take it over, annotate the Bundle {TAKE_OVER} with a new value."
_TAKEN_BACK = f"another driver took the bundle back, or removed it. {_HOW_TO_TAKE_OVER}"
_NOT_ADMITTED = "the rollout has not reached this cluster"
_HELD = "the Bundle has been rolled back, and nothing new is applied until that hold ends"
_MAX_WARNINGS = 5


class TargetDeployer:
    """`reconcile` writes the status, and raises RequeueError unless the cluster is settled."""

    def __init__(self, ctx: TargetContext) -> None:
        self._ctx, self._state, self._writer = ctx, ctx.state, ctx.writer
        self._revision = ctx.target.spec.rollout_id
        self._selector = ContentSelector(ctx)
        self._rollback = TargetRollback(ctx, self._selector)
        self.awaits_handover = False
        """Whether the run kept objects for another bundle, and so is to be repeated."""

    async def reconcile(self) -> None:
        try:
            await self._reconcile()
        except (DependencyPendingError, SourceMovedError) as error:
            reason = "Dependency" if isinstance(error, DependencyPendingError) else "SourceMoved"
            await self._writer.set_phase("Waiting", reason, error.message)
            raise RequeueError from None
        except FlotilError as error:
            self._state.drift.healthy = False
            await self._ctx.report_failure(error)
        if self._selector.error or self._rollback.is_unsettled:
            raise RequeueError

    async def _reconcile(self) -> None:
        ctx, writer, rollback = self._ctx, self._writer, self._rollback
        await rollback.acknowledge()
        if writer.status.taken_back and not self._take_over_request():
            await self._refuse("TakenBack", _TAKEN_BACK)
        await ctx.connect()
        namespace, inventory = await ctx.read_inventory(unlocked=bool(self._take_over_request()))
        # A run that waits must not delay the change that ends a hold.
        has_news = rollback.has_news
        if not (is_alias := aliases.find_primary(ctx, inventory)):
            await self._selector.propose(inventory)
            if has_news:
                await rollback.compare()
        await self._deploy(namespace, inventory)
        if not (has_news or is_alias):
            await rollback.compare()

    async def _deploy(self, namespace: str, inventory: Inventory) -> None:
        ctx, writer, is_held = self._ctx, self._writer, bool(self._ctx.bundle.status.hold)
        if is_held and not (writer.status.content or writer.status.inventory):
            await writer.set_phase("Pending", "Held", _HELD)
            return
        if not (self._revision or is_held):
            await writer.set_phase("Pending", "NotAdmitted", _NOT_ADMITTED)
            return
        if ctx.bundle.has_stages:
            await writer.update()  # The leader waits for the proposal, and a repair may take long.
        checker = await self._claim(namespace, inventory)
        await self._rollback.choose_destination(inventory)
        if is_held and not (self._selector.is_finished or holds.is_under_way(writer.status)):
            await writer.set_phase("Failed", "Held", f"its last apply did not succeed; {_HELD}")
            return
        content = await self._selector.choose(inventory)
        repeat = writer.status.content_ready
        taking = inventory.meta is not None and inventory.driver != checker.driver
        if content is None or (repeat and ctx.bundle.spec.drift == "report" and not taking):
            await self._inspect(content, namespace, inventory)
            return
        if not writer.status.namespace:  # From now on, deleting the Bundle must clean up here.
            await writer.set_phase("Applying", "Applying", "", namespace=namespace)
        await self._apply(content, checker, inventory, repairs=repeat and not taking)

    def _take_over_request(self) -> str:
        bundle, last = self._ctx.bundle, self._writer.status.take_over
        request = bundle.meta.annotations.get(TAKE_OVER, "")
        used = request in (bundle.status.take_over, last and last.request)
        return request if self._selector.is_current and not used else ""

    async def _claim(self, namespace: str, inventory: Inventory) -> ClaimChecker:
        ctx, writer = self._ctx, self._writer
        if request := self._take_over_request():
            # The grant is recorded before it is used, so that no crash can make it work twice.
            grant = TakeOverStatus(request=request, inventory=claims.inventory_version(inventory))
            # Whatever it finds there is to be overwritten, even under `drift: report`.
            again = {} if inventory.meta else {"inventory": "", "content_ready": False}
            await writer.update(take_over=grant, taken_back=False, **again)
        last = writer.status.take_over
        is_valid = last and last.request == ctx.bundle.meta.annotations.get(TAKE_OVER)
        checker = ctx.claims(
            grant=last if is_valid else None,
            expects_inventory=await self._expects_inventory(namespace, inventory),
            is_alias=partial(aliases.find_primary, ctx),
        )
        driven = f"the bundle is driven by {inventory.driver}"
        match checker.claim(inventory):
            case InventoryClaim.OTHER_TENANT:
                remedy = "Rename one of the two, or give it another spec.namespace."
                await self._refuse("Conflict", f"{driven}. {remedy}")
            case InventoryClaim.REMOVED:
                await self._step_down("its inventory was removed, as by destroy or release")
            case InventoryClaim.FOREIGN if writer.status.inventory:
                await self._step_down(driven)
            case InventoryClaim.FOREIGN:
                await self._refuse("DrivenByOther", f"{driven}. {_HOW_TO_TAKE_OVER}")
            case InventoryClaim.ALIAS:
                writer.prepare(**await self._inventory_fields(namespace, inventory))
                try:
                    await aliases.report_alias(ctx, self._selector, inventory)
                finally:
                    self._state.disconnect()
                raise RequeueError
        return checker

    async def _expects_inventory(self, namespace: str, inventory: Inventory) -> bool:
        """Whether a missing inventory, now or during the run, would be another driver's doing."""
        status, selector = self._writer.status, self._selector
        client = self._ctx.connection.client
        if inventory.meta is not None:
            is_ours = inventory.driver == self._ctx.driver
            if is_ours and await claims.was_deleted_externally(client, namespace, inventory):
                await self._writer.update(stable_namespace=f"{namespace}/{claims.DELETED}")
                return False
            return True
        if not status.inventory:
            return False
        is_lost = await claims.is_wiped(client, status.stable_namespace)
        if not is_lost and (content := self._state.content or selector.latest):
            is_lost = claims.still_owns_objects(await selector.preview(content))
        if is_lost:
            await self._writer.update(inventory="", stable_namespace="")
        return not is_lost

    async def _step_down(self, cause: str) -> NoReturn:
        await self._ctx.event("TakenBack", cause, warning=True)
        await self._refuse("TakenBack", _TAKEN_BACK, taken_back=True, inventory="")

    async def _refuse(self, reason: str, message: str, **more: Any) -> NoReturn:
        self._state.disconnect()
        await self._writer.set_phase("Failed", reason, message, **more)
        raise RequeueError

    async def _apply(
        self, content: TargetContent, checker: ClaimChecker, inventory: Inventory, *, repairs: bool
    ) -> None:
        ctx, writer, drift = self._ctx, self._writer, self._state.drift
        progress = TargetProgress()
        goes_back, approval = (
            holds.is_under_way(writer.status),
            holds.mass_delete_token(writer.status),
        )
        proposal = writer.status.proposal
        if proposal and proposal.content == content.digest and not goes_back:
            approval = revisions.mass_delete_token(ctx.target.meta.uid, proposal)

        def on_event(event: Event) -> None:
            had_waited = progress.waited
            progress.on_event(event)
            if progress.waited and not had_waited:
                ctx.on_waiting()
            drift.planned = progress.planned
            # Only repairs are rate-limited, so another writer could restart a rollout for ever.
            if repairs and isinstance(event, Applied) and run.locked_entries:
                entry = run.locked_entries.get(event.ref)
                if entry and event.ref.group_kind != kinds.JOB:  # A Job may expire.
                    drift.written[event.ref] = entry

        options = Options(
            allow_mass_delete=approval in ctx.bundle.status.approved,
            take_over=checker.grant is not None,
        )
        recorded = {} if repairs else self._recorded(approval, goes_back=goes_back)
        options = replace(options, message=recorded.pop("message", ""))
        # A commit that changes nothing is not worth a write to the inventory.
        keeps_sources = repairs and inventory.meta is not None
        rendered = content.rendered
        rendered = replace(rendered, sources=inventory.sources) if keeps_sources else rendered
        try:
            with ctx.measured("rollback" if goes_back else "apply"):
                async with (
                    writer.reporting_progress("Applying", progress),
                    ctx.run(
                        content.bundle,
                        options,
                        claims=checker,
                        project=self._scope(content),
                        on_event=on_event,
                        **recorded,
                    ) as run,
                ):
                    if goes_back:
                        rendered = await stored.as_rollback(run, writer.status, rendered, inventory)
                    result = await run.execute(rendered)
        except RunError as error:
            result = error.result
            if progress.planned is None or isinstance(result.errors[0], UnreachableError):
                raise
        finally:
            repaired = progress.written if repairs else set()
            drift.repaired(repaired)
            if repaired:
                cluster = str(ctx.member.id)
                ctx.hub.metrics.drift_repaired(cluster, *ctx.bundle.key, len(repaired))
            # Even if this run is cancelled, no soak may count the time before it.
            self._state.disturbed |= progress.unsettled
        if repaired and not drift.contested():
            await ctx.event("Repaired", join_first(sorted(map(str, repaired))))
        if run.locked_entries is not None or progress.unsettled:
            _, inventory = await ctx.read_inventory()
        self._watch(inventory, healthy=result.ok)
        fields: dict[str, Any] = {}
        if inventory.driver == checker.driver:
            fields = await self._inventory_fields(run.bundle_id.namespace, inventory)
        if progress.planned or not repairs:
            # Servers warn only of writes, so a quiet run has none.
            fields["warnings"] = tuple(sorted(result.warnings)[:_MAX_WARNINGS])
        if not result.ok:
            await ctx.report_failure(RunError(result), **fields)
        self.awaits_handover = awaits_handover(result)
        fields |= self._as_applied(content) | {"unjudged": result.stats.unjudged}
        fields["pinned"] = await stored.pins_after(
            ctx, content, inventory, fields["applied_rollout_id"]
        )
        if goes_back and (part := writer.status.hold):
            fields["hold"] = structs.replace(part, state="RolledBack")
            await writer.update(**fields)
            await ctx.event("Restored", f"it has returned to revision {part.restored}")
        if contested := drift.contested():
            message = (
                f"something else keeps changing {join_first(sorted(map(str, contested)))}, so "
                "repairs are slowed down. Stop it, or list the fields in ignorePaths."
            )
            await writer.set_phase("Drifted", "Contested", message, **fields)
            return
        await self._report_settled(disturbed=self._state.disturbed, **fields)
        self._state.disturbed = False

    async def _report_settled(self, *, disturbed: bool, **fields: Any) -> None:
        """Report a healthy cluster, which is Ready unless it should have had newer content."""
        writer, part = self._writer, self._writer.status.hold
        if self._selector.is_blocked and (error := self._selector.error):
            if isinstance(error, DependencyPendingError | SourceMovedError):
                raise error
            await self._ctx.report_failure(error, **fields)
        if part and holds.is_back_alone(writer.status):
            message = (
                f"{part.cause.rstrip('.')}. It has returned to revision {part.restored}. To try "
                f"the same content again, annotate the Bundle {RESUME}={part.id}"
            )
            await writer.set_phase("Failed", "RolledBack", message, **fields)
        else:
            await writer.ready(disturbed=disturbed, **fields)

    def _recorded(self, mass_delete: str, *, goes_back: bool) -> dict[str, Any]:
        """Return what the run's history record says of who allowed it, or asked for it."""
        ctx, status, hold = self._ctx, self._ctx.bundle.status, self._rollback.hold
        stages = assign_stages(ctx.bundle.spec.rollout, [ctx.member])
        index, own = next((index, each) for index, each in enumerate(stages) if each.clusters)
        gate = revisions.token(status.rollout_id, f"stage-{own.approval}")
        approvals = {
            token: f"stage {own.approval}"
            for token in status.approved
            if own.approval and token.rpartition("-")[0] == gate and not goes_back
        }
        if mass_delete in status.approved:
            approvals[mass_delete] = "mass delete"
        if goes_back and (part := self._writer.status.hold) and part.unpinned:
            approvals |= dict.fromkeys(filter(holds.is_restore_token, status.approved), "rollback")
        describe = partial(ctx.hub.approvals.describe, ctx.bundle)
        given = (f"{what}: {describe(token)}" for token, what in approvals.items())
        recorded: dict[str, Any] = {"approvals": tuple(given), "stage": index}
        if change := self._writer.status.change:
            recorded["rollout"] = revisions.change_digest(ctx.bundle.meta.uid, change)
        if goes_back and hold:
            why = f"automatic rollback, because {hold.cause}" if hold.cause else hold.message
            return recorded | {"requested_by": hold.user, "message": why}
        return recorded

    def _scope(self, content: TargetContent | None) -> ProjectScope | None:
        if self._ctx.bundle.status.hold or holds.is_under_way(self._writer.status):
            return rollback_scope(self._ctx)
        return project_scope(self._ctx, outdated=content is not self._selector.latest)

    def _as_applied(self, content: TargetContent | None) -> dict[str, Any]:
        """Return the status fields for applied content. Held-back content keeps its revision."""
        if content is None:
            return {}
        selector = self._selector
        is_held_back = selector.is_current and content is not selector.latest
        rollout_id = content.rollout_id if is_held_back else self._revision
        status = self._writer.status
        # The target's spec may still name the revision that it has been rolled back from.
        is_held = status.change is None or self._ctx.bundle.status.hold
        if is_held and not selector.takes_latest and (pin := stored.pin_of(status)):
            rollout_id = pin.rollout_id
        return {
            "content_ready": True,
            "applied_rollout_id": rollout_id,
            "applied_revision": content.rendered.revision,
        }

    async def _inventory_fields(self, namespace: str, inventory: Inventory) -> dict[str, Any]:
        """Return the status fields for an inventory that this Bundle drives."""
        status, uid = self._writer.status, inventory.meta["uid"] if inventory.meta else ""
        recorded = status.stable_namespace if uid == status.inventory else ""
        client = self._ctx.connection.client
        stable = await claims.find_stable_namespace(client, namespace, inventory, recorded)
        return {"inventory": uid, "objects": len(inventory.entries), "stable_namespace": stable}

    async def _inspect(
        self, content: TargetContent | None, namespace: str, inventory: Inventory
    ) -> None:
        ctx, writer = self._ctx, self._writer
        if not self._selector.is_finished:
            if self._selector.latest:
                await writer.set_phase("Pending", "NotAdmitted", _NOT_ADMITTED)
            else:
                message = f"its revision was superseded, and {_NOT_ADMITTED}"
                await writer.set_phase("Pending", "Overtaken", message)
            return
        writer.prepare(**self._as_applied(content))
        if inventory.meta:
            writer.prepare(**await self._inventory_fields(namespace, inventory))
        try:
            with ctx.measured("inspect"):
                async with ctx.run(
                    content.bundle if content else None, project=self._scope(content)
                ) as run:
                    found = await run.status(content.rendered if content else None)
        except BundleNotFoundError:
            await writer.set_phase("Drifted", "Drifted", "its inventory is gone")
            return
        writer.prepare(unjudged=found.unjudged)
        # Only the objects count. The bundle's own health also remembers a repair that failed.
        declared = [each for each in found.objects if each.drift is not Drift.UNDECLARED]
        unhealthy = [each for each in declared if each.health is not Health.CURRENT]
        self._watch(inventory, healthy=not unhealthy)
        # An interrupted run leaves entries without a digest, so their objects cannot be verified.
        unfinished = {ref for ref, entry in inventory.entries.items() if not entry.digest}
        drifted = [
            each
            for each in found.objects
            if each.drift in (Drift.DRIFTED, Drift.MISSING)
            or (each.drift is Drift.UNKNOWN and content is None and each.ref in unfinished)
        ]
        if drifted:
            message = join_first([f"{o.ref}: {o.message or 'it is missing'}" for o in drifted])
            if content is None:
                message += " (the manifests that its stage last admitted are no longer available)"
            await writer.set_phase("Drifted", "Drifted", message)
        elif unhealthy:
            message = join_first([f"{o.ref}: {o.message or o.health}" for o in unhealthy])
            await writer.set_phase("Failed", "Unhealthy", message, content_failed=True)
        else:
            await self._report_settled(disturbed=False)

    def _watch(self, inventory: Inventory, *, healthy: bool) -> None:
        drift, connection = self._state.drift, self._ctx.connection
        drift.follow(connection.client, inventory, healthy=healthy)
        connection.drift_watcher.subscribe(drift)
