"""Read the metadata of many objects in few requests."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from typing import TypeAlias

from flotil.engine.apply.desired import DesiredObject
from flotil.engine.context import RunContext
from flotil.engine.snapshot import ClusterSnapshot
from flotil.kube import ApiError, Resource
from flotil.manifests import Json, ObjectRef
from flotil.util.tasks import for_each
from flotil.util.text import join_first

# An absent object has no key. One that could not be read maps to the error, so that it is never
# mistaken for an absent one.
Observed: TypeAlias = dict[ObjectRef, Json | ApiError]

# Listing objects that are not ours can be costly, so a few are asked for by name instead.
_FEW = 16


async def observe(
    run: RunContext, snapshot: ClusterSnapshot, declared: Mapping[ObjectRef, DesiredObject]
) -> tuple[dict[ObjectRef, Resource], Observed]:
    """Read all objects that are listed or declared, and return the resources that serve them."""
    versions = {ref: entry.version for ref, entry in snapshot.entries.items()}
    return await _observe(run, snapshot, versions | _versions(declared))


async def observe_desired(
    run: RunContext, snapshot: ClusterSnapshot, declared: Mapping[ObjectRef, DesiredObject]
) -> Observed:
    """Read the metadata of the declared objects alone."""
    return (await _observe(run, snapshot, _versions(declared)))[1]


def _versions(declared: Mapping[ObjectRef, DesiredObject]) -> dict[ObjectRef, str]:
    return {ref: desired.resource.version for ref, desired in declared.items() if desired.resource}


async def _observe(
    run: RunContext, snapshot: ClusterSnapshot, versions: Mapping[ObjectRef, str]
) -> tuple[dict[ObjectRef, Resource], Observed]:
    served = {}
    for ref, version in versions.items():
        find = snapshot.discovery.find
        found = find(*ref.group_kind, version) or find(*ref.group_kind)
        # A CRD that was recreated with another scope has none of the old one's objects.
        if found is not None and found.namespaced == bool(ref.namespace):
            served[ref] = found
    labelled = {ref for ref, entry in snapshot.entries.items() if entry.uid and not entry.borrowed}
    is_new = snapshot.inventory_namespace is None and not snapshot.entries
    observed = await _read_metadata(
        run, served, labelled, run.bundle_id.namespace if is_new else None
    )
    await _assume_as_recorded(run, snapshot, observed)
    return served, observed


async def _assume_as_recorded(
    run: RunContext, snapshot: ClusterSnapshot, observed: Observed
) -> None:
    """Let a read-only preview go by the inventory for the objects that it may not read."""
    errors = {ref: found for ref, found in observed.items() if isinstance(found, ApiError)}
    unread = [ref for ref, error in errors.items() if await run.account.is_expected(error)]
    for ref in unread:
        del observed[ref]
        if (entry := snapshot.entries.get(ref)) and entry.uid:
            recorded = {"uid": entry.uid, "resourceVersion": entry.resource_version}
            observed[ref] = {"name": ref.name, **recorded, **run.bundle_id.owner_metadata}
    if unread:
        what = join_first(sorted({ref.kind for ref in unread}))
        run.account.warn(f"may not read {what} objects, so their values and drift are not compared")


async def _read_metadata(
    run: RunContext,
    wanted: Mapping[ObjectRef, Resource],
    labelled: Container[ObjectRef],
    absent_namespace: str | None,
) -> Observed:
    """Read by list where that saves requests. A list by our label should find the `labelled`."""
    observed: Observed = {}
    groups: dict[tuple[tuple[str, str], str], list[ObjectRef]] = defaultdict(list)
    for ref in wanted:
        groups[ref.group_kind, ref.namespace].append(ref)

    # One limit covers all kinds, because each request in flight may need a connection.
    slots = asyncio.Semaphore(run.concurrency)

    async def get(ref: ObjectRef) -> None:
        try:
            async with slots:
                obj = await run.client.get(wanted[ref], ref.namespace, ref.name, metadata_only=True)
        except ApiError as error:
            observed[ref] = error
        else:
            if obj is not None:
                observed[ref] = obj["metadata"]

    async def try_list(refs: list[ObjectRef], labels: str) -> bool:
        try:
            listing = await run.client.list(
                wanted[refs[0]], refs[0].namespace, labels=labels, metadata_only=True
            )
        except ApiError:
            return False  # A role may grant `get` by name and no `list`.
        found = {item["metadata"]["name"]: item["metadata"] for item in listing.items}
        observed.update({ref: found[ref.name] for ref in refs if ref.name in found})
        return True

    async def read(refs: list[ObjectRef]) -> None:
        if refs[0].namespace == absent_namespace:
            await get(refs[0])  # The namespace has no objects, but the kind may be forbidden.
            if refs[0] not in observed:
                return
        if len(refs) > 1 and 0 < sum(ref in labelled for ref in refs) >= len(refs) - _FEW:
            await try_list(refs, run.bundle_id.key)
        missing = [ref for ref in refs if ref not in observed]
        if len(missing) <= _FEW or not await try_list(missing, ""):
            await for_each(missing, get, run.concurrency)

    await for_each(groups.values(), read, run.concurrency)
    return observed


async def read_full_objects(
    run: RunContext, wanted: Mapping[ObjectRef, Resource]
) -> dict[ObjectRef, Json]:
    """Read our objects in full, but only where one list saves many requests."""
    found: dict[ObjectRef, Json] = {}
    counts = Counter((resource, ref.namespace) for ref, resource in wanted.items())

    async def read(where: tuple[Resource, str]) -> None:
        with contextlib.suppress(ApiError):
            listing = await run.client.list(*where, labels=run.bundle_id.key)
            found.update(
                (ref, obj) for obj in listing.items if (ref := ObjectRef.of(obj)) in wanted
            )

    await for_each(
        [where for where, count in counts.items() if count > _FEW], read, run.concurrency
    )
    return found
