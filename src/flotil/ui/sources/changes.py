"""Give every diff one form, whether it is from a plan, a history or the controller's summary."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from flotil import engine
from flotil.fleet.model import FleetPlan
from flotil.hub import ClusterPlan
from flotil.output.field_diff import field_lines
from flotil.output.plan import DESTRUCTIVE
from flotil.output.text import escape_unprintable, ref_on_cluster
from flotil.spec.plan_summary import PlanSummary
from flotil.ui.documents import Change, Group, Line

_OPS: dict[str, Literal["add", "remove", "change"]] = {"+": "add", "-": "remove", "~": "change"}


def lines_of(fields: Iterable[engine.FieldChange]) -> tuple[Line, ...]:
    return tuple(_line(line.text) for each in fields for line in field_lines(each))


def changes_of(changes: Iterable[engine.Change]) -> tuple[Change, ...]:
    return tuple(
        Change(
            action="hand over" if each.handover else each.action,
            title=ref_on_cluster(each.ref, each.cluster),
            reason=each.reason,
            lines=lines_of(each.fields),
        )
        for each in changes
    )


def groups_of(plan: FleetPlan) -> list[Group]:
    return [
        Group(clusters=each.clusters, also=each.also, changes=changes_of(each.changes))
        for each in plan.groups
    ]


def published_groups(plans: Iterable[ClusterPlan], *, name_bundles: bool = False) -> list[Group]:
    """Group the clusters for which the controller has published the same plan, largest first."""
    alike: dict[Group, list[str]] = {}
    for each in plans:
        group = _published(each.plan)
        if name_bundles:
            group = replace(group, summary=f"bundle {each.bundle}: {group.summary or 'no plan'}")
        alike.setdefault(group, []).append(each.cluster)
    groups = (replace(group, clusters=tuple(names)) for group, names in alike.items())
    return sorted(groups, key=lambda each: -len(each.clusters))


def is_destructive(groups: Iterable[Group]) -> bool:
    return any(
        change.action in (*DESTRUCTIVE, "prune") for each in groups for change in each.changes
    )


def _published(plan: PlanSummary | None) -> Group:
    if plan is None:
        return Group(errors=("The controller has published no plan yet.",))
    changes = (
        Change(action=each.action, title=each.object, lines=tuple(map(_line, each.details)))
        for each in plan.changes
    )
    errors = plan.errors or (() if plan.summary else ("The controller could not make a plan.",))
    return Group(
        summary=plan.summary or None, changes=tuple(changes), omitted=plan.omitted, errors=errors
    )


def _line(text: str) -> Line:
    """Escape what does not print, since a direction override could disguise a change."""
    return Line(op=_OPS.get(text[:1], "context"), text=escape_unprintable(text))
