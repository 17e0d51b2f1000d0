"""Format a bundle's history, as text and as JSON.

In text, the clusters that have the same run share its row, and those with the same diff share that.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC

from flotil.engine import Action, BundleHistory, HistoryDiff, HistoryRecord
from flotil.manifests import Json
from flotil.output import documents
from flotil.output.field_diff import field_lines
from flotil.output.plan import MORE_WITH_FULL, change_lines, names_only
from flotil.output.revisions import commit_text, revision_text, source_text
from flotil.output.text import Line, Style, describe_clusters, pluralize, table_lines

_INDENT = " " * 4
_MAX_ERRORS = 3
_REJECTED = {
    "check": "it later failed a check",
    "soak": "it later failed its soak",
    "rollback": "it was rolled back",
}
_ACTIONS = {
    "repair": "a repair of drift",
    "destroy": "a destroy",
    "release": "a release",
    "baseline": "what was there before history began",
}


def history_data(history: BundleHistory | None) -> Json:
    if history is None:
        return {"history": []}
    return {
        "bundle": {"name": history.bundle, "namespace": history.namespace},
        "history": [_record_data(each) for each in history],
        **({"diff": _diff_data(history.diff)} if history.diff else {}),
    }


def _record_data(record: HistoryRecord) -> Json:
    return {
        "number": record.number,
        "time": documents.time_text(record.time),
        "action": record.action,
        "outcome": record.outcome,
        "user": record.user or None,
        "requestedBy": record.requested_by or None,
        "message": record.message or None,
        **documents.revision_data(record.revision, record.sources),
        **documents.commit_data(record.commit, record.dirty),
        "counts": {key.replace("_out", "Out"): count for key, count in record.counts.items()},
        "errors": [
            {
                "code": each.code,
                "message": each.message,
                "object": each.object and documents.ref_data(each.object),
            }
            for each in record.errors
        ],
        "moreErrors": record.more_errors,
        "attempts": record.attempts,
        "approvals": list(record.approvals),
        "rollbackTo": record.rollback_to,
        "good": record.good,
        "rejected": record.rejected or None,
        "stored": record.stored,
        "unstored": record.unstored or None,
    }


def _diff_data(diff: HistoryDiff) -> Json:
    return {
        "from": diff.before and diff.before.number,
        "to": diff.after.number,
        "changes": [documents.change_data(each) for each in diff.changes],
        "settings": [documents.field_data(each) for each in diff.settings],
    }


def history_lines(
    histories: Sequence[BundleHistory], *, name_clusters: bool, full: bool = False
) -> Iterator[Line]:
    """Format one bundle's diffs if it has any, and otherwise its records."""
    if any(each.diff for each in histories):
        yield from _diff_lines(histories, name_clusters, full)
        return
    for index, group in enumerate([[each] for each in histories] if full else [histories]):
        if full and name_clusters:
            yield from [Line()] * bool(index) + [Line(f"{group[0].cluster}:", "cyan")]
        yield from _table(group, name_clusters and not full, full)


def _table(histories: Sequence[BundleHistory], name_clusters: bool, full: bool) -> Iterator[Line]:
    runs: dict[Hashable, dict[str, HistoryRecord]] = {}
    for history in histories:
        seen = Counter[Hashable]()
        for record in history:
            causes = tuple((each.code, each.object) for each in record.errors)
            key = *_cells(record), record.commit, record.action, record.message, causes
            seen[key] += 1
            runs.setdefault((key, seen[key]), {})[history.cluster] = record
    order = sorted(runs.values(), key=lambda run: max((r.time, r.number) for r in run.values()))
    order.reverse()
    rows = []
    for run in order:
        low, high = (pick(each.number for each in run.values()) for pick in (min, max))
        first = min(run.values(), key=lambda each: each.time)
        time = f"{first.time.astimezone(UTC):%Y-%m-%d %H:%M}"
        rows.append((str(low) if low == high else f"{low}-{high}", time, *_cells(first)))
    styles = [_style(next(iter(run.values()))) for run in order]
    heading = "NO.", "TIME (UTC)", "REVISION", "COMMIT", "OUTCOME", "USER"
    lines = table_lines(heading, rows, styles)
    yield from [next(lines)] if rows else ()
    for run, line in zip(order, lines, strict=True):
        yield line
        yield from _details(run, name_clusters, full)
    if empty := [each.cluster for each in histories if not each.records]:
        where = f" on {describe_clusters(empty)}" if name_clusters else ""
        text = f"No run is recorded{where}. History begins with the bundle's next change."
        yield Line(text, prose=True)


def _cells(record: HistoryRecord) -> tuple[str, ...]:
    commit = commit_text(record.commit, record.dirty)
    return record.revision, commit, record.outcome, record.requested_by or record.user


def _style(record: HistoryRecord) -> Style:
    if record.outcome in ("failed", "interrupted"):
        return "red"
    return "yellow" if record.rejected or record.outcome == "running" else ""


def _details(run: dict[str, HistoryRecord], name_clusters: bool, full: bool) -> Iterator[Line]:
    def line(text: str, style: Style = "") -> Line:
        return Line(_INDENT + text, style, prose=True)

    record = next(iter(run.values()))
    if record.message:
        yield line(f'"{record.message}"')
    alike: dict[str, list[str]] = {}
    for cluster, each in run.items():
        alike.setdefault(_summary(each, full), []).append(cluster)
    for text, clusters in alike.items():
        if parts := [*[describe_clusters(clusters, 3)] * name_clusters, *filter(None, [text])]:
            yield line(": ".join(parts), "dim")
    shown = record.errors if full else record.errors[:_MAX_ERRORS]
    yield from (line(str(error)) for error in shown)
    if more := len(record.errors) - len(shown) + record.more_errors:
        yield line(f"... and {pluralize(more, 'more error')}", "dim")
    for source in record.sources if full else ():
        yield line(f"Source {source_text(source)}", "dim")


def _summary(record: HistoryRecord, full: bool) -> str:
    counts = (f"{count} {name.replace('_', ' ')}" for name, count in record.counts.items())
    stored = "its manifests are stored" if record.stored else "its manifests are not stored"
    parts = (
        record.rollback_to and f"a rollback to number {record.rollback_to}",
        _ACTIONS.get(record.action),
        ", ".join(counts) if record.wrote else "no object was changed",
        record.attempts > 1 and f"{record.attempts} attempts",
        record.approvals and f"approved: {', '.join(record.approvals)}",
        record.requested_by and record.user and f"carried out by {record.user}",
        _REJECTED.get(record.rejected),
        f"{stored}: {record.unstored}" if record.unstored else full and stored,
    )
    return "; ".join(part for part in parts if isinstance(part, str) and part)


def _diff_lines(
    histories: Sequence[BundleHistory], name_clusters: bool, full: bool
) -> Iterator[Line]:
    alike: dict[tuple[Line, ...], list[str]] = {}
    for each in histories:
        if each.diff:
            alike.setdefault(tuple(_one_diff(each.diff, full)), []).append(each.cluster)
    for index, (lines, clusters) in enumerate(alike.items()):
        yield from [Line()] * bool(index)
        if name_clusters:
            yield Line(f"{describe_clusters(clusters, None)}:", "cyan", prose=True)
        yield from lines


def _one_diff(diff: HistoryDiff, full: bool) -> Iterator[Line]:
    for label, record in (("From", diff.before), ("To  ", diff.after)):
        if record:
            name = revision_text(record.revision, record.commit, record.dirty)
            yield Line(f"{label} number {record.number}, revision {name}", "dim")
    yield from change_lines(diff.changes, full=full)
    if diff.settings:
        yield Line("~ the Bundle's settings", "yellow")
    for change in diff.settings:
        yield from (Line(_INDENT + each.text, each.style) for each in field_lines(change))
    if names_only(diff.changes, full=full):
        yield MORE_WITH_FULL
    counts = Counter(each.action for each in diff.changes)
    words = {Action.DELETE: "removed", Action.CREATE: "added", Action.UPDATE: "changed"}
    totals = ", ".join(f"{counts[key]} {word}" for key, word in words.items() if counts[key])
    yield from (Line(), Line(f"Objects: {totals or 'none differs'}", "bold"))
