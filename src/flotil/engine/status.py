"""Read the health and drift of a bundle's objects, without writing."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from flotil.engine.apply.autoscalers import Autoscalers
from flotil.engine.apply.steps import ApplyStep
from flotil.engine.context import RunContext
from flotil.engine.history.reader import records_of
from flotil.engine.history.records import HistoryRecord
from flotil.engine.inventory.attempts import describe_unfinished
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.inventory.lookup import summarize
from flotil.engine.masking.plans import mask_undeclared_secrets
from flotil.engine.masking.secret_fields import past_secrets
from flotil.engine.model.errors import BundleNotFoundError
from flotil.engine.model.plan import Action
from flotil.engine.model.status import BundleStatus, Drift, ObjectHealth, PastRun
from flotil.engine.observe import observe, read_full_objects
from flotil.engine.ownership.managed_fields import bundle_holds, fields_digest, other_managers
from flotil.engine.ownership.owner_labels import BundleId, owners_of
from flotil.engine.ownership.rules import (
    Ownership,
    awaited_owners,
    describe_owner,
    may_update,
    other_owners,
)
from flotil.engine.planner import plan_changes
from flotil.engine.prune import omissions
from flotil.engine.snapshot import ClusterSnapshot, read_snapshot
from flotil.engine.wait.causes import find_cause
from flotil.engine.wait.waiter import assess_object
from flotil.errors import Suggestion
from flotil.kube import ApiError
from flotil.manifests import Json, ObjectRef, dig
from flotil.readiness import Health, Verdict, has_readiness
from flotil.sources.work_tree import commit_of
from flotil.util.tasks import for_each

_UNREADY = (Health.IN_PROGRESS, Health.FAILED)


async def read_status(run: RunContext, *, compare: bool = False) -> BundleStatus:
    """Read health and drift. With `compare`, drift is judged from the run's manifests."""
    async with contextlib.aclosing(run), run.in_time():
        snapshot = await read_snapshot(run, run.store.read(), auxiliary=False)
        if snapshot.inventory.meta is None:
            raise not_found(run.cluster, run.bundle_id)
        steps = None
        if compare:
            steps = (await plan_changes(run, snapshot, check_creations=False)).steps
        objects = await _StatusReader(run, snapshot, steps).objects()
    inventory, summary = snapshot.inventory, summarize(run.cluster, snapshot.inventory.meta)
    failure, rollback = since_last_apply(records_of(inventory))
    is_pending = any(each.drift is Drift.PENDING for each in objects) or (
        compare
        and inventory.revision != run.rendered.revision
        and any(
            o.drift is Drift.UNDECLARED and not snapshot.entries[o.ref].undeclared for o in objects
        )
    )
    return BundleStatus(
        summary=summary,
        commit=summary.commit or commit_of(inventory.sources),
        dirty=summary.dirty,
        has_controller=inventory.driver.is_controller,
        pending_revision=run.rendered.revision if is_pending else "",
        last_failure=_past_run(run, failure) if failure else None,
        rolled_back=_past_run(run, rollback) if rollback else None,
        suspended=run.spec.suspend,
        objects=objects,
        revision=snapshot.inventory.revision,
        sources=snapshot.inventory.sources,
        driver=str(snapshot.inventory.driver),
        unfinished=describe_unfinished(snapshot.inventory.unfinished, snapshot.inventory.lock),
    )


def not_found(cluster: str, bundle_id: BundleId) -> BundleNotFoundError:
    return BundleNotFoundError(
        cluster,
        f"there is no bundle {bundle_id.name} in the namespace {bundle_id.namespace}",
        remedy=Suggestion(
            "`flotil list` shows the bundles of every namespace. Choose one with -n."
        ),
    )


def since_last_apply(
    records: Sequence[HistoryRecord],
) -> tuple[HistoryRecord | None, HistoryRecord | None]:
    """Return the last failure and the rollback in force. `records` are newest first."""
    failure = rollback = None
    is_repaired = is_replaced = False
    for record in records:
        if record.outcome == "failed":
            failure = failure or (None if is_repaired and record.action == "repair" else record)
        elif record.outcome == "succeeded" and record.action == "repair":
            is_repaired = True
        elif record.outcome == "succeeded" and record.action == "rollback":
            if is_replaced or rollback:
                break
            rollback = record
        elif record.outcome == "succeeded":
            break
        is_replaced |= record.wrote and record.action == "apply"
    # Without a rollback, a repair that succeeded has applied the very content that had failed.
    is_over = (
        failure
        and not rollback
        and any(each.outcome == "succeeded" and each.number > failure.number for each in records)
    )
    return None if is_over else failure, rollback


def _past_run(run: RunContext, record: HistoryRecord) -> PastRun:
    return PastRun(
        number=record.number,
        time=record.time,
        user=record.requested_by or record.user,
        message=record.message,
        revision=record.revision,
        commit=record.commit,
        dirty=record.dirty,
        errors=tuple(run.masker.mask(str(error)) for error in record.errors),
        rollback_to=record.rollback_to,
    )


class _StatusReader:
    def __init__(
        self, run: RunContext, snapshot: ClusterSnapshot, steps: dict[ObjectRef, ApplyStep] | None
    ) -> None:
        self._run = run
        self._snapshot = snapshot
        self._steps = steps
        self._autoscalers = Autoscalers(run.client, {}, ())
        self._full_objects: dict[ObjectRef, Json] = {}
        self._withheld = omissions.withheld(run.rendered.omissions, snapshot.entries)
        # A controller compares with the content that it has applied, so any difference is drift.
        self._tells_pending = not run.request.driver.is_controller

    async def objects(self) -> tuple[ObjectHealth, ...]:
        run, entries = self._run, self._snapshot.entries
        self._served, self._observed = await observe(run, self._snapshot, {})
        wanted = {ref: self._served[ref] for ref in self._observed if self._has_status(ref)}
        self._full_objects = await read_full_objects(run, wanted)
        found = {
            ref: ObjectHealth(
                ref=ref,
                health=Health.NOT_FOUND,
                drift=Drift.PENDING if self._tells_pending else Drift.MISSING,
                message=step.error.detail if step.error else "it has not been applied",
                source=str(step.desired.origin),
            )
            for ref, step in (self._steps or {}).items()
            if ref not in entries and step.action is not Action.SKIP
        }

        async def examine(entry: InventoryEntry) -> None:
            if not entry.hook or entry.undeclared:
                found[entry.ref] = await self._examine(entry)
            elif entry.outcome == "failed":  # Otherwise a hook's object may come and go.
                found[entry.ref] = ObjectHealth(
                    ref=entry.ref,
                    health=Health.FAILED,
                    drift=Drift.IN_SYNC,
                    message="the hook failed; the next apply runs it again",
                    source=entry.source,
                )

        await for_each(entries.values(), examine, run.concurrency)
        if self._steps is None and any(each.health in _UNREADY for each in found.values()):
            # A Pod's last message may quote a Secret, and no manifest is at hand.
            await mask_undeclared_secrets(run, entries, declared=())
        return tuple(
            replace(each, message=run.masker.brief(each.message)) if each.message else each
            for each in (found[ref] for ref in sorted(found, key=str))
        )

    def _has_status(self, ref: ObjectRef) -> bool:
        return has_readiness(*ref.group_kind) and ref not in self._snapshot.served_crds

    async def _examine(self, entry: InventoryEntry) -> ObjectHealth:
        ref = entry.ref
        live = self._observed.get(ref)
        try:
            if isinstance(live, ApiError):
                raise live
            verdict, (drift, note) = await self._health(entry, live), await self._drift(entry, live)
        except ApiError as error:
            verdict = Verdict(Health.UNKNOWN, message=error.message)
            drift, note = Drift.UNKNOWN, ""
        if verdict.health is Health.UNKNOWN and drift is Drift.MISSING:
            drift = Drift.UNKNOWN
        message = "; ".join(filter(None, (verdict.message, note)))
        step = (self._steps or {}).get(ref)
        return ObjectHealth(
            ref=ref,
            health=verdict.health,
            drift=drift,
            message=message,
            source=entry.source,
            judged=verdict.judged,
            left_alone=bool(step and step.action is Action.SKIP and not step.error),
        )

    async def _health(self, entry: InventoryEntry, live: Json | None) -> Verdict:
        run, ref = self._run, entry.ref
        if live is None:
            if unknown := await self._snapshot.why_unserved(run, entry):
                return Verdict(Health.UNKNOWN, message=unknown)
            if entry.outcome == "failed":
                return Verdict(Health.FAILED, message="it failed, and expired")
            if entry.outcome:
                return Verdict(Health.CURRENT, message="it has run, and expired")
            return Verdict(Health.NOT_FOUND)
        if not self._has_status(ref):
            return Verdict(Health.TERMINATING if "deletionTimestamp" in live else Health.CURRENT)
        obj = self._full_objects.get(ref)
        obj = obj or await run.client.get(self._served[ref], ref.namespace, ref.name)
        if obj is None:
            return Verdict(Health.NOT_FOUND)
        self._full_objects[ref] = obj
        run.masker.add(past_secrets(obj, entry.secret_paths or (), {}))
        verdict = assess_object(obj)
        if verdict.health in _UNREADY and (cause := await find_cause(run.client, obj)):
            health = cause.health if verdict.health is Health.IN_PROGRESS else verdict.health
            return Verdict(health, message=f"{verdict.message}; {cause.message}")
        return verdict

    async def _drift(self, entry: InventoryEntry, live: Json | None) -> tuple[Drift, str]:
        if self._steps is None or entry.ref in self._withheld:
            return (
                (Drift.UNDECLARED, "")
                if entry.undeclared
                else await self._drift_from_inventory(entry, live)
            )
        if (step := self._steps.get(entry.ref)) is None:
            return Drift.UNDECLARED, ""
        drift, note = _planned_drift(step)
        if drift not in (Drift.DRIFTED, Drift.MISSING) or not (
            self._tells_pending and entry.digest
        ):
            return drift, note
        is_new = not step.desired.has_digest(entry.digest)
        # No digest covers a secret value, so a new one shows only in that nobody else has written.
        if is_new or (step.desired.has_secrets and not step.desired.mutation):
            recorded, cause = await self._drift_from_inventory(entry, live)
            if recorded is Drift.IN_SYNC:
                return Drift.PENDING, note
            if is_new and recorded is Drift.UNKNOWN:
                return Drift.UNKNOWN, f"its manifest has changed, which hides any drift; {note}"
            if is_new:
                return recorded, "; ".join(
                    filter(None, (cause, "its manifest has changed too", note))
                )
        return drift, note

    async def _drift_from_inventory(
        self, entry: InventoryEntry, live: Json | None
    ) -> tuple[Drift, str]:
        ref, bundle_id = entry.ref, self._run.bundle_id
        if live is None:
            return Drift.IN_SYNC if entry.outcome else Drift.MISSING, ""
        scaled = entry.replicas and not bundle_holds(live, bundle_id, "spec", "replicas")
        drift = _recorded_drift(entry, live, bundle_id)
        if drift[0] is Drift.IN_SYNC and scaled:
            at_zero = dig(self._full_objects.get(ref), "spec", "replicas") == 0
            if not await self._autoscalers.controls(ref, live, at_zero=at_zero):
                return Drift.DRIFTED, "spec.replicas was changed"
        return drift


def _recorded_drift(entry: InventoryEntry, live: Json, bundle_id: BundleId) -> tuple[Drift, str]:
    """Judge drift from metadata alone. An edit takes its field from our entry in managedFields."""
    mine, manager = owners_of(live).get(bundle_id.key), bundle_id.manager_on(live)
    if mine and mine.declared_digest:
        if awaited := awaited_owners(live, other_owners(live, bundle_id), mine.declared_digest):
            return Drift.DRIFTED, f"its new content awaits {' and '.join(map(str, awaited))}"
    elif not may_update(live, entry, bundle_id) and not entry.borrowed:
        return Drift.DRIFTED, f"it {describe_owner(live, bundle_id)}"
    if entry.policy == "immutable":
        return Drift.IN_SYNC, ""
    if not entry.digest:
        return Drift.UNKNOWN, "its last apply did not finish"
    if entry.resource_version == live["resourceVersion"]:
        return Drift.IN_SYNC, ""
    if not entry.fields or entry.uid != live["uid"]:
        return Drift.UNKNOWN, "only its manifest can tell whether it has drifted"
    if entry.fields != fields_digest(live, manager):
        others = ", ".join(other_managers(live, manager))
        also = others and f"; also written by {others}"
        return Drift.DRIFTED, f"declared fields were changed{also}"
    return Drift.IN_SYNC, ""


def _planned_drift(step: ApplyStep) -> tuple[Drift, str]:
    if step.error:
        return Drift.DRIFTED if step.fields else Drift.UNKNOWN, step.error.detail
    if step.ownership is Ownership.AWAITING_OTHER_OWNERS:
        return Drift.DRIFTED, step.reason
    if step.action is Action.SKIP:
        return Drift.UNKNOWN, step.reason
    if step.action is Action.UNCHANGED:
        return Drift.IN_SYNC, ""
    if step.may_be_unchanged:
        return Drift.UNKNOWN, step.change().reason
    if step.action is Action.CREATE:
        return Drift.MISSING, ""
    paths = [change.path for change in step.fields]
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return Drift.DRIFTED, f"it differs in {', '.join(paths[:3])}{more}"
