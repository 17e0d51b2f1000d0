"""One cluster of a schedule: a namespace on a real server, a rival there, and what must hold.

Everything is read straight from the server, never through the faulty relay.
"""

import base64
import contextlib

from flotil.engine.history.reader import records_of
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import CONFIG_MAPS, ApiError, Resource
from tests.support import objects

BUNDLE = "shop"
KEPT = "ledger-"
RESOURCES = {
    "ConfigMap": CONFIG_MAPS,
    "Secret": Resource("", "v1", "Secret", "secrets", True),
    "Job": Resource("batch", "v1", "Job", "jobs", True),
}


class Violation(AssertionError):
    """A promise was broken. The first word says which."""


class Member:
    def __init__(self, name, client, namespace):
        self.name, self.client, self.namespace = name, client, namespace
        self.id = BundleId(BUNDLE, namespace)
        self.untouchable = {}
        """The UID by name of each ConfigMap that is the rival's, or is to be kept."""
        self.disturbed = set()
        """The names that the rival has touched."""

    async def everything(self):
        found = {}
        for resource in RESOURCES.values():
            listing = await self.client.list(resource, self.namespace)
            found |= {item["metadata"]["name"]: item for item in listing.items}
        return found

    def ours(self, everything):
        return {
            name: item
            for name, item in everything.items()
            if self.id.key in item["metadata"].get("labels", {})
        }

    async def rival_replaces(self, name):
        """The rival deletes a ConfigMap, and makes its own under that name."""
        self.disturbed.add(name)
        await self.rival_deletes(name)
        with contextlib.suppress(ApiError):
            body = objects.config_map(name, key="theirs")
            made = await self.client.create(CONFIG_MAPS, self.namespace, body, manager="rival")
            self.untouchable[name] = made["metadata"]["uid"]

    async def rival_deletes(self, name):
        self.disturbed.add(name)
        self.untouchable.pop(name, None)
        await self.client.delete(CONFIG_MAPS, self.namespace, name)

    async def rival_edits(self, name):
        self.disturbed.add(name)
        if name not in self.untouchable:
            with contextlib.suppress(ApiError):
                patch = {"data": {"key": "edited"}}
                await self.client.patch(CONFIG_MAPS, self.namespace, name, patch, manager="rival")

    async def check(self):
        """What holds whenever no run is alive, however the last one ended. Gives our objects."""
        known = dict(self.untouchable)  # The rival may add one while the server is read.
        everything = await self.everything()
        ours = self.ours(everything)
        for name, item in everything.items():
            if name.startswith(KEPT):
                self.untouchable.setdefault(name, item["metadata"]["uid"])
        for name, uid in known.items():
            if name not in everything or everything[name]["metadata"]["uid"] != uid:
                raise Violation(f"deleted: {name} on {self.name} was foreign or to be kept")
            if not name.startswith(KEPT) and everything[name]["data"] != {"key": "theirs"}:
                raise Violation(f"overwritten: {name} on {self.name} was foreign")
        inventory = await InventoryStore(self.client, self.id).read()
        unrecorded = ours.keys() - {ref.name for ref in inventory.entries}
        if unrecorded:
            raise Violation(f"unrecorded: {sorted(unrecorded)} on {self.name}")
        self.stored = f"{inventory.meta} {inventory.header} {inventory.entries}"
        self.stored += str(records_of(inventory))
        return ours

    async def lacks(self, manifests):
        """The declared objects that are not there as declared, less what the rival touched."""
        ours = self.ours(await self.everything())
        return sorted(
            name
            for manifest in manifests
            if (name := manifest["metadata"]["name"]) not in self.disturbed
            and not (name in ours and _is_as_declared(ours[name], manifest))
        )


def check_for_secrets(said, planted):
    for value in planted:
        for form in (value, base64.b64encode(value.encode()).decode()):
            if (at := said.find(form)) >= 0:
                raise Violation(f"leaked: {said[max(0, at - 200) : at + 50]}")


def _is_as_declared(live, manifest):
    if manifest["kind"] == "Job":
        return live.get("status", {}).get("succeeded") == 1
    if manifest["kind"] == "Secret":
        values = {key: base64.b64decode(text).decode() for key, text in live["data"].items()}
        return values == manifest["stringData"]
    return live["data"] == manifest["data"]
