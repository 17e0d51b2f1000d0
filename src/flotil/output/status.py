"""Format the tables of `status` and `list`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from flotil.engine import BundleStatus, BundleSummary, Drift, ObjectHealth
from flotil.output.revisions import commit_text, revision_lines, revision_names, state_lines
from flotil.output.text import Line, Style, align_columns, bundle_title, pluralize, table_lines
from flotil.readiness import Health


def status_lines(status: BundleStatus) -> Iterator[Line]:
    # The object is the last column, so that one long name does not make every row wrap.
    rows = [
        (item.health if item.judged else "Unjudged", item.drift, str(item.ref))
        for item in status.objects
    ]
    if rows:
        heading, *texts = align_columns([("HEALTH", "DRIFT", "OBJECT"), *rows])
        yield Line(heading, "bold")
        for item, text in zip(status.objects, texts, strict=True):
            yield Line(text, style := object_style(item))
            if (style or not item.judged) and item.message:
                yield Line(f"    {item.message}", prose=True)
        yield Line()
    yield from revision_lines(revision_names([status]), status.sources)
    yield from state_lines(status)
    if status.driver:
        yield Line(f"Driven by {status.driver}", "dim")
    summary = status.summary
    if summary.locked_by:
        yield Line(f"A run holds the lock: {summary.locked_by}.", "yellow", prose=True)
    title = bundle_title(summary.cluster, summary.namespace, summary.name)
    objects, drift = pluralize(len(status.objects), "object"), drift_summary(status) or "no drift"
    yield Line(
        f"{title}: {status.health}, {objects}{unjudged_note(status.unjudged)}, {drift}", "bold"
    )


def unjudged_note(count: int) -> str:
    return f" ({count} unjudged)" if count else ""


def bundle_lines(bundles: Sequence[BundleSummary], *, with_cluster: bool = False) -> Iterator[Line]:
    rows = [
        (
            *(b.cluster * with_cluster, b.namespace, b.name, str(b.objects)),
            *(b.revision, commit_text(b.commit, b.dirty), b.updated, b.locked_by),
        )
        for b in bundles
    ]
    heading = "CLUSTER", "NAMESPACE", "NAME", "OBJECTS", "REVISION", "COMMIT", "UPDATED"
    return table_lines((*heading, "LOCKED BY"), rows)


def object_style(item: ObjectHealth) -> Style:
    if item.health is Health.FAILED or (
        item.health is Health.NOT_FOUND and item.drift is not Drift.PENDING
    ):
        return "red"
    return "" if item.health is Health.CURRENT and item.drift is Drift.IN_SYNC else "yellow"


def drift_summary(status: BundleStatus) -> str:
    counts = Counter(item.drift for item in status.objects if item.drift is not Drift.IN_SYNC)
    words = {Drift.UNKNOWN: "of unknown drift", Drift.PENDING: "pending upgrade"}
    parts = [f"{count} {words.get(drift, drift.lower())}" for drift, count in counts.items()]
    return ", ".join(parts)
