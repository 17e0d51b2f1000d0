"""Format a plan as text, with the deletions first and the summary last.

Only the content of new objects is ever truncated. A deletion or a changed field never is, but a
change that many objects share is shown once, above their names.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flotil.engine import Action, Change, Plan
from flotil.output.field_diff import field_lines
from flotil.output.folding import Fold, fold_changes
from flotil.output.revisions import revision_lines, revision_names
from flotil.output.text import Line, Part, Style, bundle_title, pluralize, ref_on_cluster

_SIGNS: dict[Action, tuple[str, Style]] = {
    Action.DELETE: ("-", "red"),
    Action.REPLACE: ("!", "red"),
    Action.RELEASE: ("=", "cyan"),
    Action.KEEP: ("=", "cyan"),
    Action.FORGET: ("=", "dim"),
    Action.ADOPT: (">", "yellow"),
    Action.JOIN: (">", "cyan"),
    Action.PROPOSE: ("?", "cyan"),
    Action.CREATE: ("+", "green"),
    Action.UPDATE: ("~", "yellow"),
    Action.STORE: ("~", "yellow"),
    Action.SKIP: ("=", "dim"),
}
_RANK = {action: rank for rank, action in enumerate(Action)}
DESTRUCTIVE = (Action.DELETE, Action.REPLACE)
_NAMES_WIDTH = 80
_MAX_DETAILED_CREATES = 20
_MAX_CREATE_LINES = 25
_MAX_CREATE_WIDTH = 200
MORE_WITH_FULL = Line("Add --full to see the content of the new objects.", "dim")


def plan_lines(plan: Plan, *, full: bool = False) -> Iterator[Line]:
    lines = list(change_lines(plan.changes, full=full))
    yield from lines
    if lines:
        yield Line()
    if names_only(plan.changes, full=full):
        yield MORE_WITH_FULL
    if plan.sources or plan.has_changes:
        yield from revision_lines(revision_names([plan]), plan.sources)
    title = bundle_title(plan.cluster, plan.namespace, plan.bundle)
    yield Line(f"{title}: {plan_totals(plan)}", "bold")


def approval_lines(plan: Plan) -> Iterator[Line]:
    if stage := plan.approval:
        text = f"Stage {stage} needs approval: apply changes nothing without --approve {stage}"
        yield Line(text, "yellow", prose=True)


def change_lines(
    changes: Sequence[Change], *, full: bool, without_content: bool = False
) -> Iterator[Line]:
    """With `full`, nothing is truncated or folded."""
    without_content |= names_only(changes, full=full)
    shown = [change for change in changes if change.action is not Action.UNCHANGED]
    folds, shown = ([], shown) if full else fold_changes(shown)
    gap = False
    for change in sorted(shown, key=lambda change: _RANK[change.action]):
        creating = change.action is Action.CREATE
        body = [] if creating and without_content else _body(change, truncate=creating and not full)
        if gap:
            yield Line()
        yield from _heading(change)
        yield from body
        gap = bool(body)
    for index, fold in enumerate(folds):
        if shown or index:
            yield Line()
        yield from fold_lines(fold)


def fold_lines(fold: Fold) -> Iterator[Line]:
    yield Line(f"~ the same change in {len(fold.objects)} objects", "yellow", part=Part.OBJECT)
    for item in fold.fields:
        for line in field_lines(item, unbroken=True):
            yield Line(f"    {line.text}", line.style, part=Part.FIELD)
    names: dict[str, list[str]] = {}
    for ref in fold.objects:
        names.setdefault(str(ref).removesuffix(ref.name), []).append(ref.name)
    for prefix, listed in names.items():
        text = prefix + (listed[0] if len(listed) == 1 else f"{{{', '.join(listed)}}}")
        for row in textwrap.wrap(
            f"in {text}",
            _NAMES_WIDTH,
            initial_indent=" " * 4,
            subsequent_indent=" " * 9,
            break_long_words=False,
            break_on_hyphens=False,
        ):
            yield Line(row, "dim", part=Part.FIELD)


def names_only(changes: Sequence[Change], *, full: bool) -> bool:
    """Say whether the plan creates so many objects that only their names are shown."""
    creations = sum(change.action is Action.CREATE for change in changes)
    return not full and creations > _MAX_DETAILED_CREATES


def _heading(change: Change) -> Iterator[Line]:
    sign, style = _SIGNS[Action.JOIN if change.handover else change.action]
    source = f"  ({change.source})" if change.source else ""
    subject = ref_on_cluster(change.ref, change.cluster)
    part = Part.DELETION if change.action in DESTRUCTIVE else Part.OBJECT
    verb = "hand over" if change.handover else change.action
    yield Line(f"{sign} {verb} {subject}{source}", style, part=part)
    if change.reason:
        yield Line(f"    {change.reason}", prose=True, part=part)


def _body(change: Change, *, truncate: bool) -> list[Line]:
    part = Part.CONTENT if change.action is Action.CREATE else Part.FIELD
    lines = [
        Line(f"    {line.text}", line.style, part=part)
        for item in change.fields
        for line in field_lines(item)
    ]
    if not truncate:
        return lines
    shown = [_truncated(line) for line in lines[:_MAX_CREATE_LINES]]
    if rest := len(lines) - len(shown):
        more = f"    ... {pluralize(rest, 'more line')}; --full shows them"
        shown.append(Line(more, "dim", part=part))
    return shown


def _truncated(line: Line) -> Line:
    if len(line.text) <= _MAX_CREATE_WIDTH:
        return line
    return line._replace(text=f"{line.text[:_MAX_CREATE_WIDTH]}... (--full shows the rest)")


def plan_totals(plan: Plan) -> str:
    moving = sum(bool(change.handover) for change in plan.changes)
    plan = replace(plan, changes=tuple(each for each in plan.changes if not each.handover))
    parts = [f"{moving} to hand over"] if moving else []
    if plan.changes or not (plan.errors or moving):
        parts.append(str(plan))
    if plan.errors:
        parts.append(pluralize(len(plan.errors), "error"))
    # A reader of standard output alone must learn that the previous tool may still act.
    if plan.warnings and plan.select(Action.ADOPT):
        parts.append(pluralize(len(plan.warnings), "warning"))
    return ", ".join(parts)
