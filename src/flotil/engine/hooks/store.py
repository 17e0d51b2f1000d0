"""Store the state of hooks on the cluster, so that it outlasts the run and the manifests.

Delete hooks and the values that charts generated may be sensitive, so they are in a Secret beside
the inventory. Pending hooks are in the inventory's header, which is written together with the lock.
"""

import base64
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from flotil.engine.context import RunContext
from flotil.engine.hooks.annotations import HookRun
from flotil.engine.inventory.record import Inventory
from flotil.engine.inventory.store import PART_OF_INVENTORY, ROLE
from flotil.engine.model.errors import InventoryError, PlanChangedError
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import SECRETS, ApiError, Client, delete_record
from flotil.manifests import Json, ObjectRef
from flotil.sources.model import GeneratedRecord

FORMAT = 2
# Keys of the inventory's header. The first is set while the Secret may exist.
HOOK_STORE_KEY = "hooks"
PENDING_HOOKS_KEY = "lifecycle"
# The first key's value if the Secret holds only `inputs`, which a run can do without.
OPTIONAL = "optional"


@dataclass(frozen=True, slots=True)
class HookStore:
    """The content of the hooks' Secret."""

    patches: dict[ObjectRef, Json] = field(default_factory=dict, repr=False)
    manifests: list[tuple[str, Json]] = field(default_factory=list, repr=False, compare=False)
    """The Helm and Argo CD delete hooks, as pairs of source and manifest."""
    digests: list[str] = field(default_factory=list, repr=False)
    """Digests, over the secret values too, of the upgrade hooks that hold such values."""
    attempt: list[str] = field(default_factory=list, repr=False)
    """The same kind of digests for all the hooks of an apply that has not finished."""
    generated: list[GeneratedRecord] = field(default_factory=list, repr=False)
    releases: dict[str, str] = field(default_factory=dict, repr=False)
    """The digests of the Helm releases whose content may hold a secret."""
    inputs: dict[str, str] = field(default_factory=dict, repr=False)
    """Hashes of the chart and values of the releases that are still rendered as an install."""

    def __bool__(self) -> bool:
        return self.is_required or bool(self.inputs)

    @property
    def is_required(self) -> bool:
        hooks = self.patches, self.manifests, self.digests, self.attempt
        return any((*hooks, self.generated, self.releases))

    def is_like(self, other: "HookStore") -> bool:
        """Compare with another store, ignoring which file each manifest came from."""
        return self == other and self._bodies() == other._bodies()

    def _bodies(self) -> list[bytes]:
        return sorted(msgspec.json.encode(body, order="sorted") for _, body in self.manifests)


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingHooks:
    """The `lifecycle` key of the inventory's header. `is_recorded` is false if it is absent."""

    is_recorded: bool = False
    operation_due: str = ""
    """The operation whose hooks the next apply runs: install, upgrade, rollback or none."""
    digests: tuple[str, ...] = ()
    delete_hooks: bool = False
    """Whether delete hooks have been written to the Secret."""
    destroyed: str = ""
    """`begun` once the pre-delete hooks have run, and `all` once none is left to run."""
    attempt: str = ""
    """A digest of the manifests of the unfinished apply."""
    ran: tuple[HookRun, ...] = ()
    """The hooks that the unfinished apply has started."""

    @classmethod
    def of(cls, inventory: Inventory) -> Self:
        stored = inventory.header.get(PENDING_HOOKS_KEY)
        if stored is None:
            return cls()
        return cls(
            is_recorded=True,
            operation_due=stored.get("owed", ""),
            digests=tuple(stored.get("digests", ())),
            delete_hooks=stored.get("deleteHooks", False),
            destroyed=stored.get("destroyed", ""),
            attempt=stored.get("attempt", ""),
            ran=msgspec.convert(stored.get("ran", ()), tuple[HookRun, ...]),
        )

    def stored(self, inventory: Inventory) -> Json | None:
        """Return the stored form, which keeps any keys that a later release added to it."""
        ours = {
            "owed": self.operation_due,
            "digests": list(self.digests),
            "deleteHooks": self.delete_hooks,
            "destroyed": self.destroyed,
            "attempt": self.attempt,
            "ran": [[run.phase, list(run.ref), run.digest, run.pending_uid] for run in self.ran],
        }
        found = inventory.header.get(PENDING_HOOKS_KEY, {}) | ours
        return {k: v for k, v in found.items() if v or k not in ours} if self.is_recorded else None


class _HookSecret(msgspec.Struct, omit_defaults=True):
    """The stored form. Format 1 has no `manifests` or `digests`, so it is read the same way."""

    format: int
    hooks: list[tuple[ObjectRef, Json]]
    manifests: list[tuple[str, Json]] = []
    digests: list[str] = []
    attempt: list[str] = []
    generated: list[GeneratedRecord] = []
    releases: dict[str, str] = {}
    inputs: dict[str, str] = {}


async def read_hooks(run: RunContext, *, optional: bool = False) -> HookStore:
    try:
        return await read_hook_store(run.client, run.bundle_id)
    except ApiError as error:
        if optional and error.status == 403:
            return HookStore()
        if await run.account.is_expected(error):
            run.account.lacks_hook_store = True
            run.report.warn("stored hooks and generated values are in a Secret, and not compared")
            return HookStore()
        raise _error(run.cluster, run.bundle_id, f"cannot be read: {error.message}") from None


async def read_hook_store(client: Client, bundle: BundleId) -> HookStore:
    """Raises ApiError if the Secret cannot be read."""
    secret = await client.get(SECRETS, bundle.namespace, _name(bundle))
    if secret is None:
        return HookStore()
    try:
        stored = msgspec.json.decode(base64.b64decode(secret["data"]["hooks"]), type=_HookSecret)
    except (KeyError, RecursionError, ValueError):
        remedy = "Delete that Secret, and apply again."
        raise _error(client.name, bundle, "are damaged", remedy) from None
    if stored.format > FORMAT:
        raise _error(client.name, bundle, f"have format {stored.format}", "Upgrade flotil.")
    patches = dict(stored.hooks)
    return HookStore(
        patches,
        stored.manifests,
        stored.digests,
        stored.attempt,
        stored.generated,
        stored.releases,
        stored.inputs,
    )


async def write_hook_store(run: RunContext, hooks: HookStore) -> None:
    """Write the Secret, or delete it if `hooks` is empty. The caller must hold the lock."""
    patches, name = sorted(hooks.patches.items()), _name(run.bundle_id)
    stored = _HookSecret(
        FORMAT,
        patches,
        hooks.manifests,
        hooks.digests,
        hooks.attempt,
        hooks.generated,
        hooks.releases,
        hooks.inputs,
    )
    meta = {"name": name, "labels": {ROLE: "hooks", PART_OF_INVENTORY: run.bundle_id.hash}}
    data = {"hooks": base64.b64encode(msgspec.json.encode(stored)).decode()}
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "data": data}
    where = SECRETS, run.bundle_id.namespace, name
    try:
        if hooks:
            async with run.writing():
                await run.client.apply(*where, body, manager="flotil", metadata_only=True)
        elif found := await run.client.get(*where, metadata_only=True):
            # The preconditions keep a delayed request from deleting the next run's hooks.
            async with run.writing():
                await delete_record(run.client, SECRETS, found["metadata"])
    except ApiError as error:
        if error.status == 403 and await _is_dispensable(run, hooks):
            return
        raise _error(run.cluster, run.bundle_id, f"cannot be written: {error.message}") from None


async def _is_dispensable(run: RunContext, hooks: HookStore) -> bool:
    """Without the digests of releases, a plan shows what has changed. Stale ones would mislead."""
    stored = await read_hooks(run, optional=True)
    if replace(hooks, inputs=stored.inputs).is_like(stored):
        return True
    return not (stored.is_required or replace(hooks, releases={}).is_required)


def generated_to_store(
    run: RunContext, hook_store: HookStore, *, writes: bool
) -> list[GeneratedRecord]:
    """Return the values that charts generated, unless another run has stored different ones.

    Records that are no longer used are dropped only if the run `writes` objects anyway.
    """
    stored = {record.inputs: record for record in hook_store.generated}
    for record in run.rendered.generated:
        other = stored.get(record.inputs)
        values = other.values if other and other.looked_up == record.looked_up else {}
        differs = any(values.get(key, value) != value for key, value in record.values.items())
        if differs and not run.rendered.rollback:
            message = (
                "another apply has stored the values that a chart generates, and this one would "
                "replace them"
            )
            raise PlanChangedError(run.cluster, message, remedy="Run it again.", retryable=True)
    wanted = {record.inputs: record for record in run.rendered.generated}
    if not writes and all(stored.get(inputs) == record for inputs, record in wanted.items()):
        return hook_store.generated
    return list(wanted.values())


def _name(bundle: BundleId) -> str:
    return f"{bundle.inventory}-hooks"


def _error(cluster: str, bundle: BundleId, problem: str, remedy: str = "") -> InventoryError:
    where = f"Secret/{bundle.namespace}/{_name(bundle)}"
    message = f"the generated values and delete hooks in {where} {problem}"
    return InventoryError(cluster, message, remedy=remedy)
