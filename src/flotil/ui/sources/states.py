"""Judge how bad each state is, and put the worst first."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Protocol, TypeVar, get_args

from msgspec.structs import replace

from flotil.output.documents import time_text
from flotil.ui.documents import Cell, Severity

_RANK = {name: rank for rank, name in enumerate(get_args(Severity))}
_STATES: dict[Severity, str] = {
    "ok": "Ready Current InSync Skipped Removed Done Moved",
    "progress": "Pending Waiting Applying Progressing InProgress Soaking Removing Terminating "
    "Suspending RollingBack Provisioning Updating Upgrading Pivoting Deleting Running HandingOver "
    "HandedOver",
    "warning": "Drifted Paused Deselected Absent RolledBack Suspended AwaitingApproval Departed "
    "Undeclared Degraded Aborting Held",
    "unknown": "Unreachable Unreadable Unknown Loading",
}
_SEVERITIES = {state: name for name, states in _STATES.items() for state in states.split()}


class _Judged(Protocol):
    @property
    def severity(self) -> Severity: ...

    @property
    def id(self) -> str: ...


_J = TypeVar("_J", bound=_Judged)


def severity_of(state: str) -> Severity:
    """A state that is not listed counts as an error, so that no new one can look healthy."""
    return _SEVERITIES.get(state, "error")


def worst(severities: Iterable[Severity]) -> Severity:
    return min(severities, key=_RANK.__getitem__, default="ok")


def worst_first(items: Iterable[_J]) -> list[_J]:
    return sorted(items, key=lambda each: (_RANK[each.severity], each.id))


def group_cells(cells: Mapping[str, Cell]) -> list[Cell]:
    """Give the clusters that are in the same state one cell, and put the worst first."""
    alike: dict[Cell, list[str]] = {}
    for cluster, cell in cells.items():
        alike.setdefault(cell, []).append(cluster)
    grouped = (replace(cell, clusters=tuple(sorted(ids))) for cell, ids in alike.items())
    return sorted(grouped, key=lambda each: (_RANK[each.severity], each.clusters))


def unknown(cell: Cell, state: str, message: str, since: str | None = None) -> Cell:
    """Keep only the revision of a cell whose cluster does not tell its state."""
    return replace(
        cell,
        state=state,
        severity="unknown",
        health="Unknown",
        drift="Unknown",
        message=message,
        stale_since=since,
    )


def stale(cell: Cell, since: str | None) -> Cell:
    """Mark a cell as old, after which it does not count as healthy."""
    if since is None:
        return cell
    severity = worst((cell.severity, "unknown"))
    return replace(cell, severity=severity, stale_since=cell.stale_since or since)


def time_of(seconds: float | None) -> str | None:
    return time_text(datetime.fromtimestamp(seconds, UTC)) if seconds else None
