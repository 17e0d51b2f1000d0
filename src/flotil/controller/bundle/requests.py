"""Decide when a Bundle has handled a request to reconcile."""

from flotil.controller.bundle.resources import BundleResource
from flotil.controller.hub import HubContext
from flotil.controller.target.actions import TargetAction, action_for


def handled_reconcile(hub: HubContext, bundle: BundleResource) -> str:
    """Return the value for `status.reconciled`. The caller has polled the Bundle's sources."""
    request = bundle.reconcile_id
    if request == bundle.status.reconciled:
        return request
    members = hub.members_for(bundle)
    for target in hub.cache.by_bundle.get(bundle.key):
        member = members.get(target.cluster)
        is_active = member and action_for(bundle, target, member) is TargetAction.DEPLOY
        if is_active and target.status.reconciled != request:
            return bundle.status.reconciled
    return request
