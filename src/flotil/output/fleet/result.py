"""Format a fleet's result: the objects that were kept, each cluster's outcome, and the totals."""

from collections.abc import Iterator

from flotil.engine import Action
from flotil.fleet.model import FleetResult, Outcome, StageState
from flotil.output.fleet.phases import MAX_ROWS, phase_counts, phase_rank, phase_style
from flotil.output.result import export_lines, was_refused
from flotil.output.revisions import revision_lines, revision_names
from flotil.output.text import (
    Line,
    describe_clusters,
    join_names,
    pluralize,
    ref_on_cluster,
    table_lines,
)


def fleet_result_lines(result: FleetResult) -> Iterator[Line]:
    yield from kept_lines(result)
    staged = len(result.stages) > 1
    rows: dict[tuple[str, ...], list[Outcome]] = {}
    grouped = len(result.clusters) > MAX_ROWS
    for each in sorted(result.clusters, key=lambda each: phase_rank(each.phase) if grouped else 0):
        name = "" if grouped else each.cluster
        key = name, each.stage if staged else "", each.phase, outcome_summary(each)
        rows.setdefault(key, []).append(each)
    yield from table_lines(
        ("CLUSTERS" if grouped else "CLUSTER", "STAGE", "PHASE", "OUTCOME"),
        [(_names(group), *key[1:]) for key, group in rows.items()],
        [phase_style(group[0].phase) for group in rows.values()],
    )
    yield Line()
    for stage in result.stages if staged else ():
        if stage.state not in (StageState.DONE, StageState.PENDING):
            why = stage.reason or stage.state
            yield Line(f"The rollout stopped at stage {stage.name}: {why}", "yellow", prose=True)
    yield from revision_lines(revision_names(each.result for each in result.clusters), ())
    counts = phase_counts(each.phase for each in result.clusters) or "no clusters"
    if unjudged := sum(each.result.stats.unjudged for each in result.clusters if each.result):
        counts += f", {pluralize(unjudged, 'object')} unjudged"
    yield Line(f"bundle {result.bundle}: {counts} ({result.seconds:.1f}s)", "bold")
    exports = {each.cluster: each.result.masked_exports for each in result.clusters if each.result}
    yield from export_lines({name: dict(values) for name, values in exports.items() if values})


def _names(group: list[Outcome]) -> str:
    names = [each.cluster for each in group]
    return names[0] if len(names) == 1 else f"{len(names)}: {join_names(names, 2)}"


def outcome_summary(outcome: Outcome) -> str:
    """Summarise an outcome without the cause of any error, which is printed after the table."""
    if outcome.ok:
        return outcome.reason
    if outcome.result is None or not outcome.result.objects:
        return ""
    return "refused, and unchanged" if was_refused(outcome.result) else str(outcome.result.stats)


def kept_lines(result: FleetResult) -> Iterator[Line]:
    kept: dict[str, list[str]] = {}
    for each in result.clusters:
        for status in each.result.objects if each.result else ():
            if status.action is Action.KEEP:
                text = f"{ref_on_cluster(status.ref, status.cluster)} kept: {status.message}"
                kept.setdefault(text, []).append(each.cluster)
    for text, names in kept.items():
        yield Line(f"{describe_clusters(names)}: {text}", "cyan", prose=True)
