"""Keep stored manifests from those who could not read their objects in place.

A revision with objects outside the inventory's namespace is encrypted. Its key is derived from one
Secret in each of their namespaces, so only someone who reads Secrets in all of them can open it.
kube-system stands for cluster-scoped objects, and takes the key of a namespace that is pruned.
"""

import base64
import contextlib
import re
import secrets
from collections.abc import Callable, Collection, Iterable

from flotil.engine.inventory.store import HISTORY_KEY_ROLE, PART_OF_INVENTORY, ROLE
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import SECRETS, ApiError, Client, delete_record, is_conflict
from flotil.manifests import Json, dig, labels_of
from flotil.util.tasks import for_each

_SYSTEM = "kube-system"
_SECOND_SYSTEM = "kube-node-lease"
_KEY_NAME = re.compile(r"flotil-[-.a-z0-9]{1,39}-[0-9a-f]{16}-key")
_HOME = "flotil.dev/kept-in"
_KEY_BYTES = 32


class MissingKeyError(Exception):
    """The text is the name of the namespace whose key is gone."""


def system_namespace(own: str) -> str:
    """Return a namespace other than the bundle's, whose Secrets only administrators can read."""
    return _SECOND_SYSTEM if own == _SYSTEM else _SYSTEM


class KeyRing:
    """Reads and writes one bundle's keys. Its methods raise ApiError."""

    def __init__(self, client: Client, bundle_id: BundleId) -> None:
        self._client, self._bundle_id = client, bundle_id
        self._name = f"{bundle_id.inventory}-key"
        self._system = system_namespace(bundle_id.namespace)
        self._known: dict[str, bytes] = {}

    async def read(self, namespaces: Collection[str]) -> bytes:
        """Return the keys of these namespaces joined together, or raise MissingKeyError."""

        async def read(namespace: str) -> None:
            key = _key_in(await self._client.get(SECRETS, namespace, self._name))
            if not (key := key or _key_in(await self._get_spare(namespace))):
                raise MissingKeyError(namespace)
            self._known[namespace] = key

        await for_each(set(namespaces) - self._known.keys(), read, self._client.concurrency)
        return b"".join(self._known[each] for each in sorted(namespaces))

    async def obtain(self, namespaces: Collection[str], used: Collection[str]) -> bytes:
        """Like `read`, but create the keys that are missing. Only the `used` ones may exist."""

        async def obtain(namespace: str) -> None:
            if namespace in used and await self._client.get(SECRETS, namespace, self._name):
                return
            spare = await self._get_spare(namespace) if namespace in used else None
            key = _key_in(spare) or secrets.token_bytes(_KEY_BYTES)
            if await self.put(namespace, key):
                self._known[namespace] = key

        await for_each(namespaces, obtain, self._client.concurrency)
        return await self.read(namespaces)

    async def put(self, namespace: str, key: bytes) -> bool:
        """Store a key in its namespace, or aside if that is absent. Return False if it has one."""
        body = _secret(self._name, self._bundle_id.hash, self._system, key)
        try:
            return await _create(self._client, namespace, body)
        except ApiError as error:
            if error.status != 404 and "being terminated" not in error.message:
                raise
        body["metadata"]["name"] += f"-{namespace}"
        return await _create(self._client, self._system, body)

    async def bring_back(self, namespaces: Iterable[str]) -> None:
        """Return the keys that were put aside to their namespaces, which exist again."""
        for namespace in namespaces:
            if (spare := await self._get_spare(namespace)) and (key := _key_in(spare)):
                body = _secret(self._name, self._bundle_id.hash, self._system, key)
                await _create(self._client, namespace, body)
                if _key_in(await self._client.get(SECRETS, namespace, self._name)) == key:
                    await delete_record(self._client, SECRETS, spare["metadata"])

    async def remove(self, namespaces: Collection[str]) -> None:
        async def delete(namespace: str) -> None:
            found = await self._client.get(SECRETS, namespace, self._name, metadata_only=True)
            for secret in filter(None, (found, await self._get_spare(namespace))):
                if labels_of(secret["metadata"]).get(ROLE) == HISTORY_KEY_ROLE:
                    await delete_record(self._client, SECRETS, secret["metadata"])

        await for_each(namespaces, delete, self._client.concurrency)

    async def _get_spare(self, namespace: str) -> Json | None:
        try:
            return await self._client.get(SECRETS, self._system, f"{self._name}-{namespace}")
        except ApiError as error:
            if error.status != 403:
                raise
            return None


async def put_keys_aside(
    client: Client, namespace: str, warn: Callable[[str], None] | None, *, but: str = ""
) -> None:
    """Copy the keys out of a namespace that is about to be deleted, whichever bundle's they are.

    `but` is the hash of a bundle whose history goes too.
    """
    found = []
    with contextlib.suppress(ApiError):  # The delete gate keeps a namespace that it cannot read.
        found = (await client.list(SECRETS, namespace, labels=f"{ROLE}={HISTORY_KEY_ROLE}")).items
    for secret in found:
        name, labels = secret["metadata"]["name"], labels_of(secret["metadata"])
        owner, key = labels.get(PART_OF_INVENTORY, ""), _key_in(secret)
        home = _SECOND_SYSTEM if labels.get(_HOME) == _SECOND_SYSTEM else _SYSTEM
        if key and owner != but and _KEY_NAME.fullmatch(name):
            try:
                await _create(client, home, _secret(f"{name}-{namespace}", owner, home, key))
            except ApiError as error:
                if error.retryable:
                    raise
                if warn:
                    warn(
                        f"no rollback can restore the objects of the namespace {namespace}, as the "
                        f"key to their manifests cannot be kept in {home}: {error.message}"
                    )


async def _create(client: Client, namespace: str, body: Json) -> bool:
    try:
        await client.create(SECRETS, namespace, body, metadata_only=True)
    except ApiError as error:
        if not is_conflict(error):
            raise
        return False
    return True


def _secret(name: str, owner: str, home: str, key: bytes) -> Json:
    labels = {ROLE: HISTORY_KEY_ROLE, PART_OF_INVENTORY: owner, _HOME: home}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": labels},
        "type": "flotil.dev/history-key",
        "immutable": True,
        "data": {"key": base64.b64encode(key).decode()},
    }


def _key_in(secret: Json | None) -> bytes:
    key = base64.b64decode(dig(secret, "data", "key") or "")
    return key if len(key) == _KEY_BYTES else b""
