"""Build and send the request that writes an object, for a dry run and a real write alike.

A field that belongs to someone else is sent with its live value, because leaving it out would
remove it whenever we are its only manager. Every update has UID and resourceVersion preconditions.
"""

import copy
import json
from collections.abc import Awaitable, Callable, Container
from typing import Any

from flotil.engine.apply import rejections, strategies
from flotil.engine.apply.steps import ApplyStep
from flotil.engine.context import RunContext
from flotil.engine.ownership import adoption
from flotil.engine.ownership.managed_fields import bundle_holds, held_fields, union
from flotil.engine.ownership.owner_labels import SHARED_CONTENT, BundleId, owners_of, with_metadata
from flotil.kube import ApiError
from flotil.manifests import Json, annotations_of, dig
from flotil.manifests.merging import patch_between
from flotil.manifests.paths import Location, locate, paths_to_try


async def send(
    run: RunContext,
    step: ApplyStep,
    body: Json,
    live: Json | None,
    strategy: str | None = None,
    **options: Any,
) -> Json:
    """Send a body by the object's update strategy. Every strategy creates it in the same way."""
    client = run.client
    assert options.get("dry_run") or not step.desired.unknown, "a placeholder is never written"
    options |= {"manager": step.manager(run.bundle_id), "warn": run.report.warn}
    if live is None:
        return await _create(run, step, body, **options)
    strategy = strategy or step.desired.settings.strategy
    if strategy == "apply":
        return await _apply(run, step, body, **options)
    method: Callable[..., Awaitable[Json]] = client.replace
    if strategy == "patch":
        method, body = client.patch, patch_between(live, body)
        body["metadata"] = body.get("metadata", {}) | preconditions(live["metadata"])
    return await method(*step.address, body, **options)


async def _apply(run: RunContext, step: ApplyStep, body: Json, **options: Any) -> Json:
    """Apply the body, less the nulls that the server would drop from any request but an apply.

    Other nulls stay, because they mean something in a nullable field or in a chart's values.
    """
    step.refused_fields = set()
    while True:
        try:
            return await run.client.apply(*step.address, body, **options)
        except ApiError as error:
            step.refused_fields |= rejections.named_fields(error)
            sent, body = body, without_nulls(body, step.refused_fields)
            if body == sent:
                raise


async def _create(run: RunContext, step: ApplyStep, body: Json, **options: Any) -> Json:
    try:
        return await _apply(run, step, body, **options)
    except ApiError as error:
        if not rejections.is_unmergeable(error):
            raise
    # Under the bundle's own manager, a later write still removes what the manifest drops.
    body = without_nulls(body, step.refused_fields)
    del body["metadata"]["resourceVersion"]
    return await run.client.create(step.resource, step.ref.namespace, body, strict=True, **options)


def without_nulls(value: Any, fields: Container[str], prefix: str = "") -> Any:
    """Return a copy without the nulls at these paths, which have dots and no list indexes."""
    if isinstance(value, list):
        return [without_nulls(item, fields, prefix) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_nulls(item, fields, f"{prefix}{key}.")
        for key, item in value.items()
        if item is not None or f"{prefix}{key}" not in fields
    }


def creation_body(run: RunContext, step: ApplyStep) -> Json:
    """Build a create-only apply. No stored object has resourceVersion 1, so any one conflicts."""
    body = with_metadata(step.desired.body, {"annotations": step.desired.settings.on_create})
    body = with_metadata(body, _all_owner_labels(run, step, {}))
    return {**body, "metadata": body["metadata"] | {"resourceVersion": "1"}}


def needs_live_content(step: ApplyStep) -> bool:
    settings = step.desired.settings
    keeps_values = step.autoscaled or bool(settings.ignore_paths or step.desired.unknown)
    return keeps_values or step.repair is not None or settings.strategy != "apply"


def update_body(run: RunContext, step: ApplyStep, live: Json) -> Json:
    """Build an update of `live`, whose metadata is enough unless `needs_live_content`."""
    settings, meta = step.desired.settings, live["metadata"]
    at_creation = {k: v for k, v in annotations_of(meta).items() if k in settings.on_create}
    body = with_metadata(step.desired.body, {"annotations": at_creation})
    sends_whole_object = settings.strategy != "apply"
    if sends_whole_object:
        our_keys = _our_metadata_keys(step, run.bundle_id, meta)
        body = strategies.whole_object(settings.strategy, body, live, our_keys)
    elif needs_live_content(step):
        body = copy.deepcopy(body)
    for path in (*paths_to_try(live, settings.ignore_paths), *step.desired.unknown):
        _keep_live_values(body, live, path)
    if step.autoscaled and isinstance(spec := body.get("spec"), dict):
        spec.pop("replicas", None)
        # Omitting the field resets it if we manage it, which adoption may bring about.
        is_ours = step.is_adopting or bundle_holds(meta, run.bundle_id, "spec", "replicas")
        if sends_whole_object or is_ours:
            _keep_live_values(body, live, "/spec/replicas")
    body = with_metadata(body, _all_owner_labels(run, step, meta))
    return {**body, "metadata": body["metadata"] | preconditions(meta)}


def preconditions(meta: Json) -> dict[str, str]:
    return {key: meta[key] for key in ("uid", "resourceVersion")}


def own_owner_labels(step: ApplyStep, bundle_id: BundleId) -> Json:
    """Return the label and annotation that make this bundle an owner of the object."""
    digest = step.desired.shared_digest
    sharing = {"wants": digest, "source": str(step.desired.origin)} if digest else {}
    annotation = bundle_id.annotation(**sharing)
    return {"labels": {bundle_id.key: "true"}, "annotations": {bundle_id.key: annotation}}


def _all_owner_labels(run: RunContext, step: ApplyStep, meta: Json) -> Json:
    if step.borrowed:
        return {}
    if not step.desired.shared_digest:
        return run.bundle_id.owner_metadata
    # All owners of a shared object use one field manager, so each must repeat the others' labels.
    owners = [key for key in owners_of(meta) if key not in run.previous_owners_of(step.ref)]
    annotations = {key: value for key, value in annotations_of(meta).items() if key in owners}
    annotations[SHARED_CONTENT] = step.desired.shared_digest
    theirs = {"labels": dict.fromkeys(owners, "true"), "annotations": annotations}
    return {key: theirs[key] | ours for key, ours in own_owner_labels(step, run.bundle_id).items()}


def _our_metadata_keys(step: ApplyStep, bundle_id: BundleId, meta: Json) -> set[tuple[str, str]]:
    """Return the labels, annotations and finalizers that we manage, or will after adoption."""
    superseded = step.superseded_entries(meta, bundle_id) if step.is_adopting else []
    held = held_fields(meta, step.manager(bundle_id)) or {}
    held = union(held, adoption.inherited_fields(meta, superseded))
    return {
        (section, json.loads(key[2:]) if key.startswith("v:") else key[2:])
        for section in ("labels", "annotations", "finalizers")
        for key in dig(held, "f:metadata", f"f:{section}") or ()
    }


def _keep_live_values(body: Json, live: Json, path: str) -> None:
    """Copy the live values at a path into the body. Where there is none, the declared one stays."""
    for location, value in locate(live, path):
        if location:
            _set_value(body, live, location, value)


def _set_value(body: Any, live: Any, location: Location, value: Any) -> None:
    key, *rest = location
    place: Any = key
    if isinstance(key, int):
        # Items are matched by name, so that an injected sidecar does not shift them.
        names = [dig(item, "name") for item in body] if isinstance(body, list) else []
        name = dig(live[key], "name")
        place = key if name is None else names.index(name) if name in names else len(names)
        if place >= len(names):
            return
    elif not isinstance(body, dict):
        return
    if not rest:
        body[place] = value
    elif isinstance(key, int) or key in body or isinstance(live[key], dict):
        child = body[place] if isinstance(key, int) else body.setdefault(key, {})
        _set_value(child, live[key], tuple(rest), value)
