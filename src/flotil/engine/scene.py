"""What a run reads before anything else: the API, the inventory and its namespace."""

from collections.abc import Awaitable
from dataclasses import dataclass
from functools import cached_property

from flotil.engine import kinds
from flotil.engine.entries import Entries, Entry
from flotil.engine.inventory import Inventory
from flotil.engine.ownership import may_update
from flotil.engine.run import Run
from flotil.engine.tasks import group
from flotil.kube import ApiError, Discovery, Resource
from flotil.manifests import Json, ObjectRef

NAMESPACES = Resource("", "v1", "Namespace", "namespaces", False)


@dataclass(frozen=True)
class Scene:
    """`home` is the metadata of the inventory's Namespace: None if absent, empty if unreadable."""

    discovery: Discovery
    inventory: Inventory
    entries: Entries
    home: Json | None

    @property
    def homeless(self) -> bool:
        return self.home is None or "deletionTimestamp" in self.home

    @cached_property
    def served_crds(self) -> set[ObjectRef]:
        return {kinds.crd_ref(found.group, found.plural) for found in self.discovery.resources()}

    async def why_unserved(self, run: Run, entry: Entry) -> str | None:
        """Why a listed object may exist although its kind is not served."""
        group, kind = entry.ref.group_kind
        if self.discovery.find(group, kind):
            return None
        if any(broken == group for broken, _ in self.discovery.broken):
            return f"the API {group} is unavailable"
        definitions = self.discovery.find(*kinds.CRD)
        if entry.uid and definitions:
            try:
                name = kinds.crd_ref(group, entry.plural).name
                if await run.client.get(definitions, "", name, metadata_only=True):
                    return f"the CustomResourceDefinition {name} serves no version"
            except ApiError:
                pass  # Without the right to look, discovery's word has to do.
        return None


async def read_scene(run: Run, reading: Awaitable[Inventory]) -> Scene:
    async with group() as tasks:
        discovering = tasks.create_task(run.client.discover())
        looking = tasks.create_task(read_home(run))
        inventory = await reading
    home, entries = looking.result(), dict(inventory.entries)
    ref = kinds.namespace_ref(run.me.namespace)
    # This Namespace is made before the inventory can record it, so a crash can fall between.
    if home and "deletionTimestamp" not in home and may_update(home, None, run.me):
        entries.setdefault(ref, Entry(ref=ref, version="v1", plural=NAMESPACES.plural))
    return Scene(discovering.result(), inventory, entries, home)


async def read_home(run: Run) -> Json | None:
    try:
        found = await run.client.get(NAMESPACES, "", run.me.namespace, metadata_only=True)
    except ApiError:
        return {}  # A user with only a Role may not read it.
    return found["metadata"] if found else None
