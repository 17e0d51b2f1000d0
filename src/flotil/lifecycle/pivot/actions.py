"""Run a recipe's steps, and undo them.

A step records how to undo a change before it makes it. Only the first entry for an object is kept,
so a repeated step still knows what was there before the pivot.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from flotil import api
from flotil.engine import BundleId, DeleteGate, InventoryStore
from flotil.lifecycle import capi
from flotil.lifecycle.cluster_client import ClusterClient, ObjectMap, StaleObjectError
from flotil.lifecycle.model import refuse_if_any
from flotil.lifecycle.move import pause
from flotil.lifecycle.move.copier import Copier
from flotil.lifecycle.move.record import MoveEntry
from flotil.lifecycle.pivot import checks, wait_step
from flotil.lifecycle.pivot.inputs import RecipeInputs
from flotil.lifecycle.pivot.record import PivotRecord, PivotSecret, UndoEntry
from flotil.manifests import Json, ObjectRef
from flotil.manifests.patches import merge_patch
from flotil.spec import pivot as recipe
from flotil.spec.durations import parse_duration
from flotil.spec.pivot import StepSpec

_KEPT_METADATA = ("name", "namespace", "labels", "annotations", "finalizers")


@dataclass(frozen=True)
class StepActions:
    source: ClusterClient
    target: ClusterClient
    inputs: RecipeInputs
    secret: PivotSecret
    record: PivotRecord
    save: Callable[[], Awaitable[None]]
    deleted: dict[str, ObjectMap] = field(default_factory=dict, repr=False)
    """What this run has read of each step's deleted objects. An abort removes their Secret."""

    def side(self, at: recipe.StepCluster) -> ClusterClient:
        return self.source if at == "source" else self.target

    async def record_undo(self, *entries: UndoEntry) -> None:
        known = {(each.step, each.ref) for each in self.record.objects}
        if new := [each for each in entries if (each.step, each.ref) not in known]:
            self.record.objects += new
            await self.save()

    async def select(self, side: ClusterClient, step: StepSpec) -> ObjectMap:
        found, missing = await self.inputs.find(side, step.objects)
        if missing:
            raise checks.not_found_error(side, step, missing[0])
        refuse_if_any(await checks.check_step(side, step, found))
        return found

    async def run(self, step: StepSpec) -> None:
        """Run any step but `move` and `agents`, which the runner starts itself."""
        match action := step.action:
            case recipe.ApplyAction():
                await self._apply(step, action)
            case recipe.WaitAction():
                await wait_step.wait(self.side(action.at), step, action, self.inputs)
            case recipe.DeleteAction():
                await self._delete(step, action)
            case recipe.CopyAction():
                await self._copy(step)
            case recipe.RestoreAction():
                await self._restore(action)
            case recipe.ScaleAction() | recipe.PatchAction() | recipe.LabelAction():
                await self._patch(step, action)

    async def _apply(self, step: StepSpec, action: recipe.ApplyAction) -> None:
        side, bundle = self.side(action.at), await self.inputs.bundle(step, action)
        bundle_id = BundleId(bundle.name, bundle.namespace or "")
        if bundle_id.namespace == self.inputs.cluster.namespace:
            await side.ensure_namespace(bundle_id.namespace, self.source)
        # An abort must not destroy a bundle that an earlier pivot left there.
        if (await InventoryStore(side.client, bundle_id).read()).meta is None:
            ref = ObjectRef(*capi.BUNDLE, bundle_id.namespace, bundle_id.name)
            await self.record_undo(UndoEntry(step.name, "apply", action.at, ref))
        seconds = parse_duration(step.timeout)
        # The engine times out just before the step does, so its error says what it waited for.
        await api.apply(bundle, side.cluster, create_namespace=True, timeout=seconds * 0.95)

    async def _patch(self, step: StepSpec, action: checks.PatchingAction) -> None:
        side, patch = self.side(action.at), checks.patch_of(action)
        found = await self.select(side, step)
        undo = {ref: reverse_patch(patch, live) for ref, live in found.items()}
        await self.record_undo(
            *(UndoEntry(step.name, "patch", action.at, r, undo[r]) for r in undo)
        )
        for ref, live in found.items():
            patched = await side.edit(live, functools.partial(_patch_if_changed, patch))
            # The server silently drops a field that the kind's storage version lacks.
            if patched and (lost := _first_dropped(patch, patched)):
                version = patched["apiVersion"]
                problem = f"step {step.name} cannot set {lost} of {ref} in {version}"
                raise side.error(problem, ref, remedy="Write the field as that version has it.")

    async def _delete(self, step: StepSpec, action: recipe.DeleteAction) -> None:
        side = self.side(action.at)
        if not any(each.step == step.name for each in self.record.objects):
            await self.save_deleted(step.name, action.at, await self.select(side, step))
        for saved in (await self._saved(step.name)).values():
            await delete_orphaning(side, saved)

    async def save_deleted(self, step: str, at: recipe.StepCluster, found: ObjectMap) -> None:
        """Save the objects as they were before the step's first attempt to delete them."""
        if not any(each.step == step for each in self.record.objects):
            saved = [{k: v for k, v in obj.items() if k != "status"} for obj in found.values()]
            await self.secret.put(f"deleted-{step}", msgspec.json.encode(saved))
            await self.record_undo(*(UndoEntry(step, "delete", at, ref) for ref in found))

    async def _copy(self, step: StepSpec) -> None:
        source = self.source
        found = await self.select(source, step)
        for ref in found:
            if ref.group_kind in capi.EXCLUSIVE_KINDS | capi.ADDRESS_POOLS:
                raise source.error(f"step {step.name}: {ref} can be moved, but not copied", ref)
        await self.record_undo(*(UndoEntry(step.name, "copy", "target", ref) for ref in found))
        # A copied status would make a later wait believe that the target's operator is done.
        await self.copy_objects({ref: _without_status(live) for ref, live in found.items()})

    async def copy_objects(self, objects: ObjectMap) -> None:
        await self.target.open()
        await self.target.ensure_namespaces(objects, self.source)
        copier = Copier(self.target, self.record.id, pauses=False)
        await copier.copy_all(list(map(_copy_entry, objects)), objects)

    async def _restore(self, action: recipe.RestoreAction) -> None:
        for side in (self.source, self.target) if action.at == "both" else (self.side(action.at),):
            await side.open()
            for entry in self.record.objects:
                if entry.step == action.step:
                    await self.undo(entry, side)

    async def undo(self, entry: UndoEntry, side: ClusterClient) -> None:
        match entry.action:
            case "apply":
                await self._uninstall(entry, side)
            case "patch":
                for live in (await side.get_all([entry.ref])).values():
                    await side.edit(live, functools.partial(_patch_if_changed, entry.patch))
            case "generate":
                await _remove_generated(side, BundleId(entry.ref.name, entry.ref.namespace))
            case "copy":
                await Copier(side, self.record.id).discard([_copy_entry(entry.ref)])
            case "suspend":
                await pause.unpause_refs(side, [entry.ref], self.record.id)
            case "delete":
                await _recreate(side, (await self._saved(entry.step))[entry.ref])

    async def _uninstall(self, entry: UndoEntry, side: ClusterClient) -> None:
        """Destroy the bundle, unless another Cluster has since arrived and may need it."""
        if entry.at == "target":
            await side.open()
            here = await side.list_objects(capi.CLUSTER, entry.ref.namespace, metadata_only=True)
            if others := sorted(here.keys() - {self.inputs.cluster}):
                side.operation.say(f"leaving the bundle {entry.ref.name}: {others[0]} may need it")
                return
        await api.destroy(entry.ref.name, side.cluster, namespace=entry.ref.namespace)

    async def _saved(self, step: str) -> ObjectMap:
        if step not in self.deleted:
            if not (data := await self.secret.get(f"deleted-{step}")):
                raise self.source.error(f"the pivot's Secret has lost what {step} deleted")
            self.deleted[step] = {ObjectRef.of(obj): obj for obj in msgspec.json.decode(data)}
        return self.deleted[step]


def reverse_patch(patch: Json, live: Json) -> Json:
    """Return the patch that restores only the fields that `patch` sets, and leaves others alone."""
    return {
        key: reverse_patch(value, live.get(key) or {})
        if isinstance(value, dict) and isinstance(live.get(key) or {}, dict)
        else live.get(key)
        for key, value in patch.items()
    }


def _patch_if_changed(patch: Json, live: Json) -> Json | None:
    return None if merge_patch(live, patch) == live else patch


def _first_dropped(patch: Json, patched: Json, path: str = "") -> str | None:
    """Find a field that the patch sets and the result lacks. Empty values may be left out."""
    for key, value in patch.items():
        if isinstance(value, dict) and isinstance(below := patched.get(key, {}), dict):
            if lost := _first_dropped(value, below, f"{path}.{key}"):
                return lost
        elif value and key not in patched:
            return f"{path}.{key}"
    return None


def _copy_entry(ref: ObjectRef) -> MoveEntry:
    return MoveEntry(ref=ref, uid=str(ref), wave=0, stays="the recipe copies it")


def _without_status(live: Json) -> Json:
    meta = {key: value for key, value in live["metadata"].items() if key != "finalizers"}
    return {key: value for key, value in live.items() if key != "status"} | {"metadata": meta}


async def delete_orphaning(side: ClusterClient, saved: Json) -> None:
    """Delete the object and wait until it is gone. What it owns or has deployed stays.

    Argo CD goes on with a sync whose Application is deleted, and could recreate what has moved. So
    an Application is deleted only at a resourceVersion at which it has no `operation`.
    """
    ref = ObjectRef.of(saved)
    while live := await side.reread(saved):
        if "deletionTimestamp" in live["metadata"]:
            await _wait_for_deletion(side, ref)
        elif ref.group_kind == capi.APPLICATION and live.get("operation"):
            side.operation.say(f"waiting on {side.name} for the sync of {ref} to end")
            await asyncio.sleep(wait_step.POLL)
        else:
            with contextlib.suppress(StaleObjectError):
                await side.delete(live, DeleteGate(side.client), cascade=False)


async def _remove_generated(side: ClusterClient, bundle_id: BundleId) -> None:
    """Destroy a bundle that a handover wrote in the name of the ClusterDef's driver."""
    entries = (await InventoryStore(side.client, bundle_id).read()).entries
    applications = await side.get_all(ref for ref in entries if ref.group_kind == capi.APPLICATION)
    for live in applications.values():
        if bundle_id.has_owner_label(live["metadata"]):
            await delete_orphaning(side, live)
    if projects := {ref.name for ref in entries if ref.kind == "AppProject"}:
        for ref, live in (await side.list_objects(capi.APPLICATION, bundle_id.namespace)).items():
            if live["spec"]["project"] in projects:
                side.operation.say(f"leaving the bundle {bundle_id.name}: {ref} needs it")
                return
    await api.destroy(bundle_id.name, side.cluster, namespace=bundle_id.namespace, take_over=True)


async def _wait_for_deletion(side: ClusterClient, ref: ObjectRef) -> None:
    side.operation.say(f"waiting on {side.name} for {ref} to be gone")
    await asyncio.sleep(wait_step.POLL / 5)


async def _recreate(side: ClusterClient, saved: Json) -> None:
    ref = ObjectRef.of(saved)
    while (live := await side.get(ref)) and "deletionTimestamp" in live["metadata"]:
        await _wait_for_deletion(side, ref)
    if live is None:
        meta = {key: saved["metadata"][key] for key in _KEPT_METADATA if key in saved["metadata"]}
        body = _without_status(saved) | {"metadata": meta}
        if ref.group_kind == capi.APPLICATION:  # That sync has ended since.
            body.pop("operation", None)
        if ref.namespace:
            await side.ensure_namespace(ref.namespace)
        with contextlib.suppress(StaleObjectError):
            await side.create(body)
    elif live["metadata"]["uid"] == saved["metadata"]["uid"]:
        finalizers = {"metadata": {"finalizers": saved["metadata"].get("finalizers")}}
        await side.edit(live, functools.partial(_patch_if_changed, finalizers))
