"""Ask the controller to poll a subject's sources and compare its clusters now."""

import secrets
from functools import partial

from flotil.controller.bundle.resources import RECONCILE, BundleResource
from flotil.controller.project.resources import ProjectResource
from flotil.engine import Cluster
from flotil.hub.action import Action, Caller, annotating, carry_out, show
from flotil.hub.errors import NotReadyError, RefusedError
from flotil.hub.failures import failure
from flotil.hub.model import Preview, Report, Subject
from flotil.hub.view import UNSEEN, OnProgress, View, state_of
from flotil.spec.requests import RECONCILE_ID


async def plan_reconcile(subject: Subject | str, hub: Cluster) -> Preview:
    """Show what `reconcile` would do."""
    return await show(subject, hub, partial(_reconcile, ""))


async def reconcile(
    subject: Subject | str,
    hub: Cluster,
    *,
    expect: str | None = None,
    wait: bool = True,
    timeout: float = 600,
    on_progress: OnProgress | None = None,
) -> Report:
    """Poll the sources and compare each cluster, and wait for the result of this request.

    It returns once nothing more can happen at once, so also at a soak or an approval. It raises
    NotReadyError if the subject has failed or is held.
    """
    planner = partial(_reconcile, secrets.token_hex(6))
    return await carry_out(
        subject, hub, planner, expect=expect, wait=wait, timeout=timeout, on_progress=on_progress
    )


def has_unhandled_request(resource: BundleResource | ProjectResource) -> bool:
    """Whether its last request is unanswered. That one began after, and so covers, all others."""
    if isinstance(resource, BundleResource):
        return resource.status.reconciled != resource.reconcile_id
    return resource.status.reconciled != resource.meta.annotations.get(RECONCILE_ID, "")


def _reconcile(request: str, view: View, _: Caller) -> Action:
    _refuse_suspended(view)
    own, notes = view.own, []
    if isinstance(own, BundleResource) and own.project:
        notes.append(f"For a new commit of its Project {own.project.name}, reconcile the Project.")
    effect = f"Poll the sources of {view.subject}, and compare each of its clusters in full."
    return Action(
        preview=Preview(subject=view.subject, effects=(effect,), notes=tuple(notes)),
        patch=annotating({RECONCILE: request, RECONCILE_ID: request}),
        awaited=_until_handled,
    )


def _refuse_suspended(view: View) -> None:
    if view.own.spec.suspend:
        message = f"{view.subject} is {view.own.suspensions.suspension or 'suspended'}"
        raise RefusedError(view.hub, message, remedy="`flotil resume` also reconciles it.")


def _until_handled(view: View) -> str:
    _refuse_suspended(view)
    reason, message = state_of(view.own)
    if has_unhandled_request(view.own):
        return message if reason == "Progressing" else "the controller has not answered the request"
    states = {name: state_of(bundle) for name, bundle in view.bundles.items()}
    # A source that cannot be reached is retried, but this request has failed to poll it.
    polls = (
        text for state, text in ((reason, message), *states.values()) if state == "SourceFailed"
    )
    if found := failure(view) or next(polls, ""):
        raise NotReadyError(view.hub, f"{view.subject} is not ready: {found}", view.report())
    if message == UNSEEN or reason == "RollingBack":
        return message
    # A bundle that waits for a gate, or for one that does, may stay so for hours.
    is_gated = any(state in ("Soaking", "AwaitingApproval") for state, _ in states.values())
    is_applying = any(target.status.phase == "Applying" for _, target in view.pairs())
    return message if reason == "Progressing" and (is_applying or not is_gated) else ""
