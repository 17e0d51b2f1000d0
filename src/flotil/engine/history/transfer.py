"""Take a bundle's stored manifests to another cluster, as a move or a backup does."""

import msgspec
from msgspec.structs import replace

from flotil.engine.history.archive import Archive, ArchiveError, Sealed
from flotil.engine.history.keys import MissingKeyError
from flotil.engine.history.records import History
from flotil.engine.history.storing import why_unstored
from flotil.engine.inventory.record import Inventory
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import ApiError, Client
from flotil.manifests import Json


class StoredManifests(msgspec.Struct, kw_only=True):
    """All that a history keeps in Secrets. With its keys, it is as secret as the objects are."""

    revisions: list[Sealed] = []
    keys: dict[str, bytes] = {}

    def check(self) -> None:
        """Raise ValueError if a revision's index is damaged, or names a key that is not here."""
        if not all(self.keys.get(key) for each in self.revisions for key in each.keys):
            raise ValueError("a key is missing")

    def __repr__(self) -> str:
        return f"<StoredManifests of {len(self.revisions)} revisions>"


async def export_manifests(client: Client, bundle_id: BundleId, header: Json) -> StoredManifests:
    """Read the revisions that the inventory's header names, except those that cannot be read."""
    archive, found = Archive(client, bundle_id), StoredManifests()
    for digest in sorted({each.digest for each in _history(header).records} - {""}):
        try:
            sealed = await archive.read_sealed(digest)
            await archive.keys.read(sealed.keys)
        except (ArchiveError, MissingKeyError):
            continue
        except ApiError as error:
            if error.status != 403:
                raise
            continue
        found.keys |= {each: await archive.keys.read([each]) for each in sealed.keys}
        found.revisions.append(sealed)
    return found


async def import_manifests(
    client: Client, bundle_id: BundleId, header: Json, manifests: StoredManifests
) -> Json:
    """Write the revisions, and return the header with a history that names only those."""
    archive, written, why = Archive(client, bundle_id), set(), "they were lost in a move"
    for sealed in manifests.revisions:
        try:
            for namespace in sealed.keys:
                await archive.keys.put(namespace, manifests.keys[namespace])
            await archive.write(sealed)
            written.add(sealed.digest)
        except ApiError as error:
            if error.status != 403:
                raise
            why = why_unstored(error)
    return without_manifests(header, why, but=written)


async def remove_manifests(client: Client, bundle_id: BundleId, header: Json) -> None:
    """Delete the stored manifests and their keys. Raises ApiError."""
    archive, history = Archive(client, bundle_id), _history(header)
    if history.secrets:
        await archive.look()
        await archive.prune(())
        await archive.keys.remove(history.keys)


def without_manifests(header: Json, why: str, but: set[str] | None = None) -> Json:
    """Return the header with a history that names no stored manifests, and says why."""
    history, kept = _history(header), {"", *(but or ())}
    records = (
        each if each.digest in kept else replace(each, digest="", unstored=why)
        for each in history.records
    )
    return replace(history, records=tuple(records)).in_header(header)


def _history(header: Json) -> History:
    return History.of(Inventory(header=header))
