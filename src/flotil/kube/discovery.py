"""Discover which kinds a cluster serves.

A group version that cannot be read is reported as broken and never as empty, so that callers do not
conclude that its objects were deleted.
"""

import asyncio
import hashlib
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from flotil.errors import ClusterError
from flotil.kube.resource import Resource, version_path
from flotil.manifests import Json, dig, maps
from flotil.util.tasks import gather

if TYPE_CHECKING:
    from flotil.kube.transport import Transport

_AGGREGATED = (
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,"
    "application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,"
    "application/json"
)
GROUP_TIMEOUT_SECONDS = 15.0

_Broken = dict[tuple[str, str], str]


class Discovery:
    """A snapshot of a cluster's resources, like a RESTMapper."""

    def __init__(
        self, resources: Iterable[Resource], broken: Mapping[tuple[str, str], str] | None = None
    ) -> None:
        """`resources` must list each group's versions in order of preference."""
        self.broken: Mapping[tuple[str, str], str] = dict(broken or {})
        self._kinds: dict[tuple[str, str], dict[str, Resource]] = {}
        for resource in resources:
            versions = self._kinds.setdefault((resource.group, resource.kind), {})
            # Two resources may share a kind, like OpenShift's templates and processedtemplates.
            # Prefer the one that stores objects, which has more verbs.
            existing = versions.get(resource.version)
            if existing is None or len(resource.verbs) > len(existing.verbs):
                versions[resource.version] = resource

    def find(self, group: str, kind: str, version: str | None = None) -> Resource | None:
        """Return a kind's resource at a version, or by default at its preferred version."""
        versions = self._kinds.get((group, kind), {})
        return next(iter(versions.values()), None) if version is None else versions.get(version)

    def with_resources(self, more: Iterable[Resource]) -> "Discovery":
        served = (each for versions in self._kinds.values() for each in versions.values())
        return Discovery([*served, *more], self.broken)

    def versions(self, group: str, kind: str) -> list[str]:
        return list(self._kinds.get((group, kind), ()))

    def resources(self) -> list[Resource]:
        """Return every kind once, at its preferred version."""
        return [next(iter(versions.values())) for versions in self._kinds.values()]


@dataclass(eq=False)
class _Root:
    """What /api or /apis says. Only an aggregated document describes the resources itself."""

    resources: list[Resource]
    broken: _Broken
    legacy: Json | None = None
    joined: "tuple[_Root, Discovery] | None" = None
    """The other root that this one was last seen with, and their snapshot."""


_roots: weakref.WeakValueDictionary[bytes, _Root] = weakref.WeakValueDictionary()
"""The documents in use, by the hash of their text. Most clusters of a fleet have the same."""


async def discover(transport: "Transport") -> Discovery:
    core, groups = await gather(_discover_root(transport, path) for path in ("/api", "/apis"))
    if groups.joined is None or groups.joined[0] is not core:
        found = Discovery(core.resources + groups.resources, core.broken | groups.broken)
        groups.joined = core, found
    return groups.joined[1]


async def _discover_root(transport: "Transport", path: str) -> _Root:
    root = await transport.get_parsed(path, _AGGREGATED, partial(_parse_root, transport))
    if root.legacy is None:
        return root
    broken: _Broken = {}
    return _Root(await _discover_groups(transport, root.legacy, broken), broken)


def _parse_root(transport: "Transport", data: bytes) -> _Root:
    key = hashlib.sha256(data).digest()
    if known := _roots.get(key):
        return known
    document = transport.decode(data)
    if document.get("kind") != "APIGroupDiscoveryList":
        return _Root([], {}, legacy=document)
    broken: _Broken = {}
    root = _roots[key] = _Root(_parse_aggregated(document, broken), broken)
    return root


async def _discover_groups(
    transport: "Transport", document: Json, broken: _Broken
) -> list[Resource]:
    if not {"versions", "groups"} & document.keys():
        raise transport.not_kubernetes()
    served = [("", version) for version in document.get("versions") or ()]
    for group in maps(document, "groups"):
        versions = [group.get("preferredVersion") or {}, *maps(group, "versions")]
        names = dict.fromkeys(entry["version"] for entry in versions if entry.get("version"))
        served += [(group["name"], version) for version in names]
    found = await gather(
        _discover_legacy(transport, group, version, broken) for group, version in served
    )
    return [resource for resources in found for resource in resources]


def _parse_aggregated(document: Json, broken: _Broken) -> list[Resource]:
    resources = []
    for item in maps(document, "items"):
        group = dig(item, "metadata", "name") or ""
        for entry in maps(item, "versions"):
            version = entry["version"]
            if entry.get("freshness") == "Stale":
                broken[group, version] = "its API server does not answer (discovery is stale)"
                continue
            resources += [
                Resource(
                    group,
                    version,
                    kind,
                    resource["resource"],
                    resource.get("scope") == "Namespaced",
                    frozenset(resource.get("verbs") or ()),
                    frozenset(sub["subresource"] for sub in maps(resource, "subresources")),
                    frozenset(resource.get("shortNames") or ()),
                    frozenset(
                        sub_kind
                        for sub in maps(resource, "subresources")
                        if (sub_kind := dig(sub, "responseKind", "kind"))
                    ),
                )
                for resource in maps(entry, "resources")
                if (kind := dig(resource, "responseKind", "kind"))
            ]
    return resources


async def _discover_legacy(
    transport: "Transport", group: str, version: str, broken: _Broken
) -> list[Resource]:
    """Read one group version, as servers before Kubernetes 1.27 and some proxies require."""
    try:
        # Nothing works without the core group, so it is retried as usual and its errors are fatal.
        async with asyncio.timeout(GROUP_TIMEOUT_SECONDS if group else None):
            document = await transport.call(
                "GET", version_path(group, version), retry_5xx=not group
            )
    except (ClusterError, TimeoutError) as error:
        if not group:
            raise
        broken[group, version] = str(error) or "its API server did not answer in time"
        return []
    entries = maps(document, "resources")
    paths = [entry["name"].partition("/") for entry in entries]
    return [
        Resource(
            group,
            version,
            entry["kind"],
            entry["name"],
            bool(entry.get("namespaced")),
            frozenset(entry.get("verbs") or ()),
            frozenset(sub for parent, _, sub in paths if sub and parent == entry["name"]),
            frozenset(entry.get("shortNames") or ()),
            frozenset(
                sub["kind"]
                for sub in entries
                if sub.get("kind") and sub["name"].startswith(f"{entry['name']}/")
            ),
        )
        for entry in entries
        if "/" not in entry["name"] and entry.get("kind")
    ]
