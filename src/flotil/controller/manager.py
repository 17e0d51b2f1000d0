"""Run one replica: its informers, its Leases and its reconcilers, until it is cancelled.

On shutdown, work is stopped and its locks are freed before the Leases are released.
"""

import asyncio
import asyncio.sslproto
import contextlib
import gc
import logging
import resource
import signal
import sys
from typing import Any, NoReturn

from flotil.controller.approval_reconciler import ApprovalReconciler
from flotil.controller.bundle.reconciler import BundleReconciler
from flotil.controller.clusterdef.reconciler import ClusterDefReconciler
from flotil.controller.hub import HubContext
from flotil.controller.notify.reconciler import NotifyReconciler
from flotil.controller.project.reconciler import ProjectReconciler
from flotil.controller.runtime.informer import Informer
from flotil.controller.runtime.metrics import Metrics
from flotil.controller.runtime.server import serve
from flotil.controller.settings import Settings
from flotil.controller.target.reconciler import TargetReconciler
from flotil.controller.webhooks.receiver import WebhookReceiver
from flotil.fleet.registry.hub import hub_identity
from flotil.kube import Client, Config
from flotil.manifests.limits import MAX_DEPTH
from flotil.util.tasks import task_group

_log = logging.getLogger(__name__)

# Deeper JSON is truncated. This exceeds the limit for a spec, so a truncated spec is still refused.
_JSON_DEPTH = MAX_DEPTH + 20
_MAX_OPEN_FILES = 65536
_READ_BYTES = 4096


class Manager:
    def __init__(self, config: Config, settings: Settings) -> None:
        self.metrics = Metrics()
        self.webhook_address = ""
        """The HOST:PORT at which it takes push webhooks, once it does."""
        self._config, self._settings = config, settings
        self._hub: HubContext | None = None
        self._reconcilers: list[
            BundleReconciler
            | ProjectReconciler
            | TargetReconciler
            | ClusterDefReconciler
            | ApprovalReconciler
            | NotifyReconciler
        ] = []
        self._informers: list[Informer[Any]] = []

    def why_not_ready(self) -> str | None:
        if self._hub is None:
            return "not connected to the hub"
        if not self._hub.sharding.replicas:
            return "its Lease has not been renewed"
        problems = (*(each.problem for each in self._informers), self._hub.registry.problem)
        return next(filter(None, problems), None)

    async def run(self) -> NoReturn:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            if settings.listen:
                server = serve(settings.listen, self.why_not_ready, self.metrics)
                _log.info("listening on %s", await stack.enter_async_context(server))
            hub = await self._open(stack)
            async with task_group() as tasks:
                tasks.create_task(hub.registry.run())
                tasks.create_task(hub.installation.run(lambda: hub.sharding.is_leader))
                for informer in self._informers:
                    tasks.create_task(informer.run())
        raise AssertionError("the informers run until they are cancelled")

    async def _open(self, stack: contextlib.AsyncExitStack) -> HubContext:
        config, settings, enter = self._config, self._settings, stack.enter_async_context
        client = await enter(Client(config, timeouts=settings.timing.hub, max_depth=_JSON_DEPTH))
        hub = HubContext(config, settings, client, await hub_identity(client), self.metrics)
        await hub.installation.open()
        targets, clusterdefs = TargetReconciler(hub), ClusterDefReconciler(hub)
        projects, bundles = ProjectReconciler(hub), BundleReconciler(hub)
        notifier, webhooks = NotifyReconciler(hub), WebhookReceiver(hub)
        approvals = ApprovalReconciler(hub)
        self._reconcilers = [bundles, projects, targets, clusterdefs, approvals, notifier]
        own = hub.cache.bundles, hub.cache.targets, hub.projects, hub.approvals, clusterdefs.client
        self._informers = [*own, *hub.references.informers.values(), *webhooks.informers]
        for informer in self._informers:
            informer.on_sync.append(self._resync)
        hub.registry.on_sync.append(self._resync)
        hub.sharding.on_change.append(self._resync)
        self.metrics.follow_queue("hub", hub.hub_queue)
        self.metrics.follow_queue("member", hub.member_queue)
        self.metrics.follow_lease_losses(lambda: hub.sharding.losses)
        self.metrics.leader.set_function(lambda: hub.sharding.is_leader)
        self.metrics.replicas.set_function(lambda: len(hub.sharding.replicas))

        if settings.webhook_listen:
            self.webhook_address = await enter(webhooks.serve(settings.webhook_listen))
            _log.info("taking webhooks on %s", self.webhook_address)
        await enter(hub.sharding)
        stack.push_async_callback(notifier.aclose)
        stack.push_async_callback(hub.connections.aclose)
        stack.push_async_callback(hub.artifacts.aclose)
        stack.push_async_callback(projects.aclose)
        stack.push_async_callback(targets.aclose)
        stack.push_async_callback(clusterdefs.watcher.aclose)
        await enter(hub.hub_queue)
        await enter(hub.member_queue)
        stack.callback(self._stop, hub)
        self._hub = hub
        return hub

    def _resync(self) -> None:
        """Once every cache has synced, let each reconciler check what this replica owns."""
        hub = self._hub
        if hub and hub.registry.synced and all(each.synced for each in self._informers):
            if not hub.started:
                hub.started = True
                _log.info("started, with %d registered clusters", len(hub.registry.members))
            for reconciler in self._reconcilers:
                reconciler.resync()

    def _stop(self, hub: HubContext) -> None:
        self._hub, hub.started = None, False
        for controller in hub.controllers:
            controller.close()


def run_until_stopped(config: Config, settings: Settings) -> None:
    """Run the manager as a process's only job, until SIGINT or SIGTERM."""
    _tune_for_many_watches()
    asyncio.run(_run_until_signal(Manager(config, settings)))


async def _run_until_signal(manager: Manager) -> None:
    task = asyncio.create_task(manager.run())

    def stop() -> None:
        if not task.cancelling():  # A second cancellation would interrupt the shutdown.
            _log.info("stopping")
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _tune_for_many_watches() -> None:
    """Make room for thousands of watches, each of which is a TLS connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with contextlib.suppress(ValueError):  # macOS refuses the hard limit that it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # asyncio gives each connection a 256 KiB read buffer, and has no setting for it. OpenSSL's
    # buffer also grows to the largest read, and never shrinks.
    asyncio.sslproto.SSLProtocol.max_size = _READ_BYTES
    gc.set_threshold(10_000)
    # Parsing and rendering run in threads, which must soon give way to the loop and the Leases.
    sys.setswitchinterval(0.001)
