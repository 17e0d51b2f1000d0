"""Share one client and one set of watches among all the bundles of a member and user.

Every connection to a member is made here. The tenancy rules are applied just before it is used, so
nothing that is written in a status or a BundleTarget can widen them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from flotil.controller.drift.watcher import DriftWatcher
from flotil.controller.registry import RegistryWatcher
from flotil.controller.settings import Settings
from flotil.engine import Cluster
from flotil.errors import FlotilError
from flotil.fleet.policy import tenancy
from flotil.fleet.policy.tenancy import TenancyError
from flotil.fleet.registry.member import ClusterId, Member
from flotil.kube import NAMESPACES, ApiError, Client, Config

_MIN_CONCURRENCY, _MAX_CONCURRENCY = 4, 16
_OBJECTS_PER_CONNECTION = 10
_OBJECTS_PER_ROUTINE_CONNECTION = 50
_SPARE_REQUESTS = 4  # These let locks be renewed while every write is stuck.
_IN_CLUSTER = "kubernetes.default.svc."


@dataclass(eq=False)
class MemberConnection:
    member: ClusterId
    config: Config
    client: Client
    drift_watcher: DriftWatcher
    holders: set[Hashable] = field(default_factory=set)
    is_hub: bool | None = None

    def cluster(
        self, others: dict[str, Config | FlotilError], objects: int = 0, *, routine: bool = False
    ) -> Cluster:
        """Return an open Cluster, whose `targetName`s can reach only `others`.

        A `routine` check is in no hurry, so a small one makes do with a single connection.
        """

        def load(name: str | None) -> Config:
            found = self.config if name is None else others.get(name)
            if found is None:
                raise TenancyError(f"targetName {name}: the Bundle does not name that cluster")
            if isinstance(found, FlotilError):
                raise found
            return found

        # Each concurrent request needs a TLS handshake, which costs as much as several requests.
        concurrency = max(objects // _OBJECTS_PER_CONNECTION, _MIN_CONCURRENCY)
        cluster = Cluster(load, None, min(concurrency, _MAX_CONCURRENCY))
        reads = 1 + objects // _OBJECTS_PER_ROUTINE_CONNECTION
        cluster._open = self.client.with_few_reads(reads) if routine else self.client
        return cluster


class MemberConnections:
    def __init__(
        self, registry: RegistryWatcher, hub: Config, identity: str, settings: Settings
    ) -> None:
        self._registry, self._settings = registry, settings
        self._hub, self._identity = hub, identity
        self._current: dict[tuple[ClusterId, str | None], MemberConnection] = {}
        self._open: set[MemberConnection] = set()
        self._closing: set[asyncio.Task[None]] = set()

    async def hold(
        self, holder: Hashable, member: Member, namespace: str, account: str | None
    ) -> MemberConnection:
        """Connect for a tenant with the member's current credentials, until `release`."""
        default = self._settings.default_service_account
        account = tenancy.service_account_for(namespace, member.id, account, default)
        config = replace(await self._registry.config(member), name=member.id.name)
        if account is None and has_hubs_address(config, self._hub):
            raise _hub_refusal(member.id)
        config = tenancy.impersonate_service_account(config, namespace, account)
        connection = self._connection(member.id, config)
        held = holder in connection.holders
        connection.holders.add(holder)
        try:
            if account is None and await self._is_hub(connection):
                raise _hub_refusal(member.id)
        except BaseException:
            if not held:
                self.release(holder, connection)
            raise
        return connection

    @contextlib.asynccontextmanager
    async def borrow(
        self, member: Member, namespace: str, account: str | None
    ) -> AsyncIterator[MemberConnection]:
        connection = await self.hold(holder := object(), member, namespace, account)
        try:
            yield connection
        finally:
            self.release(holder, connection)

    def release(self, holder: Hashable, connection: MemberConnection) -> None:
        connection.holders.discard(holder)
        if not connection.holders and connection in self._open:
            self._close(connection)

    async def resolve_target_names(
        self, names: Iterable[str], members: Collection[Member], namespace: str, account: str | None
    ) -> dict[str, Config | FlotilError]:
        """Resolve each `targetName` under the rules for a cluster that the tenant selects."""
        found: dict[str, Config | FlotilError] = {}
        for name in names:
            try:
                member = tenancy.find_target(name, members)
                async with self.borrow(member, namespace, account) as connection:
                    found[name] = connection.config
            except FlotilError as error:
                found[name] = error
        return found

    def retry_watches(self, member: ClusterId) -> None:
        for connection in self._open:
            if connection.member == member:
                connection.drift_watcher.retry_now()

    async def aclose(self) -> None:
        for connection in list(self._open):
            self._close(connection)
        await asyncio.gather(*self._closing)

    def _connection(self, member: ClusterId, config: Config) -> MemberConnection:
        """Reuse or open a connection. One with old credentials stays until it is released."""
        known = self._current.get((member, config.as_user))
        if known is None or known.config != config:
            timing, concurrency = self._settings.timing, _MAX_CONCURRENCY + _SPARE_REQUESTS
            client = Client(config, concurrency=concurrency, timeouts=timing.members)
            known = MemberConnection(member, config, client, DriftWatcher(client, timing))
            self._current[member, config.as_user] = known
            self._open.add(known)
        return known

    async def _is_hub(self, connection: MemberConnection) -> bool:
        """Compare the UID of kube-system or, where that may not be read, the CA certificate."""
        if connection.is_hub is None:
            try:
                client = connection.client
                found = await client.get(NAMESPACES, "", "kube-system", metadata_only=True)
                connection.is_hub = found is not None and found["metadata"]["uid"] == self._identity
            except ApiError as error:
                if error.status != 403:
                    raise
                authority = connection.config.ca_data
                connection.is_hub = authority is not None and authority == self._hub.ca_data
        return connection.is_hub

    def _close(self, connection: MemberConnection) -> None:
        async def close() -> None:
            await connection.drift_watcher.aclose()
            await connection.client.close()

        self._open.remove(connection)
        key = connection.member, connection.config.as_user
        if self._current.get(key) is connection:
            del self._current[key]
        task = asyncio.create_task(close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


def has_hubs_address(config: Config, hub: Config) -> bool:
    """Recognize the hub by address. This catches every config with the hub's own credentials."""
    host = f"{(urlsplit(config.server).hostname or '').rstrip('.')}."
    in_cluster = _IN_CLUSTER.startswith(host) or host.startswith(_IN_CLUSTER)
    return in_cluster or config.server.rstrip("/") == hub.server.rstrip("/")


def _hub_refusal(cluster: ClusterId) -> TenancyError:
    return TenancyError(
        f"{cluster} is the hub itself, which is a target only under impersonation",
        remedy="Set spec.serviceAccountName to an account of the Bundle's namespace.",
    )
