"""What a reader is given, and what it returns for the writer to turn into a project.

A reader is `async def read(request: ImportRequest) -> Imported`. It writes no file outside a
temporary folder, and changes no cluster. It raises an InputError, with a file and line, only if
its input cannot be read at all; a problem with one app is a `Finding`.
"""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from pathlib import Path

from flotil.errors import InputError, Suggestion
from flotil.kube import Config, load_config
from flotil.manifests import Json, Origin
from flotil.sources.model import SourceAccess


@dataclass(frozen=True, kw_only=True)
class ImportRequest:
    """Says what to read. A reader refuses an option that it cannot honour."""

    path: Path | None = None
    """The repository, folder or file, as the user gave it. Without one, a cluster is read."""
    contexts: tuple[str, ...] = ()
    kubeconfig: Path | None = None
    namespace: str | None = None
    environments: tuple[str, ...] = ()
    """Narrows the import to these helmfile environments, or folders of Flux clusters."""
    repos: Mapping[str, Path] = field(default_factory=dict)
    """Local checkouts of Git repositories, by their URLs."""
    clusters: Mapping[str, str] = field(default_factory=dict)
    """The context of each cluster or environment, by its name. The writer applies these."""
    offline: bool = False
    """Whether to fetch no chart or repository."""

    @property
    def access(self) -> SourceAccess:
        return SourceAccess(hosts=() if self.offline else None)

    def refuse(self, tool: str, *options: str) -> None:
        """Raise InputError if one of these fields is set."""
        for option in options:
            if getattr(self, option):
                flag = f"--{option.removesuffix('s')}"
                remedy = Suggestion(f"Leave out {flag}.")
                raise InputError(f"an import from {tool} takes no {option}", remedy=remedy)

    def configs(self) -> list[Config]:
        """Load the contexts that were named, or else the current one."""
        return [load_config(self.kubeconfig, name) for name in self.contexts or (None,)]


@dataclass(frozen=True)
class ImportedCluster:
    """A cluster or environment. Several, or one with labels or variables, give a Fleet file."""

    name: str
    context: str | None = None
    """Its kubeconfig context, if known. In a fleet, the report asks for an unknown one."""
    labels: Mapping[str, str] = field(default_factory=dict)
    vars: Mapping[str, str] = field(default_factory=dict)
    """The writer moves those that look secret to a Secret, as it does a Bundle's `vars`."""

    def command(self, program: str, *arguments: str) -> str:
        """Spell a shell command of kubectl, flux or helm that acts on this cluster.

        If the context is unknown, the command names the cluster as the Fleet file does. Without
        a Fleet file, the writer drops that flag, so that the current context is used.
        """
        flag = "--kube-context" if program == "helm" else "--context"
        return shlex.join([program, f"{flag}={self.context or self.name}", *arguments])


@dataclass(frozen=True)
class NewFile:
    """Stands where a spec takes a path, for a file or folder that the writer creates.

    It goes beside the Bundle file. A Secret's values must not be in it, unless encrypted.
    """

    name: str
    content: bytes | Mapping[str, bytes] = field(repr=False)
    """A file's bytes, or a folder's files by their relative paths."""


@dataclass(frozen=True, kw_only=True)
class App:
    """One release, Kustomization or Application on one cluster.

    Apps of the same name on different clusters become one Bundle. A name must be a valid bundle
    name, and unique on its cluster.
    """

    name: str
    cluster: str
    """The name of one of `Imported.clusters`."""
    spec: Json = field(repr=False)
    """A Bundle's spec for this cluster alone, spelt as in a file, without any `clusters`.

    Where it takes a local path, give a `Path` to the user's own file, or a `NewFile`. The writer
    makes paths relative, moves `helm.values` to files, and turns the secret ones among them into
    a `valuesFrom`. Only `rollout` may name clusters, and it must be the same on each.
    """
    origin: Origin
    """Where it was declared. For a cluster's object, the file is `Kind/namespace/name`."""
    group: str = "apps"
    """The folder of the project that its Bundle goes to."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    """Values that the reader knows to be secret, such as the contents of a release's Secrets."""
    rendered: Sequence[Json] | None = field(default=None, repr=False)
    """Its objects, if the reader has them. The writer finds secrets by where values end up."""
    literal_values: bool = False
    """Whether a `${` in `helm.values` is plain text, and not one of the Bundle's variables."""


class Severity(Enum):
    NOTE = "note"
    """The app comes over whole, and there is something to know."""
    PARTIAL = "partial"
    """A setting has no counterpart, so the app comes over in part."""
    SKIPPED = "skipped"
    """The app is not imported on this cluster. There is no `App` for it there."""


@dataclass(frozen=True)
class Finding:
    """A setting that the project does not carry as it was. Its text quotes no secret."""

    origin: Origin
    setting: str
    """The field, such as `spec.install.remediation`."""
    problem: str
    remedy: str
    app: str = ""
    """The app that it concerns, or nothing for the whole import."""
    severity: Severity = Severity.PARTIAL
    cluster: str = ""
    """The cluster that it concerns, if only one. Equal findings are reported once."""


class Phase(IntEnum):
    """When a step is run. The writer adds the flotil commands that come between the phases."""

    PREPARE = 1
    """Before `flotil diff --adopt`, such as creating a Secret. It must be harmless."""
    STOP = 2
    """After the diff and before `flotil apply --adopt`: the old tool stops writing."""
    RETIRE = 3
    """After the apply: the old tool forgets the apps, and deletes none of their objects."""


@dataclass(frozen=True)
class Step:
    """Something to do by hand. Steps of a phase with the same text are merged, in order."""

    phase: Phase
    text: str
    commands: tuple[str, ...] = ()
    """Lines for a POSIX shell, run as printed from the folder of the import."""
    app: str = ""
    """If the writer has to leave this app out, it leaves the step out too."""
    cluster: str = ""


@dataclass(frozen=True, kw_only=True)
class NeededSecret:
    """A Secret that the project reads, whose values the reader found in the clear.

    The writer puts none of it on disk, and adds the step that pipes it to the cluster.
    """

    cluster: str
    namespace: str
    name: str
    data: Mapping[str, str] = field(repr=False)
    paths: tuple[str, ...] = ()
    """The values that it holds, if its keys do not say."""


@dataclass(kw_only=True)
class Imported:
    """All that a reader found."""

    name: str = ""
    """How the project's name starts, if not with that of the folder that is written."""
    clusters: list[ImportedCluster] = field(default_factory=list)
    apps: list[App] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    steps_without: Callable[[Set[tuple[str, str]]], Iterable[Step]] | None = None
    """Gives the steps if the writer leaves these (cluster, app) out, where others' depend on it."""
    secrets: list[NeededSecret] = field(default_factory=list)
