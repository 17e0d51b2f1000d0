"""Read `metadata.managedFields`, the server's record of who set which field."""

import hashlib

import msgspec

from flotil.manifests import Json, dig, maps


def digest(value: object) -> str:
    """A short hash of JSON content that ignores the order of keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def applied_fields(meta: Json, manager: str) -> Json | None:
    """The set of fields that a manager applied and still holds."""
    for entry in maps(meta, "managedFields"):
        if entry.get("manager") == manager and not entry.get("subresource"):
            return entry.get("fieldsV1") or {}
    return None


def holds(meta: Json, manager: str, *path: str) -> bool:
    return dig(applied_fields(meta, manager), *(f"f:{key}" for key in path)) is not None


def fingerprint(meta: Json, manager: str) -> str:
    """A hash of which fields a manager holds. Whoever edits a field takes it, changing this.

    It is made of names alone, so it says nothing of a Secret's values. `spec.replicas` is left
    out, because an autoscaler may rightly take it.
    """
    fields = applied_fields(meta, manager)
    if fields is None:
        return ""
    spec = {key: value for key, value in fields.get("f:spec", {}).items() if key != "f:replicas"}
    return digest({**fields, "f:spec": spec})


def other_managers(meta: Json, manager: str) -> list[str]:
    """Who else has written the object, status aside."""
    entries = (
        entry for entry in maps(meta, "managedFields") if entry.get("subresource") != "status"
    )
    return sorted({entry.get("manager", "") for entry in entries} - {manager, ""})
