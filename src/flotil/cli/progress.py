"""Follow a run's events on standard error.

Every write and every wait gets a line. Where the terminal can be redrawn, waits go to a live
panel instead. An error's cause is left for the end of the run, where it is printed once.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flotil.cli.report import Report
from flotil.cli.terminal import Line, Style
from flotil.cli.views.plans import plan_totals
from flotil.engine import events
from flotil.engine.changes import Action
from flotil.engine.errors import ObjectError, SkipError, WaitTimeoutError
from flotil.errors import FlotilError
from flotil.manifests import ObjectRef

if TYPE_CHECKING:
    from flotil.cli.live import Panel

_FAILURES_NAMED = 5
_STYLES: dict[str, Style] = {"created": "green", "updated": "yellow", "replaced": "red"}


@dataclass
class Tally:
    """Where a run stands."""

    to_apply: int = 0
    to_delete: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    awaited: dict[ObjectRef, str] = field(default_factory=dict)
    failed: dict[ObjectRef, FlotilError] = field(default_factory=dict)
    lock_holder: str = ""
    started: float = field(default_factory=time.monotonic)

    def update(self, event: events.Event) -> None:
        match event:
            case events.Queued(holder=holder):
                self.lock_holder = holder
            case events.Planned(plan=plan):
                self.lock_holder = ""
                self.to_delete = len(plan.select(Action.DELETE))
                self.to_apply = len(
                    plan.select(Action.CREATE, Action.UPDATE, Action.REPLACE, Action.UNCHANGED)
                )
            case events.Waiting(ref=ref, reason=reason):
                self.awaited[ref] = reason
            case events.Applied(ref=ref):
                self._settle(ref, "applied")
            case events.Ready(ref=ref):
                self._settle(ref, "ready")
                self.failed.pop(ref, None)
            case events.Deleted(ref=ref):
                self._settle(ref, "deleted")
            case events.Kept(ref=ref) | events.Released(ref=ref):
                self._settle(ref, "left")
            case events.Failed(error=ObjectError(ref=ref) as error):
                self.awaited.pop(ref, None)
                self.failed[ref] = error

    def _settle(self, ref: ObjectRef, outcome: str) -> None:
        self.counts[outcome] += 1
        self.awaited.pop(ref, None)

    def __str__(self) -> str:
        if self.lock_holder:
            return f"waiting for the lock, held by {self.lock_holder}"
        totals = {"applied": self.to_apply, "ready": self.to_apply, "deleted": self.to_delete}
        parts = [f"{self.counts[word]}/{total} {word}" for word, total in totals.items() if total]
        if self.failed:
            parts.append(f"{len(self.failed)} failed")
        return ", ".join(parts)


class Progress:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._tally = Tally()
        self._panel: Panel | None = None
        self._foreseen: set[str] = set()
        self._named = 0
        self.has_begun = False

    @property
    def errors(self) -> list[FlotilError]:
        """What has failed so far and not recovered: all that an interrupted run has to show."""
        return list(self._tally.failed.values())

    def on_event(self, event: events.Event) -> None:
        self.has_begun = True
        line = self._line(event)
        self._tally.update(event)
        if self._report.err.can_redraw and self._panel is None and _takes_time(event):
            # Not sooner: an unchanged run need not load rich, and a login prompt may be up.
            from flotil.cli.live import Panel

            self._panel = Panel(self._report.err, self._tally)
        if isinstance(event, events.Warned):
            self._report.warn(event.message, event.cluster, self._print)
        elif line is not None:
            self._print([line])

    def on_stop(self) -> None:
        said = "Stopping: saving the inventory and freeing the lock. Ctrl-C again quits at once."
        self.close()
        self._print([Line(said, "yellow", prose=True)])

    def close(self) -> None:
        if self._panel is not None:
            self._panel.close()

    def _print(self, lines: list[Line]) -> None:
        (self._panel or self._report.err).print(lines)

    def _line(self, event: events.Event) -> Line | None:
        live = self._report.err.can_redraw
        match event:
            case events.Planned(plan=plan):
                self._foreseen = {error.message for error in plan.errors}
                said = f"{event.cluster}: plan: {plan_totals(plan)}"
                return Line(said, prose=True) if plan.has_changes else None
            case events.Applied(outcome=outcome):
                return None if outcome == "unchanged" else Line(str(event), _STYLES[outcome])
            case events.Deleted():
                return Line(str(event), "red")
            case events.Queued() | events.Waiting():
                return None if live else Line(str(event), "dim")
            case events.Ready(ref=ref):
                mentioned = ref in self._tally.awaited or ref in self._tally.failed
                return Line(str(event)) if mentioned else None
            case events.Failed(error=error):
                return self._failure(error)
            case events.Kept() | events.Warned():
                return None
        return Line(str(event))

    def _failure(self, error: FlotilError) -> Line | None:
        """Name the first few failures early, since the rest of the run may take minutes."""
        if not isinstance(error, ObjectError) or isinstance(error, SkipError | WaitTimeoutError):
            return None
        if error.message in self._foreseen or self._named >= _FAILURES_NAMED:
            return None
        self._named += 1
        return Line(f"{error.ref} failed", "red")


def _takes_time(event: events.Event) -> bool:
    if isinstance(event, events.Planned):
        return event.plan.has_changes and not event.plan.errors
    return isinstance(event, events.Queued | events.Waiting)
