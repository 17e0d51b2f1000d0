"""Check that a bundle stays ready for a time, and record that it did.

The record is in the inventory, where any run that writes clears it. It is made only if the
inventory has not changed during the soak.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from flotil.engine.context import RunContext
from flotil.engine.history.ledger import after_soak
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.inventory.record import SOAK_DUE, SOAKED
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.model.errors import SoakError
from flotil.engine.model.result import Reconcile, Result, Strategy
from flotil.engine.model.status import Drift
from flotil.engine.run import Run
from flotil.engine.wait.causes import find_cause
from flotil.engine.wait.soak_history import SoakHistory, resource_of
from flotil.engine.wait.waiter import assess_object
from flotil.kube import ContendedError
from flotil.manifests import ObjectRef, kinds
from flotil.readiness import Health, has_readiness
from flotil.util.tasks import task_group

_SAMPLE_EVERY = 10.0
# These kinds stay ready until they are deleted, which a sample notices, so they need no watch.
_STAY_READY = (kinds.JOB, kinds.CRD, kinds.NAMESPACE)


class Soak:
    """The soak of one cluster. A long soak may be watched over several connections in turn."""

    def __init__(self, applied: Run, result: Result) -> None:
        run, inventory = applied._context, applied.inventory
        self._version = inventory.resource_version
        self.is_due = inventory.is_soak_due
        self._revision = inventory.revision
        ready = result.select(strategy=Strategy.APPLY, reconcile=Reconcile.SUCCEEDED)
        self._generations = {each.ref: each.generation for each in ready if not each.cluster}
        """Each object's generation when it was last seen ready."""
        self._progressing: set[ObjectRef] = set()
        self._unseen: set[ObjectRef] = set()
        self._masker = run.masker
        self._history: SoakHistory | None = None

    async def watch(self, watching: Run, seconds: float, *, last: bool) -> None:
        """Raise SoakError if an object stops being ready. The `last` watch also awaits scaling."""
        try:
            await self._watch(watching, seconds, last=last)
        except SoakError as error:
            await watching.record_failure(error, revision=self._revision)
            raise

    async def _watch(self, watching: Run, seconds: float, *, last: bool) -> None:
        run, now = watching._context, asyncio.get_running_loop().time
        until = now() + seconds
        run.masker.update(self._masker)
        async with run.in_time():
            await self._sample(watching)
            entries = self._entries_to_watch(run.store.latest.entries.values())
            if not last or self._history:
                self._history = self._history or SoakHistory()
                if failure := await self._history.find_relapse(run, entries):
                    raise _soak_error(run, failure, "")
            self._unseen = {entry.ref for entry in entries}
            async with task_group() as tasks:
                watchers = [tasks.create_task(self._watch_object(run, e)) for e in entries]
                while now() < until:
                    await asyncio.sleep(min(until - now(), _SAMPLE_EVERY))
                    await self._sample(watching)
                while awaited := self._unseen | (self._progressing if last else set()):
                    run.phase = f"waiting for {min(awaited)} to be ready after the soak"
                    await asyncio.sleep(0.05)
                for watcher in watchers:
                    watcher.cancel()

    async def record(self, watching: Run, seconds: float) -> None:
        run = watching._context
        async with run.in_time():
            recorded = await _record_soak(run.store, self._version, seconds)
        if not recorded or run.store.latest.revision != self._revision:
            message = "another run changed the bundle during the soak"
            raise SoakError(run.cluster, message, remedy="Run it again.", retryable=True)

    def _entries_to_watch(self, entries: Iterable[InventoryEntry]) -> list[InventoryEntry]:
        return [
            entry
            for entry in entries
            if entry.ref in self._generations
            and not entry.hook
            and has_readiness(*entry.ref.group_kind)
            and entry.ref.group_kind not in _STAY_READY
        ]

    async def _sample(self, watching: Run) -> None:
        """Check the objects and readiness checks that have no watch of their own."""
        run = watching._context
        # Reading a status closes its run's watches, so it needs a run of its own.
        for item in (await watching.with_new_deadline().status()).objects:
            concerned = item.ref in self._generations and item.drift is not Drift.UNDECLARED
            if concerned and item.health not in (Health.CURRENT, Health.IN_PROGRESS):
                raise _soak_error(run, f"{item.ref} is {item.health}", item.message)
        if check := await watching.failing_check():
            raise _soak_error(run, "a check stopped holding", check)

    async def _watch_object(self, run: RunContext, entry: InventoryEntry) -> None:
        ref = entry.ref
        subject = run.tracker.subject(resource_of(entry), ref, entry.uid)
        while True:
            await subject.refresh()
            if subject.gone or subject.obj is None:
                raise _soak_error(run, f"{ref} was deleted", "")
            obj = subject.obj
            verdict, generation = assess_object(obj), obj["metadata"].get("generation", 0)
            cause = None
            if verdict.health is not Health.CURRENT:
                cause = await find_cause(run.client, obj)
            if (cause or verdict).health is Health.CURRENT:
                self._generations[ref] = generation
                self._progressing.discard(ref)
            # Rolling out a new generation, as when an autoscaler adds a Pod, is not a failure.
            elif generation > self._generations[ref] and all(
                each.health is Health.IN_PROGRESS for each in (verdict, cause) if each
            ):
                self._progressing.add(ref)
            else:
                detail = "; ".join(v.message for v in (verdict, cause) if v and v.message)
                raise _soak_error(run, f"{ref} stopped being ready", detail)
            self._unseen.discard(ref)
            await subject.changed(verdict.recheck_after or _SAMPLE_EVERY)


def _soak_error(run: RunContext, what: str, detail: str) -> SoakError:
    message = f"{what} during the soak" + (f": {detail}" if detail else "")
    return SoakError(run.cluster, message, remedy="Once it is ready, a new run soaks it again.")


async def _record_soak(store: InventoryStore, version: str, seconds: float) -> bool:
    """Return False if the inventory is no longer at the resourceVersion that was soaked."""
    inventory = await store.read()
    if inventory.meta and inventory.resource_version == version:
        with contextlib.suppress(ContendedError):
            header = {**after_soak(inventory.header), SOAKED: {"seconds": seconds}}
            header.pop(SOAK_DUE, None)
            await store.write(inventory, inventory.entries, header, inventory.lock)
            return True
        inventory = await store.read()
    # Another run, or an alias of this cluster, may have recorded the same soak meanwhile.
    return inventory.has_soaked(seconds)
