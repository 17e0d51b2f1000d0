"""Translate a Kustomization into a Bundle for all that it applies, except Flux's own objects."""

from flotil.manifests import Json, ObjectRef, dig, kinds
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux import settings
from flotil.project.importers.flux.building import build_of
from flotil.project.importers.flux.model import (
    HELM_RELEASE,
    PART_OF,
    Contents,
    FluxObject,
    Installation,
    NotImportedError,
    is_flux_component,
    is_flux_group,
)
from flotil.project.importers.flux.post_build import scope_of, variables_of
from flotil.project.importers.flux.settings import Translation
from flotil.project.importers.flux.sources import locate, path_in
from flotil.project.importers.flux.variables import map_texts
from flotil.project.importers.model import Severity
from flotil.util.text import join_first

_AVAILABLE = (
    "status.conditions.exists(c, c.status == 'True' && "
    "c.type in ['Ready', 'Available', 'Established', 'Complete'])"
)
_READY = {
    "StatefulSet": "status.readyReplicas == spec.replicas",
    "DaemonSet": "status.numberReady == status.desiredNumberScheduled",
}


def own_objects(contents: Contents) -> list[ObjectRef]:
    refs = (ObjectRef.of(each) for each in contents.objects if not is_flux_component(each))
    return [ref for ref in refs if not is_flux_group(ref.group)]


def needs_bundle(kustomization: FluxObject) -> bool:
    contents = kustomization.contents
    return contents is None or not contents.is_whole or bool(own_objects(contents))


def translate(owner: FluxObject, flux: Installation) -> Translation:
    found, spec = settings.start(owner), owner.spec
    bundle, contents = found.spec, owner.contents or Contents([], is_whole=False)
    location = locate(owner, spec.section("sourceRef"), flux)
    path = path_in(location, spec, "path", spec.text("path"))
    folder = location.folder / path if location.folder else None
    source: Json = {**(location.remote or {}), "kustomize": path if location.remote else folder}
    build = build_of(owner, folder)
    build |= {"generate": True} if contents.is_generated else {}
    build |= {"loadRestrictor": "none"} if contents.reads_outside else {}
    labels, annotations = settings.common_metadata(spec)
    variables, build, annotations = _variables(owner, contents, build, annotations, flux)
    source |= {"build": build, "exclude": contents.ignored, "omit": _omissions(contents)}
    source["annotations"] = annotations
    bundle |= {"sources": [{key: value for key, value in source.items() if value}], **variables}
    bundle |= {"labels": labels} if labels else {}

    if keys := spec.section("decryption").section("secretRef").text("name"):
        bundle["decryption"] = {"secretRef": {"name": keys}}
        found.reads_from(owner.ref.namespace, spec, "decryption")
        found.needs.append(ObjectRef("", "Secret", owner.ref.namespace, keys))
    spec.section("decryption").ignore("provider")
    if location.source:
        if "secretRef" in repr(location.remote):
            found.reads_from(location.source.ref.namespace, location.source.spec, "secretRef")
        owner.findings += location.source.spec.leftovers()

    policy, prunes = spec.text("deletionPolicy", "MirrorPrune"), spec.flag("prune")
    bundle |= {} if prunes else {"prune": False}
    if not (policy in ("Delete", "WaitForTermination") or (policy == "MirrorPrune" and prunes)):
        bundle["deletionPolicy"] = "orphan"
    rules, checks = _health(owner, own_objects(contents), flux)
    rules += [{"replace": True}] if spec.flag("force") else []
    rules += settings.ignore_rules(owner, spec.sections("ignore"))
    bundle |= {k: v for k, v in (("objects", rules), ("readinessChecks", checks)) if v}
    spaces = {ref.namespace for ref in own_objects(contents)} - {""}
    found.needs += (ObjectRef("", "Namespace", "", each) for each in sorted(spaces))
    return settings.finish(owner, found, owner.ref.namespace)


def _variables(
    owner: FluxObject, contents: Contents, build: Json, annotations: Json, flux: Installation
) -> tuple[Json, Json, Json]:
    """Return the Bundle's variables, and the build and the annotations as they then read."""
    scope, late, post_build = scope_of(owner, flux), flux.late, owner.spec.section("postBuild")
    is_on = bool(scope) or post_build.text("substituteStrategy") == "Always"
    post_build.ignore("substituteStrategy")
    if not is_on:
        unknown: set[str] = set()
        build = map_texts(build, lambda text: late.fix(text, set(), unknown))
        if unknown:
            problem = f"It uses {join_first(sorted(unknown))} of the Kustomization above it."
            raise NotImportedError(owner.spec, "patches", problem, "Give it that postBuild too.")
        return {}, build, annotations
    if contents.unset:
        problem = f"Nothing sets {join_first(contents.unset)}, so the Bundle sets it to nothing."
        remedy = "If the text itself is meant, write $${NAME} in the file."
        owner.report(owner.spec, "postBuild", problem, remedy, Severity.NOTE)
    own = {**dict.fromkeys(contents.unset, ""), **scope.inline}
    variables = variables_of([*late.scopes_in(build), scope], own, late)
    # Flux replaces the variables in a patch too, once it is applied.
    return variables, late.restore(build, escape=False), late.restore(annotations)


def _omissions(contents: Contents) -> list[Json]:
    groups = {ObjectRef.of(each).group for each in contents.objects}
    found: list[Json] = [{"group": each} for each in sorted(filter(is_flux_group, groups))]
    if any(map(is_flux_component, contents.objects)):
        found.append({"labelSelector": f"{PART_OF}=flux"})
    return found


def health_check_refs(owner: FluxObject) -> list[tuple[Fields, ObjectRef]]:
    found = []
    for each in owner.spec.sections("healthChecks"):
        kind, name = each.required("kind"), each.required("name")
        group = each.text("apiVersion", "apps/v1").rpartition("/")[0]
        found.append((each, ObjectRef(group, kind, each.text("namespace"), name)))
    return found


def _health(
    owner: FluxObject, own: list[ObjectRef], flux: Installation
) -> tuple[list[Json], list[Json]]:
    """Return the rules that say what to wait for, and the readiness checks."""
    has_releases = any(each.ref.group_kind == HELM_RELEASE for each in flux.children(owner))
    named = [(f, ref) for f, ref in health_check_refs(owner) if not is_flux_group(ref.group)]
    rules: list[Json] = []
    awaited = own
    if not owner.spec.flag("wait"):
        rules.append({"wait": False})
        awaited = []
        for _, ref in named:
            awaited += (
                x for x in own if x._replace(namespace=ref.namespace and x.namespace) == ref
            )
        rules += ({"target": _target(ref), "wait": True} for ref in awaited)
    elif has_releases and any(ref.kind == "PersistentVolumeClaim" for ref in own):
        # A claim may be bound only by a Pod of the release, which may come after this Bundle.
        rules.append({"target": {"kind": "PersistentVolumeClaim"}, "wait": False})
    expressions = {}
    for each in owner.spec.sections("healthCheckExprs"):
        cel = {key: text for key in ("current", "inProgress", "failed") if (text := each.text(key))}
        version = each.required("apiVersion")
        expressions[version.rpartition("/")[0], each.text("kind")] = version, cel
    checks = []
    for ref in awaited:
        if custom := expressions.get(ref.group_kind) or expressions.get((ref.group, "")):
            checks.append(_check(ref, *custom))
    for fields, ref in () if owner.spec.flag("wait") else named:
        # The objects of a release are awaited by its own Bundle.
        if not (has_releases or any(x[:2] == ref[:2] and x.name == ref.name for x in own)):
            usual = (
                fields.text("apiVersion", "apps/v1"),
                {"current": _READY.get(ref.kind, _AVAILABLE)},
            )
            checks.append(_check(ref, *expressions.get(ref.group_kind, usual)))
    return rules, checks


def _target(ref: ObjectRef) -> Json:
    is_namespaced = (
        ref.namespace
        and ref.group_kind not in kinds.CLUSTER_SCOPED
        and not ref.kind.startswith("Cluster")
    )
    return {"kind": ref.kind, "name": ref.name} | (
        {"namespace": ref.namespace} if is_namespaced else {}
    )


def _check(ref: ObjectRef, version: str, cel: Json) -> Json:
    place = {"namespace": namespace} if (namespace := dig(_target(ref), "namespace")) else {}
    return {
        "name": str(ref),
        "apiVersion": version,
        "kind": ref.kind,
        **place,
        "names": [ref.name],
        "cel": cel,
    }
