"""Summarize a Bundle's targets in a status whose size does not depend on their number."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from flotil.controller.bundle import holds, revisions
from flotil.controller.bundle.resources import APPROVE, BundleResource, TargetResource
from flotil.controller.bundle.rollout import DesiredTargets
from flotil.controller.runtime.conditions import (
    READY,
    RECONCILING,
    STALLED,
    SUSPENDED,
    StatusSummary,
)
from flotil.fleet.model import StageState
from flotil.fleet.policy.stage_gates import RolloutStep
from flotil.spec.status import BundleResourceStatus, ClusterCounts, PendingApproval
from flotil.util.text import join_first

MASS_DELETE = "MassDelete"
"""The reason of a target that needs an approval."""
_MAX_MASS_DELETES = 5


def count_clusters(desired: DesiredTargets) -> ClusterCounts:
    steps = Counter(desired.steps.values())
    drifted = sum(each.status.phase == "Drifted" for each in desired.at(RolloutStep.FAILED))
    return ClusterCounts(
        selected=len(desired.steps),
        ready=steps[RolloutStep.READY],
        progressing=steps[RolloutStep.RUNNING],
        pending=steps[RolloutStep.PENDING] + steps[RolloutStep.CONNECTING],
        failed=steps[RolloutStep.FAILED] - drifted,
        drifted=drifted,
        paused=steps[RolloutStep.PAUSED],
        skipped=steps[RolloutStep.ALIAS],
        deselected=len(desired.leaving) + len(desired.removing),
        rolled_back=sum(
            holds.is_back_alone(each.status) for each in desired.at(RolloutStep.FAILED)
        ),
    )


def count_unjudged(desired: DesiredTargets) -> int:
    return sum(each.status.unjudged for each in desired.at(RolloutStep.READY))


def pending_approvals(desired: DesiredTargets, rollout_id: str) -> tuple[PendingApproval, ...]:
    wanted, approved = {}, desired.approved
    if desired.stage_token and desired.decision.current is not None:
        stage = desired.decision.stages[desired.decision.current]
        wanted[desired.stage_token] = f"open stage {stage.name}"
    refused = defaultdict(list)
    for target in desired.at(RolloutStep.FAILED):
        is_own = target.status.reason == MASS_DELETE and not holds.is_under_way(target.status)
        if is_own and (proposal := target.status.proposal):
            refused[revisions.mass_delete_token(target.meta.uid, proposal)].append(target)
    for token in sorted(refused)[:_MAX_MASS_DELETES]:
        wanted[token] = f"delete many objects on {_names(refused[token])}"
    if beyond := [target for target in desired.removing if target.status.reason == MASS_DELETE]:
        token = revisions.token(rollout_id, revisions.DESTROY_BEYOND)
        wanted[token] = f"delete objects that are not the bundle's on {_names(beyond)}"
    if desired.leaving and desired.removal_token:
        wanted[desired.removal_token] = f"remove the bundle from {_names(desired.leaving)}"
    own = (PendingApproval(token=t, action=a) for t, a in wanted.items() if t not in approved)
    return *own, *pending_rollbacks(desired)


def pending_rollbacks(desired: DesiredTargets) -> list[PendingApproval]:
    refused = defaultdict(list)
    for target in desired.observed.values():
        token = holds.mass_delete_token(target.status)
        if token and target.status.reason == MASS_DELETE and token not in desired.approved:
            refused[token].append(target)
    return [
        PendingApproval(token=token, action=f"delete many objects to roll back {_names(targets)}")
        for token, targets in sorted(refused.items())[:_MAX_MASS_DELETES]
    ]


def summarize(desired: DesiredTargets, status: BundleResourceStatus) -> StatusSummary:
    state, reason, message = _summarize_rollout(desired, status.clusters)
    if desired.leaving and desired.unknown:
        until = f"can be cleaned once {join_first(desired.unknown)} has the bundle"
        message = f"{message.rstrip('.')}. Deselected {_names(desired.leaving)} {until}"
    return StatusSummary(state, reason, with_approvals(message, status.awaiting))


def summarize_removal(desired: DesiredTargets, pending: Sequence[PendingApproval]) -> StatusSummary:
    started = [t for t in desired.removing if t.is_observed and t.spec.action == "Remove"]
    if stuck := [t for t in started if t.status.phase in ("Failed", "Unreachable", "Paused")]:
        message = with_approvals(_first_message(stuck), pending)
        return StatusSummary(STALLED, "RemovalFailed", message)
    return StatusSummary(RECONCILING, "Removing", f"removing it from {_names(desired.removing)}")


def summarize_suspension(
    bundle: BundleResource, targets: Collection[TargetResource]
) -> StatusSummary:
    if busy := [t for t in targets if t.status.phase in ("Applying", "Removing")]:
        return StatusSummary(RECONCILING, "Suspending", f"stopping on {_names(busy)}")
    effect, hold = "nothing is changed", bundle.status.hold
    if bundle.meta.deleting:
        effect = "its deletion waits until it is resumed"
    elif hold and any(holds.is_due(hold, each.status) for each in targets):
        effect = "its rollback waits until it is resumed"
    how = bundle.suspensions.suspension or "suspended"
    return StatusSummary(SUSPENDED, "Suspended", f"it is {how}, so {effect}")


def _summarize_rollout(desired: DesiredTargets, counts: ClusterCounts) -> StatusSummary:
    decision, failed = desired.decision, desired.at(RolloutStep.FAILED)
    progress = f"{counts.ready} of {counts.selected} clusters are ready"
    if not counts.selected:
        message = "spec.clusters selects no cluster of this namespace or a shared one"
        return StatusSummary(STALLED, "NoClusters", message)
    if decision.current is not None:
        stage = decision.stages[decision.current]
        if stage.state is StageState.BLOCKED:
            cause = _first_message(failed) if failed else stage.reason
            return StatusSummary(STALLED, "Blocked", f"stage {stage.name} is blocked: {cause}")
        # No approval is requested until every cluster of the stage has made a proposal.
        if stage.state is StageState.SOAKING or desired.stage_token:
            return StatusSummary(RECONCILING, stage.state, f"stage {stage.name}: {stage.reason}")
        busy = desired.at(RolloutStep.RUNNING)
        if held := failed or [t for t in busy if t.is_observed and t.status.phase == "Waiting"]:
            progress += f"; {_first_message(held)}"
        return StatusSummary(RECONCILING, "Progressing", progress)
    if failed:
        reason = "Failed" if counts.failed else "Drifted"
        return StatusSummary(STALLED, reason, _first_message(failed))
    if desired.removing:
        return summarize_removal(desired, ())
    if not counts.ready:
        return StatusSummary(STALLED, "Paused", "every selected cluster is paused")
    paused = f"; {counts.paused} paused" if counts.paused else ""
    if unjudged := count_unjudged(desired):
        progress += f"; the health of {unjudged} of their objects could not be judged"
    return StatusSummary(READY, "Ready", progress + paused)


def _names(targets: Sequence[TargetResource]) -> str:
    return join_first(sorted(target.cluster.name for target in targets))


def _first_message(targets: Sequence[TargetResource]) -> str:
    first = min(targets, key=lambda target: target.cluster)
    more = f" (and {len(targets) - 1} more clusters)" if len(targets) > 1 else ""
    return f"{first.cluster.name}: {first.status.message[:600]}{more}"


def with_approvals(message: str, pending: Sequence[PendingApproval]) -> str:
    steps = (f"To {each.action}, run `flotil approve` ({APPROVE}={each.token})" for each in pending)
    return ". ".join((message.rstrip("."), *steps)) if pending else message
