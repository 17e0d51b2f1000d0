"""Translate how an Application is synced and deleted. What Argo CD would not delete, stays."""

from flotil.manifests import Json, argocd, dump_yaml
from flotil.project.importers.argocd.model import Findings, Node, text_map
from flotil.project.importers.fields import Fields
from flotil.project.importers.model import NewFile

_ALWAYS_SO = {
    "ApplyOutOfSyncOnly",
    "ClientSideApplyMigration",
    "FailOnSharedResource",
    "PruneLast",
    "RespectIgnoreDifferences",
    "ServerSideApply",
    "Validate",
}
_DEFAULTS = {
    "CreateNamespace=false",
    "Delete=true",
    "Force=false",
    "Prune=true",
    "PrunePropagationPolicy=background",
    "PrunePropagationPolicy=foreground",
    "Replace=false",
    "SkipDryRunOnMissingResource=false",
}
_NOTES = {
    "Replace=true": (
        "flotil applies on the server, which takes objects of any size.",
        "To remove fields that others add, give those objects `updateStrategy: update`.",
    ),
    "SkipDryRunOnMissingResource=true": (
        "flotil waits for the bundle that declares a CRD, and refuses a kind that none declares.",
        "If an operator creates the CRD, name its bundle in dependsOn.",
    ),
}
_REMEDIES = {"Force=true": "Give `replace: true` to the objects that may be recreated."}


def is_automated(app: Node) -> bool:
    policy = app.spec.section("syncPolicy")
    return "automated" in policy and policy.section("automated").flag("enabled", default=True)


def translate(app: Node, spec: Json, findings: Findings) -> None:
    """Add to a Bundle's `spec`, which has its sources and namespace."""
    policy = app.spec.section("syncPolicy")
    policy.ignore("retry")  # It is reported once for all Applications.
    automated, options = policy.section("automated"), policy.texts("syncOptions")
    prunes, heals = automated.flag("prune"), automated.flag("selfHeal")
    if automated.flag("allowEmpty"):
        spec["sources"] = [{**source, "optional": True} for source in spec["sources"]]
    keeps = not argocd.cascades({"finalizers": app.metadata.texts("finalizers")})
    for option in options:
        if option == "CreateNamespace=true":
            spec["createNamespace"] = True
        elif option in ("Prune=false", "Prune=confirm"):
            prunes = False
        elif option in ("Delete=false", "Delete=confirm"):
            keeps = True
        elif option == "PrunePropagationPolicy=orphan":
            prunes = False
            problem = f"flotil cannot prune with {option}, so the Bundle does not prune."
            findings.partial(policy, "syncOptions", problem, "Delete such objects with kubectl.")
        elif option in _NOTES:
            findings.note(
                policy, "syncOptions", f"{option}: {_NOTES[option][0]}", _NOTES[option][1]
            )
        elif option not in _DEFAULTS and option.partition("=")[0] not in _ALWAYS_SO:
            remedy = _REMEDIES.get(option, "Check its spelling, and whether the app needs it.")
            findings.partial(policy, "syncOptions", f"{option} was not carried over.", remedy)
    if not (is_automated(app) and prunes):
        spec["prune"] = False
    if not (is_automated(app) and heals):
        spec["drift"] = "report"
    if keeps:
        spec["deletionPolicy"] = "orphan"
    notes = text_map(app.metadata, "annotations")
    if notes.get("argocd.argoproj.io/skip-reconcile", "").lower() in ("true", "t", "1"):
        spec["suspend"] = True
        problem = "Argo CD skips it, so the Bundle is suspended and adopts nothing."
        findings.note(app.metadata, "annotations", problem, "Remove `suspend`, and apply --adopt.")
    if any(key.startswith("argocd-image-updater.") for key in notes):
        problem = "Argo CD Image Updater stops updating it."
        findings.partial(app.metadata, "annotations", problem, "Update the images from CI.")
    if any(key.startswith("notifications.argoproj.io/") for key in notes):
        problem = "Its subscriptions to notifications end."
        findings.partial(app.metadata, "annotations", problem, "Add `notify` to its Bundle.")


def namespace_source(app: Node, spec: Json) -> Json | None:
    """Return a source for `managedNamespaceMetadata`. Argo CD never deletes that Namespace."""
    given: Fields = app.spec.section("syncPolicy").section("managedNamespaceMetadata")
    meta = {key: found for key in ("labels", "annotations") if (found := text_map(given, key))}
    name = spec["namespace"]
    # A Namespace among the app's own manifests wins in Argo CD.
    is_declared = any(
        (each["kind"], each["metadata"]["name"]) == ("Namespace", name)
        for each in app.rendered or ()
    )
    if not (meta and spec.get("createNamespace")) or is_declared:
        return None
    meta["annotations"] = meta.get("annotations", {}) | {"flotil.dev/policy": "keep"}
    body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, **meta}}
    return {"path": NewFile("namespace.yaml", dump_yaml([body]).encode())}
