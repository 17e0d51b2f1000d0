"""Import the releases of a helmfile. Each environment, and each context in it, is a cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from flotil.errors import InputError, Suggestion
from flotil.manifests import Origin, maps
from flotil.project.importers.fields import once_each
from flotil.project.importers.helmfile.program import Helmfile, State, open_helmfile
from flotil.project.importers.helmfile.release import Release
from flotil.project.importers.model import (
    App,
    Finding,
    Imported,
    ImportedCluster,
    ImportRequest,
    Severity,
)
from flotil.project.importers.releases import name_apps, retirement_steps
from flotil.project.importers.source_folding import group_by
from flotil.spec.errors import suggest
from flotil.util.derivation import scalars


async def read(request: ImportRequest) -> Imported:
    request.refuse("helmfile", "repos")
    if len(request.contexts) > 1:
        remedy = Suggestion("Give each environment its context with --cluster NAME=CONTEXT.")
        raise InputError("helmfile takes one context", remedy=remedy)
    options = [f"--kube-context={name}" for name in request.contexts]
    options += [f"--namespace={request.namespace}"] if request.namespace else []
    options += [f"--kubeconfig={request.kubeconfig.absolute()}"] if request.kubeconfig else []
    found = Imported()
    with open_helmfile(request.path or Path(), options) as helmfile:
        found.name = helmfile.title
        releases = await _releases(helmfile, request, found)
        clusters = _clusters(releases, request)
        found.clusters = list({each.name: each for each in clusters}.values())
        keys = [(c.name, r.namespace, r.name) for c, r in zip(clusters, releases, strict=True)]
        names = name_apps(keys)
        for same in group_by(zip(keys, clusters, releases, strict=True), lambda each: each[0]):
            key, cluster, _ = same[0]
            _add_app(found, names, names[key], cluster, [each[2] for each in same])
        found.findings += once_each(note for each in releases for note in each.mechanics())
    return found


async def _releases(helmfile: Helmfile, request: ImportRequest, found: Imported) -> list[Release]:
    """Evaluate the chosen environments, or else all. One that was not chosen may fail."""
    for name in request.environments or ["default"]:
        await helmfile.survey(name)
    environments = list(request.environments or helmfile.declared or ["default"])
    for name in set(environments) - {*helmfile.declared, "default"}:
        remedy = suggest(name, helmfile.declared or ["default"])
        raise InputError(f"{helmfile.entry}: there is no environment {name}", remedy=remedy)
    releases, errors = [], {}
    for name in environments:
        try:
            states = await helmfile.build(name)
        except InputError as error:
            errors[name] = error
            continue
        for state in states:
            count = len(maps(state.listed, "releases"))
            every = [Release(helmfile, state, index, name) for index in range(count)]
            releases += [each for each in every if each.is_enabled]
            found.findings += _of_state(helmfile, state)
    if errors and (request.environments or not releases):
        raise next(iter(errors.values()))
    if not releases:
        raise InputError(f"{helmfile.entry}: it installs no release")
    if not request.environments and "default" not in environments:
        text = "The environment default is not declared, so it was not imported."
        remedy = "If you deploy it, name it and the others with -e."
        origin = Origin(str(helmfile.entry))
        found.findings.append(Finding(origin, "environments", text, remedy, "", Severity.NOTE))
    for name, problem in errors.items():
        text = f"The environment {name} was not imported: {problem.message}"
        origin, remedy = (
            Origin(str(helmfile.entry)),
            "If it is in use, correct it and import again.",
        )
        found.findings.append(Finding(origin, "environments", text, remedy, "", Severity.SKIPPED))
    return releases


def _of_state(helmfile: Helmfile, state: State) -> Iterator[Finding]:
    if state.listed.get("hooks"):
        before = ("\n" + helmfile.state_files.get(state.file, "")).partition("\nhooks:")
        origin = Origin(helmfile.name(state.file), before[0].count("\n") + 1 if before[1] else 0)
        remedy = "Run their commands in your pipeline, before or after flotil."
        yield Finding(origin, "hooks", "The hooks of the whole file were left out.", remedy)


def _clusters(releases: Sequence[Release], request: ImportRequest) -> list[ImportedCluster]:
    """Return the cluster of each release. Environments that share a context share a cluster."""
    places = list(dict.fromkeys((each.environment, each.context) for each in releases))
    own: dict[tuple[str, str], ImportedCluster] = {}
    for environment, context in places:
        is_split = sum(each == environment for each, _ in places) > 1
        prefix = f"{environment}-" if any(each != environment for each, _ in places) else ""
        name = f"{prefix}{context}" if is_split and context else environment
        own[environment, context] = ImportedCluster(
            name, request.clusters.get(name, context) or None
        )
    for same in group_by(own, lambda place: own[place].context or place):
        own.update(dict.fromkeys(same, own[same[0]]))
    return [own[each.environment, each.context] for each in releases]


def _add_app(
    found: Imported,
    names: dict[tuple[str, str, str], str],
    name: str,
    cluster: ImportedCluster,
    releases: Sequence[Release],
) -> None:
    """Add the release that one or more environments put in one place."""
    release = releases[0]
    try:
        specs = [each.spec() for each in releases]
        if any(spec != specs[0] for spec in specs):
            which = " and ".join(dict.fromkeys(each.environment for each in releases))
            problem = f"{which} declare it differently for one namespace and context"
            raise release.fields.error("name", problem, "Import one environment at a time.")
    except InputError as error:
        problem = error.message.removeprefix(f"{release.origin}: ")
        about = name, Severity.SKIPPED, cluster.name
        found.findings.append(Finding(release.origin, "", f"{problem}.", error.remedy, *about))
        return
    needs = [names.get((cluster.name, *need)) for need in release.needs()]
    if None in needs:
        problem = "It needs a release that is not installed on this cluster."
        remedy = "If that one is on another cluster, apply it first with --only."
        release.findings.append(release.fields.finding("needs", problem, remedy))
    for path in release.values.templates:
        problem = "helmfile rendered this file, and the project has the result."
        remedy = "From now on, edit the values beside the Bundle."
        origin = Origin(release.helmfile.name(path))
        release.findings.append(Finding(origin, "", problem, remedy, severity=Severity.NOTE))
    found.findings += [replace(each, app=name, cluster=cluster.name) for each in release.findings]
    # Comparing with a render from ciphertext finds every use. Without one, the values are sought.
    texts, is_compared = set(scalars(release.values.values)), release.state.undecrypted is not None
    known = {s for s in release.helmfile.secrets if len(s) > 5 or (s in texts and not is_compared)}
    found.apps.append(
        App(
            name=name,
            cluster=cluster.name,
            spec=specs[0]
            | {"dependsOn": [{"name": each} for each in dict.fromkeys(needs) if each]},
            origin=release.origin,
            secrets=frozenset(known | release.values.secrets),
            literal_values=True,
        )
    )
    # HELM_DRIVER decides where the records are, and it may be set only where helmfile deploys.
    place = release.namespace, release.name, "secret,configmap"
    found.steps += retirement_steps("helmfile", cluster, name, *place)
