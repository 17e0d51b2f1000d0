"""Reconcile a Bundle on the leader: poll its sources, write its targets, and update its status.

Only the time of the last poll is kept in memory. The finalizer is added before any target exists,
and a revision is written to the Bundle's status before any target names it.
"""

import dataclasses
import logging
import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from flotil.controller.bundle import gates, held_rollout, holds, revisions, rollout
from flotil.controller.bundle import status as summaries
from flotil.controller.bundle.poller import PollResult, SourcePoller
from flotil.controller.bundle.proposals import registration_digest
from flotil.controller.bundle.requesters import requesters_of
from flotil.controller.bundle.requests import handled_reconcile
from flotil.controller.bundle.resources import (
    BUNDLES,
    DEPARTED,
    TAKE_OVER,
    TARGETS,
    UID_LABEL,
    BundleResource,
    TargetResource,
    new_target,
    project_keys,
)
from flotil.controller.bundle.rollout import DesiredTargets
from flotil.controller.hub import HubContext
from flotil.controller.project.resources import PROJECTS, ProjectResource
from flotil.controller.runtime.client import FINALIZER
from flotil.controller.runtime.conditions import (
    RECONCILING,
    STALLED,
    StatusSummary,
    conditions_for,
    describe_error,
    internal_error,
    timestamp,
)
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.queue import Priority
from flotil.controller.target.dependencies import find_cycle
from flotil.fleet.policy.selection import SelectionError, assign_stages, check_fleet
from flotil.fleet.registry.member import ClusterId, Member
from flotil.kube import ApiError, delete_record
from flotil.spec.rollback_request import RESUME, ROLLBACK
from flotil.spec.status import BundleResourceStatus, SourceStatus, TargetSpec
from flotil.util.tasks import for_each

# A reconcile takes time in proportion to the number of targets, so their updates are batched.
_DEBOUNCE = 0.02
_DEBOUNCE_PER_TARGET = 0.002
_WRITES_AT_ONCE = 16
# After an uninstall, the controller checks this often whether the CRDs have come back.
_AFTER_UNINSTALL = 5.0

_log = logging.getLogger(__name__)


class _DesiredState(NamedTuple):
    status: BundleResourceStatus
    summary: StatusSummary
    targets: DesiredTargets | None = None
    requeue_after: float | None = None
    awaits_poll: bool = False
    """Whether the sources have yet to be polled for the spec and the requests as they are."""


class BundleReconciler:
    def __init__(self, hub: HubContext) -> None:
        self._hub, self._cache, self._leading = hub, hub.cache, False
        self._controller = hub.new_controller(hub.hub_queue, "bundle", self._reconcile)
        self._poller = SourcePoller[tuple[SourceStatus, ...]](hub, self._enqueue)
        # A rollback must not wait for a source, so a held Bundle's are polled on the side.
        self._held_polls = hub.new_controller(hub.hub_queue, "source", self._poll_held)
        hub.projects.on_change.append(self._project_changed)
        hub.cache.bundles.on_change.append(self._bundle_changed)
        hub.cache.targets.on_change.append(self._target_changed)
        hub.registry.on_change.append(self._members_changed)
        hub.approvals.notify_bundles(self._enqueue)

    def resync(self) -> None:
        if self._leading != self._hub.sharding.is_leader:
            self._leading = not self._leading
            cache = self._cache
            for key in {*cache.bundles.items, *(t.bundle for t in cache.targets.items.values())}:
                self._controller.forget(key)
                self._held_polls.forget(key)
                self._poller.forget(key)
                self._hub.metrics.forget_rollout(*key)
                self._enqueue(key)

    def _enqueue(self, key: ObjectKey, after: float = 0.0) -> None:
        if self._leading:
            self._controller.enqueue(key, after)

    def _restart(self, key: ObjectKey) -> None:
        """Reconcile now, even if that cancels a poll of a source that does not answer."""
        self._controller.forget(key)
        if self._leading:
            self._controller.enqueue(key, priority=Priority.REPAIR)

    def _project_changed(
        self, key: ObjectKey, old: ProjectResource | None, new: ProjectResource | None
    ) -> None:
        if _requests(old) != _requests(new):
            for bundle in self._cache.by_project.get(key):
                self._restart(bundle.key)

    def _bundle_changed(
        self, key: ObjectKey, old: BundleResource | None, new: BundleResource | None
    ) -> None:
        if old and new and _requests(old) != _requests(new):
            self._restart(key)
        if old and new and old.meta.generation == new.meta.generation:
            self._enqueue(key, _DEBOUNCE)
            return
        if key in self._poller.fetching:  # The new spec may name other sources.
            self._controller.forget(key)
            self._held_polls.forget(key)
        self._enqueue(key)
        # A dependency cycle may have formed or been broken.
        before, after = (each.spec.depends_on if each else () for each in (old, new))
        if self._leading and before != after:
            for other in self._cache.bundles.items.values():
                if other.spec.depends_on and other.key.namespace == key.namespace:
                    self._enqueue(other.key)

    def _target_changed(
        self, _: ObjectKey, old: TargetResource | None, new: TargetResource | None
    ) -> None:
        for key in {target.bundle for target in (old, new) if target}:
            self._enqueue(key, _DEBOUNCE + _DEBOUNCE_PER_TARGET * self._cache.by_bundle.count(key))
        if new and new.status.reason == "SourceMoved" and (old is None or old.status != new.status):
            self._poller.poll_soon(new.bundle)
        if new and new.status.content_failed and not (old and old.status.content_failed):
            bundle = self._cache.bundles.items.get(new.bundle)
            if bundle and bundle.spec.rollback_on_failure and bundle.key in self._poller.fetching:
                self._restart(bundle.key)

    def _members_changed(self, changed: set[ClusterId]) -> None:
        for key in self._hub.registry.affected(self._cache.bundles.items, changed):
            self._enqueue(key)

    async def _reconcile(self, key: ObjectKey) -> float | None:
        bundles, index = self._cache.bundles, self._cache.by_bundle
        bundle = await bundles.refresh(key)
        orphans = [each for each in index.get(key) if not (bundle and each.belongs_to(bundle))]
        # The Bundle is read again, since it may have been recreated just now with new targets.
        if orphans and (await bundles.refresh(key)) is bundle:
            await self._delete_targets(orphans)
        if bundle and FINALIZER not in bundle.meta.finalizers:
            if bundle.meta.deleting:
                await self._delete_targets(index.get(key))
                bundle = None
            else:
                bundle = await bundles.set_finalizer(bundle.meta, present=True)
        if bundle is None:
            self._held_polls.forget(key)
            self._poller.forget(key)
            self._hub.metrics.forget_bundle(*key)
            return None
        if await self._release_if_uninstalling(bundle):
            return _AFTER_UNINSTALL
        if bundle.meta.deleting and not index.count(key) and await self._finalize(bundle):
            return None

        try:
            status = self._decide_on_hold(bundle)
            if status != bundle.status and not status.hold:
                await self._answer(bundle, status)
                return 0
            decided = self._hub.approvals.decided(dataclasses.replace(bundle, status=status))
            desired = await self._compute_desired_state(decided)
        except ApiError:
            raise
        except Exception as error:
            await self._update_status(bundle, _stalled(bundle.status, *internal_error(error)))
            raise
        if not self._hub.sharding.is_leader:
            return None
        # A terminating namespace may lose an optional source before it loses the Bundle.
        is_new = desired.status.rollout_id != bundle.status.rollout_id
        if is_new and await self._uninstall_reason(bundle):
            return _AFTER_UNINSTALL
        await self._update_status(bundle, desired)
        if desired.targets:
            await self._write_targets(bundle, desired.targets)
        return desired.requeue_after

    def _decide_on_hold(self, bundle: BundleResource) -> BundleResourceStatus:
        """Begin or end a hold, from what the hub alone knows."""
        targets, requesters = self._targets(bundle), requesters_of(self._hub, bundle)
        status, now = bundle.status, timestamp(time.time(), "milliseconds")
        is_asked = status.rollbacks or any(ROLLBACK in each.annotations for each in requesters)
        has_failures = any(each.status.content_failed for each in targets.values())
        if not (is_asked or has_failures or status.hold or status.ended_hold):
            return status
        selected = list(filter(bundle.selects, self._hub.members_for(bundle).values()))
        found = {each.name: targets[each.id] for each in selected if each.id in targets}
        statuses = [each.status for each in found.values()]
        status = holds.with_requests(bundle, requesters, found.values(), now)
        if status.hold and status.hold != bundle.status.hold:
            user = self._hub.approvals.verified(status.hold.user)
            return replace(status, hold=replace(status.hold, user=user))
        if status.hold != bundle.status.hold or bundle.meta.deleting or bundle.spec.suspend:
            return status
        if status.hold:
            is_over = holds.has_changed(status, bundle.commit_in(status.sources), statuses)
            return holds.ended(status, by_change=True) if is_over else status
        if not any(holds.due_after_end(status, each) for each in statuses):
            status = replace(status, ended_hold=None)
        if bundle.spec.rollback_on_failure and not bundle.has_departed:
            stages = assign_stages(bundle.spec.rollout, selected)
            status = holds.with_failure(status, stages, found, now)
        return status

    async def _answer(self, bundle: BundleResource, status: BundleResourceStatus) -> None:
        """Write a refusal or the end of a hold at once, since the next poll may take long."""
        if bundle.status.hold:
            summary = StatusSummary(RECONCILING, "Progressing", "the hold has ended")
            await self._update_status(bundle, _DesiredState(status, summary, awaits_poll=True))
        else:
            await self._cache.bundles.set_field(bundle.meta, "/status", status)
            await self._record_holds(bundle, status)

    async def _record_holds(self, bundle: BundleResource, new: BundleResourceStatus) -> None:
        old, event = bundle.status, partial(self._cache.bundles.record_event, bundle.meta)
        for answer in new.rollbacks:
            if answer.refused and answer not in old.rollbacks:
                await event("RollbackRefused", answer.refused, warning=True)
        if new.hold and new.hold != old.hold:
            self._hub.metrics.rollback(*bundle.key, "failure" if new.hold.cause else "request")
            await event("Held", held_rollout.describe(new.hold), warning=True)
        elif old.hold and not new.hold:
            why = "its content has changed" if new.ended_hold else "it was resumed"
            await event("Resumed", f"the hold has ended, because {why}")

    async def _uninstall_reason(self, bundle: BundleResource) -> str | None:
        reason = partial(self._hub.installation.uninstall_reason, bundle.meta, BUNDLES, TARGETS)
        if not (bundle.project and bundle.meta.deleting and bundle.awaits_project):
            return await reason()
        # The garbage collector deletes it however its Project goes, so only the Project can ask for
        # a removal. It is about to, if it was deleted itself or no longer declares the bundle.
        project = await self._hub.projects.refresh(*project_keys(bundle))
        owner = project.meta if project and project.meta.uid in bundle.owners else None
        if owner and (owner.deleting or bundle.project.state == "Departed"):
            return await reason(PROJECTS)
        return f"its Project {bundle.project.name} did not ask for its removal"

    async def _release_if_uninstalling(self, bundle: BundleResource) -> bool:
        """Remove the finalizers without touching any member, even if the Bundle is suspended.

        The inventories stay, so the same Bundle on this hub can carry on with them later.
        """
        targets = self._cache.by_bundle.get(bundle.key)
        deleted = bundle.meta.deleting or any(target.meta.deleting for target in targets)
        # Having no target may mean that their CRD is gone.
        if (targets and not deleted) or not (cause := await self._uninstall_reason(bundle)):
            return False
        await self._delete_targets(targets)
        if bundle.meta.deleting:
            _log.info("%s, so bundle %s is left running on its clusters", cause, bundle.key)
            await self._cache.bundles.set_finalizer(bundle.meta, present=False)
        else:
            await self._update_status(bundle, _stalled(bundle.status, "Uninstalling", cause))
        return True

    async def _compute_desired_state(self, bundle: BundleResource) -> _DesiredState:
        status, deleting = bundle.status, bundle.meta.deleting
        members = self._hub.members_for(bundle)
        if bundle.spec.suspend and (deleting or not bundle.problem):
            targets = self._targets(bundle).values()
            return _DesiredState(status, summaries.summarize_suspension(bundle, targets))
        if bundle.has_departed or bundle.awaits_project:
            summary = StatusSummary(RECONCILING, DEPARTED, "its Project decides on its removal")
            gone = [each for key, each in self._targets(bundle).items() if key not in members]
            return _DesiredState(
                replace(status, awaiting=()),
                summary,
                DesiredTargets(deletions=gone),
                _AFTER_UNINSTALL if deleting else None,
            )
        if asked := gates.awaited(bundle, members.values()):
            return _DesiredState(*held_rollout.awaiting(bundle, asked, self._targets(bundle)))
        if deleting:
            desired = rollout.desired_targets_on_deletion(members, self._targets(bundle))
            desired.approved = revisions.approvals(bundle, status.rollout_id)
            pending = summaries.pending_approvals(desired, status.rollout_id)
            status = replace(status, approved=desired.approved, awaiting=pending)
            return _DesiredState(status, summaries.summarize_removal(desired, pending), desired)
        if status.hold:
            return self._hold(bundle)
        if bundle.problem:
            return _stalled(status, "InvalidSpec", describe_error(bundle.problem))
        if cycle := find_cycle(bundle, self._cache.bundles.items):
            return _stalled(status, "DependencyCycle", f"dependsOn has a cycle: {cycle}")
        try:
            if any(map(bundle.selects, members.values())):
                check_fleet(bundle.spec, list(members.values()))
        except SelectionError as error:
            # No target changes, so each cluster keeps its content and is repaired to that.
            return _stalled(replace(status, awaiting=()), "InvalidSelection", describe_error(error))

        poll = await self._poll(bundle)
        next_poll = poll.due - time.monotonic()
        status = self._with_sources(bundle, poll)
        if poll.error is None:
            return self._roll_out(bundle, status, next_poll)
        state = RECONCILING if poll.error.retryable else STALLED
        summary = StatusSummary(state, "SourceFailed", describe_error(poll.error))
        if revisions.is_published(bundle):  # The current rollout can go on without a new poll.
            return self._roll_out(bundle, status, next_poll)._replace(summary=summary)
        return _DesiredState(status, summary, requeue_after=next_poll)

    def _choosers(self, bundle: BundleResource) -> list[Member]:
        varies = any(source.varies_by_cluster for source in bundle.spec.sources)
        return (
            list(filter(bundle.selects, self._hub.members_for(bundle).values())) if varies else []
        )

    async def _poll(self, bundle: BundleResource) -> PollResult[tuple[SourceStatus, ...]]:
        choosers = self._choosers(bundle)
        fetch = partial(self._hub.artifacts.fetch_latest, bundle, choosers)
        return await self._poller.current(bundle.meta, bundle.spec.interval, fetch, choosers)

    async def _poll_held(self, key: ObjectKey) -> None:
        bundle = self._cache.bundles.items.get(key)
        if bundle and bundle.status.hold and not (bundle.problem or bundle.spec.suspend):
            await self._poll(bundle)
            self._enqueue(key)

    def _with_sources(
        self, bundle: BundleResource, poll: PollResult[tuple[SourceStatus, ...]] | None
    ) -> BundleResourceStatus:
        status = bundle.status
        if poll and poll.error is None:
            status = replace(status, sources=poll.found or ())
            rollout_id = revisions.next_revision(bundle, status.sources)
            if rollout_id != status.rollout_id:
                status = replace(status, rollout_id=rollout_id, stage="", soaked=())
        now = timestamp(time.time(), "milliseconds")
        return holds.with_last_change(bundle, status, self._targets(bundle).values(), now)

    def _hold(self, bundle: BundleResource) -> _DesiredState:
        """Follow the sources only to learn of a change. No mistake in the spec stops a rollback."""
        members, error = self._hub.members_for(bundle), bundle.problem
        try:
            if not error and any(map(bundle.selects, members.values())):
                check_fleet(bundle.spec, list(members.values()))
        except SelectionError as invalid:
            error = invalid
        poll = None if error else self._poller.last(bundle.meta, self._choosers(bundle))
        wait = poll.due - time.monotonic() if poll else 0
        if wait <= 0 and not error and bundle.key not in self._poller.fetching:
            self._held_polls.enqueue(bundle.key)
        status = self._with_sources(bundle, poll)
        desired = held_rollout.desired_targets(bundle, status, members, self._targets(bundle))
        note = describe_error(cause) if (cause := error or (poll and poll.error)) else ""
        status, summary = held_rollout.summarize(desired, status, note)
        if error:  # A selector that may be wrong deselects nothing.
            return _DesiredState(status, summary)
        return _DesiredState(status, summary, desired, wait if wait > 0 else None, poll is None)

    def _roll_out(
        self, bundle: BundleResource, status: BundleResourceStatus, requeue_after: float
    ) -> _DesiredState:
        targets, now = self._targets(bundle), time.time()
        members, commit = self._hub.members_for(bundle), bundle.commit_in(status.sources)
        # Without this, a later stage could get a new variable before its canary noticed its own.
        staged = targets.keys() & members.keys() if bundle.has_stages else ()
        outdated = {key for key in staged if self._is_outdated(targets[key], members[key], commit)}
        desired = rollout.desired_targets(bundle, status, members, targets, now, outdated)
        counts, decision = summaries.count_clusters(desired), desired.decision
        status = replace(
            status,
            stage="" if decision.current is None else decision.stages[decision.current].name,
            soaked=desired.soaked,
            approved=desired.approved,
            ready=f"{counts.ready}/{counts.selected}",
            clusters=counts,
            unjudged=summaries.count_unjudged(desired),
            awaiting=summaries.pending_approvals(desired, status.rollout_id),
            take_over=_consumed_take_over(bundle, desired),
        )
        if desired.wake_at is not None:
            requeue_after = min(requeue_after, desired.wake_at - now + 0.01)
        return _DesiredState(status, summaries.summarize(desired, status), desired, requeue_after)

    def _is_outdated(self, target: TargetResource, member: Member, commit: str) -> bool:
        old, digest = target.status.proposal, self._hub.installation.digest
        current = registration_digest(digest, target, member), commit
        return old is not None and (old.registration, old.commit) != current

    def _targets(self, bundle: BundleResource) -> dict[ClusterId, TargetResource]:
        return {t.cluster: t for t in self._cache.by_bundle.get(bundle.key) if t.belongs_to(bundle)}

    async def _update_status(self, bundle: BundleResource, result: _DesiredState) -> None:
        bundles, old, summary = self._cache.bundles, bundle.status, result.summary
        generation = bundle.meta.generation
        conditions = conditions_for(summary, old.conditions, generation, time.time())
        new = replace(result.status, observed_generation=generation, conditions=conditions)
        new = revisions.with_name(new, self._targets(bundle).values())
        if not result.awaits_poll:
            new = replace(new, reconciled=handled_reconcile(self._hub, bundle))
        counts, held, stalled = asdict(new.clusters), bool(new.hold), summary.state is STALLED
        self._hub.metrics.rollout(*bundle.key, summary.reason, counts, held=held, stalled=stalled)
        if new == old:
            return
        await bundles.set_field(bundle.meta, "/status", new)
        if message := revisions.announcement(old, new):
            await bundles.record_event(bundle.meta, "NewRevision", message)
        await self._record_holds(bundle, new)
        await bundles.record_transition(bundle.meta, old.conditions, summary)

    async def _write_targets(self, bundle: BundleResource, desired: DesiredTargets) -> None:
        """Write every target before raising, so that one conflict delays no other cluster."""
        targets, known, errors = self._cache.targets, desired.observed, []

        async def write(item: tuple[ClusterId, TargetSpec]) -> None:
            cluster, spec = item
            try:
                if target := known.get(cluster):
                    await targets.set_field(target.meta, "/spec", spec)
                else:
                    body = new_target(bundle, spec)
                    targets.remember(await targets.client.create(TARGETS, bundle.key[0], body))
            except ApiError as error:
                errors.append(error)

        await for_each(desired.changes.items(), write, _WRITES_AT_ONCE)
        await self._delete_targets(desired.deletions)
        if errors:
            raise errors[0]

    async def _delete_targets(self, targets: list[TargetResource]) -> None:
        async def delete(target: TargetResource) -> None:
            if not target.meta.deleting:
                record = {**target.meta.key._asdict(), "uid": target.meta.uid}
                await delete_record(self._hub.client, TARGETS, record, even_if_changed=True)
            await self._cache.targets.remove_finalizer(target.meta)

        await for_each(targets, delete, _WRITES_AT_ONCE)

    async def _finalize(self, bundle: BundleResource) -> bool:
        """Remove the finalizer if a live listing, and not just the cache, has no targets."""
        labels = f"{UID_LABEL}={bundle.meta.uid}"
        if (await self._hub.client.list(TARGETS, bundle.key.namespace, labels=labels)).items:
            return False
        await self._cache.bundles.set_finalizer(bundle.meta, present=False)
        return True


def _requests(resource: BundleResource | ProjectResource | None) -> object:
    annotations = resource.meta.annotations if resource else {}
    return annotations.get(ROLLBACK), annotations.get(RESUME)


def _stalled(status: BundleResourceStatus, reason: str, message: str) -> _DesiredState:
    return _DesiredState(status, StatusSummary(STALLED, reason, message))


def _consumed_take_over(bundle: BundleResource, desired: DesiredTargets) -> str:
    """Consume a take-over request once all targets have used it, or one that did is deleted."""
    request = bundle.meta.annotations.get(TAKE_OVER, "")

    def has_used(target: TargetResource | None) -> bool:
        grant = target.status.take_over if target else None
        return grant is not None and grant.request == request

    everyone = desired.steps and all(has_used(desired.observed.get(key)) for key in desired.steps)
    return request if everyone or any(map(has_used, desired.deletions)) else bundle.status.take_over
