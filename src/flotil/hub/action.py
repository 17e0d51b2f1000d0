"""Show an action, or carry it out on the very state from which it was computed."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import msgspec

from flotil.controller.approvals import APPROVALS
from flotil.controller.runtime.conditions import timestamp
from flotil.engine import Cluster, PlanChangedError
from flotil.errors import InputError
from flotil.hub.errors import SubjectNotFoundError
from flotil.hub.model import Preview, Report, Subject
from flotil.hub.view import OnProgress, View, read, watch_until
from flotil.kube import ApiError, Resource, retry_on_conflict
from flotil.manifests import Json

_MANAGER = "flotil-operator"
_REVIEWS = Resource("authentication.k8s.io", "v1", "SelfSubjectReview", "selfsubjectreviews", False)


@dataclass(frozen=True, kw_only=True)
class Action:
    preview: Preview
    basis: object = None
    """What must stay the same from the preview to the write. The default is what it shows."""
    patch: Json = field(default_factory=dict)
    """A merge patch for the subject."""
    approvals: tuple[Json, ...] = ()
    awaited: Callable[[View], str]
    """Says what the controller has yet to do, or raises if it has failed."""
    ends_with_subject: bool = False
    """Whether the subject's deletion may be the result."""


@dataclass(frozen=True)
class Caller:
    """The user as the API server knows them, and the time of the request."""

    user: str
    time: str


Planner: TypeAlias = Callable[[View, Caller], Action]


async def show(subject: Subject | str, cluster: Cluster, planner: Planner) -> Preview:
    view = await read(subject, cluster)
    action = _with_digest(view, planner(view, await _caller(cluster)))
    try:
        await _write(cluster, view, action, dry_run=True)
    except ApiError as error:
        if not 400 <= error.status < 500:
            raise
        return replace(action.preview, refusal=error)
    return action.preview


async def carry_out(
    subject: Subject | str,
    cluster: Cluster,
    planner: Planner,
    *,
    expect: str | None,
    wait: bool,
    timeout: float,
    on_progress: OnProgress | None,
) -> Report:
    check_timeout(timeout)
    caller, written = await _caller(cluster), list[Action]()

    async def attempt() -> tuple[View, Action]:
        view = await read(subject, cluster)
        action = _with_digest(view, planner(view, caller))
        # The client repeats a write whose answer was lost, which then conflicts with itself.
        if written and (earlier := written[-1]).patch and _is_applied(view, earlier.patch):
            return view, earlier
        if expect is not None and expect != action.preview.digest:
            message = f"{view.subject} has changed since it was shown, so nothing was done"
            raise PlanChangedError(cluster.name, message, remedy="Look at it again.")
        written.append(action)
        await _write(cluster, view, action)
        return view, action

    view, action = await retry_on_conflict(attempt)
    uid, report = view.own.meta.uid, view.report()

    async def awaited(now: View) -> str:
        if now.own.meta.uid != uid:
            raise SubjectNotFoundError(cluster.name, f"{view.subject} was deleted meanwhile")
        return action.awaited(now)

    if wait:
        try:
            await watch_until(view.subject, cluster, awaited, timeout, on_progress)
            report = (await read(view.subject, cluster)).report()
        except SubjectNotFoundError:
            if not action.ends_with_subject:
                raise
            report = Report(subject=view.subject, reason="Removed", message="it is gone")
    elif action.preview.effects:
        report = replace(report, reason="Requested", message="the request is stored on the hub")
    return replace(report, done=action.preview)


def check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise InputError(f"timeout must be above 0, not {timeout}")


def annotating(annotations: dict[str, str]) -> Json:
    return {"metadata": {"annotations": annotations}}


def _is_applied(view: View, patch: Json) -> bool:
    annotations = patch.get("metadata", {}).get("annotations")
    return bool(annotations) and annotations.items() <= view.own.meta.annotations.items()


def _with_digest(view: View, action: Action) -> Action:
    shown = action.preview
    parts = view.own.meta.uid, action.basis or (shown.effects, shown.approvals)
    digest = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]
    return replace(action, preview=replace(shown, digest=digest))


async def _caller(cluster: Cluster) -> Caller:
    try:
        review = await cluster._client.create(_REVIEWS, "", {})
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        review = {}
    user = review.get("status", {}).get("userInfo", {}).get("username", "")
    return Caller(user, timestamp(time.time(), "microseconds"))


async def _write(cluster: Cluster, view: View, action: Action, *, dry_run: bool = False) -> None:
    client, meta = cluster._client, view.own.meta
    try:
        for body in action.approvals:
            await client.create(
                APPROVALS, meta.key.namespace, body, manager=_MANAGER, dry_run=dry_run
            )
        if action.patch:
            version = {} if dry_run else {"resourceVersion": meta.version}
            patch = action.patch | {"metadata": action.patch.get("metadata", {}) | version}
            await client.patch(
                view.resource, *meta.key, patch, manager=_MANAGER, dry_run=dry_run, strict=True
            )
    except ApiError as error:
        if error.status == 403 and "ValidatingAdmissionPolicy" not in error.message:
            role = "flotil-approve" if action.approvals else "flotil-edit"
            error.remedy = f"Ask for the ClusterRole {role} in namespace {meta.key.namespace}."
        elif "unknown field" in error.message or (error.status == 404 and action.approvals):
            error.remedy = "The hub runs an older release. Upgrade it with `flotil install`."
        raise
