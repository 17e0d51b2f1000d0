"""Share each read of a cluster among all viewers, and tell them when something has changed."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from flotil.errors import FlotilError

_T = TypeVar("_T")
_KEPT = 300.0


@dataclass(frozen=True)
class Reading(Generic[_T]):
    """The last value that was read, its time, and the error of any later attempt."""

    value: _T | None = None
    time: float = 0.0
    error: FlotilError | None = None

    def result(self) -> _T:
        if self.error:
            raise self.error.with_traceback(None)
        assert self.value is not None
        return self.value


class SharedReads(Generic[_T]):
    """Reads each key at most once in `seconds`. Callers check the viewer's rights before asking."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._done: dict[Hashable, tuple[float, Reading[_T]]] = {}
        self._running: dict[Hashable, asyncio.Task[Reading[_T]]] = {}

    async def get(self, key: Hashable, read: Callable[[], Coroutine[Any, Any, _T]]) -> Reading[_T]:
        now = time.monotonic()
        ended, last = self._done.get(key, (None, Reading()))
        if ended is not None and now - ended < self._seconds:
            return last
        if key not in self._running:
            self._done = {k: v for k, v in self._done.items() if now - v[0] < _KEPT or k == key}
            self._running[key] = asyncio.create_task(self._read(key, read, last))
        # A viewer who leaves must not cancel the read that others wait for.
        return await asyncio.shield(self._running[key])

    async def aclose(self) -> None:
        for task in (tasks := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(
        self, key: Hashable, read: Callable[[], Coroutine[Any, Any, _T]], last: Reading[_T]
    ) -> Reading[_T]:
        try:
            reading = Reading(await read(), time.time())
        except FlotilError as error:
            reading = Reading(last.value, last.time, error)
        finally:
            del self._running[key]
        self._done[key] = time.monotonic(), reading
        return reading


class Signal:
    """Counts changes, and wakes those who wait for the next one."""

    def __init__(self) -> None:
        self.count = 0
        self._event = asyncio.Event()

    def send(self, *_: object) -> None:
        self.count += 1
        self._event.set()
        self._event.clear()

    async def wait(self, seen: int, timeout: float) -> None:
        """Return once the count differs from `seen`, or after the timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.count == seen:
                    await self._event.wait()
