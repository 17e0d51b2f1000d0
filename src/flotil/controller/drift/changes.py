"""Classify a change to an object from its metadata alone.

The class only decides how soon to check. The engine decides whether there is drift.
"""

from enum import IntEnum
from typing import NamedTuple

import msgspec

from flotil.engine import InventoryEntry
from flotil.manifests import Json, maps

NEWEST = 2**63
"""Stands for a resourceVersion that is not known, and may be later than any other."""


class MetadataChange(IntEnum):
    """The classes of change, in rising order of urgency."""

    STATUS = 1
    """Only the status was written, so only the object's health can have changed."""
    UNVERIFIED = 2
    """The object changed while it was not watched, and probably only in its status."""
    TOUCHED = 3
    """Another writer changed the object, but took none of the fields that flotil manages."""
    EDITED = 4
    """The object was deleted or recreated, or the set of fields that flotil manages changed."""


class MetadataDigest(NamedTuple):
    """Hashes of metadata, which save memory and cannot leak a Secret's annotations."""

    version: int
    ours: int
    rest: int
    generation: int
    has_other_writers: bool
    edited: int
    """The last version at which more than the status may have changed."""


def is_applied_by_flotil(meta: Json) -> bool:
    return any(_is_ours(entry) and entry.get("operation") == "Apply" for entry in _managers(meta))


def _managers(meta: Json) -> list[Json]:
    return maps(meta, "managedFields")


def _is_ours(entry: Json) -> bool:
    return bool(entry.get("manager", "").startswith("flotil"))


def digest_metadata(meta: Json, before: MetadataDigest | None = None) -> MetadataDigest:
    """`before` is the digest of the object's previous version, if that was seen."""
    ours, others = [], []
    for entry in _managers(meta):
        if _is_ours(entry):
            ours.append(entry.get("fieldsV1"))
        elif entry.get("subresource") != "status":
            others.append(entry)
    rest = [others, *map(meta.get, ("generation", "labels", "annotations"))]
    after = MetadataDigest(
        version := int(meta["resourceVersion"]),
        hash(msgspec.json.encode([meta["uid"], "deletionTimestamp" in meta, ours])),
        hash(msgspec.json.encode(rest)),
        meta.get("generation", 0),
        bool(others),
        edited=version,
    )
    if before and classify_change(before, after, meta) in (None, MetadataChange.STATUS):
        return after._replace(edited=before.edited)
    return after


def classify_change(
    before: MetadataDigest | None, after: MetadataDigest | None, meta: Json
) -> MetadataChange | None:
    """Classify the change between two digests. None stands for an absent object."""
    if (before and before.version) == (after and after.version):
        return None
    if before is None or after is None or before.ours != after.ours:
        return MetadataChange.EDITED
    # Without a generation, adding or moving a list item changes only the resourceVersion.
    has_status = "generation" in meta or any(
        entry.get("subresource") == "status" for entry in _managers(meta)
    )
    only_status = has_status and before.rest == after.rest
    return MetadataChange.STATUS if only_status else MetadataChange.TOUCHED


def classify_first_observation(
    entry: InventoryEntry, live: MetadataDigest | None
) -> MetadataChange | None:
    """Classify what may have happened between the last run and the start of the watch."""
    if live is None:
        return None if entry.outcome else MetadataChange.EDITED  # A Job that has run may expire.
    if str(live.version) == entry.resource_version:
        return None
    if not is_newer(entry, live.edited):
        return MetadataChange.STATUS
    # An autoscaled object records no version, so it always seems to have changed.
    is_same = 0 < entry.generation == live.generation and not live.has_other_writers
    is_likely = entry.resource_version and not is_same
    return MetadataChange.TOUCHED if is_likely else MetadataChange.UNVERIFIED


def is_newer(entry: InventoryEntry | None, version: int) -> bool:
    """Whether a version is later than the one that the last run wrote or verified."""
    return entry is not None and version > int(entry.resource_version or 0)
