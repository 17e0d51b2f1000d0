"""Wait until a subject is ready for its current generation, and perhaps at a given commit."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from flotil.controller.bundle.holds import resumed
from flotil.controller.bundle.resources import BundleResource
from flotil.controller.project.resources import ProjectResource
from flotil.controller.project.status import bundle_status
from flotil.engine import Cluster
from flotil.errors import InputError
from flotil.hub.action import check_timeout
from flotil.hub.ancestry import contains
from flotil.hub.errors import NotReadyError
from flotil.hub.failures import failure, failure_of_bundles
from flotil.hub.model import Report, Subject
from flotil.hub.reconciling import has_unhandled_request
from flotil.hub.view import UNSEEN, OnProgress, View, is_observed, located, state_of, watch_until
from flotil.spec.rollback_request import ROLLBACK, request_id
from flotil.util.text import join_first

_COMMIT = re.compile("(?:sha256:)?[0-9a-f]{7,64}")


async def wait(
    subject: Subject | str,
    hub: Cluster,
    *,
    commit: str | None = None,
    repository: str | os.PathLike[str] | None = None,
    keep_waiting: bool = False,
    timeout: float = 600,
    on_progress: OnProgress | None = None,
) -> Report:
    """Return once the subject is ready, or raise DeadlineError with what was awaited.

    `commit` has at least 7 digits of a Git commit or an OCI digest. A later commit counts too, if
    the clone at `repository` shows that it contains this one. A failure, a hold or a suspension
    raises NotReadyError at once, unless `keep_waiting`. A soak or an approval is waited for.
    """
    check_timeout(timeout)
    if commit is not None and not _COMMIT.fullmatch(commit := commit.lower()):
        remedy = "Give at least 7 of its hexadecimal digits, as `git rev-parse HEAD` prints them."
        raise InputError("the commit to wait for is not a commit's ID", remedy=remedy)
    waiter = _Waiter(commit, None if repository is None else Path(repository), keep_waiting)
    view = await watch_until(located(subject, hub), hub, waiter.awaited, timeout, on_progress)
    return view.report(_left_out(view))


class _Waiter:
    def __init__(self, commit: str | None, repository: Path | None, keep_waiting: bool) -> None:
        self._commit, self._repository, self._keep_waiting = commit, repository, keep_waiting
        self._contains: dict[str, bool] = {}
        self._was_in_force = False

    async def awaited(self, view: View) -> str:
        own, (reason, message) = view.own, state_of(view.own)
        if own.meta.deleting:
            return self._give_up(view, "it is being deleted")
        if own.spec.suspend and not own.problem:
            how = own.suspensions.suspension or "suspended"
            return self._give_up(view, f"it is {how}", "`flotil resume` ends a suspension.")
        if not is_observed(own):
            return UNSEEN
        if self._commit and (text := await self._awaited_commit(view, self._commit)):
            return text
        if has_unhandled_request(own) or _has_unanswered_hold(view):
            return "the controller has not answered a request"
        # The commit that is awaited stays in force when a later one is refused.
        is_past = bool(self._commit) and reason == "InvalidCommit"
        if found := failure_of_bundles(view) if is_past else failure(view):
            return self._give_up(view, found)
        if reason == "Departed":
            return self._give_up(view, "it has left its project")
        if reason != "Ready" and not is_past:
            return message
        behind = _behind(view)
        return f"waiting for {join_first(behind)}" if behind else ""

    async def _awaited_commit(self, view: View, wanted: str) -> str:
        own, versions = view.own, _versions(view)
        for version in versions:
            if await self._counts(version, wanted):
                self._was_in_force = True
                return ""
        refused = own.status.refused if isinstance(own, ProjectResource) else None
        if refused and await self._counts(refused.revision, wanted):
            return self._give_up(view, state_of(own)[1])
        has_sources = isinstance(own, BundleResource) and own.status.sources
        if has_sources and not versions and state_of(own)[0] == "Ready":
            return self._give_up(view, "it has no Git or OCI source, and so no commit")
        at = join_first([each.removeprefix("sha256:")[:7] for each in versions]) or "no commit"
        if self._was_in_force:
            moved = f"it has moved on from commit {wanted} to {at}, which may not contain it"
            return self._give_up(view, moved, "Run `git fetch` in its clone, and wait again there.")
        reason, message = state_of(own)
        why = f" ({message})" if reason in ("SourceFailed", "InvalidSpec") else ""
        return f"it is at {at}, not at {wanted}{why}. `flotil reconcile` polls its sources now"

    async def _counts(self, version: str, wanted: str) -> bool:
        if version.removeprefix("sha256:").startswith(wanted.removeprefix("sha256:")):
            return True
        if self._repository and version not in self._contains:
            self._contains[version] = await contains(self._repository, version, wanted)
        return self._contains.get(version, False)

    def _give_up(self, view: View, why: str, remedy: str = "") -> str:
        if self._keep_waiting:
            return why
        message = f"{view.subject} is not ready: {why}"
        raise NotReadyError(view.hub, message, view.report(), remedy=remedy)


def _versions(view: View) -> list[str]:
    """Return the commits and OCI digests that the subject's status describes."""
    own = view.own
    sources = own.status.sources if isinstance(own, BundleResource) else [own.status.source]
    return [
        each.revision
        for each in filter(None, sources)
        if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", each.revision)
        or each.source.startswith("oci://")
    ]


def _has_unanswered_hold(view: View) -> bool:
    """Whether a request to begin or end a hold has yet to show, which no generation tells."""
    asked = view.own.meta.annotations.get(ROLLBACK)
    if not view.holds().keys().isdisjoint(resumed([view.own.meta])):
        return True
    if not (asked and isinstance(view.own, BundleResource)):
        return False
    return all(each.id != request_id(asked) for each in view.own.status.rollbacks)


def _behind(view: View) -> list[str]:
    """Name the project's bundles that are not ready at its commit, which its status may lag."""
    own, behind = view.own, []
    for name, bundle in view.bundles.items():
        if (link := bundle.project) and link.state == "Declared":
            commit = own.status.source if isinstance(own, ProjectResource) else link.commit
            state = bundle_status(name, bundle, view.targets[name], commit).state
            behind += [f"bundle {name}"] * (state not in ("Ready", "Suspended"))
    if isinstance(own, ProjectResource):
        declared = (each.name for each in own.status.bundles if not each.departed)
        behind += [f"bundle {name}" for name in declared if name not in view.bundles]
    return behind


def _left_out(view: View) -> Iterator[str]:
    for name, bundle in view.bundles.items():
        if bundle.spec.suspend:
            yield f"bundle {name} is suspended, and so was not awaited"
        elif paused := [t.cluster.name for t in view.targets[name] if t.status.phase == "Paused"]:
            yield f"bundle {name} is paused on {join_first(paused)}, and so was not awaited there"
