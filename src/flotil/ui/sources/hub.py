"""Show the Bundles and Projects of a hub's controller.

The overview comes from the hub's own resources, so members are asked only whether they answer, and
for the objects and history of a bundle that someone has open.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from msgspec import structs

from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.connections import has_hubs_address
from flotil.controller.install.crds import GROUP
from flotil.controller.install.rbac import MEMBER_DATA
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.informer import ObjectKey
from flotil.errors import ClusterError, FlotilError
from flotil.fleet.policy import tenancy
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.kinds import REGISTRATION_KINDS
from flotil.fleet.registry.member import ClusterId, Member
from flotil.hub import ClusterPlan
from flotil.hub.awaited import awaited_approvals
from flotil.kube import Client, Config, CredentialError, UnreachableError
from flotil.output.text import describe_clusters
from flotil.spec.status import SourceStatus
from flotil.ui import documents as d
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import ForbiddenError, LoadingError, NotFoundError, SignedOutError
from flotil.ui.sources import hub_actions, hub_documents, states
from flotil.ui.sources.base import Inventory, Source, dependency
from flotil.ui.sources.changes import published_groups
from flotil.ui.sources.hub_cache import HubCache
from flotil.ui.sources.members import Members, reopened, short_names
from flotil.ui.sources.operations import Lifecycle
from flotil.util.tasks import task_group

_MAX_COMPARED = 5
_REGISTRATIONS = {each.type: (each.group, f"{each.kind.lower()}s") for each in REGISTRATION_KINDS}


@dataclass(frozen=True)
class _Row:
    bundle: d.Bundle
    clusters: frozenset[ClusterId]


class HubSource(Source):
    def __init__(
        self,
        fleet: Fleet,
        client: Client,
        config: Config,
        *,
        namespace: str,
        project: ObjectKey | None,
        refresh: float,
    ) -> None:
        super().__init__(refresh)
        self.info = d.SourceInfo(mode="hub", title=client.name)
        self._fleet, self._config, self._project = fleet, config, project
        self._namespace = namespace
        self._cache = HubCache(client, namespace, refresh, self._changed)
        self._members = Members(partial(reopened, fleet), refresh, self._changed)
        self._rows: dict[ObjectKey, _Row] = {}

    async def run(self) -> NoReturn:
        async with task_group() as tasks:
            tasks.create_task(self._members.run())
            await self._cache.run()

    async def overview(self, viewer: Viewer) -> d.Overview:
        cache, members = self._cache, self._members
        is_synced = cache.synced
        is_loading = cache.is_loading or any(map(members.is_awaited, members.chosen))
        is_loading |= not members.is_read
        # Until its targets are listed, a Bundle would seem to have no cluster that is unwell.
        bundles = [b for b in cache.bundles.items.values() if is_synced and self._is_chosen(b)]
        await viewer.ask_ahead(partial(_may_see, viewer), {each.key.namespace for each in bundles})
        rows = [self._row(each) for each in bundles if await _may_see(viewer, each.key.namespace)]
        by_id = {each.bundle.id: each.bundle for each in rows}
        projects = [
            hub_documents.project_row(
                each, by_id, await hub_actions.offered(viewer, cache.view_of(each))
            )
            for each in list(cache.projects.items.values())
            if is_synced and await self._may_see_project(viewer, each)
        ]
        registered = [key for key in list(members.chosen) if await _may_list(viewer, key)]
        notices = [d.Notice(severity="unknown", message=cache.problem)] if cache.problem else []
        if members.error and await _may_see(viewer, ""):
            text = f"The clusters' registrations cannot be read: {members.error.message}"
            notices.append(d.Notice(severity="warning", message=text))
        if self._namespace and not (self._fleet._registry.namespace or self._project):
            text = f"You may not list all namespaces, so this is only {self._namespace}."
            notices.append(d.Notice(severity="warning", message=text))
        used = frozenset(registered).union(*(each.clusters for each in rows))
        return d.Overview(
            loading=is_loading,
            stale_since=self._stale_since,
            notices=notices,
            clusters=await self._clusters(viewer, used),
            projects=states.worst_first(projects),
            bundles=states.worst_first(by_id.values()),
        )

    async def bundle(self, viewer: Viewer, bundle: str) -> d.BundleDetail:
        own = await self._find(viewer, bundle)
        row, view, namespace = self._row(own), self._cache.view_of(own), own.key.namespace
        targets = view.targets[own.key.name]
        siblings = {k.name: b for k, b in self._cache.bundles.items.items() if k[0] == namespace}
        rows = {n: self._row(each).bundle for n, each in siblings.items() if self._is_chosen(each)}
        project = own.project and self._cache.projects.items.get(
            ObjectKey(namespace, own.project.name)
        )
        teller = project if project and await self._may_see_project(viewer, project) else own
        unsent = [
            f"A notification failed: {e.error}" for e in teller.status.notifications if e.error
        ]
        warnings = dict.fromkeys((*unsent, *(text for t in targets for text in t.status.warnings)))
        return d.BundleDetail(
            **structs.asdict(row.bundle),
            stale_since=self._stale_since,
            sources=[structs.asdict(each) for each in own.status.sources],
            stages=list(hub_documents.stages_of(own, targets, self._visible(namespace))),
            approvals=[
                d.Approval(token=each.token, action=each.action, stage=each.stage or None)
                for each in awaited_approvals(view)
            ],
            depends_on=[dependency(e.name, rows.get(e.name)) for e in own.spec.depends_on],
            dependents=[
                dependency(name, rows.get(name))
                for name, each in sorted(siblings.items())
                if any(needed.name == own.key.name for needed in each.spec.depends_on)
            ],
            warnings=list(warnings)[:20],
            clusters=await self._clusters(viewer, row.clusters),
            actions=await hub_actions.offered(viewer, view),
        )

    async def pending(self, viewer: Viewer, bundle: str) -> d.Pending:
        own = await self._find(viewer, bundle)
        targets = self._cache.targets_of(own)
        plans = [ClusterPlan(t.cluster.name, plan) for t in targets for plan in t.status.plans]
        groups, unknown, steps = published_groups(plans), [], dict[tuple[str, str], list[str]]()
        for each in targets:
            if each.has_change and (proposal := each.status.proposal) and not each.status.plans:
                step = each.status.revision, proposal.revision
                steps.setdefault(step, []).append(each.cluster.name)
        for number, (step, names) in enumerate(steps.items()):
            found = await self._taken(viewer, own, *step) if number < _MAX_COMPARED else None
            groups += [structs.replace(found, clusters=tuple(names))] if found else []
            unknown += [] if found else names
        if not unknown:
            return d.Pending(groups=groups)
        note = (
            f"A change is on its way to {describe_clusters(unknown)}. Its diff is known only if it "
            "needs an approval, or from the history of a cluster that has taken the same change."
        )
        return d.Pending(groups=groups, notes=[note])

    async def preview(self, viewer: Viewer, request: d.ActionRequest) -> d.Preview:
        view = self._cache.view_of(await self._subject(viewer, request))
        return await hub_actions.preview(viewer, view.subject, request)

    async def confirm(self, viewer: Viewer, request: d.ActionRequest) -> d.Outcome:
        view = self._cache.view_of(await self._subject(viewer, request))
        return await hub_actions.confirm(viewer, view.subject, request)

    async def _taken(
        self, viewer: Viewer, bundle: BundleResource, before: str, after: str
    ) -> d.Group | None:
        """Compare two revisions on a cluster that is ahead. A revision names the same objects."""
        for target in self._targets(bundle):
            status = target.status
            if status.revision == after != before and any(p.name == before for p in status.pinned):
                key, cluster = str(bundle.key), target.cluster
                try:
                    found = await self.diff(viewer, key, str(cluster), (before, after))
                except SignedOutError:
                    raise
                except FlotilError:
                    return None
                summary = f"revision {before} to {after}, as on {cluster.name}"
                return d.Group(summary=summary, changes=found.changes)
        return None

    async def _cluster_actions(self, viewer: Viewer, bundle: str, cluster: str) -> list[d.Action]:
        own = await self._find(viewer, bundle)
        is_suspended = cluster in own.suspensions.suspended_clusters
        subject = self._cache.view_of(own).subject
        return await hub_actions.with_rights(
            viewer, subject, ["resume" if is_suspended else "suspend"]
        )

    async def _inventory(self, viewer: Viewer, bundle: str, cluster: str) -> Inventory | None:
        own = await self._find(viewer, bundle)
        tenant = own.key.namespace
        target = next((t for t in self._targets(own) if str(t.cluster) == cluster), None)
        if target is None:
            raise NotFoundError("such cluster of this bundle")
        if not await viewer.may_read("get", GROUP, MEMBER_DATA, tenant):
            remedy = f"Ask for the ClusterRole flotil-inspect in namespace {tenant}."
            raise ForbiddenError("you may not see what the clusters hold", remedy=remedy)
        if not target.status.namespace:
            return None
        if not self._members.is_read:
            raise LoadingError
        member = self._visible(tenant).get(target.cluster)
        try:
            if member is None:
                gone = ClusterError(f"{target.cluster.name} is not among the registered clusters")
                raise self._members.error or gone
            config = replace(member._load(None), name=target.cluster.name)
        except FlotilError:
            if await _may_list(viewer, target.cluster):
                raise
            raise ClusterError(f"the dashboard cannot connect to {target.cluster.name}") from None
        # The member is read with the rights that the controller has there for this Bundle.
        default, named = self._members.info.default_service_account, own.spec.service_account_name
        account = tenancy.service_account_for(tenant, member.id, named, default)
        if account is None and not viewer.is_owner and has_hubs_address(config, self._config):
            raise ForbiddenError("the hub itself is read only as the Bundle's ServiceAccount")
        if not self._fleet._registry.user_is_given:
            config = tenancy.impersonate_service_account(config, tenant, account)
        namespace, down = target.status.namespace, self._members.why_down(member.id)
        if down and not await _may_list(viewer, member.id):
            raise UnreachableError(f"{target.cluster.name} does not answer")
        return Inventory(own.key.name, namespace, cluster, config.as_user, member, config, down)

    async def _lifecycle(self, viewer: Viewer) -> Lifecycle:
        found, may_list = self._cache.lifecycle, partial(viewer.may_read, "list")
        return Lifecycle(
            [e for e in found.definitions if await may_list(GROUP, "clusterdefs", e.namespace)],
            [e for e in found.operations if await may_list("", "configmaps", e.namespace)],
            [each for each in found.errors if await may_list("", "configmaps", each[0])],
        )

    @property
    def _stale_since(self) -> str | None:
        return states.time_of(self._cache.current_at) if self._cache.problem else None

    def _changed(self, bundle: ObjectKey | None = None) -> None:
        if bundle is None:
            self._rows.clear()
        else:
            self._rows.pop(bundle, None)
        self.changes.send()

    def _is_chosen(self, bundle: BundleResource) -> bool:
        own = bundle.project and (bundle.key.namespace, bundle.project.name)
        return self._project in (None, own)

    def _targets(self, bundle: BundleResource) -> list[TargetResource]:
        targets = self._cache.targets_of(bundle)
        if (wanted := self._fleet._wanted) is None:
            return targets
        return [each for each in targets if not set(wanted).isdisjoint(each.cluster._forms())]

    def _visible(self, tenant: str) -> dict[ClusterId, Member]:
        shared, members = self._members.info.shared_namespaces, self._members.all
        return {k: each for k, each in members.items() if tenancy.is_visible_to(tenant, k, shared)}

    def _row(self, bundle: BundleResource) -> _Row:
        """Return the row, which is the same for all who may see it, until something changes."""
        if (row := self._rows.get(bundle.key)) is None:
            cells, targets, since = {}, self._targets(bundle), self._stale_since
            versions: dict[tuple[SourceStatus, ...], str | None] = {}
            for target in targets:
                if (sources := target.spec.sources) not in versions:
                    versions[sources] = hub_documents.version_in(sources)
                cell = hub_documents.cell_of(bundle, target, versions[sources])
                cells[str(target.cluster)] = states.stale(self._probed(target.cluster, cell), since)
            found = hub_documents.bundle_row(bundle, cells, is_stale=since is not None)
            row = _Row(found, frozenset(each.cluster for each in targets))
            if self._cache.bundles.items.get(bundle.key) is bundle:
                self._rows[bundle.key] = row
        return row

    def _probed(self, cluster: ClusterId, cell: d.Cell) -> d.Cell:
        probe = self._members.probes.get(cluster)
        if probe and probe.state == "Unreachable":
            own = cell.message if cell.state == "Unreachable" else "its cluster does not answer"
            return states.unknown(cell, "Unreachable", own, probe.last_seen)
        if cell.severity == "ok" and probe and isinstance(probe.error, CredentialError):
            message = "the credentials of its cluster's registration do not work"
            return states.unknown(cell, "Unreadable", message, probe.last_seen)
        if cell.severity == "ok" and self._members.is_awaited(cluster):
            return states.unknown(cell, "Loading", "its cluster has yet to answer")
        return cell

    async def _clusters(self, viewer: Viewer, clusters: Iterable[ClusterId]) -> list[d.Cluster]:
        found = [
            self._members.document(key, name, in_full=await _may_list(viewer, key))
            for key, name in short_names(clusters).items()
        ]
        return states.worst_first(found)

    async def _find(self, viewer: Viewer, bundle: str) -> BundleResource:
        key = _key_of(bundle)
        if not self._cache.synced:
            raise LoadingError
        may_see = await _may_see(viewer, key.namespace)
        found = self._cache.bundles.items.get(key)
        if not (may_see and found and self._is_chosen(found)):
            raise NotFoundError(f"Bundle {bundle}")
        return found

    async def _subject(
        self, viewer: Viewer, request: d.ActionRequest
    ) -> BundleResource | ProjectResource:
        if request.project is None:
            return await self._find(viewer, request.bundle or "")
        found = self._cache.projects.items.get(_key_of(request.project))
        if not (found and await self._may_see_project(viewer, found)):
            raise NotFoundError(f"Project {request.project}")
        return found

    async def _may_see_project(self, viewer: Viewer, project: ProjectResource) -> bool:
        is_chosen, namespace = self._project in (None, project.key), project.key.namespace
        may_list = is_chosen and await viewer.may_read("list", GROUP, "projects", namespace)
        return may_list and await _may_see(viewer, namespace)


def _key_of(text: str) -> ObjectKey:
    namespace, _, name = text.partition("/")
    return ObjectKey(namespace[:63], name)


async def _may_see(viewer: Viewer, namespace: str) -> bool:
    may_list = partial(viewer.may_read, "list", GROUP)
    return await may_list("bundles", namespace) and await may_list("bundletargets", namespace)


async def _may_list(viewer: Viewer, cluster: ClusterId) -> bool:
    """Whether the viewer may read the cluster's registration."""
    kind = _REGISTRATIONS.get(cluster.type)
    return kind is not None and await viewer.may_read("list", *kind, cluster.namespace)
