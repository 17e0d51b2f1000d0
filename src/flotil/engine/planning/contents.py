"""Find what else would be lost if an object were deleted.

Whatever cannot be read counts as being at risk. Answers are cached, so make a new Inspector
for each moment at which they matter.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Container
from typing import Any, NamedTuple, TypeVar

from flotil.engine.rules import kinds
from flotil.engine.rules.marks import OWNER_PREFIX, labels_of
from flotil.engine.rules.policy import protection
from flotil.engine.runtime.inventory import PART_OF_INVENTORY
from flotil.engine.runtime.run import Run
from flotil.engine.runtime.tasks import each
from flotil.kube import ApiError, Discovery, Resource
from flotil.manifests import Json, ObjectRef, dig, maps
from flotil.readiness import is_builtin

_T = TypeVar("_T")

CONTAINERS = (kinds.NAMESPACE, kinds.CRD)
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


class Occupant(NamedTuple):
    ref: ObjectRef
    meta: Json


def is_data(ref: ObjectRef, meta: Json) -> bool:
    """Whether the object stands for something that cannot be made again from its manifest."""
    return _is_data_kind(ref.group_kind) or (
        ref.group_kind in (kinds.SECRET, kinds.CONFIG_MAP)
        and "cluster.x-k8s.io/cluster-name" in labels_of(meta)
    )


def _is_data_kind(group_kind: tuple[str, str]) -> bool:
    return group_kind in _DATA_KINDS or f".{group_kind[0]}".endswith(".cluster.x-k8s.io")


def _ref(resource: Resource, meta: Json) -> ObjectRef:
    return ObjectRef(resource.group, resource.kind, meta.get("namespace", ""), meta["name"])


def is_system(ref: ObjectRef) -> bool:
    """Whether Kubernetes puts this very object in every namespace."""
    return (ref.group_kind, ref.name) in _SYSTEM_OBJECTS


class Inspector:
    """`going` holds the UIDs that this run deletes, and `leaving` its APIServices, by cluster."""

    def __init__(
        self, run: Run, going: Collection[str], leaving: Container[tuple[str, str]]
    ) -> None:
        self._run = run
        self._going = going
        self._leaving = leaving
        self._answers: dict[object, Any] = {}
        self._asking: dict[object, asyncio.Lock] = {}

    async def data_under(self, ref: ObjectRef, resource: Resource, meta: Json) -> str | None:
        """Data that the garbage collector would delete along with the object."""
        if ref.group_kind == kinds.STATEFUL_SET:
            # Its controller may not have linked the claims to it yet.
            spec = dig(await self._get(resource, ref.namespace, ref.name, whole=True), "spec")
            policy = dig(spec, "persistentVolumeClaimRetentionPolicy", "whenDeleted")
            if policy == "Delete" and maps(spec, "volumeClaimTemplates"):
                return "its volume claims"
        owned, gap = await self._once(ref.namespace, lambda: self._owned_data(ref.namespace))
        for item in sorted(owned.get(meta["uid"], ()), key=lambda r: r.group_kind in CONTAINERS):
            if item.group_kind not in CONTAINERS:
                return str(item)
            after = Inspector(self._run, {*self._going, meta["uid"]}, self._leaving)
            if found := await after.occupants(item):
                return f"{item}, which holds {found[0].ref},"
        # Built-in kinds own claims in known ways; an operator's resource may own anything.
        if gap and not is_builtin(ref.group):
            raise UnknownError(gap)
        return None

    async def occupants(self, ref: ObjectRef, *, partly: bool = False) -> list[Occupant]:
        """What a Namespace or CRD holds that is protected, is data or is others'.

        With `partly`, what cannot be read is passed over instead of raising UnknownError.
        """
        unreadable = contextlib.suppress(*([UnknownError] if partly else []))
        found: list[Occupant] = []
        namespace = ref.name if ref.group_kind == kinds.NAMESPACE else ""

        async def search(resource: Resource) -> None:
            with unreadable:
                for meta in await self._list(resource, namespace):
                    item = Occupant(_ref(resource, meta), meta)
                    if meta["uid"] not in self._going and (
                        protection(meta) or is_data(*item) or await self._is_others(*item)
                    ):
                        found.append(item)

        with unreadable:
            listing = self._kinds_in_namespaces(partly) if namespace else self._kind_of(ref)
            await each(await listing, search, self._run.concurrency)
        return sorted(found, key=lambda item: item.ref)

    async def _kinds_in_namespaces(self, partly: bool) -> list[Resource]:
        discovery = await self._discovery()
        for group, version in discovery.broken:
            if not partly and not self._is_leaving(group, version):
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

    async def _owned_data(self, namespace: str) -> tuple[dict[str, set[ObjectRef]], str]:
        """By UID, the data, Namespaces and CRDs that an object owns, however indirectly.

        With that comes what could not be read, if anything.
        """
        owned: dict[str, set[ObjectRef]] = defaultdict(set)
        gap = ""

        async def climb(meta: Json, item: ObjectRef) -> None:
            for reference in maps(meta, "ownerReferences"):
                if item not in owned[reference["uid"]]:
                    owned[reference["uid"]].add(item)
                    await climb(await self._owner(reference, meta) or {}, item)

        async def search(resource: Resource) -> None:
            nonlocal gap
            try:
                found = await self._list(resource, namespace)
            except UnknownError as error:
                # Most users may not read Cluster API's kinds, and must still be able to prune.
                gap = str(error) if is_builtin(resource.group) else gap
                return
            for meta in found:
                try:
                    await climb(meta, _ref(resource, meta))
                except UnknownError as error:
                    gap = str(error)

        # Only a cluster-wide object can own another.
        resources = [
            resource
            for resource in (await self._discovery()).resources()
            if (resource.namespaced or not namespace)
            and (_is_data_kind(key := (resource.group, resource.kind)) or key in CONTAINERS)
        ]
        await each(resources, search, self._run.concurrency)
        return owned, gap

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
            raise UnknownError(
                f"{resource.plural} cannot be listed: {error.reason or error.status}"
            ) from None
        return [item["metadata"] for item in listing.items]

    async def _get(
        self, resource: Resource, namespace: str, name: str, *, whole: bool = False
    ) -> Json | None:
        try:
            return await self._run.client.get(resource, namespace, name, metadata_only=not whole)
        except ApiError as error:
            raise UnknownError(
                f"{resource.kind} {name} cannot be read: {error.reason or error.status}"
            ) from None

    async def _once(self, key: object, ask: Callable[[], Awaitable[_T]]) -> _T:
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key not in self._answers:
                self._answers[key] = await ask()
        answer: _T = self._answers[key]
        return answer
