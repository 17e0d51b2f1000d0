"""What the actions on a hub take and return."""

from dataclasses import dataclass
from typing import Literal, Self

from flotil.errors import FlotilError
from flotil.spec.plan_summary import PlanSummary


@dataclass(frozen=True, slots=True)
class Subject:
    """A Bundle or a Project on a hub. `namespace` is the hub's, and defaults to the context's."""

    kind: Literal["Bundle", "Project"]
    name: str
    namespace: str = ""

    @classmethod
    def bundle(cls, name: str, namespace: str = "") -> Self:
        return cls("Bundle", name, namespace)

    @classmethod
    def project(cls, name: str, namespace: str = "") -> Self:
        return cls("Project", name, namespace)

    def __str__(self) -> str:
        return f"{self.kind} {'/'.join(filter(None, (self.namespace, self.name)))}"


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    """The controller's plan for one cluster, which is None if it has published none."""

    cluster: str
    plan: PlanSummary | None
    bundle: str = ""
    """Is set in a Preview's own `plans`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AwaitedApproval:
    """An approval that the hub waits for. `stage` is set only if it opens a stage."""

    token: str
    action: str
    bundle: str
    stage: str = ""
    revision: str = ""
    commit: str = ""
    plans: tuple[ClusterPlan, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Preview:
    """What an action would do, in sentences. With no `effects`, it would write nothing."""

    subject: Subject
    effects: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What the action would leave as it is, or why it has nothing to do."""
    approvals: tuple[AwaitedApproval, ...] = ()
    plans: tuple[ClusterPlan, ...] = ()
    """The objects whose manifests a rollback would change."""
    needs_consent: bool = False
    """Whether a person should be asked first."""
    refusal: FlotilError | None = None
    """Why the API server would refuse the caller's request, as a dry run has shown."""
    digest: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterReport:
    """The state of one bundle on one cluster, from its BundleTarget."""

    cluster: str
    bundle: str
    phase: str
    revision: str
    commit: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The state of a subject when a call ended. `reason` is that of its conditions."""

    subject: Subject
    reason: str
    message: str
    commit: str = ""
    clusters: tuple[ClusterReport, ...] = ()
    warnings: tuple[str, ...] = ()
    done: Preview | None = None
    """The action that was requested, if the call was not just a wait."""
