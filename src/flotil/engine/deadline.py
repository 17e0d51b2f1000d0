"""Turn a run's general timeout into an error for each object that was still being awaited."""

from flotil.engine.apply.applier import NEEDS
from flotil.engine.context import RunContext
from flotil.engine.model.errors import (
    ApplyError,
    BundleError,
    DeadlineError,
    LockError,
    SkipError,
    WaitTimeoutError,
)
from flotil.engine.model.result import Actuation, ObjectStatus, Reconcile, Strategy
from flotil.engine.prune.removals import removal_error
from flotil.errors import FlotilError


def errors_of(run: RunContext, raised: BaseException | None) -> list[FlotilError]:
    """Return the errors that the run's result is going to have, given what cut it short."""
    if not isinstance(raised, DeadlineError):
        return [*run.report.errors, *([raised] if isinstance(raised, FlotilError) else ())]
    errors = (
        _timeout_error(cluster_run, status)
        for cluster_run in run.cluster_runs
        for status in cluster_run.report.statuses.values()
        if status.reconcile is Reconcile.PENDING
    )
    return [*run.report.errors, *(list(filter(None, errors)) or [raised])]


def report_timeout(run: RunContext, deadline: DeadlineError) -> None:
    """Replace a general timeout with an error for each object that was still being awaited."""
    before = len(run.report.errors)
    if run.queued_behind:
        message = (
            f"timed out waiting for the lock of bundle {run.bundle_id}, held by {run.queued_behind}"
        )
        run.report.failed(
            LockError(run.cluster, message, remedy=deadline.suggestions, retryable=True)
        )
    for cluster_run in run.cluster_runs:
        for status in list(cluster_run.report.statuses.values()):
            if status.reconcile is not Reconcile.PENDING:
                continue
            if error := _timeout_error(cluster_run, status):
                cluster_run.report.failed(error)
            elif status.strategy is Strategy.DELETE:
                cluster_run.report.skipped(status.ref, "nothing is deleted after a failure")
    if len(run.report.errors) == before:
        run.report.failed(deadline)


def _timeout_error(run: RunContext, status: ObjectStatus) -> BundleError | None:
    ref, message = status.ref, status.message
    if status.actuation is Actuation.SUCCEEDED:
        detail = message or "its state was not seen"
        return WaitTimeoutError(run.cluster, ref, detail, retryable=True)
    if message.startswith(NEEDS):
        return SkipError(run.cluster, ref, message, retryable=True)
    if not message:
        return None
    if status.strategy is Strategy.APPLY:
        return ApplyError(run.cluster, ref, f"timed out: {message}", retryable=True)
    return removal_error(run, ref, f"timed out: {message}")
