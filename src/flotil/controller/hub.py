"""The clients, caches and work queues that the reconcilers of one replica share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flotil.controller.approvals import ApprovalCache
from flotil.controller.bundle.artifacts import ArtifactCache
from flotil.controller.bundle.resources import BundleCache, BundleResource, TargetResource
from flotil.controller.connections import MemberConnections
from flotil.controller.install.installation import Installation
from flotil.controller.project.commits import CommitCache
from flotil.controller.project.resources import PROJECTS, ProjectResource
from flotil.controller.registry import RegistryWatcher
from flotil.controller.runtime.client import CachedClient, ObjectMeta
from flotil.controller.runtime.controller import Controller, K, ReconcileFunc
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.metrics import Metrics
from flotil.controller.runtime.queue import PriorityQueue
from flotil.controller.runtime.references import ReferenceIndex
from flotil.controller.runtime.sharding_thread import ShardingThread
from flotil.controller.settings import Settings
from flotil.fleet.registry.member import ClusterId, Member
from flotil.kube import Client, Config
from flotil.sources.model import SourceAccess


class HubContext:
    def __init__(
        self, config: Config, settings: Settings, client: Client, identity: str, metrics: Metrics
    ) -> None:
        self.config, self.settings, self.client = config, settings, client
        self.identity, self.metrics = identity, metrics
        self.access = SourceAccess(local=False, hosts=settings.hosts)
        self.installation = Installation(client, settings)
        self.references = ReferenceIndex(client)
        self.registry = RegistryWatcher(client, config, settings, self.references)
        self.connections = MemberConnections(self.registry, config, identity, settings)
        timing = settings.timing
        self.sharding = ShardingThread(config, timing.hub, settings.namespace, timing.leases)
        self.cache = BundleCache(client, self.installation.digest)
        self.projects = CachedClient(client, PROJECTS, ProjectResource.of)
        separate = settings.separate_approvers
        self.approvals = ApprovalCache(client, self.cache, self.installation, separate=separate)
        self.commits = CommitCache(self.access, self.references)
        self.artifacts = ArtifactCache(self.access, self.references, self.registry, self.commits)
        # The leader has its own queue, so that its work never waits behind runs on members.
        self.hub_queue = PriorityQueue(settings.workers, partial(metrics.queue_waited, "hub"))
        self.member_queue = PriorityQueue(settings.workers, partial(metrics.queue_waited, "member"))
        self.started = False
        """Whether every cache has synced, and the shutdown has not begun."""
        self.controllers: list[Controller[Any]] = []
        self.on_push: list[Callable[[ObjectMeta], object]] = []
        """The pollers' callbacks, for a Bundle or Project whose source is known to have changed."""

    def new_controller(
        self, queue: PriorityQueue, name: str, reconcile: ReconcileFunc[K], **options: Any
    ) -> Controller[K]:
        controller = Controller(queue, name, reconcile, self.settings.timing.retry_delay, **options)
        self.controllers.append(controller)
        return controller

    def members_for(self, bundle: BundleResource) -> Mapping[ClusterId, Member]:
        """Return the members that a Bundle may use, with their labels and pauses for it."""
        visible = self.registry.visible(bundle.key.namespace)
        if not (bundle.project or bundle.suspensions.suspended_clusters):
            return visible
        return {key: bundle.view_of(member) for key, member in visible.items()}

    def resolve(self, key: ObjectKey) -> tuple[BundleResource, TargetResource, Member] | None:
        """Find a target with its Bundle and its member, if the Bundle's tenant may use that."""
        if target := self.cache.targets.items.get(key):
            bundle = self.cache.bundles.items.get(target.bundle)
            member = self.registry.visible(key.namespace).get(target.cluster)
            if bundle and member:
                return bundle, target, bundle.view_of(member)
        return None
