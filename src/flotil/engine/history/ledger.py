"""Decide what a history holds after a run: which records stay, and which revisions are good."""

from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from flotil.engine.history.records import History, HistoryRecord, Rejection
from flotil.engine.inventory.record import Inventory
from flotil.manifests import Json

# These many of the newest records stay, beside those of good revisions.
_RECENT = 20
_GOOD_RECORDS = 10
# These many revisions that are not good keep their manifests, so that they can be compared.
_NOT_GOOD_STORED = 3
_MAX_BYTES = 192 * 1024
_NOT_READY = {"wait", "wait-timeout", "readiness-check", "soak", "deadline"}


def current(history: History) -> HistoryRecord | None:
    """Return the last run that wrote, whose content the cluster has in whole or in part."""
    return next((each for each in reversed(history.records) if each.wrote), None)


def next_number(history: History) -> int:
    return history.records[-1].number + 1 if history.records else 1


def close_interrupted(history: History) -> History:
    """Settle the record of a run that was killed. No run may still hold the lock."""
    if history.records and (last := history.records[-1]).outcome == "running":
        earlier = replace(history, records=history.records[:-1])
        return add(earlier, replace(last, outcome="interrupted"))
    return history


def add(history: History, record: HistoryRecord) -> History:
    """Append a record, or fold it into the last one if it repeats that failure."""
    if record.outcome == "succeeded":
        record = _judged(history, record)
    if not (history.records and _repeats(record, last := history.records[-1])):
        return replace(history, records=(*history.records, record))
    if not record.wrote:
        return history
    merged = replace(
        record,
        number=last.number,
        time=last.time,
        attempts=last.attempts + 1,
        user=record.user or last.user,
        message=record.message or last.message,
        content=last.number if record.content == record.number else record.content,
    )
    return replace(history, records=(*history.records[:-1], merged))


def reject(history: History, contents: Iterable[int], why: Rejection) -> History:
    """Mark every record of these contents as no longer good."""
    bad = set(contents) - {0}
    records = (
        replace(each, good=False, rejected=why) if each.content in bad and each.wrote else each
        for each in history.records
    )
    return replace(history, records=tuple(records))


def roll_back(history: History, target: HistoryRecord) -> History:
    """Reject what a rollback leaves: all that came since its target's content was last good."""
    good = (each.number for each in history.records if each.content == target.content and each.good)
    since = max(good, default=target.number)
    left = {each.content for each in history.records if each.number > since and each.wrote}
    return reject(history, left - {target.content}, "rollback")


def after_soak(header: Json) -> Json:
    """Return the inventory's header after a soak has passed, which outweighs one that failed."""
    history = History.of(Inventory(header=header))
    last = current(history)
    if last is None or last.rejected != "soak":
        return header
    passed = replace(
        last,
        number=next_number(history),
        time=datetime.now(UTC),
        outcome="succeeded",
        counts={},
        errors=(),
        more_errors=0,
        attempts=1,
        good=True,
        rejected="",
    )
    return trim(replace(history, records=(*history.records, passed))).in_header(header)


def trim(history: History) -> History:
    """Drop the records and the stored manifests that are past the limits.

    Revisions are counted by content, so neither repairs nor failures displace a good one.
    """
    newest_first, limit = history.records[::-1], history.limit
    good = list(dict.fromkeys(each.content for each in newest_first if each.good))
    stored: set[int] = set()
    if limit:
        others = (each.content for each in newest_first if each.stored and each.content not in good)
        ready = (each.content for each in newest_first if each.good and each.waited)
        # The revision before the current one always stays, or a failed soak could not be undone.
        stored = {*good[: max(limit, 2)], next(ready, 0)}
        stored.update(list(dict.fromkeys(others))[: min(limit, _NOT_GOOD_STORED)])
    listed = stored.union(good[:_GOOD_RECORDS])
    last_good = {each.content: each.number for each in history.records if each.good}
    last_written = {each.content: each.number for each in history.records if each.wrote}
    needed = {(last_written | last_good).get(content) for content in listed}
    needed |= {each.number for each in (*newest_first[:1], current(history)) if each}
    wanted = needed | listed | {each.number for each in newest_first[:_RECENT]}
    size, kept = 0, list[HistoryRecord]()
    for each in sorted(newest_first, key=lambda each: each.number not in needed):
        size += len(msgspec.json.encode(each)) * (each.number in wanted)
        if each.number in wanted and (size <= _MAX_BYTES or not kept):
            kept.append(each if each.content in stored else replace(each, digest=""))
    return replace(history, records=tuple(sorted(kept, key=lambda each: each.number)))


def _judged(history: History, record: HistoryRecord) -> HistoryRecord:
    """Decide whether a run that succeeded is good. It cannot clear a doubt that it did not test."""
    same = [each for each in history.records if each.content == record.content and each.wrote]
    if record.action in ("destroy", "release"):
        return record
    if same and same[-1] == current(history) and same[-1].rejected == "soak":
        return replace(record, rejected="soak")
    if same and not record.waited and not any(each.good for each in same):
        was_unready = any(error.code in _NOT_READY for each in same for error in each.errors)
        if was_unready or same[-1].rejected:
            return replace(record, rejected=same[-1].rejected or "check")
    return replace(record, good=True)


def _repeats(new: HistoryRecord, old: HistoryRecord) -> bool:
    """Messages are not compared, because they hold counts and times that change."""

    def attempt(each: HistoryRecord) -> tuple[object, ...]:
        action = "apply" if each.action == "repair" else each.action
        return each.outcome, action, each.rollback_to, each.revision

    def causes(each: HistoryRecord) -> set[object]:
        return {error.object or error.code for error in each.errors}

    if new.outcome not in ("failed", "interrupted") or attempt(new) != attempt(old):
        return False
    if new.wrote:
        is_same = old.wrote and not old.rejected and new.fingerprint == old.fingerprint
        return is_same and causes(new) == causes(old)
    # A retry that writes nothing meets only what the first attempt left to fail.
    is_same = new.fingerprint in ("", old.fingerprint)
    return is_same and (causes(new) <= causes(old) or bool(old.rejected))
