"""The result of a run, with a status for each object."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from flotil.engine.model.plan import Action
from flotil.engine.model.rollback import Rollback
from flotil.errors import ClusterError, FlotilError
from flotil.manifests import ObjectRef


class Strategy(StrEnum):
    """Whether the run meant to apply the object or to delete it."""

    APPLY = "Apply"
    DELETE = "Delete"


class Actuation(StrEnum):
    """The outcome of the write. An object that needed no write has succeeded."""

    PENDING = "Pending"
    SUCCEEDED = "Succeeded"
    SKIPPED = "Skipped"
    FAILED = "Failed"


class Reconcile(StrEnum):
    """The outcome of waiting for the object to be ready, or to be gone."""

    PENDING = "Pending"
    SUCCEEDED = "Succeeded"
    SKIPPED = "Skipped"
    FAILED = "Failed"
    TIMEOUT = "Timeout"


@dataclass(frozen=True, slots=True, kw_only=True)
class ObjectStatus:
    """What a run did with one object. `cluster` is set only if it is on another cluster.

    `uid`, `resource_version` and `generation` are the last that the run saw, or empty if it saw
    none.
    """

    ref: ObjectRef
    action: Action
    strategy: Strategy
    actuation: Actuation = Actuation.PENDING
    reconcile: Reconcile = Reconcile.PENDING
    message: str = ""
    cluster: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    judged: bool = True
    """False if its wait succeeded only because nothing tells its health."""

    def __str__(self) -> str:
        line = (
            f"{self.ref} action={self.action} strategy={self.strategy} "
            f"actuation={self.actuation} reconcile={self.reconcile}"
        )
        return f"{line}: {self.message}" if self.message else line


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """Each object is in one count from `created` to `pending`. The last four count waits."""

    created: int = 0
    updated: int = 0
    replaced: int = 0
    adopted: int = 0
    joined: int = 0
    proposed: int = 0
    unchanged: int = 0
    deleted: int = 0
    released: int = 0
    kept: int = 0
    skipped: int = 0
    failed: int = 0
    pending: int = 0
    ready: int = 0
    unjudged: int = 0
    unhealthy: int = 0
    timed_out: int = 0

    def __str__(self) -> str:
        counts = ((getattr(self, name), name.replace("_", " ")) for name in self.__slots__)
        return ", ".join(f"{count} {name}" for count, name in counts if count) or "no objects"


DONE = {
    Action.CREATE: "created",
    Action.UPDATE: "updated",
    Action.REPLACE: "replaced",
    Action.ADOPT: "adopted",
    Action.JOIN: "joined",
    Action.PROPOSE: "proposed",
    Action.UNCHANGED: "unchanged",
    Action.DELETE: "deleted",
    Action.RELEASE: "released",
    Action.FORGET: "released",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The outcome of a run on one cluster.

    `exports` may hold secret values, so `repr` omits it. `masked_exports` has `***` in their place.
    """

    cluster: str
    bundle: str
    namespace: str
    objects: tuple[ObjectStatus, ...]
    errors: tuple[FlotilError, ...] = ()
    warnings: tuple[str, ...] = ()
    exports: Mapping[str, Any] = field(default_factory=dict, repr=False)
    masked_exports: Mapping[str, Any] = field(default_factory=dict, repr=False)
    seconds: float = 0.0
    revision: str = ""
    """The revision that the run applied, or tried to. `commit` and `dirty` are as in its plan."""
    commit: str = ""
    dirty: bool = False
    rollback: Rollback | None = None
    """What a rollback returned to, or what was restored after this apply failed."""
    recovered: bool = False
    """Whether it succeeded, and so ended a failure that the cluster had on record."""

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def stats(self) -> Stats:
        counts: Counter[str] = Counter()
        for status in self.objects:
            if status.action is Action.KEEP:
                counts["kept"] += 1
            elif status.actuation is Actuation.SUCCEEDED:
                counts[DONE[status.action]] += 1
            else:
                counts[status.actuation.lower()] += 1
        passed = self.select(strategy=Strategy.APPLY, reconcile=Reconcile.SUCCEEDED)
        return Stats(
            **counts,
            ready=sum(status.judged for status in passed),
            unjudged=sum(not status.judged for status in passed),
            unhealthy=len(self.select(reconcile=Reconcile.FAILED)),
            timed_out=len(self.select(reconcile=Reconcile.TIMEOUT)),
        )

    def select(
        self,
        *,
        strategy: Strategy | None = None,
        actuation: Actuation | None = None,
        reconcile: Reconcile | None = None,
    ) -> list[ObjectStatus]:
        """Return the objects that match every criterion that is given."""
        return [
            status
            for status in self.objects
            if strategy in (None, status.strategy)
            and actuation in (None, status.actuation)
            and reconcile in (None, status.reconcile)
        ]

    def log(self, logger: logging.Logger, level: int = logging.INFO) -> None:
        """Write a line for each object, and one for the totals."""
        for status in self.objects:
            logger.log(level, "%s: %s", self.cluster, status)
        logger.log(level, "%s", self)

    def __str__(self) -> str:
        return f"{self.cluster}: bundle {self.namespace}/{self.bundle}: {self.stats}"


class CombinedError(ClusterError):
    """Stands for one or more errors, with the message and remedy of the first."""

    def __init__(self, errors: Sequence[FlotilError], note: str = "") -> None:
        first, *rest = errors
        message = f"{first} (and {len(rest)} more)" if rest else str(first)
        super().__init__(
            f"{message}; {note}" if note else message,
            remedy=first.suggestions,
            retryable=all(error.retryable for error in errors),
        )


class RunError(CombinedError):
    """A run failed or was refused. `result.errors` holds each typed cause."""

    code = "run-failed"

    def __init__(self, result: Result) -> None:
        rollback = result.rollback
        super().__init__(result.errors, str(rollback) if rollback and rollback.automatic else "")
        self.result = result
