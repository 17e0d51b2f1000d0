"""How `apply` or `destroy` ended: what was left in place and why, then the totals."""

from collections.abc import Iterator

from flotil.cli.terminal import Line
from flotil.cli.views.wording import bundle_title
from flotil.engine.changes import Action
from flotil.engine.errors import MassDeleteError, OwnershipError
from flotil.engine.result import Actuation, Result


def result_lines(result: Result) -> Iterator[Line]:
    for status in result.objects:
        if status.action is Action.KEEP:
            yield Line(f"{status.ref} kept: {status.message}", "cyan", prose=True)
    title = bundle_title(result.cluster, result.namespace, result.bundle)
    if result.ok:
        yield Line(f"{title}: {result.stats} ({result.seconds:.1f}s)", "bold")
    elif _was_refused(result):
        yield Line(f"{title}: refused, and no object was changed", "bold")
    elif all(status.actuation is Actuation.PENDING for status in result.objects):
        yield Line(f"{title} failed", "bold")
    else:
        yield Line(f"{title} failed: {result.stats}", "bold")


def _was_refused(result: Result) -> bool:
    """After other errors, such as a timeout, a write that looks pending may have gone through."""
    refusals = all(isinstance(error, MassDeleteError | OwnershipError) for error in result.errors)
    return refusals and not result.select(actuation=Actuation.SUCCEEDED)
