"""Read a bundle's records, and the manifests that are stored for one of them."""

from datetime import UTC, datetime

from msgspec.structs import replace

from flotil.engine.history.records import History, HistoryRecord
from flotil.engine.inventory.record import Inventory
from flotil.kube import lock
from flotil.manifests import maps


def records_of(inventory: Inventory) -> tuple[HistoryRecord, ...]:
    """Return the records, newest first. A run that no longer renews its lock was interrupted."""
    records = History.of(inventory).records[::-1]
    if records and records[0].outcome == "running" and not _is_held(inventory):
        return replace(records[0], outcome="interrupted"), *records[1:]
    return records


def _is_held(inventory: Inventory) -> bool:
    """This compares two clocks, which is safe because it decides only what is shown."""
    times = [each["time"] for each in maps(inventory.meta, "managedFields") if "time" in each]
    if inventory.lock is None or not times:
        return inventory.lock is not None
    return (datetime.now(UTC) - datetime.fromisoformat(max(times))).total_seconds() < lock.EXPIRY
