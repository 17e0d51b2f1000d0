"""Reconcile each ClusterDef as its tenant. They are sharded among the replicas like clusters.

The controller's own account writes only the ClusterDef's status and finalizer. Argo CD's namespace
is written as an account of that namespace, which no tenant can choose.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import partial

from msgspec.structs import replace

from flotil.controller.approvals import APPROVALS, ApprovalResource
from flotil.controller.bundle.resources import APPROVE
from flotil.controller.clusterdef.resources import CLUSTER_DEFS, ClusterDefResource
from flotil.controller.clusterdef.status import status_of, summarize, summarize_error
from flotil.controller.clusterdef.watcher import ClusterApiObject, ClusterApiWatcher
from flotil.controller.hub import HubContext
from flotil.controller.install.rbac import REGISTRAR
from flotil.controller.runtime.client import FINALIZER, CachedClient
from flotil.controller.runtime.conditions import (
    RECONCILING,
    SUSPENDED,
    StatusSummary,
    conditions_for,
)
from flotil.controller.runtime.controller import RequeueError
from flotil.controller.runtime.informer import Index, ObjectKey
from flotil.controller.runtime.references import ReadVersions
from flotil.engine import Cluster, MassDeleteError, RunError
from flotil.errors import ClusterError, FlotilError
from flotil.fleet.policy.tenancy import TenancyError, impersonate_service_account
from flotil.kube import SECRETS, Config
from flotil.lifecycle.clusterdef import reconcile, teardown
from flotil.lifecycle.clusterdef.model import ClusterDefContext
from flotil.lifecycle.clusterdef.reconcile import ClusterDefOutcome
from flotil.lifecycle.clusterdef.state import ClusterDefState, load_state
from flotil.lifecycle.model import Progress
from flotil.lifecycle.pivot.handover import MOVED_TO
from flotil.spec.clusterdef_status import ClusterDefStatus
from flotil.spec.durations import parse_duration
from flotil.util.backoff import jittered

# A cluster's objects change in bursts, and another controller may keep changing a declared field.
_DEBOUNCE = 0.3
_BETWEEN_REPAIRS = 5.0
# Applications are not watched, so one that is not synced is polled, by default every 5 seconds.
_RETRIES_PER_SYNC_POLL = 5
_CONCURRENCY = 16
_TIMEOUT = "5m"


class ClusterDefReconciler:
    def __init__(self, hub: HubContext) -> None:
        self._hub, timing = hub, hub.settings.timing
        self.client = CachedClient(hub.client, CLUSTER_DEFS, ClusterDefResource.of)
        self.watcher = ClusterApiWatcher(hub.client, timing.discovery, self._object_changed)
        self._controller = hub.new_controller(hub.member_queue, "clusterdef", self._reconcile)
        self._schedules: dict[ObjectKey, ClusterDefSchedule] = {}
        self._by_related = Index(self.client, self._related_objects)
        self.client.on_change.append(self._clusterdef_changed)
        hub.approvals.on_change.append(self._approval_changed)
        hub.references.informers[SECRETS.kind].on_change.append(self._secret_changed)

    def resync(self) -> None:
        for key in {*self.client.items, *self._schedules}:
            self._sync_ownership(key)

    def _sync_ownership(self, key: ObjectKey) -> None:
        wanted = key in self.client.items and self._hub.sharding.owns(f"clusterdef/{key}")
        if wanted and self._hub.started and key not in self._schedules:
            self._schedules[key] = ClusterDefSchedule()
            self.watcher.start()
            self._controller.enqueue(key)
        elif not wanted and key in self._schedules:
            del self._schedules[key]
            self._controller.forget(key)
            self._hub.references.unsubscribe(("ClusterDef", key))
            self._hub.metrics.forget_cluster(f"clusterdef/{key}")

    def _enqueue(self, key: ObjectKey, after: float = 0.0) -> None:
        if key in self._schedules:
            self._controller.enqueue(key, after)

    def _redeploy(self, key: ObjectKey, gap: float = 0.0) -> None:
        if schedule := self._schedules.get(key):
            schedule.due = min(schedule.due, schedule.started + gap)
            self._enqueue(key, max(schedule.due - time.monotonic(), 0))

    def _clusterdef_changed(
        self, key: ObjectKey, old: ClusterDefResource | None, new: ClusterDefResource | None
    ) -> None:
        self._sync_ownership(key)
        if not (old and new and (schedule := self._schedules.get(key))):
            return
        stopped = new.spec.suspend > old.spec.suspend or new.meta.deleting > old.meta.deleting
        spared = new.meta.deleting and new.spec.deletion_policy != old.spec.deletion_policy
        # A pivot suspends the ClusterDef itself, so it stops only if spec.pivot is removed.
        if new.spec.pivot is None if schedule.pivoting else stopped or spared:
            self._controller.restart(key)
        # A newly related object may have changed before it was indexed.
        elif old.trigger != new.trigger or self._related_objects(new) - self._related_objects(old):
            self._enqueue(key)

    def _related_objects(self, clusterdef: ClusterDefResource) -> set[tuple[str, ObjectKey]]:
        if (cluster := clusterdef.status.cluster) is None:
            return set()
        argocd = self._hub.settings.definitions.argocd_namespace or ""
        return {
            ("Cluster", ObjectKey(cluster.namespace, cluster.name)),
            ("Secret", ObjectKey(cluster.namespace, f"{cluster.name}-kubeconfig")),
            ("Secret", ObjectKey(argocd, clusterdef.status.registration)),
            ("bundle", ObjectKey(cluster.namespace, clusterdef.definition.bundle)),
        }

    def _approval_changed(self, _: ObjectKey, __: object, new: ApprovalResource | None) -> None:
        for kind, key in new.subjects() if new else ():
            if kind == "ClusterDef":
                self._redeploy(key)

    def _secret_changed(self, secret: ObjectKey, *_: object) -> None:
        for clusterdef in self._by_related.get(("Secret", secret)):
            self._enqueue(clusterdef.meta.key)

    def _object_changed(self, old: ClusterApiObject | None, new: ClusterApiObject | None) -> None:
        drifted = old is not None and (new is None or new.declared != old.declared)
        for obj in filter(None, (old, new)):
            for clusterdef in self._by_related.get(("Cluster", obj.cluster)) if obj.cluster else ():
                self._enqueue(clusterdef.meta.key, _DEBOUNCE)
            for bundle in obj.bundles:
                for clusterdef in self._by_related.get(("bundle", bundle)):
                    self._enqueue(clusterdef.meta.key, _DEBOUNCE)
                    if drifted:
                        self._redeploy(clusterdef.meta.key, _BETWEEN_REPAIRS)

    async def _reconcile(self, key: ObjectKey) -> float | None:
        clusterdef = await self.client.refresh(key)
        if clusterdef and FINALIZER not in clusterdef.meta.finalizers:
            if clusterdef.meta.deleting:
                return None
            clusterdef = await self.client.set_finalizer(clusterdef.meta, present=True)
        if clusterdef is None or (schedule := self._schedules.get(key)) is None:
            return None
        redeploy = partial(self._redeploy, key)
        return await _Reconciliation(self._hub, self.client, clusterdef, schedule, redeploy).run()


@dataclass(kw_only=True)
class ClusterDefSchedule:
    """When to deploy or pivot next, so that a busy cluster does not overload Git or a broker."""

    trigger: tuple[object, ...] = ()
    due: float = 0.0
    started: float = 0.0
    failures: int = 0
    problem: FlotilError | None = None
    pivoting: bool = False
    pivot_failures: int = 0
    pivot_after: float = 0.0
    failed_steps: frozenset[str] = frozenset()
    """The steps that a failed pivot reached. Its error is shown until it gets further."""


@dataclass
class _Reconciliation:
    """One reconcile of one ClusterDef."""

    _hub: HubContext
    _client: CachedClient[ClusterDefResource]
    _clusterdef: ClusterDefResource
    _schedule: ClusterDefSchedule
    _on_input: Callable[[], object]

    def __post_init__(self) -> None:
        self._status = self._clusterdef.status
        self._reads: ReadVersions = {}
        self._revision = ""
        self._uninstalling: str | None = None
        """Why the ClusterDef is being deleted, if that is not because someone asked for it."""

    async def run(self) -> float | None:
        """Return the seconds until the next reconcile, or report a failure and requeue."""
        try:
            return await self._reconcile()
        except FlotilError as error:
            # The rights to clean up may be gone already, which must not block the uninstall.
            if self._uninstalling and not error.retryable:
                return await self._finalize_kept()
            await self._update_status(summarize_error(error))
            raise RequeueError from None

    async def _reconcile(self) -> float | None:
        clusterdef, spec = self._clusterdef, self._clusterdef.spec
        if clusterdef.meta.deleting:
            self._uninstalling = await self._why_uninstalling()
        keeps = clusterdef.meta.deleting and spec.deletion_policy == "keep"
        orphaning = self._uninstalling or keeps
        if orphaning and clusterdef.status.phase != "Pivoting":
            return await self._orphan()
        if clusterdef.problem:
            raise clusterdef.problem
        if spec.suspend and clusterdef.status.cluster is None and not clusterdef.meta.deleting:
            return await self._report_suspended()
        async with self._open_context() as ctx:
            state = await load_state(ctx)
            if state.pivot:  # A pivot suspends the ClusterDef itself, and must continue.
                return await self._pivot(ctx, state, await reconcile.observe(ctx, state))
            state.moved_to = clusterdef.meta.annotations.get(MOVED_TO, state.moved_to)
            moved = state.moved_to is not None
            if orphaning or (moved and clusterdef.meta.deleting):
                return await self._orphan()
            if spec.suspend and not moved:
                return await self._report_suspended()
            if clusterdef.meta.deleting:
                return await self._delete(ctx, state)
            return await self._deploy(changed(ctx, take_over=False) if spec.suspend else ctx, state)

    async def _why_uninstalling(self) -> str | None:
        return await self._hub.installation.uninstall_reason(self._clusterdef.meta, CLUSTER_DEFS)

    async def _report_suspended(self) -> float | None:
        await self._update_status(StatusSummary(SUSPENDED, "Suspended", "spec.suspend is set"))
        return None

    async def _update_status(
        self, summary: StatusSummary, new: ClusterDefStatus | None = None
    ) -> None:
        """Write the status if it changed, for the generation that this reconcile began with."""
        self._status, meta = new or self._status, self._clusterdef.meta
        latest = await self._client.refresh(meta.key)
        if latest is None or latest.meta.uid != meta.uid:
            return
        old, generation = latest.status, meta.generation
        conditions = conditions_for(summary, old.conditions, generation, time.time())
        self._status = replace(self._status, observed_generation=generation, conditions=conditions)
        if self._status != old:
            await self._client.set_field(latest.meta, "/status", self._status)
            await self._client.record_transition(meta, old.conditions, summary)

    async def _deploy(self, ctx: ClusterDefContext, state: ClusterDefState) -> float | None:
        clusterdef, schedule = self._clusterdef, self._schedule
        deploy = schedule.trigger != clusterdef.trigger or time.monotonic() >= schedule.due
        # A namespace's optional variables may go before the ClusterDef does. Rendering without
        # them would change the cluster. The deletion of the ClusterDef triggers a reconcile.
        if deploy and await self._why_uninstalling():
            return self._hub.settings.resync
        if deploy:
            # This is set first, so that a change during the run can bring it forward again.
            schedule.started = time.monotonic()
            schedule.due = schedule.started + jittered(self._hub.settings.resync)
            schedule.trigger = ()
        outcome = await reconcile.reconcile_clusterdef(ctx, state, deploy=deploy)
        if deploy:
            self._record_deploy(outcome)
        status = status_of(self._status, outcome)
        if ctx.take_over and outcome.deployed:
            status = replace(status, take_over=clusterdef.take_over)
        if outcome.pivot_is_due and not (schedule.problem or outcome.errors or outcome.awaiting):
            self._status = status
            return await self._pivot(ctx, state, outcome)
        await self._update_status(summarize(outcome, schedule.problem), status)
        if outcome.deployed and (result := outcome.deployed.result):
            stats = result.stats
            if stats.deleted and self._is_approved(self._revision):
                message = self._hub.approvals.describe(clusterdef, self._revision)
                await self._client.record_event(clusterdef.meta, "Approved", message)
            if stats.created or stats.updated or stats.deleted or stats.adopted:
                await self._client.record_event(clusterdef.meta, "Applied", str(stats))
        if outcome.errors or outcome.awaiting.startswith("waiting to"):
            raise RequeueError
        wait = max(schedule.due - time.monotonic(), 0)
        if outcome.awaits_sync:
            return min(wait, self._hub.settings.timing.first_retry * _RETRIES_PER_SYNC_POLL)
        return wait

    def _record_deploy(self, outcome: ClusterDefOutcome) -> None:
        hub, schedule, error = self._hub, self._schedule, outcome.deploy_error
        key, timing = self._clusterdef.meta.key, hub.settings.timing
        schedule.trigger, schedule.problem = self._clusterdef.trigger, error
        schedule.failures = schedule.failures + 1 if error else 0
        if error:
            retry_at = time.monotonic() + timing.retry_delay(schedule.failures)
            schedule.due = min(schedule.due, retry_at)
        if isinstance(error, RunError) and isinstance(error.result.errors[0], MassDeleteError):
            error.remedy = self._how_to_approve()
        hub.references.subscribe(("ClusterDef", key), self._reads, self._on_input)
        seconds = time.monotonic() - schedule.started
        hub.metrics.operation(f"clusterdef/{key}", "define", seconds, error is not None)

    async def _pivot(
        self, ctx: ClusterDefContext, state: ClusterDefState, outcome: ClusterDefOutcome
    ) -> float | None:
        schedule, timing = self._schedule, self._hub.settings.timing
        if (wait := schedule.pivot_after - time.monotonic()) > 0:
            return wait
        updates: asyncio.Queue[Progress] = asyncio.Queue()
        taken: set[str] = set()

        def on_progress(progress: Progress) -> None:
            taken.add(progress.step)
            if progress.step not in schedule.failed_steps:
                updates.put_nowait(progress)

        async def write(progress: Progress) -> None:
            status = replace(self._status, phase="Pivoting", pivot_step=progress.step)
            message = f"{progress.step}: {progress.message}"
            await self._update_status(StatusSummary(RECONCILING, "Pivoting", message), status)

        async def report() -> None:
            while True:
                progress = await updates.get()
                if updates.empty():
                    with contextlib.suppress(ClusterError):
                        await write(progress)

        # The phase is recorded before the first write, so that a deletion waits for the pivot.
        if self._clusterdef.status.phase != "Pivoting":
            await write(Progress(outcome.pivot_step or "begin", "the pivot is under way"))
        step = self._status.pivot_step or self._clusterdef.status.pivot_step
        self._status = replace(self._status, phase="Pivoting", pivot_step=step)
        schedule.pivoting, reporter = True, asyncio.create_task(report())
        try:
            ctx = changed(ctx, on_progress=on_progress)
            outcome = await reconcile.run_pivot(ctx, state, outcome)
        except FlotilError:
            schedule.pivot_failures += 1
            schedule.failed_steps |= taken
            schedule.pivot_after = time.monotonic() + timing.retry_delay(schedule.pivot_failures)
            raise
        finally:
            schedule.pivoting = False
            reporter.cancel()
            await asyncio.wait([reporter])
        await self._update_status(summarize(outcome, None), status_of(self._status, outcome))
        return 0.0

    async def _delete(self, ctx: ClusterDefContext, state: ClusterDefState) -> float | None:
        if self._status.phase != "Deleting":
            summary = StatusSummary(RECONCILING, "Deleting", "deleting the cluster")
            await self._update_status(summary, replace(self._status, phase="Deleting"))
        try:
            await teardown.delete(ctx, state)
        finally:
            subscriber = "ClusterDef", self._clusterdef.meta.key
            self._hub.references.subscribe(subscriber, self._reads, self._on_input)
        return await self._finalize("Deleted", "the cluster is gone, and its leases are released")

    async def _orphan(self) -> float | None:
        """Keep the cluster. This needs no tenant's rights, which go with a deleted namespace."""
        if self._hub.settings.definitions.argocd_namespace:
            async with self._open_context(anonymous=True) as ctx:
                await teardown.orphan(ctx)
        return await self._finalize_kept()

    async def _finalize_kept(self) -> float | None:
        cause = f", since {self._uninstalling}" if self._uninstalling else ""
        message = f"the cluster is not deleted and keeps its leases{cause}"
        return await self._finalize("Kept", message)

    async def _finalize(self, reason: str, message: str) -> float | None:
        await self._client.record_event(self._clusterdef.meta, reason, message)
        await self._client.remove_finalizer(self._clusterdef.meta)
        return None

    @contextlib.asynccontextmanager
    async def _open_context(self, *, anonymous: bool = False) -> AsyncIterator[ClusterDefContext]:
        hub, clusterdef = self._hub, self._clusterdef
        namespace, settings = clusterdef.meta.key.namespace, hub.settings.definitions
        account = clusterdef.spec.service_account_name or hub.settings.default_service_account
        if account is None and not anonymous:
            raise TenancyError(
                "a ClusterDef writes to the hub, which is done only under impersonation",
                remedy="Set spec.serviceAccountName to an account of the ClusterDef's namespace.",
            )
        async with contextlib.AsyncExitStack() as stack:

            async def connect(home: str, user: str) -> Cluster:
                config = changed(hub.config, namespace=home)
                config = impersonate_service_account(config, home, user)
                return await stack.enter_async_context(Cluster(_only(config), None, _CONCURRENCY))

            cluster = await connect(namespace, account or "default")
            home = settings.argocd_namespace
            yield ClusterDefContext(
                definition=clusterdef.definition,
                conventions=settings,
                cluster=cluster,
                argocd=await connect(home, REGISTRAR) if home else cluster,
                config_reader=hub.references.reader(namespace, self._reads),
                access=hub.access,
                hub=hub.identity,
                timeout=parse_duration(clusterdef.spec.timeout or _TIMEOUT),
                take_over=bool(clusterdef.take_over),
                allow_mass_delete=self._is_approved,
            )

    def _is_approved(self, revision: str) -> bool:
        self._revision = revision
        return revision in self._hub.approvals.tokens(self._clusterdef)

    def _how_to_approve(self) -> str:
        if not self._hub.settings.separate_approvers:
            return f"To allow it, annotate the ClusterDef {APPROVE}={self._revision}."
        namespace, name = self._clusterdef.meta.key
        approval = {
            "apiVersion": APPROVALS.api_version,
            "kind": APPROVALS.kind,
            "metadata": {"generateName": "clusterdef-", "namespace": namespace},
            "spec": {"subject": {"kind": "ClusterDef", "name": name}, "token": self._revision},
        }
        return (
            f"To allow it, an approver gives this to `kubectl create -f -`: {json.dumps(approval)}"
        )


def _only(config: Config) -> Callable[[str | None], Config]:
    def load(name: str | None) -> Config:
        if name is not None:
            raise TenancyError(f"targetName {name}: a ClusterDef acts only on the hub")
        return config

    return load
