"""How `apply` or `destroy` ended: what was left in place and why, then the totals."""

from collections.abc import Iterator

from flotil.cli.terminal import Line
from flotil.cli.views.wording import bundle_title
from flotil.engine.changes import Action
from flotil.engine.result import Actuation, Result


def result_lines(result: Result) -> Iterator[Line]:
    for status in result.objects:
        if status.action is Action.KEEP:
            yield Line(f"{status.ref} kept: {status.message}", "cyan", prose=True)
    title = bundle_title(result.cluster, result.namespace, result.bundle)
    if result.ok:
        yield Line(f"{title}: {result.stats} ({result.seconds:.1f}s)", "bold")
    elif all(status.actuation is Actuation.PENDING for status in result.objects):
        yield Line(f"{title} failed: no object was changed", "bold")
    else:
        yield Line(f"{title} failed: {result.stats}", "bold")
