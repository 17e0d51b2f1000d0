"""Renew the Leases in a thread of their own, so that no amount of other work can delay that."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Self

from flotil.controller.runtime.sharding import LeaseTiming, Sharding, new_identity, owner_of
from flotil.kube import Client, Config, Timeouts

# A replica whose event loop has been stuck for this many Lease durations lets its Leases expire.
_STUCK_AFTER = 8


class ShardingThread:
    """Gives the event loop that opens it a view of a `Sharding`, and calls its handlers there.

    The view gains a right only when the handlers are told, but loses it as soon as the thread does.
    """

    def __init__(
        self, config: Config, timeouts: Timeouts, namespace: str, timing: LeaseTiming
    ) -> None:
        self.identity = new_identity()
        self.on_change: list[Callable[[], object]] = []
        self.on_overdue: list[Callable[[], object]] = []
        self.losses = 0
        """How often this replica's Lease was not renewed in time."""
        self._client, self._timing = Client(config, timeouts=timeouts), timing
        self._sharding = Sharding(self._client, namespace, timing, self.identity, self._is_alive)
        self._replicas, self._leads = frozenset[str](), False
        self._joined, self._leave, self._left = (
            concurrent.futures.Future[None]() for _ in range(3)
        )
        self._alive_at = time.monotonic()

    @property
    def replicas(self) -> frozenset[str]:
        """The live replicas. The set is empty once this replica's Lease may have expired."""
        return self._replicas if self._sharding.replicas else frozenset()

    @property
    def is_leader(self) -> bool:
        return self._leads and self._sharding.is_leader

    def owns(self, key: str) -> bool:
        replicas = self.replicas
        return bool(replicas) and owner_of(key, replicas) == self.identity

    def would_inherit(self, key: str) -> bool:
        return self._sharding.would_inherit(key)

    async def __aenter__(self) -> Self:
        self._loop = loop = asyncio.get_running_loop()
        sharding, call = self._sharding, loop.call_soon_threadsafe
        # Every state is passed on, so that a loop which was busy still learns of a short lapse.
        sharding.on_change.append(lambda: call(self._update, sharding.replicas, sharding.is_leader))
        sharding.on_overdue.append(lambda: call(self._tell, self.on_overdue))
        self._beat()
        threading.Thread(target=self._run, name="leases", daemon=True).start()
        try:
            await asyncio.shield(asyncio.wrap_future(self._joined))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._heartbeat.cancel()
        self._leave.set_result(None)
        await asyncio.shield(asyncio.wrap_future(self._left))

    def _run(self) -> None:
        try:
            asyncio.run(self._hold())
        except Exception as error:
            (self._left if self._joined.done() else self._joined).set_exception(error)
        finally:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self._left.set_result(None)

    async def _hold(self) -> None:
        async with self._client, self._sharding:
            self._joined.set_result(None)
            await asyncio.wrap_future(self._leave)

    def _update(self, replicas: frozenset[str], leads: bool) -> None:
        self.losses += bool(self._replicas) and not replicas and not self._leave.done()
        self._replicas, self._leads = replicas, leads
        self._tell(self.on_change)

    def _tell(self, handlers: list[Callable[[], object]]) -> None:
        for handler in handlers:
            handler()

    def _beat(self) -> None:
        self._alive_at = time.monotonic()
        self._heartbeat = self._loop.call_later(self._timing.renew, self._beat)

    def _is_alive(self) -> bool:
        return time.monotonic() - self._alive_at < _STUCK_AFTER * self._timing.lease
