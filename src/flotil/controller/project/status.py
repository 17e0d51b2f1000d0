"""Summarize a Project's Bundles, and decide what becomes of those that have left it."""

from collections.abc import Sequence

from flotil.controller.bundle.resources import (
    APPROVE,
    DEPARTED,
    HANDED_OVER,
    HANDING_OVER,
    REMOVAL_FAILED,
    BundleResource,
    TargetResource,
)
from flotil.controller.runtime.conditions import READY, RECONCILING, STALLED, StatusSummary
from flotil.spec.requests import Suspensions
from flotil.spec.status import PendingApproval, ProjectBundleStatus, SourceStatus
from flotil.util.text import join_first

_MAX_MESSAGE = 300
_STUCK = ("Failed", "Unreachable", "Paused")


def removal_token(bundle: BundleResource) -> str:
    """Return the token for this departure only, so that it is void if the bundle comes back."""
    assert bundle.project is not None
    return f"remove-{bundle.key.name}-{bundle.project.departure}"


def is_handed_over(targets: Sequence[TargetResource]) -> bool:
    return all(target.status.reason == HANDED_OVER for target in targets)


def pending_approvals(
    bundle: BundleResource, targets: Sequence[TargetResource]
) -> list[PendingApproval]:
    name = bundle.key.name
    if not bundle.has_departed:
        own = bundle.status.awaiting
        return [PendingApproval(token=a.token, action=f"{a.action} of bundle {name}") for a in own]
    holding = [t for t in targets if t.status.reason == DEPARTED or t.status.phase in _STUCK]
    if not holding:
        return []
    clusters = join_first(sorted(target.cluster.name for target in holding))
    action = f"remove bundle {name}, which has left the project, from {clusters}"
    return [PendingApproval(token=removal_token(bundle), action=action)]


def bundle_status(
    name: str,
    bundle: BundleResource | None,
    targets: Sequence[TargetResource],
    commit: SourceStatus | None,
) -> ProjectBundleStatus:
    """Report a Bundle's own state only once it and its clusters have seen the commit."""
    if bundle is None or bundle.project is None:
        return ProjectBundleStatus(name=name, state="Progressing")
    status, link = bundle.status, bundle.project
    state, message = "Progressing", ""
    if bundle.has_departed:
        state, message = DEPARTED, "it has left the project, and its objects are not repaired"
        if not pending_approvals(bundle, targets):
            state, message = HANDING_OVER, "it has left the project, and others take its objects"
    elif _is_observed(bundle) and (link.commit == commit or bundle.meta.deleting):
        state, message = status.conditions[0].reason, status.conditions[0].message
        active = (each for each in targets if each.status.phase == "Ready")
        if state == "Ready":
            is_busy = any(bundle.is_behind(each) or not each.has_content for each in active)
            state, message = "Progressing" if is_busy else state, ""
    elif link.commit != commit and bundle.suspensions != Suspensions():
        message = "a change of its spec.namespace would wait until it is resumed everywhere"
    return ProjectBundleStatus(
        name=name,
        state=state,
        revision=status.revision,
        ready=status.ready,
        message=message[:_MAX_MESSAGE],
        departed=link.state in ("Departed", "Removing"),
    )


def stalled_bundles(bundles: Sequence[BundleResource]) -> list[BundleResource]:
    return [
        bundle
        for bundle in bundles
        if _is_observed(bundle)
        and any((c.type, c.status) == ("Stalled", "True") for c in bundle.status.conditions)
    ]


def summarize(
    entries: Sequence[ProjectBundleStatus],
    stalled: Sequence[BundleResource],
    pending: Sequence[PendingApproval],
    *,
    deleting: bool,
) -> StatusSummary:
    declared = [each for each in entries if not each.departed]
    ready = sum(each.state == "Ready" for each in declared)
    progress = f"{ready} of {len(declared)} bundles are ready"
    busy = [each for each in entries if each.state not in ("Ready", "Suspended", DEPARTED)]
    if stalled:
        state, reason = STALLED, REMOVAL_FAILED if deleting else "Failed"
        own = stalled[0].status.conditions[0].reason
        reason = own if own in ("RolledBack", "RollbackFailed") and not deleting else reason
        more = f" (and {len(stalled) - 1} more bundles)" if len(stalled) > 1 else ""
        message = f"{stalled[0].key.name}: {stalled[0].status.conditions[0].message[:600]}{more}"
    elif failed := [each for each in entries if each.departed and each.state == REMOVAL_FAILED]:
        state, reason, message = STALLED, REMOVAL_FAILED, f"{failed[0].name}: {failed[0].message}"
    elif deleting:
        state, reason = RECONCILING, "Removing"
        message = f"removing {join_first([each.name for each in entries])}"
    elif busy:
        is_held = any(each.state == "AwaitingApproval" for each in busy)
        state, reason = RECONCILING, "AwaitingApproval" if is_held else "Progressing"
        message = f"{progress}; waiting for {join_first([each.name for each in busy])}"
    else:
        suspended = f"; {len(declared) - ready} suspended" if ready < len(declared) else ""
        left = [each.name for each in entries if each.departed]
        departed = f"; departed: {join_first(left)}" if left else ""
        state, reason, message = READY, "Ready", progress + suspended + departed
    steps = (f"To {each.action}, run `flotil approve` ({APPROVE}={each.token})" for each in pending)
    told = [step for step, each in zip(steps, pending, strict=True) if each.token not in message]
    return StatusSummary(state, reason, ". ".join((message.rstrip("."), *told)))


def _is_observed(bundle: BundleResource) -> bool:
    status = bundle.status
    return status.observed_generation == bundle.meta.generation and bool(status.conditions)
