"""Read Flux's objects from a cluster. Their variables and patches are already in them."""

import base64
from collections.abc import Mapping
from pathlib import Path

from flotil.errors import InputError
from flotil.kube import SECRETS, ApiError, Client, Config
from flotil.manifests import Json, ObjectRef, dig, labels_of, maps
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux.model import (
    HELM_RELEASE,
    KUSTOMIZATION,
    Contents,
    FluxObject,
    Installation,
    NotImportedError,
    is_flux_group,
)
from flotil.project.importers.flux.post_build import scope_of
from flotil.project.importers.flux.sources import identity
from flotil.project.importers.flux.variables import Scope
from flotil.project.importers.model import ImportedCluster
from flotil.util.tasks import gather

_OWNER = KUSTOMIZATION[0]
_MIN_SECRET = 4


async def read_cluster(config: Config, checkouts: Mapping[str, Path]) -> Installation:
    flux = Installation(ImportedCluster(config.name, config.name))
    flux.checkouts = {identity(url): folder for url, folder in checkouts.items()}
    async with Client(config) as client:
        discovery = await client.discover()
        if not (resources := [x for x in discovery.resources() if is_flux_group(x.group)]):
            remedy = "Choose another context, or give the path of a repository."
            raise InputError(f"{config.name}: the cluster has none of Flux's kinds", remedy=remedy)
        for resource, found in zip(
            resources, await gather(map(client.list, resources)), strict=True
        ):
            for item in found.items:
                body = {**item, "apiVersion": resource.api_version, "kind": resource.kind}
                if not body["metadata"].get("deletionTimestamp"):
                    ref = ObjectRef.of(body)
                    flux.objects[ref] = FluxObject(ref, Fields(body, str(ref)))
        for each in flux.objects.values():
            labels = labels_of(each.fields.value["metadata"])
            owner = labels.get(f"{_OWNER}/namespace", ""), labels.get(f"{_OWNER}/name", "")
            parent = flux.objects.get(ObjectRef(*KUSTOMIZATION, *owner))
            each.parent = None if parent is each else parent
        for each in flux.of_kind(KUSTOMIZATION):
            await _read_inventory(each, flux, client)
        for each in flux.of_kind(KUSTOMIZATION):
            await _hide_secrets(each, flux, client)
    return flux


async def _read_inventory(owner: FluxObject, flux: Installation, client: Client) -> None:
    objects: list[Json] = []
    for entry in maps(owner.fields.value, "status", "inventory", "entries"):
        # An entry is NAMESPACE_NAME_GROUP_KIND, and a colon in the name is written as __.
        namespace, _, rest = str(entry.get("id")).partition("_")
        name, group, kind = ["", "", *rest.rsplit("_", 2)][-3:]
        meta = {"name": name.replace("__", ":"), "namespace": namespace}
        objects.append(
            {"apiVersion": f"{group}/{entry.get('v')}".lstrip("/"), "kind": kind, "metadata": meta}
        )
    if not objects:
        return
    others = [each for each in objects if not is_flux_group(ObjectRef.of(each).group)]
    if any(each["metadata"]["name"].endswith(".toolkit.fluxcd.io") for each in others):
        # It installs Flux, and only labels tell which of its objects are Flux's own.
        discovery = await client.discover()
        for each in others:
            ref = ObjectRef.of(each)
            if resource := discovery.find(*ref.group_kind):
                live = await client.get(resource, ref.namespace, ref.name, metadata_only=True)
                each["metadata"]["labels"] = dig(live, "metadata", "labels") or {}
    flux.declared |= {ObjectRef.of(each): (owner, each) for each in others}
    owner.contents = Contents(objects)


async def _hide_secrets(owner: FluxObject, flux: Installation, client: Client) -> None:
    """Find the values that a Kustomization put into its children from Secrets.

    A child may hand them on as its own variables, so all that is below it can hold them too.
    """
    below = [x for x in flux.of_kind(KUSTOMIZATION, HELM_RELEASE) if owner in x.ancestors()]
    if not below:
        return
    try:
        references = scope_of(owner, flux).references
    except InputError:
        return  # Its own translation reports this.
    values: dict[str, str] = {}
    for each in (x for x in references if x["kind"] == "Secret"):
        try:
            found = await client.get(SECRETS, each["namespace"], each["name"])
        except ApiError as error:
            if error.status != 403:
                raise
            problem = f"It may hold values of Secret {each['name']}, which you may not read."
            for child in below:
                child.fail(
                    NotImportedError(child.fields, "spec", problem, "Import from the repository.")
                )
            return
        for name, data in (dig(found, "data") or {}).items():
            values[name] = base64.b64decode(data or "").decode(errors="replace").replace("\n", "")
    longest_first = sorted(values.items(), key=lambda each: -len(each[1]))
    for child in below:
        inline = dig(child.fields.value, "spec", "postBuild", "substitute") or {}
        for name, secret in (each for each in longest_first if len(each[1]) >= _MIN_SECRET):
            for key in [key for key, text in inline.items() if secret in text]:
                word = flux.late.word_for(f"${{{name}}}", Scope(references=references))
                inline[key] = inline[key].replace(secret, word)
        flux.secrets[child] = flux.secrets.get(child, frozenset()) | set(
            filter(None, values.values())
        )
