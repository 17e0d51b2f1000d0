"""Reconcile a Project on the leader: follow its source, write its Bundles, and update its status.

A commit is written to the Project's status before any Bundle names it. Deleting a Bundle touches
its clusters only if this module has marked it first, which no garbage collector does.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from flotil.controller.approvals import ApprovalResource
from flotil.controller.bundle.resources import (
    APPROVE,
    BUNDLES,
    RECONCILE,
    TAKE_OVER,
    TARGETS,
    BundleResource,
    TargetResource,
    project_keys,
)
from flotil.controller.hub import HubContext
from flotil.controller.project import status as summaries
from flotil.controller.project.bundles import (
    BundleWriter,
    DesiredBundle,
    departed,
    take_over_request,
    to_be_replaced,
    unchanged,
)
from flotil.controller.project.commits import RefusedCommitError
from flotil.controller.project.departed import DepartedInventories
from flotil.controller.project.follower import SourceFollower, SourceResult
from flotil.controller.project.resources import PROJECTS, ProjectResource
from flotil.controller.runtime.client import FINALIZER
from flotil.controller.runtime.conditions import (
    RECONCILING,
    STALLED,
    SUSPENDED,
    StatusSummary,
    conditions_for,
    describe_error,
    internal_error,
)
from flotil.controller.runtime.informer import ObjectKey
from flotil.errors import FlotilError
from flotil.fleet.registry.member import ClusterId
from flotil.kube import delete_record, retry_on_conflict
from flotil.spec.requests import RECONCILE_ID, Suspensions
from flotil.spec.status import ProjectResourceStatus

_DEBOUNCE = 0.05
_DEBOUNCE_PER_BUNDLE = 0.01
_AFTER_UNINSTALL = 5.0
_MAX_AWAITING = 50

_log = logging.getLogger(__name__)


class ProjectReconciler:
    def __init__(self, hub: HubContext) -> None:
        self._hub, self._cache, self._leading = hub, hub.cache, False
        self._controller = hub.new_controller(hub.hub_queue, "project", self._reconcile)
        self._follower = SourceFollower(hub, self._enqueue)
        hub.projects.on_change.append(self._project_changed)
        hub.cache.bundles.on_change.append(self._bundle_changed)
        hub.cache.targets.on_change.append(self._target_changed)
        hub.registry.on_change.append(self._members_changed)
        hub.approvals.on_change.append(self._approval_changed)

    def resync(self) -> None:
        if self._leading != self._hub.sharding.is_leader:
            self._leading = not self._leading
            for key in self._hub.projects.items:
                self._controller.restart(key)  # A replica that no longer leads drops its commits.

    async def aclose(self) -> None:
        await self._follower.aclose()

    def _enqueue(self, key: ObjectKey, after: float = 0.0) -> None:
        if self._leading:
            self._controller.enqueue(key, after)

    def _project_changed(
        self, key: ObjectKey, old: ProjectResource | None, new: ProjectResource | None
    ) -> None:
        is_new_spec = not (old and new and old.meta.generation == new.meta.generation)
        if is_new_spec and self._leading:
            # A slow fetch must not delay a suspension or a new source.
            self._controller.forget(key)
        self._enqueue(key)

    def _bundle_changed(
        self, key: ObjectKey, old: BundleResource | None, new: BundleResource | None
    ) -> None:
        for project in {*project_keys(old), *project_keys(new)}:
            delay = _DEBOUNCE + _DEBOUNCE_PER_BUNDLE * self._cache.by_project.count(project)
            self._enqueue(project, delay)
        if new is None:  # A commit may have been refused because of its name.
            for other in self._hub.projects.items.values():
                if other.status.refused and other.key.namespace == key.namespace:
                    self._enqueue(other.key)

    def _target_changed(
        self, _: ObjectKey, old: TargetResource | None, new: TargetResource | None
    ) -> None:
        if (target := new or old) and (bundle := self._cache.bundles.items.get(target.bundle)):
            self._bundle_changed(bundle.key, bundle, bundle)

    def _approval_changed(self, _: ObjectKey, __: object, new: ApprovalResource | None) -> None:
        for kind, key in new.subjects() if new else ():
            bundle = self._cache.bundles.items.get(key)
            for project in [key] if kind == "Project" else project_keys(bundle):
                self._enqueue(project)

    def _members_changed(self, changed: set[ClusterId]) -> None:
        for key in self._hub.registry.affected(self._hub.projects.items, changed):
            self._enqueue(key)

    async def _reconcile(self, key: ObjectKey) -> float | None:
        projects = self._hub.projects
        project = await projects.refresh(key) if self._leading else None
        if project and FINALIZER not in project.meta.finalizers:
            meta = project.meta
            project = None if meta.deleting else await projects.set_finalizer(meta, present=True)
        if project is None or project.meta.deleting:
            await self._follower.forget(key)
            return await self._delete(project) if project else None
        await self._suspend_clusters(project)
        followed = SourceResult()
        if not (project.spec.suspend or project.problem):
            try:
                followed = await self._follower.follow(project)
            except Exception as error:
                if not isinstance(error, FlotilError):
                    summary = StatusSummary(STALLED, *internal_error(error))
                    await self._update_status(project, project.status, summary)
                raise
        # The Bundles are taken first, so that none was disowned by a deletion that is not seen.
        own, latest = self._bundles(project), await projects.refresh(key)
        if not (latest and self._hub.sharding.is_leader):
            return None
        if _poll_inputs(latest) != _poll_inputs(project):
            return 0
        status = structs.replace(project.status, notifications=latest.status.notifications)
        return await self._sync(replace(project, meta=latest.meta, status=status), own, followed)

    async def _suspend_clusters(self, project: ProjectResource) -> None:
        """Pass new suspensions on before the fetch, which may be slow."""
        own, wanted = self._bundles(project), project.suspensions.suspended_clusters.keys()
        behind = [
            b for b in own.values() if b.project and wanted - b.project.suspended_clusters.keys()
        ]
        if behind and not await self._uninstall_reason(project):
            await self._write(project, list(map(unchanged, behind)), own)

    async def _sync(
        self, project: ProjectResource, own: Mapping[str, BundleResource], followed: SourceResult
    ) -> float | None:
        status, declared = project.status, {each.name: each for each in followed.bundles or ()}
        newest = next((each.link for each in declared.values()), None)
        desired, replaced = dict(declared), []
        inventories = DepartedInventories(self._cache, own)
        for name, bundle in own.items():
            if name in declared and declared[name].replaces(bundle) and not bundle.meta.deleting:
                if bundle.suspensions != Suspensions():  # Its successor would not have them.
                    desired[name] = unchanged(bundle)
                    continue
                desired[name] = to_be_replaced(bundle)
                replaced.append(bundle)
                continue
            if name not in declared or bundle.meta.deleting:
                desired[name] = wanted = unchanged(bundle)
                if newest and name not in declared:
                    desired[name] = departed(bundle, newest)
                elif newest:  # It is made again once it is gone.
                    kept = {"state": wanted.link.state, "orphan": wanted.link.orphan}
                    link = structs.replace(declared[name].link, **kept)
                    desired[name] = replace(wanted, link=link)
            wanted = self._with_approvals(project, desired[name], bundle)
            removals = inventories.approved_for(name, self._hub.approvals.tokens(project))
            desired[name] = replace(wanted, link=structs.replace(wanted.link, removals=removals))
        if newest:
            status = structs.replace(status, source=newest.commit, project=newest.project)
            request = take_over_request(project)
            given = {n for n, b in own.items() if b.meta.annotations.get(TAKE_OVER) == request}
            if request and given >= declared.keys():
                status = structs.replace(status, take_over=request)
        request = project.meta.annotations.get(RECONCILE_ID, "")
        if all(_has_reconciled(own.get(name), request) for name in desired):
            status = structs.replace(status, reconciled=request)
        error = followed.error
        refused = error.commit if isinstance(error, RefusedCommitError) else None
        status, summary = self._report(project, structs.replace(status, refused=refused), desired)
        if project.problem:
            summary = StatusSummary(STALLED, "InvalidSpec", describe_error(project.problem))
        elif refused and error:
            message = f"commit {refused.revision[:19]} changes nothing: {describe_error(error)}"
            summary = StatusSummary(STALLED, "InvalidCommit", message)
        elif error:
            state = RECONCILING if error.retryable else STALLED
            summary = StatusSummary(state, "SourceFailed", describe_error(error))

        writer = BundleWriter(self._cache.bundles, project)
        changes = [
            each for each in desired.values() if not writer.is_written(each, own.get(each.name))
        ]
        if changes and (cause := await self._uninstall_reason(project)):
            stalled = StatusSummary(STALLED, "Uninstalling", cause)
            await self._update_status(project, project.status, stalled)
            return _AFTER_UNINSTALL
        await self._update_status(project, status, summary)
        await self._write(project, changes, own)
        for bundle in replaced:
            await self._delete_bundle(bundle)
        return followed.next_poll

    async def _delete_bundle(self, bundle: BundleResource) -> None:
        record = {**bundle.key._asdict(), "uid": bundle.meta.uid}
        await delete_record(self._hub.client, BUNDLES, record, even_if_changed=True)

    def _with_approvals(
        self, project: ProjectResource, desired: DesiredBundle, bundle: BundleResource
    ) -> DesiredBundle:
        """Pass on the Project's annotated tokens, and mark a departed bundle once it may go."""
        approvals, link = self._hub.approvals, desired.link
        if wanted := approvals.annotated(project) & {each.token for each in bundle.status.awaiting}:
            tokens = ",".join(sorted(wanted | set(bundle.status.approved)))
            desired = replace(desired, requests={**desired.requests, APPROVE: tokens})
        was_departed = bundle.project is not None and bundle.project.state == "Departed"
        if link.state == "Departed" and was_departed and not project.spec.suspend:
            # With another owner, it was the garbage collector that deleted it, and not a user.
            is_deleted = bundle.meta.deleting and project.meta.uid in bundle.owners
            given = approvals.tokens(project) | approvals.tokens(bundle)
            if summaries.is_handed_over(self._cache.by_bundle.get(bundle.key)):
                link = structs.replace(link, state="Removing", orphan=True)
            elif is_deleted or summaries.removal_token(bundle) in given:
                link = structs.replace(link, state="Removing")
        return replace(desired, link=link)

    async def _write(
        self,
        project: ProjectResource,
        changes: Sequence[DesiredBundle],
        own: Mapping[str, BundleResource],
    ) -> None:
        """Write in dependency order, and then delete every Bundle that is marked."""
        bundles = self._cache.bundles
        writer = BundleWriter(bundles, project)

        async def write(desired: DesiredBundle) -> None:
            key = ObjectKey(project.key.namespace, desired.name)
            seen = own.get(desired.name) or bundles.items.get(key)
            may_adopt = seen and not seen.project and take_over_request(project)
            if seen and not (desired.name in own or may_adopt):
                return  # It has appeared since the check, which the next reconcile repeats.

            async def attempt() -> None:
                # Its status changes all the time, and that does not affect what is written.
                latest = bundles.items.get(key)
                await writer.write(desired, latest if _is_same(seen, latest) else seen)

            await retry_on_conflict(attempt, refresh=lambda: bundles.refresh(key))

        for each in changes:
            await write(each)
        for bundle in self._bundles(project).values():
            if bundle.project and bundle.project.allows_removal and not bundle.meta.deleting:
                await self._delete_bundle(bundle)

    async def _delete(self, project: ProjectResource) -> float | None:
        """Delete the Bundles together. Each cluster removes a bundle after its dependents."""
        if cause := await self._uninstall_reason(project):
            _log.info("%s, so project %s is left running on its clusters", cause, project.key)
            await self._hub.projects.set_finalizer(project.meta, present=False)
            return None
        # The garbage collector disowns the Bundles before it removes its finalizer `orphan`.
        for item in (await self._hub.client.list(BUNDLES, project.key.namespace)).items:
            may_be_gone = "deletionTimestamp" in item["metadata"]
            if ObjectKey.of(item) in self._cache.bundles.items or not may_be_gone:
                self._cache.bundles.remember(item)
        if not (own := self._bundles(project)):
            await self._hub.projects.set_finalizer(project.meta, present=False)
            return None
        orphan = project.spec.deletion_policy == "orphan" or "orphan" in project.meta.finalizers
        desired = {}
        for name, bundle in own.items():
            wanted = unchanged(bundle)
            if not project.spec.suspend:
                is_kept = orphan or project.meta.uid not in bundle.owners
                link = structs.replace(wanted.link, state="Deleting", orphan=is_kept)
                wanted = replace(wanted, link=link)
            desired[name] = self._with_approvals(project, wanted, bundle)
        await self._update_status(project, *self._report(project, project.status, desired))
        writer = BundleWriter(self._cache.bundles, project)
        changes = [each for each in desired.values() if not writer.is_written(each, own[each.name])]
        await self._write(project, changes, own)
        return None

    async def _uninstall_reason(self, project: ProjectResource) -> str | None:
        return await self._hub.installation.uninstall_reason(
            project.meta, PROJECTS, BUNDLES, TARGETS
        )

    def _bundles(self, project: ProjectResource) -> dict[str, BundleResource]:
        """Return the Project's Bundles, in the order of its status."""
        order = {each.name: index for index, each in enumerate(project.status.bundles)}
        own = {each.key.name: each for each in self._cache.by_project.get(project.key)}
        return {
            name: own[name] for name in sorted(own, key=lambda n: (order.get(n, len(order)), n))
        }

    def _report(
        self,
        project: ProjectResource,
        status: ProjectResourceStatus,
        desired: Mapping[str, DesiredBundle],
    ) -> tuple[ProjectResourceStatus, StatusSummary]:
        own, entries, pending = self._bundles(project), [], []
        for name in desired:
            bundle = own.get(name)
            targets = self._cache.by_bundle.get(bundle.key) if bundle else []
            entries.append(summaries.bundle_status(name, bundle, targets, status.source))
            pending += summaries.pending_approvals(bundle, targets) if bundle else []
        inventories = DepartedInventories(self._cache, own)
        entries += inventories.statuses()
        pending += inventories.pending_approvals()
        declared = [each for each in entries if not each.departed]
        status = structs.replace(
            status,
            bundles=tuple(entries),
            ready=f"{sum(each.state == 'Ready' for each in declared)}/{len(declared)}",
            awaiting=tuple(pending[:_MAX_AWAITING]),
        )
        deleting = project.meta.deleting
        if project.spec.suspend:
            if any(each.state in ("Progressing", "Suspending") for each in entries):
                return status, StatusSummary(RECONCILING, "Suspending", "stopping its bundles")
            held = "its deletion waits until it is resumed" if deleting else "nothing is changed"
            message = f"it is {project.suspensions.suspension or 'suspended'}, so {held}"
            return status, StatusSummary(SUSPENDED, "Suspended", message)
        current = [b for b in own.values() if b.project and b.project.commit == status.source]
        stalled = summaries.stalled_bundles(current)
        return status, summaries.summarize(entries, stalled, pending, deleting=deleting)

    async def _update_status(
        self, project: ProjectResource, status: ProjectResourceStatus, summary: StatusSummary
    ) -> None:
        projects, meta, old = self._hub.projects, project.meta, project.status
        conditions = conditions_for(summary, old.conditions, meta.generation, time.time())
        new = structs.replace(status, observed_generation=meta.generation, conditions=conditions)
        if new == old:
            return
        await projects.set_field(meta, "/status", new)
        if new.source and new.source != old.source:
            await projects.record_event(meta, "NewCommit", f"rolling out {new.source.revision}")
        await projects.record_transition(meta, old.conditions, summary)


def _poll_inputs(project: ProjectResource) -> object:
    meta = project.meta
    return meta.uid, meta.generation, *map(meta.annotations.get, (RECONCILE, RECONCILE_ID))


def _has_reconciled(bundle: BundleResource | None, request: str) -> bool:
    if not (bundle and bundle.project and bundle.project.reconcile_id == request):
        return False
    return bundle.status.reconciled == bundle.reconcile_id


def _is_same(seen: BundleResource | None, latest: BundleResource | None) -> bool:
    def version(bundle: BundleResource | None) -> object:
        return bundle and (bundle.meta.uid, bundle.meta.generation, bundle.owners)

    return version(seen) == version(latest)
