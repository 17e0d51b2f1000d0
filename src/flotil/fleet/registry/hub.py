"""Read the clusters that a management cluster registers.

A kind that the hub does not serve is skipped. One that is served but cannot be listed is an error,
or its clusters would seem to have left the fleet. An unreadable Secret fails only its member.
"""

from collections.abc import Sequence
from dataclasses import replace

from flotil.engine import check_namespace
from flotil.errors import ClusterError, FlotilError, InputError, Suggestion
from flotil.fleet.registry.access import HubAccess
from flotil.fleet.registry.base import FleetRegistry
from flotil.fleet.registry.fleet_file import HubFleetFile
from flotil.fleet.registry.hub_info import read_hub_info
from flotil.fleet.registry.kinds import ARGOCD, REGISTRATION_KINDS, RegistrationKind
from flotil.fleet.registry.member import ClusterId, Member
from flotil.fleet.registry.registrations import (
    Registration,
    build_members,
    credentials_secret,
    index_by_cluster_id,
)
from flotil.kube import NAMESPACES, SECRETS, ApiError, Client, Config, CredentialError, Resource
from flotil.manifests import Json
from flotil.util.tasks import gather


async def hub_identity(client: Client) -> str:
    """Return the UID of kube-system, which is the same for every user and never changes."""
    try:
        found = await client.get(NAMESPACES, "", "kube-system", metadata_only=True)
    except ApiError as error:
        raise ClusterError(
            f"{client.name}: cannot identify the hub: {error.message}",
            remedy="A hub is known by the UID of its Namespace kube-system. You need `get` on it.",
            retryable=error.retryable,
        ) from error
    if found is None:
        raise ClusterError(f"{client.name}: cannot identify the hub: it has no kube-system")
    return str(found["metadata"]["uid"])


class HubRegistry(FleetRegistry):
    def __init__(
        self, access: HubAccess, namespace: str | None, fleet_file: HubFleetFile | None = None
    ) -> None:
        if namespace is not None:
            check_namespace(namespace)
        super().__init__(user_is_given=bool(access.as_user))
        self._access, self._fleet_file = access, fleet_file
        self.namespace = namespace or ""
        self._resources: dict[str, Resource] = {}
        self._registered: dict[ClusterId, Registration] = {}
        self._secrets: dict[tuple[str, str], Json | FlotilError | None] = {}

    async def open(self) -> Sequence[Member]:
        self.client = client = Client(self._access.hub)
        discovery = await client.discover()
        served = {kind: found for kind in REGISTRATION_KINDS if (found := kind.find(discovery))}
        self._resources = {kind.type: resource for kind, resource in served.items()}
        listed = await gather(self._list(client, kind) for kind in served)
        self.identity = f"hub:{await hub_identity(client)}"
        self.info = await read_hub_info(client)
        self._registered = index_by_cluster_id(each for some in listed for each in some)
        wanted = {key for each in self._registered.values() if (key := credentials_secret(each))}
        # A registration that is a Secret may hold its own kubeconfig.
        known = {e.key[1:]: e.object for e in self._registered.values() if e.type == ARGOCD}
        self._secrets.update(known)
        await gather(self._fetch_secret(client, key) for key in wanted - known.keys())
        members = build_members(self._registered.values(), self._secret, self._access)
        if self._fleet_file:
            self.additions = self._fleet_file.match(members)
        return [self.additions.add_to(member) for member in members]

    async def close(self) -> None:
        client, self.client = self.client, None
        if client is not None:
            await client.close()

    async def refresh(self, member: Member) -> Member | None:
        """Read the registration again. The name is kept, as it depends on the other members."""
        assert self.client is not None
        kind, namespace, name = self._registered[member.id].key
        found = await self.client.get(self._resources[kind], namespace, name)
        if found is None or not _is_registration(kind, found):
            return None
        self._registered[member.id] = registration = Registration(kind, found)
        if key := credentials_secret(registration):
            await self._fetch_secret(self.client, key)
        fresh = next(iter(build_members([registration], self._secret, self._access)), None)
        if fresh is None:
            return None

        def load(target: str | None) -> Config:
            if target is None:
                return replace(fresh._load(None), name=member.name)
            return member._load(target)

        return self.additions.add_to(replace(fresh, id=member.id, name=member.name, _load=load))

    async def _list(self, client: Client, kind: RegistrationKind) -> list[Registration]:
        resource = self._resources[kind.type]
        try:
            listing = await client.list(resource, self.namespace, labels=kind.labels)
        except ApiError as error:
            narrow = Suggestion("If your rights are in one namespace, add --hub-namespace.")
            raise ClusterError(
                f"{client.name}: cannot list the hub's {kind.type} clusters: {error.message}",
                remedy=narrow if error.status == 403 and not self.namespace else "",
                retryable=error.retryable,
            ) from error
        return [Registration(kind.type, item) for item in listing.items]

    async def _fetch_secret(self, client: Client, key: tuple[str, str]) -> None:
        try:
            self._secrets[key] = await client.get(SECRETS, *key)
        except (ApiError, InputError) as error:
            self._secrets[key] = error

    def _secret(self, namespace: str, name: str) -> Json | None:
        found = self._secrets.get((namespace, name))
        if isinstance(found, FlotilError):
            raise CredentialError(
                f"cannot read Secret {namespace}/{name} on the hub: {found.message}",
                retryable=found.retryable,
            )
        return found


def _is_registration(kind: str, found: Json) -> bool:
    return any(each.type == kind and each.selects(found) for each in REGISTRATION_KINDS)
