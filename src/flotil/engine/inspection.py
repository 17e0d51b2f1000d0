"""Read a bundle's live objects with those that they own, their Events and their drift.

All that is returned is masked. The secrets are those of every stored revision, of the live Secrets
that the bundle has or its Pods use, and of the fields that the inventory records as secret.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flotil.engine.context import RunContext
from flotil.engine.history.diff import add_secrets
from flotil.engine.history.reader import records_of
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.inventory.record import Inventory
from flotil.engine.masking.secret_fields import SecretPath, checksums, map_scalars, past_secrets
from flotil.engine.model.errors import BundleError, RollbackError
from flotil.engine.model.plan import FieldChange
from flotil.engine.model.rendered import Rendered
from flotil.engine.model.status import BundleStatus, Drift, ObjectHealth
from flotil.engine.run import Run
from flotil.engine.status import not_found
from flotil.engine.wait.waiter import assess_object
from flotil.errors import InputError
from flotil.kube import SECRETS, ApiError, Resource
from flotil.manifests import Json, ObjectRef, dig, kinds, maps
from flotil.readiness import Health, is_builtin, pod_problem, pod_selector
from flotil.util.masking import MASK
from flotil.util.tasks import for_each

_PODS = Resource("", "v1", "Pod", "pods", True)
_EVENTS = Resource("", "v1", "Event", "events", True)
_JOBS = Resource("batch", "v1", "Job", "jobs", True)
_REPLICA_SETS = Resource("apps", "v1", "ReplicaSet", "replicasets", True)
_STATEFUL_SETS = Resource("apps", "v1", "StatefulSet", "statefulsets", True)
_DEPLOYMENTS = Resource("apps", "v1", "Deployment", "deployments", True)
_DAEMON_SETS = Resource("apps", "v1", "DaemonSet", "daemonsets", True)
_OWNED = {
    ("apps", "Deployment"): (_REPLICA_SETS,),
    ("batch", "CronJob"): (_JOBS,),
}
_OWNED_BY_CUSTOM = (_DEPLOYMENTS, _STATEFUL_SETS, _DAEMON_SETS, _REPLICA_SETS, _JOBS, _PODS)
# Tools keep a whole earlier manifest in these, whose secrets may be known nowhere else.
_COPIES = ("last-applied", "last-handled", "kapp.k14s.io/original", "objectset.rio.cattle.io")
_MAX_DEPTH = 4
_MAX_EVENTS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class ObjectEvent:
    """A Kubernetes Event. `time` is when it last happened, in RFC 3339."""

    type: str
    reason: str
    message: str
    count: int
    time: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveObject:
    """An object of a bundle, or one that such an object owns, which has no `drift`."""

    ref: ObjectRef
    health: Health
    judged: bool = True
    message: str = ""
    drift: Drift | None = None
    source: str = ""
    fields: tuple[FieldChange, ...] = ()
    """The changes that would repair its drift."""
    manifest: Json | None = field(default=None, repr=False)
    """It is None if the object is absent or cannot be read."""
    events: tuple[ObjectEvent, ...] = ()
    children: tuple["LiveObject", ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspection:
    status: BundleStatus
    objects: tuple[LiveObject, ...]
    why_uncompared: str = ""
    """Says why no drift has `fields`, if the stored manifests could not be compared."""
    unreadable: tuple[str, ...] = ()
    """The kinds that the cluster refused to show."""


async def inspect_bundle(run: Run) -> Inspection:
    """Read the objects, and compare them with the stored manifests that were applied last."""
    inventory = await run.read_inventory()
    if inventory.meta is None:
        raise not_found(run.cluster.name, run.bundle_id)
    applied, why = await _read_stored(run, inventory)
    # After an unfinished apply, an object may still hold values that no stored manifest has.
    has_manifests = applied is not None and inventory.unfinished is None
    reader = _LiveReader(run._context, inventory, has_manifests=has_manifests)
    async with run.deadline("reading the objects"):
        await reader.read()
    status, drifts = None, {}
    if applied:
        try:
            status = await run.with_new_deadline().status(applied)
            if any(each.drift is Drift.DRIFTED for each in status.objects):
                plan = await run.with_new_deadline().preview(applied)
                drifts = {change.ref: change.fields for change in plan.changes}
        except (BundleError, InputError) as error:
            why = error.message
    status = status or await run.with_new_deadline().status()
    return Inspection(
        status=status,
        objects=tuple(reader.declared(each, drifts.get(each.ref, ())) for each in status.objects),
        why_uncompared=why,
        unreadable=tuple(sorted(reader.unreadable)),
    )


async def _read_stored(run: Run, inventory: Inventory) -> tuple[Rendered | None, str]:
    """Mask the secrets of each stored revision, and return the last one or why it is missing."""
    records = [each for each in records_of(inventory) if each.wrote and each.content]
    applied, why = None, "" if records else "no manifests are stored for it"
    for record in {each.content: each for each in reversed(records)}.values():
        try:
            rendered = await run.read_stored(record.number)
        except RollbackError as error:
            why = error.message if record is records[0] else why
            continue
        add_secrets(run._context.masker, rendered)
        applied = rendered if record is records[0] else applied
    return applied, why


class _LiveReader:
    def __init__(self, run: RunContext, inventory: Inventory, *, has_manifests: bool) -> None:
        self.unreadable: set[str] = set()
        self._run, self._entries, self._has_manifests = run, inventory.entries, has_manifests
        self._live: dict[ObjectRef, Json] = {}
        self._children: dict[ObjectRef, list[ObjectRef]] = defaultdict(list)
        self._listed: dict[tuple[Resource, str], list[Json]] = {}
        self._events: dict[str, list[Json]] = defaultdict(list)
        self._opaque: set[ObjectRef] = set()
        """The objects of which nothing records which fields are secret."""

    async def read(self) -> None:
        run = self._run
        await for_each(self._entries.values(), self._read_declared, run.concurrency)
        for ref in list(self._live):
            await self._read_owned(ref, self._entries[ref].secret_paths or (), 0)
        used = {
            (ref.namespace, name)
            for ref, obj in self._live.items()
            if ref.group_kind == ("", "Pod")
            for name in _secret_names(obj.get("spec"))
        }
        await for_each(used, self._read_secret, run.concurrency)
        if run.masker.values or used or any(r.group_kind == kinds.SECRET for r in self._live):
            run.masker.add(found for obj in self._live.values() for found in checksums(obj))
        run.masker.allow([*self._live, *(ref.name for ref in self._live)])
        for namespace in {ref.namespace or "default" for ref in self._live}:
            for event in await self._list(_EVENTS, namespace):
                self._events[dig(event, "involvedObject", "uid")].append(event)

    def declared(self, found: ObjectHealth, fields: tuple[FieldChange, ...]) -> LiveObject:
        own = LiveObject(
            ref=found.ref,
            health=found.health,
            judged=found.judged,
            message=found.message,
            drift=found.drift,
            source=found.source,
            fields=fields if found.drift is Drift.DRIFTED else (),
        )
        return self._with_details(own) if found.ref in self._live else own

    async def _read_declared(self, entry: InventoryEntry) -> None:
        ref = entry.ref
        resource = Resource(ref.group, entry.version, ref.kind, entry.plural, bool(ref.namespace))
        try:
            live = await self._run.client.get(resource, ref.namespace, ref.name)
        except ApiError:
            self.unreadable.add(ref.kind)
            return
        # An edited inventory could give another kind the plural `secrets`.
        if live is not None and ObjectRef.of(live) == ref:
            self._live[ref] = live
            if ref.group_kind == kinds.SECRET:
                self._run.masker.add_secret(live)
            elif not self._run.bundle_id.has_owner_label(live["metadata"]):
                self._opaque.add(ref)  # Its secrets are known only to whoever has it now.
            elif entry.secret_paths is None and (entry.undeclared or not self._has_manifests):
                self._opaque.add(ref)

    async def _read_owned(self, ref: ObjectRef, paths: Sequence[SecretPath], depth: int) -> None:
        owner = self._live[ref]
        self._run.masker.add(past_secrets(owner, paths, {}))
        if depth == _MAX_DEPTH or not ref.namespace:
            return
        others: Sequence[Resource] = () if is_builtin(ref.group) else _OWNED_BY_CUSTOM
        others = (_PODS,) if pod_selector(owner) else others
        # An owned object has its owner's template, and so the template's secret fields.
        inherited = [*paths, *(p[2:] for p in paths if p[1:2] in (("template",), ("jobTemplate",)))]
        for resource in _OWNED.get(ref.group_kind, others):
            for obj in await self._list(resource, ref.namespace):
                owners = {each.get("uid") for each in maps(obj, "metadata", "ownerReferences")}
                child = ObjectRef.of(obj)
                if owner["metadata"]["uid"] in owners and not (child in self._live or _is_old(obj)):
                    self._live[child] = obj
                    self._children[ref].append(child)
                    self._opaque |= {child} if ref in self._opaque else set()
                    await self._read_owned(child, inherited, depth + 1)

    async def _read_secret(self, key: tuple[str, str]) -> None:
        with contextlib.suppress(ApiError):
            self._run.masker.add_secret(await self._run.client.get(SECRETS, *key) or {})

    async def _list(self, resource: Resource, namespace: str) -> list[Json]:
        if (key := (resource, namespace)) not in self._listed:
            try:
                self._listed[key] = (await self._run.client.list(resource, namespace)).items
            except ApiError:
                self._listed[key] = []
                self.unreadable.add(resource.kind)
        return self._listed[key]

    def _owned(self, ref: ObjectRef) -> LiveObject:
        live = self._live[ref]
        verdict = (ref.group_kind == ("", "Pod") and pod_problem(live)) or assess_object(live)
        message = self._run.masker.brief(verdict.message)
        own = LiveObject(ref=ref, health=verdict.health, judged=verdict.judged, message=message)
        return self._with_details(own)

    def _with_details(self, own: LiveObject) -> LiveObject:
        live, brief = self._live[own.ref], self._run.masker.brief
        newest = sorted(self._events[live["metadata"]["uid"]], key=_time_of, reverse=True)
        events = (
            ObjectEvent(
                type="Warning" if each.get("type") == "Warning" else "Normal",
                reason=brief(each.get("reason") or ""),
                message=brief(each.get("message") or ""),
                count=dig(each, "series", "count") or each.get("count") or 1,
                time=_time_of(each),
            )
            for each in newest[:_MAX_EVENTS]
        )
        children = tuple(map(self._owned, self._children[own.ref]))
        return replace(own, manifest=self._masked(own.ref), events=tuple(events), children=children)

    def _masked(self, ref: ObjectRef) -> Json:
        masker, live = self._run.masker, self._live[ref]
        hides_all = ref.group_kind == kinds.SECRET or ref in self._opaque

        def in_text(value: Any) -> Any:
            return masker.mask(value) if isinstance(value, str) else value

        meta = {key: value for key, value in live["metadata"].items() if key != "managedFields"}
        if "annotations" in meta:
            meta["annotations"] = {
                key: MASK if hides_all or any(part in key for part in _COPIES) else in_text(value)
                for key, value in masker.mask_data(meta["annotations"]).items()
            }
        if "labels" in meta:
            meta["labels"] = masker.mask_data(meta["labels"])
        shown: Json = {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": meta}
        for key in sorted(live.keys() - shown.keys()):
            value = masker.mask_data(live[key])
            is_type = ref.group_kind == kinds.SECRET and key in ("type", "immutable")
            if key == "status":  # It may quote a value in a sentence.
                value = map_scalars(value, in_text)
            elif hides_all and not is_type:
                value = map_scalars(value, lambda _: MASK)
            shown[key] = value
        return shown


def _is_old(obj: Json) -> bool:
    """Whether it is a ReplicaSet that is only kept as history, perhaps with forgotten secrets."""
    counts = dig(obj, "spec", "replicas"), dig(obj, "status", "replicas")
    return obj["kind"] == _REPLICA_SETS.kind and not any(counts)


def _secret_names(value: Any) -> Iterator[str]:
    """Yield the names of the Secrets that a Pod's spec gives to its containers."""
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in ("secret", "secretRef", "secretKeyRef"):
            yield from filter(None, (dig(item, "name"), dig(item, "secretName")))
        else:
            yield from _secret_names(item)
    for item in value if isinstance(value, list) else ():
        yield from _secret_names(item)


def _time_of(event: Json) -> str:
    seen = dig(event, "series", "lastObservedTime") or event.get("lastTimestamp")
    return str(seen or event.get("eventTime") or event["metadata"]["creationTimestamp"])
