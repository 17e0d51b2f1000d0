"""Compute the desired BundleTargets from the Bundle and their current status.

`fleet.policy` holds the rules of a rollout. This module passes them each cluster's state, and turns
their decision into specs. Only a status for the current generation counts. A soak ends only once
each cluster has confirmed it, so an unreachable member or a dead replica opens no stage.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from msgspec import structs

from flotil.controller.bundle import holds, revisions
from flotil.controller.bundle.resources import HOLDER_PAUSED, BundleResource, TargetResource
from flotil.fleet.model import StageState
from flotil.fleet.policy.selection import assign_stages
from flotil.fleet.policy.stage_gates import (
    ClusterState,
    RolloutDecision,
    RolloutStage,
    RolloutStep,
    decide_open_stage,
)
from flotil.fleet.registry.member import ClusterId, Member
from flotil.spec.status import BundleResourceStatus, ClusterRef, TargetSpec

_FAILED = ("Failed", "Unreachable", "Drifted")


@dataclass(kw_only=True)
class DesiredTargets:
    observed: Mapping[ClusterId, TargetResource] = field(default_factory=dict)
    """The targets that this decision was based on."""
    changes: dict[ClusterId, TargetSpec] = field(default_factory=dict)
    deletions: list[TargetResource] = field(default_factory=list)
    """The targets to delete from the hub. Deleting one does not touch its cluster."""
    steps: dict[ClusterId, RolloutStep] = field(default_factory=dict)
    """The step of each selected cluster once the changes are written."""
    leaving: list[TargetResource] = field(default_factory=list)
    """The deselected targets whose removal has not been approved."""
    removing: list[TargetResource] = field(default_factory=list)
    removal_token: str = ""
    """The token that approves their removal, once it can be approved."""
    unknown: list[str] = field(default_factory=list)
    """The selected clusters that might still be aliases of deselected ones."""
    decision: RolloutDecision = field(default_factory=lambda: RolloutDecision(stages=()))
    stage_token: str = ""
    """The token that approves the current stage, once all its clusters have made a proposal."""
    approved: tuple[str, ...] = ()
    soaked: tuple[str, ...] = ()
    wake_at: float | None = None

    def at(self, step: RolloutStep) -> list[TargetResource]:
        keys = (key for key, reached in self.steps.items() if reached is step)
        return [self.observed[key] for key in keys if key in self.observed]


def desired_targets(
    bundle: BundleResource,
    status: BundleResourceStatus,
    members: Mapping[ClusterId, Member],
    targets: Mapping[ClusterId, TargetResource],
    now: float,
    outdated: Collection[ClusterId] = (),
) -> DesiredTargets:
    """Plan the rollout of the revision in `status`, which also lists the stages that have soaked.

    `outdated` names the clusters whose labels or variables have changed since their proposal.
    """
    rollout_id = status.rollout_id
    selected = {member.name: member for member in members.values() if bundle.selects(member)}
    found = {name: targets[each.id] for name, each in selected.items() if each.id in targets}
    stages = assign_stages(bundle.spec.rollout, list(selected.values()))
    timed = {}
    for stage in stages:
        for name in stage.clusters:
            member, target = selected[name], found.get(name)
            state = ClusterState(_step_of(member, target, rollout_id))
            if bundle.has_stages:
                state = _with_proposal(state.step, target, rollout_id, member.id in outdated)
            timed[name] = _with_soak(state, target, stage.name in status.soaked)

    tokens = _stage_tokens(stages, found, rollout_id)
    mass_deletes = (
        revisions.mass_delete_token(target.meta.uid, proposal)
        for target in found.values()
        if (proposal := target.status.proposal) and proposal.rollout_id == rollout_id
    )
    rollbacks = filter(None, (holds.mass_delete_token(each.status) for each in found.values()))
    given = revisions.approvals(bundle, rollout_id, (*tokens.values(), *mass_deletes, *rollbacks))
    approved = [name for name, token in tokens.items() if token in given]
    confirmed = {name: replace(state, ready_since=math.inf) for name, state in timed.items()}
    by_clock = decide_open_stage(stages, timed, now=now, approved=approved)
    decision = decide_open_stage(stages, confirmed, now=now, approved=approved)

    desired = DesiredTargets(observed=targets, decision=decision, approved=given)
    desired.wake_at = by_clock.wake_at
    starting, confirming = set(decision.start), set()
    if (index := decision.current) is not None:
        stage, stage_state = stages[index], decision.stages[index].state
        if stage_state is StageState.SOAKING and by_clock.current != index:
            confirming = {name for name in stage.clusters if timed[name].step is RolloutStep.READY}
        if stage_state is StageState.AWAITING_APPROVAL and stage.approval:
            covered = (n for s in stages if s.approval == stage.approval for n in s.clusters)
            if all(timed[name].step is not RolloutStep.CONNECTING for name in covered):
                desired.stage_token = tokens[stage.approval]
    changing = {name for name in starting if timed[name].has_changes}
    desired.soaked = tuple(
        stage.name
        for stage, stage_state in zip(stages, decision.stages, strict=True)
        if changing.isdisjoint(stage.clusters)
        and (stage.name in status.soaked or _has_soaked(stage, stage_state.state, timed))
    )
    # A hold would have begun, unless their stages tolerate these failures.
    failed = holds.find_failures(status, stages, found) if bundle.spec.rollback_on_failure else ()
    for name, member in selected.items():
        target = found.get(name)
        cluster = ClusterRef(**member.id._asdict())
        spec = TargetSpec(bundle=bundle.key.name, cluster=cluster, action="Deploy")
        if name in starting:
            proposal = target.status.proposal if target and bundle.has_stages else None
            number = proposal.number if proposal and name in changing else 0
            spec = structs.replace(
                spec, rollout_id=rollout_id, sources=status.sources, proposal=number
            )
        elif target and target.spec.action == "Deploy":
            confirm = target.status.ready_since if name in confirming else target.spec.confirm
            spec = structs.replace(target.spec, confirm=confirm, rollback=name in failed)
        if target is None or spec != target.spec:
            desired.changes[member.id] = spec
        desired.steps[member.id] = RolloutStep.RUNNING if name in starting else timed[name].step
    deselect(desired, bundle, rollout_id, members, targets, may_remove=decision.done)
    return desired


def desired_targets_on_deletion(
    members: Mapping[ClusterId, Member], targets: Mapping[ClusterId, TargetResource]
) -> DesiredTargets:
    """Plan the removal of a deleted Bundle. An unregistered cluster is left as it is."""
    desired = DesiredTargets(observed=targets)
    for cluster, target in targets.items():
        if cluster not in members or _is_removed(target):
            desired.deletions.append(target)
        else:
            desired.removing.append(target)
            if target.spec.action != "Remove":
                desired.changes[cluster] = structs.replace(target.spec, action="Remove")
    return desired


def _step_of(member: Member, target: TargetResource | None, rollout_id: str) -> RolloutStep:
    """Return how far a cluster has come with the revision, ignoring any later proposal."""
    if member.paused:
        return RolloutStep.PAUSED
    if target is None or (target.spec.action, target.spec.rollout_id) != ("Deploy", rollout_id):
        return RolloutStep.PENDING
    status = target.status
    confirming = target.spec.confirm and target.spec.confirm == status.ready_since
    if not (target.is_observed or confirming) or status.rollout_id != rollout_id:
        return RolloutStep.RUNNING
    if status.phase in _FAILED:
        return RolloutStep.FAILED
    if status.phase == "Skipped":
        return RolloutStep.ALIAS
    if status.reason == HOLDER_PAUSED:
        return RolloutStep.PAUSED
    return RolloutStep.READY if status.phase == "Ready" else RolloutStep.RUNNING


def _with_proposal(
    step: RolloutStep, target: TargetResource | None, rollout_id: str, is_outdated: bool
) -> ClusterState:
    """Make a cluster whose content changed wait for its stage again, even at the same revision.

    A cluster whose render failed counts as unchanged. Starting it admits nothing, and only makes it
    report its failure.
    """
    if step in (RolloutStep.PAUSED, RolloutStep.ALIAS):
        return ClusterState(step, has_changes=False)
    unknown = ClusterState(RolloutStep.CONNECTING, has_changes=False)
    proposal = target.status.proposal if target and target.spec.action == "Deploy" else None
    if target is None or proposal is None or proposal.rollout_id != rollout_id:
        return unknown
    if is_outdated and step in (RolloutStep.PENDING, RolloutStep.READY):
        return unknown
    if step is RolloutStep.RUNNING and not (proposal.number or target.is_observed):
        return unknown
    if target.is_admitted:
        # It reports Ready while it is repaired to its old content, if it cannot render the new.
        is_behind = step is RolloutStep.READY and target.has_change
        return ClusterState(RolloutStep.RUNNING if is_behind else step)
    if target.has_change:
        return unknown if is_outdated else ClusterState(RolloutStep.PENDING)
    return ClusterState(step, has_changes=False)


def _with_soak(
    state: ClusterState, target: TargetResource | None, stage_soaked: bool
) -> ClusterState:
    if target is None or state.step is not RolloutStep.READY:
        return state
    since = target.status.ready_since
    try:
        seconds = datetime.fromisoformat(since).timestamp()
    except ValueError:
        return replace(state, soaked=stage_soaked)
    confirmed = target.is_observed and target.spec.confirm == since
    return replace(state, ready_since=seconds, soaked=confirmed or stage_soaked)


def _has_soaked(
    stage: RolloutStage, stage_state: StageState, states: Mapping[str, ClusterState]
) -> bool:
    """Whether the stage completed its soak. One that passed with no changes has not."""
    ready = [states[name] for name in stage.clusters if states[name].step is RolloutStep.READY]
    served = bool(ready) and all(state.soaked for state in ready)
    return bool(stage.soak) and stage_state is StageState.DONE and served


def _stage_tokens(
    stages: Sequence[RolloutStage], targets: Mapping[str, TargetResource], rollout_id: str
) -> dict[str, str]:
    """Return the token for each approval. It stays the same while its changes are applied."""
    changes: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for stage in stages:
        for target in filter(None, map(targets.get, stage.clusters)):
            proposal = target.status.proposal
            if not (stage.approval and proposal and proposal.rollout_id == rollout_id):
                continue
            if target.has_change or target.is_admitted:
                changes[stage.approval].append((target.meta.uid, proposal.number))
    return {name: revisions.stage_token(rollout_id, name, each) for name, each in changes.items()}


def deselect(
    desired: DesiredTargets,
    bundle: BundleResource,
    rollout_id: str,
    members: Mapping[ClusterId, Member],
    targets: Mapping[ClusterId, TargetResource],
    *,
    may_remove: bool,
) -> None:
    deselected = []
    for cluster, target in targets.items():
        if cluster in desired.steps:
            continue
        untouched = target.spec.action == "Deploy" and not target.spec.rollout_id
        is_clean = _is_removed(target) or (untouched and not target.status.namespace)
        if is_clean or cluster not in members:
            desired.deletions.append(target)
        else:
            deselected.append(target)
    # As with pruning, removal waits until the rollout is done. It also waits for each selected
    # cluster to report its inventory, since that cluster may be an alias of a deselected one.
    desired.unknown = sorted(
        cluster.name
        for cluster in (desired.steps if deselected else ())
        if cluster not in targets or not targets[cluster].status.inventory
    )
    if may_remove and deselected and not desired.unknown:
        desired.removal_token = revisions.removal_token(
            rollout_id, (t.meta.uid for t in deselected)
        )
    approved = desired.removal_token in revisions.annotated_tokens(bundle.meta)
    for target in deselected:
        remove = approved or (target.spec.action, target.spec.rollout_id) == ("Remove", rollout_id)
        if remove:
            spec = structs.replace(target.spec, action="Remove", rollout_id=rollout_id, confirm="")
        else:
            spec = structs.replace(target.spec, action="Leave", confirm="")
        (desired.removing if remove else desired.leaving).append(target)
        if spec != target.spec:
            desired.changes[target.cluster] = spec


def _is_removed(target: TargetResource) -> bool:
    return (
        target.spec.action == "Remove" and target.is_observed and target.status.phase == "Removed"
    )
