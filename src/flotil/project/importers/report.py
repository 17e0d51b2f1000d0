"""The result of an import, the steps that follow it, and both as text."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from flotil.manifests import Json
from flotil.project.importers.model import (
    Finding,
    ImportedCluster,
    ImportRequest,
    NeededSecret,
    Phase,
    Severity,
    Step,
)
from flotil.project.importers.source_folding import group_by
from flotil.project.importers.writer import FLEET_FILE
from flotil.sources.content import printable
from flotil.util.text import join_first

_HEADINGS = {
    Severity.SKIPPED: "Not imported",
    Severity.PARTIAL: "Settings that were not carried over",
    Severity.NOTE: "Notes",
}
_NAMES_SHOWN = 6


@dataclass(frozen=True)
class ImportedApp:
    """How one app came over. It is `partial` too if only some of its clusters did."""

    name: str
    outcome: Literal["whole", "partial", "skipped"]
    clusters: tuple[str, ...]
    files: tuple[str, ...]
    """Its Bundle files, from the project's folder."""


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    """What an import wrote, what it could not carry over, and what to do next."""

    tool: str
    out: Path
    files: tuple[str, ...]
    clusters: tuple[ImportedCluster, ...]
    apps: tuple[ImportedApp, ...]
    findings: tuple[Finding, ...]
    steps: tuple[Step, ...]
    secrets: tuple[NeededSecret, ...] = field(repr=False)
    """The Secrets that the project reads and the user must create. They hold the values."""

    @property
    def counts(self) -> dict[str, int]:
        outcomes = [app.outcome for app in self.apps]
        return {outcome: outcomes.count(outcome) for outcome in ("whole", "partial", "skipped")}

    def secret_manifests(self, cluster: str) -> list[Json]:
        """Return the Secrets for one cluster, with their values in the clear."""
        return [
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": each.name}
                | ({"namespace": each.namespace} if each.namespace else {}),
                "stringData": dict(each.data),
            }
            for each in self.secrets
            if each.cluster == cluster
        ]

    def report(self) -> str:
        """Return the report, as Markdown that reads well on a terminal."""
        return "".join(f"{printable(line)}\n" for line in self._lines())

    def _lines(self) -> Iterator[str]:
        whole, partial, skipped = self.counts.values()
        yield from (f"# Import from {self.tool}", "")
        yield f"Apps: {whole} whole, {partial} in part, {skipped} not imported."
        yield ""
        for app in self.apps:
            state = {"partial": "in part", "skipped": "not imported"}.get(app.outcome, "whole")
            yield f"- {app.name}: {', '.join([state, *app.files])}"
        for severity, heading in _HEADINGS.items():
            if found := [each for each in self.findings if each.severity is severity]:
                yield from ("", f"## {heading}", "")
                for same in group_by(found, lambda each: replace(each, app="", cluster="")):
                    yield from self._finding_lines(same)
        if self.steps:
            yield from ("", "## Steps")
        for number, step in enumerate(self.steps, 1):
            yield from ("", f"{number}. {step.text}")
            if step.commands:
                yield from ("", *(f"       {command}" for command in step.commands))

    def _finding_lines(self, same: Sequence[Finding]) -> Iterator[str]:
        first = same[0]
        apps = list(dict.fromkeys(each.app for each in same if each.app))
        clusters = list(dict.fromkeys(each.cluster for each in same))
        about = [join_first(apps, _NAMES_SHOWN)] if apps else []
        if all(clusters) and len(clusters) < len(self.clusters):
            about.append(f"on {join_first(clusters, _NAMES_SHOWN)}")
        place = ": ".join(filter(None, (str(first.origin), first.setting)))
        whose = f" ({' '.join(about)})" if about else ""
        yield f"- {place}{whose}: {first.problem}"
        if first.remedy:
            yield f"  {first.remedy}"


def secrets_digest(secrets: Sequence[NeededSecret], cluster: str) -> str:
    """Identify which values a cluster's Secrets hold, without depending on the values."""
    own = (each for each in secrets if each.cluster == cluster)
    layout = sorted((s.namespace, s.name, sorted(s.data), sorted(s.paths)) for s in own)
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:12]


def all_steps(
    tool: str,
    request: ImportRequest,
    out: Path,
    clusters: Sequence[ImportedCluster],
    has_fleet: bool,
    steps: Sequence[Step],
    secrets: Sequence[NeededSecret],
) -> list[Step]:
    """Put flotil's own steps between the reader's. `clusters` are as the reader gave them."""
    contexts = {each.name: request.clusters.get(each.name, each.context) for each in clusters}
    config = [f"--kubeconfig={request.kubeconfig}"] if request.kubeconfig else []
    only = None if has_fleet else contexts[clusters[0].name]
    target = shlex.join(["-p", str(out), *config, *([f"--context={only}"] if only else [])])

    # A command names the context that the user gave, or none for the current one.
    flags = {
        f" {shlex.quote(f'{flag}={each.context or each.name}')}": "".join(
            f" {shlex.quote(word)}" for word in [*config, *[f"{flag}={context}"] * bool(context)]
        )
        for each in clusters
        for context in [contexts[each.name] or (each.name if has_fleet else "")]
        for flag in ("--context", "--kube-context")
    }
    any_flag = re.compile(f"(?:{'|'.join(map(re.escape, flags))})(?= |$)")

    def retarget(command: str) -> str:
        return any_flag.sub(lambda found: flags[found[0]], command)

    def of(phase: Phase) -> list[Step]:
        groups = group_by((s for s in steps if s.phase is phase), lambda step: step.text)
        return [
            Step(phase, same[0].text, tuple(retarget(c) for step in same for c in step.commands))
            for same in groups
        ]

    first = []
    if has_fleet and (unknown := [name for name, context in contexts.items() if not context]):
        text = (
            f"{FLEET_FILE} and these steps take {join_first(unknown, _NAMES_SHOWN)} for the names "
            "of kubeconfig contexts. Correct them, or import again with --cluster NAME=CONTEXT."
        )
        first.append(Step(Phase.PREPARE, text))
    again = ["flotil", "import", tool, *_arguments(request)]
    pipes = [
        shlex.join([*again, f"--print-secrets={each.name}"])
        + f" --expect={secrets_digest(secrets, each.name)} | "
        + retarget(each.command("kubectl", "apply", "--server-side", "-f", "-"))
        for each in clusters
        if any(secret.cluster == each.name for secret in secrets)
    ]
    text = (
        "Create the Secrets that the project reads. Their values pass only through the pipe. "
        "The project has no copy of them, so back them up."
    )
    preview = "Preview. Go on only if it changes nothing but the old tool's labels and annotations."
    return [
        *first,
        *([Step(Phase.PREPARE, text, tuple(pipes))] if pipes else []),
        *of(Phase.PREPARE),
        Step(Phase.PREPARE, preview, (f"flotil diff {target} --adopt --no-hooks",)),
        *of(Phase.STOP),
        Step(
            Phase.STOP,
            "Adopt the objects. This runs no hook. Go on only if it succeeds.",
            (f"flotil apply {target} --adopt --no-hooks",),
        ),
        *of(Phase.RETIRE),
        Step(Phase.RETIRE, "Check that nothing is left to change.", (f"flotil diff {target}",)),
    ]


def _arguments(request: ImportRequest) -> Iterator[str]:
    """Spell the request as the command's arguments."""
    if request.path:
        yield str(request.path)
    yield from (f"--context={name}" for name in request.contexts)
    yield from (f"--environment={name}" for name in request.environments)
    yield from (f"--cluster={name}={context}" for name, context in request.clusters.items())
    for url, folder in request.repos.items():  # An address names the same without its login.
        yield f"--repo={re.sub(r'(?<=://).*@', '', url)}={folder}"
    if request.kubeconfig:
        yield f"--kubeconfig={request.kubeconfig}"
    if request.namespace:
        yield f"--namespace={request.namespace}"
    if request.offline:
        yield "--offline"
