"""Ask the controller to roll a subject back, and wait for the result."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

from flotil.controller.bundle import holds
from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.engine import Cluster, RollbackError
from flotil.errors import InputError
from flotil.hub.action import Action, Caller, annotating, carry_out, show
from flotil.hub.errors import NotReadyError
from flotil.hub.model import Preview, Report, Subject
from flotil.hub.view import OnProgress, View, state_of
from flotil.spec.rollback_request import (
    MAX_MESSAGE,
    ROLLBACK,
    RollbackRequest,
    last_changed,
    request_id,
)
from flotil.spec.status import Hold, PinnedContent
from flotil.util.text import join_first


async def plan_rollback(
    subject: Subject | str,
    hub: Cluster,
    *,
    to: int | None = None,
    only: Sequence[str] | None = None,
    message: str = "",
) -> Preview:
    """Show which clusters `rollback` would return, and to which revision."""
    return await show(subject, hub, partial(_rollback, to, only, message))


async def rollback(
    subject: Subject | str,
    hub: Cluster,
    *,
    to: int | None = None,
    only: Sequence[str] | None = None,
    message: str = "",
    expect: str | None = None,
    wait: bool = True,
    timeout: float = 600,
    on_progress: OnProgress | None = None,
) -> Report:
    """Return each cluster that took the last change to its last good revision, and hold it there.

    `to` is the number of a history record. For a Project, `only` names bundles, and the default is
    those of its last change. It raises NotReadyError if a cluster cannot go back.
    """
    planner = partial(_rollback, to, only, message)
    return await carry_out(
        subject, hub, planner, expect=expect, wait=wait, timeout=timeout, on_progress=on_progress
    )


def _rollback(
    to: int | None, only: Sequence[str] | None, message: str, view: View, caller: Caller
) -> Action:
    if len(message) > MAX_MESSAGE:
        raise InputError(f"on a hub, a message has at most {MAX_MESSAGE} characters")
    if to is not None and not 0 < to < 2**31:
        raise InputError(f"{to} is not the number of a history record")
    bundles = _bundles(view, only)
    if to and len(bundles) > 1:
        raise InputError("each bundle numbers its own history, so a number needs one bundle")
    effects, notes = list[str](), []
    for name, bundle in bundles.items():
        effects += _effects(view, bundle, to or 0)
        if bundle.spec.suspend:
            notes.append(f"Bundle {name} is suspended, so nothing goes back until it is resumed.")
    effects.append("Hold what is rolled back, until its content changes or it is resumed.")
    revisions = {name: each.status.rollout_id for name, each in bundles.items()}
    request = RollbackRequest(bundles=revisions, to=to or 0, message=message, time=caller.time)
    text = request.as_annotation()
    # The admission policy can check only a last key whose value needs no escape.
    if caller.user and (user := json.dumps(caller.user, ensure_ascii=False))[1:-1] == caller.user:
        text = f'{text[:-1]},"user":{user}}}'
    preview = Preview(
        subject=view.subject, effects=tuple(effects), notes=tuple(notes), needs_consent=True
    )
    return Action(
        preview=preview,
        # While the user reads, the rollout goes on. The clusters that it reaches go back too.
        basis=("rollback", revisions, to),
        patch=annotating({ROLLBACK: text}),
        awaited=partial(_until_back, list(bundles), text),
    )


def _bundles(view: View, only: Sequence[str] | None) -> dict[str, BundleResource]:
    if isinstance(view.own, BundleResource):
        if only is not None:
            raise InputError("only a Project has bundles to choose among")
        return dict(view.bundles)
    declared = {name: each for name, each in view.bundles.items() if not each.has_departed}
    if only is not None and (unknown := [name for name in only or [""] if name not in declared]):
        remedy = f"It has: {join_first(list(declared), 10)}."
        raise InputError(f"{view.subject} has no bundle {unknown[0]!r}", remedy=remedy)
    names = only or last_changed({name: each.status for name, each in declared.items()})
    if not names:
        raise RollbackError(view.hub, f"no bundle of {view.subject} has changed yet")
    return {name: declared[name] for name in names}


def _effects(view: View, bundle: BundleResource, to: int) -> Iterator[str]:
    name, status = bundle.key.name, bundle.status
    targets = [each for each in view.targets[name] if each.spec.action == "Deploy"]
    if status.hold and to in (0, status.hold.to):
        yield f"Bundle {name} is held already, so only finish that rollback."
        return
    change = status.hold.change if status.hold else holds.last_change(bundle, targets)
    hold = Hold(id="", rollout_id=status.rollout_id, change=change, to=to)
    groups: dict[str, list[str]] = {}
    moving = stuck = 0
    for target in targets:
        if not holds.is_due(hold, target.status):
            text = "stays as it is, since it did not take the last change"
        elif pinned := _destination(target, to):
            own = _revision(target.status.revision, target.status.commit)
            text = f"returns from {own} to {_revision(pinned.name, pinned.commit)}"
            moving += 1
        else:
            text = f"cannot go back, since it has no {f'record {to}' if to else 'earlier revision'}"
            text += " that was good and is stored"
            stuck += 1
        groups.setdefault(text, []).append(target.cluster.name)
    lines = [f"Bundle {name} on {join_first(names, 10)} {text}." for text, names in groups.items()]
    if stuck and not moving and len(view.bundles) == 1:
        remedy = "`flotil history` shows what each cluster has stored."
        raise RollbackError(view.hub, " ".join(lines), remedy=remedy)
    yield from lines


def _destination(target: TargetResource, to: int) -> PinnedContent | None:
    status = target.status
    if to:
        return next((each for each in status.pinned if each.record == to), None)
    return next((p for p in status.pinned if p.content != status.content and not p.undone), None)


def _revision(name: str, commit: str) -> str:
    return f"revision {name}" + (f" (commit {commit[:7]})" if commit else "")


def _until_back(names: Sequence[str], request: str, view: View) -> str:
    key, waits, failures = request_id(request), [], []
    for name in names:
        if (bundle := view.bundles.get(name)) is None:
            raise RollbackError(view.hub, f"bundle {name} was deleted meanwhile")
        answer = next((each for each in bundle.status.rollbacks if each.id == key), None)
        reason, message = state_of(bundle)
        if answer is None and view.own.meta.annotations.get(ROLLBACK) == request:
            waits.append("the controller has not answered the request")
        elif answer and answer.refused:
            failures.append(f"bundle {name}: {answer.refused}")
        elif bundle.status.hold is None:
            failures.append(f"bundle {name} is no longer held, since it was changed or resumed")
        elif reason in ("RollbackFailed", "Suspended"):
            failures.append(f"bundle {name}: {message}")
        elif reason != "RolledBack":
            waits.append(f"bundle {name}: {message}")
    if failures and not waits:
        message = f"{view.subject} is not rolled back: {'; '.join(failures)}"
        raise NotReadyError(view.hub, message, view.report())
    return next(iter(waits), "")
