"""Read and write a bundle's inventory, as a sharded record that is also an ApplySet parent."""

import hashlib
from datetime import UTC, datetime

import msgspec

from flotil._version import __version__
from flotil.engine.apply.rejections import webhook_is_down
from flotil.engine.inventory.entries import Entries, decode, encode
from flotil.engine.inventory.record import PROJECT, Inventory, check_header
from flotil.engine.model.driver import Driver
from flotil.engine.model.errors import InventoryError
from flotil.engine.ownership.owner_labels import BundleId
from flotil.errors import Remedy, Suggestion
from flotil.kube import ApiError, Client, RecordLayout, RecordStore
from flotil.manifests import Json, dig
from flotil.manifests.selectors import is_label_value

FORMAT = 1
ROLE = "flotil.dev/inventory"
PART_OF_INVENTORY = "flotil.dev/inventory-of"
HISTORY_ROLE = "history"
HISTORY_KEY_ROLE = "history-key"
SUMMARY = "flotil.dev/summary"
KINDS = "applyset.kubernetes.io/contains-group-kinds"
NAMESPACES = "applyset.kubernetes.io/additional-namespaces"
PROJECT_LABEL = "flotil.dev/inventory-project"


def project_label(name: str) -> str:
    """Return the label's value on a project's inventories: its name, or a hash of a long one."""
    return name if is_label_value(name) else hashlib.sha256(name.encode()).hexdigest()[:32]


class InventoryStore(RecordStore[Inventory]):
    """Reads and writes one bundle's inventory on one cluster."""

    damaged = "is damaged, so what the bundle owns is not known"
    damaged_remedy = (
        "Restore it from a backup. Or delete it and apply again, which records the declared "
        "objects anew and prunes nothing."
    )

    def __init__(self, client: Client, bundle_id: BundleId) -> None:
        layout = RecordLayout(
            namespace=bundle_id.namespace,
            name=bundle_id.inventory,
            format=FORMAT,
            payload_key="entries",
            parent_labels={ROLE: "parent", "applyset.kubernetes.io/id": bundle_id.applyset},
            shard_labels={ROLE: "shard", PART_OF_INVENTORY: bundle_id.hash},
            shard_selector=f"{PART_OF_INVENTORY}={bundle_id.hash}",
        )
        super().__init__(client, layout)
        self._identity = {"bundle": bundle_id.name, "namespace": bundle_id.namespace}
        self.latest = Inventory()
        """The inventory as this store last read or wrote it."""

    async def read(self) -> Inventory:
        self.latest = await super().read()
        return self.latest

    async def write(
        self, base: Inventory, entries: Entries, header: Json, lock: str | None
    ) -> Inventory:
        """Replace `base`, and set or clear the lock in the same write."""
        header = {"driver": Driver.command_line().record, **header, **self._identity}
        project = dig(header, PROJECT, "name")
        labels = {PROJECT_LABEL: project and project_label(project)}
        annotations = self._annotations(entries, header)
        meta, header = await self.write_payload(
            base, header, encode(entries.values()), lock, annotations, labels
        )
        self.latest = Inventory(meta, header, dict(entries))
        return self.latest

    async def remove(self, base: Inventory) -> None:
        """Delete the inventory. The caller holds the lock, and the bundle owns nothing any more."""
        if base.header["shards"]:
            # A crash must not leave a parent that names missing shards.
            base = await self.write(base, {}, base.header, base.lock)
        await self.delete_all_shards()
        await self.delete_parent(base)
        self.latest = Inventory()

    def empty(self) -> Inventory:
        return Inventory()

    def decode(self, meta: Json, header: Json, payload: bytes) -> Inventory:
        return Inventory(meta, header, decode(payload))

    def check_header(self, header: Json) -> None:
        super().check_header(header)
        check_header(header)
        if any(header[key] != value for key, value in self._identity.items()):
            raise self.error(f"belongs to bundle {header['namespace']}/{header['bundle']}")

    def error(self, problem: str, remedy: Remedy = "") -> InventoryError:
        message = f"the inventory ConfigMap/{self.layout.namespace}/{self.layout.name} {problem}"
        return InventoryError(self.client.name, message, remedy=remedy)

    def request_error(self, verb: str, error: ApiError) -> InventoryError:
        failure = self.error(f"cannot be {verb}: {error.message}")
        if webhook_is_down(error):
            failure.retryable = True
            failure.remedy = (
                "Bring up that webhook's backend, or delete its configuration. To prevent this, "
                f"have its objectSelector leave out objects labelled {ROLE}."
            )
        elif error.status == 403:
            failure.remedy = (
                "flotil needs to get, list, create, patch and delete ConfigMaps in that namespace.",
                Suggestion("Choose another with -n."),
            )
        return failure

    def _annotations(self, entries: Entries, header: Json) -> Json:
        """Build the annotations that ApplySet tools and `flotil list` read."""
        kinds = {f"{ref.kind}.{ref.group}".rstrip(".") for ref in entries}
        namespaces = {ref.namespace for ref in entries} - {"", self.layout.namespace}
        summary: Json = {
            "bundle": self._identity["bundle"],
            "objects": len(entries),
            "updated": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            **{key: header[key] for key in ("revision", "commit", "dirty") if key in header},
        }
        return {
            "applyset.kubernetes.io/tooling": f"flotil/v{__version__}",
            KINDS: ",".join(sorted(kinds)),
            NAMESPACES: ",".join(sorted(namespaces)),
            SUMMARY: msgspec.json.encode(summary).decode(),
        }
