"""Watch a hub's Bundles, BundleTargets and Projects, and know when they are out of date."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import datetime
from typing import NoReturn

from flotil.controller.bundle.resources import (
    BUNDLES,
    TARGETS,
    BundleResource,
    TargetResource,
)
from flotil.controller.install import NAMESPACE
from flotil.controller.project.resources import PROJECTS, ProjectResource
from flotil.controller.runtime import sharding
from flotil.controller.runtime.informer import Index, Informer, ObjectKey
from flotil.errors import ClusterError
from flotil.fleet.registry.hub_info import read_hub_info
from flotil.hub import Subject
from flotil.hub.view import View
from flotil.kube import ApiError, Client
from flotil.manifests import dig
from flotil.ui.sources.operations import Lifecycle, read_lifecycle
from flotil.util.tasks import task_group

_CONTROLLER_SILENCE = 60.0
_CHECK_SECONDS = 15.0


class HubCache:
    """`on_change` gets the key of the Bundle that has changed, or None if it may be any."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        refresh: float,
        on_change: Callable[[ObjectKey | None], object],
    ) -> None:
        self.bundles = Informer(client, BUNDLES, BundleResource.of)
        self.projects = Informer(client, PROJECTS, ProjectResource.of)
        self._targets = Informer(client, TARGETS, TargetResource.of)
        self._by_bundle = Index(self._targets, lambda target: [target.bundle])
        self._informers = self.bundles, self.projects, self._targets
        self.lifecycle = Lifecycle()
        self.problem = ""
        """Why all that the cache holds may be out of date."""
        self.current_at = time.time()
        """When it last had no problem."""
        self._client, self._namespace, self._refresh = client, namespace, min(refresh, 5)
        self._on_change, self._is_checked = on_change, False
        self.bundles.on_change.append(lambda key, *_: on_change(key))
        self.projects.on_change.append(lambda key, *_: on_change(key))
        self._targets.on_change.append(self._target_changed)
        for informer in self._informers:
            informer.reflector.namespace = namespace
            informer.on_sync.append(lambda: on_change(None))

    @property
    def synced(self) -> bool:
        return self._is_checked and all(each.synced for each in self._informers)

    @property
    def is_loading(self) -> bool:
        """Whether a first listing is under way. One that has failed is a `problem` instead."""
        is_listing = (not (each.synced or each.reflector._failures) for each in self._informers)
        return not self._is_checked or any(is_listing)

    def targets_of(self, bundle: BundleResource) -> list[TargetResource]:
        own = (each for each in self._by_bundle.get(bundle.key) if each.belongs_to(bundle))
        return sorted(own, key=lambda each: each.cluster[::-1])

    def view_of(self, own: BundleResource | ProjectResource) -> View:
        namespace, name = own.key
        if isinstance(own, BundleResource):
            subject, bundles = Subject.bundle(name, namespace), {name: own}
        else:
            subject = Subject.project(name, namespace)
            bundles = {
                key.name: each
                for key, each in self.bundles.items.items()
                if each.project and (key.namespace, each.project.name) == own.key
            }
        targets = {name: self.targets_of(each) for name, each in bundles.items()}
        return View(self._client.name, subject, own, bundles, targets)

    async def run(self) -> NoReturn:
        async with task_group() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())
            tasks.create_task(self._follow_lifecycle())
            while True:
                before, self.problem = self.problem, await self._check()
                self.current_at = self.current_at if self.problem else time.time()
                if before != self.problem or not self._is_checked:
                    self._is_checked = True
                    self._on_change(None)
                await asyncio.sleep(self._refresh)

    async def _follow_lifecycle(self) -> NoReturn:
        while True:
            with contextlib.suppress(ClusterError):  # The check reports a hub that is down.
                found = await read_lifecycle(self._client, self._namespace)
                before, self.lifecycle = self.lifecycle, found
                if before != found:
                    self._on_change(None)
            await asyncio.sleep(self._refresh)

    def _target_changed(
        self, _: ObjectKey, old: TargetResource | None, new: TargetResource | None
    ) -> None:
        for target in filter(None, (old, new)):
            self._on_change(target.bundle)

    async def _check(self) -> str:
        """A watch is slow to notice a dead hub, and a status says nothing of a dead controller."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                renewed = await self._last_renewal()
        except TimeoutError:
            return f"The hub gave no answer in {_CHECK_SECONDS:g} s."
        except ClusterError as error:
            return f"The hub cannot be read: {error.message}"
        for informer in self._informers:
            if informer.problem and (informer.synced or informer.reflector._failures):
                return f"The dashboard {informer.problem}"
        if renewed is not None and time.time() - renewed > _CONTROLLER_SILENCE:
            self.current_at = min(self.current_at, renewed or self.current_at)
            return "The hub's controller is not running, so nothing updates these states."
        return ""

    async def _last_renewal(self) -> float | None:
        """Return when a replica last renewed its Lease, or None if those may not be read."""
        # A tenant can give any label to a Lease in its own namespace.
        namespace = (await read_hub_info(self._client)).controller_namespace or NAMESPACE
        try:
            leases = await self._client.list(sharding.LEASES, namespace, labels=sharding.LABEL)
        except ApiError as error:
            if error.status != 403:
                raise
            return None
        times = [0.0]
        for lease in leases.items:
            with contextlib.suppress(TypeError, ValueError):
                times.append(datetime.fromisoformat(dig(lease, "spec", "renewTime")).timestamp())
        return max(times)
