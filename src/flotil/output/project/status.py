"""Format the version, health and drift of many bundles on many clusters.

Few clusters get a column each. If those would not fit, clusters in the same state share a row.
"""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from flotil.engine import BundleStatus, Drift
from flotil.fleet.model import FleetStatus, Outcome, Phase
from flotil.output.fleet.phases import phase_style
from flotil.output.fleet.status import problem_lines, run_lines
from flotil.output.project.table import clusters_cell
from flotil.output.revisions import commit_text, version_of
from flotil.output.text import Line, Style, pluralize, table_lines
from flotil.readiness import Health

_URGENCY: dict[Style, int] = {"red": 0, "yellow": 1, "dim": 2, "": 3}
_MAX_VERSIONS = 4
_MAX_VERSION_WIDTH = 20
_MAX_NOTES = 10


class _State(NamedTuple):
    revision: str
    version: str
    health: str
    drift: str
    style: Style

    def __str__(self) -> str:
        drift = "" if self.drift in ("", "none") else f", {_DRIFT_WORDS[self.drift]}"
        return " ".join(filter(None, (self.revision, self.version, self.health))) + drift


_DRIFT_WORDS = {
    "drifted": "drifted",
    "unknown": "drift unknown",
    "unpruned": "unpruned",
    "pending": "upgrade pending",
}
_States = dict[str, dict[str, _State]]


def matrix_lines(
    title: str,
    bundles: Sequence[FleetStatus],
    departed: Sequence[FleetStatus] = (),
    notes: Sequence[Line] = (),
    *,
    clusters: Sequence[str] = (),
    width: int = 80,
    full: bool = False,
) -> Iterator[Line]:
    """`clusters` get a column even if no bundle is on them."""
    every = (*bundles, *departed)
    gone = {each.bundle for each in departed}
    states = {
        each.bundle: {o.cluster: _state(o, has_left=each.bundle in gone) for o in each.clusters}
        for each in every
    }
    outcomes = [outcome for each in every for outcome in each.clusters]
    clusters = list(dict.fromkeys([*clusters, *(outcome.cluster for outcome in outcomes)]))
    if full:
        table = _by_cluster(states)
    elif not (table := _grid(states, clusters, width)):
        table = _by_state(states, width)
    yield from (*table, Line()) if table else ()
    left = [Line(f"Bundle {e.bundle} has left the project.", "yellow") for e in departed]
    if lines := [*left, *notes, *_run_notes(every, full), *problem_lines(outcomes, full=full)]:
        yield from (*lines, Line())
    # A bundle counts by its worst cluster.
    worst = Counter(min(row.values(), key=_urgency).health for row in states.values() if row)
    parts = [f"{count} {health}" for health, count in worst.most_common()]
    if unjudged := sum(each.status.unjudged for each in outcomes if each.status):
        parts.append(f"{pluralize(unjudged, 'object')} unjudged")
    drifted = sum(any(each.drift == "drifted" for each in row.values()) for row in states.values())
    parts.append(f"drift in {drifted}" if drifted else "no drift seen")
    size = f"{pluralize(len(every), 'bundle')} on {pluralize(len(clusters), 'cluster')}"
    yield Line(f"{title}{', ' * bool(title)}{size}: {', '.join(parts)}", "bold", prose=True)


def _state(outcome: Outcome, *, has_left: bool) -> _State:
    status, phase = outcome.status, outcome.phase
    if status is None:
        style: Style = "yellow" if phase is Phase.ABSENT else phase_style(phase)
        # Failed alone would be taken for the health of the bundle.
        return _State("", "", "Unreadable" if phase is Phase.FAILED else phase, "", style)
    drift = _drift(status)
    in_order = status.health is Health.CURRENT and drift == "none" and phase is Phase.READ
    style = "red" if status.health is Health.FAILED else "" if in_order else "yellow"
    note = "" if phase is Phase.READ else " (left)" if has_left else f" ({phase.lower()})"
    version = version_of(status.sources) or commit_text(status.commit, status.dirty)
    return _State(status.revision or "unknown", version, f"{status.health}{note}", drift, style)


def _drift(status: BundleStatus) -> str:
    found = {item.drift for item in status.objects}
    if status.drifted:
        return "drifted"
    if status.pending_revision and Drift.UNKNOWN not in found:
        return "pending"
    return (
        "unknown" if Drift.UNKNOWN in found else "unpruned" if Drift.UNDECLARED in found else "none"
    )


def _urgency(state: _State) -> tuple[int, bool]:
    return _URGENCY.get(state.style, 1), state.health == Health.CURRENT


def _grid(states: _States, clusters: Sequence[str], width: int) -> list[Line]:
    """Return a column for each cluster, or nothing if that is too wide."""
    if len(clusters) > width // 8:
        return []
    rows = [(name, *(str(row.get(c, "-")) for c in clusters)) for name, row in states.items()]
    styles = [min(row.values(), key=_urgency).style if row else "" for row in states.values()]
    lines = list(table_lines(("BUNDLE", *clusters), rows, styles))
    return lines if all(len(line.text) <= width for line in lines) else []


def _by_cluster(states: _States) -> list[Line]:
    cells = [(name, *each) for name, row in states.items() for each in row.items()]
    rows = [(name, cluster, *state[:4]) for name, cluster, state in cells]
    heading = ("BUNDLE", "CLUSTER", "REVISION", "VERSION", "HEALTH", "DRIFT")
    return list(table_lines(heading, rows, [state.style for *_, state in cells]))


def _by_state(states: _States, width: int) -> list[Line]:
    groups = [(name, *each) for name, row in states.items() for each in _group(row)]
    heading = ("BUNDLE", "REVISION", "VERSION", "HEALTH", "DRIFT", "CLUSTERS")
    cells = [
        (name, state.revision, _shortened(state.version), *state[2:4]) for name, state, _ in groups
    ]
    used = sum(max(map(len, column)) + 2 for column in zip(heading[:-1], *cells, strict=True))
    rows = []
    for index, (name, _, clusters) in enumerate(groups):
        first = not index or groups[index - 1][0] != name
        cell = clusters_cell(clusters, len(states[name]), width - used)
        if len(cell) > width - used and len(clusters) > 1:
            cell = pluralize(len(clusters), "cluster")
        rows.append((name * first, *cells[index][1:], cell))
    lines = list(table_lines(heading, rows, [state.style for _, state, _ in groups]))
    return (
        [*lines, Line("Add --full for a row for each bundle and cluster.", "dim")] if rows else []
    )


def _group(row: dict[str, _State]) -> Iterator[tuple[_State, list[str]]]:
    """Yield each state with its clusters, worst first."""
    # Clusters with their own variables may each have their own revision, which is too many rows.
    by_version = len({state[:2] for state in row.values()}) <= _MAX_VERSIONS
    groups: dict[_State, list[str]] = {}
    for cluster, state in row.items():
        key = state if by_version else state._replace(revision="", version="")
        groups.setdefault(key, []).append(cluster)
    for state in sorted(groups, key=lambda state: (_urgency(state), len(groups[state]))):
        revision, version = (_common({row[c][at] for c in groups[state]}) for at in (0, 1))
        yield state._replace(revision=revision, version=version), groups[state]


def _common(values: Set[str]) -> str:
    return next(iter(values)) if len(values) == 1 else f"{len(values)} different"


def _shortened(version: str) -> str:
    limit = _MAX_VERSION_WIDTH
    return version if len(version) <= limit else f"{version[: limit - 3]}..."


def _run_notes(bundles: Sequence[FleetStatus], full: bool) -> Iterator[Line]:
    lines = [n for each in bundles for n in run_lines(each.clusters, full=full, bundle=each.bundle)]
    lines.sort(key=lambda line: line.style != "red")
    yield from lines[: None if full else _MAX_NOTES]
    if not full and len(lines) > _MAX_NOTES:
        yield Line(f"... and {pluralize(len(lines) - _MAX_NOTES, 'more note')}; see --full", "dim")
