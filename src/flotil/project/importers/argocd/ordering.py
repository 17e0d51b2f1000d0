"""Translate the order among Applications: sync waves, and an ApplicationSet's progressive sync."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from flotil.manifests import Json, dig
from flotil.project.importers.argocd.application import Translated
from flotil.project.importers.argocd.generators import selects
from flotil.project.importers.argocd.model import Node, text_map
from flotil.project.importers.fields import Fields
from flotil.project.importers.source_folding import group_by

_WAVE = "argocd.argoproj.io/sync-wave"


def steps_of(owner: Node) -> list[Fields]:
    strategy = owner.spec.section("strategy")
    steps = strategy.section("rollingSync").sections("steps")
    return steps if strategy.text("type") == "RollingSync" else []


def check_step(step: Fields) -> None:
    selects(step, {})
    _limit(step, 1)


def apply_order(apps: Sequence[Translated]) -> None:
    """Order on one cluster becomes `dependsOn`, and order among clusters becomes stages."""
    ranks: dict[Node, dict[Translated, int]] = defaultdict(dict)
    for app in apps:
        line = [app.node, *app.node.ancestors()]
        for child, parent in pairwise(line):
            ranks[parent][app] = _step(child, parent) if child.owner else _wave(child)
    before: dict[Translated, set[str]] = {app: set() for app in apps}
    for parent, ranked in ranks.items():
        by_cluster: dict[str, dict[int, list[Translated]]] = defaultdict(lambda: defaultdict(list))
        for app, rank in ranked.items():
            by_cluster[app.cluster][rank].append(app)
        for waves in by_cluster.values():
            ordered = [waves[rank] for rank in sorted(waves)]
            for earlier, later in pairwise(ordered):
                for app in later:
                    before[app] |= {e.name for e in earlier if not (e.spec or {}).get("suspend")}
        if own := {app: rank for app, rank in ranked.items() if app.node.owner is parent}:
            _add_stages(parent, own, apps)
    for app, names in before.items():
        if app.spec and names:
            app.spec["dependsOn"] = [{"name": name} for name in sorted(names)]


def _wave(node: Node) -> int:
    text = str(dig(node.metadata.value, "annotations", _WAVE))
    return int(text) if re.fullmatch(r"[-+]?[0-9]{1,18}", text) else 0


def _step(app: Node, owner: Node) -> int:
    """An Application that no step selects comes last."""
    steps, labels = steps_of(owner), text_map(app.metadata, "labels")
    return next((at for at, step in enumerate(steps) if selects(step, labels)), len(steps))


def _add_stages(owner: Node, ranked: dict[Translated, int], apps: Sequence[Translated]) -> None:
    if not (steps := steps_of(owner)):
        return
    for name in dict.fromkeys(app.name for app in ranked):
        bundle = [app for app in apps if app.name == name]
        stages = []
        for rank in sorted({ranked.get(app, len(steps)) for app in bundle}):
            clusters = sorted(app.cluster for app in bundle if ranked.get(app, len(steps)) == rank)
            size = sum(each == rank for each in ranked.values())
            # Argo CD leaves an Application that no step selects to be synced by hand.
            limit = _limit(steps[rank], size) if rank < len(steps) else {"approval": True}
            stages.append({"name": f"step-{rank + 1}", "clusters": {"names": clusters}, **limit})
        specs = [app.spec for app in bundle if app.spec]
        if len(stages) > 1 and len(list(group_by(specs, _common_fields))) > 1:
            problem = "Its clusters differ in more than sources, so each kind gets its own Bundle."
            remedy = "Stages do not order Bundles. Apply them in turn with --only, or merge them."
            for app in bundle:
                app.findings.partial(owner.spec, "strategy", problem, remedy)
            stages = [{**stage, "optional": True} for stage in stages]
        for spec in specs if len(bundle) > 1 or "approval" in stages[0] else ():
            spec["rollout"] = {"stages": stages}
    for app, rank in ranked.items():
        earlier = (each for each, other in ranked.items() if other < rank)
        if any(each.name != app.name and each.cluster != app.cluster for each in earlier):
            problem = "It also waits for other apps on other clusters, and a Bundle does not."
            app.findings.partial(owner.spec, "strategy", problem, "Apply those first, with --only.")


def _common_fields(spec: Json) -> Json:
    return {k: v for k, v in spec.items() if k not in ("sources", "overrides", "createNamespace")}


def _limit(step: Fields, size: int) -> Json:
    """A percentage is rounded down, but not to none. With none, Argo CD waits for a person."""
    given = step.take("maxUpdate", object)
    if given is None:
        return {}
    if not (found := re.fullmatch("([0-9]{1,9})(%?)", str(given))):
        raise step.error("maxUpdate", "must be a number or a percentage")
    if not (count := int(found[1])):
        return {"approval": True}
    count = max(1, count * size // 100) if found[2] else count
    return {"maxParallel": count} if count < size else {}
