"""Record a failure of a run that does not hold the lock, with one compare-and-swap."""

import asyncio
import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from flotil.engine.context import RunContext
from flotil.engine.history import ledger
from flotil.engine.history.describe import ask_user, new_record, with_errors, with_result
from flotil.engine.history.records import History, HistoryRecord, Rejection
from flotil.engine.render.revision import with_commit
from flotil.errors import ClusterError, FlotilError, InputError
from flotil.kube import ContendedError, CredentialError, UnreachableError

_SECONDS = 15.0
# The refusals of guards write nothing. The others say that the inventory cannot be written now.
_UNRECORDED = {
    *("ownership-conflict", "mass-delete", "plan-changed", "dependency", "rollback"),
    *("bundle-not-found", "lock", "inventory"),
}
_REJECTIONS: dict[str, Rejection] = {
    "soak": "soak",
    "readiness-check": "check",
    "wait": "check",
    "wait-timeout": "check",
}


async def record_run_failure(
    run: RunContext, errors: Sequence[FlotilError], fingerprint: str = ""
) -> None:
    """Record that a run failed without writing. With `fingerprint`, it had made its plan."""
    if run.store.latest.meta and _is_recorded(errors):
        run.rendered = await with_commit(run.rendered)
        record = with_result(run, new_record(run, 1), errors)
        await _write(run, replace(record, wrote=False, fingerprint=fingerprint), None)


async def record_later_failure(
    run: RunContext, errors: Sequence[FlotilError], revision: str
) -> None:
    """Record a failure outside `execute`. That of a check or soak rejects the current revision."""
    if _is_recorded(errors):
        record = replace(with_errors(run, new_record(run, 1), errors), wrote=False)
        # A soak that another run's change ended says nothing about either revision.
        causes = (e.code for e in errors if not (e.code == "soak" and e.retryable))
        why = next(filter(None, map(_REJECTIONS.get, causes)), None)
        await _write(run, record, why, revision)


def with_failure(history: History, record: HistoryRecord) -> History:
    """Add the failure of a run that wrote nothing, which may show that a revision is not good.

    An object that stops being ready does not count against a revision that was once seen ready,
    since the cause is then more often the cluster than the manifests.
    """
    last = ledger.current(history)
    record = replace(record, number=ledger.next_number(history), wrote=False)
    if last and record.fingerprint and last.fingerprint == record.fingerprint:
        codes = {error.code for error in record.errors}
        same = [each for each in history.records if each.content == last.content and each.good]
        if not codes - _REJECTIONS.keys() - {"skip", "deadline"}:
            record = replace(record, content=last.content)
            if same and ("readiness-check" in codes or not any(each.waited for each in same)):
                history = ledger.reject(history, [last.content], "check")
    return ledger.add(history, record)


def _with_rejection(history: History, failure: HistoryRecord, why: Rejection) -> History:
    last = ledger.current(history)
    if last is None or last.outcome != "succeeded":
        return history
    failed = replace(last, outcome="failed", errors=failure.errors, more_errors=failure.more_errors)
    records = tuple(failed if each is last else each for each in history.records)
    return ledger.reject(replace(history, records=records), [last.content], why)


def _is_recorded(errors: Sequence[FlotilError]) -> bool:
    return bool(errors) and not any(
        error.code in _UNRECORDED
        or isinstance(error, UnreachableError | CredentialError)
        or (isinstance(error, InputError) and not error.retryable)
        for error in errors
    )


async def _write(
    run: RunContext, record: HistoryRecord, why: Rejection | None, revision: str = ""
) -> None:
    """Give up if the cluster does not take the record, as the run has its own error to report."""
    with contextlib.suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(_SECONDS):
            while True:
                with contextlib.suppress(ContendedError):
                    return await _try_write(run, record, why, revision)


async def _try_write(
    run: RunContext, record: HistoryRecord, why: Rejection | None, revision: str
) -> None:
    inventory = await run.store.read()
    # Whoever holds the lock or drives the bundle now writes its own record.
    if not inventory.meta or inventory.lock or inventory.driver != run.request.driver:
        return
    before = ledger.close_interrupted(History.of(inventory))
    if not before.records:  # The first record brings the setting, which is otherwise stale.
        before = replace(before, limit=run.request.spec.revision_history_limit)
    if why and revision not in ("", inventory.revision):
        return
    if why and before.records:
        after = _with_rejection(before, record, why)
    elif (after := with_failure(before, record)) != before:
        after = with_failure(before, replace(record, user=await ask_user(run)))
    header = ledger.trim(after).in_header(inventory.header)
    if after != before and header != inventory.header:
        await run.store.write(inventory, inventory.entries, header, None)
