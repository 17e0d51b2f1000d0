"""Read an Argo CD from its cluster, where parents and ApplicationSets have made their children."""

from contextlib import suppress

from flotil.errors import InputError
from flotil.kube import CONFIG_MAPS, SECRETS, ApiError, Client, Config, Resource
from flotil.manifests import Json, Origin, dig, labels_of, maps
from flotil.project.importers.argocd import plugins, settings
from flotil.project.importers.argocd.model import (
    APPLICATION,
    APPLICATION_SET,
    GROUP,
    PROJECT,
    SECRET_TYPE,
    Controller,
    Installation,
    Node,
)
from flotil.project.importers.argocd.sources import status_objects
from flotil.project.importers.fields import Fields
from flotil.project.importers.model import Finding, ImportedCluster, Severity

_WORKLOADS = (
    Resource("apps", "v1", "Deployment", "deployments", namespaced=True),
    Resource("apps", "v1", "StatefulSet", "statefulsets", namespaced=True),
)
# The ApplicationSet controller stops first, since it writes Applications.
_CONTROLLERS = ("applicationset-controller", "application-controller")


async def read_cluster(config: Config, namespace: str | None) -> Installation:
    """Without `namespace`, all are read, and Argo CD is taken to be where its projects are."""
    async with Client(config) as client:
        discovery = await client.discover()

        async def listed(kind: str) -> list[Json]:
            resource = discovery.find(GROUP, kind)
            found = (await client.list(resource, namespace or "")).items if resource else []
            return [{"apiVersion": f"{GROUP}/v1alpha1", "kind": kind, **each} for each in found]

        if not discovery.find(GROUP, APPLICATION):
            remedy = "Name the cluster that Argo CD runs on, or give the path of a repository."
            raise InputError(f"{config.name} has no Argo CD", remedy=remedy)
        projects, apps = await listed(PROJECT), await listed(APPLICATION)
        homes = sorted({each["metadata"]["namespace"] for each in projects or apps})
        if len(homes) > 1:
            message = f"{config.name} has an Argo CD in each of {', '.join(homes)}"
            raise InputError(message, remedy="Name the namespace of one.")
        home = namespace or next(iter(homes), "argocd")
        argo = Installation(home=ImportedCluster(config.name, config.name), namespace=home)
        found = await client.get(CONFIG_MAPS, home, settings.SETTINGS)
        objects = [*projects, *([{"kind": "ConfigMap", **found}] if found else [])]
        for body in objects + await _secrets(client, argo):
            settings.record(argo, _fields(body))
        with suppress(ApiError):  # Without it, plugins are looked for in the repositories.
            defined = await client.get(CONFIG_MAPS, home, plugins.CONFIG_MAP)
            argo.plugins[None] = list(plugins.commands_in(dig(defined, "data")))
        argo.controllers = await _controllers(client, home)
        for body in [*await listed(APPLICATION_SET), *apps]:
            meta = body["metadata"]
            argo.nodes.append(Node(body["kind"], meta["namespace"], meta["name"], _fields(body)))
    _link(argo.nodes)
    return argo


def _fields(body: Json) -> Fields:
    meta = body["metadata"]
    return Fields(body, f"{body['kind']}/{meta['namespace']}/{meta['name']}")


async def _secrets(client: Client, argo: Installation) -> list[Json]:
    try:
        found = await client.list(SECRETS, argo.namespace, labels=SECRET_TYPE)
    except ApiError as error:
        if error.status != 403:
            raise
        problem = "You may not list Secrets, so the names and labels of clusters are unknown."
        remedy = "Check that fleet.yaml lists each cluster once."
        origin = Origin(f"Namespace/{argo.namespace}")
        argo.findings.append(Finding(origin, "Secrets", problem, remedy, severity=Severity.NOTE))
        return []
    return [b for each in found.items if settings.is_setting(b := {"kind": "Secret", **each})]


async def _controllers(client: Client, namespace: str) -> list[Controller]:
    workloads = [(r, each) for r in _WORKLOADS for each in (await client.list(r, namespace)).items]
    return [
        Controller(
            f"{resource.kind.lower()}/{each['metadata']['name']}",
            ",".join(map("=".join, (dig(each, "spec", "selector", "matchLabels") or {}).items())),
            each["spec"].get("replicas", 1),
        )
        for role in _CONTROLLERS
        for resource, each in workloads
        if each["metadata"]["name"].endswith(role)
        or labels_of(each["metadata"]).get("app.kubernetes.io/component") == role
    ]


def _link(nodes: list[Node]) -> None:
    """An Application lists the children that it makes, and a generated one names its owner."""
    by_key = {node.key: node for node in nodes}
    for node in nodes:
        node.rendered = status_objects(node) if node.kind == APPLICATION else None
        for each in maps(node.fields.value, "status", "resources"):
            key = str(each.get("kind")), str(each.get("namespace")), str(each.get("name"))
            child = by_key.get(key)
            if child and child is not node and node.kind == APPLICATION and not child.parent:
                child.parent = node
    for node in nodes:
        for owner in maps(node.metadata.value, "ownerReferences"):
            if owner["kind"] == APPLICATION_SET:
                node.parent = by_key.get((APPLICATION_SET, node.namespace, owner["name"]))
