"""Reuse the random values that a chart generated, such as passwords, certificates and names.

Each apply stores those values in a Secret beside the inventory. While the chart and its values stay
the same, every later render gets all of them back, so that a CA and its certificates go on matching
and an object that was deleted or edited is restored as it was.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from flotil.kube import ApiError, Client
from flotil.manifests import Json, Manifest, ObjectRef, kinds
from flotil.sources.helm import output
from flotil.sources.helm.chart import Chart
from flotil.sources.helm.checksums import find_checksums, is_digest
from flotil.sources.helm.cluster_render import ChartResult, ref_in
from flotil.sources.helm.generated_fields import (
    NAME_PATH,
    GeneratedField,
    could_be_unchanged,
    decoded,
    find_generated_fields,
    is_secret,
    other_secret_data,
    replaced,
    with_old_passwords,
    with_values,
)
from flotil.sources.model import GeneratedRecord, RenderTarget
from flotil.spec.errors import format_path
from flotil.util.tasks import gather

_SHORTEST_REPLACED = 8
_README = re.compile(r"(?:\A|/)(?:README|CHANGELOG)\.md\Z", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ReusedValues:
    """The values for a render's generated fields."""

    fields: list[GeneratedField] = field(default_factory=list, repr=False)
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)
    records: tuple[GeneratedRecord, ...] = ()
    """The records that the apply must store."""
    warnings: tuple[str, ...] = ()

    @property
    def key(self) -> bytes:
        """A cache key that is equal for equal results."""
        return msgspec.json.encode((self.values, self.records, self.warnings))


async def reuse_generated_values(
    result: ChartResult, chart: Chart, values: Json, release: str, target: RenderTarget
) -> ReusedValues | None:
    """Return None if there is no cluster, or if the chart keeps its own values with `lookup`."""
    if not (target.client and target.generated):
        return None
    checksums = list(find_checksums(result, values))
    if not (checksums or any(each.unstable for _, each in result.renders)):
        return None
    fields = find_generated_fields(result.manifests, chart.label)
    if not (fields or checksums):
        return ReusedValues()
    new = GeneratedRecord(
        inputs=hash_inputs(chart, values, release, target.namespace),
        values={},
        looked_up=_looked_up(result),
    )
    stored = await target.generated()
    for record in stored or ():
        if _is_current(record, new):
            fields += (each for each in checksums if each.key in record.values)
            chosen = _from_record(fields, record.values)
            record = replace(record, values={**record.values, **chosen})
            return ReusedValues(fields=fields, values=chosen, records=(record,))

    old = {key: value for record in stored or () for key, value in record.values.items()}
    kept = {each.key: old[each.key] for each in checksums if each.key in old}
    if checksums and not kept and stored is not None:
        kept = await _adopted_checksums(result.manifests, fields, checksums, target)
    checksums = [each for each in checksums if each.key in kept]
    if not (fields or kept):
        return ReusedValues()
    if any(each.key in old for each in fields):
        chosen = with_old_passwords(fields, old)
    else:
        chosen, old = await _from_cluster(result.manifests, fields, checksums, kept, target)
    fields, chosen = fields + checksums, chosen | kept
    return ReusedValues(
        fields=fields,
        values=chosen,
        records=() if stored is None else (replace(new, values=chosen),),
        warnings=_replacement_warnings(fields, old, chosen),
    )


def hash_inputs(chart: Chart, values: Json, release: str, namespace: str | None) -> str:
    files = {path: data for path, data in chart.files.items() if not _README.search(path)}
    return _hash([Chart(chart.label, files).digest, values, release, namespace])


def _looked_up(result: ChartResult) -> dict[str, str]:
    entries = other_secret_data(result.manifests) if result.looked_up else ()
    return {key: _hash(value) for key, value in entries}


def _hash(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def _is_current(record: GeneratedRecord, new: GeneratedRecord) -> bool:
    """A record also expires if `lookup` finds a new password, since it may hold its hash."""
    return record.inputs == new.inputs and all(
        new.looked_up.get(key, digest) == digest for key, digest in record.looked_up.items()
    )


def _from_record(fields: list[GeneratedField], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A field that only this render has, as in an upgrade, may repeat a recorded value."""
    pairs = ((each.text_of(each.value), each.text_of(recorded.get(each.key))) for each in fields)
    texts = {new: old for new, old in pairs if new and old and len(new) >= _SHORTEST_REPLACED}
    return {
        each.key: recorded[each.key] if each.key in recorded else replaced(each, texts)
        for each in fields
    }


async def _adopted_checksums(
    manifests: list[Manifest],
    fields: list[GeneratedField],
    checksums: list[GeneratedField],
    target: RenderTarget,
) -> dict[str, Any]:
    """Return the checksums that another tool wrote, unless the Pods' configuration will change."""
    listed = (await target.installed()).origins if target.installed else {}
    others = [each for each in checksums if ref_in(each.manifest, target) not in listed]
    live = await _read(list({id(each.manifest): each.manifest for each in others}.values()), target)
    found = {
        each.key: value
        for each in others
        if is_digest(value := output.value_at(live[id(each.manifest)], each.path))
        and value != each.value
    }
    if not found:
        return {}
    # A generated value that changes has a checksum of its own, which is a generated field too.
    steady = with_values(manifests, fields, dict.fromkeys(each.key for each in fields))
    configuration = [
        each
        for each in steady
        if not (output.is_hook(each) or NAME_PATH in each.origin.generated)
        and ObjectRef.of(each.body).group_kind in (kinds.SECRET, kinds.CONFIG_MAP)
    ]
    live = await _read(configuration, target)
    return found if all(_contains(live[id(each)], each.body) for each in configuration) else {}


async def _from_cluster(
    manifests: list[Manifest],
    fields: list[GeneratedField],
    checksums: list[GeneratedField],
    kept: Mapping[str, Any],
    target: RenderTarget,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Without a record, return the values to use and the values that the live objects have.

    Helm or an earlier release of flotil may have installed the chart. If the objects are as the
    chart declares them, nothing has changed since, and all of their values are kept.
    """
    live = await _read([each for each in manifests if each.origin.generated], target)
    found = {each.key: output.value_at(live[id(each.manifest)], each.path) for each in fields}
    old = {key: value for key, value in found.items() if value is not None}
    chosen = with_old_passwords(fields, old)
    if not old or not could_be_unchanged(fields, old):
        return chosen, old
    live |= await _read([each for each in manifests if not each.origin.generated], target)
    as_found = chosen | old
    filled_in = with_values(manifests, fields + checksums, {**as_found, **kept})
    declared = zip(manifests, filled_in, strict=True)
    is_unchanged = all(
        output.is_hook(each) or _contains(live[id(each)], filled.body) for each, filled in declared
    )
    return (as_found if is_unchanged else chosen), old


async def _read(manifests: Sequence[Manifest], target: RenderTarget) -> dict[int, Json | None]:
    """Read each manifest's live object, keyed by its id(). A Secret also gets `stringData`."""
    client = target.client
    assert client is not None
    is_unnamed = any(NAME_PATH in each.origin.generated for each in manifests)
    listed = (await target.installed()).origins if is_unnamed and target.installed else {}

    async def read(manifest: Manifest) -> Json | None:
        ref = ref_in(manifest, target)
        if NAME_PATH in manifest.origin.generated:
            file = manifest.origin.file.rpartition("/templates/")[2]
            earlier = [
                other
                for other, origin in listed.items()
                if other.kind == ref.kind and origin.endswith(f"/templates/{file}")
            ]
            if len(earlier) != 1:
                return None
            ref = earlier[0]
        return await _get(client, ref, manifest.body["apiVersion"].rpartition("/")[2])

    return dict(zip(map(id, manifests), await gather(map(read, manifests)), strict=True))


async def _get(client: Client, ref: ObjectRef, version: str) -> Json | None:
    resource = (await client.discover()).find(*ref.group_kind, version)
    try:
        live = await client.get(resource, ref.namespace, ref.name) if resource else None
    except ApiError as error:
        if error.status != 403:
            raise
        return None  # The planner reads it too, and reports the error.
    if live and is_secret(live):
        data = live.get("data") or {}
        return {**live, "stringData": {key: decoded(value) for key, value in data.items()}}
    return live


def _contains(live: Any, declared: Any) -> bool:
    """Check that the live value has all that is declared.

    The server drops empty values, and respells quantities, on which no generated value depends.
    """
    if isinstance(declared, dict):
        found = live if isinstance(live, dict) else {}
        return all(
            _contains(found.get(key), item)
            for key, item in declared.items()
            if not (key in ("requests", "limits") and isinstance(item, dict))
        )
    if isinstance(declared, list) and isinstance(live, list) and declared:
        return len(live) == len(declared) and all(map(_contains, live, declared))
    return declared in (None, "") or str(live) == str(declared) or not (live or declared)


def _replacement_warnings(
    fields: list[GeneratedField], old: Mapping[str, Any], chosen: Mapping[str, Any]
) -> tuple[str, ...]:
    """Warn about each object that gets a new password, key or the like."""
    paths: dict[tuple[str, ObjectRef], list[str]] = {}
    for each in fields:
        value = chosen[each.key]
        # A file with new settings around the same password needs no warning.
        is_new = old.get(each.key, value) != value and value in (each.value, *old.values())
        if is_new and not (each.is_metadata or output.is_hook(each.manifest)):
            paths.setdefault(output.key_of(each.manifest), []).append(format_path(each.path))
    return tuple(
        f"{file}: the chart or its input has changed, so {ref.kind}/{ref.name} gets newly "
        f"generated values at {', '.join(found)}. To keep one as it is, set it in the values."
        for (file, ref), found in paths.items()
    )
