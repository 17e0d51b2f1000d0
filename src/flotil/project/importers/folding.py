"""Fold the apps of one name into one Bundle that says what differs by cluster.

Sources and overrides can differ within a Bundle. Where another field does, or the order of the
apps, each group of like clusters gets a Bundle of its own.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from flotil.manifests import Json, dig
from flotil.project.importers.model import App, ImportedCluster
from flotil.project.importers.source_folding import SourceFolder, group_by
from flotil.project.layout import to_name

T = TypeVar("T")

_FOLDED = ("sources", "overrides", "dependsOn", "createNamespace")
_READS_ITS_NAMESPACE = ("decryption", "varsFrom", "serviceAccountName", "scope", "resourceGroup")
_FIRST = ("namespace", "createNamespace", "dependsOn", "clusters", "sources")


@dataclass(frozen=True)
class FoldedBundle:
    name: str
    apps: Sequence[App]
    spec: Json


def fold(
    apps: Sequence[App], clusters: Sequence[ImportedCluster]
) -> tuple[list[FoldedBundle], list[ImportedCluster]]:
    """Return the Bundles, and the clusters with the variables that those need."""
    variables = {cluster.name: dict(cluster.vars) for cluster in clusters}
    by_name = group_by(_with_cluster_variables(apps, variables), lambda app: app.name)
    alike = [each for same in by_name for each in group_by(_in_one_namespace(same), _shape)]
    groups = _by_dependencies(alike)
    names = _names(groups)
    bundles = []
    for group in groups:
        name = names[group[0].cluster, group[0].name]
        spec = {key: item for key, item in group[0].spec.items() if key not in _FOLDED}
        spec["createNamespace"] = any(app.spec.get("createNamespace") for app in group)
        spec["dependsOn"] = _unique(
            each | {"name": names[app.cluster, each["name"]]}
            for app in group
            for each in app.spec.get("dependsOn") or ()
        )
        if len(group) < len(clusters):
            spec["clusters"] = {"names": [app.cluster for app in group]}
        sources = {app.cluster: _with_release_names(app, name) for app in group}
        spec["sources"] = SourceFolder(name, variables).fold(sources)
        spec["overrides"] = _overrides(group)
        kept = [key for key in dict.fromkeys([*_FIRST, *spec]) if _is_set(key, spec.get(key))]
        bundles.append(FoldedBundle(name, group, {key: spec[key] for key in kept}))
    return bundles, [replace(each, vars=variables[each.name]) for each in clusters]


def _is_set(key: str, value: Any) -> bool:
    return bool(value) or (value is not None and key not in (*_FOLDED, "vars"))


def _unique(items: Iterable[T]) -> list[T]:
    return [same[0] for same in group_by(items, lambda item: item)]


def _shape(app: App) -> Json:
    return {k: v for k, v in app.spec.items() if k not in _FOLDED and _is_set(k, v)}


def _with_cluster_variables(apps: Sequence[App], variables: dict[str, dict[str, str]]) -> list[App]:
    """Give the clusters each variable that differs among them, if all their apps agree on it."""
    users = [app for app in apps if app.spec.get("substitute")]

    def values(name: str, key: Callable[[App], str]) -> list[set[str | None]]:
        return [{dig(app.spec, "vars", name) for app in same} for same in group_by(users, key)]

    moved = {
        name
        for name in {name for app in users for name in app.spec.get("vars") or ()}
        if any(len(each) > 1 for each in values(name, lambda app: app.name))
        and all(len(each) == 1 for each in values(name, lambda app: app.cluster))
        # A Bundle's variable may refer to another, but a cluster's may not.
        and not any("${" in str(dig(app.spec, "vars", name)) for app in users)
    }
    result = []
    for app in apps:
        own = dict(app.spec.get("vars") or {})
        for name in sorted(moved.intersection(own)) if app.spec.get("substitute") else ():
            variables[app.cluster].setdefault(name, own.pop(name))
        result.append(replace(app, spec=app.spec | {"vars": own}))
    return result


def _in_one_namespace(apps: list[App]) -> list[App]:
    """Let each release name its own namespace, if that differs and nothing else depends on it."""
    sources = [source for app in apps for source in app.spec["sources"]]
    if (
        len({app.spec.get("namespace") for app in apps}) == 1
        or any(key in app.spec for app in apps for key in _READS_ITS_NAMESPACE)
        or any(source.keys() != {"helm"} or "secretRef" in source["helm"] for source in sources)
    ):
        return apps

    def moved(app: App) -> App:
        spec = dict(app.spec)
        place = {"namespace": name} if (name := spec.pop("namespace", None)) else {}
        charts = [place | source["helm"] for source in spec["sources"]]
        for helm in charts:
            helm["valuesFrom"] = [place | each for each in helm.get("valuesFrom") or ()]
        return replace(app, spec=spec | {"sources": [{"helm": helm} for helm in charts]})

    return list(map(moved, apps))


def _by_dependencies(groups: list[list[App]]) -> list[list[App]]:
    """Split groups until every dependency of a Bundle is on all of that Bundle's clusters."""
    number = {(app.cluster, app.name): at for at, group in enumerate(groups) for app in group}

    def needs(app: App) -> set[int]:
        return {number[app.cluster, each["name"]] for each in app.spec.get("dependsOn") or ()}

    def is_served(group: list[App]) -> bool:
        wanted = {app.cluster for app in group}
        needed = {at for app in group for at in needs(app)}
        return all(wanted <= {app.cluster for app in groups[at]} for at in needed)

    split = [each for g in groups for each in ([g] if is_served(g) else group_by(g, needs))]
    return groups if len(split) == len(groups) else _by_dependencies(split)


def _names(groups: list[list[App]]) -> dict[tuple[str, str], str]:
    """Name the Bundle of each app on each cluster. A split one takes a cluster's name too."""
    names: dict[tuple[str, str], str] = {}
    taken = {group[0].name for group in groups}
    for same in group_by(groups, lambda group: group[0].name):
        for group in same:
            name = group[0].name
            if len(same) > 1:
                name = unused_name(f"{name}-{group[0].cluster}", taken)
                taken.add(name)
            names |= {(app.cluster, app.name): name for app in group}
    return names


def unused_name(text: str, taken: Iterable[str]) -> str:
    """Make a valid bundle name that is not taken."""
    name, number, taken = to_name(text) or "app", 1, set(taken)
    while name in taken:
        number += 1
        name = f"{to_name(to_name(text)[:40]) or 'app'}-{number}"
    return name


def _with_release_names(app: App, bundle: str) -> list[Json]:
    """A release is named after its bundle, so it keeps the app's name if the two differ."""
    sources = []
    for source in app.spec["sources"]:
        helm = dict(source.get("helm") or {})
        if helm and helm.setdefault("releaseName", app.name) == bundle:
            del helm["releaseName"]
        sources.append(source | {"helm": helm} if helm else source)
    return sources


def _overrides(group: Sequence[App]) -> list[Json]:
    lists: Mapping[str, list[Json]] = {a.cluster: a.spec.get("overrides") or [] for a in group}
    folded = []
    for index in range(max(map(len, lists.values()))):
        having = [(name, each[index]) for name, each in lists.items() if index < len(each)]
        for same in group_by(having, lambda pair: pair[1]):
            chosen = {"clusters": {"names": [name for name, _ in same]}}
            folded.append((chosen if len(same) < len(lists) else {}) | same[0][1])
    return folded
