"""Work out what a release without history applied, so that the first change can be rolled back.

An object that the run leaves as it is has its new manifest. Any other is rebuilt from the live
fields that the bundle's field manager holds. That is trusted only if the inventory shows that those
are still the fields which were applied, since whoever edits a field takes it from its manager.
"""

import dataclasses
from collections import defaultdict

from msgspec.structs import replace

from flotil.engine.apply.desired import DesiredObject, manifest_digest
from flotil.engine.apply.normalize import normalize
from flotil.engine.changeset import ChangeSet
from flotil.engine.history.archive import ArchiveError
from flotil.engine.history.extract import extract
from flotil.engine.inventory.entries import InventoryEntry
from flotil.engine.masking.secret_fields import past_secrets
from flotil.engine.model.plan import Action
from flotil.engine.model.rendered import Rendered
from flotil.engine.observe import read_full_objects
from flotil.engine.ownership.managed_fields import fields_digest, held_fields
from flotil.engine.ownership.object_policy import ObjectSettings
from flotil.engine.ownership.owner_labels import SHARED_MANAGER, with_metadata
from flotil.kube import Resource
from flotil.manifests import Json, Manifest, ObjectRef, Origin, dig, kinds, maps
from flotil.sources.model import Omissions, ReleaseState
from flotil.spec import BundleSpec
from flotil.util.derivation import scalars
from flotil.util.masking import DerivedValue
from flotil.util.secret_forms import MIN_SECRET_LENGTH
from flotil.util.tasks import for_each


class Baseline:
    """The state that a change starts from. Read it before the run writes any object."""

    def __init__(self, change_set: ChangeSet) -> None:
        self._run, self._change_set = change_set.run, change_set
        self._inventory = change_set.snapshot.inventory
        self._desired = {each.ref: each for each in change_set.hooks.declared}
        self._desired |= {ref: step.desired for ref, step in change_set.steps.items()}
        self._withheld = self._run.rendered.omissions.withheld
        self._listed = {
            ref: entry
            for ref, entry in self._inventory.entries.items()
            if not entry.undeclared and ref not in self._withheld
        }
        self._changed = {ref: e for ref, e in self._listed.items() if not self._is_unchanged(e)}
        self._secrets: set[str] = set(self._run.rendered.secrets)

    @property
    def differs(self) -> bool:
        """Whether the run changes what is declared, and does not only repair it."""
        steps = self._change_set.steps
        adds = any(step.writes and ref not in self._listed for ref, step in steps.items())
        return bool(self._listed) and (adds or any(not e.hook for e in self._changed.values()))

    @property
    def objects(self) -> list[tuple[ObjectRef, bool]]:
        """Each object that `read` may give, and whether it may hold a secret."""
        hooks = (ObjectRef.of(body) for _, body in self._change_set.snapshot.hooks.manifests)
        refs = {*self._listed, *self._inventory.ignored, *hooks}
        return [
            (ref, ref in self._changed or (ref in self._desired and self._desired[ref].has_secrets))
            for ref in refs
        ]

    async def read(self) -> tuple[Rendered, BundleSpec]:
        """Raises ArchiveError if the old manifests cannot be known, or ApiError."""
        run, snapshot = self._run, self._change_set.snapshot
        if self._inventory.unfinished:
            raise ArchiveError("are unknown, because the apply before this one did not finish")
        wanted = {
            ref: Resource(ref.group, entry.version, ref.kind, entry.plural, bool(ref.namespace))
            for ref, entry in self._changed.items()
        }
        live: dict[ObjectRef, Json | None] = {**await read_full_objects(run, wanted)}

        async def get(ref: ObjectRef) -> None:
            live[ref] = await run.client.get(wanted[ref], ref.namespace, ref.name)

        await for_each(wanted.keys() - live.keys(), get, run.concurrency)
        rebuilt = (self._rebuild(entry, live[ref]) for ref, entry in sorted(self._changed.items()))
        manifests = [*self._unchanged(), *filter(None, rebuilt)]
        named = {(each.body["kind"], each.body["metadata"]["name"]) for each in manifests}
        manifests += [
            Manifest(body, _origin(source))
            for source, body in snapshot.hooks.manifests
            if (body["kind"], body["metadata"]["name"]) not in named
        ]
        stored, used = self._inventory.releases, {each.origin.release for each in manifests}
        releases = (
            dataclasses.replace(each, state=state, is_new=False, digest="", inputs={})
            for each in run.rendered.releases
            if each.id.key in used
            for old in [stored.get(each.id.key)]
            for state in [ReleaseState(old.revision, old.upgrade) if old else ReleaseState()]
        )
        rendered = Rendered(
            manifests=manifests,
            secrets=frozenset(self._secrets),
            omissions=Omissions(withheld=self._withheld),
            generated=tuple(snapshot.hooks.generated),
            releases=tuple(releases),
        )
        return rendered, self._spec(named)

    def _is_unchanged(self, entry: InventoryEntry) -> bool:
        desired, step = self._desired.get(entry.ref), self._change_set.steps.get(entry.ref)
        if step and (step.is_read_only or step.borrowed):
            return True
        if desired is None or not desired.has_digest(entry.digest):
            return False
        # No digest covers a secret value, but the plan has compared it with the live one.
        return not desired.has_secrets or (step is not None and step.action is Action.UNCHANGED)

    def _unchanged(self) -> list[Manifest]:
        refs = (self._listed.keys() - self._changed.keys()) | self._inventory.ignored
        namespaces: defaultdict[ObjectRef, set[str]] = defaultdict(set)
        for ref in refs:
            namespaces[ref._replace(namespace="")].add(ref.namespace)
        own, found = self._run.bundle_id.namespace, []
        for manifest in self._run.rendered.manifests:
            ref = ObjectRef.of(manifest.body)
            if namespaces[ref._replace(namespace="")] & {"", ref.namespace or own}:
                found.append(manifest)
        return found

    def _rebuild(self, entry: InventoryEntry, live: Json | None) -> Manifest | None:
        ref, desired = entry.ref, self._desired.get(entry.ref)
        # What has run, and may be gone since, is not run again by a rollback.
        is_optional = entry.hook or (bool(entry.outcome) and live is None)
        if is_optional and (live is None or ref.group_kind in kinds.RUN_ONCE):
            return None
        if not entry.digest:
            raise ArchiveError(f"are unknown, because the last apply did not write {ref}")
        if live is None or live["metadata"]["uid"] != entry.uid:
            raise ArchiveError(f"are unknown, because {ref} was deleted after it was applied")
        meta, bundle_id = live["metadata"], self._run.bundle_id
        manager = bundle_id.manager_on(meta)
        origin = dataclasses.replace(
            _origin(entry.source),
            from_crds=entry.is_chart_crd,
            release=desired.origin.release if desired else "",
        )
        body = extract(live, held_fields(meta, manager) or {})
        if entry.replicas and (replicas := dig(live, "spec", "replicas")) is not None:
            body.setdefault("spec", {})["replicas"] = replicas  # It may have been scaled since.
        body = normalize(ref, Manifest(body, origin), shared=False)
        is_exact = entry.digest == manifest_digest(ref, body, ObjectSettings(), bundle_id)
        entries = (each for each in maps(meta, "managedFields") if each.get("manager") == manager)
        is_applied = [(each["operation"], each["apiVersion"]) for each in entries] == [
            ("Apply", live["apiVersion"])
        ]
        if not (is_exact or (is_applied and entry.fields == fields_digest(meta, manager))):
            how = "was edited after it was applied" if entry.fields else "is not applied whole"
            raise ArchiveError(f"are unknown, because {ref} {how}")
        self._secrets |= self._old_secrets(entry, body, desired, is_exact=is_exact)
        if manager == SHARED_MANAGER:
            body = with_metadata(body, {"annotations": {"flotil.dev/shared": "true"}})
        return Manifest(body, origin)

    def _old_secrets(
        self, entry: InventoryEntry, body: Json, desired: DesiredObject | None, *, is_exact: bool
    ) -> set[DerivedValue]:
        """Return the values that may have been secret. A Secret's own are masked in any case."""
        declared = desired.body if desired else {}
        if entry.secret_paths is not None or entry.ref.group_kind == kinds.SECRET:
            return past_secrets(body, entry.secret_paths or (), declared)
        # The old digest blanked each secret, unless a chart or a controller had encoded it.
        if is_exact and "/templates/" not in entry.source and self._inventory.driver.kind == "cli":
            return set()
        public = {*scalars(declared), body["apiVersion"], *entry.ref}
        old = set(scalars(body)) - public
        return {DerivedValue(each) for each in old if len(each) >= MIN_SECRET_LENGTH}

    def _spec(self, named: set[tuple[str, str]]) -> BundleSpec:
        """Take the settings that the inventory stored, and those new ones that fit old objects."""
        spec, inventory = self._run.spec, self._inventory
        new = {(ref.kind, ref.name) for ref in self._desired} - named
        exports = (
            each
            for each in spec.exports
            if (each.from_resource.kind, each.from_resource.name) not in new
        )
        return replace(
            spec,
            objects=tuple(replace(rule, optional=bool(rule.target)) for rule in spec.objects),
            readiness_checks=(),
            exports=inventory.exports or tuple(exports),
            deletion_groups=inventory.deletion_groups or None,
            scope="namespace" if inventory.is_namespace_scoped else "cluster",
        )


def _origin(source: str) -> Origin:
    file, _, line = source.rpartition(":")
    return Origin(file, int(line)) if line.isdecimal() else Origin(source)
