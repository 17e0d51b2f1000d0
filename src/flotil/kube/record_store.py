"""Store a record of any size in one parent ConfigMap, with shards if it is large.

A record is a JSON header and a gzipped payload. Every change is one compare-and-swap on the parent.
Shards are written first, under new names, and never change, so a reader or a crash sees the old
record or the new one and never a mix.

Decoding is bounded, because anyone who can write to the namespace can write a record, and one
controller reads the records of every tenant.
"""

import asyncio
import base64
import gzip
import io
import secrets
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import msgspec

from flotil.errors import FlotilError
from flotil.kube.client import Client
from flotil.kube.errors import ApiError
from flotil.kube.records import delete_record
from flotil.kube.resource import CONFIG_MAPS
from flotil.kube.retry import is_conflict
from flotil.manifests import Json, dig, limits

LOCK_ANNOTATION = "flotil.dev/lock"
_WRITE_ANNOTATION = "flotil.dev/write"

# A ConfigMap may hold 1 MiB. Small parents keep lock renewals cheap for etcd.
INLINE_BYTES = 128 * 1024
SHARD_BYTES = 768 * 1024
_MAX_SHARDS = 64
_MAX_PAYLOAD_BYTES = 128 * limits.MIB  # Unzipped. That is some hundreds of thousands of entries.
_MAX_CONTAINERS = 3_000_000


class ContendedError(Exception):
    """Another writer changed the parent ConfigMap after it was read."""


@dataclass(slots=True)
class StoredRecord:
    """A record as last read or written. `meta` is the parent's metadata, or None if absent."""

    meta: Json | None = None
    header: Json = field(default_factory=dict)

    @property
    def lock(self) -> str | None:
        value: str | None = dig(self.meta, "annotations", LOCK_ANNOTATION)
        return value


RecordT = TypeVar("RecordT", bound=StoredRecord)


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordLayout:
    """The names and labels of one record's ConfigMaps."""

    namespace: str
    name: str
    format: int
    payload_key: str
    parent_labels: dict[str, str]
    shard_labels: dict[str, str]
    shard_selector: str


class RecordStore(ABC, Generic[RecordT]):
    """Reads and writes one record. A subclass decodes it and words the errors."""

    damaged = "is damaged"
    damaged_remedy = "Restore it from a backup."

    def __init__(self, client: Client, layout: RecordLayout) -> None:
        self.client, self.layout = client, layout

    @abstractmethod
    def empty(self) -> RecordT:
        """Return the value that stands for a record that does not exist."""

    @abstractmethod
    def decode(self, meta: Json, header: Json, payload: bytes) -> RecordT:
        """Build the record, or raise ValueError if it is damaged."""

    @abstractmethod
    def error(self, problem: str, remedy: str = "") -> FlotilError:
        """Build an error. `problem` continues a sentence that begins with the record's name."""

    def check_header(self, header: Json) -> None:
        """Reject a header before its shards are fetched."""
        if (found := header["format"]) > self.layout.format:
            problem = f"has format {found}, and this flotil reads up to {self.layout.format}"
            raise self.error(problem, "Upgrade flotil.")

    def request_error(self, verb: str, error: ApiError) -> FlotilError:
        return self.error(f"cannot be {verb}: {error.message}")

    async def read(self) -> RecordT:
        damaged_version = None
        while (parent := await self._get(self.layout.name)) is not None:
            try:
                return await self._load(parent)
            except (LookupError, TypeError, ValueError, OSError, EOFError, zlib.error):
                # A shard is also missing if a writer replaced it after we read the parent.
                if damaged_version == parent["metadata"]["resourceVersion"]:
                    raise self.error(self.damaged, self.damaged_remedy) from None
                damaged_version = parent["metadata"]["resourceVersion"]
        return self.empty()

    async def write_payload(
        self,
        base: RecordT,
        header: Json,
        payload: bytes,
        lock: str | None,
        annotations: Json | None = None,
        labels: Json | None = None,
    ) -> tuple[Json, Json]:
        """Replace `base` and set or clear the lock, atomically. Return the metadata and header."""
        sharded = len(payload) > INLINE_BYTES
        # List before the swap, because shards that a later writer creates are not ours to delete.
        stale = await self._list_shards() if sharded or base.header.get("shards") else []
        offsets = range(0, len(payload) if sharded else 0, SHARD_BYTES)
        chunks = (payload[at : at + SHARD_BYTES] for at in offsets)
        shards = [*await asyncio.gather(*map(self._create_shard, chunks))]
        header = {**header, "format": self.layout.format, "shards": shards}
        inline = None if sharded else base64.b64encode(payload).decode()
        meta = await self._swap(
            base,
            self.layout.parent_labels | (labels or {}),
            {**(annotations or {}), LOCK_ANNOTATION: lock},
            {
                "data": {"header": msgspec.json.encode(header).decode()},
                "binaryData": {self.layout.payload_key: inline},
            },
        )
        await self._delete_shards(stale)
        return meta, header

    async def set_lock(self, base: RecordT, lock: str | None) -> RecordT:
        return replace(base, meta=await self._swap(base, {}, {LOCK_ANNOTATION: lock}, {}))

    async def delete_all_shards(self) -> None:
        """Delete leftover shards. The caller holds the lock, and the parent names none."""
        await self._delete_shards(await self._list_shards())

    async def delete_parent(self, base: RecordT, *, even_if_changed: bool = False) -> None:
        assert base.meta is not None
        try:
            await delete_record(
                self.client, CONFIG_MAPS, base.meta, even_if_changed=even_if_changed
            )
        except ApiError as error:
            if is_conflict(error):
                raise ContendedError from None
            raise self.request_error("deleted", error) from None

    async def _load(self, parent: Json) -> RecordT:
        header = decode_header(parent["data"]["header"])
        self.check_header(header)
        shards = shards_of(header)
        parts = await asyncio.gather(*map(self._get, shards)) if shards else [parent]
        chunks = ((part or {})["binaryData"][self.layout.payload_key] for part in parts)
        return self.decode(parent["metadata"], header, b"".join(map(base64.b64decode, chunks)))

    async def _swap(self, base: RecordT, labels: Json, annotations: Json, content: Json) -> Json:
        where, name = (CONFIG_MAPS, self.layout.namespace), self.layout.name
        # The token distinguishes our own write, whose reply was lost, from another writer's.
        token = secrets.token_hex(8)
        meta: Json = {"labels": labels, "annotations": {**annotations, _WRITE_ANNOTATION: token}}
        try:
            if base.meta is None:
                meta["name"] = name
                body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, **content}
                reply = await self.client.create(*where, _without_nulls(body), metadata_only=True)
            else:
                meta["resourceVersion"] = base.meta["resourceVersion"]
                patch = {"metadata": meta, **content}
                reply = await self.client.patch(*where, name, patch, metadata_only=True)
        except ApiError as error:
            if not is_conflict(error) and (error.status != 404 or base.meta is None):
                raise self.request_error("written", error) from None
            reply = await self._get(name) or {}
            if dig(reply, "metadata", "annotations", _WRITE_ANNOTATION) != token:
                raise ContendedError from None
        written: Json = reply["metadata"]
        return written

    async def _get(self, name: str) -> Json | None:
        try:
            return await self.client.get(CONFIG_MAPS, self.layout.namespace, name)
        except ApiError as error:
            raise self.request_error("read", error) from None

    async def _create_shard(self, chunk: bytes) -> str:
        name = f"{self.layout.name}-{secrets.token_hex(6)}"
        body = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "labels": self.layout.shard_labels},
            "immutable": True,
            "binaryData": {self.layout.payload_key: base64.b64encode(chunk).decode()},
        }
        try:
            await self.client.create(CONFIG_MAPS, self.layout.namespace, body, metadata_only=True)
        except ApiError as error:
            if not is_conflict(error):  # The name is random, so a conflict is our own retry.
                raise self.request_error("written", error) from None
        return name

    async def _list_shards(self) -> list[Json]:
        namespace, labels = self.layout.namespace, self.layout.shard_selector
        try:
            found = await self.client.list(
                CONFIG_MAPS, namespace, labels=labels, metadata_only=True
            )
        except ApiError as error:
            raise self.request_error("read", error) from None
        return [item["metadata"] for item in found.items]

    async def _delete_shards(self, shards: list[Json]) -> None:
        # A shard that is left behind is harmless, and the next sharded write deletes it.
        deletes = (delete_record(self.client, CONFIG_MAPS, meta) for meta in shards)
        await asyncio.gather(*deletes, return_exceptions=True)


def decode_header(text: str) -> Json:
    header = _decode_json(text.encode())
    if not isinstance(header, dict):
        raise ValueError("not a map")
    return header


def shards_of(header: Json) -> list[str]:
    shards = msgspec.convert(header["shards"], list[str])
    if len(shards) > _MAX_SHARDS:
        raise ValueError("too many shards")
    return shards


def is_too_large(plain: bytes, scale: int = 1) -> bool:
    """Whether `decode_payload` would refuse this JSON, if given `scale` times its usual limits."""
    # A map or list takes far more memory than its text.
    containers = plain.count(b"{") + plain.count(b"[")
    return len(plain) > _MAX_PAYLOAD_BYTES * scale or containers > _MAX_CONTAINERS * scale


def decode_payload(payload: bytes, scale: int = 1) -> Any:
    """Decode gzipped JSON. Raises ValueError, or gzip's errors, if it is damaged or too large."""
    with gzip.GzipFile(fileobj=io.BytesIO(payload)) as file:
        plain = file.read(_MAX_PAYLOAD_BYTES * scale + 1)
    if is_too_large(plain, scale):
        raise ValueError("too large")
    return _decode_json(plain)


def _decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None


def _without_nulls(value: Json) -> Json:
    return {
        key: _without_nulls(item) if isinstance(item, dict) else item
        for key, item in value.items()
        if item is not None
    }
