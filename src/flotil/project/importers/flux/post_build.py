"""Read a Kustomization's `postBuild`, and give a Bundle the variables that it needs."""

from collections.abc import Callable, Iterable
from typing import Any

from flotil.errors import InputError
from flotil.manifests import Json, ObjectRef
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux.model import (
    GENERATOR,
    FluxObject,
    Installation,
    NotImportedError,
)
from flotil.project.importers.flux.sources import source_ref
from flotil.project.importers.flux.variables import LateVariables, Scope, map_texts
from flotil.project.importers.model import Severity
from flotil.util.text import join_first

_KEEP_VARIABLES = ("values", "postRenderers", "patches", "images")


def config_reference(entry: Fields, namespace: str) -> Json:
    """Read an entry of `substituteFrom` or `valuesFrom`."""
    if (kind := entry.required("kind")) not in ("ConfigMap", "Secret"):
        raise entry.error("kind", "must be ConfigMap or Secret")
    found = {"kind": kind, "name": entry.required("name"), "namespace": namespace}
    return found | ({"optional": True} if entry.flag("optional") else {})


def ref_of(reference: Json) -> ObjectRef:
    return ObjectRef("", reference["kind"], reference["namespace"], reference["name"])


def scope_of(kustomization: FluxObject, flux: Installation) -> Scope:
    post_build, namespace = kustomization.spec.section("postBuild"), kustomization.ref.namespace
    inline = {}
    for name, value in (post_build.take("substitute", dict) or {}).items():
        if not isinstance(value, str):
            raise post_build.section("substitute").error(
                name, "must be a string", "Put it in quotes."
            )
        inline[name] = value.replace("\n", "")
    references = [config_reference(x, namespace) for x in post_build.sections("substituteFrom")]
    known: dict[str, str | None] = {}
    is_known = True
    for each in references:
        body = flux.declared.get(ref_of(each), (None, {}))[1]
        data = {
            k: v
            for key in ("data", "stringData")
            if isinstance(body.get(key), dict)
            for k, v in body[key].items()
        }
        if not data:  # It may set any variable, over those that came before.
            known, is_known = dict.fromkeys(known) if not each.get("optional") else known, False
        is_open = each["kind"] == "ConfigMap" and "sops" not in body
        known |= {k: str(v).replace("\n", "") if is_open else None for k, v in data.items()}
    return Scope(inline, references, known, is_known)


def is_ready(kustomization: FluxObject, flux: Installation) -> bool:
    """Whether its source and its variables have been found."""
    try:
        source = source_ref(kustomization, kustomization.spec.section("sourceRef"))
        is_made = source.kind == "ExternalArtifact" and flux.of_kind(GENERATOR)
        has_source = source == flux.own_source or source in flux.objects or bool(is_made)
        return has_source and scope_of(kustomization, flux).is_known
    except InputError:
        return True


def settle(body: Json, fields: Callable[[Json], Fields], late: LateVariables) -> FluxObject:
    """Give variables their present values in the fields where a Bundle cannot take a variable."""
    fixed: set[str] = set()
    unknown: set[str] = set()

    def fix(value: Any, *, values: bool = True) -> Any:
        return map_texts(value, lambda text: late.fix(text, fixed, unknown), values=values)

    def fix_field(key: str, value: Any) -> Any:
        if key == "postBuild" and isinstance(value, dict):
            return {k: fix(v, values=k != "substitute") for k, v in value.items()}
        return fix(value, values=key not in _KEEP_VARIABLES)

    meta = {**body["metadata"], **fix({k: body["metadata"].get(k) for k in ("name", "namespace")})}
    body = {**body, "metadata": meta}
    if isinstance(spec := body.get("spec"), dict):
        body["spec"] = {key: fix_field(key, value) for key, value in spec.items()}
    found = FluxObject(ObjectRef.of(body), fields(body))
    if "sops" in body:
        problem = "The object itself is encrypted."
        remedy = "Move its secret values to a Secret, or import from the cluster."
        found.fail(NotImportedError(found.fields, "sops", problem, remedy))
    elif unknown:
        problem = (
            f"A name or a setting uses {join_first(sorted(unknown))}, which only the cluster has."
        )
        found.fail(NotImportedError(found.fields, "spec", problem, "Import from the cluster."))
    elif fixed:
        problem = f"A setting uses {join_first(sorted(fixed))}. The Bundle has its present value."
        found.report(found.fields, "spec", problem, "Change it there from now on.", Severity.NOTE)
    return found


def variables_of(scopes: Iterable[Scope], own: Json, late: LateVariables) -> Json:
    """Return the fields of a Bundle that has these scopes, and `own` as its `vars`."""
    # An inline value may use the variables of the Kustomization above.
    every = [*late.scopes_in(own), *scopes]
    references = {repr(x): x for scope in every for x in scope.references}
    spec: Json = {"substitute": "text"}
    if own:
        spec["vars"] = late.restore(own) if references else own
    return spec | ({"varsFrom": list(references.values())} if references else {})
