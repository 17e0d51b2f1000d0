"""The tables of `status` and `list`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from flotil.cli.terminal import Line, Style, visible
from flotil.cli.views.wording import bundle_title, counted
from flotil.engine.model.overview import BundleStatus, BundleSummary, Drift, ObjectHealth
from flotil.readiness import Health


def status_lines(status: BundleStatus) -> Iterator[Line]:
    # The object comes last, so that one long name does not push every row past the margin.
    rows = [(item.health, item.drift, str(item.ref)) for item in status.objects]
    if rows:
        heading, *texts = _table([("HEALTH", "DRIFT", "OBJECT"), *rows])
        yield Line(heading, "bold")
        for item, text in zip(status.objects, texts, strict=True):
            yield Line(text, style := _style(item))
            if style and item.message:
                yield Line(f"    {item.message}", prose=True)
        yield Line()
    summary = status.summary
    if summary.locked_by:
        yield Line(f"A run holds the lock: {summary.locked_by}.", "yellow", prose=True)
    title = bundle_title(summary.cluster, summary.namespace, summary.name)
    yield Line(f"{title}: {status.health}, {_drift(status)}", "bold")


def bundle_lines(bundles: Sequence[BundleSummary]) -> Iterator[Line]:
    if not bundles:
        return
    columns = 5 if any(item.locked_by for item in bundles) else 4
    rows = [
        ("NAMESPACE", "NAME", "OBJECTS", "UPDATED", "LOCKED BY"),
        *((b.namespace, b.name, str(b.objects), b.updated, b.locked_by) for b in bundles),
    ]
    heading, *texts = _table([row[:columns] for row in rows])
    yield Line(heading, "bold")
    yield from map(Line, texts)


def _style(item: ObjectHealth) -> Style:
    if item.health in (Health.FAILED, Health.NOT_FOUND):
        return "red"
    return "" if item.health is Health.CURRENT and item.drift is Drift.IN_SYNC else "yellow"


def _drift(status: BundleStatus) -> str:
    counts = Counter(item.drift for item in status.objects if item.drift is not Drift.IN_SYNC)
    words = {Drift.UNKNOWN: "of unknown drift"}
    parts = [f"{count} {words.get(drift, drift.lower())}" for drift, count in counts.items()]
    return ", ".join([counted(len(status.objects), "object"), *(parts or ["no drift"])])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
