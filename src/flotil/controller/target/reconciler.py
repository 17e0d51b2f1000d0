"""Decide when to reconcile each BundleTarget of this replica's clusters, and dispatch its action.

A target's spec is never trusted alone. It is followed only if the Bundle, the registry and the
tenancy rules agree with it, as the hub has them at that moment.
"""

import contextlib
import math
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from flotil.controller.bundle.resources import (
    RECONCILE,
    TAKE_OVER,
    BundleResource,
    TargetResource,
    project_keys,
)
from flotil.controller.drift.detector import DriftDetector
from flotil.controller.hub import HubContext
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.conditions import internal_error
from flotil.controller.runtime.controller import RequeueError
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.queue import Priority
from flotil.controller.target.actions import TargetAction, action_for
from flotil.controller.target.context import TargetContext, TargetState
from flotil.controller.target.departed import reconcile_departed
from flotil.controller.target.dependencies import dependents, find_cycle
from flotil.controller.target.deployer import TargetDeployer
from flotil.controller.target.failover import FailoverObserver
from flotil.controller.target.outages import OutageProber
from flotil.controller.target.priming import DriftPrimer, is_settled
from flotil.controller.target.removal import depart, remove
from flotil.controller.target.requests import answering_requests
from flotil.controller.target.status import TargetStatusWriter
from flotil.errors import FlotilError
from flotil.fleet.registry.member import ClusterId, Member
from flotil.spec.durations import parse_duration
from flotil.spec.rollback_request import RESUME
from flotil.util.backoff import jittered


class TargetKey(NamedTuple):
    cluster: ClusterId
    target: ObjectKey

    @classmethod
    def of(cls, target: TargetResource) -> "TargetKey":
        return cls(target.cluster, target.meta.key)

    @property
    def namespace(self) -> str:
        return self.target.namespace

    def __str__(self) -> str:
        return str(self.target)


class TargetReconciler:
    def __init__(self, hub: HubContext) -> None:
        self._hub, self._cache = hub, hub.cache
        self._states: dict[TargetKey, TargetState] = {}
        self._skipped: set[TargetKey] = set()
        self._failover = FailoverObserver(hub)
        self._primer, self._outages = DriftPrimer(hub), OutageProber(hub)
        self._controller = hub.new_controller(
            hub.member_queue,
            "target",
            self._reconcile,
            group_of=attrgetter("cluster"),
            written_at=self._written_at,
            requeue_priority=Priority.ROUTINE,
        )
        hub.cache.bundles.on_change.append(self._bundle_changed)
        hub.cache.targets.on_change.append(self._target_changed)
        hub.projects.on_change.append(self._project_changed)
        hub.registry.on_change.append(self._members_changed)

    def resync(self) -> None:
        for target in self._cache.targets.items.values():
            self._enqueue_if_changed(TargetKey.of(target))

    async def aclose(self) -> None:
        for key in list(self._states):
            self._forget(key)
        await self._outages.aclose()

    def _bundle_changed(
        self, key: ObjectKey, old: BundleResource | None, new: BundleResource | None
    ) -> None:
        if old is None or new is None or _relevant_fields(old) != _relevant_fields(new):
            for target in self._cache.by_bundle.get(key):
                self._enqueue_if_changed(TargetKey.of(target))
        if old and new and _progress(old) != _progress(new):
            for target in self._cache.by_bundle.get(key):  # It may now be waiting for an approval.
                self._enqueue_dependents(key, target.cluster, only_waiting=True)
        if old and new and old.status.hold != new.status.hold:
            # Objects may move back between the bundles of a project.
            for project in project_keys(new):
                self._enqueue_held(project)
        if new is None:
            self._hub.artifacts.forget(key)
            self._hub.metrics.forget_bundle(*key)

    def _project_changed(
        self, key: ObjectKey, old: ProjectResource | None, new: ProjectResource | None
    ) -> None:
        if old and new and old.meta.annotations.get(RESUME) != new.meta.annotations.get(RESUME):
            self._enqueue_held(key)

    def _enqueue_held(self, project: ObjectKey) -> None:
        for bundle in self._cache.by_project.get(project):
            for target in self._cache.by_bundle.get(bundle.key):
                if target.status.hold and TargetKey.of(target) in self._states:
                    self._controller.enqueue(TargetKey.of(target))

    def _target_changed(
        self, _: ObjectKey, old: TargetResource | None, new: TargetResource | None
    ) -> None:
        for key in {TargetKey.of(target) for target in (old, new) if target}:
            self._enqueue_if_changed(key)
        state = self._states.get(TargetKey.of(new)) if new else None
        if new and state and not state.busy and state.reported not in (None, new.status):
            self._controller.enqueue(TargetKey.of(new))  # Another writer changed the status.
        if old and (new is None or new.spec.action != old.spec.action):
            for key in self._skipped:  # An alias may have become the primary registration.
                if key.target.namespace == old.meta.key.namespace:
                    self._controller.enqueue(key)

    def _members_changed(self, changed: set[ClusterId]) -> None:
        for cluster in changed:
            for key in map(TargetKey.of, self._cache.by_cluster.get(cluster)):
                self._enqueue_if_changed(key)
                if key in self._states:
                    self._controller.enqueue(key)
            if cluster not in self._hub.registry.members:
                self._hub.metrics.forget_cluster(str(cluster))

    def _resolve(self, key: TargetKey) -> tuple[BundleResource, TargetResource, Member] | None:
        """Find the key's Bundle, target and member, if this replica owns the cluster."""
        found = self._hub.resolve(key.target)
        is_ours = found and found[1].cluster == key.cluster
        return found if is_ours and self._hub.sharding.owns(str(key.cluster)) else None

    def _enqueue_if_changed(self, key: TargetKey) -> None:
        if not self._hub.started:
            return
        found = self._resolve(key)
        if found is None or (action := action_for(*found)) is TargetAction.NONE:
            self._forget(key)
            return
        bundle, target, _ = found
        state = self._states.get(key) or self._states.setdefault(key, self._new_state(key))
        spec = bundle.spec
        removal = spec.deletion_policy, spec.delete_data, spec.no_hooks
        settings = removal if action is TargetAction.REMOVE else spec.drift
        rollout_id, admitted = target.spec.rollout_id, state.admitted
        if bundle.has_stages and action is TargetAction.DEPLOY:
            # A run that waits on broken content must not delay the next proposal or its admission.
            # A spec that admits nothing new can wait for the run to end.
            rollout_id = bundle.status.rollout_id
            if target.spec.proposal:
                admitted = state.admitted = target.spec.rollout_id, target.spec.proposal
        account = spec.service_account_name
        # Its revision stays the same, but a run that waits must not delay a commit that fixes it.
        commit = bundle.status.sources[:1] if bundle.project and bundle.project.unrendered else ()
        # Nor may a run that waits delay a rollback, or the change that ends a hold.
        held: object = None
        if (hold := bundle.status.hold) and action is TargetAction.DEPLOY:
            held = hold.id, bundle.status.rollout_id, bundle.status.sources[:1]
        restart_on = action, target.meta.uid, rollout_id, admitted, account, settings, commit, held
        requeue_on = target.meta.generation, _relevant_fields(bundle)
        goes_back = target.spec.rollback and requeue_on != state.requeue_on
        if (
            state.restart_on is None
            and action is TargetAction.DEPLOY
            and is_settled(bundle, target)
        ):
            check = partial(self._check_after_priming, key, state)
            self._primer.add(bundle, target, state, then=check)
        elif restart_on != state.restart_on or goes_back:
            self._controller.restart(key, Priority.REPAIR if held or goes_back else Priority.CHANGE)
        elif requeue_on != state.requeue_on:
            self._controller.enqueue(key)
        state.restart_on, state.requeue_on = restart_on, requeue_on

    def _check_after_priming(self, key: TargetKey, state: TargetState) -> None:
        if state.is_untouched:
            self._controller.enqueue(key, priority=Priority.ROUTINE)

    def _written_at(self, key: TargetKey) -> float:
        state = self._states.get(key)
        return state.connection.client.written_at if state and state.connection else -math.inf

    def _new_state(self, key: TargetKey) -> TargetState:
        enqueue = partial(self._controller.enqueue, key)
        restart = partial(self._controller.restart, key, Priority.REPAIR)
        drift = DriftDetector(enqueue, restart, self._hub.settings.timing.quiet)
        return TargetState(drift, self._hub.connections)

    def _forget(self, key: TargetKey) -> None:
        """Drop a target. A running reconcile keeps its connection until it has freed its lock."""
        if state := self._states.pop(key, None):
            state.is_dropped = True
            self._controller.forget(key)
            self._outages.discard(*key)
            self._skipped.discard(key)
            if not state.busy:
                state.disconnect()

    async def _reconcile(self, key: TargetKey) -> float | None:
        # The cache of a replica that was cut off from the hub may be long out of date. The Bundle
        # is read first, because `is_orphaning` relies on the garbage collector's order of writes.
        if target := self._cache.targets.items.get(key.target):
            await self._cache.bundles.refresh(target.bundle)
            await self._cache.targets.refresh(key.target)
        found, state = self._resolve(key), self._states.get(key)
        if found is None or state is None:
            return None
        bundle, target, member = found
        if target.status.phase == "Unreachable" and not self._outages.is_answering(key.cluster):
            # It may still not answer, and retries on many such clusters would take every worker.
            self._controller.release_worker(key)
        writer = TargetStatusWriter(self._cache.targets, target)
        lock_seen = self._failover.observed_locks.get(key.target)
        waiting = partial(self._controller.waiting, key)
        ctx = TargetContext(self._hub, state, bundle, target, member, writer, lock_seen, waiting)
        state.busy = True
        try:
            async with answering_requests(ctx):
                return await self._act(action_for(*found), ctx)
        except (RequeueError, FlotilError):
            raise
        except Exception as error:
            with contextlib.suppress(RequeueError, FlotilError):
                await writer.set_phase("Failed", *internal_error(error))
            raise
        finally:
            state.busy, state.reported = False, writer.status
            if self._states.get(key) is not state:
                state.disconnect()
            elif writer.status.phase == "Skipped":
                self._skipped.add(key)
            else:
                self._skipped.discard(key)
            is_retried = not (state.is_dropped or bundle.spec.suspend)
            if writer.status.phase == "Unreachable" and is_retried:
                self._outages.add(*key, retry=partial(self._controller.enqueue, key))
            else:
                self._outages.discard(*key)

    async def _act(self, action: TargetAction, ctx: TargetContext) -> float | None:
        state, writer = ctx.state, ctx.writer
        if action is TargetAction.DEPLOY:
            with state.drift.running():
                await (deployer := TargetDeployer(ctx)).reconcile()
            self._enqueue_dependents(ctx.bundle.key, ctx.member.id)
            if not ctx.bundle.status.hold:
                await reconcile_departed(ctx)
            if deployer.awaits_handover:
                raise RequeueError
            interval = jittered(parse_duration(ctx.bundle.spec.interval))
            return min((interval, *state.drift.contested().values()))
        state.disconnect()
        if action is TargetAction.REMOVE:
            await remove(ctx)
            for other in self._cache.by_cluster.get(ctx.member.id):
                if other.status.reason == "Dependent":
                    self._controller.enqueue(TargetKey.of(other))
        elif action is TargetAction.DEPART:
            await depart(ctx)
            return jittered(parse_duration(ctx.bundle.spec.interval))
        elif action is TargetAction.PAUSE:
            why = ctx.member.pause_reason or "its registration is paused"
            await writer.set_phase("Paused", "ClusterPaused", why)
        elif action is TargetAction.LEAVE:
            await writer.set_phase("Deselected", "Deselected", "its removal has not been approved")
        elif action is TargetAction.SUSPEND and writer.status.phase in ("Applying", "Removing"):
            await writer.set_phase("Paused", "Suspended", "the Bundle was suspended during a run")
        return None

    def _enqueue_dependents(
        self, key: ObjectKey, cluster: ClusterId, *, only_waiting: bool = False
    ) -> None:
        """Enqueue the dependents that wait for this Bundle, or take variables from it."""
        for bundle, target in dependents(self._cache, key, cluster):
            takes_vars = not only_waiting and any(
                dependency.vars for dependency in bundle.spec.depends_on
            )
            waits = (
                target.status.applied_rollout_id != bundle.status.rollout_id
                or bundle.is_behind(target)
            )
            is_ours = TargetKey.of(target) in self._states
            if (
                is_ours
                and (waits or takes_vars)
                and not find_cycle(bundle, self._cache.bundles.items)
            ):
                self._controller.enqueue(TargetKey.of(target))


def _progress(bundle: BundleResource) -> object:
    return bundle.status.awaiting, bundle.status.stage, bundle.status.observed_generation


def _relevant_fields(bundle: BundleResource) -> object:
    """Return the fields of a Bundle that targets depend on. The rest change far more often."""
    meta, status = bundle.meta, bundle.status
    requests = [meta.annotations.get(name) for name in (TAKE_OVER, RECONCILE, RESUME)]
    spec = bundle.spec_version, bundle.problem is None  # An annotation alone can make it invalid.
    return (
        meta.uid,
        spec,
        meta.deleting,
        requests,
        bundle.reconcile_id,
        status.rollout_id,
        bundle.commit_in(status.sources),
        status.approved,
        status.gates,
        status.hold,
        status.ended_hold,
    )
