"""Offer, preview and request the actions of `flotil.hub`, with the viewer's own credentials."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from flotil import hub
from flotil.controller.bundle.resources import BundleResource
from flotil.controller.install.crds import GROUP
from flotil.hub.view import View
from flotil.ui import documents as d
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import error_data
from flotil.ui.sources.changes import is_destructive, published_groups

_CALLS: dict[
    d.ActionName, tuple[Callable[..., Awaitable[hub.Preview]], Callable[..., Awaitable[hub.Report]]]
] = {
    "approve": (hub.plan_approve, hub.approve),
    "rollback": (hub.plan_rollback, hub.rollback),
    "suspend": (hub.plan_suspend, hub.suspend),
    "resume": (hub.plan_resume, hub.resume),
    "reconcile": (hub.plan_reconcile, hub.reconcile),
}


async def offered(viewer: Viewer, view: View) -> list[d.Action]:
    """Return the actions that make sense in the subject's state."""
    own = view.own
    is_held, is_suspended = bool(view.holds()), own.spec.suspend
    has_departed = isinstance(own, BundleResource) and own.has_departed
    can_return = any(
        pin.content != target.status.content and not pin.undone
        for _, target in view.pairs()
        for pin in target.status.pinned
    )
    fits: dict[d.ActionName, bool] = {
        "approve": bool(own.status.awaiting) or has_departed,
        "rollback": can_return and not has_departed,
        "suspend": not is_suspended,
        "resume": is_suspended or is_held,
        "reconcile": not is_suspended,
    }
    return await with_rights(viewer, view.subject, (name for name, ok in fits.items() if ok))


async def with_rights(
    viewer: Viewer, subject: hub.Subject, names: Iterable[d.ActionName]
) -> list[d.Action]:
    """Say which the viewer may do. This only informs, since the hub judges the request itself."""
    found = []
    for name in names:
        verb, resource, role = "patch", f"{subject.kind.lower()}s", "flotil-edit"
        if name == "approve":
            verb, resource, role = "create", "approvals", "flotil-approve"
        allowed = await viewer.may_write(verb, GROUP, resource, subject.namespace)
        reason = f"Ask for the ClusterRole {role} in namespace {subject.namespace}."
        found.append(d.Action(action=name, allowed=allowed, reason="" if allowed else reason))
    return found


async def preview(viewer: Viewer, subject: hub.Subject, request: d.ActionRequest) -> d.Preview:
    with viewer.acting() as cluster:
        shown = await _CALLS[request.action][0](subject, cluster, **_keywords(request))
    plans = [replace(p, bundle=each.bundle) for each in shown.approvals for p in each.plans]
    groups = published_groups([*plans, *shown.plans], name_bundles=subject.kind == "Project")
    # A removal's plan may be missing, as for a cluster that cannot be reached.
    removes = any(each.plans and not each.stage for each in shown.approvals)
    return d.Preview(
        action=request.action,
        title=str(subject),
        digest=shown.digest,
        effects=list(shown.effects),
        notes=list(shown.notes),
        groups=groups,
        destructive=removes or is_destructive(groups),
        refusal=error_data(shown.refusal) if shown.refusal else None,
    )


async def confirm(viewer: Viewer, subject: hub.Subject, request: d.ActionRequest) -> d.Outcome:
    with viewer.acting() as cluster:
        report = await _CALLS[request.action][1](
            subject, cluster, **_keywords(request), expect=request.digest, wait=False
        )
    return d.Outcome(state=report.reason, message=report.message)


def _keywords(request: d.ActionRequest) -> dict[str, Any]:
    given = {
        "tokens": request.tokens,
        "to": request.to,
        "reason" if request.action == "suspend" else "message": request.message or None,
        "clusters": None if request.cluster is None else [request.cluster],
    }
    return {name: value for name, value in given.items() if value is not None}
