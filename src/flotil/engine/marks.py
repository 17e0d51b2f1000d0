"""The names by which a bundle is known on a cluster, and the marks on its objects.

All of it is stored data: a change to how a name is derived would orphan what is deployed.
"""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from flotil.manifests import Json

MARK_FORMAT = 1
OWNER_PREFIX = "owner.flotil.dev/"
PART_OF = "applyset.kubernetes.io/part-of"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class BundleId:
    """A bundle is its name plus the namespace of its inventory."""

    name: str
    namespace: str

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(str(self).encode()).hexdigest()[:16]

    @cached_property
    def inventory(self) -> str:
        """The inventory ConfigMap's name. The hash tells apart names that are cut alike."""
        return f"flotil-{self.name[:39].rstrip('-.')}-{self.hash}"

    @property
    def manager(self) -> str:
        """The server-side-apply field manager."""
        return self.inventory

    @cached_property
    def key(self) -> str:
        """The key of both the owner label and the owner annotation."""
        return OWNER_PREFIX + self.hash

    @cached_property
    def applyset(self) -> str:
        return applyset_id(self.inventory, self.namespace, "ConfigMap", "")

    @cached_property
    def annotation(self) -> str:
        mark = {"format": MARK_FORMAT, "bundle": self.name, "namespace": self.namespace}
        return json.dumps(mark, separators=(",", ":"))

    def mark(self, body: Json) -> Json:
        """A copy of a manifest that carries this bundle's marks."""
        meta = body["metadata"]
        labels = {**labels_of(meta), self.key: "true", PART_OF: self.applyset}
        annotations = {**annotations_of(meta), self.key: self.annotation}
        return {**body, "metadata": {**meta, "labels": labels, "annotations": annotations}}

    def has_marked(self, meta: Json) -> bool:
        return self.key in labels_of(meta) or self.key in annotations_of(meta)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def applyset_id(name: str, namespace: str, kind: str, group: str) -> str:
    """The ID that the ApplySet specification gives a parent object."""
    digest = hashlib.sha256(f"{name}.{namespace}.{kind}.{group}".encode()).digest()
    return f"applyset-{base64.urlsafe_b64encode(digest).decode().rstrip('=')}-v1"


def labels_of(meta: Json) -> dict[str, str]:
    return meta.get("labels") or {}


def annotations_of(meta: Json) -> dict[str, str]:
    return meta.get("annotations") or {}


def is_bookkeeping(key: str) -> bool:
    """Whether a label or annotation is a tool's record of the object, not part of it."""
    return key.startswith(OWNER_PREFIX) or key in (PART_OF, LAST_APPLIED)


def describe_mark(meta: Json, key: str) -> str:
    """Name the bundle behind an owner key, for people."""
    try:
        mark = json.loads(annotations_of(meta)[key])
        return f"bundle {mark['namespace']}/{mark['bundle']}"
    except (KeyError, TypeError, ValueError):
        return f"the bundle marked {key}"
