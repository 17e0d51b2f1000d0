"""The state of one target, and the access to its member that deploying and removing share."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.connections import MemberConnection, MemberConnections
from flotil.controller.drift.detector import DriftDetector
from flotil.controller.hub import HubContext
from flotil.controller.runtime.client import to_json
from flotil.controller.runtime.controller import RequeueError
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.target.claims import ClaimChecker
from flotil.controller.target.status import TargetStatusWriter
from flotil.engine import (
    Bundle,
    BundleError,
    BundleId,
    Driver,
    Event,
    Inventory,
    ObservedLock,
    Options,
    Plan,
    ProjectScope,
    Rendered,
    Request,
    Run,
    RunError,
    Verb,
    calls_for_rollback,
)
from flotil.errors import FlotilError
from flotil.fleet.policy.tenancy import TenancyError, service_account_for
from flotil.fleet.registry.member import ClusterId, Member
from flotil.manifests import Json
from flotil.spec.durations import parse_duration
from flotil.spec.status import TargetStatus
from flotil.util.masking import Masker


@dataclass(frozen=True, kw_only=True)
class TargetContent:
    """The rendered content for one cluster at one revision, with the digests of `proposals`."""

    rollout_id: str
    bundle: Bundle
    rendered: Rendered
    digest: str
    inputs: str

    def renders_like(self, other: "TargetContent") -> bool:
        """Whether both have the same objects, apart from a chart's random values."""
        # Each such value maps to the chart and values that it came from. A later render may have
        # found it by `lookup` instead, and then it is equal as it stands.
        made, made_there = (Masker(each.rendered.secrets).generated for each in (self, other))

        def alike(mine: Any, theirs: Any) -> bool:
            if isinstance(mine, dict) and isinstance(theirs, dict):
                return mine.keys() == theirs.keys() and all(alike(mine[k], theirs[k]) for k in mine)
            if isinstance(mine, list) and isinstance(theirs, list):
                return len(mine) == len(theirs) and all(map(alike, mine, theirs))
            origin = made.get(str(mine))
            return mine == theirs or (origin is not None and origin == made_there.get(str(theirs)))

        return alike(*([m.body for m in each.rendered.manifests] for each in (self, other)))


@dataclass(eq=False)
class TargetState:
    """What a replica keeps in memory between reconciles. All of it can be lost without harm."""

    drift: DriftDetector
    pool: MemberConnections
    restart_on: object = None
    """When these values change, the running reconcile is cancelled and started again."""
    requeue_on: object = field(default=None, repr=False)
    """When these values change, another reconcile follows the running one."""
    admitted: tuple[str, int] | None = None
    """The revision and number of the last proposal that the leader admitted."""
    busy: bool = False
    reported: TargetStatus | None = None
    connection: MemberConnection | None = None
    content: TargetContent | None = None
    """The content that was last admitted. It is used for repairs while a change is held back."""
    proposed: TargetContent | None = None
    """The content that was last proposed."""
    unpinned: tuple[str, str] | None = None
    """The digests of a content and of stored manifests that were found to differ."""
    disturbed: bool = False
    """Whether the cluster has been changed or unready since its status last said Ready."""
    is_dropped: bool = False

    @property
    def is_untouched(self) -> bool:
        """Whether the target is still this replica's, and no reconcile of it has begun."""
        return not (self.is_dropped or self.busy or self.reported is not None)

    def disconnect(self) -> None:
        self.drift.close()
        self.replace_connection(None)

    def replace_connection(self, new: MemberConnection | None) -> None:
        old, self.connection = self.connection, new
        if old and old is not new:
            old.drift_watcher.unsubscribe(self.drift)
            self.pool.release(self, old)


@dataclass(frozen=True)
class TargetContext:
    """One reconcile of one target, with the hub's objects as they were when it began."""

    hub: HubContext
    state: TargetState
    bundle: BundleResource
    target: TargetResource
    member: Member
    writer: TargetStatusWriter
    lock_seen: ObservedLock | None
    on_waiting: Callable[[], object] = lambda: None
    """To be called when a run begins to wait, so that its worker can serve another."""

    @property
    def driver(self) -> Driver:
        return Driver.controller(self.hub.identity, *self.bundle.key)

    @property
    def _tenant(self) -> tuple[str, str | None]:
        return self.bundle.key.namespace, self.bundle.spec.service_account_name

    @property
    def connection(self) -> MemberConnection:
        assert self.state.connection is not None
        return self.state.connection

    async def connect(self) -> None:
        state = self.state
        state.replace_connection(await state.pool.hold(state, self.member, *self._tenant))

    @contextlib.asynccontextmanager
    async def run(
        self,
        bundle: Bundle | None = None,
        options: Options | None = None,
        *,
        verb: Verb = Verb.APPLY,
        claims: ClaimChecker | None = None,
        stored: Json | None = None,
        project: ProjectScope | None = None,
        confirmed: Plan | None = None,
        other: BundleId | None = None,
        review: Callable[[Plan, Inventory], BundleError | None] | None = None,
        on_event: Callable[[Event], object] | None = None,
        **recorded: Any,
    ) -> AsyncIterator[Run]:
        """Open an engine run on the member. With `claims`, it writes only an inventory of ours.

        It may reach each `targetName` in `bundle`, or in the `stored` header of an inventory.
        `other` names an inventory to use in place of this Bundle's. `recorded` has the request's
        fields for the history.
        """
        spec = self.bundle.spec
        names = set(_target_names([stored, bundle and to_json(bundle._spec)]))
        members = self.hub.members_for(self.bundle).values() if names else ()
        others = await self.hub.connections.resolve_target_names(names, members, *self._tenant)
        declared = len(self.state.content.rendered.manifests) if self.state.content else 0
        status = self.writer.status
        is_settled = status.phase == "Ready" and status.content_ready and verb is Verb.APPLY
        routine = is_settled and not self.state.drift.suspects_drift
        cluster = self.connection.cluster(others, max(declared, status.objects), routine=routine)
        tenant, name = self.bundle.key
        is_own = bundle is None or bundle.name == name  # Another of its project is only rendered.
        # A kubeconfig's namespace may change, and the inventory would not move with it.
        namespace = (spec.namespace or self.writer.status.namespace or None) if is_own else None
        if other:
            name, namespace = other.name, other.namespace
        timeout, wait_timeout = map(
            parse_duration, (spec.timeout, spec.wait_timeout or spec.timeout)
        )
        request = Request(
            verb=verb,
            bundle=bundle or name,
            namespace=namespace,
            options=replace(options or Options(), timeout=timeout, wait_timeout=wait_timeout),
            driver=Driver.controller(self.hub.identity, tenant, bundle.name if bundle else name),
            project=project,
            confirmed=confirmed,
            member=str(self.member.id),
            review=claims.review if claims else review,
            lock_seen=self.lock_seen,
            **recorded,
        )
        async with Run(request, cluster, on_event) as run:
            yield run

    async def read_inventory(self, *, unlocked: bool = False) -> tuple[str, Inventory]:
        """Return the inventory's namespace and the inventory."""
        async with self.run() as run:
            return run.bundle_id.namespace, await run.read_inventory(when_unlocked=unlocked)

    async def report_failure(self, failure: FlotilError, **fields: Any) -> NoReturn:
        """Write a failure to the status, and raise RequeueError."""
        errors = failure.result.errors if isinstance(failure, RunError) else [failure]
        namespace, named = self._tenant
        unnamed = not (named or self.hub.settings.default_service_account)
        account = service_account_for(namespace, self.member.id, None, None)
        # The server's refusal names the user, whichever error of the engine passes it on.
        if unnamed and account and f":{namespace}:{account}" in errors[0].message:
            remedy = (
                "On a shared cluster a Bundle acts as an account of its own namespace, and this "
                "one names none. Set spec.serviceAccountName, and give system:serviceaccount:"
                f"{namespace}:NAME the rights that the bundle needs on that cluster."
            )
            errors = [TenancyError(errors[0].message, remedy=remedy), *errors[1:]]
        is_bad = isinstance(failure, RunError) and calls_for_rollback(errors)
        await self.writer.failed(errors, content_failed=is_bad, **fields)
        raise RequeueError from None

    def claims(self, **fields: Any) -> ClaimChecker:
        return ClaimChecker(driver=self.driver, is_other_tenant=self._is_other_tenant, **fields)

    def other_member(self, recorded: str) -> Member | None:
        """Find the registration that an inventory names, unless it is this one or is gone."""
        parts = recorded.split("/", 2)
        visible = self.hub.registry.visible(self.bundle.key.namespace)
        found = visible.get(ClusterId(*parts)) if len(parts) == 3 else None
        return self.bundle.view_of(found) if found and found.id != self.member.id else None

    @contextlib.contextmanager
    def measured(self, operation: str) -> Iterator[None]:
        """Record an operation in the metrics, unless it is cancelled."""
        started, cluster = time.monotonic(), str(self.member.id)
        try:
            yield
        except Exception:
            self.hub.metrics.operation(cluster, operation, time.monotonic() - started, True)
            raise
        self.hub.metrics.operation(cluster, operation, time.monotonic() - started, False)

    async def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        text = f"{self.member.id.name}: {message}"
        await self.hub.cache.bundles.record_event(self.bundle.meta, reason, text, warning=warning)

    def _is_other_tenant(self, driver: Driver) -> bool:
        hub, record = self.hub, driver.record
        key = ObjectKey(str(record.get("namespace")), str(record.get("name")))
        return record.get("hub") == hub.identity and key in hub.cache.bundles.items


def _target_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(name := value.get("targetName"), str):
            yield name
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _target_names(item)
