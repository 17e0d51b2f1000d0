"""Transfer the inventories of the bundles whose objects move.

The source's inventory is fenced: the move becomes its driver, so every apply, prune or destroy
there is refused until someone takes it over. The target's inventory lists the copies by their UIDs,
and takes the history with its stored manifests.
"""

import contextlib
from collections.abc import Callable
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from flotil import engine
from flotil.engine import (
    BundleId,
    ContendedError,
    Entries,
    Inventory,
    InventoryEntry,
    InventoryStore,
    StoredManifests,
    owners_of,
)
from flotil.kube import ApiError, read_when_unlocked
from flotil.lifecycle import capi
from flotil.lifecycle.cluster_client import ClusterClient, ObjectMap, StaleObjectError
from flotil.lifecycle.model import MoveError
from flotil.lifecycle.move import transform
from flotil.lifecycle.move.record import MoveRecord
from flotil.manifests import Json, ObjectRef, kinds

_FENCE = "moved"
_ARRIVED = "arrivedBy"
_Update: TypeAlias = tuple[Entries, Json] | None


class SavedBundle(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What a cluster keeps of a bundle beside its objects. A backup stores it in this form."""

    header: Json
    entries: list[InventoryEntry]
    manifests: StoredManifests = msgspec.field(default_factory=StoredManifests)
    hooks: Json | None = None
    """The hooks' Secret."""

    @property
    def bundle_id(self) -> BundleId:
        return BundleId(self.header["bundle"], self.header["namespace"])


async def find_bundles(
    source: ClusterClient, target: ClusterClient, moving: ObjectMap, record: MoveRecord
) -> list[MoveError]:
    """Add the objects' bundles and their drivers to the record, and return what is in the way."""
    problems = []
    for bundle_id in _bundles_of(moving):
        inventory = await InventoryStore(source.client, bundle_id).read()
        if inventory.entries.keys().isdisjoint(moving):
            continue
        record.bundles.append((bundle_id.namespace, bundle_id.name))
        driver = _original_driver(inventory.driver.record)
        if driver.get("hub") == source.id:
            kind = driver.get("of", "Bundle")
            ref = ObjectRef(capi.BUNDLE[0], kind, driver["namespace"], driver["name"])
            record.suspended += await source.get_all([ref])
        if _is_split(inventory.entries, set(moving)):
            record.warnings.append(
                f"bundle {bundle_id} also declares a Cluster or host that stays. Split its "
                "manifests, then run `flotil apply --take-over` for each half: "
                "until then both sides refuse it"
            )
        else:
            record.warnings.append(
                f"bundle {bundle_id} goes along: apply it to {target.name} from now on, "
                f"since {source.name} will refuse it"
            )
        there = await InventoryStore(target.client, bundle_id).read()
        if there.meta and there.driver.record["kind"] != _FENCE:
            message = f"a bundle {bundle_id} exists already, and would prune what arrives"
            remedy = "Release the objects from the source's bundle first."
            problems.append(target.error(message, remedy=remedy))
    return problems


async def set_fence(source: ClusterClient, record: MoveRecord, *, fenced: bool) -> None:
    """Make the move the driver of its bundles on the source, or restore their drivers."""

    def change(inventory: Inventory) -> _Update:
        driver = inventory.driver.record
        if inventory.meta is None or (driver.get("move") == record.id) == fenced:
            return None
        driver = _fence_driver(record, driver) if fenced else driver["was"]
        return inventory.entries, inventory.header | {"driver": driver}

    for bundle_id in record.bundle_ids:
        await _update_inventory(source, bundle_id, change)


async def transfer(
    source: ClusterClient,
    target: ClusterClient,
    record: MoveRecord,
    copies: ObjectMap,
    bundle_id: BundleId,
) -> None:
    """Move one bundle's entries for the moved objects to its inventory on the target."""
    moved = {item.ref for item in record.objects if not item.stays}
    old = await InventoryStore(source.client, bundle_id).read()
    if moved.isdisjoint(old.entries):
        return
    saved = await _save(source, bundle_id, old, moved)
    await _arrive(target, record, copies, saved, source.id)

    def leave(inventory: Inventory) -> _Update:
        rest = {ref: entry for ref, entry in inventory.entries.items() if ref not in moved}
        header = engine.without_manifests(inventory.header, f"they went to {record.target.name}")
        return None if rest == inventory.entries else (rest, header)

    try:
        source.operation.check_locks()
        await engine.remove_manifests(source.client, bundle_id, old.header)
    except ApiError as error:
        if error.status != 403:
            raise
        record.warnings.append(f"the history of bundle {bundle_id} stays: {error.message}")
    await _update_inventory(source, bundle_id, leave)


async def save_histories(
    source: ClusterClient, record: MoveRecord, objects: ObjectMap
) -> list[SavedBundle]:
    """Read for a backup the bundles that have manifests to roll back to."""
    moved, found = {item.ref for item in record.objects if not item.stays}, []
    for bundle_id in _bundles_of(objects):
        old = await InventoryStore(source.client, bundle_id).read()
        if not moved.isdisjoint(old.entries) and any(r.stored for r in engine.records_of(old)):
            found.append(await _save(source, bundle_id, old, moved))
    return [each for each in found if each.manifests.revisions]


async def restore_history(
    target: ClusterClient, record: MoveRecord, copies: ObjectMap, saved: SavedBundle, source_id: str
) -> None:
    """Give the target a saved bundle's inventory and history, unless it has its own."""
    if (await InventoryStore(target.client, saved.bundle_id).read()).meta is None:
        await _arrive(target, record, copies, saved, source_id)


async def _save(
    source: ClusterClient, bundle_id: BundleId, old: Inventory, moved: set[ObjectRef]
) -> SavedBundle:
    saved = SavedBundle(header=old.header, entries=list(old.entries.values()))
    if _is_split(old.entries, moved):
        # On either side, its old manifests would make a second copy of a live cluster.
        saved.header = engine.without_manifests(old.header, "a move has divided the bundle")
    saved.manifests = await engine.export_manifests(source.client, bundle_id, saved.header)
    if any(entry.has_delete_patch for entry in saved.entries):
        name = f"{bundle_id.inventory}-hooks"
        saved.hooks = await source.get(ObjectRef(*kinds.SECRET, bundle_id.namespace, name))
    return saved


async def _arrive(
    target: ClusterClient, record: MoveRecord, copies: ObjectMap, saved: SavedBundle, source_id: str
) -> None:
    bundle_id, entries = saved.bundle_id, {entry.ref: entry for entry in saved.entries}
    if (await InventoryStore(target.client, bundle_id).read()).header.get(_ARRIVED) == record.id:
        return
    driver = _original_driver(Inventory(header=saved.header).driver.record)
    if driver.get("hub") == source_id:
        driver = {**driver, "hub": target.id}
    if _is_split(entries, {item.ref for item in record.objects if not item.stays}):
        driver = _fence_driver(record, driver)
    arriving = {
        ref: replace(entry, uid=copies[ref]["metadata"]["uid"], resource_version="", generation=0)
        for ref, entry in entries.items()
        if ref in copies and bundle_id.has_owner_label(copies[ref]["metadata"])
    }
    await target.ensure_namespace(bundle_id.namespace)
    if saved.hooks and any(entry.has_delete_patch for entry in arriving.values()):
        with contextlib.suppress(StaleObjectError):
            await target.create(transform.build_copy(saved.hooks, record.id, {}, paused=False))
    target.operation.check_locks()
    header = await engine.import_manifests(target.client, bundle_id, saved.header, saved.manifests)

    def arrive(inventory: Inventory) -> _Update:
        if inventory.header.get(_ARRIVED) == record.id:
            return None
        return inventory.entries | arriving, header | {"driver": driver, _ARRIVED: record.id}

    await _update_inventory(target, bundle_id, arrive)


def _bundles_of(objects: ObjectMap) -> list[BundleId]:
    marks = {mark for obj in objects.values() for mark in owners_of(obj["metadata"]).values()}
    names = sorted({(mark.namespace, mark.bundle) for mark in marks if mark.bundle})
    return [BundleId(name, namespace) for namespace, name in names]


async def _update_inventory(
    side: ClusterClient, bundle_id: BundleId, change: Callable[[Inventory], _Update]
) -> None:
    store = InventoryStore(side.client, bundle_id)
    while True:
        inventory = await read_when_unlocked(
            store,
            lambda holder: side.operation.say(f"waiting for bundle {bundle_id}, held by {holder}"),
        )
        if (changed := change(inventory)) is None:
            return
        side.operation.check_locks()
        with contextlib.suppress(ContendedError):
            await store.write(inventory, *changed, None)
            return


def _fence_driver(record: MoveRecord, driver: Json) -> Json:
    return {"kind": _FENCE, "move": record.id, "to": record.target.name, "was": driver}


def _original_driver(driver: Json) -> Json:
    return _original_driver(driver["was"]) if driver["kind"] == _FENCE else driver


def _is_split(entries: Entries, moved: set[ObjectRef]) -> bool:
    """Whether applying the bundle on the target would make a second copy of a live cluster."""
    return any(ref.group_kind in capi.EXCLUSIVE_KINDS for ref in entries.keys() - moved)
