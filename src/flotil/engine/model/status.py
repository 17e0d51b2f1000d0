"""The results of `status`, `list` and `explain`."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Generic, Literal, TypeVar

from flotil.manifests import ObjectRef
from flotil.readiness import Health, aggregate
from flotil.sources.model import SourceRevision
from flotil.util.text import join_first

_S_co = TypeVar("_S_co", covariant=True)


class Drift(StrEnum):
    """How a live object compares with its manifest."""

    IN_SYNC = "InSync"
    DRIFTED = "Drifted"
    MISSING = "Missing"
    PENDING = "Pending"
    """Its manifest is new or has changed since the last apply, and the object has not drifted."""
    UNDECLARED = "Undeclared"
    """It is no longer in the manifests, and has been kept or not yet pruned."""
    UNKNOWN = "Unknown"


@dataclass(frozen=True, slots=True, kw_only=True)
class ObjectHealth:
    """One object of a bundle, as it is now."""

    ref: ObjectRef
    health: Health
    drift: Drift
    message: str = ""
    source: str = ""
    judged: bool = True
    """False if it counts as Current only because nothing tells its health."""
    left_alone: bool = False
    """Whether an apply would skip it, because of its policy or an opt-out."""

    @property
    def is_expected(self) -> bool:
        """Whether it should be there: it is declared, and not just for an upgrade to come."""
        is_new = self.drift is Drift.PENDING and self.health is Health.NOT_FOUND
        return not is_new and self.drift is not Drift.UNDECLARED


@dataclass(frozen=True, slots=True, kw_only=True)
class BundleSummary:
    """A bundle's inventory. `updated` is an RFC 3339 time; `locked_by` is empty when idle."""

    cluster: str
    name: str
    namespace: str
    objects: int
    updated: str
    locked_by: str = ""
    revision: str = ""
    """It is empty, like `commit`, if the inventory was last written by an earlier release."""
    commit: str = ""
    dirty: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class UnfinishedApply:
    """The last apply that wrote to the cluster, if it has not succeeded."""

    state: Literal["failed", "interrupted", "running"]
    """An apply that was killed counts as running until another run takes its lock."""
    revision: str = ""
    commit: str = ""
    dirty: bool = False
    sources: tuple[SourceRevision, ...] = ()
    applied: bool = False
    """Whether every declared object was written before it stopped."""
    errors: tuple[str, ...] = ()
    """A short summary of each failure. Only the run itself reported the details."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PastRun:
    """What `status` tells of a record in the bundle's history."""

    number: int
    time: datetime
    user: str = ""
    message: str = ""
    revision: str = ""
    commit: str = ""
    dirty: bool = False
    errors: tuple[str, ...] = ()
    rollback_to: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class BundleStatus:
    """The health and drift of every object of a bundle."""

    summary: BundleSummary
    objects: tuple[ObjectHealth, ...]
    revision: str = ""
    """The last revision of which every object was written. It is empty if none is known."""
    commit: str = ""
    dirty: bool = False
    sources: tuple[SourceRevision, ...] = ()
    driver: str = ""
    has_controller: bool = False
    unfinished: UnfinishedApply | None = None
    pending_revision: str = ""
    """The revision of the manifests that were given, if an upgrade to it is pending."""
    last_failure: PastRun | None = None
    """The last run that failed, unless an apply has succeeded since."""
    rolled_back: PastRun | None = None
    """The rollback that brought the present revision, if one did."""
    suspended: bool = False
    """Whether the Bundle that was given sets `suspend`."""

    @property
    def health(self) -> Health:
        """Failed or Unknown if any declared object is, Current if all are, else InProgress.

        After an apply that did not finish, it is never Current.
        """
        found = aggregate(item.health for item in self.objects if item.is_expected)
        if self.unfinished is None:
            return found
        if self.unfinished.state == "running":
            return Health.IN_PROGRESS if found is Health.CURRENT else found
        return found if self.unfinished.applied and found is not Health.CURRENT else Health.FAILED

    @property
    def unjudged(self) -> int:
        """The number of declared objects whose health could not be judged."""
        return sum(not item.judged for item in self.objects if item.drift != Drift.UNDECLARED)

    @property
    def drifted(self) -> bool:
        return any(item.drift in (Drift.DRIFTED, Drift.MISSING) for item in self.objects)

    def problems(self, *, verified: bool = False) -> list[str]:
        """Say why it would fail a check. A pending upgrade is no problem, unless it has failed.

        `verified` means that a controller, which has the manifests, has found no drift.
        """
        found = [] if self.health is Health.CURRENT else [f"its health is {self.health}"]
        failure = self.last_failure
        if failure and self.pending_revision and failure.revision == self.pending_revision:
            found.append(f"the apply of revision {failure.revision} failed")
        kinds = {Drift.DRIFTED: "drifted", Drift.MISSING: "missing"}
        for drift, word in (
            kinds if verified else kinds | {Drift.UNKNOWN: "drift unknown"}
        ).items():
            if refs := [str(o.ref) for o in self.objects if o.drift is drift and not o.left_alone]:
                found.append(f"{word}: {join_first(refs)}")
        return found


@dataclass(frozen=True, kw_only=True)
class StatusCheck(Generic[_S_co]):
    """A status, with a sentence for each thing that is unhealthy, drifted or unknown."""

    status: _S_co
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True, kw_only=True)
class Owner:
    """A bundle whose owner label is on an object. `digest` covers the content that it declares.

    `listed` is false if its inventory does not list the object, or could not be read. `revision`
    and `sources` are those that this object was last written from, as far as is known.
    """

    bundle: str
    namespace: str
    listed: bool
    source: str = ""
    policy: str = ""
    adopted: bool = False
    digest: str = ""
    revision: str = ""
    sources: tuple[SourceRevision, ...] = ()
    unfinished: UnfinishedApply | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Provenance:
    """The owners of an object. `digest` covers the content last applied, except for a Secret.

    `other_owners` are the tools and controllers that claim it. `managers` are its field managers.
    """

    cluster: str
    ref: ObjectRef
    uid: str
    owners: tuple[Owner, ...]
    other_owners: tuple[str, ...] = ()
    managers: tuple[str, ...] = ()
    shared: bool = False
    opted_out: bool = False
    digest: str = ""
    parent: "Provenance | None" = None
    """If no bundle lists the object, the owner that its `ownerReferences` lead to."""
