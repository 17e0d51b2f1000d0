"""Decide which undeclared fields may be removed so that a manifest can be applied."""

import copy
from collections.abc import Iterable, Iterator

from flotil.engine.apply import rejections
from flotil.engine.apply.steps import ApplyStep
from flotil.engine.apply.three_way import Holders, Undeclared
from flotil.engine.ownership import adoption
from flotil.engine.ownership.managed_fields import (
    field_set,
    fields_of,
    held_fields,
    intersection,
    minus,
    remove_fields,
    union,
)
from flotil.engine.ownership.object_policy import keeps_kubectl_fields
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import ApiError
from flotil.manifests import Json, maps
from flotil.manifests.paths import locate, paths_to_try

Path = tuple[str, ...]


def holders_of(step: ApplyStep, bundle_id: BundleId, meta: Json) -> Holders:
    """Sort the object's fields by who holds them. What we are about to take over counts as ours."""
    manager, old = step.manager(bundle_id), step.superseded_entries(meta, bundle_id)
    by_hand, updaters, appliers = [], [], []
    for entry in maps(meta, "managedFields"):
        if entry.get("manager") in (manager, adoption.UNKNOWN_WRITER) or entry in old:
            continue
        if _is_by_hand(entry, meta):
            by_hand.append(entry)
        elif entry.get("operation") == "Update" and not entry.get("subresource"):
            updaters.append(entry)
        else:
            appliers.append(entry)
    ours = union(held_fields(meta, manager) or {}, adoption.inherited_fields(meta, old))
    return Holders(ours, fields_of(by_hand), fields_of(updaters), fields_of(appliers))


def _is_by_hand(entry: Json, meta: Json) -> bool:
    name = entry.get("manager", "")
    is_kubectl = name.startswith("kubectl") and not keeps_kubectl_fields(meta)
    return (is_kubectl or name == adoption.UNKNOWN_WRITER) and not entry.get("subresource")


def leftovers(step: ApplyStep, bundle_id: BundleId, meta: Json) -> tuple[Json, Json]:
    """Return the fields that the manifest dropped and the previewed apply kept, and those to keep.

    An apply keeps a field that a hand edit set to the same value. It also keeps them all if our
    entry is at an API version that the server has lost.
    """
    manager, entries = step.manager(bundle_id), maps(meta, "managedFields")
    ours = [entry for entry in entries if entry.get("manager") == manager]
    dropped = adoption.inherited_fields(meta, ours)
    if all(entry.get("apiVersion") == step.resource.api_version for entry in ours):
        dropped = intersection(dropped, fields_of(e for e in entries if _is_by_hand(e, meta)))
    if not dropped:
        return {}, {}
    kept = fields_of(entry for entry in step.previewed if not _is_by_hand(entry, meta))
    return minus(dropped, kept), kept


def renamed(step: ApplyStep, undeclared: Iterable[Undeclared]) -> set[Path]:
    """Return the items whose keys were edited. With a new manifest they may only look alike."""
    return {each.path for each in undeclared if each.is_renamed and step.same_manifest}


def suspects(
    step: ApplyStep, undeclared: Iterable[Undeclared], error: ApiError
) -> list[list[Path]]:
    """Return the fields that may have caused the error, in groups, the most dispensable first."""
    if not rejections.may_be_repaired(error):
        return []
    # Validators do not always spell a field as its JSON does.
    named = {f.lower() for f in rejections.named_fields(error) if not rejections.is_denial(error)}
    forbidden = {field.lower() for field in rejections.forbidden_fields(error)} & named
    beside = named | {field.rpartition(".")[0] for field in named}
    groups: list[list[Path]] = [[], [], [], []]
    by_hand, dropped, unheld, by_others = groups
    for each in undeclared:
        held, path, is_field = each.holders, _dotted(each.path), each.path[-1].startswith("f:")
        is_named = any(f"{field}.".startswith(f"{path}.") for field in named)
        is_near = _dotted(each.path[:-1]) in beside
        # A policy may deny a change because of a field that someone set as a guard.
        displaces = each.displaces and (step.may_have_drifted or bool(named))
        if held.ours is not None:
            dropped.append(each.path)  # kubectl would remove it with all that others put in it.
        elif held.updaters is not None or held.appliers is not None:
            # An editor other than kubectl differs from an injector in that it took our fields.
            is_edit = held.appliers is None and step.may_have_drifted
            is_in_the_way = is_near or (is_field and displaces)
            if (is_edit and is_in_the_way) or (is_field and path in forbidden):
                by_others.append(each.path)
        elif held.by_hand is not None:
            if is_named or displaces or (is_near and step.may_have_drifted):
                by_hand.append(each.path)
        elif (is_named and is_field) or (is_near and displaces):
            unheld.append(each.path)
    return [group for group in groups if group]


def removable(step: ApplyStep, live: Json, undeclared: list[Undeclared]) -> Iterator[Undeclared]:
    """Leave out metadata, status, and whatever holds a value at one of the ignored paths."""

    def ignored_values(obj: Json) -> list[object]:
        paths = paths_to_try(obj, step.desired.settings.ignore_paths)
        return [value for path in paths for _, value in locate(obj, path)]

    ignored = ignored_values(live)
    for each in undeclared:
        if each.path[0] not in ("f:metadata", "f:status") and (
            not ignored or ignored_values(without(live, [each.path])) == ignored
        ):
            yield each


def without(obj: Json, paths: Iterable[Path]) -> Json:
    rest = copy.deepcopy(obj)
    remove_fields(rest, field_set(paths), {})
    return rest


def _dotted(path: Path) -> str:
    return ".".join(key[2:] for key in path if key.startswith("f:")).lower()
