"""Translate one Application into the spec of a Bundle."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from flotil.errors import InputError
from flotil.manifests import Json, ObjectRef, dig
from flotil.project.importers.argocd import children, projects, sources, sync_policy
from flotil.project.importers.argocd.ignore_differences import rules_for
from flotil.project.importers.argocd.model import (
    GROUP,
    KINDS,
    Findings,
    Installation,
    Node,
    argo_kind,
    embedded,
    fields_at,
)
from flotil.project.importers.argocd.repositories import Repositories
from flotil.project.importers.model import NewFile
from flotil.sources.loader import Loader

IGNORED_EVERYWHERE = "resource.customizations.ignoreDifferences."
# Argo CD puts this tracking label on Pod templates too. Any other stays on the object itself.
_TEMPLATE_LABEL = "applications.argoproj.io/app-name"
_TEMPLATED = {
    *(("apps", kind) for kind in ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet")),
    ("batch", "Job"),
}


@dataclass(eq=False)
class Translated:
    """An Application on its cluster. It has no `spec` if it is left out or only makes others."""

    node: Node
    cluster: str = ""
    name: str = ""
    spec: Json | None = None
    is_left_out: bool = False
    findings: Findings = field(default_factory=Findings)


async def translate(
    result: Translated, argo: Installation, repositories: Repositories, loader: Loader
) -> None:
    app, findings = result.node, result.findings
    is_home, known = argo.is_home(app), [argo_kind(each) for each in app.rendered or ()]
    if is_home and known and all(known):
        return
    found = await sources.translate(app, argo, repositories)
    findings.found += found.findings.found
    namespace = app.spec.section("destination").text("namespace", "default")
    if len(found.specs) > 1:
        await _omit_repeated(found.specs, app.name, namespace, loader)
    spec: Json = {"namespace": namespace, "sources": found.specs}
    labels_templates = _labels_templates(argo)
    if app.rendered is None and labels_templates:
        made = await children.render(found.specs, app.name, namespace, loader)
        app.rendered = [each.body for each in made]
    if is_home and (any(known) or (not known and children.may_make_applications(found))):
        omit = [{"group": GROUP, "kind": kind, "optional": True} for kind in KINDS]
        spec["sources"] = [{**each, "omit": each.get("omit", []) + omit} for each in found.specs]
    if app.unrendered:
        problem = f"Any Applications that it makes are left out: {app.unrendered.message}."
        findings.partial(app.spec, "source", problem, "If it has some, import from the cluster.")
    sync_policy.translate(app, spec, findings)
    if source := sync_policy.namespace_source(app, spec):
        spec["sources"] = [source, *spec["sources"]]
    if rules := _ignore_rules(app, argo, findings):
        spec["objects"] = rules
    if labels_templates and (overrides := _template_labels(app, argo)):
        spec["overrides"] = overrides
    projects.check(app, argo, spec, findings)
    _check_state(app, findings)
    if (limit := app.spec.take("revisionHistoryLimit", int)) is not None:
        spec["revisionHistoryLimit"] = limit
    app.spec.ignore("project", "info")
    findings.found += app.spec.leftovers()
    result.spec = spec


def share_namespaces(apps: Sequence[Translated]) -> None:
    """An object has one owner, so only the first app that describes a Namespace declares it."""
    first: dict[tuple[str, str], Json] = {}
    for app in apps:
        if app.spec and isinstance((own := app.spec["sources"][0]).get("path"), NewFile):
            kept = first.setdefault((app.cluster, app.spec["namespace"]), own)
            if kept is not own:
                del app.spec["sources"][0]
            if kept != own:
                problem = "Another app describes this Namespace too, and its bundle declares it."
                remedy = "Add these labels and annotations to that bundle's namespace.yaml."
                policy = app.node.spec.section("syncPolicy")
                app.findings.partial(policy, "managedNamespaceMetadata", problem, remedy)


async def _omit_repeated(specs: list[Json], name: str, namespace: str, loader: Loader) -> None:
    """Of sources that declare one object, Argo CD takes the last. A Bundle refuses the pair."""
    later: set[ObjectRef] = set()
    for spec in reversed(specs):
        with suppress(InputError):  # A run reports it, and the pair too.
            made = await children.render([spec], name, namespace, loader)
            refs = {ObjectRef.of(each.body) for each in made}
            refs = {
                ref._replace(namespace="") if ref.namespace == namespace else ref for ref in refs
            }
            if repeated := sorted(refs & later):
                targets = (ref._asdict().items() for ref in repeated)
                spec["omit"] = [{k: v for k, v in each if v or k == "group"} for each in targets]
            later |= refs


def _check_state(app: Node, findings: Findings) -> None:
    status = app.fields.value.get("status")
    if "deletionTimestamp" in app.metadata:
        raise app.metadata.error("deletionTimestamp", "says that it is being deleted")
    if "operation" in app.fields or dig(status, "operationState", "phase") == "Running":
        findings.note(app.fields, "operation", "A sync is running.", "Let it end before you go on.")
    if dig(status, "sync", "status") == "OutOfSync":
        problem = "It is out of sync, so the adoption would also deploy what Argo CD has not."
        findings.note(app.fields, "status", problem, "Sync it first.")


def _ignore_rules(app: Node, argo: Installation, findings: Findings) -> list[Json]:
    """Argo CD's settings can ignore fields of a kind in every Application."""
    entries = list(app.spec.sections("ignoreDifferences"))
    present = {each["kind"] for each in app.rendered or ()}
    for key in argo.settings.value if argo.settings else ():
        group, _, kind = key.removeprefix(IGNORED_EVERYWHERE).rpartition("_")
        if key.startswith(IGNORED_EVERYWHERE) and (not present or kind in (*present, "all")):
            assert argo.settings
            origin = argo.settings.origin(key)
            target = (
                {"group": "*", "kind": "*"} if kind == "all" else {"group": group, "kind": kind}
            )
            if isinstance(body := embedded(argo.settings, key), dict):
                entries.append(fields_at(body | target, origin))
    return [rule for entry in entries for rule in rules_for(entry, findings)]


def _labels_templates(argo: Installation) -> bool:
    """The default method depends on the version, so a key that is set counts as used."""
    is_label = argo.setting("application.resourceTrackingMethod") != "annotation"
    return is_label and argo.setting("application.instanceLabelKey") == _TEMPLATE_LABEL


def _template_labels(app: Node, argo: Installation) -> list[Json]:
    """Keep the label in Pod templates, whose Pods would restart without it."""
    labels = {_TEMPLATE_LABEL: argo.instance_name(app)[:63].rstrip("-._")}
    patch = {"spec": {"template": {"metadata": {"labels": labels}}}}
    refs = [ObjectRef.of(each) for each in app.rendered or ()]
    return [
        {"target": {"group": ref.group, "kind": ref.kind, "name": ref.name}, "patch": patch}
        for ref in refs
        if ref.group_kind in _TEMPLATED
    ]
