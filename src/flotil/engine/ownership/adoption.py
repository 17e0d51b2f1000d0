"""Take over an object's fields from the field managers that applied it before.

The server removes a field only when its last manager stops declaring it. So the old tool's
managedFields entries are merged into the bundle's first, and the next apply drops what the manifest
lacks. Controllers and manual edits (`kubectl edit`, `rollout restart`) keep their fields.
"""

from collections.abc import Collection, Container

from flotil.engine.ownership.managed_fields import content_fields, fields_of, minus, union
from flotil.engine.ownership.object_policy import keeps_kubectl_fields, protecting_keys
from flotil.engine.ownership.owner_labels import (
    LAST_APPLIED,
    OWNER_PREFIX,
    SHARED_CONTENT,
    SHARED_MANAGER,
    BundleId,
    owners_of,
)
from flotil.engine.ownership.rules import TOOLS
from flotil.manifests import Json, dig, maps

# The server assigns the fields of an object that had no managedFields to this manager.
UNKNOWN_WRITER = "before-first-apply"
_DEPLOY_TOOL_MANAGERS = {
    "application/apply-patch",
    "argocd-application-controller",
    "argocd-controller",
    UNKNOWN_WRITER,
    "configsync.gke.io",
    "helm",
    "helm-controller",
    "helm-deployer-controller",
    "kpt",
    "kubeadmiral-controller-manager",
    "kubectl",
    "kubectl-client-side-apply",
    "kubectl-create",
    "kubectl-last-applied",
    "kubectl-replace",
    "kustomize-controller",
    "manifest-deployer-controller",
}
_CLAIM_KEYS = {LAST_APPLIED, SHARED_CONTENT, *(k for t in TOOLS for k in (t.key, *t.more_keys))}


def superseded_entries(
    meta: Json,
    bundle_id: BundleId,
    manager: str,
    *,
    adopting: bool,
    givers: Collection[BundleId] = (),
) -> list[Json]:
    """Return the managedFields entries that must be transferred to `manager` before it applies.

    A handover takes only the fields of its `givers`, so what they left to others stays.
    """

    def is_predecessor(entry: Json) -> bool:
        name = entry.get("manager", "")
        if name == manager and entry.get("operation") == "Apply":
            return False
        # The bundle's other manager holds fields if sharing or the update strategy has changed.
        if name in (bundle_id.manager, SHARED_MANAGER):
            return bool(content_fields({"managedFields": [entry]}, name))
        if givers:
            return any(name == giver.manager for giver in givers)
        if name.startswith("kubectl") and keeps_kubectl_fields(meta):
            return False
        annotations = dig(entry, "fieldsV1", "f:metadata", "f:annotations") or {}
        return adopting and (
            name in _DEPLOY_TOOL_MANAGERS
            or f"f:{LAST_APPLIED}" in annotations
            or (name.startswith("flotil-") and OWNER_PREFIX + name[-16:] in owners_of(meta))
        )

    entries = maps(meta, "managedFields")
    return [entry for entry in entries if not entry.get("subresource") and is_predecessor(entry)]


def inherited_fields(meta: Json, old: list[Json]) -> Json:
    """Return the fields of the `old` entries, except protecting marks, which must stay."""
    fields = fields_of(old)
    for section, key in protecting_keys(meta):
        fields = minus(fields, {"f:metadata": {f"f:{section}": {f"f:{key}": {}, ".": {}}}})
    return fields


def merged_entries(
    meta: Json, old: list[Json], manager: str, api_version: str, declared: Json
) -> list[Json]:
    """Return the object's managedFields with the `old` entries merged into that of `manager`."""
    entries = maps(meta, "managedFields")
    ours = [e for e in entries if (e.get("manager"), e.get("operation")) == (manager, "Apply")]
    rest = []
    for entry in (each for each in entries if each not in old and each not in ours):
        # Another manager of a declared field would keep it alive after the manifest drops it.
        plain = entry.get("operation") == "Update" and not entry.get("subresource")
        if fields := minus(entry.get("fieldsV1") or {}, declared if plain else {}):
            rest.append({**entry, "fieldsV1": fields})
    merged = {
        "manager": manager,
        "operation": "Apply",
        "apiVersion": api_version,
        "fieldsType": "FieldsV1",
        "fieldsV1": union(union(fields_of(ours), inherited_fields(meta, old)), declared),
    }
    return [merged, *rest]


def remove_owners_patch(
    meta: Json, declared: Json, previous_owners: Container[str], *, adopting: bool
) -> Json:
    """Return a metadata patch that removes the old owners' labels and annotations."""
    claims, protecting = _CLAIM_KEYS if adopting else (), protecting_keys(meta)
    return {
        section: {
            key: None
            for key in meta.get(section) or {}
            if (key in claims or key in previous_owners)
            and key not in (declared.get(section) or {})
            and (section, key) not in protecting
        }
        for section in ("labels", "annotations")
    }
