"""Read who owns each ConfigMap of a namespace, from the raw marks and not through the engine."""

import json
from typing import NamedTuple

from tests.support import objects

SHARED = "flotil.dev/shared"


class Seen(NamedTuple):
    uid: str
    owners: frozenset
    value: str
    shared: bool


def declare(name, value, shared=False):
    manifest = objects.config_map(name, key=value)
    return objects.annotated(manifest, {SHARED: "true"}) if shared else manifest


async def census(kube):
    """Every ConfigMap by name, except inventories and what Kubernetes put there."""
    resource, namespace, _ = await kube.address(objects.config_map("any"))
    listing = await kube.client.list(resource, namespace, labels="!flotil.dev/inventory")
    found = {item["metadata"]["name"]: item for item in listing.items}
    return {name: _see(item) for name, item in found.items() if name != "kube-root-ca.crt"}


def _see(item):
    labels, annotations = (item["metadata"].get(part, {}) for part in ("labels", "annotations"))
    keys = [
        {key for key in part if key.startswith("owner.flotil.dev/")}
        for part in (labels, annotations)
    ]
    assert keys[0] == keys[1], f"half a mark on {item['metadata']}"
    marks = [json.loads(annotations[key]) for key in keys[1]]
    owners = frozenset(mark["bundle"] for mark in marks)
    # The marks decide: a run that is killed while adopting leaves its mark and the old content.
    shared = bool(marks) and all("wants" in mark for mark in marks)
    return Seen(item["metadata"]["uid"], owners, item["data"]["key"], shared)
