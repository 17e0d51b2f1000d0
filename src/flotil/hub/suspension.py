"""Suspend and resume a subject or some of its clusters, and end the hold after a rollback."""

from collections.abc import Iterable, Sequence
from functools import partial

from flotil.controller.bundle.resources import BundleResource
from flotil.controller.runtime.client import to_json
from flotil.engine import Cluster
from flotil.errors import InputError, Suggestion
from flotil.fleet.registry.member import ClusterId
from flotil.hub.action import Action, Caller, annotating, carry_out, show
from flotil.hub.errors import RefusedError
from flotil.hub.model import Preview, Report, Subject
from flotil.hub.view import UNSEEN, OnProgress, View, is_observed, state_of
from flotil.manifests import Json
from flotil.sources.model import SourceRevision
from flotil.sources.work_tree import commit_of
from flotil.spec.errors import closest_match
from flotil.spec.requests import MAX_REASON, Suspension
from flotil.spec.rollback_request import RESUME
from flotil.util.text import join_first

_BUSY = ("Applying", "Removing")


async def plan_suspend(
    subject: Subject | str,
    hub: Cluster,
    *,
    clusters: Sequence[str] | None = None,
    reason: str = "",
) -> Preview:
    """Show what `suspend` would do."""
    return await show(subject, hub, partial(_suspend, clusters, reason))


async def suspend(
    subject: Subject | str,
    hub: Cluster,
    *,
    clusters: Sequence[str] | None = None,
    reason: str = "",
    expect: str | None = None,
    wait: bool = True,
    timeout: float = 120,
    on_progress: OnProgress | None = None,
) -> Report:
    """Stop every change by the controller, on all clusters or on these, and wait until it has."""
    planner = partial(_suspend, clusters, reason)
    return await carry_out(
        subject, hub, planner, expect=expect, wait=wait, timeout=timeout, on_progress=on_progress
    )


async def plan_resume(
    subject: Subject | str, hub: Cluster, *, clusters: Sequence[str] | None = None
) -> Preview:
    """Show what `resume` would do. It needs consent if a rolled-back revision would return."""
    return await show(subject, hub, partial(_resume, clusters))


async def resume(
    subject: Subject | str,
    hub: Cluster,
    *,
    clusters: Sequence[str] | None = None,
    expect: str | None = None,
    wait: bool = True,
    timeout: float = 120,
    on_progress: OnProgress | None = None,
) -> Report:
    """End the suspension of the subject or of these clusters. With none to end, end its hold."""
    planner = partial(_resume, clusters)
    return await carry_out(
        subject, hub, planner, expect=expect, wait=wait, timeout=timeout, on_progress=on_progress
    )


def _suspend(clusters: Sequence[str] | None, reason: str, view: View, caller: Caller) -> Action:
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise InputError(f"the reason must be one line of at most {MAX_REASON} characters")
    record = Suspension(reason=reason, user=caller.user, since=f"{caller.time[:19]}Z")
    # A merge patch would keep the fields that the new record leaves out.
    written = dict.fromkeys(Suspension.__struct_fields__) | to_json(record)
    own, effects, notes = view.own.suspensions, [], []
    chosen = [] if clusters is None else _choose(view, clusters)
    spec: Json = {}
    for key in list[ClusterId | None](chosen) or [None]:
        old = own.suspended_clusters.get(str(key)) if key else own.suspension
        what = f"{view.subject} on {key.name}" if key else str(view.subject)
        if old and reason in ("", old.reason):
            notes.append(f"{what} is already {old}.")
            continue
        effects.append(f"Suspend {what}: stop its runs, and change, repair and delete nothing.")
        if key:
            spec.setdefault("suspendedClusters", {})[str(key)] = written
        else:
            spec["suspension"] = written
    if chosen and any(bundle.has_stages for bundle in view.bundles.values()):
        notes.append("A stage whose clusters are all paused opens no later stage.")
    return Action(
        preview=Preview(subject=view.subject, effects=tuple(effects), notes=tuple(notes)),
        patch={"spec": spec} if spec else {},
        awaited=partial(_until_stopped, chosen),
    )


def _until_stopped(chosen: Sequence[ClusterId], view: View) -> str:
    if not chosen:
        reason, message = state_of(view.own)
        is_invalid = reason == "InvalidSpec"  # That reason hides the suspension.
        return "" if reason == "Suspended" or is_invalid else message
    for bundle, target in view.pairs():
        if target.cluster in chosen:
            link = bundle.project.suspended_clusters if bundle.project else {}
            if str(target.cluster) not in {*link, *bundle.suspensions.suspended_clusters}:
                return UNSEEN
            if target.status.phase in _BUSY:
                return f"stopping on {target.cluster.name}"
            if target.status.phase != "Paused" and not is_observed(bundle):
                return UNSEEN
    return ""


def _resume(clusters: Sequence[str] | None, view: View, _: Caller) -> Action:
    own, subject = view.own, view.subject
    suspended = own.suspensions.suspended_clusters
    held = view.holds()
    effects, patch, ending = [], Json(), list[str]()
    chosen = [] if clusters is None else _choose(view, clusters)
    if lifted := [key for key in chosen if str(key) in suspended]:
        effects += [f"Resume {subject} on {k.name}, which is {suspended[str(k)]}." for k in lifted]
        patch = {"spec": {"suspendedClusters": dict.fromkeys(map(str, lifted))}}
    elif chosen:
        _refuse_other_pause(view, chosen)
    elif own.spec.suspend:
        by_others = _suspended_by_others(view)
        if by_others and not own.suspensions.suspension:
            raise RefusedError(view.hub, f"{subject} {by_others[0]}", remedy=by_others[1])
        effects.append(f"Resume {subject}, which is {own.suspensions.suspension or 'suspended'}.")
        patch = {"spec": {"suspension": None}}
        if not own.suspensions.suspension:
            effects.append("Remove spec.suspend. If a file sets it, applying that suspends again.")
            patch = {"spec": {"suspend": None}}
    elif held:
        ending = list(held)
        effects += (_end_of_hold(*each) for each in held.values())
        patch = annotating({RESUME: ",".join(ending)})

    notes = list(_remaining(view, chosen, ends_holds=bool(ending)))
    if not effects:
        where = f" on {join_first([key.name for key in chosen])}" if chosen else ", nor held"
        notes.insert(0, f"{subject} is not suspended{where}.")
    preview = Preview(
        subject=subject, effects=tuple(effects), notes=tuple(notes), needs_consent=bool(ending)
    )
    return Action(
        preview=preview,
        basis=(effects, [(b.status.rollout_id, b.status.sources) for b, _, _ in held.values()]),
        patch=patch,
        awaited=partial(_until_resumed, ending) if effects else lambda _: "",
        ends_with_subject=own.meta.deleting,
    )


def _end_of_hold(bundle: BundleResource, why: str, cluster: str) -> str:
    status, name = bundle.status, f"{bundle.key.name} on {cluster}" if cluster else bundle.key.name
    revision, commit = status.revision, status.commit
    if status.hold:  # The status then names what the clusters have returned to.
        revision = status.hold.revision
        commit = commit_of(SourceRevision(e.source, e.revision) for e in status.hold.sources)
    revision = f"revision {revision}".strip() + (f" (commit {commit[:7]})" if commit else "")
    return (
        f"End the hold of bundle {name}. The {revision} that was rolled back "
        f"WILL ROLL OUT AGAIN{', through its stages' if bundle.has_stages else ''}."
        + (f" It was rolled back because: {why.rstrip('.')}." if why else "")
    )


def _suspended_by_others(view: View) -> tuple[str, str] | None:
    """Say what suspends a Project's Bundle that resuming it cannot end, and what would."""
    link = view.own.project if isinstance(view.own, BundleResource) else None
    if link is None:
        return None
    if link.suspend:
        return f"is suspended with its Project {link.name}", "Resume the Project."
    return "is suspended by its file in the project", "Remove spec.suspend there, and commit."


def _refuse_other_pause(view: View, chosen: Sequence[ClusterId]) -> None:
    for bundle, target in view.pairs():
        if target.cluster in chosen and target.status.reason == "ClusterPaused":
            raise RefusedError(
                view.hub,
                f"{view.subject} did not suspend {target.cluster.name}, which is paused for "
                f"bundle {bundle.key.name}: {target.status.message}",
                remedy="End the pause where it was made: on the Project or the Bundle, in the "
                "Fleet file, or on the cluster's registration.",
            )


def _remaining(view: View, chosen: Sequence[ClusterId], *, ends_holds: bool) -> Iterable[str]:
    """Say what will still be suspended or held."""
    own = view.own
    if chosen and own.spec.suspend:
        yield f"{view.subject} stays suspended as a whole."
    elif isinstance(own, BundleResource) and own.project and own.project.suspend:
        yield f"It stays suspended with its Project {own.project.name}."
    for key, record in own.suspensions.suspended_clusters.items():
        if key not in map(str, chosen):
            yield f"Cluster {key.rpartition('/')[2]} stays {record}, until you resume it by name."
    for name, bundle in view.bundles.items():
        if bundle is not own and bundle.suspensions.suspension:
            yield f"Bundle {name} stays {bundle.suspensions.suspension}."
        if bundle is not own and (keys := bundle.suspensions.suspended_clusters):
            names = [key.rpartition("/")[2] for key in keys]
            yield f"Bundle {name} stays suspended on {join_first(names)}."
    for name in {b.key.name: None for b, _, _ in view.holds().values() if not ends_holds}:
        yield f"Bundle {name} stays rolled back. Resuming it again would end that hold."


def _until_resumed(holds: Sequence[str], view: View) -> str:
    is_held = not view.holds().keys().isdisjoint(holds)
    return UNSEEN if is_held or not is_observed(view.own) else ""


def _choose(view: View, names: Sequence[str]) -> list[ClusterId]:
    """Find the clusters among those that the subject has, or has suspended."""
    if isinstance(names, str) or not names:
        raise InputError("clusters must be a list of names. For every cluster, leave it out.")
    suspended = (key.split("/", 2) for key in view.own.suspensions.suspended_clusters)
    known = {target.cluster for _, target in view.pairs()}
    known |= {ClusterId(*parts) for parts in suspended if len(parts) == 3}
    chosen = []
    for name in names:
        found = sorted(key for key in known if name in key._forms())
        if len(found) > 1:
            message = f"{view.subject} has {len(found)} clusters named {name}"
            raise InputError(message, remedy=f"Name one in full, such as {found[0]}.")
        if not found:
            all_names = sorted({key.name for key in known})
            guess = closest_match(name, all_names)
            remedy = f"Did you mean {guess}?" if guess else f"It has: {join_first(all_names, 10)}."
            without = Suggestion("To suspend it before it has a cluster, leave --cluster out.")
            message = f"{view.subject} has no cluster {name!r}"
            raise InputError(message, remedy=remedy if known else without)
        chosen.append(found[0])
    return list(dict.fromkeys(chosen))
