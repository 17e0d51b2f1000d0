"""Decide whose a live object is. Every write and delete rests on these answers."""

from flotil.engine.entries import Entry
from flotil.engine.managed import applied_fields, holds, other_managers
from flotil.engine.marks import (
    OWNER_PREFIX,
    PART_OF,
    BundleId,
    annotations_of,
    describe_mark,
    labels_of,
)
from flotil.manifests import Json, maps

# How other tools say that they manage an object: where, under which key, and their name.
_CLAIMS = (
    ("annotations", "meta.helm.sh/release-name", "Helm release"),
    ("labels", "kustomize.toolkit.fluxcd.io/name", "Flux Kustomization"),
    ("labels", "helm.toolkit.fluxcd.io/name", "Flux HelmRelease"),
    ("annotations", "argocd.argoproj.io/tracking-id", "Argo CD application"),
    ("labels", "argocd.argoproj.io/instance", "Argo CD application"),
    ("annotations", "config.k8s.io/owning-inventory", "kpt inventory"),
    ("labels", PART_OF, "ApplySet"),
)


def rival(meta: Json, me: BundleId) -> str | None:
    """Another bundle or tool that claims the object."""
    for key in sorted({*labels_of(meta), *annotations_of(meta)}):
        if key.startswith(OWNER_PREFIX) and key != me.key:
            return describe_mark(meta, key)
    for section, key, tool in _CLAIMS:
        value = (meta.get(section) or {}).get(key)
        # A claim that our own manifest carries is a leftover from an export.
        if value and value != me.applyset and not holds(meta, me.manager, "metadata", section, key):
            return f"{tool} {value.partition(':')[0]}"
    return None


def may_update(meta: Json, entry: Entry | None, me: BundleId) -> bool:
    """Whether the object is ours to write."""
    if rival(meta, me):
        return False
    if entry is None or entry.borrowed:
        # Controllers copy labels and annotations to what they make, so a mark alone is not proof.
        return me.has_marked(meta) and applied_fields(meta, me.manager) is not None
    # `kubectl replace` strips the marks and keeps the UID; a restored backup does the reverse.
    return me.has_marked(meta) or entry.uid == meta["uid"]


def why_not_deletable(meta: Json, entry: Entry, me: BundleId) -> str | None:
    """Why a listed object is not ours to delete. This asks more than `may_update` does."""
    if entry.borrowed:
        return "it was there before the bundle"
    if other := rival(meta, me):
        return f"it now belongs to {other}"
    if entry.uid and entry.uid != meta["uid"]:
        return "someone deleted it and made it anew"
    if not me.has_marked(meta):
        return "it does not carry this bundle's mark"
    return None


def describe_owner(meta: Json, me: BundleId) -> str:
    """Finish the sentence "<object> ..." for one that is not ours."""
    if other := rival(meta, me):
        return f"belongs to {other}"
    for owner in maps(meta, "ownerReferences"):
        return f"belongs to {owner['kind']} {owner['name']}"
    managers = other_managers(meta, me.manager)
    return "exists and belongs to no bundle" + (
        f" (written by {', '.join(managers)})" if managers else ""
    )
