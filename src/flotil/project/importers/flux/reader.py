"""Turn the Flux objects of each cluster into apps, findings and steps."""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import ObjectRef
from flotil.project.importers.fields import once_each
from flotil.project.importers.flux import kustomizations, releases
from flotil.project.importers.flux.cluster import read_cluster
from flotil.project.importers.flux.cluster_variables import move_to_clusters
from flotil.project.importers.flux.dependencies import Graph, read_depends_on
from flotil.project.importers.flux.mechanics import take_mechanics
from flotil.project.importers.flux.model import (
    GENERATOR,
    HELM_RELEASE,
    HOME,
    KUSTOMIZATION,
    SOURCES,
    FluxObject,
    Installation,
)
from flotil.project.importers.flux.repository import read_repository
from flotil.project.importers.flux.retirement import retirement_steps
from flotil.project.importers.flux.settings import Translation
from flotil.project.importers.flux.variables import names_in_text
from flotil.project.importers.model import App, Finding, Imported, ImportRequest, Severity, Step

_OWN = "Flux's own installation is not imported.", "Remove it with the last step."
_OTHER_KINDS = {
    "notification.toolkit.fluxcd.io": (
        "Alerts, providers and receivers are not imported.",
        "Add `notify` to the Project, and give a hub push webhooks with `install --webhooks`.",
    ),
    "image.toolkit.fluxcd.io": (
        "flotil does not update images in Git.",
        "Keep Flux's image controllers, or use a tool such as Renovate.",
    ),
}


@dataclass
class _Translated:
    flux: Installation
    bundles: dict[FluxObject, Translation] = field(default_factory=dict)
    depends_on: dict[FluxObject, list[FluxObject]] = field(default_factory=dict)
    left: list[FluxObject] = field(default_factory=list)
    """What stays with Flux."""


async def read(request: ImportRequest) -> Imported:
    if request.path:
        installations, notes = await read_repository(request)
    elif request.environments:
        remedy = "Give the repository's path, or name clusters by their contexts."
        raise InputError("an environment is a folder of a Flux repository", remedy=remedy)
    else:
        installations, notes = [await read_cluster(x, request.repos) for x in request.configs()], []
    imported = Imported(clusters=[each.cluster for each in installations], findings=notes)
    shared: list[Finding] = []
    clusters = [_translate(each, request.namespace, shared) for each in installations]
    names = _names(clusters)
    for each in clusters:
        _add(each, names, request.namespace, imported)
    mentions = {
        (each.flux.cluster.name, names[owner.ref]): _mentions(owner, found)
        for each in clusters
        for owner, found in each.bundles.items()
    }
    imported.clusters = move_to_clusters(imported.apps, imported.clusters, mentions)
    imported.findings += once_each(shared)

    def steps_without(left_out: Set[tuple[str, str]]) -> Iterator[Step]:
        for done in clusters:
            left = [x for x in done.bundles if (done.flux.cluster.name, names[x.ref]) in left_out]
            own = {each: names[each.ref] for each in done.bundles if each not in left}
            yield from retirement_steps(done.flux, own, [*done.left, *left])

    imported.steps, imported.steps_without = list(steps_without(set())), steps_without
    return imported


def _mentions(owner: FluxObject, found: Translation) -> set[str] | None:
    """Return the variables in what a Bundle reads, or None if not all of that is known."""
    own = names_in_text(repr(found.spec))
    if helm := found.spec["sources"][0].get("helm"):
        files = [each for each in helm.get("valuesFiles", ()) if isinstance(each, Path)]
        texts = (each.read_text(errors="replace") for each in files if each.is_file())
        return own.union(*map(names_in_text, texts))
    known = owner.contents.mentions if owner.contents else None
    return None if known is None else own | known


def _translate(flux: Installation, namespace: str | None, notes: list[Finding]) -> _Translated:
    done = _Translated(flux)
    for each in flux.objects.values():
        kind = each.ref.group_kind
        if kind not in (KUSTOMIZATION, HELM_RELEASE):
            _other_kind(each, done, notes)
            continue
        try:
            is_release = kind == HELM_RELEASE
            done.depends_on[each] = read_depends_on(each, flux)
            if is_release and flux.installs_flux(each):
                notes.append(each.fields.finding("kind", *_OWN, "", Severity.NOTE))
                each.failure = None
            elif not (is_release or kustomizations.needs_bundle(each)):
                continue
            elif each.failure or namespace not in (None, each.ref.namespace):
                done.left.append(each)
            else:
                found = (releases if is_release else kustomizations).translate(each, flux)
                notes += take_mechanics(each)
                each.findings += each.spec.leftovers()
                done.bundles[each] = found
        except InputError as error:
            each.fail(error)
            done.left.append(each)
    return done


def _other_kind(each: FluxObject, done: _Translated, notes: list[Finding]) -> None:
    """Report what is neither a Kustomization, a HelmRelease, nor a source of one."""
    if texts := _OTHER_KINDS.get(each.ref.group):
        notes.append(each.fields.finding("kind", *texts, "", Severity.NOTE))
    elif each.ref.kind in ("FluxInstance", "FluxReport"):
        notes.append(each.fields.finding("kind", *_OWN, "", Severity.NOTE))
    elif each.ref.kind == "ResourceSet":
        problem = "Only the Flux Operator can expand its templates."
        remedy = (
            "Import from the cluster, which has the Kustomizations and HelmReleases that it makes."
        )
        each.failure = each.fields.finding("kind", problem, remedy, "", Severity.SKIPPED)
        done.left.append(each)
    elif each.ref.group not in (SOURCES, GENERATOR[0]) and not each.ref.kind.startswith(
        "ResourceSet"
    ):
        problem = f"A Bundle has no counterpart of {each.ref.kind}."
        notes.append(
            each.fields.finding("kind", problem, "Keep Flux if you need it.", "", Severity.NOTE)
        )


def _names(clusters: list[_Translated]) -> dict[ObjectRef, str]:
    """Name Bundles alike on every cluster. A release keeps its name before a Kustomization does."""
    refs = list(dict.fromkeys(x.ref for each in clusters for x in (*each.bundles, *each.left)))
    counts = Counter((ref.kind, ref.name) for ref in refs)
    names: dict[ObjectRef, str] = {}
    for ref in sorted(refs, key=lambda each: each.group_kind != HELM_RELEASE):
        is_alone = counts[ref.kind, ref.name] == 1 or ref.namespace in ("", ref.name)
        name = ref.name if is_alone else f"{ref.namespace}-{ref.name}"
        taken = set(names.values())
        options = (name, f"{name}-resources", *(f"{name}-{n}" for n in range(2, len(taken) + 3)))
        names[ref] = next(each for each in options if each not in taken)
    return names


def _add(
    done: _Translated, names: dict[ObjectRef, str], namespace: str | None, imported: Imported
) -> None:
    flux, cluster = done.flux, done.flux.cluster.name
    graph = Graph(flux, done.bundles, done.depends_on)
    for owner, needed in graph.solve().items():
        spec, name = done.bundles[owner].spec, names[owner.ref]
        if needed:
            spec["dependsOn"] = [{"name": x} for x in sorted(names[each.ref] for each in needed)]
        # On a new cluster, Flux's own installation created its namespace.
        holder = flux.declared.get(ObjectRef("", "Namespace", "", spec["namespace"]))
        is_made = holder and holder[0] in done.bundles and graph.reaches(owner, holder[0])
        if spec["namespace"] == HOME and not (is_made and holder and holder[0].parent):
            spec["createNamespace"] = True
        helm = spec["sources"][0].get("helm", {})
        if helm.get("releaseName") == name:
            del helm["releaseName"]
        place = helm.get("namespace") or owner.spec.text("targetNamespace", spec["namespace"])
        imported.apps.append(
            App(
                name=name,
                cluster=cluster,
                spec=spec,
                origin=owner.fields.origin(),
                group="apps" if place == HOME else place,
                secrets=flux.secrets.get(owner, frozenset()),
                literal_values="substitute" not in spec,
            )
        )
    for each in flux.objects.values():
        name = names.get(each.ref, "")
        if namespace not in (None, each.ref.namespace):
            continue
        if each in done.left and each.failure:
            imported.findings.append(replace(each.failure, app=name, cluster=cluster))
        elif each.ref.group_kind in (KUSTOMIZATION, HELM_RELEASE):
            own = dict.fromkeys(each.findings)
            imported.findings += (replace(x, app=name, cluster=cluster) for x in own)
