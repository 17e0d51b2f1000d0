"""The wording, colour and sort order of each phase of a cluster."""

from collections import Counter
from collections.abc import Iterable

from flotil.fleet.model import Phase
from flotil.output.text import Style

# The phases that most need attention come first.
_STYLES: dict[Phase, Style] = {
    Phase.FAILED: "red",
    Phase.TIMED_OUT: "red",
    Phase.UNREACHABLE: "red",
    Phase.ROLLING_BACK: "",
    Phase.APPLYING: "",
    Phase.REMOVING: "",
    Phase.SOAKING: "cyan",
    Phase.ROLLED_BACK: "yellow",
    Phase.DESELECTED: "yellow",
    Phase.UNCHECKED: "yellow",
    Phase.PAUSED: "yellow",
    Phase.SKIPPED: "dim",
    Phase.PENDING: "dim",
    Phase.ABSENT: "dim",
}
_RANKS = {phase: rank for rank, phase in enumerate(dict.fromkeys([*_STYLES, *Phase]))}
MAX_ROWS = 20
"""With more clusters than this, clusters in the same state share a row."""


def phase_style(phase: Phase) -> Style:
    return _STYLES.get(phase, "green")


def phase_rank(phase: Phase) -> int:
    return _RANKS[phase]


def phase_counts(phases: Iterable[Phase]) -> str:
    counts = Counter(phases)
    words = {
        Phase.TIMED_OUT: "timed out",
        Phase.ROLLING_BACK: "rolling back",
        Phase.ROLLED_BACK: "rolled back",
    }
    return ", ".join(
        f"{counts[phase]} {words.get(phase, phase.lower())}" for phase in Phase if counts[phase]
    )
