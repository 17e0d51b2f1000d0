"""Carry over the limits of an Application's AppProject, or report them."""

from collections.abc import Iterator

from flotil.manifests import Json
from flotil.project.importers.argocd.globs import matches_text
from flotil.project.importers.argocd.model import (
    Destination,
    Findings,
    Installation,
    Node,
    UnsupportedError,
)
from flotil.project.importers.argocd.repositories import identity
from flotil.project.importers.argocd.sources import declared_sources
from flotil.project.importers.fields import Fields
from flotil.project.importers.model import Finding

_RBAC = "Apply with an account whose RBAC allows no more, or set serviceAccountName."
_EVERY_KIND = [{"group": "*", "kind": "*"}]


def check(app: Node, argo: Installation, spec: Json, findings: Findings) -> None:
    """Refuse an Application that its project forbids, since a Bundle would deploy it."""
    if (project := argo.projects.get(app.spec.text("project"))) is None:
        return
    limits, cluster = project.section("spec"), argo.destination(app)
    namespace = app.spec.section("destination").text("namespace")
    rules = [each for each in limits.sections("destinations") if _is_for(each, cluster)]
    allowed = [each.text("namespace") for each in rules]
    repositories = [_pattern(each) for each in limits.texts("sourceRepos")]
    urls = (identity(each.required("repoURL")) for each in declared_sources(app))
    # A repository or cluster that is registered for the project is allowed without being listed.
    has_own = argo.has_project_secrets
    if not (has_own or _permits(allowed, namespace) or (rules and not namespace)):
        raise _forbidden(app, "destination")
    if not (has_own or all(_permits(repositories, url) for url in urls)):
        raise _forbidden(app, "repository")
    is_confined = set(allowed) == {namespace} and not limits.value.get("clusterResourceWhitelist")
    if is_confined and namespace and not spec.get("createNamespace"):
        spec["scope"] = "namespace"
    for window in limits.sections("syncWindows"):
        scopes = {
            "applications": [app.name],
            "namespaces": [namespace],
            "clusters": [cluster.name, cluster.server],
        }
        hits = [
            any(matches_text(pattern, name) for pattern in window.texts(key) for name in names)
            for key, names in scopes.items()
            if window.texts(key)
        ]
        if hits and (all if window.flag("andOperator") else any)(hits):
            problem = "A sync window limits when it is synced, and a Bundle has no schedule."
            remedy = "Run flotil only at those times, or give the Bundle a stage with approval."
            findings.partial(window, "schedule", problem, remedy)
    for key in ("signatureKeys", "sourceIntegrity"):
        if limits.take(key, object):
            remedy = "Read it from a git source, with those public keys in `verify`."
            findings.partial(limits, key, "Argo CD verifies its commits' signatures.", remedy)
    if limits.take("destinationServiceAccounts", list):
        problem = "Argo CD may sync it as a ServiceAccount."
        findings.partial(limits, "destinationServiceAccounts", problem, _RBAC)


def limits_of(project: Fields) -> Iterator[Finding]:
    """Report once what a project allows its Applications, unless that is everything."""
    limits, name = project.section("spec"), project.section("metadata").text("name")
    for window in limits.sections("syncWindows"):
        window.ignore(*window.value)
    limits.ignore("description", "signatureKeys", "sourceIntegrity")
    limits.ignore("destinationServiceAccounts", "sourceNamespaces")
    anywhere = any(
        each.text("namespace") == "*" and "*" in (each.text("server"), each.text("name"))
        for each in limits.sections("destinations")
    )
    for each in limits.sections("destinations"):
        each.ignore("server", "name", "namespace")
    is_limited = {
        "sourceRepos": limits.texts("sourceRepos") != ["*"],
        "destinations": not anywhere or len(limits.sections("destinations")) > 1,
        "clusterResourceWhitelist": limits.take("clusterResourceWhitelist", list) != _EVERY_KIND,
        "clusterResourceBlacklist": limits.take("clusterResourceBlacklist", list),
        "namespaceResourceWhitelist": (
            (limits.take("namespaceResourceWhitelist", list) or _EVERY_KIND) != _EVERY_KIND
        ),
        "namespaceResourceBlacklist": limits.take("namespaceResourceBlacklist", list),
        "roles": limits.take("roles", list),
    }
    if keys := [key for key, limited in is_limited.items() if limited]:
        problem = f"AppProject {name} limits its apps by {', '.join(keys)}. A project does not."
        yield limits.finding(keys[0], problem, _RBAC)
    yield from limits.leftovers()


def _forbidden(app: Node, what: str) -> UnsupportedError:
    problem = f"Its AppProject does not permit its {what}, so Argo CD does not deploy it."
    return UnsupportedError(app.spec, "project", problem, "Permit it there, and import again.")


def _is_for(rule: Fields, cluster: Destination) -> bool:
    """A rule counts if it names the cluster, or names one in a way that cannot be checked."""
    is_named = cluster.name != cluster.server
    pairs = (rule.text("server"), cluster.server), (rule.text("name"), cluster.name * is_named)
    return any(given and (not known or _permits([given], known)) for given, known in pairs)


def _pattern(url: str) -> str:
    return "!" * url.startswith("!") + identity(url.removeprefix("!"))


def _permits(patterns: list[str], text: str) -> bool:
    """A pattern that starts with `!` denies what it matches, and permits the rest."""
    hits = [(each.startswith("!"), matches_text(each.removeprefix("!"), text)) for each in patterns]
    return (True, True) not in hits and any(denies != hit for denies, hit in hits)
