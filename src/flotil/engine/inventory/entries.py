"""What the inventory records of one object, and its stored form.

An entry holds no manifest and nothing derived from a Secret's values. Keys that this release
does not know are carried through every rewrite.
"""

import gzip
import re
from collections.abc import Iterable
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from flotil.kube import decode_payload
from flotil.manifests import Json, ObjectRef
from flotil.manifests.kinds import CRD

_CRDS_FILE = re.compile(r"/crds/.+\.(?:ya?ml|json)\Z", re.IGNORECASE)


class InventoryEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """One object that a bundle owns. docs/internals/stored-formats.md describes each field."""

    ref: ObjectRef
    version: str
    plural: str
    source: str = ""
    policy: str = "manage"
    needs: tuple[ObjectRef, ...] = ()
    wave: int = 0
    hook: bool = False
    has_delete_patch: bool = msgspec.field(default=False, name="hooks")
    adopted: bool = False
    borrowed: bool = False
    received: bool = False
    undeclared: bool = False
    from_crds: bool | None = None
    uid: str = ""
    digest: str = ""
    resource_version: str = ""
    generation: int = 0
    fields: str = ""
    replicas: bool = False
    outcome: str = ""
    revision: str = ""
    secret_paths: tuple[tuple[str, ...], ...] | None = None
    unknown: Json = {}

    @property
    def is_chart_crd(self) -> bool:
        """Whether the object is a CRD from a chart's `crds/`, which Helm would never delete."""
        if self.from_crds is not None or self.ref.group_kind != CRD:
            return bool(self.from_crds)
        # An entry stored without this field has only its source, which names the chart's file.
        return bool(_CRDS_FILE.search(self.source)) and "/templates/" not in self.source

    def essentials(self) -> "InventoryEntry":
        """Return the entry without the fields that only inform or save work."""
        return replace(
            self,
            source="",
            from_crds=self.is_chart_crd,
            revision="",
            secret_paths=self.secret_paths or None,
            resource_version="",
            generation=0,
            fields="",
            replicas=False,
            outcome="failed" if self.outcome == "failed" else "",
        )


Entries: TypeAlias = dict[ObjectRef, InventoryEntry]

_KNOWN = frozenset(InventoryEntry.__struct_encode_fields__) - {"unknown"}


def encode(entries: Iterable[InventoryEntry]) -> bytes:
    rows = msgspec.to_builtins(sorted(entries, key=lambda entry: entry.ref))
    for row in rows:
        row.update(row.pop("unknown", {}))
    return gzip.compress(msgspec.json.encode(rows), compresslevel=6, mtime=0)


def decode(data: bytes) -> Entries:
    """Decode stored entries. Damaged data raises the errors of gzip and msgspec."""
    rows = msgspec.convert(decode_payload(data), list[Json])
    for row in rows:
        row["unknown"] = {key: row.pop(key) for key in row.keys() - _KNOWN}
    return {entry.ref: entry for entry in msgspec.convert(rows, list[InventoryEntry])}


def differ(old: Entries, new: Entries) -> bool:
    """Whether the difference is worth a write to the inventory."""
    return old.keys() != new.keys() or any(
        entry.essentials() != old[ref].essentials() for ref, entry in new.items()
    )
