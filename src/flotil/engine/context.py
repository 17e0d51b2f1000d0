"""The state that all steps of one run share: its client, deadline, report and watches."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.inventory.lock import InventoryLock
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.model.cluster import Cluster
from flotil.engine.model.errors import BundleError, DeadlineError, WaitTimeoutError
from flotil.engine.model.events import Event
from flotil.engine.model.names import check_bundle_name, check_namespace
from flotil.engine.model.rendered import Rendered
from flotil.engine.ownership.owner_labels import BundleId
from flotil.engine.read_only import ReadOnlyCheck
from flotil.engine.report import RunReporter
from flotil.engine.request import Request, Verb
from flotil.engine.wait.tracker import ObjectTracker
from flotil.errors import InputError, RunOption
from flotil.manifests import ObjectRef
from flotil.spec import BundleSpec


class RunContext:
    """The context of one run. Its deadline counts from the moment that it is made."""

    def __init__(
        self, request: Request, cluster: Cluster, on_event: Callable[[Event], object] | None = None
    ) -> None:
        self.request = request
        self.options = request.options.with_defaults(request.spec)
        self.verb = request.verb
        """DESTROY becomes RELEASE if the inventory turns out to have the policy `orphan`."""
        self.spec = request.spec
        self.bundle_id = _bundle_id(request, cluster)
        others = (text.rpartition("/") for text in self.options.adopt_from)
        keys = (_checked(name, where or self.bundle_id.namespace).key for where, _, name in others)
        self.previous_owners = frozenset(keys) - {self.bundle_id.key}
        """The keys of the bundles that objects may be taken from."""
        self.givers: dict[ObjectRef, tuple[BundleId, ...]] = {}
        """For each object that is handed over to this bundle, the bundles that give it up."""
        self.released: dict[ObjectRef, str] = {}
        """In a rollback, the UID of each protected object that an earlier apply released."""
        self.rendered = Rendered()

        self.connection = cluster
        self.client = cluster._client
        self.cluster = cluster.name
        self.concurrency = cluster._concurrency
        self.store = InventoryStore(self.client, self.bundle_id)
        self.tracker = ObjectTracker(self.client, self.bundle_id.key)
        self.report = RunReporter(cluster.name, self.bundle_id, on_event)
        self.masker = self.report.masker
        self.account = ReadOnlyCheck(self.client, self.bundle_id.namespace, self.report)

        self.deadline = asyncio.get_running_loop().time() + self.timeout
        self.phase = "reading the cluster"
        """What the run is doing. It finishes the sentence "timed out while ..."."""
        self.queued_behind: str | None = None
        """Who holds the lock that this run is waiting for."""
        self.refusals: list[BundleError] = []
        """Reasons not to write that were found before planning. A preview shows them."""
        self.lock: InventoryLock | None = None
        self._slots = asyncio.Semaphore(self.concurrency)
        self._unanswered: list[ObjectRef] = []
        self._primary = self
        self._others: dict[str, RunContext] = {}
        self._opened = contextlib.AsyncExitStack()

    @property
    def timeout(self) -> float:
        assert self.options.timeout is not None
        return self.options.timeout

    @property
    def is_namespace_scoped(self) -> bool:
        """Whether the bundle may touch only its own namespace."""
        return self.spec.scope == "namespace"

    def previous_owners_of(self, ref: ObjectRef) -> frozenset[str]:
        """Return the keys of the bundles that this object may be taken from."""
        return self.previous_owners.union(giver.key for giver in self.givers.get(ref, ()))

    def releases(self, entry: InventoryEntry) -> bool:
        """Whether the caller asked to have this object released instead of deleted."""
        keeps_adopted = self.verb.removes and self.options.keep_adopted
        return self.verb is Verb.RELEASE or (keeps_adopted and entry.adopted)

    def use(self, rendered: Rendered) -> None:
        """Set the manifests to apply, and start masking their secrets."""
        if rendered.spec:
            self._use_stored_spec(rendered.spec, is_rollback=bool(rendered.rollback))
        self.rendered = rendered
        self.masker.add(rendered.secrets)
        for warning in rendered.warnings:
            self.report.warn(warning)

    def _use_stored_spec(self, spec: BundleSpec, *, is_rollback: bool) -> None:
        """Go by a stored revision's settings. A rollback adopts nothing and deletes no data."""
        self.spec, options = spec, self.request.options.with_defaults(spec)
        if is_rollback:
            self.previous_owners = frozenset()
            options = replace(
                options, adopt=False, adopt_from=(), prune_first=(), delete_data=False
            )
        self.deadline += (options.timeout or 0) - self.timeout
        self.options = options

    async def for_context(self, context: str | None) -> "RunContext":
        """Return this run as it acts on another kubeconfig context, under one lock and deadline."""
        if context is None or context == self.cluster:
            return self
        if context not in self._others:
            cluster = await self._opened.enter_async_context(self.connection._sibling(context))
            other = self._others[context] = copy.copy(self)
            other.client, other.cluster = cluster._client, cluster.name
            other.tracker = ObjectTracker(other.client, self.bundle_id.key)
            other.report = self.report.for_cluster(cluster.name)
        return self._others[context]

    @property
    def cluster_runs(self) -> list["RunContext"]:
        """This run on its own cluster, and on each other one that it has used."""
        return [self, *self._others.values()]

    @property
    def other_cluster(self) -> str:
        """The cluster's name, or an empty string for the cluster that holds the inventory."""
        return "" if self._primary is self else self.cluster

    async def aclose(self) -> None:
        for each in self.cluster_runs:
            await each.tracker.aclose()
        await self._opened.aclose()

    @contextlib.asynccontextmanager
    async def in_time(self, phase: str = "") -> AsyncIterator[None]:
        """End the block with DeadlineError at the run's deadline, and mask any error it raises."""
        try:
            async with asyncio.timeout_at(self.deadline) as limit:
                with self.masker.masking_errors():
                    yield
        except TimeoutError:
            if not limit.expired():
                raise
            phase = self.masker.mask(phase or self.phase)
            message = f"timed out after {self.timeout:g}s while {phase}"
            if refs := self._unanswered:
                more = f" and {len(refs) - 1} more" if len(refs) > 1 else ""
                message += f", with no answer about {refs[0]}{more}"
            raise DeadlineError(
                self.cluster,
                message,
                remedy=RunOption.TIMEOUT.suggest(
                    "Run it again, or raise {name}.", hub="Raise {name}."
                ),
                retryable=True,
            ) from None

    @contextlib.asynccontextmanager
    async def waiting(self, ref: ObjectRef | None = None) -> AsyncIterator[None]:
        """End one wait at the wait timeout, with WaitTimeoutError or else DeadlineError.

        The error quotes what the object's status, or else the run's phase, last said.
        """
        seconds = self.options.wait_timeout
        try:
            async with asyncio.timeout(seconds) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            remedy = RunOption.WAIT_TIMEOUT.suggest(
                f"If it needs over {seconds:g}s, raise {{name}}."
            )
            if ref is None:
                message = f"timed out after {seconds:g}s while {self.phase}"
                raise DeadlineError(self.cluster, message, remedy=remedy, retryable=True) from None
            status = self.report.statuses.get(ref)
            detail = (status and status.message) or "its state was not seen"
            raise WaitTimeoutError(
                self.cluster, ref, detail, remedy=remedy, retryable=True
            ) from None

    @contextlib.asynccontextmanager
    async def writing(self, ref: ObjectRef | None = None) -> AsyncIterator[None]:
        """Wrap a write, so that it waits for a free slot and is not sent once the lock is lost."""
        async with self._slots:
            if self._primary.lock is not None:
                self._primary.lock.check()
            try:
                yield
            except asyncio.CancelledError:
                self._unanswered += [ref] if ref else []
                raise


def _bundle_id(request: Request, cluster: Cluster) -> BundleId:
    given = request.namespace
    own = None if isinstance(request.bundle, str) else request.bundle.namespace
    if own and given and own != given:
        raise InputError(
            f"bundle {request.name} has the namespace {own!r}, but {given!r} was given"
        )
    return _checked(request.name, next(n for n in (own, given, cluster.namespace) if n is not None))


def _checked(name: str, namespace: str) -> BundleId:
    check_bundle_name(name)
    check_namespace(namespace)
    return BundleId(name, namespace)
