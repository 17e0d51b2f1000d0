"""Approve what a subject waits for, by creating an Approval for each token."""

import contextlib
import json
from collections.abc import Sequence
from functools import partial

from flotil.controller.approvals import APPROVALS
from flotil.controller.bundle import gates
from flotil.controller.runtime.client import to_json
from flotil.engine import Cluster, DeadlineError
from flotil.errors import InputError
from flotil.hub.action import Action, Caller, carry_out, show
from flotil.hub.awaited import awaited_approvals
from flotil.hub.errors import RefusedError, StaleApprovalError
from flotil.hub.model import AwaitedApproval, Preview, Report, Subject
from flotil.hub.view import (
    UNSEEN,
    OnProgress,
    View,
    is_observed,
    located,
    state_of,
    watch_until,
)
from flotil.manifests import Json
from flotil.spec.requests import ApprovalSpec, ApprovalSubject

# A target publishes its plan a moment after the Bundle asks for the approval.
_WAIT_FOR_PLANS = 20.0


async def plan_approve(
    subject: Subject | str,
    hub: Cluster,
    *,
    tokens: Sequence[str] | None = None,
    stage: str | None = None,
    on_progress: OnProgress | None = None,
) -> Preview:
    """Show the approvals that `approve` would give, with the controller's plan for each cluster."""

    async def unplanned(view: View) -> str:
        if not is_observed(view.own):
            return UNSEEN
        chosen = _chosen(view, tokens, stage)
        if not all(is_observed(view.bundles[e.bundle]) for e in chosen if _is_of_gates(e)):
            return UNSEEN
        plans = (each for approval in chosen for each in approval.plans)
        return next((f"{e.cluster} has yet to publish its plan" for e in plans if not e.plan), "")

    with contextlib.suppress(DeadlineError):
        await watch_until(located(subject, hub), hub, unplanned, _WAIT_FOR_PLANS, on_progress)
    return await show(subject, hub, partial(_approve, tokens, stage, True))


async def approve(
    subject: Subject | str,
    hub: Cluster,
    *,
    tokens: Sequence[str] | None = None,
    stage: str | None = None,
    expect: str | None = None,
    wait: bool = True,
    timeout: float = 120,
    on_progress: OnProgress | None = None,
) -> Report:
    """Give the approvals of these tokens or this stage, or else all, and wait until they count.

    It raises StaleApprovalError for one that the hub does not wait for. Without `tokens` or
    `expect`, it gives an approval to delete only if nothing else is awaited.
    """
    planner = partial(_approve, tokens, stage, expect is not None)
    return await carry_out(
        subject, hub, planner, expect=expect, wait=wait, timeout=timeout, on_progress=on_progress
    )


def refuse_unseen_deletion(hub: str, approvals: Sequence[AwaitedApproval]) -> None:
    """Keep a caller who has named no token from approving a deletion along with something else."""
    if len(approvals) > 1 and not all(each.stage or _is_of_gates(each) for each in approvals):
        message = f"several approvals are awaited, and some delete: {_listing(approvals)}"
        raise RefusedError(hub, message, remedy="Name the tokens that you mean.")


def _approve(
    tokens: Sequence[str] | None, stage: str | None, is_shown: bool, view: View, caller: Caller
) -> Action:
    if not is_observed(view.own):
        remedy = "Try again, or check that the controller is running."
        raise RefusedError(view.hub, f"{view.subject}: {UNSEEN}", remedy=remedy, retryable=True)
    chosen = _chosen(view, tokens, stage)
    if not (tokens or is_shown):
        refuse_unseen_deletion(view.hub, chosen)
    notes = [f"{token} is already approved." for token in tokens or () if _is_given(view, token)]
    notes += [_gates_of(view, each.bundle) for each in chosen if _is_of_gates(each)]
    if stopped := [each.bundle for each in chosen if _is_suspended(view, each.bundle)]:
        message = f"bundle {stopped[0]} is suspended, so what it waits for may be out of date"
        raise RefusedError(view.hub, message, remedy="Resume it first.")
    preview = Preview(
        subject=view.subject,
        effects=tuple(f"Approve for bundle {each.bundle}: {each.action}." for each in chosen),
        notes=tuple(notes),
        approvals=tuple(chosen),
        needs_consent=bool(chosen),
    )
    return Action(
        preview=preview,
        approvals=tuple(_body(view, each.token, caller) for each in chosen),
        awaited=partial(_until_accepted, chosen),
        ends_with_subject=True,
    )


def _chosen(view: View, tokens: Sequence[str] | None, stage: str | None) -> list[AwaitedApproval]:
    if isinstance(tokens, str) or (tokens is not None and not (tokens and all(tokens))):
        raise InputError("a token is empty, or the tokens are not a list")
    if stage is not None and (tokens or not stage):
        raise InputError("name either a stage or tokens, and leave neither empty")
    awaited = awaited_approvals(view)
    now = (
        f"It waits for: {_listing(awaited)}." if awaited else f"Its state: {state_of(view.own)[1]}."
    )
    if tokens:
        for token in tokens:
            if not (_is_given(view, token) or any(each.token == token for each in awaited)):
                message = (
                    f"the token {token} is stale: {view.subject} does not wait for it. A token "
                    "covers only the content and the clusters that it was offered for"
                )
                raise StaleApprovalError(view.hub, message, remedy=now)
        return [each for each in awaited if each.token in tokens]
    if not (chosen := [each for each in awaited if stage in (None, each.stage)]):
        what = f"an approval of stage {stage}" if stage else "an approval"
        raise StaleApprovalError(view.hub, f"{view.subject} does not wait for {what}", remedy=now)
    return chosen


def _until_accepted(chosen: Sequence[AwaitedApproval], view: View) -> str:
    awaited = awaited_approvals(view)
    for given in chosen:
        if any(each.token == given.token for each in awaited):
            return "the controller has not taken up the approval"
        kind, bundle = given.token.rpartition("-")[0], view.bundles.get(given.bundle)
        rollout, is_of_rollout, _ = given.token.partition("/")
        is_replaced = any(each.token.rpartition("-")[0] == kind for each in awaited)
        if bundle and is_of_rollout:
            hold = bundle.status.hold
            is_replaced |= rollout != (hold.id if hold else bundle.status.rollout_id)
        if is_replaced and not _is_given(view, given.token):
            message = f"{view.subject} has changed just now, so the token {given.token} is stale"
            raise StaleApprovalError(view.hub, message, remedy="Look at it again.")
    listed = {each.token for each in view.own.status.awaiting}  # A Project's follows its Bundles'.
    return UNSEEN if any(each.token in listed for each in chosen) else ""


def _is_of_gates(approval: AwaitedApproval) -> bool:
    return approval.token.startswith(gates.ACCEPT)


def _gates_of(view: View, name: str) -> str:
    """Show the fields that the token stands for, which must be those that the controller saw."""
    if not is_observed(bundle := view.bundles[name]):
        raise RefusedError(
            view.hub, f"bundle {name}: {UNSEEN}", remedy="Try again.", retryable=True
        )
    return f"Bundle {name} has {json.dumps(to_json(gates.fields_of(bundle)))}."


def _is_given(view: View, token: str) -> bool:
    return any(token in bundle.status.approved for bundle in view.bundles.values())


def _is_suspended(view: View, name: str) -> bool:
    return view.own.spec.suspend or (name in view.bundles and view.bundles[name].spec.suspend)


def _listing(approvals: Sequence[AwaitedApproval]) -> str:
    return "; ".join(f"{each.token} ({each.action})" for each in approvals[:10])


def _body(view: View, token: str, caller: Caller) -> Json:
    subject = ApprovalSubject(kind=view.subject.kind, name=view.subject.name)
    owner = {"apiVersion": APPROVALS.api_version, **to_json(subject), "uid": view.own.meta.uid}
    return {
        "apiVersion": APPROVALS.api_version,
        "kind": APPROVALS.kind,
        "metadata": {
            "generateName": f"{subject.name[:50].rstrip('-.')}-",
            "ownerReferences": [owner],
        },
        "spec": to_json(ApprovalSpec(subject=subject, token=token, user=caller.user)),
    }
