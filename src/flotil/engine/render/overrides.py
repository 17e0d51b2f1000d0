"""Patch a cluster's objects with the overrides that select the cluster, in order.

An override may not change an object's identity, because the original would then be pruned.
"""

from collections.abc import Sequence
from typing import Any

from flotil.errors import InputError, Remedy, Suggestion
from flotil.manifests import Json, Manifest, ObjectRef, dig, kinds, manifests_from_objects
from flotil.manifests.limits import AliasBudget
from flotil.manifests.merge_keys import merge_rules
from flotil.manifests.patches import MAX_GROWTH, PatchError, apply_patch
from flotil.manifests.strategic_merge import strategic_merge
from flotil.readiness import is_builtin
from flotil.spec.errors import closest_match, format_path
from flotil.spec.fleet import Override
from flotil.spec.selector_index import SelectorIndex

_IDENTITY = ("API group", "kind", "namespace", "name")
_VALIDATED = ("apiVersion", "kind", "metadata")


def apply_overrides(
    manifests: list[Manifest], overrides: Sequence[tuple[int, Override]], namespace: str | None
) -> list[Manifest]:
    """Apply overrides, each given with its index in the spec. `namespace` is the default one."""
    cluster_scoped = kinds.CLUSTER_SCOPED | {
        (str(dig(body, "spec", "group")), str(dig(body, "spec", "names", "kind")))
        for body in (manifest.body for manifest in manifests)
        if body["kind"] == kinds.CRD[1] and dig(body, "spec", "scope") == "Cluster"
    }

    def with_namespace(body: Json) -> Json:
        """Set the namespace that the object will have. An unknown kind counts as namespaced."""
        ref = ObjectRef.of(body)
        final = "" if ref.group_kind in cluster_scoped else ref.namespace or namespace or ""
        return {**body, "metadata": {**body["metadata"], "namespace": final}}

    patched, budget = list(manifests), AliasBudget(MAX_GROWTH)
    targets = SelectorIndex(override.target for _, override in overrides)
    waiting: dict[int, list[int]] = {}

    def queue(position: int, start: int) -> None:
        """Queue an object for its next override only, as that one may change its labels."""
        if later := targets.matching(with_namespace(patched[position].body)) >> start:
            waiting.setdefault(start + (later & -later).bit_length() - 1, []).append(position)

    for position in range(len(patched)):
        queue(position, 0)
    for turn, (index, override) in enumerate(overrides):
        name = f"spec.overrides[{index}]"
        if turn not in waiting:
            raise _no_match(name, override, patched, namespace)
        for position in sorted(waiting.pop(turn)):
            manifest = patched[position]
            before = ObjectRef.of(with_namespace(manifest.body))
            where = f"{before} ({manifest.origin})"
            try:
                body = _patched(manifest.body, override, budget)
            except PatchError as error:
                at = format_path(("spec", "overrides", index, "patch", *error.place))
                message = f"{at}: {where}: {error.problem}"
                raise InputError(message, remedy=error.remedy) from None
            body = check_rewritten(body, f"{name}: {where}: once patched")
            after = ObjectRef.of(with_namespace(body))
            for field, old, new in zip(_IDENTITY, before, after, strict=True):
                if old != new:
                    remedy = "To vary an object's identity by cluster, use a variable instead."
                    raise InputError(f"{name}: changes the {field} of {where}", remedy=remedy)
            patched[position] = Manifest(body, manifest.origin)
            queue(position, turn + 1)
    return patched


def _patched(body: Json, override: Override, budget: AliasBudget) -> Any:
    if override.patch_type != "strategic" or isinstance(override.patch, list):
        return apply_patch(body, override.patch, budget)
    # Like Kustomize, this knows no merge keys of a custom kind, and so replaces its lists.
    ref = ObjectRef.of(body)
    rules = merge_rules(ref.group_kind) if is_builtin(ref.group) else {}
    return strategic_merge(body, override.patch, rules, budget)


def check_rewritten(body: Any, where: str) -> Json:
    """Validate a patched or substituted body as the reader would. An error begins with `where`."""
    if not isinstance(body, dict):
        raise InputError(f"{where}: not a Kubernetes object: it is not a map")
    try:
        (checked,) = manifests_from_objects([{k: body[k] for k in _VALIDATED if k in body}], "")
    except InputError as error:
        problem = error.message.removeprefix("[0]: ")
        raise InputError(f"{where}: {problem}", remedy=error.suggestions) from None
    return {**body, **checked.body}


def _no_match(
    name: str, override: Override, manifests: list[Manifest], namespace: str | None
) -> InputError:
    target = override.target
    names = [m.body["metadata"]["name"] for m in manifests if target.kind in (None, m.body["kind"])]
    remedy: Remedy = "Correct the target, or select only the clusters that have the object."
    if not names:
        kind = closest_match(target.kind or "", {manifest.body["kind"] for manifest in manifests})
        remedy = f"Did you mean kind {kind}?" if kind else remedy
    elif target.name and target.name not in names:
        close = closest_match(target.name, names)
        remedy = f"Did you mean name {close}?" if close else remedy
    elif target.namespace and namespace is None:
        remedy = Suggestion("Objects without a namespace have no default here. Give one with -n.")
    return InputError(f"{name}: its target matches no object", remedy=remedy)
