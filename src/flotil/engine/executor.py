"""Carry out a plan: take the lock, record the intent, run the phases, and record the outcome.

The phases themselves (hooks, apply, wait and prune) are in `phases.py`.
"""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator

from flotil.engine.changeset import ChangeSet
from flotil.engine.deadline import errors_of
from flotil.engine.history.describe import fingerprint_of
from flotil.engine.history.failures import record_run_failure
from flotil.engine.history.recorder import HistoryRecorder
from flotil.engine.hooks.store import PENDING_HOOKS_KEY, HookStore, write_hook_store
from flotil.engine.inventory.attempts import UNFINISHED
from flotil.engine.inventory.entries import differ
from flotil.engine.inventory.intent import intended_entries, intended_header, intended_hooks
from flotil.engine.inventory.late_writes import record_late_writes
from flotil.engine.inventory.lock import InventoryLock
from flotil.engine.inventory.outcome import RevisionRecorder
from flotil.engine.model.errors import ApplyError, DeadlineError, InventoryError, LockError
from flotil.engine.phases import PhaseRunner
from flotil.engine.planner import as_plan
from flotil.engine.prune.verify_removed import DESTROYING, search_area
from flotil.engine.render.revision import with_commit
from flotil.errors import ClusterError, FlotilError, InputError, RunOption
from flotil.kube import NAMESPACES, ApiError, ContendedError
from flotil.manifests import Json, kinds

# The time allowed for saving the inventory, even past the deadline or after Ctrl-C.
_CLEANUP_SECONDS = 15.0


class Executor:
    """Carries out one ChangeSet, and keeps the inventory in step with what it has done."""

    def __init__(self, change_set: ChangeSet) -> None:
        self._run = change_set.run
        self._change_set = change_set
        self._entries = intended_entries(change_set)
        self._stored = change_set.snapshot.inventory
        self._hooks = change_set.snapshot.hooks
        self._phases = PhaseRunner(
            change_set, self._entries, self._save_header, self._save_header_soon
        )
        self._outcome = RevisionRecorder(change_set, self._entries, self._phases)
        self._pruner = self._phases.pruner
        self._history = HistoryRecorder(change_set)

    async def execute(self) -> None:
        """Raise ContendedError, before any object is written, if the plan is out of date."""
        run, change_set = self._run, self._change_set
        # A Bundle's own two fields are checked as it is read, and a shorter --timeout wins.
        if (seconds := run.request.options.wait_timeout or 0) > run.timeout:
            raise InputError(
                f"the wait timeout of {seconds:g}s is longer than the run's {run.timeout:g}s",
                remedy=RunOption.TIMEOUT.suggest("Raise {name}."),
            )
        live = {("", ref): step.live for ref, step in change_set.steps.items()}
        live |= {(r.cluster_run.other_cluster, r.ref): r.live for r in change_set.removals}
        run.report.planned(as_plan(change_set), live)
        if change_set.refusals:
            for refusal in change_set.refusals:
                run.report.failed(refusal)
            if all(map(self._is_rejection, change_set.refusals)):
                await record_run_failure(run, run.report.errors, fingerprint_of(change_set))
        elif change_set.writes or self._stored.lock or self._inventory_has_changed():
            await self._execute_locked()
        else:
            async with self._recording_failure():
                await self._execute_unlocked()

    def _is_rejection(self, error: FlotilError) -> bool:
        """Whether the server refused an object, as opposed to a guard refusing the plan."""
        return isinstance(error, ApplyError) and error.ref.group_kind != kinds.CRD

    @contextlib.asynccontextmanager
    async def _recording_failure(self, since: int = 0) -> AsyncIterator[None]:
        """Record what fails in a block that runs without the lock, unless a record has it."""
        run, raised = self._run, None
        lock = run.lock
        try:
            yield
        except ClusterError as error:
            raised = error
        if run.lock is lock and not since and (errors := errors_of(run, raised)):
            # What is only slow to go says nothing against the revision that pruned it.
            await record_run_failure(run, errors, "" if lock else fingerprint_of(self._change_set))
        if raised:
            raise raised

    async def _execute_locked(self) -> None:
        run = self._run
        lock = await self._take_lock()
        finished = False
        try:
            async with run.in_time():
                async with lock.held():
                    await self._store_auxiliary_records(final=False)
                    self._history.start(self._save_header_later)
                    await self._phases.run()
                    await self._history.finish(remove=self._is_removed())
                if (namespace := self._pruner.inventory_namespace) and run.report.errors:
                    run.report.skipped(namespace.ref, "nothing is deleted after a failure")
                elif namespace:
                    await self._pruner.delete_inventory_namespace()
            finished = True
        finally:
            await self._unlock(lock, finished)
        async with self._recording_failure(since=len(run.report.errors)), run.in_time():
            await self._pruner.await_deletions()

    async def _confirm(self) -> None:
        """Record that an apply which failed or was not awaited has turned out well."""
        lock = await self._take_lock()
        finished = False
        try:
            async with self._run.in_time(), lock.held():
                self._history.start(self._save_header_later)
                await self._history.finish(remove=False)
            finished = True
        finally:
            await self._unlock(lock, finished)

    async def _take_lock(self) -> InventoryLock:
        run = self._run
        async with run.in_time():
            run.rendered = await with_commit(run.rendered)
            await self._history.begin()
        self._outcome.begin()
        lock = InventoryLock(run.cluster, run.store, self._stored, self._entries, self._header())
        try:
            async with run.in_time():
                if self._change_set.snapshot.lacks_namespace and not run.verb.removes:
                    await self._create_inventory_namespace()
                run.phase = "taking the lock"
                await lock.acquire()  # The same write records the intended entries.
        except (asyncio.CancelledError, DeadlineError) as error:
            webhook_error = lock.webhook_error
            with contextlib.suppress(ClusterError, TimeoutError):
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await lock.release_if_taken()
            if webhook_error and isinstance(error, DeadlineError):
                raise webhook_error from None
            raise
        run.lock = lock
        return lock

    async def _create_inventory_namespace(self) -> None:
        run, name = self._run, self._run.bundle_id.namespace
        run.phase = f"creating the namespace {name}"
        step = self._change_set.steps.get(kinds.namespace_ref(name))
        if step and step.writes:
            await self._phases.applier.apply_inventory_namespace(step)
            return
        body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        try:
            await run.client.create(NAMESPACES, "", body)
        except ApiError as error:
            if error.status != 409:
                message = f"cannot create the namespace {name}: {error.message}"
                raise InventoryError(run.cluster, message) from None

    async def _store_auxiliary_records(
        self, *, final: bool, remove: bool = False, timed_out: bool = False
    ) -> None:
        """Bring the hooks' Secret and the ResourceGroup up to date with the entries."""
        run, group_inventory = self._run, self._change_set.snapshot.group_inventory
        hooks = HookStore() if remove else intended_hooks(self._change_set, self._entries)
        if not hooks.is_like(self._hooks):
            await write_hook_store(run, hooks)
            self._hooks = hooks
        if group_inventory:
            group_inventory.wanted &= not remove
            await group_inventory.write(self._entries)
            if final:
                await group_inventory.write_status(self._entries, timed_out=timed_out)

    async def _unlock(self, lock: InventoryLock, finished: bool) -> None:
        """Record the outcome and free the lock. This also runs after a timeout or Ctrl-C."""
        run, namespace = self._run, self._pruner.inventory_namespace
        self._phases.hooks.settle()
        interruption = sys.exception()
        lost = isinstance(interruption, LockError)
        # The inventory goes with its Namespace, and may have gone already.
        terminating = namespace is not None and run.report.is_deleting(namespace.ref)
        remove = terminating or (finished and self._is_destroyed())
        try:
            async with asyncio.timeout(_CLEANUP_SECONDS):
                try:
                    if not (lost or terminating):
                        timed_out = isinstance(interruption, DeadlineError)
                        await self._store_auxiliary_records(
                            final=True, remove=remove, timed_out=timed_out
                        )
                except ClusterError as error:
                    run.report.failed(error)
                    remove = False
                self._outcome.end(None if finished else interruption)
                await self._history.end(None if finished else interruption)
                lock.header = self._header()
                try:
                    await lock.release(remove=remove)
                except LockError:
                    await record_late_writes(self._change_set, self._entries, lock.header)
                    raise
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await self._history.prune()
        except (ClusterError, TimeoutError) as error:
            if lock.webhook_error:
                run.report.failed(lock.webhook_error)
            elif not terminating and not (lost and isinstance(error, LockError)):
                cause = error if isinstance(error, ClusterError) else "no answer"
                message = f"the outcome of this run could not be recorded: {cause}"
                remedy = "Run it again."
                remedy += "" if lost else " Everything that it created is in the inventory."
                run.report.failed(
                    InventoryError(run.cluster, message, remedy=remedy, retryable=True)
                )

    async def _execute_unlocked(self) -> None:
        """Wait for readiness without the lock, because the plan has nothing to write."""
        run, header = self._run, self._stored.header
        confirms = False
        try:
            async with run.in_time():
                await self._phases.run()
                if group_inventory := self._change_set.snapshot.group_inventory:
                    await group_inventory.write_status(self._entries, only_new_health=True)
            # What an earlier apply gave up waiting for may have become ready since.
            confirms = not run.report.errors and self._history.is_unconfirmed
            if UNFINISHED in header and not (run.report.errors or confirms):
                run.rendered = await with_commit(run.rendered)
                self._outcome.end(None)
                header = self._header()
        finally:
            # A Job that an earlier run started may have failed meanwhile.
            is_new = header != self._stored.header or differ(self._stored.entries, self._entries)
            with contextlib.suppress(ContendedError):
                if confirms:
                    await self._confirm()
                elif is_new:
                    await run.store.write(self._stored, self._entries, header, None)

    def _inventory_has_changed(self) -> bool:
        """Whether the inventory or a record beside it needs a write, although no object does."""
        snapshot, entries = self._change_set.snapshot, self._entries
        pending_hooks = self._change_set.hooks.pending_hooks
        if self._stored.meta is None and not entries and not pending_hooks.is_recorded:
            return False
        return (
            self._is_destroyed()
            or (
                pending_hooks.is_recorded
                and (bool(pending_hooks.operation_due) or self._run.verb.removes)
            )
            or differ(self._stored.entries, entries)
            or self._header() != self._stored.header
            or self._outcome.has_new_sources
            or self._history.has_new_limit
            or not self._hooks.is_like(intended_hooks(self._change_set, entries))
            or (snapshot.group_inventory is not None and snapshot.group_inventory.is_stale(entries))
        )

    def _header(self) -> Json:
        header = intended_header(self._change_set, self._entries, self._hooks)
        header = self._history.update_header(header)
        return self._outcome.update_header(header | {DESTROYING: search_area(self._change_set)})

    def _is_removed(self) -> bool:
        """Whether a destroy or release has left nothing but what it had to keep, such as data."""
        run = self._run
        is_partial = run.options.only is not None or self._change_set.awaits_handover
        return run.verb.removes and not (run.report.errors or (is_partial and self._entries))

    def _is_destroyed(self) -> bool:
        """Whether a destroy or release has emptied the inventory without an error."""
        return self._run.verb.removes and not self._entries and not self._run.report.errors

    def _save_header_later(self) -> None:
        assert self._run.lock is not None
        self._run.lock.header = self._header()
        self._run.lock.save_later()

    def _save_header_soon(self) -> None:
        assert self._run.lock is not None
        self._run.lock.header = self._header()
        self._run.lock.save_soon()

    async def _save_header(self) -> None:
        run = self._run
        assert run.lock is not None
        header = run.lock.header = self._header()
        pending = header.get(PENDING_HOOKS_KEY)
        while (await run.store.read()).header.get(PENDING_HOOKS_KEY) != pending:
            run.lock.save_soon()
            await asyncio.sleep(0.1)
