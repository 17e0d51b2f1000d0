"""Build the body of an update, leaving alone the fields that others rightly set.

Such a field is sent with its live value, under a resourceVersion precondition. Leaving it out
instead would remove it whenever we are its only manager.
"""

import asyncio
import copy
from collections.abc import Container, Mapping
from typing import Any

from flotil.engine import kinds
from flotil.engine.managed import holds
from flotil.engine.marks import BundleId
from flotil.engine.steps import Step
from flotil.engine.targets import Target
from flotil.kube import ApiError, Client, Resource
from flotil.manifests import Json, ObjectRef, dig, maps
from flotil.manifests.paths import Location, locate

_AUTOSCALERS = Resource("autoscaling", "v2", kinds.AUTOSCALER[1], "horizontalpodautoscalers", True)


def creation_body(step: Step, me: BundleId) -> Json:
    """No stored object has version 1, so this creates an absent object and fails on any other."""
    return _with_meta(me.mark(step.target.body), resourceVersion="1")


def needs_live_content(step: Step) -> bool:
    return step.autoscaled or bool(step.target.settings.ignore_paths)


def update_body(step: Step, me: BundleId, live: Json) -> Json:
    """`live` need be whole only if `needs_live_content`. The UID keeps this from creating."""
    body = step.target.body
    preconditions = {"uid": live["metadata"]["uid"]}
    if needs_live_content(step):
        body = copy.deepcopy(body)
        for path in step.target.settings.ignore_paths:
            _take_live(body, live, path)
        if step.autoscaled and isinstance(spec := body.get("spec"), dict):
            spec.pop("replicas", None)
            if holds(live["metadata"], me.manager, "spec", "replicas"):
                spec["replicas"] = live["spec"]["replicas"]
        preconditions["resourceVersion"] = live["metadata"]["resourceVersion"]
    return _with_meta(body if step.borrowed else me.mark(body), **preconditions)


def _with_meta(body: Json, **values: str) -> Json:
    return {**body, "metadata": {**body["metadata"], **values}}


def _take_live(body: Json, live: Json, path: str) -> None:
    found = {_identity(live, location): value for location, value in locate(live, path)}
    places = [(location, _identity(body, location)) for location, _ in locate(body, path)]
    for location, identity in places:
        # What the live object lacks is applied as declared, as it is on creation.
        if location and identity in found:
            parent: Any = body
            for key in location[:-1]:
                parent = parent[key]
            parent[location[-1]] = found[identity]


def _identity(obj: Any, location: Location) -> Location:
    """A location with list items named, so that an injected sidecar does not shift the match."""
    parts: list[str | int] = []
    for key in location:
        obj = obj[key]
        name = dig(obj, "name") if isinstance(key, int) else None
        parts.append(f"name={name}" if isinstance(name, str) else key)
    return tuple(parts)


class Autoscalers:
    """Knows which objects an autoscaler will control once the run is over."""

    def __init__(
        self, client: Client, targets: Mapping[ObjectRef, Target], listed: Container[ObjectRef]
    ) -> None:
        self._client = client
        self._ours = (targets, listed)
        self._declared = {
            _scaled_by(ref.namespace, target.body)
            for ref, target in targets.items()
            if ref.group_kind == kinds.AUTOSCALER
        }
        self._live: dict[str, set[ObjectRef] | None] = {}
        self._reading = asyncio.Lock()

    async def controls(self, ref: ObjectRef, live: Json) -> bool:
        if ref in self._declared:
            return True
        if not ref.namespace:
            return False
        async with self._reading:
            if ref.namespace not in self._live:
                self._live[ref.namespace] = await self._read(ref.namespace)
        scaled = self._live[ref.namespace]
        if scaled is not None:
            return ref in scaled
        # We may not list autoscalers, so go by who last scaled it.
        return any(
            entry.get("subresource") == "scale" and not entry["manager"].startswith("kubectl")
            for entry in maps(live, "managedFields")
        )

    async def _read(self, namespace: str) -> set[ObjectRef] | None:
        try:
            listing = await self._client.list(_AUTOSCALERS, namespace)
        except ApiError:
            return None
        # Our own count as declared, not as they are: they are about to be updated or pruned.
        return {
            _scaled_by(namespace, item)
            for item in listing.items
            if not any(ObjectRef.of(item) in refs for refs in self._ours)
        }


def _scaled_by(namespace: str, autoscaler: Json) -> ObjectRef:
    api_version, kind, name = (
        str(dig(autoscaler, "spec", "scaleTargetRef", key))
        for key in ("apiVersion", "kind", "name")
    )
    return ObjectRef(api_version.rpartition("/")[0], kind, namespace, name)
