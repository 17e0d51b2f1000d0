"""Use fewer workers while the event loop lags.

Once the process has no CPU to spare, more work at once adds no throughput. It only delays each
step of every run, including repairs, probes and the renewals of locks.
"""

import asyncio
from collections.abc import Callable

_TICK = 0.05
_MAX_LAG = 0.03
_FEWEST = 4


class WorkerLimit:
    """Falls by a quarter at each late tick, and rises by two at each punctual one."""

    def __init__(self, workers: int, on_rise: Callable[[], object]) -> None:
        self.workers = self.value = workers
        self._on_rise = on_rise
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Measure the lag until `stop`, so that an idle process is not woken for it."""
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_TICK, self._tick, loop.time() + _TICK)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def record(self, lag: float) -> None:
        if lag > _MAX_LAG:
            self.value = min(max(self.value * 3 // 4, _FEWEST), self.workers)
        elif self.value < self.workers:
            self.value = min(self.value + 2, self.workers)
            self._on_rise()

    def _tick(self, due: float) -> None:
        self._timer = None
        self.start()
        self.record(asyncio.get_running_loop().time() - due)
