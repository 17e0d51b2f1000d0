"""A lock that lets one run at a time change a stored record.

The lock is an annotation on the record's parent ConfigMap. As in client-go's leader election, no
two clocks are compared. A waiter takes over a lock that it has seen unchanged for `EXPIRY` seconds,
and a holder stops when it has failed to renew for `HOLD` seconds, which is shorter.

A process knows when its own runs last tried to write their locks. So it need not observe a lock
that one of them left behind during an outage, and takes it `EXPIRY` seconds after that attempt.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, NamedTuple

import msgspec

from flotil.errors import ClusterError, FlotilError
from flotil.kube.record_store import ContendedError, RecordStore, RecordT
from flotil.manifests import Json

EXPIRY = 20.0
HOLD = 15.0
RENEW = 3.0
POLL = 0.5

_MAX_REMEMBERED = 10_000
_last_attempts: dict[str, float] = {}
"""When this process last began a write of each lock that it has not freed, by the lock's ID."""


class ObservedLock(NamedTuple):
    """A lock's value, and when this process first saw it, on the monotonic clock."""

    lock: str
    since: float


def lock_holder(lock: str) -> str:
    try:
        return str(msgspec.json.decode(lock)["holder"])
    except (KeyError, RecursionError, TypeError, ValueError):
        return "an unknown run"


def _is_left_behind(lock: str) -> bool:
    try:
        return time.monotonic() - _last_attempts[msgspec.json.decode(lock)["id"]] >= EXPIRY
    except (KeyError, RecursionError, TypeError, ValueError):
        return False


async def read_when_unlocked(
    store: RecordStore[RecordT], on_held: Callable[[str], None], earlier: ObservedLock | None = None
) -> RecordT:
    """Read the record once its lock is free or has expired. `on_held` gets the holder's name."""
    seen, since = None, 0.0
    while True:
        record = await store.read()
        if record.lock is None or _is_left_behind(record.lock):
            return record
        if record.lock != seen:
            seen = record.lock
            since = earlier.since if earlier and earlier.lock == seen else time.monotonic()
            on_held(lock_holder(record.lock))
        elif time.monotonic() - since >= EXPIRY:
            return record
        await asyncio.sleep(POLL)


class RecordLock(Generic[RecordT]):
    """One run's lock on a record. The run makes every write to the record through it.

    Each `write` callback gets the stored record and the lock value to store with it. The methods
    raise ContendedError if another run has the lock. `check` and `held` raise `lost_error()`.
    """

    def __init__(
        self, store: RecordStore[RecordT], base: RecordT, lost_error: Callable[[], FlotilError]
    ) -> None:
        self.stored = base
        self._store, self._lost_error = store, lost_error
        self._id = secrets.token_hex(8)
        self._renewals = 0
        self._renewed_at = (0.0, 0.0)
        self._lost = False
        self._writing = asyncio.Lock()
        self._renewer: asyncio.Task[None] | None = None

    async def take(self, write: Callable[[RecordT, str], Awaitable[RecordT]]) -> None:
        """Take the lock with one write, which fails if the record changed after it was read."""
        started = time.monotonic(), time.time()
        _last_attempts[self._id] = started[0]
        if len(_last_attempts) > _MAX_REMEMBERED:
            _last_attempts.pop(next(iter(_last_attempts)), None)
        self.stored = await write(self.stored, self._next_value())
        self._renewed_at, self._lost = started, False

    async def update(self, write: Callable[[RecordT, str], Awaitable[RecordT]]) -> None:
        """Write the record and renew the lock."""
        async with self._writing:
            await self._retry_while_ours(lambda: self.take(write))

    async def finish(self, write: Callable[[RecordT], Awaitable[object]]) -> None:
        """Stop renewing, and make the last write, which clears the lock or deletes the record."""
        if self._renewer:
            self._renewer.cancel()
        async with self._writing:
            await self._retry_while_ours(lambda: write(self.stored))
        _last_attempts.pop(self._id, None)

    async def refresh(self) -> None:
        """Read the record again. A change to it is harmless as long as the lock is still ours."""
        current = await self._store.read()
        if self._id not in (current.lock or ""):
            self._lost = True
            raise ContendedError
        self.stored = current

    def check(self) -> None:
        """Call before each write. The wall clock counts too, as it runs while a laptop sleeps."""
        age = max(time.monotonic() - self._renewed_at[0], time.time() - self._renewed_at[1])
        if self._lost or age >= HOLD:
            raise self._lost_error()

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Renew the lock while the block runs, and interrupt the block if the lock is lost."""
        try:
            async with asyncio.timeout(self._seconds_left()) as hold:
                self._renewer = asyncio.create_task(self._keep_renewing(hold))
                try:
                    yield
                finally:
                    self._renewer.cancel()
        except TimeoutError:
            if not hold.expired():
                raise
            raise self._lost_error() from None

    async def renew_when_due(self) -> None:
        await asyncio.sleep(RENEW)
        await self.update(self._store.set_lock)

    def changing_fields(self) -> Json:
        """Return the part of the lock's value that changes, to show that the holder is alive."""
        self._renewals += 1
        return {"renewals": self._renewals}

    async def _keep_renewing(self, hold: asyncio.Timeout) -> None:
        while not self._lost:
            # The hold expires by itself if the cluster stays unreachable.
            with contextlib.suppress(ClusterError, ContendedError):
                await self.renew_when_due()
            if hold.expired():
                return
            hold.reschedule(asyncio.get_running_loop().time() + self._seconds_left())

    async def _retry_while_ours(self, write: Callable[[], Awaitable[object]]) -> None:
        while True:
            with contextlib.suppress(ContendedError):
                await write()
                return
            await self.refresh()

    def _seconds_left(self) -> float:
        return 0 if self._lost else self._renewed_at[0] + HOLD - time.monotonic()

    def _next_value(self) -> str:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        value = {"id": self._id, "holder": holder, **self.changing_fields()}
        return msgspec.json.encode(value).decode()
