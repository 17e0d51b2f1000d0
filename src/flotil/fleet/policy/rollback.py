"""Decide which clusters of a fleet go back. Each one's own history says where to.

The command line knows a cluster's last change from its history, and a hub from its BundleTarget.
Both are reduced to the same facts, to which one rule applies.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from flotil.engine import HistoryRecord, LastChange
from flotil.fleet.policy.stage_gates import RolloutStage
from flotil.spec.status import ContentChange, PinnedContent

_Change = TypeVar("_Change", LastChange, ContentChange)
_Release = TypeVar("_Release", HistoryRecord, PinnedContent)
# Each of a hub's rollouts contains all that the earlier ones brought.
_EARLIER_ROLLOUTS = frozenset({"rollouts"})


class _Facts(NamedTuple):
    """A position is a time for the command line, and a rollout's number on a hub."""

    run: Hashable
    """Is the same on the clusters that were changed together."""
    position: float
    earliest: float
    """The first position that comes after the content which it replaced."""
    replaced: str
    """The revision that the cluster had before, if that is known."""
    has: frozenset[str]
    """What identifies its content across clusters."""
    brought: frozenset[str]
    """The part of that which is new."""
    recency: tuple[object, ...]


def newest_change(changes: Iterable[_Change]) -> _Change | None:
    """Return the change that a rollback of the fleet undoes. A first install counts last."""
    return max(changes, key=lambda each: _facts(each).recency, default=None)


def took(change: _Change | None, bad: _Change | None) -> bool:
    """Whether a cluster's last change belongs to the same release as the `bad` one.

    Clusters with their own values have their own revisions, and a rollout that stops for approval
    takes several runs. So one run shows one release, and so does any later run that has what the
    bad one brought.
    """
    if change is None or bad is None:
        return False
    own, theirs = _facts(change), _facts(bad)
    if change is bad or (own.run and own.run == theirs.run):
        return True
    # After a revert, a cluster may have the same revision because it never left it.
    is_later = own.position >= theirs.earliest or "" != own.replaced == theirs.replaced
    return is_later and not own.has.isdisjoint(theirs.brought)


def is_one_release(one: _Release, other: _Release) -> bool:
    """Whether the records of two clusters show the same run, revision or commit."""
    return not _marks(one).isdisjoint(_marks(other))


def rollout_number(rollout_id: str) -> int:
    number = rollout_id.partition("-")[0]
    return int(number) if number.isdecimal() and len(number) < 19 else 0


def _facts(change: LastChange | ContentChange) -> _Facts:
    if isinstance(change, ContentChange):
        # Labels, variables and exports change the content within a rollout.
        before, is_within = rollout_number(change.previous), change.previous == change.rollout_id
        return _Facts(
            run=is_within and (change.rollout_id, change.commit, change.cluster),
            position=rollout_number(change.rollout_id),
            earliest=before + 1,
            replaced="",
            has=_EARLIER_ROLLOUTS,
            brought=_EARLIER_ROLLOUTS,
            recency=(bool(change.previous), before, not is_within, change.time),
        )
    first, old = change.first, change.previous
    has, revision = _marks(first), f"revision {first.revision}"
    had = {f"revision {old.revision}", f"commit {old.commit}"} if old else has - {revision}
    return _Facts(
        run=first.rollout,
        position=first.time.timestamp(),
        earliest=old.time.timestamp() if old else -math.inf,
        replaced=(old or first).revision,
        has=has,
        brought=has - had,
        recency=(bool(old), first.time),
    )


def _marks(record: HistoryRecord | PinnedContent) -> frozenset[str]:
    if isinstance(record, PinnedContent):
        run, revision, commit = record.rollout_id, record.name, record.commit
    else:
        run, revision, commit = record.rollout, record.revision, record.commit * (not record.dirty)
    marks = {"run": run, "commit": commit}
    return frozenset({f"revision {revision}", *(f"{k} {v}" for k, v in marks.items() if v)})


def clusters_to_roll_back(changes: Mapping[str, _Change]) -> list[str]:
    """Return the clusters that took the fleet's newest change, even those that are back already."""
    bad = newest_change(changes.values())
    return [name for name, change in changes.items() if took(change, bad)]


def may_hide_newer_change(changes: Collection[LastChange]) -> bool:
    """Whether a cluster that does not answer may have a release that none of these has.

    That is so if these are all of later stages, and nothing shows that their release is bad.
    """
    bad = newest_change(changes)
    takers = [each for each in changes if bad and took(each, bad)]
    is_suspect = any(each.undone_to or not each.succeeded for each in takers)
    return bool(takers) and not is_suspect and all(each.first.stage for each in changes)


def fails_release(stages: Sequence[RolloutStage], failed: Collection[str]) -> bool:
    """Whether every cluster that took the release goes back, and not only those that `failed`.

    `failed` has the clusters whose errors call for a rollback. Without stages, none is tolerated.
    """
    return any(
        sum(name in failed for name in stage.clusters) > (stage.max_failures or 0)
        for stage in stages
    )
