"""Build the documents of bundles from their inventories and a project's plan."""

import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from flotil.fleet.model import Outcome, Phase
from flotil.ui import documents as d
from flotil.ui.sources import states
from flotil.ui.sources.direct_cache import DirectCache
from flotil.ui.sources.members import Probe

_STALE_SECONDS = 60.0
_ABSENT = d.Cell(state="Absent", severity="warning", health="NotFound")


def bundle_rows(cache: DirectCache) -> dict[str, d.Bundle]:
    keys = {key for _, reader in cache.readers() for key in reader.bundles}
    if project := cache.project:
        keys |= {f"{project.name}/{name}" for name in project.declared}
    return {key: _row(cache, key) for key in keys}


def project_rows(cache: DirectCache, rows: Mapping[str, d.Bundle]) -> Iterator[d.Project]:
    if project := cache.project:
        first, error = next(iter(states.worst_first(rows.values())), None), cache.plan_error
        yield d.Project(
            id=project.name,
            name=project.name,
            namespace="",
            severity="error" if error or not first else first.severity,
            state="Failed" if error or not first else first.state,
            message=error.message if error else first.message if first else "",
            bundles=[f"{project.name}/{name}" for name in project.declared],
        )


def stages_of(cache: DirectCache, row: d.Bundle) -> Iterator[d.Stage]:
    """No rollout runs here, so a stage is done once its clusters are ready and up to date."""
    plan, project = cache.plan_of(row.id), cache.project
    declared = project.declared.get(row.name) if project else None
    if not (plan and declared and (written := declared.bundle._spec.stages)):
        return
    cells = {cluster: cell for cell in row.cells for cluster in cell.clusters}
    ids = {each.cluster: str(each.id) for each in plan.clusters if str(each.id) in cells}
    for index, stage in enumerate(plan.stages):
        own = [ids[name] for name in stage.clusters if name in ids]
        ready = sum(cells[key].state == "Ready" and not cells[key].pending for key in own)
        failed = sum(cells[key].state in ("Failed", "Unreachable") for key in own)
        state = "Done" if ready == len(own) else "Blocked" if failed else "Pending"
        yield d.Stage(
            name=stage.name,
            clusters=own,
            state="AwaitingApproval" if stage.approval else state,
            reason=f"apply it with --approve {stage.approval}" if stage.approval else "",
            soak_seconds=stage.soak,
            approval=stage.approval or None,
            needs_approval=bool(written[min(index, len(written) - 1)].approval),
            ready=ready,
            failed=failed,
        )


def _row(cache: DirectCache, bundle: str) -> d.Bundle:
    namespace, _, name = bundle.partition("/")
    cells, project = states.group_cells(_cells(cache, bundle)), cache.project
    declared = project.declared.get(name) if project else None
    if project:
        namespace = (declared.bundle.namespace if declared else None) or ""
    nowhere = states.unknown(_ABSENT, "Loading", "") if cache.is_loading else _ABSENT
    first = next(iter(cells), nowhere)
    usual = max((c for c in cells if c.revision), key=lambda c: len(c.clusters), default=first)
    is_suspended = declared is not None and declared.bundle._spec.suspend
    return d.Bundle(
        id=bundle,
        name=name,
        namespace=namespace,
        project=project.name if project else None,
        severity=first.severity,
        state=first.state,
        message=first.message,
        revision=usual.revision,
        commit=usual.commit,
        version=usual.version,
        ready=sum(len(c.clusters) for c in cells if c.state == "Ready" and not c.pending),
        selected=sum(len(c.clusters) for c in cells if c.state != "Deselected"),
        suspended="suspended by spec.suspend" if is_suspended else None,
        departed=project is not None and declared is None,
        cells=cells,
    )


def _cells(cache: DirectCache, bundle: str) -> dict[str, d.Cell]:
    plan, members, cells = cache.plan_of(bundle), cache.members, {}
    outdated = time.time() - max(_STALE_SECONDS, cache.refresh * 4)
    for member, found in cache.installed(bundle):
        since = states.time_of(found.time) if found.time < outdated else None
        cells[member.id] = states.stale(found.cell, since)
    for outcome in plan.clusters if plan else ():
        if outcome.id in cells:
            cells[outcome.id] = _with_plan(cells[outcome.id], outcome)
        elif outcome.selected and outcome.id in members.chosen and outcome.phase != Phase.ABSENT:
            absent = replace(_ABSENT, pending=True, message=outcome.reason)
            is_awaited = cache.is_awaited(outcome.id)
            cells[outcome.id] = states.unknown(absent, "Loading", "") if is_awaited else absent
    # Without a plan to say otherwise, a cluster that does not answer may have any bundle.
    for key in list(cells if plan else members.chosen):
        if error := cache.error_of(key):
            probe = members.probes.get(key, Probe())
            state = "Unreachable" if probe.state == "Unreachable" else "Unreadable"
            message = probe.message or error.message
            cells[key] = states.unknown(cells.get(key, _ABSENT), state, message, probe.last_seen)
    return {str(key): cell for key, cell in cells.items()}


def _with_plan(cell: d.Cell, outcome: Outcome) -> d.Cell:
    if not outcome.selected or outcome.phase is Phase.PAUSED:
        state = "Paused" if outcome.selected else "Deselected"
        return replace(cell, state=state, severity=states.worst((cell.severity, "warning")))
    if outcome.errors:
        message = cell.message or f"an apply would fail: {outcome.reason}"
        return replace(cell, message=message, severity=states.worst((cell.severity, "warning")))
    plan = outcome.plan
    return replace(cell, pending=bool(plan and plan.has_changes and plan.revision != cell.revision))
