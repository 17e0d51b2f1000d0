"""Run a request from start to end: read the cluster, plan, and execute.

The plan is made without the lock. Taking the lock is a compare-and-swap on the inventory that the
plan was made from. If another run has written in between, the swap fails and the plan is made
again.
"""

import asyncio
import contextlib
from dataclasses import replace

from flotil.engine.changeset import ChangeSet
from flotil.engine.context import RunContext
from flotil.engine.deadline import report_timeout
from flotil.engine.executor import Executor
from flotil.engine.history.failures import record_run_failure
from flotil.engine.history.reader import has_failure
from flotil.engine.inventory.lookup import warn_of_same_name
from flotil.engine.inventory.record import Inventory
from flotil.engine.masking.plans import with_digest_key
from flotil.engine.model.errors import (
    DeadlineError,
    DriverError,
)
from flotil.engine.model.plan import Plan
from flotil.engine.model.result import (
    Result,
    RunError,
)
from flotil.engine.ownership.siblings import drives_alike
from flotil.engine.planner import as_plan, plan_changes
from flotil.engine.prune import retain_finalizer
from flotil.engine.render.revision import with_commit
from flotil.engine.request import Request, Verb
from flotil.engine.snapshot import read_inventory_namespace, read_snapshot
from flotil.engine.upcoming import Upcoming
from flotil.engine.wait.checks import prepare_checks
from flotil.errors import ClusterError, Suggestion
from flotil.kube import ContendedError, lock_holder, read_when_unlocked


async def execute(run: RunContext) -> Result:
    """Plan and carry out the run. Raises RunError with the result if anything fails."""
    try:
        async with contextlib.aclosing(run):
            if run.refusals:
                raise run.refusals[0]
            await _check_request(run)
            while True:
                try:
                    async with run.in_time():
                        change_set = await _plan(run)
                except ClusterError as error:
                    if not run.queued_behind:
                        await record_run_failure(run, [error])
                    raise
                try:
                    await Executor(change_set).execute()
                except ContendedError:
                    continue  # Another run wrote the inventory first, so plan again.
                break
    except DeadlineError as error:
        report_timeout(run, error)
    except ClusterError as error:
        run.report.failed(error)
    result = run.report.result()
    if result.errors:
        raise RunError(result)
    had_failure = has_failure(change_set.snapshot.inventory) and not run.verb.removes
    return replace(result, recovered=had_failure and not has_failure(run.store.latest))


async def preview(run: RunContext, upcoming: Upcoming | None = None) -> Plan:
    """Plan the run without writing. What would stop it is returned in the plan's errors."""
    async with contextlib.aclosing(run), run.in_time():
        run.account.may_ask = True
        await _check_request(run)
        snapshot = await read_snapshot(run, run.store.read())
        if upcoming:
            snapshot = upcoming.complete(snapshot, run.bundle_id.namespace)
        await _check_inventory(run, snapshot.inventory)
        if refusal := _driver_refusal(run, snapshot.inventory):
            # Anyone may see what an apply would change, whoever is to carry it out.
            if run.verb.removes:
                run.refusals.append(refusal)
            elif not drives_alike(run.request.driver, snapshot.inventory.driver, preview=True):
                driven_by = _driven_by(run, snapshot.inventory)
                run.report.warn(f"{driven_by}, so apply needs --take-over")
        if run.spec.suspend:
            run.report.warn("spec.suspend is true, so nothing is changed until it is removed")
        if snapshot.inventory.lock:
            holder = lock_holder(snapshot.inventory.lock)
            run.report.warn(f"the bundle is locked by {holder}, so this plan may not last")
        change_set = await plan_changes(run, snapshot, check_creations=True)
        if upcoming:
            upcoming.drop_premature_errors(change_set)
            change_set.reviewed = None
        plan = as_plan(await _with_commit(change_set))
        return await with_digest_key(run, replace(plan, errors=(*run.refusals, *plan.errors)))


async def _check_request(run: RunContext) -> None:
    """Refuse a bad expression or an unknown context before any object is written."""
    if not run.verb.removes:
        spec = run.spec
        await prepare_checks(run, spec.readiness_checks)
        contexts = [check.target_name for check in spec.readiness_checks if not check.disabled]
        for context in (*contexts, *(export.target_name for export in spec.exports)):
            await run.for_context(context)


async def _plan(run: RunContext) -> ChangeSet:
    """Plan the run, once no other run holds the lock and the namespace is not terminating."""
    while True:
        snapshot = await read_snapshot(run, _read_when_unlocked(run))
        await _check_inventory(run, snapshot.inventory)
        if refusal := _driver_refusal(run, snapshot.inventory):
            raise refusal
        if run.verb.removes or not (snapshot.inventory_namespace and snapshot.lacks_namespace):
            return await _with_commit(await plan_changes(run, snapshot, check_creations=False))
        run.phase = f"waiting for the namespace {run.bundle_id.namespace} to finish terminating"
        run.report.progress(run.phase)
        await retain_finalizer.remove_all_in(run, run.bundle_id.namespace)
        while "deletionTimestamp" in (await read_inventory_namespace(run) or {}):
            await asyncio.sleep(0.5)


async def _with_commit(change_set: ChangeSet) -> ChangeSet:
    """Find the commit of local paths, unless the plan has nothing to say about it."""
    run, steps = change_set.run, change_set.steps.values()
    if change_set.writes or change_set.refusals or any(step.error for step in steps):
        rendered = run.rendered = await with_commit(run.rendered)
        if plan := change_set.reviewed:
            change_set.reviewed = replace(plan, commit=rendered.commit, dirty=rendered.dirty)
    return change_set


async def _read_when_unlocked(run: RunContext) -> Inventory:
    def on_held(holder: str) -> None:
        if run.queued_behind != holder:
            run.queued_behind = holder
            run.report.queued(holder)

    inventory = await read_when_unlocked(run.store, on_held, run.request.lock_seen)
    run.queued_behind, run.phase = None, "reading the cluster"
    return inventory


async def _check_inventory(run: RunContext, inventory: Inventory) -> None:
    """Make the checks that need the inventory, and apply its stored deletion policy."""
    if run.request.driver.is_controller:
        return
    # A project finds all its inventories with one request, and reports those that it has left.
    is_first = inventory.meta is None and not (run.verb.removes or run.request.project)
    if is_first and _names_no_namespace(run.request):
        await warn_of_same_name(run)
    if run.request.check_take_over and inventory.meta and inventory.driver != run.request.driver:
        run.request.check_take_over(inventory, run.rendered.variables)
    _apply_deletion_policy(run, inventory)


def _apply_deletion_policy(run: RunContext, inventory: Inventory) -> None:
    if run.verb is Verb.DESTROY and _orphans(run, inventory):
        run.verb = Verb.RELEASE
        if run.options.deletion_policy is None:
            run.report.warn(
                "the bundle's deletionPolicy is orphan, so its objects are released and keep "
                "running. To delete them, pass --deletion-policy destroy"
            )


def _names_no_namespace(request: Request) -> bool:
    """Whether the namespace was defaulted, and so may differ from the last run's unnoticed."""
    own = None if isinstance(request.bundle, str) else request.bundle.namespace
    return request.namespace is None and own in (None, request.spec.namespace)


def _orphans(run: RunContext, inventory: Inventory) -> bool:
    """Whether a destroy releases instead. Either the Bundle or the last apply can ask for that."""
    if run.options.deletion_policy is not None:
        return run.options.deletion_policy == "orphan"
    return run.spec.deletion_policy == "orphan" or inventory.orphans


def _driven_by(run: RunContext, inventory: Inventory) -> str:
    return f"bundle {run.bundle_id} is driven by {inventory.driver}"


def _driver_refusal(run: RunContext, inventory: Inventory) -> DriverError | None:
    if not inventory.meta or inventory.driver == run.request.driver or run.options.take_over:
        return None
    through = "Change it through what drives it"
    if fleet := inventory.driver.fleet:
        flag = "--hub" if fleet.startswith("hub:") else "--fleet"
        through = f"Pass that fleet with {flag}, and narrow the run with --context"
    remedy = Suggestion(f"{through}. To drive it this way from now on, pass --take-over.")
    return DriverError(run.cluster, _driven_by(run, inventory), remedy=remedy)
