"""Decide what to do for a BundleTarget, given the current Bundle and cluster."""

from enum import Enum, auto

from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.runtime.client import FINALIZER
from flotil.fleet.registry.member import Member


class TargetAction(Enum):
    NONE = auto()
    """The Bundle does not agree with the target's spec, so the spec is ignored."""
    SUSPEND = auto()
    PAUSE = auto()
    LEAVE = auto()
    DEPART = auto()
    """The bundle has left its project, and goes unasked only if that deletes nothing."""
    DEPLOY = auto()
    REMOVE = auto()


def action_for(bundle: BundleResource, target: TargetResource, member: Member) -> TargetAction:
    """Choose the action. The caller has checked that the Bundle's tenant may use `member`."""
    if not target.belongs_to(bundle) or FINALIZER not in bundle.meta.finalizers:
        return TargetAction.NONE
    if bundle.spec.suspend:
        return TargetAction.SUSPEND
    if bundle.awaits_project:
        return TargetAction.NONE
    if bundle.has_departed:
        return TargetAction.PAUSE if member.paused else TargetAction.DEPART
    wanted = bundle.selects(member) and not bundle.meta.deleting
    if target.spec.action == "Deploy":
        # Before its first turn, a cluster in a stage only has to propose what it would get.
        if not (wanted and (target.spec.rollout_id or bundle.has_stages or bundle.status.hold)):
            return TargetAction.NONE
        return TargetAction.PAUSE if member.paused else TargetAction.DEPLOY
    # A selector that cannot be read deselects nothing.
    if wanted or (bundle.problem and not bundle.meta.deleting):
        return TargetAction.NONE
    if target.spec.action == "Leave":
        return TargetAction.LEAVE
    return TargetAction.PAUSE if member.paused and target.status.namespace else TargetAction.REMOVE


def is_orphaning(bundle: BundleResource, target: TargetResource) -> bool:
    """Whether to leave the objects running, by policy or by `kubectl delete --cascade=orphan`.

    For the latter, the garbage collector disowns the targets before it removes its finalizer.
    """
    disowned = "orphan" in bundle.meta.finalizers or not target.owned
    return bundle.spec.deletion_policy == "orphan" or (bundle.meta.deleting and disowned)
