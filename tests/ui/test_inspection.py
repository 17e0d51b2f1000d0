"""What is shown of a live object when its inventory cannot be relied on."""

from types import SimpleNamespace

import pytest

from flotil.engine.inspection import _LiveReader
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.model.status import Drift, ObjectHealth
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import Listing
from flotil.manifests import ObjectRef
from flotil.readiness import Health
from flotil.util.masking import Masker
from tests.support import objects as o

REF = ObjectRef("", "ConfigMap", "shop", "settings")
SHOP = BundleId("shop", "shop")


async def shown(live, *, has_manifests, owner=SHOP, **entry):
    class Cluster:
        async def get(self, *_):
            return o.with_meta(live, namespace="shop", uid="1", labels={owner.key: "true"})

        async def list(self, *_):
            return Listing([], "1")

    entries = {REF: InventoryEntry(ref=REF, version="v1", **{"plural": "configmaps"} | entry)}
    run = SimpleNamespace(client=Cluster(), masker=Masker(), concurrency=1, bundle_id=SHOP)
    reader = _LiveReader(run, SimpleNamespace(entries=entries), has_manifests=has_manifests)
    await reader.read()
    found = reader.declared(ObjectHealth(ref=REF, health=Health.CURRENT, drift=Drift.IN_SYNC), ())
    return found.manifest and found.manifest["data"]


@pytest.mark.parametrize(
    ("has_manifests", "entry", "hidden"),
    [
        (False, {"secret_paths": ()}, ""),
        (False, {"secret_paths": (("data", "a"),)}, "a"),
        (False, {}, "ab"),
        (True, {}, ""),
        (True, {"undeclared": True}, "ab"),
        (True, {"secret_paths": (), "owner": BundleId("other", "shop")}, "ab"),
    ],
)
async def test_values_are_hidden_unless_they_are_known_to_be_public(has_manifests, entry, hidden):
    data = {"a": "first", "b": "second"}
    found = await shown(o.config_map("settings", **data), has_manifests=has_manifests, **entry)
    assert found == data | dict.fromkeys(hidden, "***")


async def test_an_edited_inventory_cannot_pass_a_secret_off_as_another_kind():
    secret = o.obj("v1", "Secret", "settings", data={"a": "c2VjcmV0"})
    assert await shown(secret, has_manifests=True, plural="secrets", secret_paths=()) is None
