"""Parse Helm's and Argo CD's annotations for hooks and sync waves.

If an object has both tools' annotations, Argo CD's take precedence, as they do in Argo CD.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from flotil.errors import InputError
from flotil.manifests import Json, Manifest, ObjectRef, annotations_of
from flotil.manifests.marks import refused_marks
from flotil.spec.errors import suggest

HELM_HOOK = "helm.sh/hook"
ARGO_HOOK = "argocd.argoproj.io/hook"
SYNC_WAVE = "argocd.argoproj.io/sync-wave"

INSTALL, UPGRADE, ROLLBACK, DELETE = "install", "upgrade", "rollback", "delete"
_HELM_WEIGHT = f"{HELM_HOOK}-weight"
_WEIGHTS = SYNC_WAVE, _HELM_WEIGHT
_OVERRIDE_HINT = "In a chart that is not yours, correct it with an override."
# Helm ignores a policy that it does not know, so charts write this one to keep a hook's object.
_NEVER = "never"
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")


class HookPhase(Enum):
    PRE = auto()
    SYNC = auto()
    POST = auto()
    FAIL = auto()


class HookDeletePolicy(Enum):
    BEFORE_CREATION = auto()
    SUCCEEDED = auto()
    FAILED = auto()


_SYNCS = (INSTALL, UPGRADE)
_EVENTS: dict[str, dict[str, tuple[HookPhase, tuple[str, ...]] | None]] = {
    ARGO_HOOK: {
        "PreSync": (HookPhase.PRE, _SYNCS),
        "Sync": (HookPhase.SYNC, _SYNCS),
        "PostSync": (HookPhase.POST, _SYNCS),
        "SyncFail": (HookPhase.FAIL, _SYNCS),
        "PreDelete": (HookPhase.PRE, (DELETE,)),
        "PostDelete": (HookPhase.POST, (DELETE,)),
        "Skip": None,
    },
    HELM_HOOK: {
        **{f"pre-{verb}": (HookPhase.PRE, (verb,)) for verb in (*_SYNCS, DELETE)},
        **{f"post-{verb}": (HookPhase.POST, (verb,)) for verb in (*_SYNCS, DELETE)},
        **dict.fromkeys(("pre-rollback", "post-rollback", "test", "test-success", "test-failure")),
    },
}
# Argo CD runs no hook when it rolls back, so only Helm has these.
_ROLLBACK_EVENTS = {
    "pre-rollback": (HookPhase.PRE, (ROLLBACK,)),
    "post-rollback": (HookPhase.POST, (ROLLBACK,)),
}
_DELETE_POLICIES = {
    f"{ARGO_HOOK}-delete-policy": ("BeforeHookCreation", "HookSucceeded", "HookFailed"),
    f"{HELM_HOOK}-delete-policy": ("before-hook-creation", "hook-succeeded", "hook-failed"),
}
# Helm breaks ties in this order, and puts any other kind after these.
_INSTALL_ORDER = (
    "PriorityClass Namespace NetworkPolicy ResourceQuota LimitRange PodSecurityPolicy "
    "PodDisruptionBudget ServiceAccount Secret ConfigMap StorageClass PersistentVolume "
    "PersistentVolumeClaim CustomResourceDefinition ClusterRole ClusterRoleBinding Role "
    "RoleBinding Service DaemonSet Pod ReplicationController ReplicaSet Deployment "
    "HorizontalPodAutoscaler StatefulSet Job CronJob IngressClass Ingress APIService "
    "MutatingWebhookConfiguration ValidatingWebhookConfiguration"
)
_RANKS = {kind: rank for rank, kind in enumerate(_INSTALL_ORDER.split())}


@dataclass(frozen=True, slots=True, kw_only=True)
class Hook:
    """`events` maps an operation and a phase to the tool's name for it. If empty, it never runs."""

    events: dict[tuple[str, HookPhase], str]
    argo: bool
    weight: int
    cleanup: frozenset[HookDeletePolicy]

    def runs_on(self, operation: str) -> bool:
        return any(operation == found for found, _ in self.events)

    @property
    def comes_first(self) -> bool:
        """Whether it runs before the objects are applied."""
        return any((operation, HookPhase.PRE) in self.events for operation in _SYNCS)

    def order(self, ref: ObjectRef) -> tuple[int, bool, str, int, str, str]:
        """Within a weight, Helm sorts by name and then kind, and Argo CD by kind and then name."""
        rank = _RANKS.get(ref.kind, len(_RANKS))
        return self.weight, self.argo, "" if self.argo else ref.name, rank, ref.kind, ref.name


class HookRun(NamedTuple):
    """A hook that an unfinished apply has started in one phase, as the inventory records it."""

    phase: str
    ref: ObjectRef
    digest: str
    """The digest of its manifest, without secret values and the fields that a chart generates."""
    pending_uid: str = ""
    """The UID of its object, until the hook is seen to succeed."""


def has_hook_annotation(meta: Json) -> bool:
    annotations = annotations_of(meta)
    return HELM_HOOK in annotations or ARGO_HOOK in annotations


def is_skipped(meta: Json) -> bool:
    return ARGO_HOOK in annotations_of(meta) and _values(meta, ARGO_HOOK) == ["Skip"]


def runs_only_on_rollback(meta: Json) -> bool:
    words = [] if _values(meta, ARGO_HOOK) else _values(meta, HELM_HOOK)
    return any(word in _ROLLBACK_EVENTS for word in words) and not any(
        map(_EVENTS[HELM_HOOK].get, words)
    )


def read_hook(manifest: Manifest, *, rollback: bool = False) -> Hook | None:
    """Return None for an ordinary object. A typo is an error, or the hook would run wrongly.

    Rollback events count only in a `rollback`, so that other runs leave such hooks out.
    """
    meta = manifest.body["metadata"]
    key = ARGO_HOOK if _values(meta, ARGO_HOOK) else HELM_HOOK
    # Helm 2 installed CRDs with a hook. Argo CD treats those as ordinary objects.
    words = [word for word in _values(meta, key) if word != "crd-install"]
    if not words or is_skipped(meta):
        return None
    events: dict[tuple[str, HookPhase], str] = {}
    for word in words:
        if word not in _EVENTS[key]:
            message = f"{manifest.origin}: annotation {key} names an unknown hook"
            raise InputError(message, remedy=suggest(word, _EVENTS[key]))
        if found := _EVENTS[key][word] or (rollback and _ROLLBACK_EVENTS.get(word)):
            events |= {(operation, found[0]): word for operation in found[1]}
    if not events:
        return Hook(events={}, argo=key == ARGO_HOOK, weight=0, cleanup=frozenset())
    cleanup, default = set(), {HookDeletePolicy.BEFORE_CREATION}
    for annotation, names in _DELETE_POLICIES.items():
        policies = dict(zip(names, HookDeletePolicy, strict=True))
        for word in _values(meta, annotation):
            if word == _NEVER:
                default = set()
            elif word in policies:
                cleanup.add(policies[word])
            else:
                message = f"{manifest.origin}: annotation {annotation} names an unknown policy"
                raise InputError(message, remedy=f"{suggest(word, names)} {_OVERRIDE_HINT}")
    weights = (_integer(manifest, name) for name in _WEIGHTS)
    return Hook(
        events=events,
        argo=key == ARGO_HOOK,
        weight=next((weight for weight in weights if weight is not None), 0),
        cleanup=frozenset(cleanup or default),
    )


def read_waves(
    objects: Mapping[ObjectRef, Manifest], hooks: Sequence[Manifest]
) -> dict[ObjectRef, int]:
    """Return the sync wave of each ordinary object that has one.

    Argo CD takes a Helm weight for the wave, and Helm ignores it on an ordinary object. So it
    counts only in a bundle that was written for Argo CD, or a stray one could stall a chart.
    """
    waves, weighted = {}, []
    for ref, manifest in objects.items():
        if not (annotations := manifest.body["metadata"].get("annotations")):
            continue
        if annotations.get(SYNC_WAVE):
            waves[ref] = _integer(manifest, SYNC_WAVE) or 0
        elif _HELM_WEIGHT in annotations:
            weighted.append(ref)
    keys = (key for hook in hooks for key in annotations_of(hook.body["metadata"]))
    if weighted and (waves or not {SYNC_WAVE, ARGO_HOOK}.isdisjoint(keys)):
        waves |= {ref: _integer(objects[ref], _HELM_WEIGHT) or 0 for ref in weighted}
    return waves


def without_invalid_annotations(body: Json) -> Json:
    """Drop the policies, weights and marks that a manifest may not have from a stored hook.

    An earlier release ignored such values and stored them, and nobody can correct a stored hook
    once the manifests are gone.
    """
    meta = body["metadata"]
    annotations = dict(annotations_of(meta))
    for key, names in _DELETE_POLICIES.items():
        known = {*names, _NEVER}
        if not known.issuperset(words := _values(meta, key)):
            annotations[key] = ",".join(word for word in words if word in known)
    for key in _WEIGHTS:
        if annotations.get(key) and not _INTEGER.fullmatch(annotations[key]):
            del annotations[key]
    meta = {**meta, "annotations": annotations}
    for section, key, _, _ in refused_marks(meta):
        meta[section] = {name: text for name, text in meta[section].items() if name != key}
    return {**body, "metadata": meta}


def _integer(manifest: Manifest, key: str) -> int | None:
    text = annotations_of(manifest.body["metadata"]).get(key)
    if text and not _INTEGER.fullmatch(text):
        message = f"{manifest.origin}: annotation {key} is not a whole number"
        raise InputError(message, remedy=f'Write one, such as "-1". {_OVERRIDE_HINT}')
    return int(text) if text else None


def _values(meta: Json, key: str) -> list[str]:
    text = annotations_of(meta).get(key) or ""
    cased = text.lower() if key.startswith(HELM_HOOK) else text
    return [word for word in map(str.strip, cased.split(",")) if word]
