"""Decide whether each Helm release is installed, upgraded or left as it is, and at which revision.

A release is first rendered just as it was last applied. Only if that gives other content is it
rendered as the next upgrade. An install does not show what only an upgrade renders, so its chart
and values are compared too. Its templates and its hooks both go by this one decision.
"""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Self

from flotil.engine.changeset import ChangeSet
from flotil.engine.context import RunContext
from flotil.engine.hooks.annotations import HELM_HOOK, INSTALL, UPGRADE, has_hook_annotation
from flotil.engine.hooks.changes import has_changed
from flotil.engine.hooks.releases import shows_an_install
from flotil.engine.hooks.store import HOOK_STORE_KEY, HookStore, PendingHooks
from flotil.engine.inventory.record import Inventory, ReleaseRecord
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.model.plan import Action
from flotil.engine.model.rendered import Release, Rendered
from flotil.engine.ownership.managed_fields import digest
from flotil.engine.ownership.object_policy import POLICY
from flotil.engine.ownership.owner_labels import BundleId
from flotil.engine.ownership.siblings import SiblingReader, other_bundles_of
from flotil.engine.planner import plan_changes
from flotil.engine.render.release_state import read_installed, read_store_if_allowed
from flotil.engine.render.renderer import Renderer
from flotil.engine.snapshot import read_snapshot
from flotil.errors import InputError
from flotil.kube import SECRETS, ApiError
from flotil.manifests import (
    Json,
    Manifest,
    ObjectRef,
    Origin,
    annotations_of,
    dig,
    kinds,
    labels_of,
)
from flotil.sources.model import (
    GeneratedRecord,
    InstallState,
    ReleaseId,
    ReleaseState,
    RenderTarget,
)
from flotil.util.tasks import gather


@dataclass
class _Decision:
    """The state to render, and those to try in turn for as long as the content differs."""

    id: ReleaseId
    state: ReleaseState
    later: list[ReleaseState] = field(default_factory=list)
    is_new: bool = False
    is_guess: bool = False
    """Whether nothing is recorded, so that only a render can show which objects to look for."""
    is_adopted: bool = False
    hashes: set[str] = field(default_factory=set, repr=False)
    """Those of the last render's chart and values. Several sources may be one release."""

    @classmethod
    def repeating(cls, release: ReleaseId, record: ReleaseRecord) -> Self:
        last = max(record.revision, record.latest)
        following = ReleaseState(last + 1, upgrade=record.owed != INSTALL)
        return cls(release, ReleaseState(record.revision, record.upgrade), [following])

    @property
    def inputs(self) -> dict[str, str]:
        """The entry for `HookStore.inputs`. With the revision in its key, a stale one is unused."""
        if self.state.upgrade or not any(self.hashes):
            return {}
        return {f"{self.id.key}@{self.state.revision}": digest(sorted(self.hashes))}


class ReleaseTracker:
    """Renders a bundle for one cluster. Its first render makes the decisions for all later ones."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._decisions: dict[str, _Decision] = {}
        self._inventory = Inventory()
        self._is_read = False
        self._givers: dict[BundleId, Inventory] = {}
        """The bundles of the project that hand a release over, whose state then counts as ours."""
        self._live: dict[ObjectRef, Json | None] = {}

    async def render(self, renderer: Renderer, target: RenderTarget) -> Rendered:
        # What a dependency exports is secret, but the renderer is not told so.
        names = [name for each in self._run.spec.depends_on for name in each.vars]
        exports = frozenset(filter(None, map(target.vars.get, names)))
        target, is_settled = replace(target, release=self._state_of), False
        while not is_settled:
            for decision in self._decisions.values():
                decision.hashes.clear()
            if self._givers:
                target = replace(target, installed=self._installed, generated=self._generated)
            rendered = await renderer.render(target)
            if not self._decisions:
                return rendered
            rendered = self._with_namespaces(rendered)
            known = replace(rendered, secrets=rendered.secrets | exports)
            is_private = bool(known.secrets) or any(
                ObjectRef.of(each.body).group_kind == kinds.SECRET for each in known.manifests
            )
            if await self._find_givers(rendered):
                continue
            store = None
            if is_private or any(any(each.hashes) for each in self._decisions.values()):
                store = await self._read_store()
            is_settled = await self._settle(known, store)
        releases = (
            Release(
                id=each.id,
                state=each.state,
                is_new=each.is_new,
                is_adopted=each.is_adopted,
                digest="" if is_private and store is None else _digest(rendered, key),
                is_private=is_private,
                inputs={} if store is None else each.inputs,
            )
            for key, each in sorted(self._decisions.items())
        )
        return replace(rendered, releases=tuple(releases))

    async def _state_of(self, release: ReleaseId, inputs: str) -> ReleaseState:
        if release.key not in self._decisions:
            if not self._is_read:
                self._inventory = await InventoryStore(self._run.client, self._run.bundle_id).read()
                self._is_read = True
            if record := self._record_of(release.key):
                decision = _Decision.repeating(release, record)
            else:
                revision = await self._helm_revision(release)
                decision = _Decision(release, ReleaseState(revision or 1, bool(revision)))
                decision.is_guess = True
            self._decisions.setdefault(release.key, decision)
        self._decisions[release.key].hashes.add(inputs)
        return self._decisions[release.key].state

    def _record_of(self, key: str) -> ReleaseRecord | None:
        records = (each.releases.get(key) for each in (self._inventory, *self._givers.values()))
        return next(filter(None, records), None)

    async def _find_givers(self, rendered: Rendered) -> bool:
        """Look for bundles that own a release's objects. Return True if one is newly found."""
        run, known = self._run, len(self._givers)
        siblings = SiblingReader(run, self._inventory, preview=True)
        for key, decision in list(self._decisions.items()) if siblings.project else ():
            # A run that was killed may have stored the record, and none of what goes with it.
            is_open = decision.is_guess or (self._inventory.unfinished and decision.later)
            refs = self._objects_of(decision.id, rendered) if is_open else []
            for live in filter(None, await gather(map(self._read_live, refs))):
                for owner in other_bundles_of(live, run.bundle_id):
                    if (inventory := await siblings.read(owner)) and key in inventory.releases:
                        self._givers[owner] = inventory
            if decision.is_guess and (record := self._record_of(key)):
                self._decisions[key] = _Decision.repeating(decision.id, record)
                known = -1
        return len(self._givers) > known

    async def _installed(self) -> InstallState:
        run, theirs = self._run, (each.entries.items() for each in self._givers.values())
        origins = {ref: entry.source for entries in theirs for ref, entry in entries}
        own = await read_installed(run.client, run.bundle_id)
        return replace(own, origins={**origins, **own.origins})

    async def _generated(self) -> list[GeneratedRecord] | None:
        store = await self._read_store()
        return None if store is None else store.generated

    async def _read_store(self) -> HookStore | None:
        """Read the Secret beside the inventory, and fill it in from those of the givers."""
        run = self._run
        store = await read_store_if_allowed(run.client, run.bundle_id)
        for giver in self._givers:
            if store is not None and (theirs := await read_store_if_allowed(run.client, giver)):
                # A record covers the inventory's namespace. Without one, live values are kept.
                is_usable = giver.namespace == run.bundle_id.namespace
                store = replace(
                    store,
                    generated=[*(theirs.generated if is_usable else ()), *store.generated],
                    releases=theirs.releases | store.releases,
                    inputs=(theirs.inputs if is_usable else {}) | store.inputs,
                )
        return store

    async def _read_live(self, ref: ObjectRef) -> Json | None:
        """Read an object's metadata, once."""
        client = self._run.client
        if ref not in self._live:
            resource, live = (await client.discover()).find(*ref.group_kind), None
            try:
                if resource:
                    live = await client.get(resource, *ref[2:], metadata_only=True)
            except ApiError as error:
                if error.status != 403:  # The planner reads it too, and reports this error.
                    raise
            self._live[ref] = dig(live, "metadata")
        return self._live[ref]

    async def _helm_revision(self, release: ReleaseId) -> int:
        """Read the number of Helm's own last revision, or 0 if there is none to be seen."""
        run, selector = self._run, f"owner=helm,name={release.name}"
        if run.is_namespace_scoped and release.namespace != run.bundle_id.namespace:
            return 0
        try:
            found = await run.client.list(
                SECRETS, release.namespace, labels=selector, metadata_only=True
            )
        except ApiError as error:
            if error.status != 403:
                raise
            return 0
        numbers = (labels_of(each["metadata"]).get("version", "") for each in found.items)
        return max(
            (int(text) for text in numbers if text.isdecimal() and len(text) < 10), default=0
        )

    async def _settle(self, rendered: Rendered, store: HookStore | None) -> bool:
        """Check each decision against its render. Return False if any now needs another render."""
        is_settled, plan = True, None
        for key, decision in self._decisions.items():
            state = decision.state
            if decision.is_guess:
                await self._recognize(decision, rendered)
            while decision.state == state and decision.later:
                is_same = self._compare_digests(key, rendered, store)
                if is_same is None:
                    plan = plan or await self._plan(rendered)
                    is_same = plan is not None and not await _changes(decision, plan)
                if is_same:
                    decision.later = []
                else:
                    decision.state = decision.later.pop(0)
                    decision.is_new |= not decision.later
            is_settled &= decision.state == state
        return is_settled

    async def _recognize(self, decision: _Decision, rendered: Rendered) -> None:
        """Find out whether a release without a record is installed, by flotil or another tool."""
        inventory, own = self._inventory, self._objects_of(decision.id, rendered)
        listed = {ref for ref, entry in inventory.entries.items() if not entry.undeclared}
        pending, decision.is_guess = PendingHooks.of(inventory), False
        if own:
            is_listed = any({ref, ref._replace(namespace="")} & listed for ref in own)
        else:
            is_listed = bool(listed or pending.is_recorded) and not inventory.releases
        if is_listed and not _is_installing(inventory):
            # Earlier releases of flotil kept no record, and rendered revision 1 in either way.
            prefix = decision.id.key.removesuffix(decision.id.chart)
            former = [r.revision for key, r in inventory.releases.items() if key.startswith(prefix)]
            revision = max(former, default=1)
            decision.state = ReleaseState(revision, upgrade=revision > 1)
            decision.later = [ReleaseState(n, upgrade=True) for n in (revision, revision + 1)]
        elif not is_listed and (
            await self._is_installed_by_another(own) if own else decision.state.upgrade
        ):
            decision.state = decision.state._replace(upgrade=True)
            decision.later = [ReleaseState(decision.state.revision + 1, upgrade=True)]
            decision.is_new = decision.is_adopted = True
        else:
            decision.state, decision.is_new = ReleaseState(), True

    def _objects_of(self, release: ReleaseId, rendered: Rendered) -> list[ObjectRef]:
        """Return the objects that could show an install. Hooks run before one."""
        refs = (
            ObjectRef.of(each.body)
            for each in rendered.manifests
            if each.origin.release == release.key
            and not (each.origin.from_crds or has_hook_annotation(each.body["metadata"]))
        )
        return [
            ref._replace(namespace=ref.namespace or release.namespace)
            for ref in refs
            if ref.group_kind not in kinds.CONTAINERS
        ]

    async def _is_installed_by_another(self, refs: list[ObjectRef]) -> bool:
        # What a destroy or a prune has kept, such as a claim, is still listed and proves nothing.
        kept = self._inventory.entries.keys()
        refs = [ref for ref in refs if kept.isdisjoint((ref, ref._replace(namespace="")))]

        async def shows(ref: ObjectRef) -> bool:
            live = await self._read_live(ref)
            return bool(live and shows_an_install(ref, live, self._run.bundle_id))

        return any(await gather(map(shows, refs[:1]))) or any(await gather(map(shows, refs[1:])))

    def _compare_digests(
        self, key: str, rendered: Rendered, store: HookStore | None
    ) -> bool | None:
        """Say whether the content is what was last applied, or None if only a plan can tell."""
        record, current = self._record_of(key), _digest(rendered, key)
        stored, inputs = store.inputs if store else {}, self._decisions[key].inputs
        if record and any(stored.get(name, new) != new for name, new in inputs.items()):
            return False
        if record and current in (record.digest, store and store.releases.get(key)):
            return True
        # An object that a chart renders only once changes the digest, and nothing else.
        return False if record and record.digest and not rendered.omissions.withheld else None

    async def _plan(self, rendered: Rendered) -> ChangeSet | None:
        """Plan an apply of this render. Return None if it cannot be one, as the next render may."""
        run = self._run
        # Without an adoption, what the run leaves alone, as from crds/, must not look like a write.
        adopt = run.options.adopt or any(each.is_adopted for each in self._decisions.values())
        # Other bundles are not rendered for this, because their renders may be waiting for ours.
        project = run.request.project and replace(run.request.project, declared=_declares_nothing)
        options = replace(run.options, adopt=adopt)
        request = replace(run.request, review=None, options=options, project=project)
        trial = RunContext(request, run.connection)
        trial.use(rendered)
        # A status or a render needs no access to Secrets. A real plan reports the lack of it.
        is_readable = not self._inventory.header.get(HOOK_STORE_KEY) or (
            await read_store_if_allowed(run.client, run.bundle_id) is not None
        )
        with contextlib.suppress(InputError), trial.masker.masking_errors():
            async with contextlib.aclosing(trial):
                snapshot = await read_snapshot(trial, trial.store.read(), auxiliary=is_readable)
                return await plan_changes(trial, snapshot, check_creations=False)
        return None

    def _with_namespaces(self, rendered: Rendered) -> Rendered:
        """Add the Namespaces that `createNamespace` asks for. As in Helm, nothing deletes them."""
        if not self._run.options.create_namespace:
            return rendered
        declared = {ObjectRef.of(each.body) for each in rendered.manifests}
        declared.add(kinds.namespace_ref(self._run.bundle_id.namespace))
        marks = {POLICY: "fallback", "helm.sh/resource-policy": "keep"}
        added = [
            Manifest(
                {
                    "apiVersion": "v1",
                    "kind": "Namespace",
                    "metadata": {"name": name, "annotations": marks},
                },
                Origin("helm.namespace"),
            )
            for name in sorted({each.id.namespace for each in self._decisions.values()})
            if kinds.namespace_ref(name) not in declared
        ]
        return replace(rendered, manifests=[*added, *rendered.manifests])


async def _declares_nothing(_: str) -> None:
    return None


def _is_installing(inventory: Inventory) -> bool:
    """Whether a bundle that has no record of its releases has yet to finish its first apply."""
    pending = PendingHooks.of(inventory)
    if pending.is_recorded:
        return pending.operation_due == INSTALL
    # Without hooks, an install ends once every object is written. An adoption is no install.
    is_adopted = any(entry.adopted for entry in inventory.entries.values())
    return inventory.unfinished is not None and not (inventory.revision or is_adopted)


async def _changes(decision: _Decision, plan: ChangeSet) -> bool:
    if not decision.is_adopted:
        return await has_changed(
            plan.run, plan.snapshot, plan.hooks.declared, plan.steps, decision.id
        )
    # An adoption removes the other tool's labels and annotations, which are no content.
    return any(
        step.error
        or step.action is Action.CREATE
        or any(f.op != "remove" or not f.path.startswith("metadata.") for f in step.fields)
        for step in plan.steps.values()
        if step.desired.origin.release == decision.id.key and not step.desired.origin.from_crds
    )


def _digest(rendered: Rendered, key: str) -> str:
    """Digest a release's objects and upgrade hooks, with all their values."""
    own = (each.body for each in rendered.manifests if each.origin.release == key)
    return digest(
        sorted(
            digest(body)
            for body in own
            if UPGRADE in annotations_of(body["metadata"]).get(HELM_HOOK, UPGRADE).lower()
        )
    )
