"""Build the documents of a hub's Bundles and Projects from their status."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from flotil.controller.bundle import holds
from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.bundle.rollout import desired_targets
from flotil.controller.project.resources import ProjectResource
from flotil.fleet.model import StageState
from flotil.fleet.policy.selection import assign_stages
from flotil.fleet.policy.stage_gates import RolloutStep
from flotil.fleet.registry.member import ClusterId, Member
from flotil.hub.view import state_of
from flotil.output.revisions import version_of
from flotil.sources.model import SourceRevision
from flotil.spec.durations import parse_duration
from flotil.spec.status import Hold, SourceStatus
from flotil.ui import documents as d
from flotil.ui.sources.members import short_names
from flotil.ui.sources.states import group_cells, severity_of, time_of, worst

_HEALTH = {
    "Ready": "Current",
    "Drifted": "Current",
    "Failed": "Failed",
    "Applying": "InProgress",
    "Removing": "Terminating",
    "Removed": "NotFound",
}


def version_in(sources: Sequence[SourceStatus]) -> str | None:
    return version_of(SourceRevision(each.source, each.revision) for each in sources) or None


def cell_of(bundle: BundleResource, target: TargetResource, version: str | None) -> d.Cell:
    """`version` is that of the sources which the target was last admitted with."""
    status, part = target.status, target.status.hold
    is_back = bool(part and part.state == "RolledBack") and (
        bool(bundle.status.hold) or holds.is_back_alone(status)
    )
    state = "RolledBack" if is_back and status.phase == "Ready" else status.phase
    # The sources describe what the cluster has only once it has taken their rollout.
    has_sources = status.rollout_id == target.spec.rollout_id and not is_back
    is_behind = target.spec.action == "Deploy" and (target.has_change or not status.content)
    return d.Cell(
        state=state,
        severity=severity_of(state),
        health=_HEALTH.get(status.phase, "Unknown"),
        drift="Drifted"
        if state == "Drifted"
        else "InSync"
        if status.phase == "Ready"
        else "Unknown",
        pending=is_behind and not is_back,
        revision=status.revision or None,
        commit=status.commit or None,
        version=version if has_sources and status.revision else None,
        message=status.message,
    )


def bundle_row(bundle: BundleResource, cells: Mapping[str, d.Cell], *, is_stale: bool) -> d.Bundle:
    status, hold, grouped = bundle.status, bundle.status.hold, group_cells(cells)
    state, message = state_of(bundle)
    severity = _severity(bundle, state)
    # The controller learns that a cluster is gone only when it next has something to do there.
    if (
        state == "Ready"
        and grouped
        and grouped[0].state in ("Unreachable", "Unreadable", "Loading")
    ):
        state, message = grouped[0].state, grouped[0].message
    return d.Bundle(
        id=str(bundle.key),
        name=bundle.key.name,
        namespace=bundle.key.namespace,
        project=f"{bundle.key.namespace}/{bundle.project.name}" if bundle.project else None,
        severity=worst(
            (severity, "unknown" if is_stale else "ok", *(each.severity for each in grouped))
        ),
        state=state,
        message=message,
        revision=status.revision or None,
        commit=status.commit or None,
        version=version_in(status.sources),
        ready=sum(len(c.clusters) for c in grouped if c.state == "Ready" and not c.pending),
        selected=status.clusters.selected,
        awaiting=len(status.awaiting),
        suspended=_suspended(bundle),
        held=_held(hold) if hold else None,
        departed=bundle.has_departed,
        cells=grouped,
    )


def project_row(
    project: ProjectResource, rows: Mapping[str, d.Bundle], actions: list[d.Action]
) -> d.Project:
    status, (state, message) = project.status, state_of(project)
    listed = (f"{project.key.namespace}/{each.name}" for each in status.bundles)
    own = [rows[key] for key in listed if key in rows]
    if state == "Ready" and (bad := next((r for r in own if r.severity == "unknown"), None)):
        state, message = bad.state, f"bundle {bad.name}: {bad.message}"
    return d.Project(
        id=str(project.key),
        name=project.key.name,
        namespace=project.key.namespace,
        severity=worst((_severity(project, state), *(each.severity for each in own))),
        state=state,
        message=message,
        commit=status.source.revision if status.source else None,
        awaiting=len(status.awaiting),
        suspended=_suspended(project),
        bundles=[each.id for each in own],
        actions=actions,
    )


def stages_of(
    bundle: BundleResource, targets: Sequence[TargetResource], visible: Mapping[ClusterId, Member]
) -> Iterator[d.Stage]:
    """Repeat the controller's own decision. `visible` has the members that the Bundle may use."""
    if not bundle.has_stages:
        return
    observed = {each.cluster: each for each in targets}
    if any(key not in visible for key, t in observed.items() if t.spec.action == "Deploy"):
        yield from _stages_by_status(bundle)
        return
    names = short_names(visible)
    members = {key: replace(bundle.view_of(m), name=names[key]) for key, m in visible.items()}
    ids = {name: key for key, name in names.items()}
    desired = desired_targets(bundle, bundle.status, members, observed, time.time())
    declared = assign_stages(
        bundle.spec.rollout, [m for m in members.values() if bundle.selects(m)]
    )
    for stage, found in zip(declared, desired.decision.stages, strict=True):
        steps = [desired.steps[ids[name]] for name in found.clusters]
        state, reason = found.state, found.reason
        if bundle.status.hold and state is not StageState.DONE:
            state, reason = StageState.BLOCKED, "the rollout was rolled back"
        elif state is StageState.RUNNING and bundle.spec.suspend:
            state, reason = StageState.BLOCKED, "the Bundle is suspended"
        yield d.Stage(
            name=found.name,
            clusters=[str(ids[name]) for name in found.clusters],
            state=state,
            reason=reason,
            soak_seconds=found.soak,
            soak_ends=time_of(desired.wake_at) if state is StageState.SOAKING else None,
            approval=found.approval or None,
            needs_approval=stage.approval is not None,
            ready=steps.count(RolloutStep.READY),
            failed=steps.count(RolloutStep.FAILED),
        )


def _stages_by_status(bundle: BundleResource) -> Iterator[d.Stage]:
    """Without the clusters' labels, only the current stage and its state are known."""
    reason, message = state_of(bundle)
    state = StageState.DONE if bundle.status.stage or reason == "Ready" else StageState.PENDING
    for number, stage in enumerate(bundle.spec.stages, 1):
        is_current = (name := stage.name or str(number)) == bundle.status.stage
        own = reason if reason in list(StageState) else StageState.RUNNING
        yield d.Stage(
            name=name,
            clusters=[],
            state=own if is_current else state,
            reason=message if is_current else "",
            soak_seconds=parse_duration(stage.soak) if stage.soak else 0.0,
            needs_approval=bool(stage.approval),
        )
        state = StageState.PENDING if is_current else state


def _held(hold: Hold) -> d.Hold:
    return d.Hold(**{key: getattr(hold, key) or None for key in d.Hold.__struct_fields__})


def _severity(resource: BundleResource | ProjectResource, state: str) -> d.Severity:
    return worst((severity_of(state), "warning" if resource.status.awaiting else "ok"))


def _suspended(resource: BundleResource | ProjectResource) -> str | None:
    return str(resource.suspensions.suspension or "suspended") if resource.spec.suspend else None
