"""Decide when a Bundle's hold begins and ends, and which clusters go back during it.

A hold is in the Bundle's status, which no apply of its spec can undo. It names one change of
content. Each target compares that with its own last change, so the leader needs no member, and a
cluster that takes the change at the last moment, or cannot be reached, still goes back.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from flotil.controller.bundle import revisions
from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.runtime.client import ObjectMeta
from flotil.controller.runtime.conditions import describe_error
from flotil.errors import InputError
from flotil.fleet.policy.rollback import (
    fails_release,
    is_one_release,
    newest_change,
    rollout_number,
    took,
)
from flotil.fleet.policy.stage_gates import RolloutStage
from flotil.spec.rollback_request import RESUME, ROLLBACK, RollbackRequest, request_id
from flotil.spec.status import (
    BundleResourceStatus,
    ContentChange,
    HandledRequest,
    Hold,
    PinnedContent,
    TargetHold,
    TargetStatus,
)
from flotil.util.text import join_first

_MAX_CAUSE = 400
_RESTORE = "restore-"


def part_in(hold: Hold, status: TargetStatus) -> TargetHold | None:
    return status.hold if status.hold and status.hold.id == hold.id else None


def is_under_way(status: TargetStatus) -> bool:
    """Whether the cluster's destination has been chosen, and it is not yet ready there."""
    return bool(status.hold and status.hold.record and status.hold.state == "RollingBack")


def is_back_alone(status: TargetStatus) -> bool:
    return bool(status.hold and status.hold.cause and status.hold.record)


def mass_delete_token(status: TargetStatus) -> str:
    """Return the token that lets the cluster's rollback delete many objects, if one is going on."""
    part = status.hold
    return revisions.token(part.id, revisions.MASS_DELETE) if part and is_under_way(status) else ""


def restore_token(hold: Hold, targets: Iterable[TargetResource]) -> str:
    """Return the token for exactly the unpinned manifests that these clusters would return to."""
    parts = ((each.meta.uid, part_in(hold, each.status)) for each in targets)
    found = sorted((uid, part.unpinned) for uid, part in parts if part and part.unpinned)
    # Whoever writes a member's history chooses its digests, so this one must resist collisions.
    digest = hashlib.sha256(repr(found).encode()).hexdigest()[:32]
    return revisions.token(hold.id, _RESTORE + digest)


def is_restore_token(token: str) -> bool:
    return token.partition("/")[2].startswith(_RESTORE)


def awaits_restore(hold: Hold, target: TargetResource) -> bool:
    """Whether the cluster goes back only once the manifests of its destination are approved."""
    part = part_in(hold, target.status)
    return bool(part and not part.record and part.unpinned not in ("", target.spec.restore))


def last_good_pin(status: TargetStatus, content: str) -> PinnedContent | None:
    """Return the pin that a cluster with this content returns to."""
    return next((p for p in status.pinned if p.content != content and not p.undone), None)


def resumed(requesters: Iterable[ObjectMeta]) -> list[str]:
    """Return the IDs of the holds that a Bundle's or its Project's annotation ends."""
    text = " ".join(each.annotations.get(RESUME, "") for each in requesters)
    return text.replace(",", " ").split()


def is_due(hold: Hold, status: TargetStatus) -> bool:
    """Whether the cluster has yet to get back."""
    if (part := part_in(hold, status)) and part.state != "Kept":
        return part.state != "RolledBack"
    return bool(status.content) if hold.to else took(status.change, hold.change)


def due_after_end(bundle: BundleResourceStatus, status: TargetStatus) -> Hold | None:
    """Return the hold that a new change has ended, if this cluster still has the bad one."""
    hold, reached = (
        bundle.ended_hold,
        (status.applied_rollout_id, status.change and status.change.rollout_id),
    )
    if hold is None or max(rollout_number(each or "") for each in reached) > rollout_number(
        hold.last_rollout_id
    ):
        return None
    part = part_in(hold, status)
    return hold if is_due(hold, status) and not (part and part.state == "Impossible") else None


def last_change(
    bundle: BundleResource, targets: Collection[TargetResource]
) -> ContentChange | None:
    """Return the Bundle's newest change, even if no cluster has taken it yet.

    A revision that is not known to change nothing counts as one. Otherwise a request to stop it
    would roll the clusters back from the good revision before it.
    """
    status, rollout_id = bundle.status, bundle.status.rollout_id
    # One that has been undone counts too, or the next rollback would go further back elsewhere.
    found = list(filter(None, (each.status.change or each.status.undone for each in targets)))
    rendered = [
        each
        for each in targets
        if (proposal := each.status.proposal)
        and proposal.content
        and proposal.rollout_id == rollout_id
    ]
    for each in rendered:
        if each.has_change and each.status.applied_rollout_id:
            found.append(
                ContentChange(previous=each.status.applied_rollout_id, rollout_id=rollout_id)
            )
    unknown = [] if rendered else [rollout_id]
    if (
        status.change
        and status.change.commit
        and status.change.previous != status.change.rollout_id
    ):
        unknown.append(status.change.rollout_id)
    for name in unknown:
        if not any(rollout_number(each.rollout_id) >= rollout_number(name) for each in found):
            found.append(ContentChange(previous=str(rollout_number(name) - 1), rollout_id=name))
    return newest_change(found)


def with_last_change(
    bundle: BundleResource,
    status: BundleResourceStatus,
    targets: Iterable[TargetResource],
    now: str,
) -> BundleResourceStatus:
    """Record when a Project's Bundle changed, which tells a rollback of the Project its bundles."""
    if not bundle.project:
        return status
    old, change = bundle.status, status.change
    if status.rollout_id != old.rollout_id:
        commit = bundle.commit_in(status.sources)
        commit = "" if commit == bundle.commit_in(old.sources) else commit
        change = ContentChange(
            previous=old.rollout_id, rollout_id=status.rollout_id, time=now, commit=commit
        )
    for own in (each.status.change for each in targets):
        is_new = own and not (change and (own.time <= change.time or took(change, own)))
        if own and is_new and own.previous == own.rollout_id:
            change = own
    return replace(status, change=change)


def with_requests(
    bundle: BundleResource,
    requesters: Sequence[ObjectMeta],
    targets: Collection[TargetResource],
    now: str,
) -> BundleResourceStatus:
    """Answer the annotations of the Bundle and of its Project."""
    status, answers = bundle.status, []
    if status.hold and status.hold.id in resumed(requesters):
        return ended(status, by_change=False)
    known = {each.id: each for each in status.rollbacks}
    for text in dict.fromkeys(each.annotations.get(ROLLBACK, "") for each in requesters):
        if not text or (key := request_id(text)) in known:
            answers += [known[key]] if text else []
            continue
        try:
            request = RollbackRequest.parse(text, bundle.key.name)
            if bundle.key.name not in request.bundles:
                if text != bundle.meta.annotations.get(ROLLBACK):
                    continue  # It concerns the Project's other bundles.
                raise InputError(f"the request does not name the Bundle {bundle.key.name}")
            status = _with_request(bundle, status, request, key, targets, now)
        except InputError as error:
            answers.append(HandledRequest(id=key, refused=describe_error(error)))
        else:
            answers.append(HandledRequest(id=key))
    return replace(status, rollbacks=tuple(answers))


def _with_request(
    bundle: BundleResource,
    status: BundleResourceStatus,
    request: RollbackRequest,
    key: str,
    targets: Collection[TargetResource],
    now: str,
) -> BundleResourceStatus:
    if bundle.meta.deleting or bundle.has_departed or bundle.awaits_project:
        raise InputError("the Bundle is being deleted, or has left its project")
    if not status.rollout_id or request.bundles[bundle.key.name] != status.rollout_id:
        remedy = "Look at what has changed, and ask again."
        raise InputError("the request is stale: it names another status.rolloutId", remedy=remedy)
    if status.hold and request.to in (0, status.hold.to):
        return status
    if request.to:
        check_number(request.to, targets)
    hold = status.hold or _new_hold(status, last_change(bundle, targets), targets)
    if not (hold.change or request.to):
        raise InputError("no cluster has changed since the controller began to keep history")
    asked = {"user": request.user, "message": request.message, "cause": "", "to": request.to}
    return _begun(status, replace(hold, id=f"{hold.rollout_id}.{key[:6]}", since=now, **asked))


def check_number(number: int, targets: Collection[TargetResource]) -> None:
    """Refuse a number that does not mean one release, since each cluster counts its own records.

    A cluster for which no pin has that number shows its plan and waits for an approval.
    """
    pins = {t.cluster.name: p for t in targets for p in t.status.pinned if p.record == number}
    remedy = "Roll back without a number, or put those manifests into the Bundle's sources."
    if number > max((p.record for t in targets for p in t.status.pinned), default=number):
        problem = f"no cluster has a record {number} with which a revision became ready"
        raise InputError(problem, remedy=remedy)
    found = list(pins.values())
    if not all(is_one_release(found[0], each) for each in found):
        problem = f"record {number} is not the same release on {join_first(sorted(pins))}"
        raise InputError(f"each cluster numbers its own history, and {problem}", remedy=remedy)


def find_failures(
    status: BundleResourceStatus,
    stages: Sequence[RolloutStage],
    targets: Mapping[str, TargetResource],
    *,
    unpinned: bool = False,
) -> list[str]:
    """Name the clusters whose failure calls for an automatic rollback.

    `unpinned` includes those that can go back only with an approval, which needs the Bundle's hold.
    """

    def can_return(own: TargetStatus) -> bool:
        return bool(last_good_pin(own, own.content) or (unpinned and own.undo))

    return sorted(
        name
        for stage in stages
        for name in targets.keys() & stage.clusters
        if can_return(targets[name].status)
        and _has_failed(
            targets[name],
            status,
            bool(stage.soak) and stage.name not in status.soaked,
            targets.values(),
        )
    )


def with_failure(
    status: BundleResourceStatus,
    stages: Sequence[RolloutStage],
    targets: Mapping[str, TargetResource],
    now: str,
) -> BundleResourceStatus:
    """Begin a hold if a change has failed on more clusters than their stage tolerates."""
    failed = find_failures(status, stages, targets, unpinned=True)
    alone = [name for name, each in targets.items() if each.status.hold and each.status.hold.cause]
    if not (failed and fails_release(stages, {*failed, *alone})):
        return status
    first = targets[failed[0]]
    hold = _new_hold(status, first.status.change, [first])
    cause = f"{first.cluster.name}: {failure_of(first.status)}"
    return _begun(status, replace(hold, cause=cause, since=now))


def failure_of(status: TargetStatus) -> str:
    what = "it did not stay ready: " if status.content_ready else ""
    return what + (status.message[:_MAX_CAUSE] or status.reason)


def _has_failed(
    target: TargetResource,
    bundle: BundleResourceStatus,
    soaks: bool,
    others: Iterable[TargetResource],
) -> bool:
    """Whether the cluster's last change has failed before it passed its stage.

    An old change that breaks later, or a cluster that fails to join, stops no other cluster.
    """
    status = target.status
    if not (status.content_failed and status.change and status.rollout_id == bundle.rollout_id):
        return False
    if not status.content_ready:
        return all(each.content != status.content or each.undone for each in status.pinned)
    waiting = (each.status.applied_rollout_id for each in others if each.has_change)
    reached = rollout_number(status.change.rollout_id)
    return soaks and (target.is_admitted or any(0 < rollout_number(at) < reached for at in waiting))


def has_changed(
    status: BundleResourceStatus, commit: str, targets: Collection[TargetStatus]
) -> bool:
    """Whether the clusters have found that the content is no longer the one that is held off.

    One cluster's labels or variables must not bring the same bad content back to the others.
    """
    assert status.hold is not None
    now, hold = status.rollout_id + commit, status.hold
    parts = [(part_in(hold, each), is_due(hold, each)) for each in targets]
    found = {part.newest for part, _ in parts if part and part.compared == now}
    takers = [part for part, due in parts if due or (part and part.state != "Kept")]
    is_reconfigured = bool(takers) and all(p and p.newest == "Reconfigured" for p in takers)
    return "Changed" in found or found == {"Unknown"} or is_reconfigured


def ended(status: BundleResourceStatus, *, by_change: bool) -> BundleResourceStatus:
    """End the hold with a new revision, for which no earlier approval, soak or request counts."""
    assert status.hold is not None
    unfinished = replace(status.hold, last_rollout_id=status.rollout_id) if by_change else None
    rollout_id = revisions.renewed(status.rollout_id)
    return replace(status, hold=None, ended_hold=unfinished, rollout_id=rollout_id, approved=())


def _new_hold(
    status: BundleResourceStatus, change: ContentChange | None, targets: Iterable[TargetResource]
) -> Hold:
    names = {each.status.revision for each in targets if took(each.status.change, change)}
    return Hold(
        id=f"{status.rollout_id}.auto",
        rollout_id=status.rollout_id,
        revision=join_first(sorted(names - {""})) or status.revision,
        sources=status.sources,
        change=change,
    )


def _begun(status: BundleResourceStatus, hold: Hold) -> BundleResourceStatus:
    return replace(
        status, hold=hold, ended_hold=None, stage="", soaked=(), approved=(), awaiting=()
    )
