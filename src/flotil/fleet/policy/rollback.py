"""Decide which clusters of a fleet go back. Each one's own history says where to."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from flotil.engine import HistoryRecord, LastChange
from flotil.fleet.policy.stage_gates import RolloutStage


def newest_change(changes: Iterable[LastChange]) -> LastChange | None:
    """Return the change that a rollback of the fleet undoes. A first install counts last."""
    return max(changes, key=lambda each: (bool(each.previous), each.first.time), default=None)


def took(change: LastChange, bad: LastChange) -> bool:
    """Whether a cluster's last change belongs to the same release as the `bad` one.

    Clusters with their own values have their own revisions, and a rollout that stops for approval
    takes several runs. So one run, one new commit or one new revision each show one release.
    """
    own, theirs, before = change.first, bad.first, bad.previous
    if change is bad or (own.rollout and own.rollout == theirs.rollout):
        return True
    if before is None:
        return own.revision == theirs.revision
    # After a revert, a cluster may have the same revision because it never left it.
    if own.time < before.time and before.revision != (change.previous or own).revision:
        return False
    if own.revision == theirs.revision != before.revision:
        return True
    is_new_commit = bool(theirs.commit) and own.commit == theirs.commit != before.commit
    return is_new_commit and not (own.dirty or theirs.dirty)


def is_one_release(one: HistoryRecord, other: HistoryRecord) -> bool:
    """Whether the records of two clusters show the same run, revision or commit."""
    is_same_commit = bool(one.commit) and one.commit == other.commit
    return (
        one.revision == other.revision
        or (bool(one.rollout) and one.rollout == other.rollout)
        or (is_same_commit and not (one.dirty or other.dirty))
    )


def clusters_to_roll_back(changes: Mapping[str, LastChange]) -> list[str]:
    """Return the clusters that took the fleet's newest change, even those that are back already."""
    bad = newest_change(changes.values())
    return [name for name, change in changes.items() if bad and took(change, bad)]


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
