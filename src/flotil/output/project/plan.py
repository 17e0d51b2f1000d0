"""Format a project's plan: all deletions, each bundle's other changes, and a table of the bundles.

A change that objects of several bundles share is shown once, after the bundles' own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from flotil.engine import Action, Change
from flotil.fleet.model import ChangeGroup, FleetPlan, Outcome, Phase
from flotil.output.fleet.phases import phase_style
from flotil.output.fleet.plan import deletion_blocks, group_heading, stage_lines
from flotil.output.folding import fold_across
from flotil.output.markdown import DiffBlock
from flotil.output.plan import (
    DESTRUCTIVE,
    MORE_WITH_FULL,
    change_lines,
    fold_lines,
    names_only,
    plan_totals,
)
from flotil.output.project.table import bundle_table, unreachable_lines
from flotil.output.revisions import revision_lines, revision_names
from flotil.output.text import Line, Style, describe_bundles, pluralize
from flotil.project import ProjectPlan


def project_plan_blocks(plan: ProjectPlan, *, full: bool = False) -> Iterator[DiffBlock]:
    for each in plan.departed:
        yield from deletion_blocks(each, f"{each.bundle} on ", ", no longer in the project")
    for each in plan.bundles:
        yield from deletion_blocks(each, f"{each.bundle} on ")
    every = (*plan.bundles, *plan.departed)
    changes = [c for each in every for group in each.groups for c in group.changes]
    without_content = names_only(changes, full=full)
    yield from _change_blocks(every, full=full, without_content=without_content)
    hint = [MORE_WITH_FULL] if without_content else []
    if lines := [*_footer((*plan.bundles, *map(_as_departed, plan.departed)), full=full), *hint]:
        yield DiffBlock(None, lines)


def project_plan_summary(plan: ProjectPlan) -> str:
    every = (*plan.bundles, *plan.departed)
    outcomes = [outcome for each in every for outcome in each.clusters]
    clusters = {outcome.cluster for outcome in outcomes}
    if changing := [each for each in every if any(map(_changes, each.clusters))]:
        where = {outcome.cluster for outcome in outcomes if _changes(outcome)}
        text = (
            f"changes to {len(changing)} of {pluralize(len(every), 'bundle')}, "
            f"on {len(where)} of {pluralize(len(clusters), 'cluster')}"
        )
    elif read := [each for each in every if any(outcome.plan for outcome in each.clusters)]:
        where = {outcome.cluster for outcome in outcomes if outcome.plan}
        text = (
            f"no changes to {pluralize(len(read), 'bundle')} on {pluralize(len(where), 'cluster')}"
        )
    else:
        text = "no bundle was planned"
    deletions = sum(len(each.plan.select(Action.DELETE)) for each in outcomes if each.plan)
    unreachable = {each.cluster for each in outcomes if each.phase is Phase.UNREACHABLE}
    failing = sum(
        any(o.errors and o.phase is not Phase.UNREACHABLE for o in each.clusters) for each in every
    )
    parts = [
        f"project {plan.project}: {text}",
        deletions and pluralize(deletions, "deletion"),
        failing and f"{pluralize(failing, 'bundle')} would fail or be refused",
        unreachable and f"{pluralize(len(unreachable), 'cluster')} unreachable",
    ]
    return ", ".join(str(part) for part in parts if part)


def _changes(outcome: Outcome) -> bool:
    return outcome.deferred or bool(outcome.plan and outcome.plan.has_changes)


def _change_blocks(
    plans: Sequence[FleetPlan], *, full: bool, without_content: bool
) -> Iterator[DiffBlock]:
    by_clusters: dict[tuple[str, ...], dict[str, list[Change]]] = {}
    for plan in plans:
        for group in plan.groups:
            changes = [each for each in group.changes if each.action not in DESTRUCTIVE]
            by_clusters.setdefault(group.clusters, {})[plan.bundle] = changes
    shared: dict[tuple[Line, tuple[str, ...]], list[Line]] = {}
    for clusters, bundles in () if full else by_clusters.items():
        folds, by_clusters[clusters] = fold_across(bundles)
        for fold in folds:
            group, prefix = (
                ChangeGroup(clusters=clusters, changes=()),
                describe_bundles(fold.bundles),
            )
            heading = group_heading(group, f"{prefix} on ", full=full)
            shared.setdefault((heading, clusters), []).extend([Line(), *fold_lines(fold)])
    for plan in plans:
        shown: set[str] = set()
        for group in plan.groups:
            if changes := by_clusters[group.clusters][plan.bundle]:
                named = replace(group, also=shown.issuperset(group.clusters))
                lines = change_lines(changes, full=full, without_content=without_content)
                yield DiffBlock(group_heading(named, f"{plan.bundle} on ", full=full), list(lines))
                shown.update(group.clusters)
    yield from (DiffBlock(heading, lines[1:]) for (heading, _), lines in shared.items())


def _as_departed(plan: FleetPlan) -> FleetPlan:
    """Mark the name, which is shorter than giving the reason in each row."""
    clusters = (
        replace(each, phase=Phase.READ)
        if each.phase is Phase.DESELECTED and _changes(each)
        else each
        for each in plan.clusters
    )
    return replace(plan, bundle=f"{plan.bundle} (left)", clusters=tuple(clusters))


def _footer(plans: Sequence[FleetPlan], *, full: bool) -> Iterator[Line]:
    notable = [each for each in plans if not all(map(_is_quiet, each.clusters))]
    yield from bundle_table("PLAN", notable, _describe)
    listed = {each.bundle for each in notable}
    same = [each.bundle for each in plans if each.bundle not in listed and each.select(Phase.READ)]
    if same and notable:
        yield Line(f"Unchanged: {describe_bundles(same, None if full else 6)}", "dim", prose=True)
    yield from unreachable_lines("Unreachable, so not in this plan", plans)
    alike: dict[tuple[Line, ...], list[FleetPlan]] = {}
    for each in notable:
        alike.setdefault(tuple(stage_lines(each)), []).append(each)
    for first, *others in alike.values():
        names = describe_bundles([each.bundle for each in (first, *others)], None if full else 6)
        yield from stage_lines(first, f" of {names if others else first.bundle}")
    for each in plans:
        if each.has_changes and (names := revision_names(o.plan for o in each.clusters)):
            yield Line(f"Revision of {each.bundle}: {names}", "dim", prose=True)
    if full:
        read = (outcome.plan for each in plans for outcome in each.clusters if outcome.plan)
        yield from revision_lines("", (source for plan in read for source in plan.sources))


def _is_quiet(outcome: Outcome) -> bool:
    """Whether a bundle needs no row on account of this cluster."""
    if outcome.phase is not Phase.READ:
        return outcome.phase in (Phase.UNREACHABLE, Phase.ABSENT)
    moving = outcome.plan and any(change.handover for change in outcome.plan.changes)
    return not (moving or _changes(outcome))


def _describe(outcome: Outcome) -> tuple[str, Style]:
    plan = outcome.plan
    if outcome.deferred:
        return f"known after apply: {outcome.reason}", "yellow"
    if outcome.phase is Phase.READ and plan:
        if _is_quiet(outcome):
            return "unchanged", "dim"
        return plan_totals(plan), "red" if plan.select(*DESTRUCTIVE) else ""
    # The cause of an error is printed after the plan.
    reason = outcome.reason if outcome.ok or outcome.phase is Phase.DESELECTED else ""
    detail = "; ".join(filter(None, (reason, plan_totals(plan) if plan else "")))
    text = f"{outcome.phase}: {detail}" if detail else outcome.phase
    return text, phase_style(outcome.phase) if outcome.ok else "red"
