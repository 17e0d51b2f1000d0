"""Store the state of a move or a pivot in a sharded record, which one run at a time may change."""

import asyncio
import contextlib
import functools
import gzip
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from flotil import kube
from flotil.errors import ClusterError
from flotil.lifecycle.model import JournalError
from flotil.manifests import Json

FORMAT = 1
LABEL = "flotil.dev/journal"
_SHARD_OF = "flotil.dev/journal-of"
_RELEASE_SECONDS = 5.0

StateT = TypeVar("StateT", bound=msgspec.Struct)


@dataclass(slots=True)
class _StoredJournal(kube.StoredRecord):
    state: Any = None


class _JournalLock(kube.RecordLock[_StoredJournal]):
    def changing_fields(self) -> Json:
        """A journal's stored lock has a random token where an inventory's has a counter."""
        return {"write": secrets.token_hex(8)}


class _JournalStore(kube.RecordStore[_StoredJournal]):
    """The state's `objects` may be of any length, so they are the payload, beside the header."""

    def __init__(self, client: kube.Client, layout: kube.RecordLayout, state_type: type) -> None:
        super().__init__(client, layout)
        self._state_type = state_type

    def empty(self) -> _StoredJournal:
        return _StoredJournal()

    def decode(self, meta: Json, header: Json, payload: bytes) -> _StoredJournal:
        fields = {**header, "objects": kube.decode_payload(payload)}
        return _StoredJournal(meta, header, msgspec.convert(fields, self._state_type))

    def error(self, problem: str, remedy: str = "") -> JournalError:
        message = f"the journal ConfigMap/{self.layout.namespace}/{self.layout.name} {problem}"
        return JournalError(self.client.name, message, remedy=remedy)

    async def write(self, base: _StoredJournal, state: StateT, lock: str | None) -> _StoredJournal:
        fields = msgspec.to_builtins(state)
        payload = gzip.compress(msgspec.json.encode(fields.pop("objects", [])), 6, mtime=0)
        # Header keys that a later release wrote are kept.
        meta, header = await self.write_payload(base, base.header | fields, payload, lock)
        return _StoredJournal(meta, header, state)


class Journal(Generic[StateT]):
    """One run's view of a journal. Each write is a compare-and-swap against what it last saw."""

    def __init__(
        self, client: kube.Client, namespace: str, name: str, role: str, state_type: type[StateT]
    ) -> None:
        layout = kube.RecordLayout(
            namespace=namespace,
            name=name,
            format=FORMAT,
            payload_key="objects",
            parent_labels={LABEL: role},
            shard_labels={LABEL: "shard", _SHARD_OF: name},
            shard_selector=f"{_SHARD_OF}={name}",
        )
        self._store, self._stored = _JournalStore(client, layout, state_type), _StoredJournal()
        self._lock: _JournalLock | None = None

    async def read(self, on_held: Callable[[str], None] | None = None) -> StateT | None:
        """Return the state, if there is a journal. With `on_held`, wait until it is unlocked."""
        store = self._store
        self._stored = await (kube.read_when_unlocked(store, on_held) if on_held else store.read())
        state: StateT | None = self._stored.state
        return state

    @contextlib.asynccontextmanager
    async def held(self, state: StateT) -> AsyncIterator[Callable[[], None]]:
        """Store `state` and hold the lock. Yields a function that raises once the lock is lost.

        Raises ContendedError if another run has written the journal since `read`.
        """
        lock = self._lock = _JournalLock(self._store, self._stored, self._lost_error)
        try:
            await lock.take(lambda base, value: self._store.write(base, state, value))
            async with lock.held():
                yield lock.check
        finally:
            await self._release()

    async def save(self, state: StateT) -> None:
        if self._lock:
            self._lock.check()
            await self._lock.update(lambda base, value: self._store.write(base, state, value))
        else:
            self._stored = await self._store.write(self._stored, state, None)

    async def remove(self) -> None:
        stored = self._lock.stored if self._lock else self._stored
        if stored.header.get("shards"):
            # This deletes the shards, and a crash cannot leave a parent that names missing ones.
            await self.save(msgspec.structs.replace(stored.state, objects=[]))
        delete = functools.partial(self._store.delete_parent, even_if_changed=True)
        with contextlib.suppress(kube.ContendedError):  # A new journal has replaced ours.
            if self._lock:
                await self._lock.finish(delete)
            elif stored.meta:
                await delete(stored)
        self._stored, self._lock = _StoredJournal(), None

    async def _release(self) -> None:
        """Try to free the lock. If that fails, the lock expires by itself."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        with contextlib.suppress(ClusterError, kube.ContendedError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await lock.refresh()  # An interrupted write may have reached the server.
                await lock.finish(lambda base: self._store.set_lock(base, None))

    def _lost_error(self) -> JournalError:
        problem = "is no longer locked by this run, which has stopped"
        error = self._store.error(problem, "Run it again.")
        error.retryable = True
        return error
