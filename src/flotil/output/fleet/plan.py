"""Format a fleet's plan: every deletion first, then each change once, with its clusters.

Clusters that lose an object, and clusters that could not be planned, are always named in full.
"""

from collections.abc import Iterable, Iterator

from flotil.engine import Action
from flotil.fleet.model import ChangeGroup, FleetPlan, Phase
from flotil.output.fleet.phases import phase_counts, phase_rank, phase_style
from flotil.output.markdown import DiffBlock
from flotil.output.plan import DESTRUCTIVE, MORE_WITH_FULL, change_lines, names_only
from flotil.output.revisions import revision_lines, revision_names
from flotil.output.text import Line, Part, Style, describe_clusters, join_names, pluralize

_MAX_NAMES = 6
_UNPLANNED_TITLES = {
    Phase.UNREACHABLE: "Unreachable, so not in this plan",
    Phase.TIMED_OUT: "Timed out, so not in this plan",
    Phase.FAILED: "Would fail or be refused",
    Phase.UNCHECKED: "Not selected and not reached, so the bundle may still be there",
    Phase.DESELECTED: "No longer selected, and still with the bundle",
    Phase.PAUSED: "Paused, so left as it is",
    Phase.ABSENT: "Without this bundle",
}


def fleet_plan_lines(plan: FleetPlan, *, full: bool = False) -> Iterator[Line]:
    return block_lines(fleet_plan_blocks(plan, full=full), fleet_plan_summary(plan))


def block_lines(blocks: Iterable[DiffBlock], summary: str) -> Iterator[Line]:
    for heading, lines in blocks:
        yield from [heading] if heading else []
        yield from lines
        yield Line()
    yield Line(summary, "bold", prose=True)


def fleet_plan_blocks(plan: FleetPlan, *, full: bool) -> Iterator[DiffBlock]:
    yield from _groups(plan, full=full)
    if lines := list(_footer(plan, None if full else _MAX_NAMES)):
        yield DiffBlock(None, lines)


def fleet_plan_summary(plan: FleetPlan) -> str:
    changing = sum(bool(each.plan and each.plan.has_changes) for each in plan.clusters)
    read = sum(each.plan is not None for each in plan.clusters)
    if changing:
        text = f"changes on {changing} of {pluralize(len(plan.clusters), 'cluster')}"
    else:
        text = f"no changes on {pluralize(read, 'cluster')}" if read else "no cluster was planned"
    deletions = sum(len(each.plan.select(Action.DELETE)) for each in plan.clusters if each.plan)
    parts = [
        f"bundle {plan.bundle}: {text}",
        pluralize(deletions, "deletion") if deletions else "",
        phase_counts(each.phase for each in plan.clusters if each.phase is not Phase.READ),
    ]
    return ", ".join(filter(None, parts))


def deletion_blocks(plan: FleetPlan, prefix: str = "", why: str = "") -> Iterator[DiffBlock]:
    leaving = {each.cluster for each in plan.clusters if not each.selected}
    for group in plan.groups:
        if changes := [each for each in group.changes if each.action in DESTRUCTIVE]:
            note = why or ", no longer selected" * leaving.issuperset(group.clusters)
            text = f"{prefix}{describe_clusters(group.clusters, None)}{note}:"
            yield DiffBlock(Line(text, "bold", prose=True), list(change_lines(changes, full=True)))


def group_heading(group: ChangeGroup, prefix: str = "", *, full: bool) -> Line:
    named = describe_clusters(group.clusters, None if full else _MAX_NAMES)
    return Line(f"{prefix}{named}{', also' * group.also}:", "bold", prose=True)


def _groups(plan: FleetPlan, *, full: bool) -> Iterator[DiffBlock]:
    yield from deletion_blocks(plan)
    for group in plan.groups:
        if changes := [each for each in group.changes if each.action not in DESTRUCTIVE]:
            hint = [MORE_WITH_FULL] if names_only(changes, full=full) else []
            lines = [*change_lines(changes, full=full), *hint]
            yield DiffBlock(group_heading(group, full=full), lines)


def _footer(plan: FleetPlan, limit: int | None) -> Iterator[Line]:
    read = plan.select(Phase.READ)
    same = [each.cluster for each in read if each.plan and not each.plan.has_changes]
    if same and plan.has_changes:
        yield Line(f"Unchanged: {describe_clusters(same, limit)}", "dim", prose=True)
    unplanned: dict[tuple[Phase, str], list[str]] = {}
    for each in sorted(plan.clusters, key=lambda each: phase_rank(each.phase)):
        if each.phase is not Phase.READ:
            default = f"{each.phase} ({each.reason})" if each.reason else each.phase
            title = _UNPLANNED_TITLES.get(each.phase, default)
            unplanned.setdefault((each.phase, title), []).append(each.cluster)
    for (phase, title), names in unplanned.items():
        named = describe_clusters(names, limit if phase is Phase.ABSENT else None)
        yield Line(f"{title}: {named}", phase_style(phase), prose=True, part=Part.WARNING)
    yield from stage_lines(plan)
    plans = [each.plan for each in plan.clusters if each.plan]
    sources = (source for each in plans for source in each.sources)
    yield from revision_lines(revision_names(plans), sources)


def stage_lines(plan: FleetPlan, suffix: str = "") -> Iterator[Line]:
    """List the stages, if there are changes for them to hold back."""
    gated = len(plan.stages) > 1 or any(each.approval or each.soak for each in plan.stages)
    for stage in plan.stages if plan.has_changes and gated else ():
        soak = f", then a soak of {_duration(stage.soak)}" if stage.soak else ""
        clusters = join_names(stage.clusters) + soak if stage.clusters else ""
        approval = f"needs approval (--approve {stage.approval})" if stage.approval else ""
        text = "; ".join(filter(None, (clusters, stage.reason, approval))) or "empty"
        style: Style = "yellow" if approval else "dim"
        yield Line(f"Stage {stage.name}{suffix}: {text}", style, prose=True)


def _duration(seconds: float) -> str:
    hours, rest = divmod(seconds, 3600)
    parts = zip((hours, *divmod(rest, 60)), "hms", strict=True)
    return "".join(f"{count:g}{unit}" for count, unit in parts if count)
