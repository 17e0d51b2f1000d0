"""Format where a rollback goes, and what one restored."""

from collections.abc import Iterable, Iterator, Mapping

from flotil.engine import Plan, Rollback
from flotil.output.text import Line, describe_clusters


def target_lines(plans: Iterable[Plan]) -> Iterator[Line]:
    """Say of each bundle which revision its clusters leave, and which they return to."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for plan in plans:
        if back := plan.rollback:
            groups.setdefault((plan.bundle, back.undone, back.target), []).append(plan.cluster)
    for (bundle, undone, target), names in groups.items():
        source = f" from revision {undone}" if undone else ""
        text = f"{describe_clusters(names)}: bundle {bundle} goes back{source} to {target}"
        yield Line(text, "bold", prose=True)


def rollback_lines(rollbacks: Mapping[str, Rollback], prefix: str = "") -> Iterator[Line]:
    """Say what was restored on each cluster, or why nothing was."""
    groups: dict[tuple[str, bool], list[str]] = {}
    for name, each in rollbacks.items():
        groups.setdefault((str(each), each.ok), []).append(name)
    for (text, ok), names in groups.items():
        line = f"{prefix}{describe_clusters(names)}: {text}"
        yield Line(line, "cyan" if ok else "yellow", prose=True)
