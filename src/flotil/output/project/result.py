"""Format a project's result: the objects that were kept, each bundle's outcome, and the totals."""

from collections.abc import Iterator

from flotil.engine import Action
from flotil.fleet.model import Outcome, Phase, StageState
from flotil.output.fleet.phases import phase_counts, phase_rank, phase_style
from flotil.output.fleet.result import kept_lines, outcome_summary
from flotil.output.project.table import bundle_table, unreachable_lines
from flotil.output.result import export_lines
from flotil.output.revisions import revision_names
from flotil.output.text import Line, Style, pluralize
from flotil.project import ProjectResult


def project_result_lines(result: ProjectResult) -> Iterator[Line]:
    every = (*result.bundles, *result.departed)
    for each in every:
        yield from (n._replace(text=f"{each.bundle} on {n.text}") for n in kept_lines(each))
    yield from bundle_table("OUTCOME", every, _describe)
    yield from unreachable_lines("Unreachable", every)
    yield Line()
    for each in every:
        for stage in each.stages if len(each.stages) > 1 else ():
            if stage.state not in (StageState.DONE, StageState.PENDING):
                text = f"The rollout of {each.bundle} stopped at stage {stage.name}"
                yield Line(f"{text}: {stage.reason or stage.state}", "yellow", prose=True)
    for each in result.bundles:
        results = [o.result for o in each.clusters if o.result]
        is_changed = any(s.action is not Action.UNCHANGED for r in results for s in r.objects)
        if is_changed and (names := revision_names(results)):
            yield Line(f"Revision of {each.bundle}: {names}", "dim", prose=True)
    outcomes = [outcome for each in every for outcome in each.clusters]
    # A bundle counts by its worst cluster.
    phases = (min((o.phase for o in e.clusters), key=phase_rank) for e in every if e.clusters)
    counts = phase_counts(phases) or "nothing to do"
    if unjudged := sum(each.result.stats.unjudged for each in outcomes if each.result):
        counts += f", {pluralize(unjudged, 'object')} unjudged"
    clusters = pluralize(len({each.cluster for each in outcomes}), "cluster")
    title = f"project {result.project}, {pluralize(len(every), 'bundle')} on {clusters}"
    yield Line(f"{title}: {counts} ({result.seconds:.1f}s)", "bold", prose=True)
    exports = {
        each.bundle: {
            outcome.cluster: dict(outcome.result.masked_exports)
            for outcome in each.clusters
            if outcome.result and outcome.result.masked_exports
        }
        for each in every
    }
    yield from export_lines({name: values for name, values in exports.items() if values})


def _describe(outcome: Outcome) -> tuple[str, Style]:
    held = outcome.phase in (Phase.PENDING, Phase.DESELECTED)
    detail = outcome.reason if held else outcome_summary(outcome)
    text = f"{outcome.phase}: {detail}" if detail else outcome.phase
    return text, "yellow" if held else phase_style(outcome.phase)
