"""Reconcile keys on a work queue: on request, after a delay, and again after a failure."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from flotil.controller.runtime.queue import Priority, PriorityQueue, QueueItem
from flotil.errors import FlotilError
from flotil.kube import ApiError, is_conflict

K = TypeVar("K", bound=Hashable)
ReconcileFunc: TypeAlias = Callable[[K], Awaitable[float | None]]

_log = logging.getLogger(__name__)
_MIN_HOLD, _MAX_HOLD = 5.0, 20.0  # A slow reconcile keeps its worker for this many seconds.
# This is shorter than the time between a lock's renewals, which are writes too.
_IDLE_AFTER = 2.5
# Reconciles that say they are waiting lose their worker at once, up to this many for each worker.
_WAITING_PER_WORKER = 4


class RequeueError(Exception):
    """Asks for a retry with back-off. The failure is already in the object's status."""


def _namespace_of(key: object) -> str:
    return getattr(key, "namespace", "")


class Controller(Generic[K]):
    """Calls `reconcile`, which returns the seconds after which to requeue the key, or None.

    A key's `namespace` is its tenant. Keys with the same `group_of`, such as those of one cluster,
    take turns with other groups. `written_at` returns the monotonic time of the last write to a
    key's cluster. `requeue_priority` is for the reconcile that follows a successful one.
    """

    def __init__(
        self,
        queue: PriorityQueue,
        feature: str,
        reconcile: ReconcileFunc[K],
        retry_delay: Callable[[int, bool], float],
        group_of: Callable[[K], Hashable] = _namespace_of,
        written_at: Callable[[K], float] = lambda _: -math.inf,
        requeue_priority: Priority = Priority.CHANGE,
    ) -> None:
        self._queue, self._feature, self._group_of = queue, feature, group_of
        self._reconcile, self._retry_delay, self._written_at = reconcile, retry_delay, written_at
        self._requeue_priority = requeue_priority
        self._timers: dict[K, tuple[asyncio.TimerHandle, Priority]] = {}
        self._failures: Counter[K] = Counter()
        self._closed = False

    def enqueue(self, key: K, after: float = 0.0, priority: Priority = Priority.CHANGE) -> None:
        """Reconcile within `after` seconds, but never while the key is being reconciled."""
        if self._closed:
            return
        loop = asyncio.get_running_loop()
        when = loop.time() + after
        if key in self._timers:
            timer, earlier = self._timers[key]
            priority = min(priority, earlier)
            if timer.when() <= when:
                self._timers[key] = timer, priority
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self._submit, key), priority

    def forget(self, key: K) -> None:
        """Cancel the key's running or queued reconcile, and reset its back-off."""
        if key in self._timers:
            self._timers.pop(key)[0].cancel()
        self._failures.pop(key, None)
        self._queue.cancel((self._feature, key))

    def restart(self, key: K, priority: Priority = Priority.CHANGE) -> None:
        self.forget(key)
        self.enqueue(key, priority=priority)

    def release_worker(self, key: K) -> None:
        """Let the key's running reconcile continue without occupying a worker."""
        self._queue.release_worker((self._feature, key))

    def waiting(self, key: K) -> None:
        """Note that the key's reconcile now waits for something, such as a workload's Pods."""
        if self._queue.running < _WAITING_PER_WORKER * self._queue.limit.value:
            self.release_worker(key)

    def close(self) -> None:
        """Start no more reconciles. Closing the queue cancels the running ones."""
        self._closed = True
        for timer, _ in self._timers.values():
            timer.cancel()

    def _submit(self, key: K) -> None:
        item = QueueItem(
            key=(self._feature, key),
            run=partial(self._run, key),
            tenant=_namespace_of(key),
            group=self._group_of(key),
            priority=self._timers.pop(key)[1],
        )
        self._queue.submit(item)

    async def _release_worker_when_idle(self, key: K) -> None:
        """Release the worker of a slow reconcile that writes nothing, since it is only waiting.

        One that still writes keeps its worker longer, because load may be why it is slow.
        """
        latest = time.monotonic() + _MAX_HOLD
        await asyncio.sleep(_MIN_HOLD)
        while (left := min(self._written_at(key) + _IDLE_AFTER, latest) - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self.release_worker(key)

    async def _run(self, key: K) -> None:
        releasing = asyncio.create_task(self._release_worker_when_idle(key))
        priority = self._requeue_priority
        try:
            requeue_after = await self._reconcile(key)
            self._failures.pop(key, None)
        except Exception as error:
            self._failures[key] += 1
            priority = Priority.CHANGE
            conflict = isinstance(error, ApiError) and is_conflict(error)
            requeue_after = self._retry_delay(self._failures[key], conflict)
            if not isinstance(error, FlotilError | RequeueError):
                _log.error("unexpected error in %s %s", self._feature, key, exc_info=error)
            elif isinstance(error, FlotilError) and not conflict:
                _log.warning("cannot reconcile %s %s: %s", self._feature, key, error)
        finally:
            releasing.cancel()
        if requeue_after is not None:
            self.enqueue(key, requeue_after, priority)
