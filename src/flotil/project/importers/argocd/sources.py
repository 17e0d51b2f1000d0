"""Translate an Application's sources into a Bundle's, and choose their tool as Argo CD does."""

import posixpath
import re
from dataclasses import dataclass

from flotil.manifests import Json, dig, maps
from flotil.manifests.patches import merge_patch
from flotil.project.importers.argocd import directory, helm, kustomize, plugins
from flotil.project.importers.argocd.model import (
    Findings,
    Installation,
    Node,
    UnsupportedError,
    fields_at,
)
from flotil.project.importers.argocd.repositories import (
    Checkout,
    Repositories,
    identity,
    without_login,
)
from flotil.project.importers.argocd.source_context import AppSource, inside
from flotil.project.importers.fields import Fields, read_fields
from flotil.sources.files import has_kustomization, read_content

_TOOLS = ("helm", "kustomize", "directory", "plugin")
_FIXED = ("repoURL", "path", "chart", "targetRevision")


@dataclass(frozen=True)
class Sources:
    specs: list[Json]
    used: list[AppSource]
    findings: Findings


def declared_sources(app: Node) -> list[Fields]:
    spec = app.spec
    if listed := spec.sections("sources"):
        spec.ignore("source")
        return listed
    if "sourceHydrator" in spec:
        return [spec.section("sourceHydrator").section("drySource")]
    if "source" not in spec:
        raise spec.error("source", "is missing")
    return [spec.section("source")]


async def translate(app: Node, argo: Installation, repositories: Repositories) -> Sources:
    findings, declared = Findings(), declared_sources(app)
    refs = {
        f"${ref}": await repositories.open(each.required("repoURL"), each.text("targetRevision"))
        for each in declared
        if (ref := each.text("ref"))
    }
    result = Sources([], [], findings)
    for index, fields in enumerate(declared):
        url, path = fields.required("repoURL"), fields.text("path")
        fields.ignore("name", "targetRevision", "chart")
        _note_login(fields, argo, findings)
        if "ref" in fields and not (path or "chart" in fields):
            continue
        checkout = None
        if not ("chart" in fields or url.startswith("oci://")):
            checkout = await repositories.open(url, fields.text("targetRevision"), path)
            path = inside(fields, "path", path.lstrip("/"))
            if checkout.failure:
                problem = "Its repository could not be read, so the source has not been checked."
                findings.partial(fields, "repoURL", problem, "Import again with --repo URL=DIR.")
            fields = _with_overrides(app, fields, checkout, path)
        source = AppSource(app, argo, fields, index, checkout, path or ".", refs, findings)
        result.specs.append(_translate(source))
        result.used.append(source)
        if fields is not declared[index]:
            findings.found += fields.leftovers()
    if not result.specs:
        raise app.spec.error("sources", "has only sources with ref, which give no objects")
    return result


def _translate(source: AppSource) -> Json:
    fields, checkout = source.fields, source.checkout
    tool = _tool(source)
    fields.ignore(*(each for each in _TOOLS if each != tool))
    options = _kustomize_command(source) if tool == "plugin" else ""
    if tool == "plugin" and not options:
        raise UnsupportedError(
            fields,
            "plugin",
            "A config management plugin renders it, and a Bundle runs no plugins.",
            "Write the plugin's output to a folder, and give that folder a Bundle.",
        )
    if tool == "helm":
        return helm.translate(source)
    if tool == "directory":
        spec = directory.translate(source)
    else:
        spec = kustomize.translate(source, options or source.argo.setting("kustomize.buildOptions"))
    if checkout:
        return {"git": checkout.git, **spec} if checkout.git else spec
    version = fields.text("targetRevision", "latest")
    if not re.fullmatch(r"[\w][-\w.]*|sha\d+:\w+", version):
        problem = "An oci source takes a tag or a digest, and not a range."
        raise UnsupportedError(fields, "targetRevision", problem, "Name one tag.")
    url = without_login(fields.text("repoURL"))
    return {"oci": {"url": url, "digest" if ":" in version else "tag": version}, **spec}


def _tool(source: AppSource) -> str:
    """An empty section chooses no tool, except for `plugin`."""
    fields, checkout = source.fields, source.checkout
    named = [
        tool
        for tool in _TOOLS
        if (found := fields.take(tool, dict)) is not None and (tool == "plugin" or _is_set(found))
    ]
    if len(named) > 1:
        raise fields.error(named[1], f"cannot be set with {named[0]}")
    if checkout and checkout.root and not (checkout.root / source.path).is_dir():
        raise fields.error("path", "is not a folder of the repository")
    if named or "chart" in fields:
        return named[0] if named else "helm"
    status = source.app.fields.value.get("status")
    types = dig(status, "sourceTypes") or [dig(status, "sourceType")]
    seen = types[source.index] if isinstance(types, list) and source.index < len(types) else None
    if str(seen).lower() in _TOOLS:  # Only the status shows a plugin that was discovered.
        return str(seen).lower()
    if checkout is None:
        problem = "The artifact was not read, so it is taken to hold plain manifests."
        source.findings.partial(fields, "path", problem, "Use kustomize or helm if it does not.")
        return "directory"
    if has_kustomization(folder := checkout.require() / source.path):
        return "kustomize"
    return "helm" if (folder / "Chart.yaml").is_file() else "directory"


def _kustomize_command(source: AppSource) -> str:
    """Return a plugin's command if it only runs Kustomize. An unknown one is judged by its name."""
    plugin, checkout = source.fields.take("plugin", dict) or {}, source.checkout
    if not (checkout and checkout.root and plugin.keys() == {"name"}):
        return ""
    folder, known = checkout.root / source.path, source.argo.plugins
    if not has_kustomization(folder):
        return ""
    if checkout.root not in known:
        known[checkout.root] = plugins.commands_below(checkout.root)
    for place in (None, checkout.root):
        if commands := {text for name, text in known.get(place, ()) if name == plugin["name"]}:
            return min(commands) if all(map(plugins.only_runs_kustomize, commands)) else ""
    # Any other word in its name could mean that it fills in secrets.
    words = set(str(plugin["name"]).split("-")) - {"build", "enable", "with"}
    if words != {"kustomize", "helm"} or (folder / "Chart.yaml").exists():
        return ""
    problem = "By its name, the plugin is taken to run `kustomize build --enable-helm`."
    source.findings.partial(
        source.fields, "plugin", problem, "Check that the diff shows no change."
    )
    return "kustomize build --enable-helm"


def _is_set(value: object) -> bool:
    return any(map(_is_set, value.values())) if isinstance(value, dict) else bool(value)


def _with_overrides(app: Node, fields: Fields, checkout: Checkout, path: str) -> Fields:
    """Merge in the files by which a repository overrides an Application's parameters."""
    for name in (".argocd-source.yaml", f".argocd-source-{app.name}.yaml"):
        file = posixpath.join(path, name)
        if checkout.root and (checkout.root / file).is_file():
            label = checkout.name(file)
            for patch in read_fields(read_content(checkout.root / file, label), label)[:1]:
                fields.ignore(*fields.value)
                fixed = {key: fields.value.get(key) for key in _FIXED}
                fields = fields_at(merge_patch(fields.value, patch.value) | fixed, patch.origin())
                fields.ignore("name", "ref", *_FIXED)
    return fields


def _note_login(fields: Fields, argo: Installation, findings: Findings) -> None:
    url = fields.text("repoURL")
    known = any(identity(url).startswith(identity(each)) for each in argo.logins)
    if known or without_login(url) != url.strip():
        findings.note(
            fields,
            "repoURL",
            "Argo CD has a login for this repository, which was not copied.",
            "flotil uses your own Git, Helm or registry login. On a hub, add a secretRef.",
        )


def status_objects(app: Node) -> list[Json] | None:
    """Return the identities of the objects that a live Application lists."""
    return [
        {
            "apiVersion": f"{each.get('group', '')}/{each.get('version')}".lstrip("/"),
            "kind": each.get("kind"),
            "metadata": {"name": each.get("name"), "namespace": each.get("namespace")},
        }
        for each in maps(app.fields.value, "status", "resources")
        if not (each.get("hook") or each.get("requiresPruning"))
    ] or None
