"""Find what else would be lost if an object were deleted.

Whatever cannot be read counts as being at risk. Answers are cached, so make a new Inspector
for each moment at which they matter.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container
from typing import Any, TypeVar

from flotil.engine import kinds
from flotil.engine.inventory import PART_OF_INVENTORY
from flotil.engine.marks import OWNER_PREFIX, labels_of
from flotil.engine.policy import protection
from flotil.engine.run import Run
from flotil.engine.tasks import each
from flotil.kube import ApiError, Discovery, Resource
from flotil.manifests import Json, ObjectRef, dig, maps
from flotil.readiness import is_builtin

_T = TypeVar("_T")

_CLAIMS = Resource("", "v1", kinds.CLAIM[1], "persistentvolumeclaims", True)
_DATA_KINDS = {kinds.CLAIM, ("", "PersistentVolume"), ("metal3.io", "BareMetalHost")}
_EVENTS = {("", "Event"), ("events.k8s.io", "Event")}
_SYSTEM_KINDS = {
    ("", "Endpoints"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("coordination.k8s.io", "Lease"),
}
_SYSTEM_OBJECTS = {(kinds.SERVICE_ACCOUNT, "default"), (kinds.CONFIG_MAP, "kube-root-ca.crt")}
_LONGEST_CHAIN = 20


class UnknownError(Exception):
    """Something could not be read. The text says what."""


def is_data(ref: ObjectRef, meta: Json) -> bool:
    """Whether the object stands for something that cannot be made again from its manifest."""
    return (
        ref.group_kind in _DATA_KINDS
        or f".{ref.group}".endswith(".cluster.x-k8s.io")
        or (
            ref.group_kind in (kinds.SECRET, kinds.CONFIG_MAP)
            and "cluster.x-k8s.io/cluster-name" in labels_of(meta)
        )
    )


def is_system(ref: ObjectRef) -> bool:
    """Whether Kubernetes puts this very object in every namespace."""
    return (ref.group_kind, ref.name) in _SYSTEM_OBJECTS


class Inspector:
    """`going` holds the UIDs that this run deletes, and `leaving` its APIServices, by cluster."""

    def __init__(
        self, run: Run, going: Container[str], leaving: Container[tuple[str, str]]
    ) -> None:
        self._run = run
        self._going = going
        self._leaving = leaving
        self._answers: dict[object, Any] = {}
        self._asking: dict[object, asyncio.Lock] = {}

    async def claim_under(self, ref: ObjectRef, resource: Resource, meta: Json) -> str | None:
        """A claim that the garbage collector would delete along with the object."""
        if ref.group_kind == kinds.STATEFUL_SET:
            # Its controller may not have linked the claims to it yet.
            spec = dig(await self._get(resource, ref.namespace, ref.name, whole=True), "spec")
            policy = dig(spec, "persistentVolumeClaimRetentionPolicy", "whenDeleted")
            if policy == "Delete" and maps(spec, "volumeClaimTemplates"):
                return "its volume claims"
        holders, gap = await self._once(ref.namespace, lambda: self._claim_holders(ref.namespace))
        # Built-in kinds own claims in known ways; an operator's resource may own anything.
        if gap and meta["uid"] not in holders and not is_builtin(ref.group):
            raise UnknownError(gap)
        return holders.get(meta["uid"])

    async def occupant(self, ref: ObjectRef, *, protected_only: bool) -> str | None:
        """An object in a Namespace, or of a CRD, that must not go with it."""
        found: list[str] = []
        namespace = ref.name if ref.group_kind == kinds.NAMESPACE else ""

        async def search(resource: Resource) -> None:
            for meta in await self._list(resource, namespace):
                item = ObjectRef(
                    resource.group, resource.kind, meta.get("namespace", ""), meta["name"]
                )
                if meta["uid"] in self._going:
                    continue
                if protected := protection(meta):
                    found.append(f"{item}, which is marked {protected}")
                elif not protected_only and (
                    is_data(item, meta) or await self._is_others(item, meta)
                ):
                    found.append(str(item))

        resources = await (self._kinds_in_namespaces() if namespace else self._kind_of(ref))
        await each(resources, search, self._run.concurrency)
        if len(found) > 1:
            return f"{min(found)} and {len(found) - 1} more"
        return found[0] if found else None

    async def _kinds_in_namespaces(self) -> list[Resource]:
        discovery = await self._discovery()
        for group, version in discovery.broken:
            if not self._is_leaving(group, version):
                raise UnknownError(f"the API {group}/{version} is unavailable")
        return [
            resource
            for resource in discovery.resources()
            if resource.namespaced
            and {"list", "delete"} <= resource.verbs
            and (resource.group, resource.kind) not in _EVENTS
            and not self._is_leaving(resource.group, resource.version)
        ]

    def _is_leaving(self, group: str, version: str) -> bool:
        return (self._run.cluster, f"{version}.{group}") in self._leaving

    async def _kind_of(self, crd: ObjectRef) -> list[Resource]:
        discovery = await self._discovery()
        served = [r for r in discovery.resources() if kinds.crd_ref(r.group, r.plural) == crd]
        if not served and (definitions := discovery.find(*kinds.CRD)):
            live = await self._get(definitions, "", crd.name, whole=True)
            conditions = maps(live, "status", "conditions")
            if any((c["type"], c["status"]) == ("Established", "True") for c in conditions):
                raise UnknownError("no version of it is served")
        return served

    async def _is_others(self, ref: ObjectRef, meta: Json) -> bool:
        labels = labels_of(meta)
        me = self._run.me
        inventory = ObjectRef(*kinds.CONFIG_MAP, me.namespace, me.inventory)
        if ref == inventory or labels.get(PART_OF_INVENTORY) == me.hash:
            return False
        if ref.group_kind in _SYSTEM_KINDS or is_system(ref):
            return any(key.startswith(OWNER_PREFIX) and key != self._run.me.key for key in labels)
        return not await self._is_doomed(meta, _LONGEST_CHAIN)

    async def _is_doomed(self, meta: Json, depth: int) -> bool:
        """Whether the garbage collector takes the object anyway, once ours are gone."""
        references = maps(meta, "ownerReferences")
        for reference in references:
            if reference["uid"] in self._going:
                continue
            owner = await self._owner(reference, meta)
            if owner is not None and not (depth and await self._is_doomed(owner, depth - 1)):
                return False
        return bool(references)

    async def _claim_holders(self, namespace: str) -> tuple[dict[str, str], str]:
        """The claims' owners and their owners, by UID; and what could not be read, if anything."""
        holders: dict[str, str] = {}
        gap = ""

        async def climb(meta: Json, claim: str) -> None:
            nonlocal gap
            for reference in maps(meta, "ownerReferences"):
                if reference["uid"] not in holders:
                    holders[reference["uid"]] = claim
                    try:
                        await climb(await self._owner(reference, meta) or {}, claim)
                    except UnknownError as error:
                        gap = str(error)

        try:
            claims = await self._list(_CLAIMS, namespace)
        except UnknownError as error:
            return {}, str(error)
        await each(
            claims,
            lambda meta: climb(meta, str(ObjectRef(*kinds.CLAIM, meta["namespace"], meta["name"]))),
            self._run.concurrency,
        )
        return holders, gap

    async def _owner(self, reference: Json, dependent: Json) -> Json | None:
        async def read() -> Json | None:
            group = reference["apiVersion"].rpartition("/")[0]
            resource = (await self._discovery()).find(group, reference["kind"])
            if resource is None:
                raise UnknownError(f"the kind {reference['kind']} is not served")
            namespace = dependent.get("namespace", "") if resource.namespaced else ""
            if resource.namespaced and not namespace:
                raise UnknownError(f"the owner of {dependent['name']} cannot be found")
            meta = dig(await self._get(resource, namespace, reference["name"]), "metadata")
            return meta if meta and meta["uid"] == reference["uid"] else None

        return await self._once(("owner", reference["uid"]), read)

    async def _discovery(self) -> Discovery:
        return await self._once(Discovery, self._run.client.discover)

    async def _list(self, resource: Resource, namespace: str) -> list[Json]:
        try:
            listing = await self._run.client.list(resource, namespace, metadata_only=True)
        except ApiError as error:
            raise UnknownError(f"{resource.plural} cannot be listed: {error.reason}") from None
        return [item["metadata"] for item in listing.items]

    async def _get(
        self, resource: Resource, namespace: str, name: str, *, whole: bool = False
    ) -> Json | None:
        try:
            return await self._run.client.get(resource, namespace, name, metadata_only=not whole)
        except ApiError as error:
            raise UnknownError(f"{resource.kind} {name} cannot be read: {error.reason}") from None

    async def _once(self, key: object, ask: Callable[[], Awaitable[_T]]) -> _T:
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key not in self._answers:
                self._answers[key] = await ask()
        answer: _T = self._answers[key]
        return answer
