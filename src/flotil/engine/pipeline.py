"""One run from end to end: read, plan, lock, record intent, apply, prune, record the outcome.

The plan is made without the lock. Taking it is a compare-and-swap on the inventory that the plan
was made from, so if another run came between, the swap fails and the plan is made again.
"""

import asyncio
import contextlib
import sys

from flotil.engine import kinds
from flotil.engine.applying import NEEDS, Applier
from flotil.engine.changes import Plan
from flotil.engine.entries import Entries, differ
from flotil.engine.errors import (
    ApplyError,
    DeadlineError,
    InventoryError,
    LockError,
    SkipError,
    WaitTimeoutError,
)
from flotil.engine.inventory import ContendedError, Inventory
from flotil.engine.lock import Lock, holder_of, read_when_free
from flotil.engine.planner import Work, make_work, removal_error
from flotil.engine.pruning import Pruner
from flotil.engine.result import Actuation, Reconcile, Result, RunError, Strategy
from flotil.engine.run import Run
from flotil.engine.scene import NAMESPACES, read_home, read_scene
from flotil.engine.tracker import Tracker
from flotil.errors import ClusterError
from flotil.kube import ApiError
from flotil.manifests import Manifest

# The time allowed for saving the inventory, even past the deadline or after Ctrl-C.
_CLEAN_UP = 15.0


async def preview(run: Run, manifests: list[Manifest]) -> Plan:
    async with run.in_time():
        scene = await read_scene(run, run.store.read())
        run.store.check_driver(scene.inventory)
        if scene.inventory.lock:
            holder = holder_of(scene.inventory.lock)
            run.report.warn(f"the bundle is locked by {holder}, so this plan may not last")
        work = await make_work(run, scene, manifests, check_creations=True)
    return work.plan(run)


async def converge(run: Run, manifests: list[Manifest]) -> Result:
    try:
        while True:
            async with run.in_time():
                work = await _plan(run, manifests)
            async with contextlib.aclosing(Tracker(run.client, run.me.key)) as tracker:
                with contextlib.suppress(ContendedError):
                    await _Execution(run, work, tracker).execute()
                    break
    except DeadlineError as error:
        _report_timeout(run, error)
    except ClusterError as error:
        run.report.failed(error)
    result = run.report.result()
    if result.errors:
        raise RunError(result)
    return result


async def _plan(run: Run, manifests: list[Manifest]) -> Work:
    while True:
        scene = await read_scene(run, _read_in_turn(run))
        run.store.check_driver(scene.inventory)
        if run.options.destroy or not (scene.home and scene.homeless):
            return await make_work(run, scene, manifests, check_creations=False)
        run.phase = f"waiting for the namespace {run.me.namespace} to finish terminating"
        run.report.warn(run.phase)
        while "deletionTimestamp" in (await read_home(run) or {}):
            await asyncio.sleep(0.5)


async def _read_in_turn(run: Run) -> Inventory:
    def on_held(holder: str) -> None:
        if run.queued_behind != holder:
            run.queued_behind = holder
            run.report.queued(holder)

    inventory = await read_when_free(run.store, on_held)
    run.queued_behind, run.phase = None, "reading the cluster"
    return inventory


class _Execution:
    """Raises ContendedError, before any object is written, if the plan is out of date."""

    def __init__(self, run: Run, work: Work, tracker: Tracker) -> None:
        self._run = run
        self._work = work
        self._stored = work.scene.inventory
        self._entries: Entries = work.intent(run)
        self._applier = Applier(run, work, self._entries, tracker)
        self._pruner = Pruner(run, work, self._entries, tracker)

    async def execute(self) -> None:
        run, work = self._run, self._work
        run.report.planned(work.plan(run))
        if work.refusals:
            for refusal in work.refusals:
                run.report.failed(refusal)
        elif work.writes or self._stored.lock or self._is_worth_storing():
            await self._execute_locked()
        else:
            await self._execute_unlocked()

    def _is_worth_storing(self) -> bool:
        emptied = self._run.options.destroy and self._stored.meta is not None and not self._entries
        return emptied or differ(self._stored.entries, self._entries)

    async def _execute_unlocked(self) -> None:
        try:
            async with self._run.in_time():
                await self._applier.apply()
                await self._pruner.prune()
        finally:
            # A Job that an earlier run started may have failed meanwhile.
            if self._is_worth_storing():
                with contextlib.suppress(ContendedError):
                    await self._run.store.write(self._stored, self._entries, None)

    async def _execute_locked(self) -> None:
        run = self._run
        lock = Lock(run.cluster, run.store, self._stored, self._entries)
        try:
            async with run.in_time():
                if self._work.scene.homeless and not run.options.destroy:
                    await self._make_home()
                run.phase = "taking the lock"
                await lock.acquire()
        except (asyncio.CancelledError, DeadlineError):
            with contextlib.suppress(ClusterError, TimeoutError):
                async with asyncio.timeout(_CLEAN_UP):
                    await lock.release_if_taken()
            raise
        run.lock, run.phase = lock, "applying objects"
        try:
            async with run.in_time():
                async with lock.held():
                    await self._applier.apply()
                    await self._pruner.prune()
                if self._pruner.home:
                    await self._pruner.delete_home()
        finally:
            await self._unlock(lock)
        async with run.in_time():
            await self._pruner.see_off()

    async def _make_home(self) -> None:
        run = self._run
        run.phase = f"creating the namespace {run.me.namespace}"
        if step := self._work.steps.get(kinds.namespace_ref(run.me.namespace)):
            await self._applier.apply_first(step)
            return
        body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": run.me.namespace}}
        try:
            await run.client.create(NAMESPACES, "", body)
        except ApiError as error:
            if error.status != 409:
                message = f"cannot create the namespace {run.me.namespace}: {error.message}"
                raise InventoryError(run.cluster, message) from None

    async def _unlock(self, lock: Lock) -> None:
        run, home = self._run, self._pruner.home
        stopped_by_lock = isinstance(sys.exception(), LockError)
        # The inventory goes with its Namespace, and may have gone already.
        going = home is not None and run.report.statuses[home.ref].actuation is Actuation.SUCCEEDED
        try:
            async with asyncio.timeout(_CLEAN_UP):
                await lock.release(remove=going or (run.options.destroy and not self._entries))
        except (ClusterError, TimeoutError) as error:
            if not going and not (stopped_by_lock and isinstance(error, LockError)):
                cause = error if isinstance(error, ClusterError) else "no answer"
                message = f"the outcome of this run could not be recorded: {cause}"
                remedy = "Run it again. Everything that it created is in the inventory."
                run.report.failed(
                    InventoryError(run.cluster, message, remedy=remedy, retryable=True)
                )


def _report_timeout(run: Run, deadline: DeadlineError) -> None:
    """Give each object that was held up an error that says by what."""
    report, before = run.report, len(run.report.errors)
    if run.queued_behind:
        message = f"timed out waiting for the lock of bundle {run.me}, held by {run.queued_behind}"
        report.failed(LockError(run.cluster, message, remedy=deadline.remedy, retryable=True))
    for ref, status in list(report.statuses.items()):
        if status.reconcile is not Reconcile.PENDING:
            continue
        if status.actuation is Actuation.SUCCEEDED:
            detail = status.message or "its state was not seen"
            report.failed(WaitTimeoutError(run.cluster, ref, detail, retryable=True))
        elif status.message.startswith(NEEDS):
            report.failed(SkipError(run.cluster, ref, status.message, retryable=True))
        elif status.message and status.strategy is Strategy.APPLY:
            report.failed(
                ApplyError(run.cluster, ref, f"timed out: {status.message}", retryable=True)
            )
        elif status.message:
            report.failed(removal_error(run, ref, f"timed out: {status.message}", retryable=True))
        elif status.strategy is Strategy.DELETE:
            report.skipped(ref, "nothing is deleted after a failure")
    if len(report.errors) == before:
        report.failed(deadline)
