"""Decide whether a subject has failed in a way that more waiting would not change."""

from flotil.controller.bundle.resources import BundleResource
from flotil.controller.bundle.status import MASS_DELETE
from flotil.hub.view import View, is_stalled, state_of

_FAILED = ("Failed", "Unreachable", "Drifted")
_OF_BUNDLES = ("Failed", "RolledBack", "RollbackFailed")


def failure(view: View) -> str:
    """Describe the failure, if there is one. A mass delete only waits for its approval."""
    own, (reason, message) = view.own, state_of(view.own)
    if isinstance(own, BundleResource):
        return bundle_failure(view, own)
    if not is_stalled(own):
        return ""
    return failure_of_bundles(view) if reason in _OF_BUNDLES else message


def failure_of_bundles(view: View) -> str:
    """Describe the first failure among the Bundles that have the Project's commit."""
    commit = None if isinstance(view.own, BundleResource) else view.own.status.source
    for name, bundle in view.bundles.items():
        is_current = bundle.project and bundle.project.commit == commit
        if is_current and (found := bundle_failure(view, bundle)):
            return f"bundle {name}: {found}"
    return ""


def bundle_failure(view: View, bundle: BundleResource) -> str:
    reason, message = state_of(bundle)
    if not is_stalled(bundle):
        return ""
    if reason in ("Failed", "Blocked") and bundle.status.clusters.failed:
        statuses = (target.status for target in view.targets[bundle.key.name])
        if not any(each.phase in _FAILED and each.reason != MASS_DELETE for each in statuses):
            return ""
    return message
