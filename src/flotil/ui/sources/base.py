"""The interface of a source, and the views that read a member in the same way for every source."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn, TypeVar

from msgspec import structs

from flotil import engine
from flotil.errors import FlotilError, InputError
from flotil.fleet.member_runner import wrap_unexpected_errors
from flotil.fleet.registry.member import Member
from flotil.kube import Config
from flotil.output.history import history_data
from flotil.ui import documents as d
from flotil.ui.access.viewer import Viewer
from flotil.ui.errors import NotFoundError, SignedOutError, error_data
from flotil.ui.sources import objects
from flotil.ui.sources.cache import Reading, SharedReads, Signal
from flotil.ui.sources.changes import changes_of, lines_of
from flotil.ui.sources.operations import Lifecycle
from flotil.ui.sources.states import time_of, worst_first

_T = TypeVar("_T")
_READ_SECONDS = 60.0
_FRESH_SECONDS = 4.0
_OPTIONS: dict[str, Sequence[d.ActionName]] = {
    "tokens": ["approve"],
    "to": ["rollback"],
    "message": ["rollback", "suspend"],
    "cluster": ["suspend", "resume"],
}


@dataclass(frozen=True)
class Inventory:
    """Where a bundle's inventory is, and as whom it is read. It is the key of a shared read."""

    bundle: str
    namespace: str
    cluster: str
    account: str | None
    member: Member = field(compare=False)
    config: Config = field(compare=False)
    down: FlotilError | None = field(compare=False)
    """Why the cluster is known not to answer, so that nobody need wait for it."""


class Source(ABC):
    """Answers the API's requests from one cache, with only what each viewer may see."""

    info: d.SourceInfo

    def __init__(self, refresh: float) -> None:
        self.changes = Signal()
        self._inspections = SharedReads[engine.Inspection](min(refresh, _FRESH_SECONDS))
        self._histories = SharedReads[engine.BundleHistory](min(refresh, _FRESH_SECONDS))

    @abstractmethod
    async def run(self) -> NoReturn:
        """Keep the cache up to date until cancelled."""

    @abstractmethod
    async def overview(self, viewer: Viewer) -> d.Overview: ...

    @abstractmethod
    async def bundle(self, viewer: Viewer, bundle: str) -> d.BundleDetail: ...

    @abstractmethod
    async def pending(self, viewer: Viewer, bundle: str) -> d.Pending: ...

    @abstractmethod
    async def preview(self, viewer: Viewer, request: d.ActionRequest) -> d.Preview: ...

    @abstractmethod
    async def confirm(self, viewer: Viewer, request: d.ActionRequest) -> d.Outcome:
        """Act, unless that would no longer do what the preview with the request's digest showed."""

    @abstractmethod
    async def _inventory(self, viewer: Viewer, bundle: str, cluster: str) -> Inventory | None:
        """Check that the viewer may see the member's data. None means that it has none yet."""

    @abstractmethod
    async def _lifecycle(self, viewer: Viewer) -> Lifecycle: ...

    async def _cluster_actions(self, viewer: Viewer, bundle: str, cluster: str) -> list[d.Action]:
        return []

    async def aclose(self) -> None:
        await self._inspections.aclose()
        await self._histories.aclose()

    async def clusters(self, viewer: Viewer) -> d.Clusters:
        overview, lifecycle = await self.overview(viewer), await self._lifecycle(viewer)
        bundles, unhealthy = Counter[str](), Counter[str]()
        for cell in (cell for each in overview.bundles for cell in each.cells):
            bundles.update(cell.clusters)
            unhealthy.update(cell.clusters if cell.severity not in ("ok", "progress") else ())
        return d.Clusters(
            clusters=[
                d.ClusterDetail(
                    **structs.asdict(each), bundles=bundles[each.id], unhealthy=unhealthy[each.id]
                )
                for each in overview.clusters
            ],
            definitions=worst_first(lifecycle.definitions),
            operations=worst_first(lifecycle.operations),
            errors=[error_data(error) for _, error in lifecycle.errors],
        )

    async def target(self, viewer: Viewer, bundle: str, cluster: str) -> d.Target:
        detail = await self.bundle(viewer, bundle)
        cell = next((each for each in detail.cells if cluster in each.clusters), None)
        if cell is None:
            raise NotFoundError("such cluster of this bundle")
        target = d.Target(
            bundle=d.Named(id=detail.id, name=detail.name),
            cluster=next(each for each in detail.clusters if each.id == cluster),
            cell=structs.replace(cell, clusters=(cluster,)),
            actions=await self._cluster_actions(viewer, bundle, cluster),
        )
        try:
            inventory = await self._inventory(viewer, bundle, cluster)
        except SignedOutError:
            raise
        except FlotilError as error:
            return structs.replace(target, error=error_data(error))
        reading = await self._inspect(inventory) if inventory else None
        if reading is None or isinstance(reading.error, engine.BundleNotFoundError):
            return structs.replace(target, notes=["Nothing of it is on this cluster."])
        if reading.error:
            since = time_of(reading.time)
            target = structs.replace(target, error=error_data(reading.error), stale_since=since)
        if (found := reading.value) is None:
            return target
        return structs.replace(
            target,
            notes=objects.notes_of(found),
            objects=objects.tree_of(found.objects),
            events=objects.events_of(found.objects),
        )

    async def live_object(
        self, viewer: Viewer, bundle: str, cluster: str, node: str
    ) -> d.ObjectDetail:
        if (inventory := await self._inventory(viewer, bundle, cluster)) is None:
            raise NotFoundError("such object")
        return objects.detail_of((await self._inspect(inventory)).result(), node)

    async def history(self, viewer: Viewer, bundle: str, cluster: str | None) -> d.History:
        detail = await self.bundle(viewer, bundle)
        names = {each.id: each.name for each in sorted(detail.clusters, key=lambda c: c.name)}
        cluster = cluster or next(iter(_by_recency(detail.cells)), None)
        found = None
        if cluster and (inventory := await self._inventory(viewer, bundle, cluster)):
            reading = await self._histories.get(inventory, partial(_history, inventory, None))
            is_absent = isinstance(reading.error, engine.BundleNotFoundError)
            found = None if is_absent else reading.result()
        clusters = [d.Named(id=key, name=name) for key, name in names.items()]
        return d.History(cluster=cluster, clusters=clusters, history=history_data(found)["history"])

    async def diff(
        self, viewer: Viewer, bundle: str, cluster: str, records: engine.DiffRequest
    ) -> d.Diff:
        engine.check_diff_request(records)
        if (inventory := await self._inventory(viewer, bundle, cluster)) is None:
            raise NotFoundError("history on this cluster")
        read = partial(_history, inventory, records)
        found = (await self._histories.get((inventory, records), read)).result().diff
        assert found is not None
        return d.Diff(
            before=found.before.number if found.before else None,
            after=found.after.number,
            changes=changes_of(found.changes),
            settings=lines_of(found.settings),
        )

    async def _inspect(self, inventory: Inventory) -> Reading[engine.Inspection]:
        return await self._inspections.get(
            inventory, partial(_read, inventory, engine.inspect_bundle)
        )


def check_action(request: d.ActionRequest) -> None:
    if (request.bundle is None) == (request.project is None):
        raise InputError("an action needs either a bundle or a project")
    for option, actions in _OPTIONS.items():
        if getattr(request, option) not in (None, "") and request.action not in actions:
            raise InputError(f"{option} does not apply to {request.action}")


def dependency(name: str, row: d.Bundle | None) -> d.Dependency:
    if row is None:
        return d.Dependency(id=None, name=name, state="Unknown", severity="unknown")
    return d.Dependency(id=row.id, name=name, state=row.state, severity=row.severity)


def _by_recency(cells: Sequence[d.Cell]) -> Iterable[str]:
    """Put first the clusters that answer and have the newest revision, so the longest history."""
    ranked = sorted(cells, key=lambda c: (c.severity == "unknown", not c.revision, c.pending))
    return (cluster for cell in ranked for cluster in cell.clusters)


async def _history(inventory: Inventory, diff: engine.DiffRequest | None) -> engine.BundleHistory:
    return await _read(inventory, partial(engine.read_history, diff=diff))


async def _read(inventory: Inventory, read: Callable[[engine.Run], Awaitable[_T]]) -> _T:
    if inventory.down:
        raise inventory.down.with_traceback(None)

    def load(target: str | None) -> Config:
        if target is not None:
            raise InputError(f"targetName {target}: the dashboard reads only the bundle's cluster")
        return inventory.config

    options = engine.Options(timeout=_READ_SECONDS)
    request = engine.Request(
        bundle=inventory.bundle, namespace=inventory.namespace, options=options
    )
    async with engine.Cluster(load, None, 8) as cluster, engine.Run(request, cluster) as run:
        with wrap_unexpected_errors(inventory.member):
            return await read(run)
