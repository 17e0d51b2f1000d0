"""Share a replica's workers among tenants and clusters, and let repairs go first.

A key has at most one request running and one waiting. Repairs have workers of their own. A free
worker goes to the tenant that has the fewest, and there to the most urgent request of the group
that has the fewest. Tenants and groups that have equally many take turns.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self, TypeAlias

from flotil.controller.runtime.load import WorkerLimit

# However many changes a tenant has waiting, one of this many starts is for a routine check.
_ROUTINE_SHARE = 8


class Priority(IntEnum):
    """The classes of work, with the most urgent first."""

    REPAIR = 0
    """A repair of drift, or a rollback."""
    CHANGE = 1
    ROUTINE = 2
    """A check that is expected to find nothing, as at the interval or after a restart."""


@dataclass(eq=False, slots=True, kw_only=True)
class QueueItem:
    key: Hashable
    run: Callable[[], Coroutine[Any, Any, None]]
    tenant: str = ""
    group: Hashable = None
    """The requests of a group, such as those for one cluster, never take every worker."""
    priority: Priority = Priority.CHANGE
    since: float = field(default_factory=time.monotonic)


_Groups: TypeAlias = dict[Hashable, dict[Hashable, QueueItem]]


@dataclass(slots=True)
class _Tenant:
    waiting: dict[Priority, _Groups] = field(default_factory=dict)
    starts: int = 0


class _WorkerPool:
    """The requests that could start now, and those that occupy a worker."""

    def __init__(self) -> None:
        self.held: dict[Hashable, QueueItem] = {}
        self._tenants: dict[str, _Tenant] = {}

    def add(self, item: QueueItem) -> None:
        groups = self._tenants.setdefault(item.tenant, _Tenant()).waiting
        groups.setdefault(item.priority, {}).setdefault(item.group, {})[item.key] = item

    def remove(self, item: QueueItem) -> None:
        """Remove a request, and let its tenant and its group go last."""
        tenant = self._tenants.pop(item.tenant)
        groups = tenant.waiting[item.priority]
        items = groups.pop(item.group)
        del items[item.key]
        if items:
            groups[item.group] = items
        elif not groups:
            del tenant.waiting[item.priority]
        if tenant.waiting:
            self._tenants[item.tenant] = tenant

    def take(self, limit: int, workers: int) -> QueueItem | None:
        """Give a worker to the next request. `limit` is how many of the `workers` may be used."""
        if not self._tenants or len(self.held) >= workers:
            return None
        by_tenant = Counter(item.tenant for item in self.held.values())
        by_group, most = Counter(item.group for item in self.held.values()), max(limit - 1, 1)
        # A group that is stuck with more workers from before the limit fell must not block others.
        if sum(min(count, most) for count in by_group.values()) >= limit:
            return None
        for name in sorted(self._tenants, key=by_tenant.__getitem__):
            tenant = self._tenants[name]
            routine_first = tenant.starts % _ROUTINE_SHARE == _ROUTINE_SHARE - 1
            for priority in sorted(tenant.waiting, reverse=routine_first):
                groups = tenant.waiting[priority]
                group = _least_busy(groups, by_group)
                if by_group[group] < most:
                    item = next(iter(groups[group].values()))
                    tenant.starts += 1
                    self.remove(item)
                    self.held[item.key] = item
                    return item
        return None


def _least_busy(groups: _Groups, busy: Counter[Hashable]) -> Hashable:
    for group in groups:
        if group not in busy:
            return group
    return min(groups, key=busy.__getitem__)


class PriorityQueue:
    """Open it with `async with`. Leaving the block cancels the running requests and awaits them."""

    def __init__(
        self, workers: int, on_start: Callable[[Priority, float], object] = lambda *_: None
    ) -> None:
        """`on_start` gets the priority of each request, and the seconds that it has waited."""
        self.limit = WorkerLimit(workers, self._dispatch)
        self._on_start = on_start
        self._repairs, self._others = _WorkerPool(), _WorkerPool()
        self._waiting: dict[Hashable, QueueItem] = {}
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._will_dispatch = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for key in (*self._waiting, *self._running):
            self.cancel(key)
        self.limit.stop()
        if self._running:
            await asyncio.wait(self._running.values())

    @property
    def running(self) -> int:
        """The number of running requests, including those that have released their worker."""
        return len(self._running)

    def depth(self, priority: Priority) -> int:
        return sum(item.priority is priority for item in self._waiting.values())

    def longest_wait(self, priority: Priority) -> float:
        """Return the seconds for which the oldest request has waited for a worker."""
        now, waiting = time.monotonic(), self._waiting.values()
        ready = (item for item in waiting if item.key not in self._running)
        return max((now - item.since for item in ready if item.priority is priority), default=0)

    def submit(self, item: QueueItem) -> None:
        """Queue a request, unless its key has one waiting that is at least as urgent."""
        if old := self._waiting.get(item.key):
            if old.priority <= item.priority:
                return
            self._withdraw(item.key)
        self._waiting[item.key] = item
        if item.key not in self._running:
            self._pool_of(item).add(item)
        # The start is deferred, so that requests which are made together are ordered together.
        if not self._will_dispatch:
            self._will_dispatch = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def cancel(self, key: Hashable) -> None:
        """Drop the key's waiting request, and cancel its running one."""
        self._withdraw(key)
        # A second cancellation would cut short the request's own cleaning up.
        if (task := self._running.get(key)) and not task.cancelling():
            task.cancel()

    def release_worker(self, key: Hashable) -> None:
        """Let the key's running request continue without occupying a worker."""
        self._repairs.held.pop(key, None)
        self._others.held.pop(key, None)
        self._dispatch()

    def _pool_of(self, item: QueueItem) -> _WorkerPool:
        return self._repairs if item.priority is Priority.REPAIR else self._others

    def _withdraw(self, key: Hashable) -> None:
        if (item := self._waiting.pop(key, None)) and key not in self._running:
            self._pool_of(item).remove(item)

    def _dispatch(self) -> None:
        self._will_dispatch = False
        for pool in (self._repairs, self._others):
            while item := pool.take(self.limit.value, self.limit.workers):
                self._start(item)
        if self._repairs.held or self._others.held:
            self.limit.start()
        else:
            self.limit.stop()

    def _start(self, item: QueueItem) -> None:
        key = item.key
        del self._waiting[key]
        self._on_start(item.priority, time.monotonic() - item.since)

        # This is a callback, because a task that is cancelled before it starts runs no `finally`.
        def finish(_: object) -> None:
            del self._running[key]
            if following := self._waiting.get(key):
                following.since = time.monotonic()
                self._pool_of(following).add(following)
            self.release_worker(key)

        self._running[key] = asyncio.create_task(item.run())
        self._running[key].add_done_callback(finish)
