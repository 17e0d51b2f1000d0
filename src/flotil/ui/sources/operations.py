"""Read a management cluster's ClusterDefs, and the journals of its moves and pivots."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

import msgspec

from flotil.controller.clusterdef.resources import CLUSTER_DEFS
from flotil.controller.runtime.client import parse_or
from flotil.errors import FlotilError
from flotil.kube import CONFIG_MAPS, LOCK_ANNOTATION, ApiError, Client, Resource, lock
from flotil.lifecycle.journal import LABEL, Journal
from flotil.lifecycle.model import JournalError
from flotil.lifecycle.move.record import MoveRecord
from flotil.lifecycle.pivot.record import PivotRecord
from flotil.manifests import Json, dig, maps
from flotil.spec.clusterdef_status import ClusterDefStatus
from flotil.ui.documents import Definition, Operation, Step
from flotil.ui.sources.states import severity_of

_MAX_PER_NAMESPACE = 20
_MOVE_STEPS = ["pause", "copy", "delete", "resume"]


@dataclass(frozen=True)
class Lifecycle:
    definitions: list[Definition] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    errors: list[tuple[str, FlotilError]] = field(default_factory=list, compare=False)
    """Each damaged journal's error, with its namespace."""


async def read_lifecycle(client: Client, namespace: str = "", prefix: str = "") -> Lifecycle:
    """Read as much as the cluster serves and allows. `prefix` begins each ID."""
    found = Lifecycle()
    for obj in await _list(client, CLUSTER_DEFS, namespace):
        found.definitions.append(_definition(obj, prefix))
    journals = f"{LABEL} in (move,pivot)"
    taken = Counter[str]()
    for obj in await _list(client, CONFIG_MAPS, namespace, journals):
        # Each costs a request, and a tenant may give any ConfigMap this label.
        taken[own := obj["metadata"]["namespace"]] += 1
        if taken[own] > _MAX_PER_NAMESPACE:
            continue
        try:
            found.operations.extend(filter(None, [await _operation(client, obj, prefix)]))
        except JournalError as error:
            found.errors.append((own, error))
    return found


async def _list(client: Client, resource: Resource, namespace: str, labels: str = "") -> list[Json]:
    try:
        listing = await client.list(resource, namespace, labels=labels, metadata_only=bool(labels))
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return []
    return listing.items


def _definition(obj: Json, prefix: str) -> Definition:
    meta, status = obj["metadata"], parse_or(obj.get("status"), ClusterDefStatus())
    phase = status.phase or "Pending"
    if phase == "Ready" and status.observed_generation != meta.get("generation"):
        phase = "Updating"
    is_stalled = any((each.type, each.status) == ("Stalled", "True") for each in status.conditions)
    return Definition(
        id=f"{prefix}{meta['namespace']}/{meta['name']}",
        name=meta["name"],
        namespace=meta["namespace"],
        phase=phase,
        severity="error" if is_stalled else severity_of(phase),
        message=status.conditions[0].message if status.conditions else "",
        cluster=msgspec.to_builtins(status.cluster),
        control_plane_version=status.control_plane_version or None,
        versions=[msgspec.structs.asdict(each) for each in status.versions],
        pivot_step=status.pivot_step or None,
        host_tasks=[msgspec.structs.asdict(each) for each in status.host_tasks],
        warnings=list(status.warnings),
    )


async def _operation(client: Client, obj: Json, prefix: str) -> Operation | None:
    meta = obj["metadata"]
    namespace, name = meta["namespace"], meta["name"]
    kind: Literal["move", "pivot"] = "move" if meta["labels"][LABEL] == "move" else "pivot"
    record: MoveRecord | PivotRecord | None
    if kind == "move":
        record = await Journal(client, namespace, name, kind, MoveRecord).read()
    else:
        record = await Journal(client, namespace, name, kind, PivotRecord).read()
    if record is None:
        return None
    if isinstance(record, MoveRecord):
        title, steps = record.scope.title, _MOVE_STEPS
        done = 0 if record.phase == "abort" else [*steps, "done"].index(record.phase)
    else:
        cluster = name.removeprefix("flotil-pivot-").rpartition("-")[0]
        title, steps, done = f"Cluster {namespace}/{cluster}", record.steps, record.done
    state: Literal["Running", "Interrupted", "Aborting", "Done"] = "Interrupted"
    if record.phase == "done":
        state = "Done"
    elif _is_held(meta):
        state = "Aborting" if record.phase == "abort" else "Running"
    current = "Running" if state == "Running" else "Pending"
    return Operation(
        id=f"{prefix}{namespace}/{name}",
        kind=kind,
        title=title,
        namespace=namespace,
        source=client.name,
        target=record.target.name,
        state=state,
        severity=severity_of(state),
        steps=[
            Step(name=step, state="Done" if at < done else current if at == done else "Pending")
            for at, step in enumerate(steps)
        ],
        warnings=list(dict.fromkeys(record.warnings)),
    )


def _is_held(meta: Json) -> bool:
    """This compares two clocks, which is safe because it decides only what is shown."""
    times = [each["time"] for each in maps(meta, "managedFields") if "time" in each]
    if not (dig(meta, "annotations", LOCK_ANNOTATION) and times):
        return False
    return (datetime.now(UTC) - datetime.fromisoformat(max(times))).total_seconds() < lock.EXPIRY
