"""Decide when one bundle on one member needs another run, from the changes to its objects.

An edit is repaired at once, unless that object keeps being edited. flotil's own writes are
recognized by their versions. Other changes are checked less and less often while they continue.
"""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from flotil.controller.drift.changes import MetadataChange, is_newer
from flotil.controller.runtime.queue import Priority
from flotil.engine import Entries, Inventory, InventoryEntry, assess_object
from flotil.errors import ClusterError
from flotil.kube import Client, Resource
from flotil.manifests import ObjectRef
from flotil.readiness import Health, has_readiness
from flotil.util.backoff import exponential
from flotil.util.tasks import for_each

# A run that waits for readiness is restarted this many seconds after an edit that it has missed.
_RESTART_DELAY = 1.0


def resource_of(entry: InventoryEntry) -> Resource:
    ref = entry.ref
    return Resource(ref.group, entry.version, ref.kind, entry.plural, bool(ref.namespace))


def _slim(entry: InventoryEntry) -> InventoryEntry:
    """Keep only what a watch needs, since there is an entry for each object on each cluster."""
    return InventoryEntry(
        ref=entry.ref,
        version=sys.intern(entry.version),
        plural=sys.intern(entry.plural),
        resource_version=entry.resource_version,
        generation=entry.generation,
        outcome=entry.outcome,
    )


@dataclass(slots=True, kw_only=True)
class RateLimiter:
    """Delays all but the first `free` events, until none has come for `quiet` seconds."""

    free: int
    first: float
    longest: float
    quiet: float
    count: int = 0
    last: float = -math.inf

    @property
    def is_limited(self) -> bool:
        return self.count > self.free

    @property
    def next_at(self) -> float:
        if not self.is_limited:
            return -math.inf
        return self.last + exponential(self.count - self.free, self.first, self.longest)

    @property
    def resets_at(self) -> float:
        return max(self.last, self.next_at) + self.quiet

    def record(self, now: float) -> None:
        self.count = 1 if now >= self.resets_at else self.count + 1
        self.last = now


class DriftDetector:
    """Calls `enqueue` to request a run after a delay, or `restart` to replace the current run."""

    def __init__(
        self,
        enqueue: Callable[[float, Priority], object],
        restart: Callable[[], object],
        quiet: float,
    ) -> None:
        self.entries: Entries = {}
        self.client: Client | None = None
        self.healthy = True
        self.planned: Collection[ObjectRef] | None = None
        """The objects that the current run will write, once it has planned."""
        self.written: Entries = {}
        """The entries of the objects that the current run has repaired so far."""
        self.suspects_drift = False
        """Whether a change by another writer has asked for the current or the next run."""
        self._enqueue, self._restart, self._quiet = enqueue, restart, quiet
        self._deferred: dict[ObjectRef, dict[MetadataChange, int]] | None = None
        self._repairs: dict[ObjectRef, RateLimiter] = {}
        self._checks = RateLimiter(free=3, first=1, longest=60, quiet=quiet)
        self._probes = RateLimiter(free=3, first=1, longest=10, quiet=quiet)
        self._touched = False
        self._unprobed: set[ObjectRef] = set()
        self._probing: asyncio.Task[None] | None = None
        self._restart_timer: asyncio.TimerHandle | None = None

    def follow(self, client: Client, inventory: Inventory, *, healthy: bool) -> None:
        """Take the objects to watch from an inventory. Subscribe to a DriftWatcher afterwards."""
        self.client, self.healthy = client, healthy
        self.entries = {
            ref: _slim(entry)
            for ref, entry in inventory.entries.items()
            if entry.uid and not (entry.undeclared or entry.hook)
        }

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Defer changes until the run has recorded in `entries` which versions it wrote."""
        if self._touched:
            self._touched = False
            self._checks.record(time.monotonic())
        deferred = self._deferred = {}
        try:
            yield
        finally:
            self._deferred, self.planned, self.written = None, None, {}
            self.suspects_drift = False
            self._stop_restart_timer()
            for ref, changes in deferred.items():
                for change, version in changes.items():
                    self.on_change(ref, change, version)

    def on_change(self, ref: ObjectRef, change: MetadataChange, version: int) -> None:
        if not is_newer(self.entries.get(ref), version):
            return
        self.suspects_drift |= change >= MetadataChange.TOUCHED and self._deferred is None
        if self._deferred is not None:
            self._deferred.setdefault(ref, {})[change] = version
            if change is MetadataChange.EDITED and self._restart_timer is None:
                self._start_restart_timer()
        elif change is MetadataChange.EDITED:
            self._enqueue(max(self._earliest(ref) - time.monotonic(), 0), Priority.REPAIR)
        elif change is MetadataChange.TOUCHED:
            priority = Priority.CHANGE if self._checks.is_limited else Priority.REPAIR
            self.check_soon(self._earliest(ref), priority)
        elif change is MetadataChange.UNVERIFIED:
            self.check_soon(self._earliest(ref), Priority.ROUTINE)
        elif has_readiness(*ref.group_kind):
            self._unprobed.add(ref)
            if self._probing is None or self._probing.done():
                self._probing = asyncio.create_task(self._probe())

    def repaired(self, refs: Collection[ObjectRef]) -> None:
        for ref in refs:
            limiter = RateLimiter(free=4, first=2, longest=300, quiet=self._quiet)
            self._repairs.setdefault(ref, limiter).record(time.monotonic())

    def contested(self) -> dict[ObjectRef, float]:
        """Return the objects that keep being edited, with the seconds until each is reset."""
        now = time.monotonic()
        self._repairs = {ref: p for ref, p in self._repairs.items() if p.resets_at > now}
        return {ref: p.resets_at - now for ref, p in self._repairs.items() if p.is_limited}

    def close(self) -> None:
        self.entries = {}
        self._stop_restart_timer()
        if self._probing:
            self._probing.cancel()

    def check_soon(self, earliest: float = 0, priority: Priority = Priority.CHANGE) -> None:
        self._touched = True
        self._enqueue(max(max(earliest, self._checks.next_at) - time.monotonic(), 0), priority)

    def _earliest(self, ref: ObjectRef) -> float:
        return self._repairs[ref].next_at if ref in self._repairs else 0

    def _start_restart_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._restart_timer = loop.call_later(_RESTART_DELAY, self._restart_if_edit_missed)

    def _restart_if_edit_missed(self) -> None:
        """Restart only for an edit that the run neither made itself nor is about to repair."""
        self._restart_timer = None
        missed = (ref for ref, seen in (self._deferred or {}).items() if self._is_missed(ref, seen))
        if any(self._earliest(ref) <= time.monotonic() for ref in missed):
            self._restart()
        else:
            self._start_restart_timer()

    def _is_missed(self, ref: ObjectRef, seen: dict[MetadataChange, int]) -> bool:
        if self.planned is None or (version := seen.get(MetadataChange.EDITED)) is None:
            return False
        if ref not in self.planned:
            return True
        entry = self.written.get(ref)
        return bool(entry and entry.resource_version) and is_newer(entry, version)

    def _stop_restart_timer(self) -> None:
        if self._restart_timer:
            self._restart_timer.cancel()
            self._restart_timer = None

    async def _probe(self) -> None:
        """Read only the objects whose status changed. Only a change of health needs a run."""

        async def probe(ref: ObjectRef) -> None:
            if self.client and (entry := self.entries.get(ref)):
                with contextlib.suppress(ClusterError):  # The watch reports an outage.
                    live = await self.client.get(resource_of(entry), ref.namespace, ref.name)
                    if live and (assess_object(live).health is Health.CURRENT) != self.healthy:
                        self.check_soon()

        while self._unprobed:
            await asyncio.sleep(max(self._probes.next_at - time.monotonic(), 0))
            self._probes.record(time.monotonic())
            refs, self._unprobed = self._unprobed, set()
            await for_each(refs, probe, 4)
