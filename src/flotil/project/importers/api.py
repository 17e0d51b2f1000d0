"""Import what another tool deploys: read it, take its secrets out, fold it and write it."""

import hashlib
import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flotil.engine import Bundle
from flotil.errors import InputError
from flotil.manifests import dig
from flotil.project.importers import writer
from flotil.project.importers.extraction import SecretExtraction, split_variables
from flotil.project.importers.folding import FoldedBundle, fold
from flotil.project.importers.model import App, Finding, Imported, ImportRequest, Severity
from flotil.project.importers.rendering import with_paths
from flotil.project.importers.report import ImportedApp, ImportResult, all_steps
from flotil.project.layout import to_name
from flotil.sources.loader import Loader
from flotil.spec import BundleSpec
from flotil.spec.bundle_reader import check_spec
from flotil.spec.decoder import convert
from flotil.spec.errors import FieldError, format_path, suggest
from flotil.spec.project import PROJECT_FILE
from flotil.util.tasks import for_each

TOOLS = ("helm", "helmfile", "flux", "argocd")
_RENDERS_AT_ONCE = 32
_REASONS_SHOWN = 10


async def import_from(
    tool: str,
    path: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None,
    name: str | None = None,
    contexts: Iterable[str] = (),
    kubeconfig: str | os.PathLike[str] | None = None,
    namespace: str | None = None,
    environments: Iterable[str] = (),
    clusters: Mapping[str, str] | None = None,
    repos: Mapping[str, str | os.PathLike[str]] | None = None,
    offline: bool = False,
    dry_run: bool = False,
) -> ImportResult:
    """Write a project in `out` for what helm, helmfile, flux or argocd deploys.

    It changes no cluster and overwrites no file. With `dry_run` or no `out` it writes nothing.
    Raises InputError if the input cannot be read, or if none of its apps can be imported.
    """
    if tool not in TOOLS:
        raise InputError(f"there is no importer for {tool!r}", remedy=suggest(tool, TOOLS))
    if isinstance(contexts, str) or isinstance(environments, str):
        raise InputError("contexts and environments are lists of names, not single strings")
    if name is not None and (not name or name != to_name(name)):
        remedy = "Use up to 48 lower-case letters, digits and '-'."
        raise InputError(f"{name!r} is not a valid project name", remedy=remedy)
    request = ImportRequest(
        path=None if path is None else Path(path),
        contexts=tuple(dict.fromkeys(contexts)),
        kubeconfig=None if kubeconfig is None else Path(kubeconfig),
        namespace=namespace,
        environments=tuple(dict.fromkeys(environments)),
        clusters=dict(clusters or {}),
        repos={url: Path(folder) for url, folder in (repos or {}).items()},
        offline=offline,
    )
    if request.path and not os.path.exists(request.path):  # noqa: PTH110
        raise InputError(f"{request.path}: no such file or folder")
    if out is not None:
        writer.refuse_existing(Path(out), [PROJECT_FILE, writer.REPORT_FILE])
    found = await importlib.import_module(f"{__package__}.{tool}").read(request)
    folder = None if out is None else Path(out)
    return await write_project(tool, request, found, folder, name=name, dry_run=dry_run)


async def write_project(
    tool: str,
    request: ImportRequest,
    found: Imported,
    folder: Path | None,
    *,
    name: str | None = None,
    dry_run: bool = False,
) -> ImportResult:
    """Turn what a reader found into a project. `found` is updated to what was written."""
    out, names = folder or Path("DIR"), [cluster.name for cluster in found.clusters]
    for each in request.clusters.keys() - names:
        raise InputError(f"there is no cluster or environment {each}", remedy=suggest(each, names))
    read = {(app.cluster, app.name) for app in found.apps}
    await _take_secrets_out(found, request)
    _drop_missing_dependencies(found)
    findings = tuple(dict.fromkeys(found.findings))
    if not found.apps:
        reasons = [f for f in findings if f.severity is Severity.SKIPPED] or findings
        lines = dict.fromkeys(f"{f.origin}: {f.problem} {f.remedy}".strip() for f in reasons)
        raise InputError("\n".join(["no app can be imported", *list(lines)[:_REASONS_SHOWN]]))
    bundles, clusters = fold(found.apps, found.clusters)
    clusters = [replace(c, context=request.clusters.get(c.name, c.context)) for c in clusters]
    has_fleet = len(clusters) > 1 or bool(clusters[0].labels or clusters[0].vars)
    has_fleet |= any(dig(bundle.spec, "rollout", "stages") for bundle in bundles)
    name = name or _default_name(to_name(found.name) or to_name(out.resolve().name), bundles)
    files = writer.lay_out(name, bundles, clusters if has_fleet else (), out)
    left_out = read - {(app.cluster, app.name) for app in found.apps}
    steps = [
        step
        for step in (found.steps_without(left_out) if found.steps_without else found.steps)
        if not any(step.app == app and step.cluster in ("", at) for at, app in left_out)
    ]
    result = ImportResult(
        tool=tool,
        out=out,
        files=(writer.REPORT_FILE, *files),
        clusters=tuple(clusters),
        apps=_outcomes(bundles, findings),
        findings=findings,
        steps=tuple(all_steps(tool, request, out, found.clusters, has_fleet, steps, found.secrets)),
        secrets=tuple(found.secrets),
    )
    if folder:
        writer.refuse_inside_source(found.apps, out, result.files)
        writer.refuse_existing(out, result.files)
    if folder and not dry_run:
        writer.write(out, {writer.REPORT_FILE: result.report().encode(errors="replace"), **files})
    return result


def _default_name(start: str, bundles: Sequence[FoldedBundle]) -> str:
    """End the name with a digest of the bundles, since a project prunes those of its namesake."""
    places = sorted(
        (bundle.name, bundle.spec.get("namespace") or "", app.cluster)
        for bundle in bundles
        for app in bundle.apps
    )
    digest = hashlib.sha256(repr(places).encode()).hexdigest()[:6]
    return f"{to_name(start[:40]) or 'project'}-{digest}"


async def _take_secrets_out(found: Imported, request: ImportRequest) -> None:
    """Leave out each app that keeps a secret in the clear, or is not a valid Bundle."""
    variables = {each.name: split_variables(each.vars) for each in found.clusters}
    found.clusters = [replace(each, vars=variables[each.name][0]) for each in found.clusters]
    extractions = [SecretExtraction(app) for app in found.apps]
    results: dict[int, App | FieldError] = {}

    async def extract(index: int) -> None:
        secret_vars = variables[found.apps[index].cluster][1]
        try:
            results[index] = _checked(await extractions[index].run(loader, secret_vars))
        except FieldError as problem:
            results[index] = problem

    async with Loader(request.access) as loader:
        await for_each(range(len(found.apps)), extract, _RENDERS_AT_ONCE)
    read, found.apps = found.apps, []
    for index, app in enumerate(read):
        if isinstance(result := results[index], App):
            found.apps.append(result)
            found.findings += extractions[index].findings
            found.secrets += extractions[index].secrets
        else:
            problem = f"No Bundle can be written: {result.text}."
            remedy = result.error().remedy or "Write its Bundle by hand."
            about = app.name, Severity.SKIPPED, app.cluster
            found.findings.append(
                Finding(app.origin, format_path(result.path), problem, remedy, *about)
            )


def _checked(app: App) -> App:
    spec = with_paths(app.spec, lambda path: path.name or ".")
    if not spec.get("sources"):
        raise FieldError(("sources",), "it has no source")
    check_spec(convert(spec, BundleSpec, ("spec",)))
    try:
        Bundle.from_path(name=app.name, spec=spec)
    except InputError as error:
        raise FieldError((), error.message, error.suggestions) from None
    return app


def _drop_missing_dependencies(found: Imported) -> None:
    present = {(app.cluster, app.name) for app in found.apps}
    for app in found.apps:
        for each in list(app.spec.get("dependsOn") or ()):
            if (app.cluster, each["name"]) not in present:
                app.spec["dependsOn"].remove(each)
                problem = f"It waits for {each['name']}, which was not imported."
                remedy = "Add that Bundle, and then name it under dependsOn."
                found.findings.append(
                    Finding(app.origin, "dependsOn", problem, remedy, app.name, cluster=app.cluster)
                )


def _outcomes(
    bundles: Sequence[FoldedBundle], findings: Sequence[Finding]
) -> tuple[ImportedApp, ...]:
    lacking = {each.app for each in findings if each.severity is not Severity.NOTE}
    skipped = {each.app for each in findings if each.severity is Severity.SKIPPED and each.app}
    apps = {name: ImportedApp(name, "skipped", (), ()) for name in skipped}
    for bundle in bundles:
        name = bundle.apps[0].name
        known = apps.get(name) or ImportedApp(name, "whole", (), ())
        apps[name] = ImportedApp(
            name,
            "partial" if name in lacking else "whole",
            (*known.clusters, *(app.cluster for app in bundle.apps)),
            (*known.files, writer.bundle_path(bundle)),
        )
    return tuple(apps[name] for name in sorted(apps))
