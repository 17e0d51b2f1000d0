"""Say what the result of a run means for a notification, in the events that a hub has."""

from collections.abc import Iterator, Sequence

from flotil.engine import DependencyError, Result
from flotil.fleet.model import ApprovalError, FleetResult, Outcome, Phase
from flotil.fleet.registry.member import CONTEXT, ClusterId
from flotil.notify.messages import line_of
from flotil.spec.notify import NotifyEvent
from flotil.spec.notify_status import BundleNews, CommitState
from flotil.util.text import join_first

_WRITES = ("created", "updated", "replaced", "adopted", "joined", "deleted", "released")


def as_fleet_result(result: Result) -> FleetResult:
    outcome = Outcome(
        cluster=result.cluster,
        id=ClusterId(CONTEXT, "", result.cluster),
        phase=Phase.FAILED if result.errors else Phase.READY,
        errors=result.errors,
        rollback=result.rollback,
        result=result,
    )
    return FleetResult(bundle=result.bundle, clusters=(outcome,))


def news_of(report: FleetResult, verb: str) -> Iterator[BundleNews]:
    """Yield the ways to tell of one bundle, of which a destination gets the first that it wants.

    An apply that changes nothing yields none, and nor does a bundle that only waits for another.
    """
    results = [each.result for each in report.clusters if each.result]
    revision = join_first(sorted({each.revision for each in results} - {""}))

    def news(event: NotifyEvent, cause: str) -> BundleNews:
        return BundleNews(bundle=report.bundle, event=event, cause=cause, revision=revision)

    waiting = [each for each in report.clusters if each.phase is Phase.PENDING]
    held = {e for each in waiting for e in each.errors if isinstance(e, DependencyError)}
    approvals = [each for each in report.errors if isinstance(each, ApprovalError)]
    errors = [each for each in report.errors if each not in (*held, *approvals)]
    back = {name: each for name, each in report.rollbacks.items() if each.ok}
    if errors and not (held and errors == [report.halted]):
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        cause = "; ".join(filter(None, (f"{errors[0]}{more}", report.describe_restored())))
        is_restored = verb == "apply" and back and back == report.rollbacks
        if is_restored:
            yield news("rollback", cause)
        yield news("failure", cause)
        if not is_restored and (report.rollbacks or verb == "rollback"):
            yield news("rollback", cause)
    elif approvals:
        yield news("approval", approvals[0].message)
    elif verb == "rollback" and back:
        yield news("rollback", "; ".join(f"{name}: {each}" for name, each in back.items()))
    elif verb == "apply" and not held:
        summary = str(report).partition(": ")[2]
        is_recovery = any(each.recovered for each in results)
        if is_recovery:
            yield news("recovery", summary)
        if is_recovery or any(getattr(each.stats, name) for each in results for name in _WRITES):
            yield news("success", summary)


def commit_state(
    news: Sequence[BundleNews], reports: Sequence[FleetResult]
) -> tuple[CommitState, str]:
    if failed := [each for each in news if each.event in ("failure", "rollback")]:
        return "failure", line_of(failed[0])
    if waiting := [each for each in news if each.event == "approval"]:
        return "pending", line_of(waiting[0])
    if any(report.errors for report in reports):
        return "pending", "Waiting for a dependency"
    return "success", "Rolled out"
