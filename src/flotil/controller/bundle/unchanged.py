"""Tell when a new commit has left a Bundle's files alone, so that it begins no rollout.

A source's status then names the new commit, and in `since` the one that the rollout began with.
Whatever identifies content goes by the latter.
"""

from collections.abc import Iterable

from msgspec import structs

from flotil.spec.status import SourceStatus


def fetched(sources: Iterable[SourceStatus]) -> tuple[SourceStatus, ...]:
    """Reduce sources to the revisions that they are fetched at."""
    return tuple(SourceStatus(source=each.source, revision=each.revision) for each in sources)


def effective(sources: Iterable[SourceStatus]) -> tuple[SourceStatus, ...]:
    """Reduce sources to the revisions that their content dates from."""
    return tuple(SourceStatus(source=x.source, revision=x.since or x.revision) for x in sources)


def following(old: SourceStatus | None, new: SourceStatus) -> SourceStatus:
    """Date the new revision from where the old one is dated, if the same files are read."""
    if old is None or old.source != new.source:
        return new
    if old.revision != new.revision and not (new.digest and new.digest == old.digest):
        return new
    since = old.since or old.revision
    return structs.replace(new, since="" if since == new.revision else since)
