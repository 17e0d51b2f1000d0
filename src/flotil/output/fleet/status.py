"""Format a bundle's revision, health and drift on each cluster.

A large fleet gets a row for each state instead of each cluster, so that it fits on one screen.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flotil.engine import Drift
from flotil.fleet.hub_state import HubState
from flotil.fleet.model import FleetStatus, Outcome, Phase
from flotil.output.fleet.phases import MAX_ROWS, phase_style
from flotil.output.revisions import commit_text, source_text, state_lines
from flotil.output.status import drift_summary, object_style, unjudged_note
from flotil.output.text import Line, Style, describe_clusters, join_names, pluralize, table_lines
from flotil.readiness import Health

_MAX_NOTES = 10
_URGENCY = {"red": 0, "yellow": 1, "dim": 2}


class _ClusterState(NamedTuple):
    health: str
    drift: str
    revision: str
    style: Style
    commit: str = ""


def fleet_status_lines(
    status: FleetStatus, hub: Sequence[Line] = (), *, full: bool = False
) -> Iterator[Line]:
    if full or len(status.clusters) <= MAX_ROWS:
        yield from _by_cluster(status.clusters)
    else:
        yield from _by_state(status.clusters)
    yield Line()
    problems = problem_lines(status.clusters, full=full)
    if notes := [
        *run_lines(status.clusters, full=full),
        *problems,
        *hub,
        *_source_lines(status.clusters, full=full),
    ]:
        yield from (*notes, Line())
    counts = Counter(_health(each) for each in status.clusters)
    drifted = sum(bool(each.status and each.status.drifted) for each in status.clusters)
    parts = [f"{count} {health}" for health, count in counts.most_common()]
    if unjudged := sum(each.status.unjudged for each in status.clusters if each.status):
        parts.append(f"{pluralize(unjudged, 'object')} unjudged")
    parts.append(f"drift on {drifted}" if drifted else "no drift seen")
    if pending := sum(bool(o.status and o.status.pending_revision) for o in status.clusters):
        parts.append(f"an upgrade pending on {pending}")
    title = f"bundle {status.bundle} on {pluralize(len(status.clusters), 'cluster')}"
    yield Line(f"{title}: {', '.join(parts)}", "bold", prose=True)


def _health(outcome: Outcome) -> str:
    if outcome.status is None:
        return outcome.phase
    # A large fleet's table has no notes, so a paused or deselected cluster would just look healthy.
    note = "" if outcome.phase is Phase.READ else f" ({outcome.phase.lower()})"
    return f"{outcome.status.health}{note}"


def _state(outcome: Outcome) -> _ClusterState:
    status = outcome.status
    if status is None:
        style: Style = "yellow" if outcome.phase is Phase.ABSENT else phase_style(outcome.phase)
        return _ClusterState(outcome.phase, "", "", style)
    drift = drift_summary(status)
    style = "yellow" if drift or status.health is not Health.CURRENT else ""
    style = "red" if status.health is Health.FAILED else style
    if outcome.phase is not Phase.READ:
        style = style or "yellow"
    health = _health(outcome) + unjudged_note(status.unjudged)
    commit = commit_text(status.commit, status.dirty)
    return _ClusterState(health, drift or "none", status.revision or "unknown", style, commit)


def _by_cluster(clusters: Sequence[Outcome]) -> Iterator[Line]:
    states = [_state(each) for each in clusters]
    rows = [
        (each.cluster, state.revision, state.commit, state.health, state.drift, _note(each))
        for each, state in zip(clusters, states, strict=True)
    ]
    heading = ("CLUSTER", "REVISION", "COMMIT", "HEALTH", "DRIFT", "NOTE")
    return table_lines(heading, rows, [state.style for state in states])


def _by_state(clusters: Sequence[Outcome]) -> Iterator[Line]:
    states = {each.cluster: _state(each) for each in clusters}
    # Clusters with their own variables may each have their own revision, which is too many rows.
    by_revision = len(set(states.values())) <= MAX_ROWS
    groups: dict[_ClusterState, list[str]] = {}
    for name, state in states.items():
        drift = state.drift if state.drift in ("", "none") else "some"
        is_pending = bool(re.fullmatch(r"\d+ pending upgrade", state.drift))
        key = state._replace(drift="pending" if is_pending else drift)
        key = key if by_revision else key._replace(revision="", commit="")
        groups.setdefault(key, []).append(name)
    order = sorted(groups, key=lambda state: (_URGENCY.get(state.style, 3), len(groups[state])))
    rows = []
    for state in order:
        names = groups[state]
        revisions = {states[name].revision for name in names}
        revision = revisions.pop() if len(revisions) == 1 else f"{len(revisions)} different"
        commits = {states[name].commit for name in names}
        cells = revision, commits.pop() if len(commits) == 1 else "", state.health, state.drift
        rows.append((str(len(names)), *cells, join_names(names, 3)))
    heading = ("COUNT", "REVISION", "COMMIT", "HEALTH", "DRIFT", "CLUSTERS")
    yield from table_lines(heading, rows, [state.style for state in order])
    yield Line("Add --full for a row for each cluster.", "dim")


def _note(outcome: Outcome) -> str:
    if outcome.status and outcome.status.summary.locked_by:
        return f"locked by {outcome.status.summary.locked_by}"
    if outcome.phase is Phase.READ and outcome.status and outcome.status.rolled_back:
        return "rolled back"
    return outcome.reason if outcome.ok and outcome.phase is not Phase.ABSENT else ""


def run_lines(clusters: Sequence[Outcome], *, full: bool, bundle: str = "") -> Iterator[Line]:
    """List each failure, rollback, pending upgrade and pause once for the clusters that have it."""
    found: dict[Line, list[str]] = {}
    for each in clusters:
        lines = list(state_lines(each.status)) if each.status else []
        # A table with a row for each cluster has a column for these.
        if bundle or not (full or len(clusters) <= MAX_ROWS):
            if each.status and (holder := each.status.summary.locked_by):
                lines.append(Line(f"A run holds the lock: {holder}.", "yellow", prose=True))
            if each.phase is Phase.PAUSED:
                lines.append(Line(f"It is paused: {each.reason}.", "yellow", prose=True))
        for line in lines:
            found.setdefault(line, []).append(each.cluster)
    order = sorted(found, key=lambda line: _URGENCY[line.style])
    for line in order if full else order[:_MAX_NOTES]:
        where = describe_clusters(found[line], 3)
        yield line._replace(text=f"{bundle}{' on ' * bool(bundle)}{where}: {line.text}")
    yield from _omitted(0 if full else len(order) - _MAX_NOTES, "note")


def hub_lines(states: Iterable[HubState]) -> list[Line]:
    return [Line(note, "yellow", prose=True) for each in states for note in each.notes]


def check_lines(problems: Sequence[str], *, full: bool) -> Iterator[Line]:
    if not problems:
        yield Line("The check passed: all is healthy, and nothing has drifted.", "green")
        return
    yield Line("The check failed:", "red")
    alike: dict[str, list[str]] = {}
    for problem in problems:
        where, _, text = problem.partition(": ")
        alike.setdefault(text, []).append(where)
    for text, places in list(alike.items())[: None if full else _MAX_NOTES]:
        parts = join_names(places, None if full else 6), text
        yield Line(f"  {': '.join(filter(None, parts))}", prose=True)
    yield from _omitted(0 if full else len(alike) - _MAX_NOTES, "problem")


def problem_lines(clusters: Sequence[Outcome], *, full: bool) -> Iterator[Line]:
    """List each unhealthy or drifted object once for all the clusters where it has that state."""
    found: dict[tuple[str, Style], dict[str, str]] = {}
    for each in clusters:
        for item in each.status.objects if each.status else ():
            # One line above has said that an upgrade is pending.
            is_told = item.drift is Drift.PENDING and (
                item.health is Health.CURRENT or not item.is_expected
            )
            if (style := object_style(item)) and (full or not is_told):
                text = f"{item.ref} is {item.health}, {item.drift}"
                found.setdefault((text, style), {})[each.cluster] = item.message
    order = sorted(found, key=lambda key: (_URGENCY[key[1]], -len(found[key])))
    for text, style in order if full else order[:_MAX_NOTES]:
        messages = found[text, style]
        where = describe_clusters(list(messages), None if full else 6)
        yield Line(f"{text} on {where}", style, prose=True)
        first, message = next(iter(messages.items()))
        if message:
            prefix = f"{first}: " if len(set(messages.values())) > 1 else ""
            yield Line(f"    {prefix}{message}", prose=True)
    yield from _omitted(0 if full else len(order) - _MAX_NOTES, "object")


def _source_lines(clusters: Sequence[Outcome], *, full: bool) -> Iterator[Line]:
    read = {each.cluster: each.status for each in clusters if each.status}
    found: dict[str, list[str]] = {}
    for name, status in read.items():
        texts = [f"Source {source_text(source)}" for source in dict.fromkeys(status.sources)]
        for text in texts + [f"Driven by {status.driver}"] * bool(status.driver):
            found.setdefault(text, []).append(name)
    for text, names in list(found.items())[: None if full else _MAX_NOTES]:
        where = "" if len(names) == len(read) else f" on {describe_clusters(names, 3)}"
        yield Line(f"{text}{where}", "dim", prose=True)
    yield from _omitted(0 if full else len(found) - _MAX_NOTES, "source")


def _omitted(count: int, noun: str) -> Iterator[Line]:
    if count > 0:
        yield Line(f"... and {pluralize(count, f'more {noun}')}; see --full", "dim")
