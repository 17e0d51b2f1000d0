"""Decide which stage of a rollout is open, and which of its clusters may start.

No cluster is changed until each stage before its own is done: all of that stage's clusters have
finished, no more have failed than it tolerates, and the others have stayed ready through its soak.
Approvals and soaks guard changes, so a rollout that changes nothing needs neither.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from flotil.fleet.model import StageState, StageStatus
from flotil.util.text import join_first


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutStage:
    """A stage with the names of its clusters. A limit of None is no limit."""

    name: str
    clusters: tuple[str, ...]
    max_parallel: int | None = None
    max_failures: int | None = None
    soak: float = 0.0
    approval: str | None = None
    """The name under which the stage is approved, or None if it needs no approval."""

    def is_approved(self, approved: Collection[str]) -> bool:
        return self.approval is None or self.approval in approved


class RolloutStep(Enum):
    """The progress of one cluster towards the content that is being rolled out."""

    PENDING = auto()
    CONNECTING = auto()
    """It is not yet known to answer. It cannot start, and does not count against `max_parallel`."""
    RUNNING = auto()
    """It has started, and is neither ready nor failed."""
    READY = auto()
    FAILED = auto()
    """It has failed, or is offline."""
    PAUSED = auto()
    ALIAS = auto()
    """It is an alias of a cluster in this stage or an earlier one, whose state counts instead."""
    BEHIND = auto()
    """It has not passed its stage with this content, and this run is not going to change it."""


@dataclass(frozen=True, slots=True)
class ClusterState:
    """A ready cluster has finished its soak if `soaked`, or one soak after `ready_since`."""

    step: RolloutStep = RolloutStep.PENDING
    ready_since: float = math.inf
    soaked: bool = False
    has_changes: bool = True
    """Whether this rollout changes the cluster, or has changed it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutDecision:
    """`current` indexes the first stage that is not done. `wake_at` is when its soak ends."""

    stages: tuple[StageStatus, ...]
    current: int | None = None
    start: tuple[str, ...] = ()
    wake_at: float | None = None

    @property
    def done(self) -> bool:
        return self.current is None


_UNSTARTED = (RolloutStep.PENDING, RolloutStep.CONNECTING)
_PENDING = ClusterState()


def decide_open_stage(
    stages: Sequence[RolloutStage],
    states: Mapping[str, ClusterState],
    *,
    now: float = 0.0,
    approved: Collection[str] = (),
) -> RolloutDecision:
    """Return the state of each stage, and the clusters of the open one that may start now.

    A cluster without a state is pending, with changes. `approved` has the approved stages' names.
    """
    members = [{name: states.get(name, _PENDING) for name in stage.clusters} for stage in stages]
    last_to_change = max(
        (index for index, each in enumerate(members) if _has_changes_to_start(each)), default=-1
    )
    statuses: list[StageStatus] = []
    for index, (stage, own) in enumerate(zip(stages, members, strict=True)):
        later, guards_a_change = stages[index + 1 :], index < last_to_change
        soak_ends = _end_of_soak(stage, own, guards_a_change=guards_a_change)
        state, reason = _stage_state(
            stage,
            own,
            soaking=soak_ends > now,
            approved=stage.is_approved(approved),
            guards_a_change=guards_a_change,
        )
        statuses.append(stage_status(stage, state, reason))
        if state is StageState.DONE:
            continue
        limit = len(own) if stage.max_parallel is None else stage.max_parallel
        room = max(limit - len(_names_at(own, RolloutStep.RUNNING)), 0)
        next_up = _names_at(own, RolloutStep.PENDING)[:room]
        return RolloutDecision(
            stages=(*statuses, *map(stage_status, later)),
            current=index,
            start=tuple(next_up) if state is StageState.RUNNING else (),
            wake_at=soak_ends if state is StageState.SOAKING and soak_ends < math.inf else None,
        )
    return RolloutDecision(stages=tuple(statuses))


def stage_status(
    stage: RolloutStage, state: StageState = StageState.PENDING, reason: str = ""
) -> StageStatus:
    return StageStatus(
        name=stage.name,
        clusters=stage.clusters,
        state=state,
        reason=reason,
        soak=stage.soak,
        approval=stage.approval or "" if state is StageState.AWAITING_APPROVAL else "",
    )


def _names_at(own: Mapping[str, ClusterState], *steps: RolloutStep) -> list[str]:
    return [name for name, state in own.items() if state.step in steps]


def _has_changes_to_start(own: Mapping[str, ClusterState]) -> bool:
    return any(state.has_changes and state.step in _UNSTARTED for state in own.values())


def _end_of_soak(
    stage: RolloutStage, own: Mapping[str, ClusterState], *, guards_a_change: bool
) -> float:
    """Return when the soak ends. An unchanged cluster soaks only if a later stage has changes."""
    ends = (
        state.ready_since + stage.soak
        for state in own.values()
        if state.step is RolloutStep.READY
        and not state.soaked
        and (state.has_changes or guards_a_change)
    )
    return max(ends, default=-math.inf) if stage.soak else -math.inf


def _stage_state(
    stage: RolloutStage,
    own: Mapping[str, ClusterState],
    *,
    soaking: bool,
    approved: bool,
    guards_a_change: bool,
) -> tuple[StageState, str]:
    failed = _names_at(own, RolloutStep.FAILED)
    if stage.max_failures is not None and len(failed) > stage.max_failures:
        reason = f"{join_first(failed)} failed, and maxFailures is {stage.max_failures}"
        return StageState.BLOCKED, reason
    # A stage whose clusters are all paused has not tested the change.
    if guards_a_change and own and len(_names_at(own, RolloutStep.PAUSED)) == len(own):
        return StageState.BLOCKED, f"all its clusters are paused: {join_first(stage.clusters)}"
    paused = _names_at(own, RolloutStep.PAUSED)
    if guards_a_change and paused and len(paused) + len(failed) == len(own):
        return StageState.BLOCKED, f"{join_first(paused)} is paused, and the rest failed"
    if not approved and _has_changes_to_start(own):
        return StageState.AWAITING_APPROVAL, "it needs approval"
    if _names_at(own, *_UNSTARTED, RolloutStep.RUNNING):
        return StageState.RUNNING, ""
    if guards_a_change and (behind := _names_at(own, RolloutStep.BEHIND)):
        return StageState.BLOCKED, f"this revision has not passed it on {join_first(behind)}"
    if soaking:
        return StageState.SOAKING, f"it must stay ready for {stage.soak:g}s"
    if failed:
        return StageState.DONE, f"{join_first(failed)} failed"
    return StageState.DONE, "" if own else "it has no clusters"
