"""How each object is to be handled, by its annotations and the Bundle's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flotil.engine.marks import annotations_of, labels_of
from flotil.engine.merging import merge_patches
from flotil.manifests import Json, Origin
from flotil.spec import ObjectRule, handling_of

OPT_OUT = "flotil.dev/managed"
POLICY = "flotil.dev/policy"
REPLACE = "flotil.dev/replace"

# Any other recorded policy protects, be it `keep`, `ignore` or one from a later release.
DELETABLE = ("manage", "fallback", "immutable")

# What each tool's users write to protect an object from deletion.
_PROTECTIONS = {
    POLICY: {"keep", "ignore"},
    OPT_OUT: {"false"},
    "helm.sh/resource-policy": {"keep"},
    "kustomize.toolkit.fluxcd.io/prune": {"disabled"},
    "kustomize.toolkit.fluxcd.io/reconcile": {"disabled"},
    "argocd.argoproj.io/sync-options": {"prune=false", "delete=false"},
    "cli-utils.sigs.k8s.io/on-remove": {"keep"},
    "client.lifecycle.config.k8s.io/deletion": {"detach"},
}
_OTHERS_POLICIES = {
    ("configmanagement.gke.io/managed", "disabled"): "ignore",
    ("client.lifecycle.config.k8s.io/mutation", "ignore"): "immutable",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """docs/policies.md describes each. `wait` is None where the kind's default holds."""

    policy: str = "manage"
    strategy: str = "apply"
    shared: bool = False
    replace: bool = False
    wait: bool | None = None
    retain_replicas: bool = False
    ignore_paths: tuple[str, ...] = ()
    on_create: dict[str, str] = field(default_factory=dict, repr=False)
    after_deployment: Json = field(default_factory=dict, repr=False)
    before_delete: Json = field(default_factory=dict, repr=False)

    @property
    def is_plain(self) -> bool:
        """Whether our field manager holds just what is declared, so that any loss is drift."""
        return self.strategy == "apply" and not (self.ignore_paths or self.after_deployment)


def read_settings(body: Json, origin: Origin, rules: Sequence[ObjectRule]) -> Settings:
    """A misspelt annotation is an error: ignoring a request to keep would delete the object."""
    handling = handling_of(body, origin, rules)
    annotated = annotations_of(body["metadata"]).items()
    theirs = next((policy for pair, policy in _OTHERS_POLICIES.items() if pair in annotated), None)
    policy = handling.policy or theirs or "manage"
    annotate = handling.annotate_before_delete
    return Settings(
        policy="keep" if policy == "manage" and protection(body["metadata"]) else policy,
        strategy=handling.update_strategy or "apply",
        shared=bool(handling.shared),
        replace=bool(handling.replace),
        wait=handling.wait,
        retain_replicas=bool(handling.retain_replicas),
        ignore_paths=handling.ignore_paths or (),
        on_create=handling.annotate_before_create or {},
        after_deployment=handling.patch_after_deployment or {},
        before_delete=merge_patches(
            {"metadata": {"annotations": annotate}} if annotate else {},
            handling.patch_before_delete or {},
        ),
    )


def protection(meta: Json) -> str | None:
    """The annotation or label, ours or another tool's, that forbids deleting the object."""
    for found in (annotations_of(meta), labels_of(meta)):
        for key in found.keys() & _PROTECTIONS.keys():
            words = (found[key] or "").lower().replace(" ", "").split(",")
            if _PROTECTIONS[key].intersection(words):
                return f"{key}: {found[key]}"
    return None


def has_opted_out(meta: Json) -> bool:
    """Whether someone has marked the live object as not to be touched."""
    values = (annotations_of(meta).get(OPT_OUT, ""), labels_of(meta).get(OPT_OUT, ""))
    return any(value.strip().lower() == "false" for value in values)
