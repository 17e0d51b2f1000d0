"""Ask the controller to roll a subject back, and wait for the result."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from flotil.controller.bundle import holds
from flotil.controller.bundle.resources import HOLDER_PAUSED, BundleResource, TargetResource
from flotil.engine import Cluster, RollbackError
from flotil.errors import InputError
from flotil.fleet.policy.rollback import rollout_number
from flotil.hub.action import Action, Caller, annotating, carry_out, show
from flotil.hub.errors import NotReadyError
from flotil.hub.model import ClusterPlan, Preview, Report, Subject
from flotil.hub.view import OnProgress, View, state_of
from flotil.spec.rollback_request import (
    MAX_MESSAGE,
    ROLLBACK,
    RollbackRequest,
    last_changed,
    request_id,
)
from flotil.spec.status import Hold
from flotil.util.text import join_first

_ABOUT_PLANS = (
    "The lists compare manifests. Pruning leaves data and protected objects, and a mass delete "
    "waits for an approval. `flotil history --diff latest` shows the fields."
)


async def plan_rollback(
    subject: Subject | str,
    hub: Cluster,
    *,
    to: int | None = None,
    only: Sequence[str] | None = None,
    message: str = "",
) -> Preview:
    """Show which clusters `rollback` would return to which revision, and what would change."""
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
    outlooks = [_Outlook(view, bundle, to or 0) for bundle in bundles.values()]
    effects = [text for each in outlooks for text in each.effects()]
    if all(each.stuck and not each.moving for each in outlooks):
        remedy = "`flotil history` shows what each cluster has stored."
        raise RollbackError(view.hub, " ".join(effects), remedy=remedy)
    notes = [text for each in outlooks for text in each.notes()]
    if plans := tuple(plan for each in outlooks for plan in each.plans):
        notes.append(_ABOUT_PLANS)
    effects.append("Hold what is rolled back, until its content changes or it is resumed.")
    revisions = {name: each.status.rollout_id for name, each in bundles.items()}
    request = RollbackRequest(bundles=revisions, to=to or 0, message=message, time=caller.time)
    text = request.as_annotation()
    # The admission policy can check only a last key whose value needs no escape.
    if caller.user and (user := json.dumps(caller.user, ensure_ascii=False))[1:-1] == caller.user:
        text = f'{text[:-1]},"user":{user}}}'
    preview = Preview(
        subject=view.subject,
        effects=tuple(effects),
        notes=tuple(notes),
        plans=plans,
        needs_consent=True,
    )
    # A variable or an export can make another change the last, within the same rollout.
    undone = [each.change and rollout_number(each.change.previous) for each in outlooks]
    return Action(
        preview=preview,
        # While the user reads, the rollout goes on. The clusters that it reaches go back too.
        basis=("rollback", revisions, undone, to),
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


class _Outlook:
    """What a rollback would do to one Bundle, as far as its targets' statuses show."""

    def __init__(self, view: View, bundle: BundleResource, to: int) -> None:
        self.bundle, self.name, status = bundle, bundle.key.name, bundle.status
        self.plans: list[ClusterPlan] = []
        self._to, self._groups = to, defaultdict[str, list[str]](list)
        self._targets = [each for each in view.targets[self.name] if each.spec.action == "Deploy"]
        self._is_repeat = bool(status.hold and to in (0, status.hold.to))
        self.change = (
            status.hold.change if status.hold else holds.last_change(bundle, self._targets)
        )
        self.moving = self.stuck = 0
        if not self._is_repeat:
            if to:
                holds.check_number(to, self._targets)
            hold = Hold(id="", rollout_id=status.rollout_id, change=self.change, to=to)
            for target in self._targets:
                self._groups[self._fate(hold, target)].append(target.cluster.name)

    def effects(self) -> Iterator[str]:
        if self._is_repeat:
            yield f"Bundle {self.name} is held already, so only finish that rollback."
        for text, names in self._groups.items():
            yield f"Bundle {self.name} on {join_first(names, 10)} {text}."

    def notes(self) -> Iterator[str]:
        if self.bundle.spec.suspend:
            yield f"Bundle {self.name} is suspended, so nothing goes back until it is resumed."
        if not (self._is_repeat or self.moving or self.stuck):
            yield (
                f"The last change of bundle {self.name} is on no cluster, so it is only stopped. "
                "To go back from what the clusters have, name a record of `flotil history`."
            )
        if self._to and self.moving > len(self.plans):
            yield f"`flotil history --diff latest..{self._to}` shows the objects that would change."

    def _fate(self, hold: Hold, target: TargetResource) -> str:
        status, to = target.status, self._to
        if not holds.is_due(hold, status):
            return "stays as it is, since it did not take the last change"
        undo, pin = status.undo, holds.last_good_pin(status, status.content)
        wanted = next((each for each in status.pinned if each.record == to), None) if to else pin
        if wanted:
            own = _revision(status.revision, status.commit)
            text = f"returns from {own} to {_revision(wanted.name, wanted.commit)}"
            if undo and wanted is pin:
                self.plans.append(ClusterPlan(target.cluster.name, undo, self.name))
        elif to or undo:
            what = f"record {to}" if to else "what it had before"
            text = f"can return to {what} once `flotil approve` has shown and allowed that"
        else:
            self.stuck += 1
            return "cannot go back, since it has no earlier revision that was good and is stored"
        self.moving += 1
        return f"{text}, when it is no longer paused" if status.phase == "Paused" else text


def _revision(name: str, commit: str) -> str:
    return f"revision {name}" + (f" (commit {commit[:7]})" if commit else "")


def _only_paused_remain(bundle: BundleResource, targets: Sequence[TargetResource]) -> bool:
    """Whether each cluster is back, or is paused and so may not go back for days."""
    hold, counts = bundle.status.hold, bundle.status.clusters
    due = [
        t.status
        for t in targets
        if hold and t.spec.action == "Deploy" and holds.is_due(hold, t.status)
    ]
    is_settled = state_of(bundle)[0] == "RollingBack" and not (counts.progressing or counts.failed)
    return is_settled and all(e.phase == "Paused" or e.reason == HOLDER_PAUSED for e in due)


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
        elif reason != "RolledBack" and not _only_paused_remain(bundle, view.targets[name]):
            waits.append(f"bundle {name}: {message}")
    if failures and not waits:
        message = f"{view.subject} is not rolled back: {'; '.join(failures)}"
        raise NotReadyError(view.hub, message, view.report())
    return next(iter(waits), "")
