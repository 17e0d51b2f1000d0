"""Follow a Project's source on the leader, and turn a commit into Bundles or refuse it whole."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from flotil.controller.bundle.artifacts import fetch_deadline
from flotil.controller.bundle.poller import SourcePoller
from flotil.controller.bundle.resources import RECONCILE, BundleResource
from flotil.controller.hub import HubContext
from flotil.controller.project import bundles
from flotil.controller.project.bundles import BundleDigests, BundleWriter, DesiredBundle
from flotil.controller.project.checks import RenderMemory, check_commit
from flotil.controller.project.commits import Commit, RefusedCommitError
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.references import ReadVersions
from flotil.errors import FlotilError, InputError
from flotil.fleet.registry.fleet_file import FleetAdditions
from flotil.spec.durations import parse_duration
from flotil.spec.status import SourceStatus

_DEFAULT_INTERVAL = "10m"
_FETCH_TIMEOUT = "5m"


@dataclass(frozen=True)
class SourceResult:
    """The bundles of the newest good commit, if it is known, and why a newer one is not used."""

    bundles: list[DesiredBundle] | None = None
    error: FlotilError | None = None
    next_poll: float | None = None


@dataclass(frozen=True)
class _CheckResult:
    """The check of one commit. A refusal lasts until `expires`, or until `reads` change."""

    inputs: object
    outcome: dict[str, BundleDigests] | InputError
    reads: ReadVersions
    expires: float


@dataclass
class _ProjectState:
    """The commit that was fetched last, which stays open for the Bundles to share."""

    stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    checked: _CheckResult | None = None
    renders: RenderMemory = field(default_factory=dict)
    name: str = ""
    """The project's name in the commit that was accepted last, which its status may yet lack."""


class SourceFollower:
    def __init__(self, hub: HubContext, enqueue: Callable[[ObjectKey, float], object]) -> None:
        self._hub, self._enqueue = hub, enqueue
        self.poller = SourcePoller[Commit](hub, enqueue)
        self._states: dict[ObjectKey, _ProjectState] = {}

    async def follow(self, project: ProjectResource) -> SourceResult:
        interval = project.spec.interval or _DEFAULT_INTERVAL
        poll = await self.poller.current(project.meta, interval, partial(self._fetch, project))
        error, found = poll.error, None
        if poll.found:
            try:
                found = await self._bundles_of(project, poll.found)
            except InputError as refusal:
                error = RefusedCommitError(poll.found.id, refusal)
        if found is None and (accepted := self._partly_written(project)):
            # Otherwise a leader that stopped between two writes would leave Bundles at two commits.
            with contextlib.suppress(FlotilError):
                async with contextlib.AsyncExitStack() as stack:
                    commit = await self._open(stack, project, accepted, {})
                    found = await self._bundles_of(project, commit)
        return SourceResult(found, error, poll.due - time.monotonic())

    async def forget(self, key: ObjectKey) -> None:
        self.poller.forget(key)
        self._hub.references.unsubscribe((self, key))
        if state := self._states.pop(key, None):
            await state.stack.aclose()

    async def aclose(self) -> None:
        for key in list(self._states):
            await self.forget(key)

    async def _fetch(self, project: ProjectResource, reads: ReadVersions) -> Commit:
        state = self._states.setdefault(project.key, _ProjectState())
        async with contextlib.AsyncExitStack() as stack:
            commit = await self._open(stack, project, None, reads)
            earlier, state.stack = state.stack, stack.pop_all()
        await earlier.aclose()
        return commit

    async def _open(
        self,
        stack: contextlib.AsyncExitStack,
        project: ProjectResource,
        pin: SourceStatus | None,
        reads: ReadVersions,
    ) -> Commit:
        assert project.spec.source is not None
        async with fetch_deadline(_FETCH_TIMEOUT):
            opening = self._hub.commits.open(project.key.namespace, project.spec.source, pin, reads)
            return await stack.enter_async_context(opening)

    def _partly_written(self, project: ProjectResource) -> SourceStatus | None:
        """Return the accepted commit, if some of its Bundles are missing or at another."""
        status, own = project.status, self._hub.cache.by_project.get(project.key)
        links = [each.project for each in own if each.project]
        there = {bundle.key.name for bundle in own}
        is_mixed = any(link.commit != status.source for link in links)
        is_whole = bool(links) and not is_mixed and links[0].bundles.keys() <= there
        return None if is_whole else status.source

    async def _bundles_of(self, project: ProjectResource, commit: Commit) -> list[DesiredBundle]:
        hub, namespace, declared = self._hub, project.key.namespace, commit.project.declared
        members = list(hub.registry.visible(namespace).values())
        additions = commit.fleet.match(members) if commit.fleet else FleetAdditions()
        self._check_name(project, commit)
        existing = {
            name: hub.cache.bundles.items.get(ObjectKey(namespace, name)) for name in declared
        }
        for name, each in declared.items():
            bundles.check_declared(project, each, existing[name])
        links = {name: each.project for name, each in existing.items() if each and each.project}
        known = {
            name: BundleDigests("" if link.unrendered else link.render, link.inputs)
            for name, link in links.items()
            if link.commit == commit.id
        }
        settled = {name for name, each in existing.items() if each and _is_ready(each)}
        desired = partial(
            bundles.declared_bundles, project, commit, additions, links=links, settled=settled
        )
        if known.keys() == declared.keys():
            return desired(known)

        state = self._states.setdefault(project.key, _ProjectState())
        meta, checked = project.meta, state.checked
        inputs = commit.id, meta.uid, meta.generation, meta.annotations.get(RECONCILE), members
        if not (checked and checked.inputs == inputs and self._is_valid(checked)):
            reads: ReadVersions = {}
            outcome: dict[str, BundleDigests] | InputError
            try:
                outcome = await check_commit(hub, project, commit, additions, reads, state.renders)
                writer = BundleWriter(hub.cache.bundles, project)
                for wanted in desired(outcome):
                    there = existing[wanted.name]
                    is_leaving = there and there.meta.deleting
                    link, old = wanted.link, links.get(wanted.name)
                    is_same = link.since and old and old.metadata == link.metadata
                    if not (is_leaving or is_same) and (why := await writer.refusal(wanted, there)):
                        raise InputError(f"{declared[wanted.name].origin}: {why}")
            except InputError as error:
                outcome = error
            seconds = parse_duration(project.spec.interval or _DEFAULT_INTERVAL)
            checked = state.checked = _CheckResult(
                inputs, outcome, reads, time.monotonic() + seconds
            )
            hub.references.subscribe((self, meta.key), reads, lambda: self._enqueue(meta.key, 0))
        if isinstance(checked.outcome, InputError):
            raise checked.outcome.with_traceback(None)
        self._check_name(project, commit)  # Another Project may have been accepted meanwhile.
        state.name = commit.project.name
        return desired(checked.outcome | known)

    def _is_valid(self, checked: _CheckResult) -> bool:
        is_stale = time.monotonic() > checked.expires or self._hub.references.changed(checked.reads)
        return not (is_stale and isinstance(checked.outcome, InputError))

    def _check_name(self, project: ProjectResource, commit: Commit) -> None:
        """Refuse another Project's name, or their bundles would hand objects to each other."""
        name = commit.project.name
        for key, other in self._hub.projects.items.items():
            is_other = key != project.key and key.namespace == project.key.namespace
            names = other.status.project, key in self._states and self._states[key].name
            if is_other and name in names and name != project.status.project:
                raise InputError(
                    f"{commit.tree.name(commit.project.path)}: metadata.name: the hub's Project "
                    f"{key.name} follows a project named {name} already",
                    remedy="Rename one of the two.",
                )


def _is_ready(bundle: BundleResource) -> bool:
    """Any other may be waiting for something that a commit changes in another bundle."""
    return any((each.type, each.status) == ("Ready", "True") for each in bundle.status.conditions)
