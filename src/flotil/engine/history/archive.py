"""Store a revision's snapshot in immutable Secrets beside the inventory, and read it back.

The first Secret has an index, with a random salt and a hash of all the shards. A record names the
revision by the hash of that index. So nobody can guess the content from a record, and nobody can
replace the content without the record. Secrets that no record names are deleted by a later run.
"""

import asyncio
import base64
import gzip
import hashlib
import hmac
import secrets
from collections.abc import Collection, Container
from dataclasses import dataclass

import msgspec

from flotil.engine.history import snapshot
from flotil.engine.history.keys import KeyRing, MissingKeyError
from flotil.engine.inventory.store import HISTORY_ROLE, PART_OF_INVENTORY, ROLE
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import SECRETS, ApiError, Client, delete_record, is_conflict, record_store
from flotil.manifests import Json, dig
from flotil.util.tasks import for_each, gather

FORMAT = 1
_MAX_SHARDS = 256
_SHARDS_AT_ONCE = 4
# Every revision has a key of its own, derived from its salt, so one nonce will do.
_NONCE = bytes(12)


class ArchiveError(Exception):
    """The text completes "its manifests ..."."""


class _Index(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: int
    salt: bytes = b""
    shards: int = 0
    sha256: str = ""
    identity: str = ""
    """A keyed digest of the content, by which it is known again without being read."""
    keys: list[str] = []
    """The namespaces whose keys it is encrypted with."""


@dataclass(frozen=True, slots=True, repr=False)
class Sealed:
    """A revision as it is stored."""

    index: bytes
    data: bytes

    @property
    def digest(self) -> str:
        return _digest(self.index)

    @property
    def keys(self) -> list[str]:
        return msgspec.json.decode(self.index, type=_Index).keys


async def compress(plain: bytes) -> bytes:
    if record_store.is_too_large(plain, snapshot.SCALE):
        raise ArchiveError("are too large")
    return await asyncio.to_thread(gzip.compress, plain, 1, mtime=0)


def seal(compressed: bytes, identity: bytes, namespaces: Collection[str], keys: bytes) -> Sealed:
    salt = secrets.token_bytes(32)
    data = _crypt(compressed, salt, keys, encrypt=True)
    index = _Index(
        format=FORMAT,
        salt=salt,
        shards=-(-len(data) // record_store.SHARD_BYTES),
        sha256=hashlib.sha256(data).hexdigest(),
        identity=_keyed(salt, keys, identity).hex(),
        keys=sorted(namespaces),
    )
    if index.shards > _MAX_SHARDS:
        raise ArchiveError("are too large")
    return Sealed(msgspec.json.encode(index), data)


class Archive:
    """The stored revisions of one bundle. Its methods raise ArchiveError and ApiError."""

    def __init__(self, client: Client, bundle_id: BundleId) -> None:
        self._client, self._bundle_id = client, bundle_id
        self.keys = KeyRing(client, bundle_id)
        self._seen: dict[str, Json] = {}

    async def write(self, sealed: Sealed) -> None:
        size = record_store.SHARD_BYTES
        labels = {ROLE: HISTORY_ROLE, PART_OF_INVENTORY: self._bundle_id.hash}

        async def create(number: int) -> None:
            parts = {"data": sealed.data[number * size : (number + 1) * size]}
            parts |= {} if number else {"index": sealed.index}
            body = {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": self._name(sealed.digest, number), "labels": labels},
                "type": "flotil.dev/history",
                "immutable": True,
                "data": {key: base64.b64encode(part).decode() for key, part in parts.items()},
            }
            try:
                where = SECRETS, self._bundle_id.namespace
                meta = (await self._client.create(*where, body, metadata_only=True))["metadata"]
                self._seen[meta["name"]] = meta
            except ApiError as error:
                if not is_conflict(error):  # Nobody can guess the name, so this is our own retry.
                    raise

        await for_each(range(-(-len(sealed.data) // size)), create, _SHARDS_AT_ONCE)

    async def read_sealed(self, digest: str) -> Sealed:
        return await self._read_rest(digest, *await self._read_first(digest))

    async def read(self, digest: str) -> bytes:
        """Return a revision's compressed snapshot."""
        sealed = await self.read_sealed(digest)
        index = msgspec.json.decode(sealed.index, type=_Index)
        return _crypt(sealed.data, index.salt, await self._keys(index), encrypt=False)

    async def holds(self, digest: str, identity: bytes) -> bool:
        """Whether the revision has this content. It raises if that can no longer be read."""
        index, first = await self._read_first(digest)
        if _keyed(index.salt, await self._keys(index), identity).hex() != index.identity:
            return False
        await self._read_rest(digest, index, first)
        return True

    async def look(self) -> None:
        """List the Secrets for `prune`. The lock must be held, or they might be a later run's."""
        labels = f"{ROLE}={HISTORY_ROLE},{PART_OF_INVENTORY}={self._bundle_id.hash}"
        where = SECRETS, self._bundle_id.namespace
        listing = await self._client.list(*where, labels=labels, metadata_only=True)
        self._seen |= {item["metadata"]["name"]: item["metadata"] for item in listing.items}

    async def prune(self, digests: Collection[str]) -> None:
        """Delete the Secrets that were listed or written, except for those of these revisions."""
        kept: Container[str] = {self._name(each, 0).rpartition("-")[0] for each in digests}
        stale = [meta for name, meta in self._seen.items() if name.rpartition("-")[0] not in kept]

        async def delete(meta: Json) -> None:
            await delete_record(self._client, SECRETS, meta, even_if_changed=True)

        await for_each(stale, delete, self._client.concurrency)

    async def _read_first(self, digest: str) -> tuple[_Index, Sealed]:
        secret = await self._get(digest, 0)
        first = Sealed(_part(secret, "index"), _part(secret, "data"))
        if first.digest != digest:
            raise ArchiveError("were changed after they were stored")
        try:
            index = msgspec.json.decode(first.index, type=_Index)
        except (RecursionError, ValueError):
            raise ArchiveError("are damaged") from None
        if index.format > FORMAT:
            raise ArchiveError(f"have format {index.format}, which needs a later flotil")
        return index, first

    async def _read_rest(self, digest: str, index: _Index, first: Sealed) -> Sealed:
        numbers = range(1, min(index.shards, _MAX_SHARDS))
        rest = await gather(self._get(digest, number) for number in numbers)
        data = b"".join([first.data, *(_part(each, "data") for each in rest)])
        if hashlib.sha256(data).hexdigest() != index.sha256:
            raise ArchiveError("were changed after they were stored")
        return Sealed(first.index, data)

    async def _keys(self, index: _Index) -> bytes:
        try:
            return await self.keys.read(index.keys)
        except MissingKeyError as namespace:
            raise ArchiveError(f"need a key that is gone from the namespace {namespace}") from None

    async def _get(self, digest: str, number: int) -> Json:
        namespace, name = self._bundle_id.namespace, self._name(digest, number)
        if secret := await self._client.get(SECRETS, namespace, name):
            return secret
        raise ArchiveError(f"were in Secret/{namespace}/{name}, which is gone")

    def _name(self, digest: str, number: int) -> str:
        return f"{self._bundle_id.inventory}-history-{digest[:12]}-{number}"


def _digest(index: bytes) -> str:
    return hashlib.sha256(index).hexdigest()[:40]


def _part(secret: Json, key: str) -> bytes:
    return base64.b64decode(dig(secret, "data", key) or "")


def _keyed(salt: bytes, keys: bytes, message: bytes) -> bytes:
    return hmac.digest(salt + keys, message, "sha256")


def _crypt(data: bytes, salt: bytes, keys: bytes, *, encrypt: bool) -> bytes:
    if not keys:
        return data
    # Importing these here keeps the runs that need no key fast.
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    cipher = AESGCM(_keyed(salt, keys, b"encryption"))
    try:
        return (cipher.encrypt if encrypt else cipher.decrypt)(_NONCE, data, None)
    except InvalidTag:
        raise ArchiveError("need a key that has since been deleted or replaced") from None
