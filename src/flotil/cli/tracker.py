"""Track the progress of a run on one cluster from its events."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from flotil import events
from flotil.engine import Action, ObjectError, Plan
from flotil.errors import FlotilError
from flotil.manifests import ObjectRef
from flotil.output.text import ref_on_cluster

_CLAIMS = (Action.ADOPT, Action.JOIN, Action.PROPOSE)
_APPLIES = (Action.CREATE, Action.UPDATE, Action.REPLACE, Action.UNCHANGED, *_CLAIMS)
_GOALS = dict.fromkeys(_APPLIES, "applied") | {Action.DELETE: "deleted", Action.RELEASE: "released"}
_PHASES = {
    "applied": "applying objects",
    "deleted": "deleting objects",
    "released": "releasing objects",
}


class LocatedRef(NamedTuple):
    """An object and its cluster, which is empty if it is the bundle's own."""

    ref: ObjectRef
    cluster: str = ""

    def __str__(self) -> str:
        return ref_on_cluster(self.ref, self.cluster)


class RunPosition(NamedTuple):
    """What a run was doing. Its text completes the sentence "interrupted while ..."."""

    phase: str
    object: LocatedRef | None = None
    detail: str = ""
    cluster: str = ""

    def __str__(self) -> str:
        text = f"{self.phase}, at {self.object}" if self.object else self.phase
        return f"{text}: {self.detail}" if self.detail else text


@dataclass
class ProgressTracker:
    """Counts objects by outcome. `pending` maps each unfinished object to its planned outcome."""

    cluster: str = ""
    totals: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    pending: dict[LocatedRef, str] = field(default_factory=dict)
    reasons: dict[LocatedRef, str] = field(default_factory=dict)
    awaited: dict[LocatedRef, str] = field(default_factory=dict)
    failed: dict[LocatedRef, FlotilError] = field(default_factory=dict)
    lock_holder: str = ""
    note: str = ""
    """The latest wait that is not for an object. The next event clears it."""

    def remote_cluster(self, cluster: str) -> str:
        """Return a cluster's name, or an empty string if it is the bundle's own cluster."""
        return cluster if self.cluster not in ("", cluster) else ""

    def locate(self, cluster: str, ref: ObjectRef) -> LocatedRef:
        return LocatedRef(ref, self.remote_cluster(cluster))

    def update(self, event: events.Event) -> None:
        if not isinstance(event, events.Warned):
            self.note = self.lock_holder = ""
        match event:
            case events.Queued(holder=holder):
                self.lock_holder = holder
            case events.Progress(message=message):
                self.note = message
            case events.Planned(plan=plan):
                self._start(plan)
            case events.Waiting(ref=ref, reason=reason):
                self.awaited[self.locate(event.cluster, ref)] = reason
            case events.Applied():
                self._complete(event.cluster, event.ref, "applied")
            case events.Ready(ref=ref):
                self._complete(event.cluster, ref, "ready")
                self.failed.pop(self.locate(event.cluster, ref), None)
            case events.Deleted():
                self._complete(event.cluster, event.ref, "deleted")
            case events.Released():
                self._complete(event.cluster, event.ref, "released")
            case events.Kept() | events.Skipped():
                self._complete(event.cluster, event.ref, "left")
            case events.Failed(error=ObjectError(ref=ref) as error):
                subject = self.locate(event.cluster, ref)
                self.awaited.pop(subject, None)
                self.pending.pop(subject, None)
                self.failed[subject] = error

    def position(self) -> RunPosition:
        """Say what the run is doing. An object that blocks others is named before them."""
        if self.lock_holder:
            return RunPosition(f"waiting for the lock, held by {self.lock_holder}")
        if not self.cluster:
            return RunPosition(self.note or "reading the cluster")
        if self.note:
            return self._position("awaiting checks and exports", None, self.note)
        for subject in sorted(self.awaited, key=lambda subject: subject in self.pending):
            phase = _PHASES.get(self.pending.get(subject, ""), "waiting for objects to be ready")
            return self._position(phase, subject, self.awaited[subject])
        for goal, phase in _PHASES.items():
            if left := [subject for subject, planned in self.pending.items() if planned == goal]:
                more = f"it and {len(left) - 1} more are" if len(left) > 1 else "it is"
                return self._position(phase, left[0], f"{more} not known to be {goal}")
        return self._position("finishing the run", None, "")

    def _position(self, phase: str, subject: LocatedRef | None, detail: str) -> RunPosition:
        return RunPosition(phase, subject, detail, (subject and subject.cluster) or self.cluster)

    def _start(self, plan: Plan) -> None:
        changes = {LocatedRef(change.ref, change.cluster): change for change in plan.changes}
        self.cluster = plan.cluster
        self.reasons = {subject: change.reason for subject, change in changes.items()}
        self.pending = {s: _GOALS[c.action] for s, c in changes.items() if c.action in _GOALS}
        self.totals, self.counts = Counter(self.pending.values()), Counter()

    def _complete(self, cluster: str, ref: ObjectRef, outcome: str) -> None:
        subject = self.locate(cluster, ref)
        self.awaited.pop(subject, None)
        goal = "ready" if outcome == "ready" else self.pending.pop(subject, None)
        if goal == outcome:
            self.counts[outcome] += 1
        elif goal:  # The outcome differs from the plan.
            self.totals[goal] -= 1

    def __str__(self) -> str:
        if self.lock_holder:
            return f"waiting for the lock, held by {self.lock_holder}"
        totals = self.totals + Counter(ready=self.totals["applied"])
        shown = [word for word in ("applied", "ready", "deleted", "released") if totals[word]]
        parts = [f"{self.counts[word]}/{totals[word]} {word}" for word in shown]
        if self.failed:
            parts.append(f"{len(self.failed)} failed")
        return ", ".join(parts) or "working"
