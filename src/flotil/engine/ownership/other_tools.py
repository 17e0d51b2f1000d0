"""Warn of the tools that could still act on adopted objects, and point their users to `import`.

A mark outlives the release or Application that made it, so that is looked up first. If it cannot
be read, it counts as present.
"""

import shlex
from collections.abc import Iterable

from flotil.engine.ownership.owner_labels import KPT_OWNER, BundleId
from flotil.engine.ownership.rules import TOOLS, DeployTool, tool_claims
from flotil.errors import Suggestion
from flotil.kube import CONFIG_MAPS, SECRETS, ApiError, Client, name_selector
from flotil.manifests import Json, annotations_of, dig, labels_of, maps
from flotil.manifests.selectors import is_label_value

_ARGO_CD = next(tool for tool in TOOLS if tool.name.startswith("Argo CD"))
_ARGO_CD_KINDS = ("Application", "ApplicationSet", "AppProject")
_HELM, _FLUX_RELEASE = "Helm release", "helm.toolkit.fluxcd.io/name"
_OWNER_KINDS = {
    "Flux HelmRelease": ("helm.toolkit.fluxcd.io", "HelmRelease"),
    "Flux Kustomization": ("kustomize.toolkit.fluxcd.io", "Kustomization"),
    _ARGO_CD.name: ("argoproj.io", "Application"),
}
_KUBECTL_ACTS = "`kubectl apply` will still change adopted objects, and with --prune delete them."
_ELSEWHERE = "is not on this cluster. If it runs on another, stop it there"
_SUSPENDED = "is suspended. Delete it without resuming it"


def import_remedy(group: str, kind: str) -> Suggestion | None:
    """Return the advice for an object of Flux or Argo CD whose kind the cluster lacks."""
    if group.endswith(".toolkit.fluxcd.io"):
        name, tool = "Flux", "flux"
    elif group == "argoproj.io" and kind in _ARGO_CD_KINDS:
        name, tool = "Argo CD", "argocd"
    else:
        return None
    install = f"If {name} is to run there, install it first."
    return Suggestion(
        f"That is an object of {name}. To deploy what it describes with flotil, run "
        f"`flotil import {tool} PATH --out DIR`. {install}",
        hub=install,
    )


async def adoption_warnings(
    client: Client, adopted: Iterable[Json], bundle_id: BundleId
) -> list[str]:
    """Warn of each previous owner that would still act on these objects, given their metadata."""
    cautions: dict[tuple[DeployTool, str, str, bool], str] = {}
    warnings = []
    for meta in adopted:
        claims = tool_claims(meta, bundle_id)
        if not claims and KPT_OWNER not in annotations_of(meta):
            managers = {entry.get("manager", "") for entry in maps(meta, "managedFields")}
            if any(manager.startswith("argocd-") for manager in managers):
                claims = [(_ARGO_CD, labels_of(meta).get("app.kubernetes.io/instance", ""))]
            elif managers & {"kubectl", "kubectl-client-side-apply"}:
                warnings.append(_KUBECTL_ACTS)
        for tool, name in claims:
            key = tool, name, _namespace_of(tool, meta), _FLUX_RELEASE in labels_of(meta)
            if key not in cautions:
                cautions[key] = await _caution(client, *key)
            if caution := cautions[key]:
                warnings.append(" ".join(filter(None, (tool.name, name, f"{caution}."))))
        warnings += [
            f"{owner['kind']} {owner['name']} controls an adopted object, which is deleted with it."
            for owner in maps(meta, "ownerReferences")
        ]
    return warnings


def _namespace_of(tool: DeployTool, meta: Json) -> str:
    key = next((key for key in tool.more_keys if key.endswith("namespace")), "")
    return str(dig(meta, tool.section, key) or "")


async def _caution(
    client: Client, tool: DeployTool, name: str, namespace: str, from_flux: bool
) -> str:
    """Say what the owner will do, or nothing if it is gone."""
    present = tool.caution.format(
        name=shlex.quote(name), namespace=shlex.quote(namespace or "NAMESPACE")
    )
    if not is_label_value(namespace):
        return present
    try:
        if tool.name == _HELM and is_label_value(name):
            # Flux may keep a release's records in another namespace than its objects.
            return present * await _has_release(client, name, "" if from_flux else namespace)
        if tool.name not in _OWNER_KINDS:
            return present
        discovery, (group, kind) = await client.discover(), _OWNER_KINDS[tool.name]
        if (resource := discovery.find(group, kind)) is None:
            return present if any(key[0] == group for key in discovery.broken) else _ELSEWHERE
        if tool.name == _ARGO_CD.name:
            name = name.rpartition("_")[2]  # Outside Argo CD's namespace, it is NAMESPACE_NAME.
        fields = name_selector(name) if name else ""
        owners = (await client.list(resource, namespace, fields=fields)).items
    except ApiError:
        return present
    if owners and all(dig(owner, "spec", "suspend") is True for owner in owners):
        return _SUSPENDED
    return present * bool(owners)


async def _has_release(client: Client, name: str, namespace: str) -> bool:
    labels = f"owner=helm,name={name}"
    for resource in (SECRETS, CONFIG_MAPS):
        if (await client.list(resource, namespace, labels=labels, metadata_only=True)).items:
            return True
    return False
