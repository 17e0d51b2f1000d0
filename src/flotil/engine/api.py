"""The verbs. Each is one call on one cluster, under one deadline."""

from collections.abc import Callable
from typing import Any

from flotil.engine import pipeline, survey
from flotil.engine.bundle import Bundle
from flotil.engine.changes import Plan
from flotil.engine.cluster import Cluster
from flotil.engine.events import Event
from flotil.engine.marks import BundleId
from flotil.engine.names import check_bundle_name, check_namespace
from flotil.engine.overview import BundleStatus, BundleSummary
from flotil.engine.render import read, render_offline
from flotil.engine.result import Result
from flotil.engine.run import Options, Run
from flotil.errors import InputError

_TIMEOUT = 300.0


async def render(bundle: Bundle) -> list[dict[str, Any]]:
    """The bundle's objects, with its labels and namespace, Secrets in the clear. No cluster."""
    return render_offline(await read(bundle), bundle.namespace)


async def plan(
    bundle: Bundle,
    cluster: Cluster,
    *,
    allow_mass_delete: bool = False,
    delete_data: bool = False,
    create_namespace: bool = False,
    timeout: float = _TIMEOUT,
) -> Plan:
    """What `apply` would do with the same arguments. Writes nothing.

    What the cluster would refuse is in `Plan.errors`, not raised.
    """
    options = Options(
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        create_namespace=create_namespace,
        timeout=timeout,
    )
    run = Run(cluster, _identify(bundle, cluster), options)
    return await pipeline.preview(run, await read(bundle))


async def apply(
    bundle: Bundle,
    cluster: Cluster,
    *,
    wait: bool = True,
    allow_mass_delete: bool = False,
    delete_data: bool = False,
    create_namespace: bool = False,
    timeout: float = _TIMEOUT,
    on_event: Callable[[Event], object] | None = None,
) -> Result:
    """Create and update the bundle's objects, await them, then prune what it no longer declares.

    Raises `InputError` before any write, or `RunError` with the result. If the task is
    cancelled, the inventory is saved and the lock freed first.
    """
    options = Options(
        wait=wait,
        allow_mass_delete=allow_mass_delete,
        delete_data=delete_data,
        create_namespace=create_namespace,
        timeout=timeout,
    )
    run = Run(cluster, _identify(bundle, cluster), options, on_event)
    return await pipeline.converge(run, await read(bundle))


async def plan_destroy(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    delete_data: bool = False,
    timeout: float = _TIMEOUT,
) -> Plan:
    """What `destroy` would do with the same arguments. Writes nothing."""
    options = Options(destroy=True, delete_data=delete_data, timeout=timeout)
    return await pipeline.preview(Run(cluster, _identify(bundle, cluster, namespace), options), [])


async def destroy(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    wait: bool = True,
    delete_data: bool = False,
    timeout: float = _TIMEOUT,
    on_event: Callable[[Event], object] | None = None,
) -> Result:
    """Delete what a bundle owns, going by its inventory alone. An absent bundle is no error."""
    options = Options(destroy=True, wait=wait, delete_data=delete_data, timeout=timeout)
    run = Run(cluster, _identify(bundle, cluster, namespace), options, on_event)
    return await pipeline.converge(run, [])


async def status(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    timeout: float = _TIMEOUT,
) -> BundleStatus:
    """The health and drift of a bundle's objects. Writes nothing.

    Given a name, drift is judged from the inventory; given a Bundle, from its manifests.
    """
    run = Run(cluster, _identify(bundle, cluster, namespace), Options(timeout=timeout))
    return await survey.status(run, None if isinstance(bundle, str) else await read(bundle))


async def list_bundles(
    cluster: Cluster, *, namespace: str | None = None, timeout: float = _TIMEOUT
) -> list[BundleSummary]:
    """The bundles that have their inventory in a namespace or, with None, anywhere."""
    if namespace is not None:
        check_namespace(namespace)
    return await survey.list_bundles(cluster._client, namespace or "", Options(timeout=timeout))


def _identify(bundle: Bundle | str, cluster: Cluster, namespace: str | None = None) -> BundleId:
    name, own = (bundle, None) if isinstance(bundle, str) else (bundle.name, bundle.namespace)
    if own and namespace and own != namespace:
        raise InputError(f"bundle {name} has the namespace {own!r}, but {namespace!r} was given")
    chosen = next(item for item in (own, namespace, cluster.namespace) if item is not None)
    check_bundle_name(name)
    check_namespace(chosen)
    return BundleId(name, chosen)
