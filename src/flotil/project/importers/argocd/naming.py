"""Name the bundles, so that the Applications of one app on many clusters become one Bundle."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from flotil.project.importers.argocd.application import Translated
from flotil.project.importers.argocd.model import Node
from flotil.project.importers.argocd.templates import normalize


def assign_names(apps: Sequence[Translated]) -> None:
    """Prefer a name without the cluster's, then that of a set with one app on each cluster."""
    members: dict[Node | None, list[Translated]] = defaultdict(list)
    for app in apps:
        members[app.node.owner].append(app)
    wanted: dict[Translated, str] = {}
    for owner, group in members.items():
        is_one_app = len({each.cluster for each in group}) == len(group) > 1
        is_one_app = is_one_app and len({_content(each) for each in group}) == 1
        is_one_app = is_one_app and len({_short_name(each) for each in group}) > 1
        for app in group:
            wanted[app] = normalize(owner.name) if owner and is_one_app else _short_name(app)
    uses = Counter(wanted.values())
    for app in apps:
        app.name = wanted[app] if uses[wanted[app]] > 1 else normalize(app.node.name)
    for more in (lambda n: n.name, lambda n: f"{n.namespace}-{n.name}"):
        places = Counter((app.name, app.cluster) for app in apps)
        for app in (each for each in apps if places[each.name, each.cluster] > 1):
            app.name = normalize(more(app.node))


def _short_name(app: Translated) -> str:
    name = normalize(app.node.name)
    for cluster in (app.cluster, "in-cluster"):
        short = re.sub(rf"(^|[-.]){re.escape(normalize(cluster))}($|[-.])", r"\1", name, count=1)
        if short != name and normalize(short):
            return normalize(short)
    return name


def _content(app: Translated) -> tuple[str, ...]:
    """Name its charts and other tools. Versions and folders may differ by cluster."""
    found = []
    for source in (app.spec or {}).get("sources", ()):
        chart = source.get("helm", {}).get("chart")
        found.append(str(chart) if chart else "kustomize" if "kustomize" in source else "path")
    return tuple(found)
