"""Extract from a live object the fields that one manager holds, as client-go's `Extract` does."""

import json
from typing import Any

from flotil.manifests import Json, dig


def extract(live: Json, fields: Json) -> Json:
    """Return the manifest that, when applied, declares exactly these fields of the object."""
    body: Json = _select(live, fields) if fields else {}
    identity = {key: value for key in ("name", "namespace") if (value := live["metadata"].get(key))}
    meta = identity | body.get("metadata", {})
    return {"apiVersion": live["apiVersion"], "kind": live["kind"], **body, "metadata": meta}


def _select(value: Any, fields: Json) -> Any:
    if not fields:
        return value
    if isinstance(value, dict):
        held = (key for key in value if f"f:{key}" in fields)
        return {key: _select(value[key], fields[f"f:{key}"]) for key in held}
    if not isinstance(value, list):
        return value
    items = [(key[0], json.loads(key[2:]), below) for key, below in fields.items() if key != "."]
    return [
        _select(item, below)
        for item in value
        for kind, wanted, below in items
        if (item == wanted if kind == "v" else all(dig(item, k) == v for k, v in wanted.items()))
    ]
