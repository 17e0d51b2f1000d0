"""Build what is sent for a declared object, leaving alone the fields that others rightly set.

Such a field is sent with its live value. Leaving it out instead would remove it whenever we are
its only manager. Every update names the UID and resourceVersion that it was built from.
"""

import copy
import json
from collections.abc import Container
from typing import Any

from flotil.engine.planning.steps import Step
from flotil.engine.rules import adoption, strategies
from flotil.engine.rules.managed import held_fields, union, we_hold
from flotil.engine.rules.marks import (
    SHARED_CONTENT,
    BundleId,
    annotations_of,
    owners_of,
    with_marks,
)
from flotil.engine.rules.ownership import Standing
from flotil.manifests import Json, dig
from flotil.manifests.paths import Location, locate


def creation_body(step: Step, me: BundleId) -> Json:
    """No stored object has version 1, so this creates an absent object and fails on any other."""
    body = with_marks(step.target.body, {"annotations": step.target.settings.on_create})
    return _with_meta(with_marks(body, marks_for(step, me, {}, ())), resourceVersion="1")


def needs_live_content(step: Step) -> bool:
    settings = step.target.settings
    return step.autoscaled or bool(settings.ignore_paths) or settings.strategy != "apply"


def update_body(step: Step, me: BundleId, live: Json, evicted: Container[str]) -> Json:
    """`live` need be whole only if `needs_live_content`."""
    settings, meta = step.target.settings, live["metadata"]
    at_creation = {k: v for k, v in annotations_of(meta).items() if k in settings.on_create}
    body = with_marks(step.target.body, {"annotations": at_creation})
    whole = settings.strategy != "apply"
    if whole:
        body = strategies.rewrite(settings.strategy, body, live, _keys_set_by(step, me, meta))
    elif needs_live_content(step):
        body = copy.deepcopy(body)
    for path in settings.ignore_paths:
        _take_live(body, live, path)
    if step.autoscaled and isinstance(spec := body.get("spec"), dict):
        spec.pop("replicas", None)
        # What is being adopted may become ours in the same write.
        needed = whole or step.standing is Standing.ADOPTABLE
        if needed or we_hold(meta, me, "spec", "replicas"):
            _take_live(body, live, "/spec/replicas")
    marked = with_marks(body, marks_for(step, me, meta, evicted))
    return _with_meta(marked, **preconditions(meta))


def preconditions(meta: Json) -> dict[str, str]:
    return {key: meta[key] for key in ("uid", "resourceVersion")}


def own_mark(step: Step, me: BundleId) -> Json:
    """Our label and annotation, and no more."""
    target = step.target
    sharing = {"wants": target.shared_digest, "source": str(target.origin)}
    annotation = me.annotation(**sharing) if target.shared_digest else me.annotation()
    return {"labels": {me.key: "true"}, "annotations": {me.key: annotation}}


def marks_for(step: Step, me: BundleId, live: Json, evicted: Container[str]) -> Json:
    """All the marks that the object is to carry."""
    if step.borrowed:
        return {}
    if not step.target.shared_digest:
        return me.marks
    # One manager applies for every owner, so whoever writes repeats the others' marks.
    owners = [key for key in owners_of(live) if key not in evicted]
    annotations = {key: value for key, value in annotations_of(live).items() if key in owners}
    annotations[SHARED_CONTENT] = step.target.shared_digest
    ours = own_mark(step, me)
    return {
        "labels": dict.fromkeys(owners, "true") | ours["labels"],
        "annotations": annotations | ours["annotations"],
    }


def _with_meta(body: Json, **values: str) -> Json:
    return {**body, "metadata": {**body["metadata"], **values}}


def _keys_set_by(step: Step, me: BundleId, meta: Json) -> set[tuple[str, str]]:
    """Our labels, annotations and finalizers, with those that adopting makes ours."""
    manager, adopting = step.manager(me), step.standing is Standing.ADOPTABLE
    old = adoption.absorbed(meta, me, manager, adopting=True) if adopting else []
    held = union(held_fields(meta, manager) or {}, adoption.inherited(meta, old))
    return {
        (section, json.loads(key[2:]) if key.startswith("v:") else key[2:])
        for section in ("labels", "annotations", "finalizers")
        for key in dig(held, "f:metadata", f"f:{section}") or ()
    }


def _take_live(body: Json, live: Json, path: str) -> None:
    """What the live object lacks is sent as declared, as it is on creation."""
    for location, value in locate(live, path):
        if location:
            _put(body, live, location, value)


def _put(body: Any, live: Any, location: Location, value: Any) -> None:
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
        below = body[place] if isinstance(key, int) else body.setdefault(key, {})
        _put(below, live[key], tuple(rest), value)
