"""Probe each unreachable member, so that its targets need not wait out their back-off."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from flotil.controller.hub import HubContext
from flotil.controller.runtime.informer import ObjectKey
from flotil.errors import FlotilError
from flotil.fleet.registry.member import ClusterId
from flotil.kube import UnreachableError

# The pause between probes is a twentieth of the outage so far, within these limits.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
# A probe that is answered after this long has waited for the member's return.
_SLOW_ANSWER = 2.0


class OutageProber:
    def __init__(self, hub: HubContext) -> None:
        self._hub = hub
        self._waiting: dict[ClusterId, dict[ObjectKey, Callable[[], object]]] = {}
        self._tasks: dict[ClusterId, asyncio.Task[None]] = {}
        self._answering: set[ClusterId] = set()
        self._unfinished: set[asyncio.Task[None]] = set()

    def is_answering(self, cluster: ClusterId) -> bool:
        """Whether a member that has unreachable targets has answered its last probe."""
        return cluster in self._answering

    def add(self, cluster: ClusterId, target: ObjectKey, retry: Callable[[], object]) -> None:
        """Call `retry` whenever the member returns, until `discard`."""
        self._waiting.setdefault(cluster, {})[target] = retry
        if cluster not in self._tasks:
            task = self._tasks[cluster] = asyncio.create_task(self._keep_probing(cluster))
            self._unfinished.add(task)
            task.add_done_callback(self._unfinished.discard)
            self._hub.metrics.unreachable(str(cluster), True)

    def discard(self, cluster: ClusterId, target: ObjectKey) -> None:
        waiting = self._waiting.get(cluster, {})
        if waiting.pop(target, None) and not waiting:
            del self._waiting[cluster]
            self._answering.discard(cluster)
            self._tasks.pop(cluster).cancel()
            self._hub.metrics.unreachable(str(cluster), False)

    async def aclose(self) -> None:
        for task in self._unfinished:
            task.cancel()
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    async def _keep_probing(self, cluster: ClusterId) -> None:
        """Retry only after a return, since a member may answer probes and fail other requests."""
        since, was_down = time.monotonic(), False
        while True:
            asked = time.monotonic()
            if not await self._answers(cluster):
                self._answering.discard(cluster)
                was_down = True
            else:
                self._answering.add(cluster)
                if was_down or time.monotonic() - asked > _SLOW_ANSWER:
                    since, was_down = time.monotonic(), False
                    self._retry(cluster)
            pause = (time.monotonic() - since) / 20
            await asyncio.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    async def _answers(self, cluster: ClusterId) -> bool:
        if (found := self._hub.resolve(next(iter(self._waiting[cluster])))) is None:
            return False
        bundle, _, member = found
        tenant = bundle.key.namespace, bundle.spec.service_account_name
        with contextlib.suppress(FlotilError):  # A refusal is an answer too.
            try:
                async with self._hub.connections.borrow(member, *tenant) as connection:
                    await connection.client.probe()
            except UnreachableError:
                return False
        return True

    def _retry(self, cluster: ClusterId) -> None:
        self._hub.connections.retry_watches(cluster)
        for retry in list(self._waiting[cluster].values()):
            retry()
