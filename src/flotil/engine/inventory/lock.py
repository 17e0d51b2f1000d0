"""The lock on a bundle's inventory, which keeps two runs of the bundle from writing at once.

It extends `RecordLock` with the run's working copy of the inventory. It also waits, instead of
failing, while an admission webhook that intercepts the inventory's ConfigMap is down.
"""

import asyncio
import contextlib
from collections.abc import Awaitable

from flotil.engine.inventory.entries import Entries
from flotil.engine.inventory.record import Inventory
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.model.errors import InventoryError, LockError
from flotil.kube import ContendedError, RecordLock, lock
from flotil.manifests import Json


class InventoryLock(RecordLock[Inventory]):
    """One run's lock on a bundle. The run makes every write to the inventory through it.

    `entries` and `header` are the run's working copy, which `save_soon` and `release` store.
    """

    _store: InventoryStore

    def __init__(
        self, cluster: str, store: InventoryStore, base: Inventory, entries: Entries, header: Json
    ) -> None:
        message = "this run lost the bundle's lock, and stopped"
        super().__init__(
            store, base, lambda: LockError(cluster, message, remedy="Run it again.", retryable=True)
        )
        self.entries, self.header = entries, header
        self.webhook_error: InventoryError | None = None
        """The error of the last write, if it failed because a webhook is down."""
        self._save_requested = asyncio.Event()
        self._is_changed = False

    async def acquire(self) -> None:
        """Take the lock and record intent in one write, or raise ContendedError."""
        while not await self._succeeds(self.take(self._write)):
            pass

    def save_soon(self) -> None:
        """Have the working copy stored in the background, with an early renewal."""
        self._save_requested.set()

    def save_later(self) -> None:
        """Have the working copy stored by the next renewal, which costs no request of its own."""
        self._is_changed = True

    async def release(self, *, remove: bool = False) -> None:
        """Store the working copy and free the lock, or delete the inventory.

        This is safe after the lock has expired. If another run has taken the lock, nothing is
        written and LockError is raised.
        """
        try:
            while not await self._succeeds(
                self.finish(self._store.remove if remove else self._write)
            ):
                pass
        except ContendedError:
            raise self._lost_error() from None

    async def release_if_taken(self) -> None:
        """Clean up after an interrupted `acquire`, whose write may have reached the server."""
        with contextlib.suppress(ContendedError, LockError):
            await self.refresh()
            await self.release()

    async def renew_when_due(self) -> None:
        with contextlib.suppress(TimeoutError):
            # `asyncio.wait_for` would swallow a cancellation that comes as the event is set.
            async with asyncio.timeout(0 if self.webhook_error else lock.RENEW):
                await self._save_requested.wait()
        is_changed, self._is_changed = self._is_changed or self._save_requested.is_set(), False
        write = self._write if is_changed else self._store.set_lock
        self._save_requested.clear()
        await self._succeeds(self.update(write))

    async def _write(self, base: Inventory, value: str | None = None) -> Inventory:
        return await self._store.write(base, self.entries, self.header, value)

    async def _succeeds(self, write: Awaitable[None]) -> bool:
        """Await a write. If a webhook is down, pause and return False instead of raising."""
        self.webhook_error, previous = None, self.webhook_error
        try:
            await write
        except asyncio.CancelledError:
            self.webhook_error = previous
            raise
        except InventoryError as error:
            if not error.retryable:
                raise
            self.webhook_error = error
            await asyncio.sleep(lock.POLL)
            return False
        return True
