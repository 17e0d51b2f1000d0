"""The results and errors of the project verbs. Secret values are already masked in them."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from flotil.engine import CombinedError
from flotil.errors import ClusterError, FlotilError
from flotil.fleet.model import FleetPlan, FleetReport, FleetResult, FleetStatus

_R_co = TypeVar("_R_co", bound=FleetReport, covariant=True)


@dataclass(frozen=True, kw_only=True)
class ProjectReport(Generic[_R_co]):
    """A report for each bundle that the run concerns, after those that it depends on.

    `departed` has the bundles that left the project and are still on some cluster. `warnings` are
    about the project; those of one bundle are in its report.
    """

    project: str
    bundles: tuple[_R_co, ...]
    departed: tuple[_R_co, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def errors(self) -> tuple[FlotilError, ...]:
        """Each error once, although one such as a dead cluster's may be every bundle's."""
        reports = *self.bundles, *self.departed
        return tuple(dict.fromkeys(error for each in reports for error in each.errors))

    @property
    def ok(self) -> bool:
        return not self.errors

    def __getitem__(self, bundle: str) -> _R_co:
        return {each.bundle: each for each in (*self.departed, *self.bundles)}[bundle]

    def __str__(self) -> str:
        return "\n".join((f"project {self.project}", *map(str, (*self.bundles, *self.departed))))


@dataclass(frozen=True, kw_only=True)
class ProjectPlan(ProjectReport[FleetPlan]):
    """The plan of each bundle on each cluster. `digest` covers them all, and is for `expect`."""

    digest: str = ""

    @property
    def has_changes(self) -> bool:
        """Whether a run would write any object on any cluster."""
        return any(each.has_changes for each in (*self.bundles, *self.departed))


@dataclass(frozen=True, kw_only=True)
class ProjectResult(ProjectReport[FleetResult]):
    """The result of a run. A bundle that another held up is Pending, with a DependencyError."""

    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ProjectStatus(ProjectReport[FleetStatus]):
    """Each bundle's revision, health and drift on each cluster."""


class ProjectError(CombinedError):
    """Some bundle failed, was refused or stopped early. `result` has every outcome."""

    code = "project-failed"

    def __init__(self, result: ProjectResult) -> None:
        notes = ((each.bundle, each.describe_restored()) for each in result.bundles)
        super().__init__(result.errors, "; ".join(f"{n} on {text}" for n, text in notes if text))
        self.result = result


class UnexpectedProjectPlanError(ClusterError):
    """The current `plan` is not the one that was reviewed, so nothing was written."""

    code = "plan-changed"

    def __init__(self, plan: ProjectPlan, expected: str) -> None:
        super().__init__(
            f"the plan is no longer the reviewed one: its digest is {plan.digest}, not {expected}",
            remedy="Review the diff again, and expect its digest. If a run stopped part of the "
            "way, the diff shows what is left of it.",
        )
        self.plan = plan
