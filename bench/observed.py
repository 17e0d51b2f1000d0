"""See what a hub reports and what a member holds, without asking the tool that is measured."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from bench.bare import holds
from bench.timing import BenchError
from bench.workloads import Object
from flotil.kube import Client, Listing, Reflector, Resource
from flotil.manifests import Json, dig


@contextlib.contextmanager
def watching(
    client: Client, resource: Resource, ready_at: Callable[[Json], str | None]
) -> Iterator[dict[str, str]]:
    """Yield the ready objects' names, each with its commit, kept up to date by a watch."""
    ready: dict[str, str] = {}

    def saw(item: Json) -> None:
        if (commit := ready_at(item)) is None:
            ready.pop(item["metadata"]["name"], None)
        else:
            ready[item["metadata"]["name"]] = commit

    def listed(listing: Listing) -> None:
        for item in listing.items:
            saw(item)

    reflector = Reflector(client, resource, on_list=listed, on_event=lambda e: saw(e.object))
    task = asyncio.create_task(reflector.run())
    try:
        yield ready
    finally:
        task.cancel()


def bundle_ready_at(bundle: Json) -> str | None:
    """Return the commit of a Bundle that is ready at its latest spec, or "" if it has none."""
    wanted = "Ready", "True", bundle["metadata"]["generation"]
    for each in dig(bundle, "status", "conditions") or ():
        if (each["type"], each["status"], each.get("observedGeneration")) == wanted:
            return str(bundle["status"].get("commit", ""))
    return None


async def verify(member: Client, declared: Mapping[str, Sequence[Object]]) -> None:
    """Insist that each of these namespaces has every one of its objects as declared."""
    kinds = {(each["apiVersion"], each["kind"]) for part in declared.values() for each in part}
    for api_version, kind in kinds:
        group, _, version = api_version.rpartition("/")
        resource = Resource(group, version, kind, f"{kind.lower()}s", namespaced=True)
        items = (await member.list(resource, labels="app=bench")).items
        found = {(each["metadata"]["namespace"], each["metadata"]["name"]): each for each in items}
        for namespace, objects in declared.items():
            for wanted in (each for each in objects if each["kind"] == kind):
                live = found.get((namespace, name := wanted["metadata"]["name"]))
                if live is None or not holds(
                    live | {"apiVersion": api_version, "kind": kind}, wanted
                ):
                    raise BenchError(f"{kind} {namespace}/{name} is absent or not as declared")
