"""Keep editors from getting round an approval, on a hub with separate approvers.

A Bundle declares its own gates, so whoever edits it could remove one, or make another Bundle that
has none. So the fields that decide which clusters a change reaches unapproved count only once an
approver has accepted them, and a Bundle with an approval is not removed without one. What was
accepted is in the status, which only the controller writes.
"""

import hashlib
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.project.status import is_handed_over, removal_token
from flotil.fleet.policy.selection import assign_stages
from flotil.fleet.registry.member import Member
from flotil.spec.status import BundleResourceStatus, PendingApproval
from flotil.util.text import join_first

ACCEPT, DELETE = "gates-", "delete-"
"""The prefixes of the two tokens."""
_NONE_YET, _DELETED = "none", "deleted"


def fields_of(bundle: BundleResource) -> dict[str, object]:
    """Return what is accepted. A Fleet file's labels can move a cluster into another stage."""
    spec, entries = bundle.spec, bundle.project.clusters if bundle.project else {}
    labels = {name: each.labels for name, each in entries.items() if each.labels}
    optional = {"serviceAccountName": spec.service_account_name, "fleetLabels": labels}
    return {"clusters": spec.clusters, "stages": spec.stages} | {
        k: v for k, v in optional.items() if v
    }


def are_accepted(bundle: BundleResource) -> bool:
    return not bundle.status.gates or bundle.status.gates == _wanted(bundle)


def with_accepted(
    bundle: BundleResource,
    targets: Collection[TargetResource],
    given: Collection[str],
    *,
    separate: bool,
) -> BundleResourceStatus:
    """Record what the `given` tokens accept. A Bundle from before the setting keeps what it has."""
    status = bundle.status
    if not (separate or status.gates):
        return status
    gates = status.gates or (_wanted(bundle) if status.rollout_id else _NONE_YET)
    if bundle.meta.deleting:
        is_gated = gates != _wanted(bundle) or any(each.approval for each in bundle.spec.stages)
        is_deployed = any(each.status.namespace or each.spec.rollout_id for each in targets)
        if not (is_gated and is_deployed) or _is_removal_approved(bundle, targets, given):
            gates = _DELETED
    elif _token(bundle, gates) in given:
        gates = _wanted(bundle)
    others = tuple(e for e in status.awaiting if not e.token.startswith((ACCEPT, DELETE)))
    return replace(status, gates=gates if separate else "", awaiting=others)


def awaited(bundle: BundleResource, members: Iterable[Member]) -> PendingApproval | None:
    """Return the approval without which nothing new may happen. A rollback never waits for it."""
    status = bundle.status
    if bundle.meta.deleting:
        if status.gates in ("", _DELETED):
            return None
        action = "carry out the deletion on every cluster"
    elif are_accepted(bundle) or status.hold or bundle.problem:
        return None
    else:
        stages = assign_stages(bundle.spec.rollout, list(filter(bundle.selects, members)))
        free = sorted(name for stage in stages if not stage.approval for name in stage.clusters)
        reach = f"reach {join_first(free, 10) or 'no cluster'} without an approval"
        action = f"let changes {reach}, by the new clusters, stages or account"
    return PendingApproval(token=_token(bundle, status.gates), action=action)


def _is_removal_approved(
    bundle: BundleResource, targets: Collection[TargetResource], given: Collection[str]
) -> bool:
    has_left = bundle.project and bundle.project.state == "Removing"
    if has_left and (removal_token(bundle) in given or is_handed_over(list(targets))):
        return True
    return _token(bundle, bundle.status.gates) in given


def _token(bundle: BundleResource, accepted: str) -> str:
    kind = DELETE if bundle.meta.deleting else ACCEPT
    digest = _digest(bundle, accepted, _wanted(bundle), bundle.status.rollout_id)
    return f"{kind}{bundle.key.name}-{digest}"


def _wanted(bundle: BundleResource) -> str:
    return _digest(bundle, fields_of(bundle))


def _digest(bundle: BundleResource, *parts: object) -> str:
    text = msgspec.json.encode((bundle.salt, parts), order="deterministic")
    return hashlib.sha256(text).hexdigest()[:16]
