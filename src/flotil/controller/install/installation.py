"""Check flotil's installation on the hub, and maintain the controller's own two objects there.

A ConfigMap publishes the settings to clients. A Secret holds the key that makes the digests in a
status useless for guessing secrets. The CRD `bundles` owns both, so they are deleted with it.
"""

import asyncio
import base64
import hmac
import logging
import math
import secrets
from collections.abc import Callable
from datetime import datetime
from typing import NoReturn

import msgspec

from flotil.controller.install import crds
from flotil.controller.install.admission import ADMISSION_GROUP, BINDINGS, USERS_POLICY
from flotil.controller.install.rbac import DIGEST_KEY
from flotil.controller.runtime.client import ObjectMeta
from flotil.controller.settings import Settings
from flotil.errors import ClusterError
from flotil.fleet.registry.hub_info import HUB_INFO_NAME, HUB_INFO_NAMESPACE, HubInfo, read_hub_info
from flotil.kube import CONFIG_MAPS, NAMESPACES, SECRETS, ApiError, Client, Resource, is_conflict
from flotil.manifests import Json, dig

_log = logging.getLogger(__name__)

_UPGRADE = "Run `flotil install` again, or `flotil install --crds-only` if you run it by hand."
_BINDING = "ValidatingAdmissionPolicyBinding"
# An API server loads new policies once a second, and a timestamp drops the fraction of a second.
_POLICY_DELAY = 3


class Installation:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._key = b""
        self.checks_users_since = math.inf
        """Since this time, an admission policy has refused requests in another user's name."""

    async def open(self) -> None:
        """Load the key and publish the settings, or fail if CRDs or rights are out of date."""
        try:
            await self._check_definitions()
            self._key = await self._read_key() or await self._create_key()
            await self._publish_settings()
            await self._read_policy()
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            raise ClusterError(f"{self._client.name}: {error.message}", remedy=_UPGRADE) from None

    def digest(self, *parts: object) -> str:
        """Return a digest that is equal on every replica, and cannot be made without the key."""
        text = msgspec.json.encode(parts, order="deterministic")
        return hmac.digest(self._key, text, "sha256").hex()[:16]

    async def run(self, is_leader: Callable[[], bool]) -> NoReturn:
        """Keep the settings published, and raise ClusterError if the key is replaced."""
        while True:
            await asyncio.sleep(self._settings.timing.discovery)
            try:
                key = await self._read_key()
                await self._read_policy()
                if is_leader():
                    await self._publish_settings()
            except ClusterError as error:
                _log.debug("cannot check the installation: %s", error)
                continue
            if key not in (None, self._key):
                raise ClusterError(
                    f"{self._client.name}: the Secret {DIGEST_KEY} has been replaced",
                    remedy="Start the controller again, so that all replicas use the same key.",
                )

    async def uninstall_reason(self, meta: ObjectMeta, *resources: Resource) -> str | None:
        """Say why, if the object's namespace or the CRD of one of `resources` is being deleted.

        Either deletes every resource in it, and each then looks as if its owner had deleted it. So
        a reconciler asks here before it destroys anything. The hub is read every time, since a
        cache might learn of the resource's deletion first.
        """
        containers = [(crds.CRDS, "CRD", f"{each.plural}.{each.group}") for each in resources]
        for resource, noun, name in (*containers, (NAMESPACES, "namespace", meta.key.namespace)):
            found = await self._client.get(resource, "", name, metadata_only=True)
            if found is None or "deletionTimestamp" in found["metadata"]:
                return f"the {noun} {name} is being deleted"
            # If the finalizer of a CRD or namespace is removed by hand, its objects stay in etcd,
            # and reappear when it is created again.
            if meta.deleted_at and meta.deleted_at < found["metadata"]["creationTimestamp"]:
                return f"it was deleted with an earlier {noun} {name}"
        return None

    async def _check_definitions(self) -> None:
        """Refuse an older CRD, since the server would silently drop newer status fields."""
        for kind in crds.KINDS:
            wanted = crds.definition_of(kind)
            name = wanted["metadata"]["name"]
            found = await self._client.get(crds.CRDS, "", name)
            if found is None:
                raise ClusterError(
                    f"{self._client.name}: the hub does not serve {name}",
                    remedy="Run `flotil install --crds-only` first.",
                )
            if not _fields_of(wanted) <= _fields_of(found):
                message = f"{self._client.name}: the CRD {name} is from an older release"
                raise ClusterError(message, remedy=_UPGRADE)

    async def _read_policy(self) -> None:
        for version in ("v1", "v1beta1"):
            bindings = Resource(ADMISSION_GROUP, version, _BINDING, BINDINGS, namespaced=False)
            if found := await self._client.get(bindings, "", USERS_POLICY):
                created = datetime.fromisoformat(found["metadata"]["creationTimestamp"])
                self.checks_users_since = created.timestamp() + _POLICY_DELAY
                return
        self.checks_users_since = math.inf

    async def _read_key(self) -> bytes | None:
        found = await self._client.get(SECRETS, self._settings.namespace, DIGEST_KEY)
        return base64.b64decode(dig(found, "data", "key") or "") or None

    async def _create_key(self) -> bytes:
        namespace, key = self._settings.namespace, secrets.token_bytes(32)
        content = {"immutable": True, "data": {"key": base64.b64encode(key).decode()}}
        try:
            # An apply at this version creates the object, and fails if it exists.
            await self._apply(SECRETS, namespace, DIGEST_KEY, content, resourceVersion="1")
        except ApiError as error:
            if is_conflict(error) and (theirs := await self._read_key()):
                return theirs  # Another replica was first.
            raise
        return key

    async def _publish_settings(self) -> None:
        info = HubInfo(
            shared_namespaces=self._settings.shared_namespaces,
            default_service_account=self._settings.default_service_account,
            controller_namespace=self._settings.namespace,
        )
        if await read_hub_info(self._client) != info:
            content = {"data": info.as_data()}
            await self._apply(CONFIG_MAPS, HUB_INFO_NAMESPACE, HUB_INFO_NAME, content)

    async def _apply(
        self, resource: Resource, namespace: str, name: str, content: Json, **metadata: str
    ) -> None:
        definitions, owner = crds.CRDS, f"{crds.BUNDLE.resource.plural}.{crds.GROUP}"
        path = definitions.object_path("", owner)
        uid = (await self._client.request("GET", path, metadata_only=True))["metadata"]["uid"]
        reference = {"apiVersion": definitions.api_version, "kind": definitions.kind}
        owners = [{**reference, "name": owner, "uid": uid}]
        body = {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"name": name, "ownerReferences": owners, **metadata},
            **content,
        }
        await self._client.apply(resource, namespace, name, body, manager="flotil")


def _fields_of(definition: Json) -> set[tuple[str, str]]:
    return {
        (part, field)
        for version in definition["spec"]["versions"]
        for part in ("spec", "status")
        for field in dig(version, "schema", "openAPIV3Schema", "properties", part, "properties")
        or ()
    }
