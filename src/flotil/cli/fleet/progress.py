"""Print the events of a run on a fleet, on standard error.

On a terminal that can be redrawn, a live table shows each cluster's phase. Elsewhere each change of
phase gets a line. Deletions, stages and warnings get a line in both cases.
"""

import time
from dataclasses import dataclass, field

from flotil import events
from flotil.cli.progress import MAX_FAILURE_LINES, ProgressPrinter
from flotil.cli.report import CommandReport
from flotil.cli.tracker import ProgressTracker, RunPosition
from flotil.fleet.model import Phase, PhaseChanged, StageChanged, StageState, StageStatus
from flotil.output.errors import warning_line
from flotil.output.fleet.phases import phase_counts, phase_rank, phase_style
from flotil.output.text import Line, join_names, table_lines

BUSY = (Phase.APPLYING, Phase.REMOVING, Phase.ROLLING_BACK)
MAX_PANEL_ROWS = 15
WAIT_LINE_INTERVAL = 10.0


@dataclass
class ClusterRow:
    phase: Phase = Phase.PENDING
    reason: str = ""
    stage: str = ""
    tracker: ProgressTracker = field(default_factory=ProgressTracker)
    wait_printed_at: float = float("-inf")
    """The time at which a line last said what this cluster is waiting for."""

    def enter(self, event: PhaseChanged) -> None:
        self.phase, self.reason, self.stage = event.phase, event.reason, event.stage or self.stage
        if event.phase not in BUSY:
            # A tracker holds every object, which is too much to keep for a thousand clusters.
            self.tracker = ProgressTracker()

    def detail(self) -> str:
        if self.phase not in BUSY:
            return self.reason
        waits = (f"{subject}: {reason}" for subject, reason in self.tracker.awaited.items())
        wait = self.tracker.note or next(waits, "")
        return f"{self.tracker}; {wait}" if wait else str(self.tracker)


class FleetProgressPrinter(ProgressPrinter):
    def __init__(self, report: CommandReport) -> None:
        super().__init__(report)
        self._rows: dict[str, ClusterRow] = {}
        self._stage: StageStatus | None = None

    def on_event(self, event: events.Event) -> None:
        self.has_begun = True
        line = None
        if not isinstance(event, StageChanged):
            line = self._update_row(event)
        elif event.stage.state is not StageState.PENDING and self._is_staged():
            self._stage, line = event.stage, Line(str(event), "bold", prose=True)
        self._open_panel()
        if line is not None:
            self._print(line)

    def on_stop(self) -> None:
        for name, row in self._rows.items():
            self._report.add(name, {"phase": row.phase, "reason": row.reason}.copy)
        super().on_stop()

    def position(self) -> RunPosition:
        busy = [name for name, row in self._rows.items() if row.phase in BUSY]
        phase = f"changing {join_names(busy)}" if busy else "no cluster was being changed"
        return RunPosition(phase, detail=self._counts())

    def panel_lines(self, height: int) -> list[Line]:
        """Build the table. If not all clusters fit, the failed and the busy ones are shown."""
        room = max(min(height - 3, MAX_PANEL_ROWS), 1)
        shown = list(self._rows.items())
        if len(shown) > room:
            shown = sorted(shown, key=lambda item: phase_rank(item[1].phase))[:room]
        staged = self._is_staged()
        stage = f"stage {self._stage.name}: " if self._stage else ""
        rows = [(name, row.stage * staged, row.phase, row.detail()) for name, row in shown]
        styles = [phase_style(row.phase) for _, row in shown]
        rest = len(self._rows) - len(shown)
        return [
            Line(f"{stage}{self._counts()}"),
            *table_lines(("CLUSTER", "STAGE", "PHASE", "PROGRESS"), rows, styles),
            *([Line(f"and {rest} more", "dim")] if rest else []),
        ]

    def _counts(self) -> str:
        return phase_counts(row.phase for row in self._rows.values())

    def _is_staged(self) -> bool:
        return len({row.stage for row in self._rows.values()} - {""}) > 1

    def _update_row(self, event: events.Event) -> Line | None:
        plain = not self._report.err.can_redraw
        if isinstance(event, PhaseChanged):
            self._rows.setdefault(event.cluster, ClusterRow()).enter(event)
            style = phase_style(event.phase)
            # The table is gone after a Ctrl-C, so the first failures get a line that stays.
            self._failures += style == "red"
            early_failure = style == "red" and self._failures <= MAX_FAILURE_LINES
            printed = early_failure or (plain and event.phase is not Phase.PENDING)
            return Line(_with_cluster(event), style, prose=True) if printed else None
        # A deletion group may reach a cluster that is not in the fleet.
        row = self._rows.get(event.cluster) or ClusterRow()
        row.tracker.update(event)
        match event:
            case events.Deleted():
                return Line(_with_cluster(event), "red")
            case events.Warned(message=message) if message not in self.warnings:
                self.warnings.add(message)
                return warning_line(f"{event.cluster}: {message}" if event.cluster else message)
            case events.Queued() | events.Waiting() | events.Progress():
                if plain and time.monotonic() - row.wait_printed_at > WAIT_LINE_INTERVAL:
                    row.wait_printed_at = time.monotonic()
                    return Line(_with_cluster(event), "dim")
        return None


def _with_cluster(event: events.Event) -> str:
    return f"{event.cluster}: {event}"
