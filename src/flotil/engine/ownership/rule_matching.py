"""Reject a rule in `spec.objects` that matches no object, such as a misspelt `keep`.

A rule that only relaxes a default gets a warning instead, because the run is safer without it.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator

import msgspec

from flotil.engine.apply.desired import DesiredObject
from flotil.engine.context import RunContext
from flotil.engine.hooks.annotations import has_hook_annotation
from flotil.engine.observe import Observed
from flotil.engine.ownership.object_policy import DELETABLE, is_retainable, selectable, selects_live
from flotil.engine.request import Verb
from flotil.engine.snapshot import ClusterSnapshot
from flotil.errors import InputError
from flotil.kube import ApiError, Resource
from flotil.manifests import Json, Manifest, ObjectRef
from flotil.spec import ObjectRule
from flotil.spec.base import ObjectSelector
from flotil.spec.errors import closest_match
from flotil.spec.selector_index import SelectorIndex
from flotil.util.tasks import for_each

_RELAXING = (("policy", "manage"), ("replace", True), ("shared", True), ("wait", False))


async def check_rules_match(
    run: RunContext,
    snapshot: ClusterSnapshot,
    declared: Collection[DesiredObject],
    manifests: Collection[Manifest],
    observed: Observed,
    withheld: Collection[ObjectRef],
) -> None:
    """Raises InputError. `withheld` are listed objects that a chart left out for this run only."""
    rules = run.spec.objects
    if not rules or run.verb is Verb.RELEASE or (run.verb.removes and not snapshot.entries):
        return
    refs = [*snapshot.entries, *(desired.ref for desired in declared)]
    # `declared` lacks the hooks that are ignored or never run, which a rule may still select.
    bodies = [desired.body for desired in declared]
    bodies += [each.body for each in manifests if has_hook_annotation(each.body["metadata"])]

    def live(among: Iterable[ObjectRef]) -> Iterator[Json]:
        found = ((ref, observed.get(ref)) for ref in among)
        return (selectable(ref, meta if isinstance(meta, dict) else {}) for ref, meta in found)

    targets = SelectorIndex(rule.target for rule in rules)
    of_bodies = targets.matching_any(bodies)
    of_retainable = targets.matching_any(filter(is_retainable, bodies))
    of_withheld = targets.matching_any(live(withheld))
    of_entries = targets.matching_any(live(snapshot.entries))
    of_ignored = 0
    if run.verb.removes:
        # A destroy has no manifests, and the inventory records no labels of ignored objects.
        unlabelled = (
            rule.target and msgspec.structs.replace(rule.target, label_selector=None)
            for rule in rules
        )
        of_ignored = SelectorIndex(unlabelled).matching_any(live(snapshot.inventory.ignored))
    namespaces = {ref.namespace for ref in refs}

    for index, rule in enumerate(rules):
        protects = rule.policy not in (None, *DELETABLE)
        if rule.optional or rule.target is None or (run.verb.removes and not protects):
            continue
        selector = rule.target
        matched = (of_retainable if rule.retain_terminating else of_bodies) | of_withheld
        matched |= (of_entries if protects else 0) | (of_ignored if rule.policy == "ignore" else 0)
        if matched >> index & 1:
            continue
        title = f"the rule spec.objects[{index}]"
        if _only_relaxes(rule):
            run.report.warn(f"{title} matches no declared object")
        elif not (protects and await _exists(run, snapshot, selector, namespaces)):
            names = {ref.name for ref in refs}
            fields = ", ".join(f"{k}: {v}" for k, v in msgspec.to_builtins(selector).items())
            wanted = "Job or Pod" if rule.retain_terminating else "object"
            message = f"{title} ({fields}) matches no {wanted} of bundle {run.bundle_id}"
            raise InputError(message, remedy=_remedy(selector.name, names))


def _only_relaxes(rule: ObjectRule) -> bool:
    """Whether nothing is lost, overwritten or skipped if the rule misses its object."""
    settings = msgspec.structs.asdict(rule)
    del settings["target"], settings["optional"]
    return all(value is None or (field, value) in _RELAXING for field, value in settings.items())


async def _exists(
    run: RunContext, snapshot: ClusterSnapshot, selector: ObjectSelector, used: set[str]
) -> bool:
    """Whether a match exists on the cluster, as it does after the rule has had it released."""
    namespaces = {"", run.bundle_id.namespace, *used}
    if run.is_namespace_scoped:
        namespaces = {run.bundle_id.namespace}
    elif selector.namespace:
        namespaces = {selector.namespace}
    collections = [
        (resource, namespace)
        for resource in snapshot.discovery.resources()
        if selector.kind in (None, resource.kind)
        and selector.group in (None, resource.group)
        and {"list", "delete"} <= resource.verbs
        for namespace in namespaces
        if resource.namespaced == bool(namespace)
    ]
    found = False

    async def search(collection: tuple[Resource, str]) -> None:
        nonlocal found
        resource, namespace = collection
        if found:
            return
        with contextlib.suppress(ApiError):
            if selector.name:
                item = await run.client.get(*collection, selector.name, metadata_only=True)
                items = [item] if item else []
            else:
                labels = selector.label_selector or ""
                items, _ = await run.client.list(*collection, labels=labels, metadata_only=True)
            for meta in (item["metadata"] for item in items):
                ref = ObjectRef(resource.group, resource.kind, namespace, meta["name"])
                found |= selects_live(selector, ref, meta)

    await for_each(collections, search, run.concurrency)
    return found


def _remedy(name: str | None, names: set[str]) -> str:
    remedy = "Correct or remove the rule. If it may match nothing, give it `optional: true`."
    similar = closest_match(name, names) if name and name not in names else None
    return f"Did you mean {similar}? {remedy}" if similar else remedy
