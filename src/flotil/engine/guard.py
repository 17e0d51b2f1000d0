"""The delete gate, through which every delete of a user's object passes.

The gate checks the object and everything that the cluster would delete with it, and sends the
DELETE with the checked UID and resourceVersion as preconditions. Whether the bundle owns the object
and should prune it is decided earlier, in `prune/decision.py`. flotil's own records are deleted by
`kube/records.py`.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Container, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

from flotil.engine.context import RunContext
from flotil.engine.history.keys import put_keys_aside
from flotil.engine.inventory.record import Inventory
from flotil.engine.inventory.store import (
    HISTORY_KEY_ROLE,
    HISTORY_ROLE,
    PART_OF_INVENTORY,
    PROJECT_LABEL,
    ROLE,
    InventoryStore,
    project_label,
)
from flotil.engine.model.errors import InventoryError
from flotil.engine.ownership.managed_fields import held_fields
from flotil.engine.ownership.object_policy import DELETABLE, policy_by_rule, protection
from flotil.engine.ownership.owner_labels import BundleId, owners_of
from flotil.engine.prune.data import has_only_copied_protection, is_cluster_api, is_data, is_system
from flotil.engine.prune.owner_graph import GraphCache, GraphNode, Kinds, UnreadableKind
from flotil.errors import RunOption
from flotil.kube import ApiError, Client, Resource
from flotil.manifests import Json, ObjectRef, dig, kinds, labels_of, maps
from flotil.readiness import is_builtin
from flotil.spec import ObjectRule
from flotil.util.text import join_first

_SYSTEM_KINDS = {
    ("", "Endpoints"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("coordination.k8s.io", "Lease"),
}
# Orphaning the dependents of these would leave Pods running, or is not supported by the server.
_ALWAYS_CASCADING = {*kinds.POD_TEMPLATES, kinds.SERVICE, kinds.CRD}
_DATA_HOLDERS = (kinds.CLAIM, kinds.SECRET)


class DeleteRefusedError(Exception):
    """The gate sent no request. The text completes "it is not deleted, because ..."."""


@dataclass(frozen=True, slots=True)
class DeleteVerdict:
    refusal: str = ""
    """Why the object must not be deleted. It is empty if the delete is allowed."""
    note: str = ""
    """What a plan should say about a delete that is allowed."""
    cascade_count: int = 0
    """How many objects of other owners are deleted with it, not counting data."""
    propagation: str = "Background"
    known_note: str = ""
    """The note without what follows from the kinds that could not be listed."""


@dataclass(slots=True)
class _Cascade:
    """The objects that would be deleted along with one object, by UID."""

    nodes: dict[str, GraphNode] = field(default_factory=dict)
    contained: set[str] = field(default_factory=set)
    """The objects that are deleted because their Namespace or CRD is."""
    independent: set[str] = field(default_factory=set)
    """The contained objects that the garbage collector would not have deleted anyway."""
    unreadable: list[UnreadableKind] = field(default_factory=list)


class DeleteGate:
    """Checks and deletes objects on one cluster.

    `writing` wraps each request. `copied` holds the UIDs of objects that a move has copied to
    another cluster, so that deleting them here loses nothing. A `namespace_scoped` gate reads only
    the namespaces of the objects that it checks. `on_hub` makes reasons name fields, not flags.
    Nothing of another bundle of the `project` is ever collected. `gone` is as in `ProjectScope`.
    `removes` says that the bundle itself is going, and needs no key of its history kept.
    """

    def __init__(
        self,
        client: Client,
        *,
        delete_data: bool = False,
        copied: Container[str] = (),
        bundle: BundleId | None = None,
        rules: Sequence[ObjectRule] = (),
        namespace_scoped: bool = False,
        on_hub: bool = False,
        removes: bool = False,
        project: str = "",
        gone: Collection[str] = (),
        writing: Callable[[ObjectRef], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> None:
        self._client, self._bundle, self._writing = client, bundle, writing
        self._delete_data, self._copied = delete_data, copied
        self.delete_data_hint = f"({RunOption.DELETE_DATA.spell(on_hub=on_hub)} deletes it)"
        self._rules = tuple(rule for rule in rules if rule.target and rule.target.name)
        self._project, self._deleted_uids = project, set(gone)
        self._deleted_apis: set[str] = set()
        self._spared: dict[ObjectRef, str] = {}
        self._spared_by_owner: dict[str, dict[str, GraphNode]] = {}
        self._removed_bundle = bundle.hash if bundle and removes else ""
        self._graphs = GraphCache(client, namespace_scoped=namespace_scoped)

    @classmethod
    def of(cls, run: RunContext) -> Self:
        project = run.request.project
        return cls(
            run.client,
            delete_data=bool(run.options.delete_data),
            bundle=run.bundle_id,
            rules=run.spec.objects,
            namespace_scoped=run.is_namespace_scoped,
            removes=run.verb.removes,
            on_hub=run.request.driver.is_controller,
            project=project.name if project else run.store.latest.project,
            gone=project.gone if project else (),
            writing=run.writing,
        )

    def spare(self, ref: ObjectRef, meta: Json | None, why: str) -> None:
        """Refuse any delete that would cascade to this object. `why` is a relative clause."""
        self._spared[ref] = why
        if meta:
            self._deleted_uids.discard(meta["uid"])
            # The gate must know of this dependent even if RBAC forbids listing its kind.
            for owner in (node := GraphNode(ref, meta)).owner_uids:
                self._spared_by_owner.setdefault(owner, {})[node.uid] = node

    def expect_gone(self, ref: ObjectRef, meta: Json) -> None:
        """Record that the object passed the gate, so that it is no reason to keep another one."""
        self._deleted_uids.add(meta["uid"])
        if ref.group_kind == kinds.API_SERVICE:
            self._deleted_apis.add(ref.name)

    def clear_cache(self) -> None:
        """Call this after anything that may have changed ownerReferences."""
        self._graphs.clear()

    def next_wave(self) -> None:
        """Call this between waves of deletes, because finalizers may have created objects."""
        self._graphs.next_wave()

    async def delete(
        self,
        ref: ObjectRef,
        resource: Resource,
        meta: Json,
        *,
        cascade: bool = True,
        warn: Callable[[str], None] | None = None,
    ) -> Json | None:
        """Delete the version of the object whose metadata is `meta`, or raise DeleteRefusedError.

        Without `cascade` its dependents are orphaned. Returns the server's reply, or None if the
        object was gone. Raises ApiError with status 409 if it changed after `meta` was read.
        """
        self._graphs.drop_stale()
        verdict = await self.judge(ref, resource, meta, cascade=cascade)
        if verdict.refusal:
            raise DeleteRefusedError(verdict.refusal)
        async with self._writing(ref):
            if ref.group_kind == kinds.NAMESPACE:
                await put_keys_aside(self._client, ref.name, warn, but=self._removed_bundle)
            return await self._client.delete(
                resource,
                ref.namespace,
                ref.name,
                uid=meta["uid"],
                resource_version=meta["resourceVersion"],
                propagation=verdict.propagation,
                warn=warn,
            )

    async def judge(
        self,
        ref: ObjectRef,
        resource: Resource,
        meta: Json,
        *,
        cascade: bool = True,
        kept_before: bool = False,
    ) -> DeleteVerdict:
        """Return the verdict that `delete` would act on, without writing.

        A kept object is checked again by every run, so the cheap and usual reasons come first: the
        contents of a Namespace or CRD and, if it was `kept_before`, dependent claims and Secrets.
        """
        root = GraphNode(ref, meta)
        if root.uid not in self._copied:
            if mark := protection(meta):
                return DeleteVerdict(f"it is marked {mark}")
            if self._is_named_by_rule(root):
                return DeleteVerdict("a rule protects it")
            if is_data(ref, meta) and not self._delete_data:
                return DeleteVerdict(f"it holds data {self.delete_data_hint}")
        if ref.group_kind in kinds.CONTAINERS or kept_before:
            only = () if ref.group_kind in kinds.CONTAINERS else _DATA_HOLDERS
            verdict = await self._judge_cascade(root, resource, only, cascade=cascade)
            if verdict.refusal:
                return verdict
        return await self._judge_cascade(root, resource, None, cascade=cascade)

    async def _judge_cascade(
        self, root: GraphNode, resource: Resource, only: Kinds | None, *, cascade: bool
    ) -> DeleteVerdict:
        """Check what would be deleted with the object. `only` limits the kinds of dependents."""
        found = _Cascade()
        try:
            if cascade and (refusal := await self._collect_claims(root, resource, found)):
                return DeleteVerdict(refusal)
            refusal = await self._collect_cascade(root, found, only, cascade=cascade)
            if self._delete_data:
                refusal = refusal or await self._check_other_bundles(found)
        except ApiError as error:
            cause = error.reason or error.status
            return DeleteVerdict(f"what would be deleted with it cannot be read: {cause}")
        if cascade and (staying := self._dependent_to_orphan(root, found)):
            verdict = await self._judge_cascade(root, resource, only, cascade=False)
            note = f"its dependents stay, because of {staying.ref}, {self._why_spared(staying)}"
            return replace(verdict, note="; ".join(filter(None, [verdict.note, note])))
        return self._verdict_for(root, found, refusal, cascade=cascade)

    def _dependent_to_orphan(self, root: GraphNode, found: _Cascade) -> GraphNode | None:
        """Return a dependent that must stay, if orphaning can save it while its owner is deleted.

        The server removes the ownerReferences before the owner, so no race can lose a dependent.
        """
        if _needs_cascade(root.ref):
            return None
        nodes = self._at_risk(found)
        for node in (node for node in nodes if root.uid in node.owner_uids):
            # The garbage collector cannot orphan a kind that it has not discovered yet. And a
            # declared ownerReference would be applied again, so the object would be collected.
            if not is_builtin(node.ref.group) or node.owner_appliers:
                return None
        # Unprotected data keeps its owner, so that a run with deleteData can delete both later.
        if not self._delete_data and any(is_data(*n) and not self._why_protected(n) for n in nodes):
            return None
        return next((node for node in nodes if self._why_spared(node)), None)

    async def _collect_claims(self, root: GraphNode, resource: Resource, found: _Cascade) -> str:
        """Add the claims that are deleted with a StatefulSet, or return why it must stay.

        They are found by name, because its controller may not have set their ownerReferences yet.
        """
        if root.ref.group_kind != kinds.STATEFUL_SET:
            return ""
        spec = dig(await self._client.get(resource, root.ref.namespace, root.ref.name), "spec")
        templates = [dig(t, "metadata", "name") for t in maps(spec, "volumeClaimTemplates")]
        policy = dig(spec, "persistentVolumeClaimRetentionPolicy", "whenDeleted")
        if policy != "Delete" or not templates:
            return ""
        if not self._delete_data:
            return f"its volume claims would be deleted with it {self.delete_data_hint}"
        listing = await self._graphs.contents().objects_of(kinds.CLAIM, root.ref.namespace)
        if listing.unreadable:
            return f"its volume claims may be protected, and {listing.unreadable[0].why}"
        names = re.compile("|".join(re.escape(f"{t}-{root.ref.name}-") + r"\d+" for t in templates))
        found.nodes |= {uid: n for uid, n in listing.nodes.items() if names.fullmatch(n.ref.name)}
        return ""

    async def _collect_cascade(
        self, root: GraphNode, found: _Cascade, only: Kinds | None, *, cascade: bool
    ) -> str:
        """Fill in `found`. Returns a refusal if too much of the cascade could not be read."""
        dependents, graph = self._graphs.dependents(only), self._graphs.contents()
        unknown, queue = "", deque([root, *found.nodes.values()])
        while queue:
            node = queue.popleft()
            reached: list[GraphNode] = []
            if cascade or node is not root:
                listing = await dependents.objects_in(node.ref.namespace)
                reached += listing.by_owner.get(node.uid, ())
                if gaps := [gap for gap in listing.unreadable if self._may_store_objects(gap)]:
                    reached += self._spared_by_owner.get(node.uid, {}).values()
                    found.unreadable = found.unreadable or gaps
                    unknown = unknown or _why_dependents_are_unknown(root, node, gaps)
            elif node.ref.group_kind == kinds.SERVICE_ACCOUNT:
                # The token controller deletes a ServiceAccount's tokens, even if it orphans them.
                secrets = await dependents.objects_of(kinds.SECRET, node.ref.namespace)
                reached += (s for s in secrets.by_owner.get(node.uid, ()) if s.token_account)
            if node.ref.group_kind in kinds.CONTAINERS:
                contents = await graph.contents(node.ref)
                reached += contents.nodes.values()
                found.contained.update(contents.nodes)
                deleted = {*self._deleted_uids, root.uid}
                for uid, item in contents.nodes.items():
                    if uid not in deleted and not await graph.is_collected(item, deleted):
                        found.independent.add(uid)
                if gap := next(
                    (g for g in contents.unreadable if not self._is_api_deleted(g)), None
                ):
                    whose = "its contents" if node is root else f"the contents of {node.ref}"
                    unknown = f"{whose} are unknown, as {gap.why}"
            elif node.ref.group_kind == kinds.CLAIM and self._delete_data:
                reached += await graph.volumes_deleted_with(node)
            for item in reached:
                if not (
                    item.uid in found.nodes
                    or item.uid in self._deleted_uids
                    or item.uid == root.uid
                ):
                    found.nodes[item.uid] = item
                    queue.append(item)
        return unknown

    async def _check_other_bundles(self, found: _Cascade) -> str:
        """Another bundle's inventory may protect an unmarked object, or be of the same project."""
        inventories: dict[BundleId, Inventory] = {}
        for node in self._at_risk(found):
            label = labels_of(node.meta).get(PROJECT_LABEL)
            if (
                label
                and label == project_label(self._project)
                and self._belongs_to_others(node, found)
            ):
                return f"it holds {node.ref}, an inventory of project {self._project}"
            for owner in _other_bundles(node, self._bundle):
                try:
                    if owner not in inventories:
                        inventories[owner] = await InventoryStore(self._client, owner).read()
                except InventoryError:
                    return (
                        f"{node.ref} would be deleted with it, and bundle {owner} may protect that"
                    )
                entry = inventories[owner].entries.get(node.ref)
                if entry and entry.policy not in DELETABLE:
                    return f"{node.ref}, which bundle {owner} protects, would be deleted with it"
                if entry and self._project and inventories[owner].project == self._project:
                    return f"{node.ref}, of the project's bundle {owner}, would be deleted with it"
        return ""

    def _verdict_for(
        self, root: GraphNode, found: _Cascade, refusal: str, *, cascade: bool
    ) -> DeleteVerdict:
        """Combine the findings. A protected object is a clearer reason than the given `refusal`."""
        nodes = self._at_risk(found)
        contained = found.contained if root.ref.group_kind in kinds.CONTAINERS else set()
        for node in nodes:
            if why := self._why_spared(node):
                if node.uid in contained:
                    return DeleteVerdict(f"it holds {node.ref}, {why}")
                hint = f" (remove the ownerReferences of that {node.ref.kind} first)"
                hint = hint if "ownerReferences" in node.meta else ""
                return DeleteVerdict(f"{node.ref}, {why}, would be deleted with it{hint}")
        if refusal:
            return DeleteVerdict(refusal)
        lost = [node for node in nodes if is_data(*node) or self._belongs_to_others(node, found)]
        if lost and not self._delete_data:
            if lost[0].uid in contained:
                return DeleteVerdict(f"it holds {_summary(lost)} {self.delete_data_hint}")
            return DeleteVerdict(
                f"{_summary(lost)} would be deleted with it {self.delete_data_hint}"
            )
        notes = [f"{_summary(lost)} will go with it"] if lost else []
        known = "; ".join(notes)
        hidden = [gap for gap in found.unreadable if (gap.group, gap.kind) in _DATA_HOLDERS]
        if cascade and found.unreadable and not _needs_cascade(root.ref):
            # Dependents that cannot be listed may be protected, so the server orphans them all.
            cascade = False
            notes = notes if root.ref.group_kind in kinds.CONTAINERS else []
            notes.append(f"its dependents, if it has any, stay, as {found.unreadable[0].why}")
        elif cascade and hidden:
            notes.append(f"what it owns goes with it unchecked, as {hidden[0].why}")
        return DeleteVerdict(
            note="; ".join(notes),
            known_note=known,
            cascade_count=sum(not is_data(*node) for node in lost),
            propagation="Background" if cascade else "Orphan",
        )

    def _at_risk(self, found: _Cascade) -> list[GraphNode]:
        nodes = (node for node in found.nodes.values() if node.uid not in self._copied)
        return sorted(nodes, key=lambda node: node.ref)

    def _why_spared(self, node: GraphNode) -> str | None:
        return self._why_protected(node) or self._spared.get(node.ref)

    def _why_protected(self, node: GraphNode) -> str | None:
        if (mark := protection(node.meta)) and not has_only_copied_protection(*node):
            return f"which is marked {mark}"
        return "which a rule protects" if self._is_named_by_rule(node) else None

    def _is_named_by_rule(self, node: GraphNode) -> bool:
        return bool(self._rules) and policy_by_rule(*node, self._rules) not in (None, *DELETABLE)

    def _belongs_to_others(self, node: GraphNode, found: _Cascade) -> bool:
        """Whether the object is someone else's, and not only a dependent of what is deleted."""
        bundle_id, labels = self._bundle, labels_of(node.meta)
        if labels.get(ROLE) in (HISTORY_ROLE, HISTORY_KEY_ROLE):
            return False  # Stored manifests go by their inventory, and keys are put aside.
        if bundle_id and ROLE in labels:
            inventory = bundle_id.namespace, bundle_id.inventory
            is_parent = (node.ref.namespace, node.ref.name) == inventory
            part_of = labels.get(PART_OF_INVENTORY)
            return not (is_parent or part_of == bundle_id.hash or part_of in self._deleted_uids)
        if _other_bundles(node, bundle_id):
            return True
        made_by_kubernetes = node.ref.group_kind in _SYSTEM_KINDS or is_system(node.ref)
        return node.uid in found.independent and not made_by_kubernetes

    def _may_store_objects(self, gap: UnreadableKind) -> bool:
        return not (f".{gap.group}".endswith(".metrics.k8s.io") or self._is_api_deleted(gap))

    def _is_api_deleted(self, gap: UnreadableKind) -> bool:
        return f"{gap.version}.{gap.group}" in self._deleted_apis


def _has_operator(ref: ObjectRef) -> bool:
    """Whether this is a custom resource, whose operator may give it dependents of any kind."""
    return not is_builtin(ref.group) and ref.group_kind != kinds.RESOURCE_GROUP


def _needs_cascade(ref: ObjectRef) -> bool:
    return ref.group_kind in _ALWAYS_CASCADING or _has_operator(ref)


def _why_dependents_are_unknown(
    root: GraphNode, owner: GraphNode, gaps: list[UnreadableKind]
) -> str:
    """Operators keep data in claims and Secrets, so a custom resource stays if those are hidden."""
    # Cluster API objects never own claims, and their users are seldom allowed to list those.
    needed = [kinds.SECRET] if is_cluster_api(root.ref) else _DATA_HOLDERS
    for gap in gaps:
        if (gap.group, gap.kind) in needed and (
            _has_operator(owner.ref) or (_needs_cascade(owner.ref) and not gap.forbidden)
        ):
            return f"it may own data, and {gap.why}"
    return ""


def _other_bundles(node: GraphNode, bundle_id: BundleId | None) -> list[BundleId]:
    """Controllers copy owner labels to their objects, so the field manager must match too."""
    marks = owners_of(node.meta).values()
    return [
        owner
        for owner in (BundleId(mark.bundle, mark.namespace) for mark in marks)
        if owner != bundle_id and held_fields(node.meta, owner.manager_on(node.meta)) is not None
    ]


def _summary(nodes: list[GraphNode]) -> str:
    text = join_first([str(node.ref) for node in nodes], shown=1)
    bundles = sorted({str(mark) for node in nodes for mark in owners_of(node.meta).values()})
    return f"{text} (of {' and '.join(bundles)})" if bundles else text
