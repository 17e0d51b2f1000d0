"""Read how an object is to be handled from its annotations, its labels and the Bundle's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from flotil.engine.hooks.annotations import ARGO_HOOK, is_skipped, read_waves
from flotil.engine.ownership.managed_fields import fields_of
from flotil.errors import InputError
from flotil.manifests import (
    Json,
    Manifest,
    ObjectRef,
    Origin,
    annotations_of,
    dig,
    kinds,
    labels_of,
    maps,
)
from flotil.manifests.marks import (
    ANY,
    SYNC_OPTIONS,
    Effect,
    FoundMark,
    MarkFinder,
    known_values,
    refused_marks,
)
from flotil.manifests.merging import merge_patches
from flotil.spec import ObjectRule, handling_of, selects
from flotil.spec.base import ObjectSelector
from flotil.spec.bundle import Handling
from flotil.spec.errors import suggest
from flotil.spec.handling import policy_of_rules

OPT_OUT = "flotil.dev/managed"
POLICY = "flotil.dev/policy"
REPLACE = "flotil.dev/replace"
RETAIN = "flotil.dev/retain-terminating"

# Any other recorded policy protects the object, even an unknown one from a later release.
DELETABLE = ("manage", "fallback", "immutable")

_protecting = MarkFinder(Effect.PROTECT)
_opting_out = MarkFinder(Effect.OPT_OUT)
_tolerating_drift = MarkFinder(Effect.TOLERATE_DRIFT)
_keeping_kubectl_fields = MarkFinder(Effect.KEEP_KUBECTL_FIELDS)
_expecting_kind = MarkFinder(Effect.KIND_MUST_EXIST)
_setting = MarkFinder(
    Effect.PROTECT,
    Effect.IGNORE,
    Effect.IMMUTABLE,
    Effect.UPDATE,
    Effect.REPLACE,
    Effect.RETAIN_REPLICAS,
    Effect.NO_WAIT,
    Effect.NO_FINAL_WAIT,
    Effect.REFUSE,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ObjectSettings:
    """See docs/reference/policies.md. `wait` is None where the kind's default applies."""

    policy: str = "manage"
    protected: bool = False
    """Whether its policy, or a mark in its manifest, forbids deleting it."""
    strategy: str = "apply"
    strategy_is_implied: bool = False
    """Another tool's mark chose the strategy."""
    shared: bool = False
    replace: bool = False
    wait: bool | None = None
    skips_final_wait: bool = False
    wave: int = 0
    retain_replicas: bool = False
    retain_terminating: bool = False
    ignore_paths: tuple[str, ...] = ()
    on_create: dict[str, str] = field(default_factory=dict, repr=False)
    after_deployment: Json = field(default_factory=dict, repr=False)
    before_delete: Json = field(default_factory=dict, repr=False)

    @property
    def recorded_policy(self) -> str:
        return "keep" if self.protected and self.policy in DELETABLE else self.policy

    @property
    def is_plain(self) -> bool:
        """Whether the field manager owns exactly the declared fields, so that any loss is drift."""
        return self.strategy == "apply" and not (self.ignore_paths or self.after_deployment)


def read_settings(body: Json, origin: Origin, rules: Sequence[ObjectRule]) -> ObjectSettings:
    """A misspelt annotation is an error, because ignoring a `keep` would delete the object."""
    handling = handling_of(body, origin, rules)
    meta = body["metadata"]
    if annotations_of(meta).get(RETAIN) == "true" and not is_retainable(body):
        problem = f"has the annotation {RETAIN}, which works only on a Job or a Pod"
        remedy = "Remove the annotation."
        raise InputError(f"{origin}: {ObjectRef.of(body)} {problem}", remedy=remedy)
    annotate = handling.annotate_before_delete
    is_ignored = handling.policy != "manage" and is_skipped(meta)
    settings = ObjectSettings(
        policy="ignore" if is_ignored else handling.policy or "manage",
        protected=handling.policy == "keep",
        strategy=handling.update_strategy or "apply",
        shared=bool(handling.shared),
        replace=bool(handling.replace),
        wait=handling.wait,
        retain_replicas=bool(handling.retain_replicas),
        retain_terminating=bool(handling.retain_terminating),
        ignore_paths=handling.ignore_paths or (),
        on_create=handling.annotate_before_create or {},
        after_deployment=handling.patch_after_deployment or {},
        before_delete=merge_patches(
            {"metadata": {"annotations": annotate}} if annotate else {},
            handling.patch_before_delete or {},
        ),
    )
    if marks := _setting(meta):
        settings = _with_marks(settings, handling, marks, body)
        if settings.policy != "ignore":
            _check_marks(Manifest(body, origin), handling.policy)
    return settings


def read_bundle_settings(
    objects: Mapping[ObjectRef, Manifest], hooks: Sequence[Manifest], rules: Sequence[ObjectRule]
) -> dict[ObjectRef, ObjectSettings]:
    """Return the settings of the ordinary objects, including those that depend on the others."""
    settings = {ref: read_settings(m.body, m.origin, rules) for ref, m in objects.items()}
    waves = read_waves(objects, hooks)
    for ref, wave in waves.items():
        settings[ref] = replace(settings[ref], wave=wave)
    if unawaited := [ref for ref, each in settings.items() if each.skips_final_wait]:
        # Argo CD leaves such an object out of the application's health, but not out of a wave's.
        last = max(each.wave for each in settings.values())
        if not any(ARGO_HOOK in annotations_of(hook.body["metadata"]) for hook in hooks):
            for ref in (ref for ref in unawaited if settings[ref].wave == last):
                settings[ref] = replace(settings[ref], wait=False)
    return settings


def _with_marks(
    settings: ObjectSettings, asked: Handling, marks: list[FoundMark], body: Json
) -> ObjectSettings:
    """Marks fill in the settings that flotil's own annotations and rules leave unset."""
    effects = {effect for found in marks if found.mark for effect in found.mark.effects}
    policy = settings.policy
    # Only `manage` overrides another tool's mark, so that `keep` cannot let an update through.
    if asked.policy != "manage" and policy != "ignore":
        policy = "immutable" if Effect.IMMUTABLE in effects else policy
        policy = "ignore" if Effect.IGNORE in effects else policy
    # A CRD has this mark for its size alone, and its operator may add a conversion webhook to it.
    updates = Effect.UPDATE in effects and not (
        asked.update_strategy or asked.shared or ObjectRef.of(body).group_kind in kinds.CONTAINERS
    )
    return replace(
        settings,
        policy=policy,
        protected=settings.protected or protection(body["metadata"]) is not None,
        strategy="update" if updates else settings.strategy,
        strategy_is_implied=updates,
        replace=Effect.REPLACE in effects if asked.replace is None else asked.replace,
        retain_replicas=settings.retain_replicas
        or (Effect.RETAIN_REPLICAS in effects and asked.retain_replicas is None),
        wait=False if Effect.NO_WAIT in effects and asked.wait is None else asked.wait,
        skips_final_wait=Effect.NO_FINAL_WAIT in effects and asked.wait is None,
    )


def _check_marks(manifest: Manifest, policy: str | None) -> None:
    """Raise InputError for a mark that is refused or has an unknown value, which is not quoted."""
    for section, key, value, mark in refused_marks(manifest.body["metadata"]):
        unless = mark.unless if mark else ("manage",)
        if policy in unless:
            continue
        if mark is None:
            problem, remedy = f"{key} with an unknown value", suggest(value, known_values(key))
        else:
            name = key if mark.values == (ANY,) else f"{key}: {mark.values[0]}"
            problem, remedy = f"{name}, which flotil does not carry out", mark.remedy
        if unless:
            remedy += " To apply the object regardless, give it `policy: manage`."
        subject = f"{manifest.origin}: {ObjectRef.of(manifest.body)}"
        raise InputError(f"{subject} has the {section[:-1]} {problem}", remedy=remedy)


def missing_kind_remedy(meta: Json) -> str | None:
    """Return the advice for an object that expects its kind to appear during the run."""
    if not _expecting_kind(meta):
        return None
    return (
        f"flotil does not carry out {SYNC_OPTIONS}: SkipDryRunOnMissingResource=true. Add the "
        "CustomResourceDefinition to the bundle, or move the object to a bundle whose `dependsOn` "
        "names the one that brings it."
    )


def protection(meta: Json) -> str | None:
    """Return the annotation or label, of flotil or another tool, that forbids deletion."""
    for section, key, _, _ in _protecting(meta):
        return f"{key}: {value}" if (value := meta[section][key]) else key
    return None


def protecting_keys(meta: Json) -> list[tuple[str, str]]:
    """Return each protecting key with its section, which is `annotations` or `labels`."""
    found = _protecting(meta)
    return list(dict.fromkeys((each.section, each.key) for each in found)) if found else []


def is_retainable(body: Json) -> bool:
    return ObjectRef.of(body).group_kind in (kinds.JOB, kinds.POD)


def without_retain_finalizer(meta: Json) -> Json:
    """Return a metadata patch that removes the retain finalizer. It is empty if there is none."""
    found = meta.get("finalizers") or ()
    return {"finalizers": [name for name in found if name != RETAIN]} if RETAIN in found else {}


def policy_by_rule(ref: ObjectRef, live: Json, rules: Sequence[ObjectRule]) -> str | None:
    """Return the policy that the Bundle's rules give to an object that has no manifest."""
    return policy_of_rules(selectable(ref, live), rules)


def selects_live(selector: ObjectSelector | None, ref: ObjectRef, live: Json) -> bool:
    return selects(selector, selectable(ref, live))


def selectable(ref: ObjectRef, live: Json) -> Json:
    """Return as much of a manifest as a selector reads, from a live object's metadata."""
    meta = {"name": ref.name, "namespace": ref.namespace, "labels": labels_of(live)}
    return {"apiVersion": f"{ref.group}/v1".lstrip("/"), "kind": ref.kind, "metadata": meta}


def opt_out(meta: Json) -> str | None:
    """Return the annotation or label which says that the live object must not be touched.

    Another tool's mark does not count if flotil applied it, because the manifest then decides.
    """
    for section, key, _, _ in _opting_out(meta):
        entries = maps(meta, "managedFields")
        ours = (entry for entry in entries if entry.get("manager", "").startswith("flotil-"))
        applied = dig(fields_of(ours), "f:metadata", f"f:{section}", f"f:{key}") is not None
        if key == OPT_OUT or not applied:
            return f'{key}: "{meta[section][key]}"'
    return None


def has_opted_out(meta: Json) -> bool:
    return opt_out(meta) is not None


def tolerates_drift(meta: Json) -> bool:
    """Whether Sveltos or Flux's helm-controller would keep edits to it until its next upgrade."""
    return bool(_tolerating_drift(meta))


def keeps_kubectl_fields(meta: Json) -> bool:
    """Whether Flux would leave the fields that kubectl added to the object."""
    return bool(_keeping_kubectl_fields(meta))
