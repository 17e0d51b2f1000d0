"""Read the status of every bundle on one cluster, as `flotil status --all` does."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from flotil import api
from flotil.engine import BundleNotFoundError, BundleStatus, BundleSummary, Cluster, list_bundles
from flotil.engine import Drift as ObjectDrift
from flotil.errors import FlotilError
from flotil.fleet.member_runner import wrap_unexpected_errors
from flotil.fleet.registry.member import Member
from flotil.kube import ApiError
from flotil.output.revisions import state_lines, version_of
from flotil.readiness import Health
from flotil.ui.documents import Cell
from flotil.ui.sources import states
from flotil.ui.sources.operations import Lifecycle, read_lifecycle
from flotil.util.tasks import for_each

_TIMEOUT = 60.0
_BUNDLES_AT_ONCE = 4
_STATES = {Health.CURRENT: "Ready", Health.FAILED: "Failed", Health.UNKNOWN: "Unreadable"}


@dataclass(frozen=True)
class Installed:
    """One bundle on the cluster. `time` is when its `cell` was read."""

    summary: BundleSummary
    cell: Cell
    time: float
    status: BundleStatus | None = field(default=None, repr=False)


class ClusterReader:
    """Holds a cluster's bundles by their IDs, which `id_of` gives for those that are wanted."""

    def __init__(
        self, id_of: Callable[[BundleSummary, Cluster], str | None], on_change: Callable[[], object]
    ) -> None:
        self.bundles: dict[str, Installed] = {}
        self.lifecycle = Lifecycle()
        self.error: FlotilError | None = None
        self.is_read = False
        self.only_namespace = ""
        """The one namespace that was searched, if the account may not list all."""
        self._id_of, self._on_change = id_of, on_change

    async def read(self, member: Member, slots: asyncio.Semaphore) -> None:
        """List the inventories at once, and read their objects when one of the `slots` is free."""
        try:
            async with Cluster(member._load, None, 4) as cluster:
                with wrap_unexpected_errors(member):
                    await self._list(cluster)
                    async with slots:
                        await for_each(
                            list(self.bundles),
                            lambda key: self._read_status(cluster, key),
                            _BUNDLES_AT_ONCE,
                        )
                        prefix = f"{member.id}/"
                        found = await read_lifecycle(cluster._client, self.only_namespace, prefix)
                        self.lifecycle = found
        except FlotilError as error:
            self.error = error
        if self.error or not self.is_read:
            self.is_read = True
            self._on_change()

    async def _list(self, cluster: Cluster) -> None:
        try:
            listed, self.only_namespace = await list_bundles(cluster, timeout=_TIMEOUT), ""
        except ApiError as error:
            if error.status != 403:
                raise
            self.only_namespace = cluster.namespace
            listed = await list_bundles(cluster, namespace=cluster.namespace, timeout=_TIMEOUT)
        found = {
            key: self.bundles.get(key) or Installed(each, _loading(each), time.time())
            for each in listed
            if (key := self._id_of(each, cluster))
        }
        if self.error or found.keys() != self.bundles.keys():
            self._on_change()
        self.bundles, self.error = found, None

    async def _read_status(self, cluster: Cluster, key: str) -> None:
        old = self.bundles[key]
        name, namespace = old.summary.name, old.summary.namespace
        try:
            status = await api.status(name, cluster, namespace=namespace, timeout=_TIMEOUT)
            self.bundles[key] = Installed(status.summary, cell_of(status), time.time(), status)
        except BundleNotFoundError:
            del self.bundles[key]
        except FlotilError as error:
            since = old.cell.stale_since or states.time_of(old.time if old.status else None)
            cell = states.unknown(old.cell, "Unreadable", error.message, since)
            self.bundles[key] = Installed(old.summary, cell, time.time(), old.status)
        if key not in self.bundles or self.bundles[key].cell != old.cell:
            self._on_change()


def cell_of(status: BundleStatus) -> Cell:
    state = _STATES.get(status.health, "Progressing")
    if state != "Failed" and status.drifted:
        state = "Drifted"
    elif state == "Ready" and status.rolled_back:
        state = "RolledBack"
    expected = [each for each in status.objects if each.is_expected]
    unwell = [o for o in expected if o.health is not Health.CURRENT]
    unwell += [o for o in expected if o.drift in (ObjectDrift.DRIFTED, ObjectDrift.MISSING)]
    causes = [f"{each.ref}: {each.message or each.health}" for each in unwell[:1]]
    causes += [line.text for line in state_lines(status)]
    is_unknown = any(each.drift is ObjectDrift.UNKNOWN for each in expected)
    return Cell(
        state=state,
        severity=states.worst(
            (states.severity_of(state), "warning" if status.last_failure else "ok")
        ),
        health=status.health,
        drift="Drifted" if status.drifted else "Unknown" if is_unknown else "InSync",
        revision=status.revision or None,
        commit=status.commit or None,
        version=version_of(status.sources) or None,
        message=next(iter(causes), ""),
    )


def _loading(summary: BundleSummary) -> Cell:
    revision, commit = summary.revision or None, summary.commit or None
    return Cell(state="Loading", severity="unknown", revision=revision, commit=commit)
