"""Read a bundle's records, and the manifests that are stored for one of them."""

import dataclasses
import zlib
from datetime import UTC, datetime

from msgspec.structs import replace

from flotil.engine.context import RunContext
from flotil.engine.history import ledger, snapshot
from flotil.engine.history.archive import Archive, ArchiveError
from flotil.engine.history.records import History, HistoryRecord
from flotil.engine.inventory.record import Inventory
from flotil.engine.model.errors import RollbackError
from flotil.engine.model.rendered import Release, Rendered
from flotil.kube import ApiError, lock
from flotil.manifests import maps
from flotil.sources.model import ReleaseState


def records_of(inventory: Inventory) -> tuple[HistoryRecord, ...]:
    """Return the records, newest first. A run that no longer renews its lock was interrupted."""
    records = History.of(inventory).records[::-1]
    if records and records[0].outcome == "running" and not _is_held(inventory):
        return replace(records[0], outcome="interrupted"), *records[1:]
    return records


def has_failure(inventory: Inventory) -> bool:
    """Whether the last run, apart from rollbacks, failed or was interrupted."""
    last = next((each for each in records_of(inventory) if each.action != "rollback"), None)
    return bool(inventory.unfinished) or (last is not None and last.outcome != "succeeded")


async def read_stored(run: RunContext, number: int, digest: str | None) -> Rendered:
    inventory = await run.store.read()
    history = History.of(inventory)
    record = next((each for each in history.records if each.number == number), None)
    if record is None:
        message = f"the history of bundle {run.bundle_id} has no number {number}"
        raise RollbackError(run.cluster, message)
    try:
        if not record.stored:
            raise ArchiveError(why_not_stored(record, history))
        if digest not in (None, record.digest):
            raise ArchiveError("are not the ones that were stored")
        compressed = await Archive(run.client, run.bundle_id).read(record.digest)
        try:
            rendered = snapshot.decode(compressed, run.request.spec)
        except (EOFError, OSError, ValueError, zlib.error):
            raise ArchiveError("are damaged, or need a later flotil") from None
    except (ArchiveError, ApiError) as error:
        problem = f"cannot be read: {error.message}" if isinstance(error, ApiError) else error
        retryable = isinstance(error, ApiError) and error.retryable
        message = f"the manifests of number {number} (revision {record.revision}) {problem}"
        remedy = "" if isinstance(error, ApiError) else "Apply that revision from its sources."
        raise RollbackError(run.cluster, message, remedy=remedy, retryable=retryable) from None
    run.masker.add(rendered.secrets)
    spec, releases, last = rendered.spec, rendered.releases, ledger.current(history)
    if spec and inventory.orphans:  # Going back must not make a later destroy delete more.
        spec = replace(spec, deletion_policy="orphan")
    if last and last.content == record.content:
        releases = tuple(_as_installed(each, inventory) for each in releases)
    return dataclasses.replace(
        rendered,
        revision=record.revision,
        sources=record.sources,
        commit=record.commit,
        dirty=record.dirty,
        spec=spec,
        releases=releases,
    )


def why_not_stored(record: HistoryRecord, history: History) -> str:
    """Complete "its manifests ..." for a record that has none stored."""
    if record.unstored:
        return f"could not be stored: {record.unstored}"
    if not history.limit:
        return "are not stored, as revisionHistoryLimit is 0"
    if record.wrote and record.content and record.outcome in ("succeeded", "failed"):
        return "are no longer stored"
    return "were never stored"


def _as_installed(release: Release, inventory: Inventory) -> Release:
    """Content is stored once, so its release may have had another number then."""
    found = inventory.releases.get(release.id.key)
    state = ReleaseState(found.revision, found.upgrade) if found else release.state
    return dataclasses.replace(release, state=state)


def _is_held(inventory: Inventory) -> bool:
    """This compares two clocks, which is safe because it decides only what is shown."""
    times = [each["time"] for each in maps(inventory.meta, "managedFields") if "time" in each]
    if inventory.lock is None or not times:
        return inventory.lock is not None
    return (datetime.now(UTC) - datetime.fromisoformat(max(times))).total_seconds() < lock.EXPIRY
