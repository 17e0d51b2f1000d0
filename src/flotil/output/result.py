"""Format a run's result: the objects that were kept and why, the totals, and the exports."""

from collections.abc import Iterator, Mapping
from typing import Any

from flotil.engine import (
    Action,
    Actuation,
    MassDeleteError,
    OwnershipError,
    PlanChangedError,
    Result,
)
from flotil.manifests import dump_yaml
from flotil.output.revisions import revision_lines, revision_names
from flotil.output.text import Line, bundle_title, ref_on_cluster

_REFUSALS = (MassDeleteError, OwnershipError, PlanChangedError)


def result_lines(result: Result) -> Iterator[Line]:
    for status in result.objects:
        if status.action is Action.KEEP:
            subject = ref_on_cluster(status.ref, status.cluster)
            yield Line(f"{subject} kept: {status.message}", "cyan", prose=True)
    yield from revision_lines(revision_names([result]), ())
    title = bundle_title(result.cluster, result.namespace, result.bundle)
    if result.ok:
        yield Line(f"{title}: {result.stats} ({result.seconds:.1f}s)", "bold")
    elif was_refused(result):
        yield Line(f"{title}: refused, and no object was changed", "bold")
    elif all(status.actuation is Actuation.PENDING for status in result.objects):
        yield Line(f"{title} failed", "bold")
    else:
        yield Line(f"{title} failed: {result.stats}", "bold")


def export_lines(exports: Mapping[str, Any]) -> Iterator[Line]:
    """Format exports as YAML. Text ends up in CI logs, so pass a result's `masked_exports`."""
    if exports:
        text = dump_yaml([{"exports": dict(exports)}]).removesuffix("\n...\n")
        yield from map(Line, text.removesuffix("\n").split("\n"))


def was_refused(result: Result) -> bool:
    """Say whether nothing was written. After a timeout, a pending write may have succeeded."""
    refusals = all(isinstance(error, _REFUSALS) for error in result.errors)
    return refusals and not result.select(actuation=Actuation.SUCCEEDED)
