"""Find the Secret of a destination for a run, where a source's `secretRef` would be found.

That is on the hub if there is one, and otherwise in the bundle's namespace on its clusters.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from flotil.engine import Bundle, Cluster, Request
from flotil.errors import FlotilError, InputError
from flotil.fleet.bundle_scope import config_loader_for
from flotil.fleet.policy.selection import matches
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import ConfigLoader
from flotil.notify.destination import Destination, MissingSecretError, read_destination
from flotil.notify.subscriptions import Subscription
from flotil.sources.model import ConfigReader, SourceAccess

_Read: TypeAlias = Callable[[], Coroutine[Any, Any, Destination]]

_PATIENCE = 1.0
"""After this many seconds the next cluster is asked as well."""
_SECONDS = 30.0


class _NoAnswerError(FlotilError):
    pass


async def find_destination(
    subscription: Subscription, bundles: Sequence[Bundle], fleet: Fleet
) -> Destination:
    """Ask the clusters in the fleet's order. Only bad input raises InputError."""
    registry = fleet._registry
    if hub := registry.client:
        tenant = next((each._hub_namespace for each in bundles), None) or registry.namespace
        reader = ConfigReader(hub, tenant or hub.namespace)
        return await read_destination(reader, subscription, SourceAccess())
    try:
        async with asyncio.timeout(_SECONDS):
            return await _first(subscription, _reads(subscription, bundles, fleet))
    except TimeoutError:
        raise _NoAnswerError(f"notify: no cluster gave Secret {subscription.secret}") from None


def _reads(subscription: Subscription, bundles: Sequence[Bundle], fleet: Fleet) -> Iterator[_Read]:
    async def read(load: ConfigLoader, namespace: str | None) -> Destination:
        try:
            cluster = Cluster(load, None, 1)
        except InputError as error:  # That cluster fails alone.
            raise _NoAnswerError(error.message) from None
        async with cluster:
            reader = ConfigReader(cluster._client, namespace or cluster.namespace)
            return await read_destination(reader, subscription, SourceAccess())

    for member in fleet._narrowed:
        selected = (each for each in bundles if matches(each._spec.clusters, member))
        places = {(each.namespace, each._spec.service_account_name): each for each in selected}
        for bundle in places.values():
            load = config_loader_for(Request(bundle=bundle), fleet)(member)
            yield partial(read, load, bundle.namespace)


async def _first(subscription: Subscription, reads: Iterator[_Read]) -> Destination:
    running: set[asyncio.Task[Destination]] = set()
    errors: list[FlotilError] = []
    try:
        while (read := next(reads, None)) or running:
            running |= {asyncio.create_task(read())} if read else set()
            done, _ = await asyncio.wait(running, timeout=_PATIENCE, return_when="FIRST_COMPLETED")
            for task in done:
                running.remove(task)
                try:
                    return task.result()
                except FlotilError as error:
                    if isinstance(error, InputError) and not isinstance(error, MissingSecretError):
                        raise
                    errors.append(error)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    none = _NoAnswerError(f"notify: no cluster is selected to give Secret {subscription.secret}")
    raise min(errors, key=lambda each: not isinstance(each, MissingSecretError), default=none)
