"""Read from a hub's caches what there is to tell of a Bundle, or of a Project and its Bundles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from flotil.controller.bundle import held_rollout
from flotil.controller.bundle.resources import (
    DEPARTED,
    HANDING_OVER,
    BundleCache,
    BundleResource,
    TargetResource,
)
from flotil.controller.bundle.status import MASS_DELETE
from flotil.controller.project import status as project_status
from flotil.controller.project.departed import DepartedInventories
from flotil.controller.project.resources import ProjectResource
from flotil.notify.repositories import Commit, commits_in
from flotil.notify.subscriptions import PROJECT
from flotil.spec.durations import parse_duration
from flotil.spec.notify import NotifyEvent
from flotil.spec.status import PendingApproval, StatusCondition

_IDLE = ("Suspended", "Suspending", "Paused", "Uninstalling", DEPARTED, HANDING_OVER)
_BUSY = ("Progressing", "Removing", held_rollout.ROLLING_BACK)
_OF_CLUSTERS = ("Failed", "Blocked", "Drifted")
_OF_A_PROJECT = ("InvalidSpec", "InvalidCommit", "SourceFailed", "InternalError")


class Progress(Enum):
    BUSY = auto()
    """It is being changed, so its result is about to come."""
    WAITING = auto()
    """It soaks, awaits an approval or another bundle, or has failed."""
    READY = auto()
    IDLE = auto()
    """It is suspended, or has left its project."""


@dataclass(frozen=True)
class Fact:
    """A state to tell of. It stays the same fact while its `key` does, whatever its `cause`."""

    events: tuple[NotifyEvent, ...]
    """A destination is told of it as the first of these that it wants."""
    key: str
    cause: str
    may_pass: bool = False
    """Whether it often ends by itself, as a source's outage does."""


@dataclass(frozen=True, kw_only=True)
class BundleState:
    name: str
    progress: Progress
    facts: tuple[Fact, ...] = ()
    summary: str = ""
    revision: str = ""
    changed_at: str = ""
    """When a cluster last got other content."""
    timeout: float = 300.0
    commits: tuple[Commit, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Observation:
    """For a Project, `states` begins with its own."""

    states: tuple[BundleState, ...]
    refused: tuple[Commit, ...] = field(default=())
    """A Project's newest commit, if it holds bad input."""


def observe_bundle(cache: BundleCache, bundle: BundleResource) -> Observation:
    return Observation(states=(bundle_state(bundle, cache.by_bundle.get(bundle.key)),))


def observe_project(cache: BundleCache, project: ProjectResource) -> Observation:
    status, own = project.status, {b.key.name: b for b in cache.by_project.get(project.key)}
    declared = (name for each in own.values() if each.project for name in each.project.bundles)
    listed = (each.name for each in status.bundles if not each.departed)
    states: dict[str, BundleState] = {}
    for name in dict.fromkeys((*listed, *own, *declared)):
        if (bundle := own.get(name)) is None:
            states[name] = BundleState(name=name, progress=Progress.BUSY)
            continue
        targets = cache.by_bundle.get(bundle.key)
        state = bundle_state(bundle, targets)
        reason = project_status.bundle_status(name, bundle, targets, status.source).state
        is_behind = bundle.project and bundle.project.commit != status.source
        if bundle.has_departed:
            approvals = _approvals(project_status.pending_approvals(bundle, targets))
            state = replace(state, progress=Progress.IDLE, facts=approvals)
        elif state.progress is not Progress.IDLE and (
            is_behind or (reason == "Progressing" and state.progress is Progress.READY)
        ):
            state = replace(state, progress=Progress.BUSY)
        elif state.progress is Progress.BUSY and _is_held_up(bundle, targets, states):
            state = replace(state, progress=Progress.WAITING)
        states[name] = state
    leftovers = DepartedInventories(cache, own).pending_approvals()
    return Observation(
        states=(_project_state(project, leftovers), *states.values()),
        refused=tuple(commits_in(filter(None, [status.refused]))),
    )


def _is_held_up(
    bundle: BundleResource, targets: Sequence[TargetResource], earlier: dict[str, BundleState]
) -> bool:
    """Whether it only waits for a dependency that is itself at a standstill."""
    needs = (earlier.get(each.name) for each in bundle.spec.depends_on)
    stands = any(each and each.progress in (Progress.WAITING, Progress.IDLE) for each in needs)
    return stands and not any(each.status.phase == "Applying" for each in targets)


def _project_state(project: ProjectResource, leftovers: Sequence[PendingApproval]) -> BundleState:
    status = project.status
    commits = tuple(commits_in(filter(None, [status.source])))
    if status.observed_generation != project.meta.generation or not status.conditions:
        return BundleState(name=PROJECT, progress=Progress.BUSY, commits=commits)
    ready, facts, progress = status.conditions[0], _approvals(leftovers), Progress.READY
    if ready.reason in _OF_A_PROJECT:
        which = status.refused.revision if status.refused else project.meta.generation
        facts, progress = (_failure(status.conditions, which), *facts), Progress.WAITING
    elif ready.reason in _IDLE:
        progress = Progress.IDLE
    summary = "its source is read and accepted"
    return BundleState(
        name=PROJECT, progress=progress, facts=facts, summary=summary, commits=commits
    )


def bundle_state(bundle: BundleResource, targets: Sequence[TargetResource]) -> BundleState:
    status = bundle.status
    state = BundleState(
        name=bundle.key.name,
        progress=Progress.BUSY,
        revision=status.hold.revision if status.hold else status.revision,
        changed_at=max((t.status.change.time for t in targets if t.status.change), default=""),
        timeout=parse_duration(bundle.spec.timeout),
        commits=tuple(commits_in((*(status.hold.sources if status.hold else ()), *status.sources))),
    )
    if status.observed_generation != bundle.meta.generation or not status.conditions:
        return state
    ready = status.conditions[0]
    state = replace(state, summary=ready.message)
    if ready.reason in _IDLE:
        return replace(state, progress=Progress.IDLE)
    progress = Progress.READY if ready.reason == "Ready" else Progress.WAITING
    if ready.reason in _BUSY or (ready.reason in _OF_CLUSTERS and status.clusters.progressing):
        progress = Progress.BUSY
    facts = *_troubles(bundle, targets), *_approvals(status.awaiting)
    return replace(state, progress=progress, facts=facts)


def _troubles(bundle: BundleResource, targets: Sequence[TargetResource]) -> Iterator[Fact]:
    status, ready = bundle.status, bundle.status.conditions[0]
    if (hold := status.hold) and not bundle.meta.deleting:
        if ready.reason == held_rollout.ROLLBACK_FAILED and not status.awaiting:
            yield Fact(("failure", "rollback"), hold.id, ready.message)
        else:
            yield Fact(
                ("rollback", "failure") if hold.cause else ("rollback",), hold.id, ready.message
            )
        return
    is_stalled = any((c.type, c.status) == ("Stalled", "True") for c in status.conditions)
    if ready.reason == "SourceFailed" or (is_stalled and ready.reason not in _OF_CLUSTERS):
        if not (ready.reason == "RemovalFailed" and status.awaiting):
            yield _failure(status.conditions, "" if bundle.project else bundle.meta.generation)
        return
    counts = status.clusters
    current = sorted(
        (
            t
            for t in targets
            if t.spec.action == "Deploy" and t.status.rollout_id == status.rollout_id
        ),
        key=lambda target: target.cluster,
    )
    failed = [t for t in current if t.status.phase in ("Failed", "Unreachable")]
    if counts.failed and (failed := [t for t in failed if t.status.reason != MASS_DELETE]):
        if counts.rolled_back:
            yield Fact(("rollback", "failure"), status.rollout_id, _causes(failed))
        else:
            # A rollback that is about to begin tells of this failure too.
            goes_back = bundle.spec.rollback_on_failure and failed[0].status.content_failed
            yield Fact(("failure",), status.rollout_id, _causes(failed), may_pass=goes_back)
    elif ready.reason == "Blocked" and not (counts.failed or counts.drifted):
        yield Fact(("failure",), status.rollout_id, ready.message)
    if counts.drifted and (drifted := [t for t in current if t.status.phase == "Drifted"]):
        yield Fact(("drift",), "", _causes(drifted))


def _failure(conditions: Sequence[StatusCondition], which: object) -> Fact:
    ready, stalled = conditions[0], conditions[-1]
    key = f"{ready.reason} {which}"
    return Fact(("failure",), key, ready.message, may_pass=stalled.status != "True")


def _approvals(pending: Sequence[PendingApproval]) -> tuple[Fact, ...]:
    return tuple(
        Fact(("approval",), each.token, f"to {each.action}, run `flotil approve` ({each.token})")
        for each in pending
    )


def _causes(targets: Sequence[TargetResource]) -> str:
    first, *rest = targets
    more = f" (and {len(rest)} more clusters)" if rest else ""
    return f"{first.cluster.name}: {first.status.message[:600]}{more}"
