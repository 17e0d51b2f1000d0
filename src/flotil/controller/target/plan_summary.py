"""Cut a masked plan down to what fits in a status. Deletions are the last to be left out."""

import difflib
import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal

from flotil.controller.runtime.conditions import describe_error
from flotil.engine import Action, Change, FieldChange, Plan
from flotil.manifests import dump_yaml
from flotil.spec.plan_summary import PlannedChange, PlanSummary

_MAX_OBJECTS = 100
_MAX_ERRORS = 3
_MAX_DETAIL_BYTES = 12_000
_MAX_LINES = 30
_MAX_WIDTH = 200
_RANK = {action: rank for rank, action in enumerate(Action)} | {Action.CREATE: len(Action)}


def summarize_plan(
    plan: Plan, verb: Literal["apply", "destroy", "release"], subject: str
) -> PlanSummary:
    changes = [each for each in plan.changes if each.action is not Action.UNCHANGED]
    changes.sort(key=lambda change: _RANK[change.action])
    listed, room = [], _MAX_DETAIL_BYTES
    for change in changes[:_MAX_OBJECTS]:
        lines = [_cut(line) for line in itertools.islice(_details(change), _MAX_LINES + 1)]
        kept = []
        for line in lines[:_MAX_LINES]:
            if (room := room - len(line.encode())) >= 0:
                kept.append(line)
        kept += ["... (the rest is not shown)"] * (len(kept) < len(lines))
        name = f"{change.ref} on {change.cluster}" if change.cluster else str(change.ref)
        action = "hand over" if change.handover else change.action.value
        listed.append(PlannedChange(action=action, object=name, details=tuple(kept)))
    return PlanSummary(
        verb=verb,
        subject=subject,
        summary=str(plan),
        changes=tuple(listed),
        omitted=len(changes) - len(listed),
        errors=tuple(describe_error(error)[:600] for error in plan.errors[:_MAX_ERRORS]),
    )


def _details(change: Change) -> Iterator[str]:
    if change.reason:
        yield change.reason
    for field in change.fields:
        yield from _field_lines(field)


def _field_lines(field: FieldChange) -> Iterator[str]:
    old = [] if field.op == "add" else _lines_of(field.before)
    new = [] if field.op == "remove" else _lines_of(field.after)
    sign = {"add": "+", "remove": "-", "change": "~"}[field.op]
    if len(old) <= 1 and len(new) <= 1:
        yield f"{sign} {field.path}: {' -> '.join(old + new)}"
        return
    yield f"{sign} {field.path}:"
    for line in itertools.islice(difflib.unified_diff(old, new, n=1, lineterm=""), 3, None):
        yield "  ..." if line.startswith("@@") else f"{line[0]}   {line[1:]}"


def _lines_of(value: Any) -> list[str]:
    documents = [value]
    if isinstance(value, dict | list) and value:
        return dump_yaml(documents).removesuffix("\n...\n").splitlines()
    if isinstance(value, str) and "\n" in value:
        return value.split("\n")
    return [json.dumps(value, ensure_ascii=False)]


def _cut(line: str) -> str:
    return line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}..."
