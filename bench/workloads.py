"""What gets applied. Objects name no namespace, so one file serves every run of both tools."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

Object = dict[str, Any]

# One turn of the mix. None of these starts a Pod, so no simulated rollout is timed.
_MIX = ("Secret", "ServiceAccount", "Role", *["ConfigMap"] * 7)
ONE_OF_EACH = len(set(_MIX))


@dataclass(frozen=True)
class Workload:
    file: Path
    objects: list[Object]


def small_objects(count: int, folder: Path) -> Workload:
    objects = [_small_object(_MIX[number % len(_MIX)], number) for number in range(count)]
    file = folder / f"small-{count}.yaml"
    file.write_text(yaml.safe_dump_all(objects, sort_keys=False))
    return Workload(file, objects)


def _small_object(kind: str, number: int) -> Object:
    name = f"item-{number:04}"
    content: dict[str, Object] = {
        "ConfigMap": {"data": {"shard": str(number), "level": "info", "queue": f"jobs/{name}"}},
        "Secret": {"type": "Opaque", "data": {"key": base64.b64encode(name.encode()).decode()}},
        "ServiceAccount": {"automountServiceAccountToken": False},
        "Role": {"rules": [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}]},
    }
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1" if kind == "Role" else "v1",
        "kind": kind,
        "metadata": {"name": name, "labels": {"app": "bench"}},
        **content[kind],
    }
