"""Set namespaces, separate hooks and validate manifests, as far as that needs no cluster."""

import logging
from collections import Counter
from collections.abc import Callable

from flotil.engine.hooks.annotations import (
    HELM_HOOK,
    INSTALL,
    UPGRADE,
    Hook,
    HookPhase,
    has_hook_annotation,
    read_hook,
)
from flotil.engine.model.bundle import Bundle
from flotil.engine.model.rendered import Rendered
from flotil.engine.ownership.managed_fields import digest
from flotil.engine.ownership.object_policy import read_settings
from flotil.errors import InputError
from flotil.kube import Resource
from flotil.manifests import Json, Manifest, ObjectRef, annotations_of, dig, kinds, maps
from flotil.readiness import is_builtin
from flotil.sources.content import printable


def render_offline(rendered: Rendered, bundle: Bundle) -> list[Json]:
    """Return the validated bodies, with a namespace wherever a kind's scope is known offline."""
    for warning in rendered.warnings:
        logging.getLogger(__name__).warning("Warning: %s", printable(warning))
    manifests = rendered.manifests
    declared = {key[:2]: resource for key, resource in declared_resources(manifests).items()}

    def namespaced(manifest: Manifest) -> bool | None:
        key = ObjectRef.of(manifest.body).group_kind
        if is_builtin(key[0]):
            return key not in kinds.CLUSTER_SCOPED
        return declared[key].namespaced if key in declared else None

    placed = set_namespaces(manifests, bundle.namespace, namespaced)
    split_hooks(placed, bundle.name)
    for manifest in placed:
        read_settings(manifest.body, manifest.origin, bundle._spec.objects)
        if _has_only_generate_name(manifest):
            del manifest.body["metadata"]["name"]
    return [manifest.body for manifest in placed]


def set_namespaces(
    manifests: list[Manifest], namespace: str | None, namespaced: Callable[[Manifest], bool | None]
) -> list[Manifest]:
    """Give namespaced objects the default namespace, and remove it from cluster-scoped ones."""
    placed = []
    for manifest in manifests:
        meta = dict(manifest.body["metadata"])
        scope = namespaced(manifest)
        if scope is False:
            meta.pop("namespace", None)
        elif scope and namespace and not meta.get("namespace"):
            meta["namespace"] = namespace
        placed.append(Manifest({**manifest.body, "metadata": meta}, manifest.origin))
    return placed


def split_hooks(
    placed: list[Manifest], bundle: str, read: Callable[[Manifest], Hook | None] = read_hook
) -> tuple[dict[ObjectRef, Manifest], list[tuple[Manifest, Hook]]]:
    """Return the ordinary objects and the hooks that can run. Raises InputError for a duplicate."""
    objects: dict[ObjectRef, Manifest] = {}
    hooks: dict[ObjectRef, list[tuple[Manifest, Hook]]] = {}
    unnamed: Counter[ObjectRef] = Counter()
    for manifest in placed:
        ref, hook = ObjectRef.of(manifest.body), None
        if has_hook_annotation(manifest.body["metadata"]):
            hook = read(manifest)
            if _has_only_generate_name(manifest):
                unnamed[ref] += 1
                ref = ref._replace(name=ref.name[:57] + digest([bundle, unnamed[ref]])[:5])
                meta = {**manifest.body["metadata"], "name": ref.name}
                manifest = Manifest({**manifest.body, "metadata": meta}, manifest.origin)
            if hook and not hook.events:
                continue
            # A hook's delete policy would delete everything in a Namespace or of a CRD.
            hook = None if ref.group_kind in kinds.CONTAINERS else hook
        if ref in objects and ref.group_kind in kinds.CONTAINERS:
            is_hook = [
                HELM_HOOK in annotations_of(m.body["metadata"]) for m in (objects[ref], manifest)
            ]
            if is_hook[0] != is_hook[1]:  # One is only there to create the other early.
                objects[ref] = manifest if is_hook[0] else objects[ref]
                continue
        # Manifests may share a name if they are applied at different times.
        earlier = [*([(objects[ref], None)] if ref in objects else ()), *hooks.get(ref, ())]
        first = next((other for other, theirs in earlier if _collide(ref, hook, theirs)), None)
        if first:
            message = f"{manifest.origin}: {ref} is declared twice, first at {first.origin}"
            raise InputError(message, remedy="Remove one of them.")
        if hook:
            hooks.setdefault(ref, []).append((manifest, hook))
        else:
            objects[ref] = manifest
    return objects, [pair for pairs in hooks.values() for pair in pairs]


def _collide(ref: ObjectRef, one: Hook | None, other: Hook | None) -> bool:
    """Whether two manifests cannot have one name. None stands for an ordinary object."""
    if one and other:
        return bool(one.events.keys() & other.events.keys())
    hook = one or other
    if hook is None or hook.argo:
        return True
    # To run after the ordinary object, it would have to delete it.
    is_late = any((operation, HookPhase.POST) in hook.events for operation in (INSTALL, UPGRADE))
    return is_late and ref.group_kind in kinds.RUN_ONCE


def _has_only_generate_name(manifest: Manifest) -> bool:
    """Whether it is a hook without a name, for which the reader copied `generateName`."""
    meta = manifest.body["metadata"]
    return meta["name"] == meta.get("generateName") and has_hook_annotation(meta)


def declared_resources(manifests: list[Manifest]) -> dict[tuple[str, str, str], Resource]:
    """Return the resources that the bundle's own CRDs will serve, by group, kind and version."""
    resources = {}
    for manifest in manifests:
        if ObjectRef.of(manifest.body).group_kind != kinds.CRD:
            continue
        spec = manifest.body.get("spec")
        group, namespaced = str(dig(spec, "group")), dig(spec, "scope") != "Cluster"
        kind, plural = (str(dig(spec, "names", key)) for key in ("kind", "plural"))
        for version in maps(spec, "versions"):
            if version.get("served"):
                name, status = str(version.get("name")), dig(version, "subresources", "status")
                subresources = frozenset(() if status is None else {"status"})
                resources[group, kind, name] = Resource(
                    group, name, kind, plural, namespaced, subresources=subresources
                )
    return resources
