"""Compute the targets and the status of a Bundle while no stage is open, as during a hold."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from flotil.controller.bundle import holds, revisions
from flotil.controller.bundle import status as summaries
from flotil.controller.bundle.resources import HOLDER_PAUSED, BundleResource, TargetResource
from flotil.controller.bundle.rollout import DesiredTargets, deselect
from flotil.controller.runtime.conditions import RECONCILING, STALLED, StatusSummary
from flotil.fleet.policy.stage_gates import RolloutStep
from flotil.fleet.registry.member import ClusterId, Member
from flotil.spec.status import BundleResourceStatus, ClusterRef, Hold, PendingApproval, TargetSpec
from flotil.util.text import join_first

ROLLING_BACK, ROLLED_BACK, ROLLBACK_FAILED = "RollingBack", "RolledBack", "RollbackFailed"


def desired_targets(
    bundle: BundleResource,
    status: BundleResourceStatus,
    members: Mapping[ClusterId, Member],
    targets: Mapping[ClusterId, TargetResource],
) -> DesiredTargets:
    """Admit nothing. A cluster that joins gets a target, which waits for the hold to end."""
    hold, desired = status.hold, DesiredTargets(observed=targets)
    assert hold is not None
    restore = holds.restore_token(hold, targets.values())
    tokens = revisions.token(hold.id, revisions.MASS_DELETE), restore
    given = revisions.approvals(bundle, status.rollout_id, tokens)
    desired.approved = tuple(token for token in tokens if token in given)
    for key, member in members.items():
        if bundle.selects(member):
            target = targets.get(key)
            desired.steps[key] = _step_of(hold, member, target, desired.approved)
            if target is None or target.spec.action != "Deploy":
                cluster = ClusterRef(**key._asdict())
                spec = TargetSpec(bundle=bundle.key.name, cluster=cluster, action="Deploy")
                desired.changes[key] = spec
            elif restore in given and target.status.hold and holds.awaits_restore(hold, target):
                desired.changes[key] = replace(target.spec, restore=target.status.hold.unpinned)
    deselect(desired, bundle, status.rollout_id, members, targets, may_remove=False)
    return desired


def awaiting(
    bundle: BundleResource, asked: PendingApproval, targets: Mapping[ClusterId, TargetResource]
) -> tuple[BundleResourceStatus, StatusSummary, DesiredTargets]:
    """Wait for the approval of new gates or of a deletion. For that, each target shows its plan."""
    desired = DesiredTargets(observed=targets)
    for key, target in targets.items():
        if bundle.meta.deleting and target.spec.action == "Deploy":
            desired.changes[key] = replace(target.spec, action="Leave", confirm="")
    message = summaries.with_approvals("this hub has separate approvers", [asked])
    summary = StatusSummary(RECONCILING, "AwaitingApproval", message)
    return replace(bundle.status, awaiting=(asked,)), summary, desired


def _step_of(
    hold: Hold, member: Member, target: TargetResource | None, approved: Collection[str]
) -> RolloutStep:
    if member.paused or (target and target.status.reason == HOLDER_PAUSED):
        return RolloutStep.PAUSED
    if target and target.status.phase == "Skipped":
        return RolloutStep.ALIAS
    if target is None or not target.status.content:
        return RolloutStep.PENDING
    if (part := holds.part_in(hold, target.status)) is None:
        return RolloutStep.RUNNING
    # An approval answers the failure that the status still shows.
    is_refused = target.status.reason == summaries.MASS_DELETE
    if is_refused and holds.mass_delete_token(target.status) in approved:
        return RolloutStep.RUNNING
    if part.unpinned and not part.record and part.unpinned == target.spec.restore:
        return RolloutStep.FAILED if target.is_observed else RolloutStep.RUNNING
    if part.state == "Impossible" or target.status.phase in ("Failed", "Unreachable", "Drifted"):
        return RolloutStep.FAILED
    if part.state == ROLLING_BACK or target.status.phase == "Applying":
        return RolloutStep.RUNNING
    return RolloutStep.READY if target.status.phase == "Ready" else RolloutStep.PENDING


def summarize(
    desired: DesiredTargets, status: BundleResourceStatus, problem: str
) -> tuple[BundleResourceStatus, StatusSummary]:
    """`problem` says why the spec or the sources cannot be read, if they cannot."""
    hold = status.hold
    assert hold is not None
    restored, failed, away, busy = defaultdict(list), [], [], []
    for key, step in sorted(desired.steps.items()):
        if (target := desired.observed.get(key)) is None or step is RolloutStep.ALIAS:
            continue
        part, there = holds.part_in(hold, target.status), target.status
        if part and part.state == ROLLED_BACK:
            restored[part.restored].append(key.name)
        elif not holds.is_due(hold, there):
            busy += [key.name] if step is RolloutStep.RUNNING and not part else []
        elif step is RolloutStep.PAUSED or there.phase == "Unreachable":
            away.append(key.name)
        elif part and step is RolloutStep.FAILED and key not in desired.changes:
            failed.append((target, part.message or there.message))
        else:
            busy.append(key.name)

    pending = *summaries.pending_rollbacks(desired), *_pending_restore(hold, desired)
    counts = summaries.count_clusters(desired)
    counts = replace(counts, rolled_back=sum(map(len, restored.values())))
    status = replace(
        status,
        approved=desired.approved,
        awaiting=pending,
        clusters=counts,
        ready=f"{counts.ready}/{counts.selected}",
        unjudged=summaries.count_unjudged(desired),
    )

    state, reason = (RECONCILING, ROLLING_BACK) if busy or away else (STALLED, ROLLED_BACK)
    told = [f"{join_first(names)} returned to {name}" for name, names in restored.items()][:3]
    if failed:
        state, reason = (RECONCILING, ROLLING_BACK) if busy else (STALLED, ROLLBACK_FAILED)
        more = f" (and {len(failed) - 1} more clusters)" if len(failed) > 1 else ""
        told.append(f"{failed[0][0].cluster.name} is not back: {failed[0][1][:250]}{more}")
    if busy:
        told.append(f"waiting for {join_first(busy)}")
    if away:
        told.append(f"{join_first(away)} will go back once reachable and not paused")
    if not told:
        told.append("no cluster has it, so none went back")
    unwell = [t for t in desired.at(RolloutStep.FAILED) if not holds.is_due(hold, t.status)]
    if unwell:
        told.append(f"{unwell[0].cluster.name}: {unwell[0].status.message[:150]}")
    parts = (holds.part_in(hold, each.status) for each in desired.observed.values())
    problem = problem or min((each.error for each in parts if each and each.error), default="")
    message = f"{describe(hold)}: {'; '.join(told)}"
    if reason == ROLLED_BACK:
        message += ". It is held until its content changes, or `flotil resume` ends the hold"
    message = summaries.with_approvals(message, pending)
    if problem:
        message += f". No change can be seen at present: {problem}"
    return status, StatusSummary(state, reason, message)


def _pending_restore(hold: Hold, desired: DesiredTargets) -> list[PendingApproval]:
    """Ask once every cluster that answers has found its destination, so that one token does."""
    targets = desired.observed.values()
    token = holds.restore_token(hold, targets)
    names = sorted(each.cluster.name for each in targets if holds.awaits_restore(hold, each))
    running = (each.status for each in desired.at(RolloutStep.RUNNING))
    is_choosing = any(holds.is_due(hold, e) and not holds.is_under_way(e) for e in running)
    if not names or is_choosing or token in desired.approved:
        return []
    action = f"return {join_first(names)} to manifests that this Bundle did not apply"
    return [PendingApproval(token=token, action=action)]


def describe(hold: Hold) -> str:
    """Say why the rollout was stopped."""
    name = f"revision {hold.revision}" if hold.revision else "the newest revision"
    if hold.cause:
        return f"{name} failed ({hold.cause[:300]})"
    why = f" ({hold.message[:150]})" if hold.message else ""
    return f"{hold.user[:100] or 'a request'} stopped {name}{why}"
