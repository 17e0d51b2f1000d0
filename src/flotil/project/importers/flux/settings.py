"""Translate the settings that Kustomizations and HelmReleases share."""

import re
from dataclasses import dataclass, field
from itertools import product

from flotil.manifests import Json, ObjectRef, dig
from flotil.manifests.marks import Effect, MarkFinder
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux.model import FluxObject, NotImportedError
from flotil.project.importers.model import Severity
from flotil.spec.durations import DurationError, parse_duration

_protected = MarkFinder(Effect.PROTECT)
_LITERALS = re.compile(r"\^?\(?((?:[-:\w]|\\?\.)+(?:\|(?:[-:\w]|\\?\.)+)*)\)?\$?")


@dataclass
class Translation:
    """A Bundle's spec, before it has a name or dependencies."""

    spec: Json
    needs: list[ObjectRef] = field(default_factory=list)
    """The Namespaces, ConfigMaps and Secrets that must exist before it is applied."""
    logins: dict[str, list[tuple[Fields, str]]] = field(default_factory=dict)
    """The fields that name a Secret or ServiceAccount, by the namespace that it is in."""

    def reads_from(self, namespace: str, fields: Fields, key: str) -> None:
        self.logins.setdefault(namespace, []).append((fields, key))


def duration(fields: Fields, key: str) -> str:
    text = fields.text(key)
    try:
        return text if text and parse_duration(text) >= 1 else ""
    except DurationError as error:
        raise fields.error(key, error.problem, error.remedy) from None


def start(owner: FluxObject) -> Translation:
    spec, found = owner.spec, Translation({})
    if any("kubeConfig" in each.spec for each in (owner, *owner.ancestors())):
        problem = "It is applied to another cluster."
        raise NotImportedError(
            spec, "kubeConfig", problem, "Write a Bundle whose `clusters` names that one."
        )
    if not owner.ref.namespace:
        raise NotImportedError(owner.fields, "metadata", "It has no namespace.", "Give it one.")
    for key, default in (("interval", 600), ("timeout", 300)):
        if (text := duration(spec, key)) and parse_duration(text) != default:
            found.spec[key] = text
    if spec.flag("suspend"):
        found.spec["suspend"] = True
        problem = "It is suspended, and so is its Bundle, which adopts nothing yet."
        remedy = "When it may change, remove `suspend` and apply with --adopt."
        owner.report(spec, "suspend", problem, remedy, Severity.NOTE)
    if account := spec.text("serviceAccountName"):
        found.spec["serviceAccountName"] = account
        found.reads_from(owner.ref.namespace, spec, "serviceAccountName")
        found.needs.append(ObjectRef("", "ServiceAccount", owner.ref.namespace, account))
        problem = "This account will also write the bundle's inventory."
        remedy = "Let it manage ConfigMaps and Secrets in its own namespace."
        owner.report(spec, "serviceAccountName", problem, remedy, Severity.NOTE)
    # Flux would not have deleted it when it left its files, and so not its objects either.
    above = owner.parent.fields.value.get("spec") if owner.parent else {"prune": True}
    places = owner.fields.value.get("metadata"), dig(above, "commonMetadata")
    marks = any(_protected(each) for each in places if isinstance(each, dict))
    if marks or dig(above, "prune") is not True:
        found.spec["deletionPolicy"] = "orphan"
    return found


def common_metadata(spec: Fields) -> tuple[Json, Json]:
    section = spec.section("commonMetadata")
    return section.take("labels", dict) or {}, section.take("annotations", dict) or {}


def ignore_rules(owner: FluxObject, entries: list[Fields]) -> list[Json]:
    """Turn the rules for drift into `objects` rules, if their patterns only list names."""
    rules: list[Json] = []
    for entry in entries:
        paths, target = entry.texts("paths"), entry.section("target")
        target.ignore("version")
        choices: dict[str, list[str]] = {}
        is_exact = "" not in paths and not target.text("annotationSelector")
        for key in ("group", "kind", "namespace", "name"):
            if (pattern := target.text(key)) not in ("", ".*"):
                literal = _LITERALS.fullmatch(pattern)
                choices[key] = literal[1].replace("\\", "").split("|") if literal else []
                is_exact &= bool(literal)
        if selector := target.text("labelSelector"):
            choices["labelSelector"] = [selector]
        if not is_exact:
            problem = "A rule selects by exact names or by labels, and ignores single fields."
            owner.report(entry, "paths", problem, "Add an `objects` rule with ignorePaths.")
            continue
        for values in product(*choices.values()) if paths else ():
            chosen = {"target": dict(zip(choices, values, strict=True)), "optional": True}
            rules.append((chosen if choices else {}) | {"ignorePaths": paths})
    return rules


def finish(owner: FluxObject, found: Translation, default: str) -> Translation:
    """Choose the Bundle's namespace, in which its logins must be, and leave out what it implies."""
    spec, namespace = found.spec, next(iter(found.logins), default)
    for other, places in list(found.logins.items())[1:]:
        for fields, key in places:
            problem = f"Its Secret is in {other}, and the Bundle reads Secrets from {namespace}."
            owner.report(fields, key, problem, f"Copy the Secret to {namespace}.")
    helm = spec["sources"][0].get("helm", {})
    for each in (*spec.get("varsFrom", ()), *helm.get("valuesFrom", ())):
        found.needs.append(ObjectRef("", each["kind"], each["namespace"], each["name"]))
    for holder, key in ((spec, "varsFrom"), (helm, "valuesFrom")):
        if key in holder:
            holder[key] = [
                {k: v for k, v in x.items() if (k, v) != ("namespace", namespace)}
                for x in holder[key]
            ]
    found.needs += (
        ObjectRef("", "Namespace", "", x) for x in (namespace, helm.get("namespace")) if x
    )
    if helm.get("namespace") == namespace:
        del helm["namespace"]
    found.spec = {"namespace": namespace, "sources": spec["sources"]} | spec
    return found
