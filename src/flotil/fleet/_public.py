"""The public names of `flotil.fleet`."""

from flotil.engine import NotRemovedError, SoakError
from flotil.fleet.api import (
    apply,
    check_removed,
    destroy,
    plan,
    plan_destroy,
    plan_release,
    plan_rollback,
    release,
    render,
    rollback,
    status,
)
from flotil.fleet.history_api import FleetHistory, HistoryOutcome, history
from flotil.fleet.hub_state import HubState
from flotil.fleet.model import (
    ApprovalError,
    ChangeGroup,
    DuplicateClusterError,
    FleetError,
    FleetPlan,
    FleetResult,
    FleetStatus,
    Outcome,
    Phase,
    PhaseChanged,
    RolloutError,
    StageChanged,
    StageState,
    StageStatus,
    UnexpectedPlanError,
)
from flotil.fleet.queue import WorkKey, WorkQueue, WorkRequest, WorkResult, WorkStatus
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import ClusterId, Member
from flotil.fleet.status_check import FleetCheck, check

__all__ = [
    "ApprovalError",
    "ChangeGroup",
    "ClusterId",
    "DuplicateClusterError",
    "Fleet",
    "FleetCheck",
    "FleetError",
    "FleetHistory",
    "FleetPlan",
    "FleetResult",
    "FleetStatus",
    "HistoryOutcome",
    "HubState",
    "Member",
    "NotRemovedError",
    "Outcome",
    "Phase",
    "PhaseChanged",
    "RolloutError",
    "SoakError",
    "StageChanged",
    "StageState",
    "StageStatus",
    "UnexpectedPlanError",
    "WorkKey",
    "WorkQueue",
    "WorkRequest",
    "WorkResult",
    "WorkStatus",
    "apply",
    "check",
    "check_removed",
    "destroy",
    "history",
    "plan",
    "plan_destroy",
    "plan_release",
    "plan_rollback",
    "release",
    "render",
    "rollback",
    "status",
]
