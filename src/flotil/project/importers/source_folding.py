"""Fold the sources that one Bundle has on each cluster, and move their values to files.

A version, ref or path that differs becomes a variable, and values that differ become
`clusterValues`. Sources that differ otherwise are each given their own `clusters`.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from flotil.manifests import Json, dig, dump_yaml
from flotil.project.importers.model import NewFile
from flotil.project.layout import to_name

T = TypeVar("T")

_CLUSTER = "FLEET_CLUSTER"
_LAYERS = ("valuesFiles", "valuesFrom", "values")
_HELM_ORDER = ("chart", "repo", "version", "releaseName", "namespace", *_LAYERS, "clusterValues")
_VARIABLE_FIELDS = (
    ("path",),
    ("kustomize",),
    ("helm", "chart"),
    ("helm", "version"),
    *(("git", key) for key in ("branch", "tag", "semver", "commit", "path")),
    *(("oci", key) for key in ("tag", "digest", "path")),
)


def group_by(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """Group items with equal keys, in order. A key need not be hashable."""
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(_frozen(key(item)), []).append(item)
    return list(groups.values())


def _frozen(value: Any) -> object:
    """Make a hashable key, in which true, 1 and 1.0 differ as they do for a chart."""
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, NewFile):
        return NewFile, value.name, _frozen(value.content)
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return frozenset(value) if isinstance(value, set) else (type(value), value)


def _all_equal(items: Iterable[object]) -> bool:
    return len(set(map(_frozen, items))) == 1


class SourceFolder:
    """Folds one Bundle's sources, and adds the variables that it invents to `variables`."""

    def __init__(self, bundle: str, variables: dict[str, dict[str, str]]) -> None:
        self._bundle, self._variables = bundle, variables

    def fold(self, sources: Mapping[str, Sequence[Json]]) -> list[Json]:
        folded = []
        for index in range(max(map(len, sources.values()))):
            at = {name: each[index] for name, each in sources.items() if index < len(each)}
            at = _with_values_files(at, f"values-{index + 1}" if index else "values")
            for same in group_by(at.items(), lambda pair: _fixed_part(pair[1])):
                merged = self._merge(dict(same))
                for some in [same] if merged else group_by(same, lambda p: _without_layers(p[1])):
                    chosen = {"clusters": {"names": [name for name, _ in some]}}
                    source = merged or self._merge(dict(some))
                    folded.append(source | (chosen if len(some) < len(sources) else {}))
        return folded

    def _merge(self, sources: Mapping[str, Json]) -> Json:
        """Join sources whose fixed parts are equal. Return nothing if no variable can do that."""
        merged = _without_layers(next(iter(sources.values())))
        differing = {}
        for field in _VARIABLE_FIELDS:
            texts = {name: dig(source, *field) for name, source in sources.items()}
            if not _all_equal(texts.values()):
                if (parts := _differing_parts(texts, field)) is None:
                    return {}
                differing[field] = parts
        for field, (before, middles, after) in differing.items():
            text = "/".join([*before, f"${{{self._variable(field[-1], middles)}}}", *after])
            holder = merged[field[0]] if len(field) > 1 else merged
            holder[field[-1]] = Path(text) if isinstance(holder[field[-1]], Path) else text
        if "helm" in merged:
            helm = merged["helm"] | _layers({name: s["helm"] for name, s in sources.items()})
            merged["helm"] = {k: helm[k] for k in dict.fromkeys([*_HELM_ORDER, *helm]) if k in helm}
        return merged

    def _variable(self, field: str, values: Mapping[str, str]) -> str:
        if all(cluster == value for cluster, value in values.items()):
            name = _CLUSTER
        else:
            name = re.sub(r"\W", "_", f"{self._bundle}_{field}").upper()
        while any(self._variables[c].get(name, value) != value for c, value in values.items()):
            name += "_2"
        for cluster, value in values.items():
            self._variables[cluster][name] = value
        return name


def _without_layers(source: Json) -> Json:
    copy = {key: dict(item) if isinstance(item, dict) else item for key, item in source.items()}
    for key in _LAYERS:
        copy.get("helm", {}).pop(key, None)
    return copy


def _fixed_part(source: Json) -> Json:
    fixed = _without_layers(source)
    for field in _VARIABLE_FIELDS:
        if isinstance(text := dig(fixed, *field), str | Path):
            (fixed[field[0]] if len(field) > 1 else fixed)[field[-1]] = type(text).__name__
    return fixed


def _differing_parts(
    texts: Mapping[str, Any], field: tuple[str, ...]
) -> tuple[list[str], dict[str, str], list[str]] | None:
    """Split paths into what they start with, what differs, and what they end with."""
    first = next(iter(texts.values()))
    if field == ("helm", "chart") and not isinstance(first, Path):
        return None  # The name of another chart would make a poor variable.
    parts = {
        name: (os.path.realpath(text) if isinstance(text, Path) else text).split("/")
        for name, text in texts.items()
    }
    room = min(map(len, parts.values())) - 1
    before = _common_start(list(parts.values()))[:room]
    after = _common_start([each[::-1] for each in parts.values()])[: room - len(before)][::-1]
    middles = {n: "/".join(each[len(before) : len(each) - len(after)]) for n, each in parts.items()}
    if any(not text.strip() or re.search(r"\$|\.\.|^/", text) for text in middles.values()):
        return None
    return before, middles, after


def _common_start(lists: Sequence[Sequence[T]]) -> list[T]:
    common = []
    for items in zip(*lists, strict=False):
        if not _all_equal(items):
            break
        common.append(items[0])
    return common


def _common_values(maps: Sequence[Json]) -> Json:
    common = {}
    for key in maps[0]:
        items = [each[key] for each in maps if key in each]
        if len(items) == len(maps) and _all_equal(items):
            common[key] = items[0]
        elif len(items) == len(maps) and all(isinstance(item, dict) for item in items):
            common |= {key: below} if (below := _common_values(items)) else {}
    return common


def difference(values: Json, base: Json) -> Json:
    """Return what must be merged over `base` for it to have all of `values`."""
    rest: Json = {}
    for key, item in values.items():
        if isinstance(item, dict) and isinstance(base.get(key), dict):
            rest |= {key: below} if (below := difference(item, base[key])) else {}
        elif key not in base or not _all_equal([item, base[key]]):
            rest[key] = item
    return rest


def _is_extracted(reference: Json) -> bool:
    """Whether it holds the secrets that were taken from `values`, and so overlaps none of them."""
    return re.search(r"-flotil-values(?:-\d+)?\Z", reference["name"]) is not None


def _with_values_files(sources: Mapping[str, Json], stem: str) -> dict[str, Json]:
    """Move values to a file for all clusters and a file for each, unless that changes them.

    A file loses to `valuesFrom`, is looked up in a fetched source, and types variables otherwise.
    """
    charts = {name: source["helm"] for name, source in sources.items() if "helm" in source}
    values = {name: helm.get("values") or {} for name, helm in charts.items()}
    references = [each for helm in charts.values() for each in helm.get("valuesFrom") or ()]
    if (
        not any(values.values())
        or not all(map(_is_extracted, references))
        or any(source.keys() & {"git", "oci"} for source in sources.values())
        or "${" in dump_yaml(values.values())
    ):
        return dict(sources)
    common, result = _common_values(list(values.values())), dict(sources)
    for same in group_by(values, lambda name: difference(values[name], common)):
        own = difference(values[same[0]], common)
        layers = ((f"{stem}.yaml", common), (f"{stem}/{to_name(same[0]) or 'cluster'}.yaml", own))
        files = [NewFile(name, dump_yaml([each]).encode()) for name, each in layers if each]
        for name in same:
            moved = {
                "valuesFiles": [*(charts[name].get("valuesFiles") or ()), *files],
                "values": {},
            }
            result[name] = sources[name] | {"helm": charts[name] | moved}
    return result


def _layers(charts: Mapping[str, Json]) -> Json:
    """Keep the layers that all clusters start with, and put the rest under `clusterValues`."""
    files = {name: list(helm.get("valuesFiles") or ()) for name, helm in charts.items()}
    references = {name: list(helm.get("valuesFrom") or ()) for name, helm in charts.items()}
    values = {name: helm.get("values") or {} for name, helm in charts.items()}
    first = _common_start(list(files.values()))
    files = {name: each[len(first) :] for name, each in files.items()}
    every = [each for some in references.values() for each in some]
    # A later layer would win over a reference with `set`, which is meant to win over all.
    is_last = any(each.get("set") for each in every) and not _all_equal(values.values())
    may_precede = not any(files.values()) or (
        all(map(_is_extracted, every))
        and all(isinstance(each, NewFile) for some in files.values() for each in some)
    )
    shared = _common_start(list(references.values())) if may_precede and not is_last else []
    references = {name: each[len(shared) :] for name, each in references.items()}
    has_more = any(files.values()) or any(references.values())
    common = {} if has_more else _common_values(list(values.values()))
    own = {
        name: _layer(files[name], references[name], difference(values[name], common))
        for name in charts
    }
    by_cluster = [
        {"clusters": {"names": same}} | own[same[0]]
        for same in group_by(own, own.get)
        if own[same[0]]
    ]
    return _layer(first, shared, common) | ({"clusterValues": by_cluster} if by_cluster else {})


def _layer(*parts: object) -> Json:
    return {key: part for key, part in zip(_LAYERS, parts, strict=True) if part}
