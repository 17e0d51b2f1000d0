"""Merge the layers of values for one cluster, as Helm merges one `-f` after another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flotil.errors import InputError
from flotil.manifests import Json, maps, parse_documents
from flotil.sources.content import SourceTree, printable
from flotil.sources.files import read_content
from flotil.sources.helm.chart import Chart
from flotil.sources.helm.set_values import parse_value, with_value
from flotil.sources.helm.value_types import with_types
from flotil.sources.model import SourceRevision
from flotil.sources.session import SourceContext
from flotil.sources.sops.documents import Plaintext, decrypt_values
from flotil.spec.helm import ClusterValues, HelmSpec, ValuesFrom
from flotil.spec.selection import selects_cluster
from flotil.util.derivation import scalars

_IN_CHART = "chart://"
_SENSITIVE = re.compile(r"pass|secret|token|key|credential|dsn", re.IGNORECASE)


@dataclass
class MergedValues:
    merged: Json = field(default_factory=dict, repr=False)
    secrets: set[str] = field(default_factory=set, repr=False)
    revisions: list[SourceRevision] = field(default_factory=list)
    blank: list[str] = field(default_factory=list)
    """The names of the files and keys that hold nothing at all, not even a comment."""

    def add(self, layer: Json) -> None:
        self.merged = merge(self.merged, layer)


async def values_for(
    spec: HelmSpec, chart: Chart, tree: SourceTree | None, context: SourceContext
) -> MergedValues:
    target, values = context.target, MergedValues()
    assert target
    cluster = target.cluster, target.labels, target.cluster_namespace, target.cluster_type

    async def filled(layer: Json, where: str, text: bytes | None = None) -> Json:
        result = target.substitute(layer, where) if target.substitute and layer else layer
        if result is layer:
            return layer
        defaults = await context.once.in_thread(("helm defaults", chart), lambda: _defaults(chart))
        return with_types(layer, result, defaults, text)

    for layer in spec.layers:
        if isinstance(layer, ClusterValues) and not (
            target.cluster and selects_cluster(layer.clusters, *cluster)
        ):
            continue
        for path in layer.values_files:
            name, found, plain = await read_values_file(path, chart, tree, context)
            values.add(found if plain.secrets else await filled(found, name, plain.data))
            values.secrets |= plain.secrets
            if not plain.data.strip():
                values.blank.append(name)
        for reference in (each for each in layer.values_from if not each.set):
            await _add_object(values, reference, context)
        values.add(await filled(layer.values, f"the values of {chart.label}"))
        for reference in (each for each in layer.values_from if each.set):
            await _add_object(values, reference, context)
    return values


def _defaults(chart: Chart) -> Json:
    """Return the values of a chart and its subcharts. Helm reports a file that is not valid."""
    found: Json = {}
    with suppress(InputError):
        dependencies = maps(chart.metadata, "dependencies")
        for subchart in chart.subcharts().values():
            aliases = (d.get("alias") for d in dependencies if d.get("name") == subchart.name)
            found |= dict.fromkeys(map(str, (subchart.name, *aliases)), _defaults(subchart))
        found = merge(found, chart.document("values.yaml"))
    return found


async def read_values_file(
    path: str, chart: Chart, tree: SourceTree | None, context: SourceContext
) -> tuple[str, Json, Plaintext]:
    """Return a file's name, its values, and its decrypted text with the secrets in it."""
    if path.startswith(_IN_CHART):
        inside = path.removeprefix(_IN_CHART)
        name = printable(f"{chart.label}/{inside}")
        if inside not in chart.files:
            raise InputError(f"{name}: the chart has no such file")
        data = chart.files[inside]
    elif tree is None:
        raise InputError(
            f"{printable(path)}: there is no folder to read this file from",
            remedy=f"Use values or valuesFrom, or {_IN_CHART}NAME for a file in the chart.",
        )
    else:
        file = tree.locate(path)
        name = tree.name(file)
        data = await context.once.in_thread(("helm file", file), lambda: read_content(file, name))
    plain = await decrypt_values(data, name, context)
    return name, await _parsed(plain.data, name, context), plain


async def _parsed(data: bytes, name: str, context: SourceContext) -> Json:
    def parse() -> Json:
        merged: Json = {}
        for document, origin in parse_documents(data, name):
            if not isinstance(document, dict):
                raise InputError(f"{origin}: values must be a map, as in `replicaCount: 2`")
            merged = merge(merged, document)
        return merged

    return await context.once.in_thread(("helm values", data, name), parse)


async def _add_object(values: MergedValues, reference: ValuesFrom, context: SourceContext) -> None:
    name = f"{reference.kind} {reference.name}"
    found, revision = await context.referenced_object(reference, optional=reference.optional)
    values.revisions.append(revision)
    if found is None or reference.key not in found.data:
        if reference.optional:
            return
        raise InputError(
            f"{name}: has no key {printable(reference.key)}",
            remedy="Name the key that holds the values, or set optional: true.",
        )
    name, data = f"{name}, key {printable(reference.key)}", found.data[reference.key]
    layer: Any
    if reference.target_path:
        try:
            layer = data.decode()
        except UnicodeDecodeError:
            raise InputError(f"{name}: not UTF-8 text") from None
        layer = parse_value(layer) if reference.set else layer
        values.merged = with_value(values.merged, reference.target_path, layer)
    else:
        plain = await decrypt_values(data, name, context)
        layer = await _parsed(plain.data, name, context)
        values.secrets |= plain.secrets
        if not (data.strip() or reference.optional):
            values.blank.append(name)
        values.add(layer)
    if reference.kind == "Secret":
        values.secrets.update(filter(None, scalars(layer)))


def merge(base: Json, layer: Json) -> Json:
    """Merge a layer over a base. Nulls are kept, since they tell Helm to drop a default."""
    merged = dict(base)
    for key, value in layer.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def entries(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield every key with its value, at any depth. A list's items go under the list's key."""
    for key, item in value.items():
        pending = [item]
        for each in pending:
            yield key, each
            if isinstance(each, list):
                pending += each
            elif isinstance(each, dict):
                yield from entries(each)


def likely_secrets(merged: Json) -> set[str]:
    """Guess secrets by key, since passwords are often given as plain values or as variables."""
    found = (item for key, item in entries(merged) if _SENSITIVE.search(key))
    return set(scalars([item for item in found if not isinstance(item, dict | list)])) - {""}
