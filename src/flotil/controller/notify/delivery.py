"""Send what waits in a resource's status, in order, and remove it from there once it has arrived.

Each destination has its own task, outside the work queues, so a dead one delays nothing else. A
message is sent twice only if its receipt is lost, and it has the same ID then.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Hashable
from functools import partial

from msgspec.structs import replace
from prometheus_client import Counter

from flotil.controller.bundle.resources import BundleResource
from flotil.controller.hub import HubContext
from flotil.controller.notify import subjects
from flotil.controller.notify.subjects import Subject, SubjectKey
from flotil.controller.runtime.conditions import describe_error, internal_error
from flotil.errors import ClusterError, InputError
from flotil.notify.apprise_service import AppriseService
from flotil.notify.commit_status import GitServer
from flotil.notify.destination import Destination, read_destination, send
from flotil.notify.errors import DeliveryError, RejectedError
from flotil.notify.repositories import Repository, parse_repository
from flotil.notify.subscriptions import Subscription
from flotil.spec.notify_status import CommitStatus, DestinationStatus, Message
from flotil.util.backoff import retry

_log = logging.getLogger(__name__)

_PER_DESTINATION, _PROCESSES_PER_TENANT, _PROCESSES = 4, 2, 6
_LONGEST_WAIT = 3600.0
_GRACE = 5.0
"""At shutdown, a request that is under way gets this long to finish and be recorded."""


class Deliveries:
    def __init__(self, hub: HubContext) -> None:
        self._hub = hub
        self._tasks: dict[tuple[SubjectKey, str], asyncio.Task[None]] = {}
        self._woken: dict[tuple[SubjectKey, str], asyncio.Event] = {}
        self._sending: set[asyncio.Task[None] | None] = set()
        self._limits = weakref.WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._closed = False
        self._attempts = Counter(
            "flotil_notifications",
            "Attempts to send a message or to set a commit status.",
            ["result"],
            registry=hub.metrics.registry,
        )
        for result in ("sent", "failed"):
            self._attempts.labels(result)

    def start(self, key: SubjectKey, id: str, *, now: bool) -> None:
        """Check the destination and send what waits. With `now`, cut a back-off short."""
        if (key, id) not in self._tasks and not self._closed:
            self._woken[key, id] = asyncio.Event()
            self._tasks[key, id] = asyncio.create_task(self._run(key, id))
        elif now and (key, id) in self._woken:
            self._woken[key, id].set()

    async def aclose(self) -> None:
        self._closed, tasks = True, list(self._tasks.values())
        try:
            if sending := [each for each in tasks if each in self._sending]:
                await asyncio.wait(sending, timeout=_GRACE)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def _may_send(self) -> bool:
        return self._hub.sharding.is_leader and not self._closed

    async def _run(self, key: SubjectKey, id: str) -> None:
        woken, failures = self._woken[key, id], 0
        try:
            while self._may_send:
                woken.clear()
                try:
                    await self._attempt(key, id)
                    error, failures = None, 0
                except Exception as caught:
                    error, failures = caught, failures + 1
                    await self._report(key, id, caught)
                found = self._find(key, id)
                is_due = found and (_next_item(found[2]) or isinstance(error, ClusterError))
                if not (is_due or woken.is_set()):
                    return
                if error:
                    asked = error.retry_after if isinstance(error, DeliveryError) else 0
                    delay = max(self._hub.settings.timing.retry_delay(failures), asked)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), min(delay, _LONGEST_WAIT))
        finally:
            del self._tasks[key, id], self._woken[key, id]

    def _find(
        self, key: SubjectKey, id: str
    ) -> tuple[Subject, Subscription, DestinationStatus] | None:
        subject: Subject | None = subjects.client_for(self._hub, key).items.get(key.key)
        subscription = subject and subjects.subscriptions_of(self._hub, subject).get(id)
        if not (subject and subscription):
            return None
        entries = (each for each in subject.status.notifications if each.id == id)
        return next(((subject, subscription, each) for each in entries), None)

    async def _attempt(self, key: SubjectKey, id: str) -> None:
        if (found := self._find(key, id)) is None:
            return
        hub, (subject, subscription, _) = self._hub, found
        reader = subjects.reader_for(hub, subject, subscription)
        destination = await read_destination(reader, subscription, hub.access)
        if isinstance(destination, GitServer):
            destination.check_has_any(self._repositories(subject, subscription))
        async with self._turn(key, subscription, destination):
            # The last leader may have sent it since the cache was updated.
            await subjects.client_for(hub, key).refresh(key.key)
            if not ((found := self._find(key, id)) and self._may_send):
                return
            if item := _next_item(found[2]):
                await self._deliver(key, id, destination, item)
                return
            if not isinstance(destination, GitServer):
                await destination.check()
        await subjects.update_entry(hub, key, id, lambda entry: replace(entry, error=""))

    async def _deliver(
        self, key: SubjectKey, id: str, destination: Destination, item: Message | CommitStatus
    ) -> None:
        def without(entry: DestinationStatus) -> DestinationStatus:
            messages = tuple(each for each in entry.messages if each != item)
            unsent = tuple(each for each in entry.unsent if each != item)
            return replace(entry, messages=messages, unsent=unsent, error=error)

        self._sending.add(task := asyncio.current_task())
        error, result = "", "failed"
        try:
            try:
                await send(destination, item)
                result = "sent"
            except RejectedError as rejection:
                error = f"{rejection.message}, so one notification was dropped"
                await self._report(key, id, InputError(error))
            finally:
                self._attempts.labels(result).inc()
            record = partial(subjects.update_entry, self._hub, key, id, without)
            await retry(record, ClusterError, lambda _: True, first=0.1, longest=30)
        finally:
            self._sending.discard(task)

    async def _report(self, key: SubjectKey, id: str, error: Exception) -> None:
        if isinstance(error, ClusterError):
            _log.debug("cannot notify for %s: %s", key, error)
            return
        if isinstance(error, InputError):
            text = describe_error(error)
        else:
            text = internal_error(error)[1]
            _log.error("unexpected error in a notification for %s", key, exc_info=error)
        if (found := self._find(key, id)) and found[2].error != text:
            client = subjects.client_for(self._hub, key)
            with contextlib.suppress(ClusterError):
                await client.record_event(found[0].meta, "NotifyFailed", text, warning=True)
                await subjects.update_entry(self._hub, key, id, lambda e: replace(e, error=text))

    def _repositories(self, subject: Subject, subscription: Subscription) -> list[Repository]:
        if isinstance(subject, BundleResource):
            sources = list(subject.spec.sources)
        else:
            bundles = self._hub.cache.by_project.get(subject.key)
            named = [each for each in bundles if each.key.name in subscription.events]
            sources = (
                [] if subscription.is_for_project else [s for b in named for s in b.spec.sources]
            )
            links = (each.project.source for each in bundles if each.project)
            sources += [each.as_source() for each in (subject.spec.source, *links) if each]
        return list(filter(None, (parse_repository(each.git.url) for each in sources if each.git)))

    @contextlib.asynccontextmanager
    async def _turn(
        self, key: SubjectKey, subscription: Subscription, destination: Destination
    ) -> AsyncIterator[None]:
        """Limit the requests to one destination, and the processes that Apprise takes."""
        limits: dict[Hashable, int] = {(key.namespace, subscription.secret): _PER_DESTINATION}
        if isinstance(destination, AppriseService):
            limits = dict.fromkeys(limits, 1) | {
                key.namespace: _PROCESSES_PER_TENANT,
                (): _PROCESSES,
            }
        async with contextlib.AsyncExitStack() as stack:
            for name, limit in limits.items():
                await stack.enter_async_context(
                    self._limits.setdefault((name, limit), asyncio.Semaphore(limit))
                )
            yield


def _next_item(entry: DestinationStatus) -> Message | CommitStatus | None:
    waiting: list[Message | CommitStatus] = [*entry.messages, *entry.unsent]
    return waiting[0] if waiting else None
