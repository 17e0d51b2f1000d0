"""List the bundles on a cluster, from the metadata of their inventories."""

import asyncio
import contextlib

import msgspec

from flotil.engine.context import RunContext
from flotil.engine.inventory.store import ROLE, SUMMARY
from flotil.engine.model.errors import DeadlineError
from flotil.engine.model.status import BundleSummary
from flotil.kube import CONFIG_MAPS, LOCK_ANNOTATION, ApiError, Client, lock_holder
from flotil.manifests import Json, annotations_of
from flotil.util.text import join_first


async def list_inventories(client: Client, namespace: str, timeout: float) -> list[BundleSummary]:
    try:
        async with asyncio.timeout(timeout):
            listing = await client.list(
                CONFIG_MAPS, namespace, labels=f"{ROLE}=parent", metadata_only=True
            )
    except TimeoutError:
        message = f"timed out after {timeout:g}s while listing inventories"
        raise DeadlineError(client.name, message, retryable=True) from None
    summaries = (summarize(client.name, item["metadata"]) for item in listing.items)
    return sorted(summaries, key=lambda summary: (summary.namespace, summary.name))


def summarize(cluster: str, meta: Json) -> BundleSummary:
    """Read an inventory's summary. If that is damaged, the ConfigMap's name stands in for it."""
    annotations = annotations_of(meta)
    name, objects, updated = meta["name"], 0, ""
    revision, commit, dirty = "", "", False
    with contextlib.suppress(KeyError, RecursionError, TypeError, ValueError):
        found = msgspec.json.decode(annotations[SUMMARY])
        name, objects, updated = str(found["bundle"]), int(found["objects"]), str(found["updated"])
        revision, commit = str(found.get("revision", "")), str(found.get("commit", ""))
        dirty = found.get("dirty") is True
    lock = annotations.get(LOCK_ANNOTATION)
    return BundleSummary(
        cluster=cluster,
        name=name,
        namespace=meta["namespace"],
        objects=objects,
        updated=updated,
        revision=revision,
        commit=commit,
        dirty=dirty,
        locked_by="" if lock is None else lock_holder(lock),
    )


async def namespaces_with(run: RunContext, name: str) -> list[str]:
    """Return the namespaces that have a bundle of this name, or none if listing is forbidden."""
    try:
        bundles = await list_inventories(run.client, "", run.timeout)
    except ApiError as error:
        if error.status != 403:
            raise
        return []
    return [each.namespace for each in bundles if each.name == name]


async def warn_of_same_name(run: RunContext) -> None:
    """Warn on a first apply, because a bundle in another namespace is another bundle."""
    name, namespace = run.bundle_id.name, run.bundle_id.namespace
    if others := [each for each in await namespaces_with(run, name) if each != namespace]:
        run.report.warn(
            f"bundle {name} is new in the namespace {namespace}, and one of that name keeps "
            f"running in {join_first(others)}. If its namespace has changed, remove the old one "
            f"with `flotil destroy --name {name} -n {others[0]}`"
        )
