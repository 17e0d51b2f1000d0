"""Read each Argo CD, translate its Applications, and gather the result."""

from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from flotil.errors import FlotilError, InputError
from flotil.kube import context_names, load_config
from flotil.manifests import Origin
from flotil.project.importers.argocd import application, ordering, projects, retirement
from flotil.project.importers.argocd.application import IGNORED_EVERYWHERE, Translated
from flotil.project.importers.argocd.declared import RepositoryReader
from flotil.project.importers.argocd.live import read_cluster
from flotil.project.importers.argocd.model import (
    APPLICATION,
    IN_CLUSTER_SERVER,
    SECRET_TYPE,
    Destination,
    Installation,
    Node,
    skipped,
    text_map,
)
from flotil.project.importers.argocd.naming import assign_names
from flotil.project.importers.argocd.repositories import Repositories, without_login
from flotil.project.importers.argocd.sync_policy import is_automated
from flotil.project.importers.fields import once_each
from flotil.project.importers.model import (
    App,
    Finding,
    Imported,
    ImportedCluster,
    ImportRequest,
    Severity,
    Step,
)
from flotil.sources.loader import Loader
from flotil.sources.session import SourceContext
from flotil.util.text import join_first

_NAMES_SHOWN = 6
_SETTINGS = {
    "resource.exclusions": "Argo CD leaves these kinds alone. Check that the diff creates none.",
    "resource.inclusions": "Argo CD leaves other kinds alone. Check that the diff creates none.",
    "resource.customizations.health.": "Add readinessChecks, if flotil's own rules do not suit.",
    "resource.customizations": "Add ignorePaths or readinessChecks to the bundles that need them.",
}
_SET_FIELDS = {
    *("generators", "template", "templatePatch", "goTemplate", "goTemplateOptions", "strategy"),
    *("syncPolicy", "applyNestedSelectors", "ignoreApplicationDifferences", "preservedFields"),
}
_HARMLESS = ("actions.", "ignoreResourceUpdates.", "knownTypeFields.", "useOpenLibs.")


async def read(request: ImportRequest) -> Imported:
    """With a path and a context, Applications come from the cluster and files from the path."""
    context = SourceContext(request.access)
    try:
        async with Loader(request.access) as loader:
            repositories = Repositories(context)
            await repositories.add(request.path, request.repos)
            found = await _installations(request, repositories, loader)
            result = Imported()
            apps = [await _translate(each, request, result, repositories, loader) for each in found]
    finally:
        await context.close()
    if not any(argo.nodes for argo in found):
        where = request.path if request.path and not request.contexts else found[0].home.name
        remedy = "Name the folder or cluster that has them."
        raise InputError(f"{where}: has no Applications or ApplicationSets", remedy=remedy)
    everything = [app for each in apps for app in each]
    assign_names([app for app in everything if app.spec is not None or app.is_left_out])
    ordering.apply_order([app for app in everything if app.spec is not None])
    application.share_namespaces(everything)
    for argo, own in zip(found, apps, strict=True):
        result.findings += [*argo.findings, *_general_findings(argo, own)]

    def steps_without(left_out: Set[tuple[str, str]]) -> list[Step]:
        def final(app: Translated) -> Translated:
            is_left_out = app.spec is not None and (app.cluster, app.name) in left_out
            return replace(app, spec=None, is_left_out=True) if is_left_out else app

        return retirement.steps(zip(found, (list(map(final, own)) for own in apps), strict=True))

    result.steps, result.steps_without = steps_without(set()), steps_without
    for app in everything:
        origin = app.node.fields.origin()
        result.findings += [
            replace(f, app=app.name, cluster=app.cluster) for f in app.findings.found
        ]
        if app.spec is not None:
            result.apps.append(
                App(
                    name=app.name,
                    cluster=app.cluster,
                    spec=app.spec,
                    origin=origin,
                    literal_values=True,
                )
            )
    for url in sorted(repositories.assumed):
        problem = f"The folder has no Git remote, and was taken to be {url}."
        remedy = "If it is another repository, name a checkout of that one with --repo URL=DIR."
        origin = Origin(str(request.path))
        result.findings.append(Finding(origin, "repoURL", problem, remedy, severity=Severity.NOTE))
    # A cluster that Argo CD only runs on is listed too, since the steps name it.
    used = {app.cluster for app in result.apps} | {argo.home.name for argo in found}
    result.clusters = [each for each in result.clusters if each.name in used]
    if len(result.clusters) == 1:
        result.clusters = [replace(result.clusters[0], labels={})]
    return result


async def _installations(
    request: ImportRequest, repositories: Repositories, loader: Loader
) -> list[Installation]:
    if request.path and not request.contexts:
        reader = RepositoryReader(repositories, loader, request.namespace)
        return await reader.read(request.path, request.environments)
    request.refuse("a cluster", "environments")
    return [await read_cluster(config, request.namespace) for config in request.configs()]


async def _translate(
    argo: Installation,
    request: ImportRequest,
    result: Imported,
    repositories: Repositories,
    loader: Loader,
) -> list[Translated]:
    own = next((each for each in argo.destinations if each.server == IN_CLUSTER_SERVER), None)
    result.clusters.append(replace(argo.home, labels=_labels(own) if own else {}))
    apps = []
    for node in argo.nodes:
        app = Translated(node, argo.home.name, node.name)
        try:
            if node.kind == APPLICATION:
                app.cluster = _cluster(argo.destination(node), argo, request, result)
            if failure := node.failure or (node.owner and node.owner.failure):
                raise failure
            text_map(node.metadata, "annotations")
            text_map(node.metadata, "labels")
            if node.kind == APPLICATION:
                await application.translate(app, argo, repositories, loader)
            else:
                argo.findings += _set_findings(node)
        except InputError as error:
            node.failure = error
            app.is_left_out, app.findings.found = True, [skipped(error, node)]
        apps.append(app)
    return apps


def _cluster(
    destination: Destination, argo: Installation, request: ImportRequest, result: Imported
) -> str:
    """Add the cluster to the result. One that has only an address is named after its host."""
    if destination.server == IN_CLUSTER_SERVER:
        return argo.home.name
    name = destination.name
    if "://" in name:
        try:
            name = urlsplit(without_login(name)).netloc
        except ValueError:
            raise InputError("the destination's server is not a URL") from None
    if all(each.name != name for each in result.clusters):
        context = _context_of(destination.server, request)
        result.clusters.append(ImportedCluster(name, context, _labels(destination)))
    return name


def _context_of(server: str, request: ImportRequest) -> str | None:
    """Find the one context of the user's that has this address."""
    found = []
    with suppress(FlotilError):
        for name in context_names(request.kubeconfig):
            with suppress(FlotilError):
                if load_config(request.kubeconfig, name).server.rstrip("/") == server:
                    found.append(name)
    return found[0] if len(found) == 1 else None


def _labels(destination: Destination) -> dict[str, str]:
    return {key: value for key, value in destination.labels.items() if key != SECRET_TYPE}


def _set_findings(node: Node) -> Iterator[Finding]:
    spec = node.spec
    for step in ordering.steps_of(node):
        ordering.check_step(step)
    for key in spec.value:
        if key not in _SET_FIELDS:
            yield spec.finding(key, "A project has no counterpart.", "Check whether it is needed.")


def _general_findings(argo: Installation, apps: list[Translated]) -> Iterator[Finding]:
    imported = [app.node for app in apps if app.spec is not None]
    for name in sorted({node.spec.text("project") for node in imported} & argo.projects.keys()):
        yield from projects.limits_of(argo.projects[name])
    if sets := [node for node in argo.nodes if node.kind != APPLICATION and not node.failure]:
        names = join_first([node.name for node in sets], _NAMES_SHOWN)
        problem = f"The ApplicationSets ({names}) were expanded once, and generate nothing more."
        remedy = "Add a Bundle for each new app, and add each new cluster to the Fleet and Bundles."
        yield sets[0].spec.finding("generators", problem, remedy, severity=Severity.NOTE)
    for node in sets if argo.controllers is None and not argo.destinations else ():
        if "'clusters':" in repr(node.spec.value.get("generators")):
            problem = "The repository registers no cluster, so its cluster generator misses them."
            yield node.spec.finding("generators", problem, "Import again with --context.")
    parents = {above for node in imported for above in node.ancestors()}
    for app in apps:
        is_parent = app.node.kind == APPLICATION and app.spec is None and not app.is_left_out
        if is_parent and app.node not in parents:
            problem = f"{app.name} deploys only Argo CD's own objects, and stays with Argo CD."
            remedy = "It needs no Bundle."
            yield app.node.spec.finding("source", problem, remedy, severity=Severity.NOTE)
    if manual := [node for node in imported if not is_automated(node)]:
        problem = "Some apps are synced by hand, and an apply of the project syncs all."
        remedy = "Their Bundles have `prune: false`. Apply with --only, or give them an approval."
        yield manual[0].spec.finding("syncPolicy", problem, remedy, severity=Severity.NOTE)
    policies = (node.spec.section("syncPolicy") for node in imported)
    problem = "A hub retries a failed run with its own back-off, and a command does not retry."
    yield from once_each(
        each.finding("retry", problem, "Nothing needs to be done.", severity=Severity.NOTE)
        for each in policies
        if "retry" in each
    )
    for key in argo.settings.value if argo.settings else ():
        assert argo.settings
        remedy = next((text for start, text in _SETTINGS.items() if key.startswith(start)), "")
        is_harmless = key.removeprefix("resource.customizations.").startswith(_HARMLESS)
        if remedy and not (is_harmless or key.startswith(IGNORED_EVERYWHERE)):
            yield argo.settings.finding(key, "This setting of Argo CD's is not carried.", remedy)
