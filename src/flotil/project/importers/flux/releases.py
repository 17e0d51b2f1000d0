"""Translate a HelmRelease into a Bundle with one `helm` source."""

import hashlib

from flotil.manifests import Json, ObjectRef, dig
from flotil.project.importers.flux import settings
from flotil.project.importers.flux.building import edits_of
from flotil.project.importers.flux.charts import add_values, chart_source
from flotil.project.importers.flux.model import FluxObject, Installation
from flotil.project.importers.flux.settings import Translation
from flotil.project.importers.model import Severity
from flotil.spec.durations import parse_duration
from flotil.spec.helm import MAX_RELEASE_NAME

_HASH_LENGTH = 12


def release_name(release: FluxObject) -> str:
    """Return the name that Helm knows the release by."""
    target, own = release.spec.text("targetNamespace"), release.ref.name
    name = release.spec.text("releaseName", f"{target}-{own}" if target else own)
    if len(name) <= MAX_RELEASE_NAME:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_HASH_LENGTH]
    return f"{name[: MAX_RELEASE_NAME - _HASH_LENGTH - 1]}-{digest}"


def storage_namespace(release: FluxObject) -> str:
    return release.spec.text("storageNamespace", release.ref.namespace)


def translate(release: FluxObject, flux: Installation) -> Translation:
    found, spec = settings.start(release), release.spec
    source = chart_source(release, found, flux)
    target = spec.text("targetNamespace", release.ref.namespace)
    storage_namespace(release)
    source["helm"] |= {"releaseName": release_name(release), "namespace": target}
    labels, source["annotations"] = settings.common_metadata(spec)
    steps = [edits_of(each.section("kustomize")) for each in spec.sections("postRenderers")]
    steps += [{"labels": [{"pairs": labels}]}] if labels else []
    hooks = {} if spec.text("postRenderStrategy") == "nohooks" else {"hooks": True}
    source["helm"]["postRenderers"] = [each | hooks for each in steps if each]
    _actions(release, found.spec, source["helm"])
    known = set(source["helm"].get("valuesFiles", ()))
    found.spec |= add_values(release, source, flux)
    keys = release.parent and dig(release.parent.fields.value, "spec", "decryption", "secretRef")
    added = set(source["helm"].get("valuesFiles", ())) - known
    if release.parent and keys and any(b"ENC[" in each.read_bytes() for each in added):
        found.spec["decryption"] = {"secretRef": keys}
        found.reads_from(release.parent.ref.namespace, release.parent.spec, "decryption")
        found.needs.append(
            ObjectRef("", "Secret", release.parent.ref.namespace, str(dig(keys, "name")))
        )
    found.spec["sources"] = [{key: value for key, value in source.items() if value}]
    # The inventory goes beside the values that are read, or else beside the objects.
    reads = [*source["helm"].get("valuesFrom", ()), *found.spec.get("varsFrom", ())]
    return settings.finish(release, found, reads[0]["namespace"] if reads else target)


def _actions(release: FluxObject, bundle: Json, helm: Json) -> None:
    """Translate how Flux installs, upgrades, rolls back and corrects drift."""
    spec = release.spec
    install, upgrade = spec.section("install"), spec.section("upgrade")
    timeouts = [settings.duration(each, "timeout") for each in (install, upgrade)]
    if any(timeouts):
        bundle["timeout"] = max(
            filter(None, [*timeouts, bundle.get("timeout")]), key=parse_duration
        )
    if (limit := spec.take("maxHistory", int)) and limit > 0:
        bundle["revisionHistoryLimit"] = limit
    if install.flag("createNamespace"):
        bundle["createNamespace"] = True
    creates = install.text("crds", "Skip" if install.flag("skipCRDs") else "Create")
    install.ignore("skipCRDs")
    updates = upgrade.text("crds", "Skip")
    if creates == updates == "Skip":
        helm["skipCRDs"] = True
    elif updates != "CreateReplace":
        helm["upgradeCRDs"] = False

    def in_both(key: str) -> bool:
        if install.flag(key) != upgrade.flag(key):
            problem = "It is set for only one of install and upgrade. The Bundle follows upgrade."
            release.report(
                install if key in install else upgrade,
                key,
                problem,
                "Check that this suits a new cluster.",
                Severity.NOTE,
            )
        return upgrade.flag(key)

    bundle |= {"noHooks": True} if in_both("disableHooks") else {}
    helm |= {"skipSchemaValidation": True} if in_both("disableSchemaValidation") else {}
    rules: list[Json] = [{"wait": False}] if in_both("disableWait") else []
    if in_both("disableWaitForJobs") and not rules:
        rules.append({"target": {"kind": "Job"}, "wait": False, "optional": True})
    rules += [{"updateStrategy": "update"}] if upgrade.flag("force") else []

    remediation, strategy = upgrade.section("remediation"), upgrade.section("strategy")
    retries, last = remediation.take("retries", int), remediation.take("remediateLastFailure", bool)
    action = remediation.text("strategy", "rollback")
    if (retries or last) and strategy.text("name") != "RetryOnFailure":
        bundle["rollout"] = {"onFailure": "rollback"}
        if action != "rollback":
            problem = "A failed upgrade is rolled back, and never uninstalled."
            release.report(
                remediation, "strategy", problem, "Use destroy if it must go.", Severity.NOTE
            )
    strategy.ignore("name")

    drift = spec.section("driftDetection")
    mode, ignored = drift.text("mode", "disabled"), drift.sections("ignore")
    bundle |= {} if mode == "enabled" else {"drift": "report"}
    rules += settings.ignore_rules(release, ignored)
    bundle |= {"objects": rules} if rules else {}
    _tests(release, bundle, helm)
    if spec.section("uninstall").text("deletionPropagation") == "orphan":
        bundle["deletionPolicy"] = "orphan"


def _tests(release: FluxObject, bundle: Json, helm: Json) -> None:
    """A Bundle runs all of a chart's tests or none, as hooks, and fails if one does."""
    test = release.spec.section("test")
    remediation = release.spec.section("upgrade").section("remediation")
    is_lenient = remediation.flag("ignoreTestFailures", test.flag("ignoreFailures"))
    filters, timeout = test.take("filters", list), settings.duration(test, "timeout")
    if not test.flag("enable"):
        return
    if is_lenient or filters or bundle.get("noHooks"):
        problem = "Its tests may fail, are filtered, or run without hooks, so the Bundle runs none."
        remedy = "To run them all, and to fail when one does, set `helm.tests`."
        release.report(test, "enable", problem, remedy)
        return
    helm["tests"] = True
    if timeout:
        bundle["timeout"] = max(timeout, bundle.get("timeout", "5m"), key=parse_duration)
