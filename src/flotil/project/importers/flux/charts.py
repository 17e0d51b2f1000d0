"""Find a HelmRelease's chart and values, as the fields of a `helm` source."""

import base64
import re
from contextlib import suppress
from pathlib import Path

from flotil.manifests import Json, dig
from flotil.manifests.variables import opts_out
from flotil.project.importers.flux.model import FluxObject, Installation, NotImportedError
from flotil.project.importers.flux.post_build import (
    config_reference,
    ref_of,
    scope_of,
    variables_of,
)
from flotil.project.importers.flux.settings import Translation
from flotil.project.importers.flux.sources import (
    find_source,
    locate,
    login_of,
    path_in,
    url_of,
    verify_of,
)
from flotil.sources.helm.semver import is_strict

_HASHED = re.compile(r".*-[2-9bcdfghkmt]{10}")
_IN_KEY = re.compile(rb"(?m)^[^:#\n]*\$\{[^\n]*\}[^:\n]*:(?: |$)")


def chart_source(release: FluxObject, found: Translation, flux: Installation) -> Json:
    spec, owner = release.spec, release
    if "chartRef" not in spec:
        spec.section("chart").ignore("metadata")
        template = spec.section("chart").section("spec")
    else:
        reference = spec.section("chartRef")
        if (kind := reference.required("kind")) not in ("OCIRepository", "HelmChart"):
            remedy = "Write a Bundle that names the chart's own source."
            raise NotImportedError(
                reference, "kind", f"flotil cannot read a chart from {kind}.", remedy
            )
        owner = find_source(release, reference, flux)
        if kind == "OCIRepository":
            return _with_login(release, owner, _from_artifact(release, owner), found)
        template = owner.spec
    reference, chart = template.section("sourceRef"), template.required("chart")
    template.ignore("interval")
    files = [*filter(None, [template.text("valuesFile")]), *template.texts("valuesFiles")]
    if reference.required("kind") == "HelmRepository":
        repository: FluxObject | None = find_source(owner, reference, flux)
        assert repository
        source = _from_repository(repository, chart, template.text("version", "*"))
        source |= verify_of(release, template)
        own, paths = "values.yaml", list[object](f"chart://{x.removeprefix('./')}" for x in files)
        template.ignore("reconcileStrategy")
    else:
        location = locate(owner, reference, flux)
        template.ignore("version")  # Flux ignores it for a chart in a folder.
        inside = [path_in(location, template, "chart", each) for each in (chart, *files)]
        root = None if location.remote else location.folder
        place, *paths = list[object](root / each if root else each for each in inside)
        source, repository = {**(location.remote or {}), "helm": {"chart": place}}, location.source
        own, files = f"{inside[0]}/values.yaml".removeprefix("./"), inside[1:]
        if template.text("reconcileStrategy") == "Revision":
            problem = "Flux adds the commit to the chart's version, which a label may show."
            release.report(template, "reconcileStrategy", problem, "Look for it in the diff.")
    if files:
        names = [each.removeprefix("./") for each in files]
        if own not in names:
            problem = (
                "In Flux these files replace the chart's values.yaml, and here they add to it."
            )
            release.report(template, "valuesFiles", problem, "Look for its defaults in the diff.")
        source["helm"]["valuesFiles"] = paths[names[0] == own :]
    if owner is not release:
        release.findings += [*owner.findings, *template.leftovers()]
    return _with_login(release, repository, source, found) if repository else source


def _with_login(release: FluxObject, origin: FluxObject, source: Json, found: Translation) -> Json:
    if "secretRef" in repr(source):
        found.reads_from(origin.ref.namespace, origin.spec, "secretRef")
    release.findings += origin.spec.leftovers()
    return source


def _from_repository(repository: FluxObject, chart: str, version: str) -> Json:
    spec = repository.spec
    spec.ignore("type")
    helm: Json = {"chart": chart, "repo": url_of(spec).rstrip("/")}
    helm |= {} if version == "*" else {"version": version}
    helm |= {"insecure": True} if spec.flag("insecure") else {}
    return {"helm": helm | login_of(repository)}


def _from_artifact(release: FluxObject, repository: FluxObject) -> Json:
    spec, ref = repository.spec, repository.spec.section("ref")
    spec.ignore("layerSelector")
    url, semver = url_of(spec).rstrip("/"), ref.text("semver")
    tag, _, digest = ref.text("tag", "latest").partition("@")
    if digest := ref.text("digest", digest):
        helm: Json = {"chart": f"{url}@{digest}"}
    elif semver or is_strict(tag.replace("_", "+").removeprefix("v")):
        helm = {"chart": url, "version": semver or tag}
    else:
        helm = {"chart": f"{url}:{tag}"}
    helm |= {"insecure": True} if spec.flag("insecure") else {}
    return {"helm": helm | login_of(repository) | {"digestInVersion": True}} | verify_of(
        release, spec
    )


def add_values(release: FluxObject, source: Json, flux: Installation) -> Json:
    """Add the values to a source, and return the fields that give the Bundle its variables."""
    helm, late, parent = source["helm"], flux.late, release.parent
    references: list[Json] = []
    own: Json = {}
    scopes = []
    for entry in release.spec.sections("valuesFrom"):
        reference = config_reference(entry, release.ref.namespace)
        key, path = entry.text("valuesKey", "values.yaml"), entry.text("targetPath")
        # In a Bundle, files come before objects.
        is_first = not (references or path or "git" in source or "oci" in source)
        if is_first and parent and (found := _generator_file(reference, key, parent)):
            helm["valuesFiles"] = [*helm.get("valuesFiles", ()), found[0]]
            if found[1] and (scope := scope_of(parent, flux)):
                assert parent.contents
                own = {**dict.fromkeys(parent.contents.unset, ""), **scope.inline}
                scopes.append(scope)
            continue
        if _HASHED.fullmatch(reference["name"]):
            problem = "Kustomize gives this object a new name whenever its content changes."
            release.report(entry, "name", problem, "Set disableNameSuffixHash, or use valuesFiles.")
        reference |= {} if key == "values.yaml" else {"key": key}
        if path:
            reference |= {"targetPath": path} | ({} if entry.flag("literal") else {"set": True})
        references.append(reference)
    helm |= {"valuesFrom": references, "values": release.spec.take("values", dict)}
    variable = {key: helm.get(key) for key in ("values", "postRenderers")}
    scopes += late.scopes_in(variable)
    if scopes:
        helm |= late.restore(variable)
        source["annotations"] = late.restore(source.get("annotations"))
        used = late.names_in(variable)
        own = {k: v for each in scopes for k, v in each.inline.items() if k in used} | own
    source["helm"] = {key: value for key, value in helm.items() if value or value is False}
    return variables_of(scopes, own, late) if scopes else {}


def _generator_file(reference: Json, key: str, parent: FluxObject) -> tuple[Path, bool] | None:
    """Find the file that a generator made a key from, and say whether it has variables."""
    contents = parent.contents
    if not (contents and (body := contents.as_written.get(ref_of(reference)))):
        return None
    data = str(dig(body, "data", key)).encode(errors="replace")
    if reference["kind"] == "Secret":
        with suppress(ValueError):
            data = base64.b64decode(data)
    if data not in contents.generator_files or not contents.is_local or _IN_KEY.search(data):
        return None
    is_substituted = reference["kind"] == "ConfigMap" and not opts_out(body, parent.fields.origin())
    if b"$" in data and not is_substituted and "postBuild" in parent.spec:
        return None
    return contents.generator_files[data], b"$" in data
