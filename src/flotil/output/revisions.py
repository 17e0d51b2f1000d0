"""Format the revisions of a bundle and its sources."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC

from flotil.engine import BundleStatus, PastRun, Plan, Result, UnfinishedApply
from flotil.output.text import Line
from flotil.sources.model import SourceRevision


def commit_text(commit: str, dirty: bool) -> str:
    return commit[:7] + "-dirty" * bool(commit and dirty)


def revision_text(revision: str, commit: str, dirty: bool) -> str:
    """Name a revision with its commit. The name itself is never shortened."""
    return f"{revision} (commit {commit_text(commit, dirty)})" if revision and commit else revision


def revision_names(found: Iterable[Plan | Result | BundleStatus | None]) -> str:
    """Name the revisions that several clusters have, or count them if there are many."""
    names: dict[str, str] = {}
    # A cluster without changes has not looked its commit up.
    for each in sorted(filter(None, found), key=lambda each: bool(each.commit)):
        if each.revision:
            names[each.revision] = revision_text(each.revision, each.commit, each.dirty)
    if len(names) > 3:
        return f"{len(names)} different, as the clusters' renders differ"
    return ", ".join(names.values())


def state_lines(status: BundleStatus) -> Iterator[Line]:
    """Say what the objects do not: a failure and its cause, a rollback, or an upgrade to come."""
    failure, unfinished = status.last_failure, status.unfinished
    if unfinished:
        yield Line(unfinished_text(unfinished), "red", prose=True)
    if failure:
        name = revision_text(failure.revision, failure.commit, failure.dirty)
        subject = f"A run of revision {name}" if name else "A run"
        if unfinished and unfinished.state == "failed" and unfinished.revision == failure.revision:
            subject = "It"
        more = f" (and {len(failure.errors) - 1} more)" if len(failure.errors) > 1 else ""
        cause = f": {failure.errors[0]}{more}" if failure.errors else "."
        yield Line(f"{subject} failed {_when(failure)}{cause}", "red", prose=True)
    if back := status.rolled_back:
        why = f": {back.message}" if back.message else "."
        text = f"It was rolled back to revision {back.revision} {_when(back)}{why}"
        yield Line(text, "yellow", prose=True)
    if status.pending_revision:
        text = f"An upgrade to revision {status.pending_revision} is pending."
        yield Line(text, "yellow", prose=True)
    if status.suspended:
        yield Line("It is suspended by spec.suspend, so nothing is changed.", "yellow", prose=True)


def _when(run: PastRun) -> str:
    by = f" ({run.user})" if run.user else ""
    return f"at {run.time.astimezone(UTC):%Y-%m-%d %H:%M} UTC{by}"


def revision_lines(revision: str, sources: Iterable[SourceRevision]) -> Iterator[Line]:
    if revision:
        yield Line(f"Revision {revision}", "dim")
    for source in dict.fromkeys(sources):
        yield Line(f"Source {source_text(source)}", "dim")


def unfinished_text(apply: UnfinishedApply) -> str:
    """Describe an unfinished apply. Its sources are left out, so that they do not look deployed."""
    name = revision_text(apply.revision, apply.commit, apply.dirty)
    subject = f"The apply of revision {name}" if name else "The last apply"
    if apply.state == "running":
        return f"{subject} is still running, or was killed."
    ending = "failed" if apply.state == "failed" else "was interrupted"
    extent = "after writing every object" if apply.applied else "before writing every object"
    causes = f": {'; '.join(apply.errors)}" if apply.errors else ""
    return f"{subject} {ending} {extent}{causes}."


def source_text(source: SourceRevision) -> str:
    return f"{source.source} at {source.revision}"


def version_of(sources: Iterable[SourceRevision]) -> str:
    """Return the charts' versions or else the tags or commits, as far as the sources have any."""
    charts, others = [], []
    for each in sources:
        if found := re.fullmatch(r"(.+)@sha\d+:\w+", each.revision):
            charts.append(found[1])
        elif re.fullmatch("[0-9a-f]{40,64}", each.revision):
            tag = re.search(r"[( ]tag (\S+)\)\Z", each.source)
            others.append(tag[1] if tag else each.revision[:7])
        elif each.source.startswith("oci://"):
            tag = re.search(r"/[^/@]+:([\w.-]+)\Z", each.source)
            others.append(tag[1] if tag and tag[1] != "latest" else each.revision[:14])
    return ", ".join(dict.fromkeys(charts or others))
