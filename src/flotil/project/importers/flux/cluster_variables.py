"""Move the variables that differ among clusters to the Fleet, so that their Bundles are one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from flotil.manifests import dig
from flotil.project.importers.model import App, ImportedCluster


def move_to_clusters(
    apps: Sequence[App],
    clusters: Sequence[ImportedCluster],
    mentions: Mapping[tuple[str, str], set[str] | None],
) -> list[ImportedCluster]:
    """`mentions` has the variables in each app's files by cluster and name, or None if unknown.

    A cluster's variable reaches every Bundle, so all that mention it must set it alike.
    """
    moved: dict[str, dict[str, str]] = {each.name: {} for each in clusters}
    for name in sorted({name for app in apps for name in app.spec.get("vars", ())}):
        by_app: dict[str, set[str | None]] = {}
        by_cluster: dict[str, set[str | None]] = {}
        for app in apps:
            value, mentioned = dig(app.spec, "vars", name), mentions[app.cluster, app.name]
            if value is not None or mentioned is None or name in mentioned:
                by_app.setdefault(app.name, set()).add(value)
                by_cluster.setdefault(app.cluster, set()).add(value)
        if all(len(each) == 1 for each in by_app.values()) or any(
            len(each) > 1 or "$" in str(*each) for each in by_cluster.values()
        ):
            continue
        for app in (each for each in apps if name in each.spec.get("vars", ())):
            moved[app.cluster][name] = app.spec["vars"].pop(name)
    return [replace(each, vars=moved[each.name]) for each in clusters]
