"""Read a bundle's history, and compare the manifests that are stored for two of its records.

A value may be secret in one record and plain in another. So whatever is secret in any stored
record is masked in every diff.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec

from flotil.engine.apply.diff import compare_objects, content
from flotil.engine.apply.normalize import normalize
from flotil.engine.history.reader import records_of
from flotil.engine.history.records import HistoryRecord
from flotil.engine.masking.secret_fields import AFTER, BEFORE, add_declared_secrets, mask_fields
from flotil.engine.model.errors import BundleError, RollbackError
from flotil.engine.model.plan import Action, Change, FieldChange
from flotil.engine.model.rendered import Rendered
from flotil.engine.render.offline import set_namespaces
from flotil.engine.run import Run
from flotil.engine.status import not_found
from flotil.errors import InputError, Suggestion
from flotil.manifests import Json, Manifest, ObjectRef, kinds
from flotil.readiness import is_builtin
from flotil.util.masking import MASK, Masker

RecordName: TypeAlias = int | str
"""A record's number, its revision, its commit (at least 7 digits of it), or `latest`."""
DiffRequest: TypeAlias = RecordName | tuple[RecordName, RecordName]
"""Two records to compare, or one to compare with what the cluster had before it."""

_RECORD_NAME = re.compile(r"latest|[1-9][0-9]{0,5}|[0-9a-f]{7,64}|[0-9a-f]{12}\.[0-9a-f]{6}")
# Nothing records whether the values in a Bundle's patches are secret.
_HOLDS_A_PATCH = re.compile("patch|annotate")
_LISTS_THEM = Suggestion("`flotil history --full` lists the records, and which are stored.")


class HistoryError(BundleError):
    """The history has no such record, or the manifests of that record are not stored."""

    code = "history"


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryDiff:
    """What differs between two records' manifests. `before` is None for a first install."""

    before: HistoryRecord | None
    after: HistoryRecord
    changes: tuple[Change, ...]
    settings: tuple[FieldChange, ...] = ()
    """The changes to the Bundle's fields that say how its objects are applied."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BundleHistory:
    """A bundle's records on one cluster, newest first. Iterate over it to get them."""

    cluster: str
    bundle: str
    namespace: str
    records: tuple[HistoryRecord, ...]
    diff: HistoryDiff | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[HistoryRecord]:
        return iter(self.records)


def check_diff_request(diff: DiffRequest | None) -> None:
    names = () if diff is None else diff if isinstance(diff, tuple) else (diff,)
    is_pair = not isinstance(diff, tuple) or len(diff) == 2
    if not (is_pair and all(_RECORD_NAME.fullmatch(str(name)) for name in names)):
        raise InputError(
            f"{'..'.join(map(str, names))!r} names neither one record of a history nor two",
            remedy="Give a record's number, revision or commit, or latest.",
        )


async def read_history(run: Run, diff: DiffRequest | None = None) -> BundleHistory:
    """Read the records. Only a `diff` needs the right to read Secrets."""
    inventory = await run.read_inventory()
    if inventory.meta is None:
        raise not_found(run.cluster.name, run.bundle_id)
    records = records_of(inventory)
    return BundleHistory(
        cluster=run.cluster.name,
        bundle=run.bundle_id.name,
        namespace=run.bundle_id.namespace,
        records=records,
        diff=None if diff is None else await _read_diff(run, records, diff),
    )


async def _read_diff(run: Run, records: Sequence[HistoryRecord], diff: DiffRequest) -> HistoryDiff:
    before, after = choose_records(run.cluster.name, records, diff)
    masker, compared = Masker(), {}
    wanted = {each.content: each for each in (before, after) if each}
    for key, record in (wanted | {r.content: r for r in records if r.stored} | wanted).items():
        try:
            rendered = await run.read_stored(record.number)
        except RollbackError as error:
            if key not in wanted and not error.retryable:
                continue
            reason = error.message.removeprefix(f"{error.cluster}: ")
            raise HistoryError(
                error.cluster, reason, remedy=_LISTS_THEM, retryable=error.retryable
            ) from None
        add_secrets(masker, rendered)
        if key in wanted:
            compared[key] = rendered
    old, new = compared[before.content] if before else Rendered(), compared[after.content]
    changes = compare_manifests(masker, old, new, run.bundle_id.namespace)
    settings = compare_settings(masker, old, new) if before else ()
    return HistoryDiff(before=before, after=after, changes=changes, settings=settings)


def choose_records(
    cluster: str, records: Sequence[HistoryRecord], diff: DiffRequest
) -> tuple[HistoryRecord | None, HistoryRecord]:
    """Return the two records to compare. `records` are newest first."""

    def find(name: str) -> HistoryRecord:
        if name.isdecimal() and len(name) < 7:
            found = [each for each in records if each.number == int(name)]
        else:
            named = (
                each
                for each in records
                if name in ("latest", each.revision) or each.commit.startswith(name)
            )
            # The run that brought the content says more than a later repair or failed check.
            found = sorted(named, key=lambda r: (not r.content, r.action == "repair"))
        if not found:
            raise HistoryError(cluster, f"the history has no record {name}", remedy=_LISTS_THEM)
        return found[0]

    if isinstance(diff, tuple):
        return find(str(diff[0])), find(str(diff[1]))
    after = find(str(diff))
    earlier = [r for r in records if r.number < after.number and r.wrote]
    if not after.wrote:
        earlier = [r for r in earlier if r.content != after.content]
    if not earlier and records[-1].number > 1:
        message = f"the records before number {after.number} are no longer kept"
        raise HistoryError(cluster, message, remedy="Name two records.")
    return earlier[0] if earlier else None, after


def add_secrets(masker: Masker, rendered: Rendered) -> None:
    masker.add(rendered.secrets)
    add_declared_secrets(masker, [each.body for each in rendered.manifests])


def compare_manifests(
    masker: Masker, old: Rendered, new: Rendered, namespace: str
) -> tuple[Change, ...]:
    """Return the masked changes that lead from one render to the other, with deletions first."""
    before, after = _by_ref(old, namespace), _by_ref(new, namespace)
    changes = [
        Change(ref=key[0], action=Action.DELETE, source=str(each.origin))
        for key, each in before.items()
        if key not in after
    ]
    for key, manifest in after.items():
        ref, earlier = key[0], before.get(key)
        if earlier and earlier.body == manifest.body:
            continue
        start = _content(ref, earlier) if earlier else content({})
        fields = compare_objects(
            start, _content(ref, manifest), secret=ref.group_kind == kinds.SECRET
        )
        if earlier and earlier.body["apiVersion"] != manifest.body["apiVersion"]:
            versions = earlier.body["apiVersion"], manifest.body["apiVersion"]
            fields = FieldChange("change", "apiVersion", *versions), *fields
        is_free = all(each.origin.secret_free for each in (earlier, manifest) if each)
        fields = mask_fields(masker.credentials_only() if is_free else masker, fields)
        if fields or not earlier:
            action = Action.UPDATE if earlier else Action.CREATE
            changes.append(
                Change(ref=ref, action=action, fields=fields, source=str(manifest.origin))
            )
    return tuple(changes)


def compare_settings(masker: Masker, old: Rendered, new: Rendered) -> tuple[FieldChange, ...]:
    def hidden(change: FieldChange) -> FieldChange:
        if not _HOLDS_A_PATCH.search(repr(change)):
            return change
        sides = {"change": (BEFORE, AFTER), "add": (None, MASK), "remove": (MASK, None)}
        return FieldChange(change.op, change.path, *sides[change.op])

    sides = ({"spec": msgspec.json.decode(msgspec.json.encode(r.spec or {}))} for r in (old, new))
    return mask_fields(masker, tuple(map(hidden, compare_objects(*sides, secret=False))))


def _by_ref(rendered: Rendered, namespace: str) -> dict[tuple[ObjectRef, int], Manifest]:
    """Index the manifests. Hooks may share a name, so each also gets a number."""

    def is_namespaced(manifest: Manifest) -> bool | None:
        key = ObjectRef.of(manifest.body).group_kind
        return key not in kinds.CLUSTER_SCOPED if is_builtin(key[0]) else None

    found, seen = {}, Counter[ObjectRef]()
    for manifest in set_namespaces(rendered.manifests, namespace, is_namespaced):
        seen[ref := ObjectRef.of(manifest.body)] += 1
        found[ref, seen[ref]] = manifest
    return found


def _content(ref: ObjectRef, manifest: Manifest) -> Json:
    body = manifest.body
    with contextlib.suppress(InputError):  # A failed run's manifest may be invalid.
        body = normalize(ref, manifest, shared=False)
    return content(body)
