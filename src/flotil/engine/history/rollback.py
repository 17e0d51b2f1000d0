"""Decide from a cluster's history what a rollback undoes, and which record it returns to.

A history is given newest first. Runs that wrote nothing are passed over, and runs of the same
manifests, such as repairs of drift, count as one change.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from flotil.engine.context import RunContext
from flotil.engine.history.reader import read_stored, records_of
from flotil.engine.history.records import HistoryRecord
from flotil.engine.model.errors import (
    BundleNotFoundError,
    CheckError,
    DeadlineError,
    ExportError,
    LockError,
    ObjectError,
    OwnershipError,
    RollbackError,
    SoakError,
)
from flotil.engine.model.rendered import Rendered
from flotil.engine.model.rollback import Rollback
from flotil.errors import FlotilError, Suggestion
from flotil.kube import UnreachableError

_SEE_HISTORY = Suggestion("`flotil history` shows the records that --to can name.")


@dataclass(frozen=True, slots=True, kw_only=True)
class LastChange:
    """The last change that an apply made to a cluster's manifests."""

    first: HistoryRecord
    """The first run that wrote these manifests."""
    previous: HistoryRecord | None
    """The last good record of other manifests before it."""
    succeeded: bool
    """Whether any run of these manifests has succeeded."""
    undone_to: int | None = None
    """The number that a rollback has since returned to, or begun to."""

    @property
    def revision(self) -> str:
        return self.first.revision


def last_change(history: Sequence[HistoryRecord]) -> LastChange | None:
    """Return the change that a rollback would undo, or has undone."""
    undone_to = None
    for content, group in itertools.groupby(_writes(history), lambda each: each.content):
        *later, first = group
        if first.rollback_to:
            undone_to = undone_to or first.rollback_to
            continue
        return LastChange(
            first=first,
            previous=last_good((each for each in history if each.number < first.number), content),
            succeeded=any(each.outcome == "succeeded" for each in (*later, first)),
            undone_to=undone_to,
        )
    return None


def last_good(history: Iterable[HistoryRecord], other_than: int = 0) -> HistoryRecord | None:
    """Return the newest good record whose `content` is not this one."""
    return next((r for r in history if r.good and r.content not in (0, other_than)), None)


def rollback_target(
    cluster: str, history: Sequence[HistoryRecord], to: int | None = None
) -> HistoryRecord:
    """Return the record `to`, or else the last good one before the last change.

    Until the manifests change again, a rollback goes where the one before it went. So repeating
    one finishes it, and never goes further back. Raises RollbackError.
    """
    change = last_change(history)
    if to is None:
        newest = next(iter(_writes(history)), None)
        to = (newest and newest.rollback_to) or (change and change.undone_to) or None
        if newest and to and all(each.number != to for each in history):
            to = newest.number  # The target's record is gone, and this one has its manifests.
    if to is None:
        if change is None or change.previous is None:
            raise RollbackError(
                cluster,
                "its history has no earlier good revision: this is its first install, or the one "
                "before it was applied by a release of flotil that kept no history",
                remedy="Apply the manifests that you want, or destroy the bundle.",
            )
        to = change.previous.number
    record = next((each for each in history if each.number == to), None)
    if record is None:
        raise RollbackError(cluster, f"its history has no record {to}", remedy=_SEE_HISTORY)
    if not record.stored:
        why = record.unstored or "it had none, or is beyond the revisionHistoryLimit"
        message = f"the manifests of record {to} are not stored: {why}"
        raise RollbackError(cluster, message, remedy=_SEE_HISTORY)
    return record


def calls_for_rollback(errors: Iterable[FlotilError]) -> bool:
    """Whether a run's errors speak against its manifests, and not against the circumstances."""
    errors = list(errors)
    if any(isinstance(each, UnreachableError | LockError | OwnershipError) for each in errors):
        return False
    return any(
        isinstance(each, ObjectError | CheckError | ExportError | DeadlineError)
        # A soak that can simply be repeated was ended by another run's change.
        or (isinstance(each, SoakError) and not each.retryable)
        for each in errors
    )


async def render_rollback(run: RunContext, to: int | None, digest: str | None) -> Rendered:
    """Read the stored manifests of a rollback's target, and mark them as a rollback."""
    inventory, cluster = await run.store.read(), run.cluster
    if inventory.meta is None:
        raise BundleNotFoundError(
            cluster,
            f"there is no bundle {run.bundle_id}",
            remedy=Suggestion("`flotil list` shows each bundle's namespace, to give with -n."),
        )
    if inventory.entries and all(entry.undeclared for entry in inventory.entries.values()):
        message = f"bundle {run.bundle_id} is being removed, and a rollback would install it again"
        raise RollbackError(cluster, message, remedy="Apply its manifests to install it.")
    history = records_of(inventory)
    record, change = rollback_target(cluster, history, to), last_change(history)
    stored = await read_stored(run, record.number, digest)
    rollback = Rollback(
        to=record.number,
        revision=record.revision,
        commit=record.commit,
        undone=change.revision if change else "",
    )
    return replace(stored, rollback=rollback)


def _writes(history: Iterable[HistoryRecord]) -> list[HistoryRecord]:
    return [each for each in history if each.wrote and each.content]
