"""The results, events and errors of the fleet verbs. Secret values are already masked in them."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from flotil.engine import (
    BundleError,
    BundleStatus,
    Change,
    CombinedError,
    Event,
    Plan,
    Result,
    Rollback,
)
from flotil.errors import ClusterError, FlotilError
from flotil.fleet.registry.member import ClusterId
from flotil.util.text import join_first


class Phase(StrEnum):
    """The state of one cluster in a run. Later releases may add members."""

    PENDING = "Pending"
    """The cluster has not started. In a result, this means that the rollout stopped before it."""
    APPLYING = "Applying"
    SOAKING = "Soaking"
    REMOVING = "Removing"
    ROLLING_BACK = "RollingBack"
    READY = "Ready"
    APPLIED = "Applied"
    """The objects were written, but the run did not wait for them to be ready."""
    READ = "Read"
    """Its plan or its status was read."""
    REMOVED = "Removed"
    RELEASED = "Released"
    ROLLED_BACK = "RolledBack"
    ABSENT = "Absent"
    """It does not hold the bundle."""
    DESELECTED = "Deselected"
    """It is no longer selected, and still holds the bundle."""
    PAUSED = "Paused"
    SKIPPED = "Skipped"
    """It was left alone for the outcome's `reason`, which is not a failure."""
    UNCHECKED = "Unchecked"
    """It is not selected and could not be read, so whether it holds the bundle is not known."""
    FAILED = "Failed"
    TIMED_OUT = "TimedOut"
    UNREACHABLE = "Unreachable"


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """The outcome of one verb on one cluster. `reason` is one line, without the cluster's name.

    The verb sets `plan`, `result` or `status` if the cluster got that far. Each of `result.objects`
    has the object's UID and resourceVersion.
    """

    cluster: str
    id: ClusterId
    phase: Phase
    reason: str = ""
    selected: bool = True
    stage: str = ""
    errors: tuple[FlotilError, ...] = ()
    revision: str = ""
    """The revision that its inventory records."""
    deferred: bool = False
    """In a project's preview: nothing can be shown until the bundle's dependencies are applied."""
    rollback: Rollback | None = None
    """What a rollback returned to, or what was restored after the rollout failed."""
    plan: Plan | None = field(default=None, repr=False)
    result: Result | None = field(default=None, repr=False)
    status: BundleStatus | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return not self.errors

    def __str__(self) -> str:
        return f"{self.cluster}: {self.phase}" + (f": {self.reason}" if self.reason else "")


class StageState(StrEnum):
    """The state of one stage of a rollout."""

    PENDING = "Pending"
    AWAITING_APPROVAL = "AwaitingApproval"
    RUNNING = "Running"
    SOAKING = "Soaking"
    BLOCKED = "Blocked"
    DONE = "Done"


@dataclass(frozen=True, slots=True, kw_only=True)
class StageStatus:
    """One stage and its clusters. `soak` is in seconds."""

    name: str
    clusters: tuple[str, ...]
    state: StageState = StageState.PENDING
    reason: str = ""
    soak: float = 0.0
    approval: str = ""
    """The name to approve, if the stage has changes that wait, or will wait, for approval."""

    def __str__(self) -> str:
        return f"stage {self.name}: {self.state}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, slots=True, kw_only=True)
class ChangeGroup:
    """The changes that exactly these clusters have in common, deletions first.

    An update's fields may be spread over several groups. `also` is true if each of these clusters
    is in an earlier group too, so that these changes are in addition to that group's.
    """

    clusters: tuple[str, ...]
    changes: tuple[Change, ...]
    also: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetReport:
    """The outcome on each cluster that a verb concerns, in the fleet's order.

    `warnings` are about the fleet; those of one cluster are in its plan or result.
    """

    bundle: str
    clusters: tuple[Outcome, ...]
    warnings: tuple[str, ...] = ()

    @property
    def errors(self) -> tuple[FlotilError, ...]:
        return tuple(error for outcome in self.clusters for error in outcome.errors)

    @property
    def ok(self) -> bool:
        return not self.errors

    def select(self, *phases: Phase) -> list[Outcome]:
        """Return the outcomes that are in one of these phases."""
        return [outcome for outcome in self.clusters if outcome.phase in phases]

    def __getitem__(self, cluster: str) -> Outcome:
        return {outcome.cluster: outcome for outcome in self.clusters}[cluster]

    def __str__(self) -> str:
        counts = Counter(outcome.phase for outcome in self.clusters)
        parts = (f"{counts[phase]} {phase}" for phase in Phase if counts[phase])
        return f"bundle {self.bundle}: {', '.join(parts) or 'no clusters'}"


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetPlan(FleetReport):
    """Each cluster's plan, and the changes in groups, largest first. `digest` is for `expect`."""

    groups: tuple[ChangeGroup, ...] = ()
    stages: tuple[StageStatus, ...] = ()
    digest: str = ""

    @property
    def has_changes(self) -> bool:
        """Whether a run would write any object on any cluster."""
        return any(each.deferred or (each.plan and each.plan.has_changes) for each in self.clusters)


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetResult(FleetReport):
    """The result of a run. `halted` says why a rollout stopped, unless a cluster's error does."""

    stages: tuple[StageStatus, ...] = ()
    halted: FlotilError | None = None
    seconds: float = 0.0

    @property
    def errors(self) -> tuple[FlotilError, ...]:
        errors = tuple(error for outcome in self.clusters for error in outcome.errors)
        return (*errors, self.halted) if self.halted else errors

    @property
    def rollbacks(self) -> dict[str, Rollback]:
        """How each cluster went back, or why it did not."""
        return {each.cluster: each.rollback for each in self.clusters if each.rollback}

    def describe_restored(self) -> str:
        """Say in one line what was rolled back after a failure, if that was asked for."""
        groups: dict[str, list[str]] = {}
        for name, each in self.rollbacks.items():
            if each.automatic:
                groups.setdefault(str(each), []).append(name)
        return "; ".join(f"{join_first(names)}: {text}" for text, names in groups.items())


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetStatus(FleetReport):
    """Each cluster's revision, health and drift."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PhaseChanged(Event):
    """A cluster entered a phase. A run begins by sending Pending for each that it selects."""

    phase: Phase
    reason: str = ""
    stage: str = ""

    def __str__(self) -> str:
        return f"{self.phase}: {self.reason}" if self.reason else str(self.phase)


@dataclass(frozen=True, slots=True, kw_only=True)
class StageChanged(Event):
    """A stage entered a state. `cluster` is empty."""

    stage: StageStatus

    def __str__(self) -> str:
        return str(self.stage)


class FleetError(CombinedError):
    """A run failed, was refused or stopped early on some cluster. `result` has every outcome."""

    code = "fleet-failed"

    def __init__(self, result: FleetResult) -> None:
        super().__init__(result.errors, result.describe_restored())
        self.result = result


class UnexpectedPlanError(ClusterError):
    """The current `plan` is not the one that was reviewed, so nothing was written."""

    code = "plan-changed"

    def __init__(self, plan: FleetPlan, expected: str) -> None:
        super().__init__(
            f"the plan is no longer the reviewed one: its digest is {plan.digest}, not {expected}",
            remedy="Review the diff again, and expect its digest. If a rollout stopped within a "
            "stage, the diff shows what is left of it.",
        )
        self.plan = plan


class RolloutError(ClusterError):
    """A stage is blocked by something other than a failure."""

    code = "rollout"


class ApprovalError(RolloutError):
    """A stage has changes to make, and was not approved."""

    code = "approval"


class DuplicateClusterError(BundleError):
    """Two members are one cluster, but their renders or stages conflict. Nothing was written."""

    code = "duplicate-cluster"
