"""Watch all of a member's objects from their inventories, before any of its targets is reconciled.

After a start or a handover this takes one listing for each kind. It also shows which targets have
drifted meanwhile, so that their repairs need not wait for the checks of all the others.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from flotil.controller.bundle.resources import BundleResource, TargetResource
from flotil.controller.hub import HubContext
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.target.context import TargetState
from flotil.engine import BundleId, Driver, Inventory, InventoryStore
from flotil.errors import FlotilError
from flotil.fleet.registry.member import ClusterId
from flotil.kube import UnreachableError
from flotil.util.tasks import for_each

_READS_AT_ONCE = 8


class _ConnectionKey(NamedTuple):
    cluster: ClusterId
    namespace: str
    account: str | None


class _Pending(NamedTuple):
    bundle: BundleResource
    target: TargetResource
    state: TargetState
    then: Callable[[], object]


def is_settled(bundle: BundleResource, target: TargetResource) -> bool:
    """Whether a reconcile is expected to find nothing to do."""
    status = target.status
    proposed = status.proposal.rollout_id if status.proposal else status.rollout_id
    return (
        status.phase == "Ready"
        and bool(status.inventory)
        and target.is_observed
        and proposed == bundle.status.rollout_id
        and status.reconciled == bundle.reconcile_id
        and not (bundle.status.hold or bundle.is_behind(target))
    )


class DriftPrimer:
    def __init__(self, hub: HubContext) -> None:
        self._hub = hub
        self._pending: dict[_ConnectionKey, dict[ObjectKey, _Pending]] = {}
        self._controller = hub.new_controller(
            hub.member_queue, "watch", self._prime, group_of=lambda key: key.cluster
        )

    def add(
        self,
        bundle: BundleResource,
        target: TargetResource,
        state: TargetState,
        then: Callable[[], object],
    ) -> None:
        """Watch a settled target's objects. `then` is called afterwards, even if that fails."""
        key = _ConnectionKey(target.cluster, bundle.key.namespace, bundle.spec.service_account_name)
        self._pending.setdefault(key, {})[target.meta.key] = _Pending(bundle, target, state, then)
        self._controller.enqueue(key)

    async def _prime(self, key: _ConnectionKey) -> None:
        pending = self._pending.pop(key, {}).values()
        try:
            with contextlib.suppress(FlotilError):  # Each target's reconcile will report it.
                await self._watch(key, list(pending))
        finally:
            for each in pending:
                each.then()

    async def _watch(self, key: _ConnectionKey, pending: list[_Pending]) -> None:
        hub, found = self._hub, list[tuple[TargetState, Inventory]]()
        if not (pending and (member := hub.registry.visible(key.namespace).get(key.cluster))):
            return

        async def read(each: _Pending) -> None:
            bundle, status = each.bundle.key, each.target.status
            store = InventoryStore(connection.client, BundleId(bundle.name, status.namespace))
            try:
                inventory = await store.read()
            except UnreachableError:
                raise
            except FlotilError:
                return
            is_ours = inventory.driver == Driver.controller(hub.identity, *bundle)
            if inventory.meta and inventory.uid == status.inventory and is_ours:
                found.append((each.state, inventory))

        async with hub.connections.borrow(member, key.namespace, key.account) as connection:
            await for_each(pending, read, _READS_AT_ONCE)
            # A target that has been reconciled meanwhile has newer entries.
            found = [(state, inventory) for state, inventory in found if state.is_untouched]
            for state, inventory in found:
                connection.holders.add(state)
                state.replace_connection(connection)
                state.drift.follow(connection.client, inventory, healthy=True)
            connection.drift_watcher.subscribe(*(state.drift for state, _ in found))
