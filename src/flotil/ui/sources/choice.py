"""Choose between a hub's resources and the clusters' own inventories."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from flotil import hub
from flotil.controller.bundle.resources import BUNDLES
from flotil.controller.runtime.informer import ObjectKey
from flotil.engine import Cluster
from flotil.errors import InputError
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.hub import HubRegistry
from flotil.kube import Client, Timeouts, is_allowed
from flotil.project import Project
from flotil.ui.sources.base import Source
from flotil.ui.sources.direct import DirectSource
from flotil.ui.sources.hub import HubSource
from flotil.ui.sources.members import reopened


@dataclass(frozen=True)
class Chosen:
    source: Source
    hub: Cluster | None = None
    """The open connection to the hub, if the source shows its controller's resources."""


@contextlib.asynccontextmanager
async def open_source(
    fleet: Fleet, project: Project | str | None, *, direct: bool, refresh: float
) -> AsyncIterator[Chosen]:
    registry = fleet._registry
    if isinstance(registry, HubRegistry) and not direct:
        config = registry._access.hub
        async with (
            Cluster(lambda _: config, None, 16) as cluster,
            Client(config, concurrency=8, timeouts=Timeouts(outage=3)) as watcher,
        ):
            if source := await _hub_source(fleet, cluster, watcher, project, refresh):
                async with contextlib.aclosing(source):
                    yield Chosen(source, cluster)
                return
    if isinstance(project, str):
        raise InputError(f"{project} is no Project file, and no controller's Project can be read")
    async with reopened(fleet):
        pass  # A mistyped cluster or a hub that cannot be read stops the dashboard from starting.
    async with contextlib.aclosing(DirectSource(fleet, project, refresh)) as own:
        yield Chosen(own)


async def _hub_source(
    fleet: Fleet, cluster: Cluster, watcher: Client, project: Project | str | None, refresh: float
) -> HubSource | None:
    """Return None if the hub has no controller, or does not have the project of these files."""
    client, namespace, key = cluster._client, fleet._registry.namespace, None
    if (await client.discover()).find(BUNDLES.group, BUNDLES.kind) is None:
        return None
    if project is not None:
        name = project if isinstance(project, str) else project.name
        try:
            found = await hub.find(hub.Subject.project(name, namespace), cluster)
        except hub.SubjectNotFoundError:
            if isinstance(project, str):
                raise
            return None
        key, namespace = ObjectKey(found.namespace, found.name), found.namespace
    if not await is_allowed(client, "list", BUNDLES.group, BUNDLES.plural, namespace):
        namespace = namespace or cluster.namespace
        await client.list(BUNDLES, namespace, metadata_only=True)
    return HubSource(
        fleet, watcher, cluster._config, namespace=namespace, project=key, refresh=refresh
    )
