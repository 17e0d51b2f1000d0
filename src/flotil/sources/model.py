"""The types that describe the run and the cluster to a source, and the result of loading it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from flotil.kube import Client, Config
from flotil.manifests import Manifest, ObjectRef
from flotil.sources.sharing import SharedAnswers


@dataclass(frozen=True, kw_only=True)
class SourceAccess:
    """Limits what sources may reach. The default suits a user who runs flotil for themselves."""

    local: bool = True
    """Whether local files, the environment, and Git, Helm, Docker and SOPS settings are used."""
    hosts: tuple[str, ...] | None = None
    """The remote hosts that are allowed, as HOST, HOST:PORT or *.DOMAIN. None allows all."""
    keeps_renders: bool = False
    """Whether a chart's render may be kept on disk for later runs, if it can hold no secret."""
    shared: SharedAnswers = field(default_factory=SharedAnswers, repr=False, compare=False)
    """The hosts' answers, which the loaders that have this access share within a tenant."""


@dataclass(frozen=True)
class ConfigReader:
    """A client and the namespace from which to read a Bundle's ConfigMaps and Secrets."""

    client: Client
    namespace: str
    for_keys: "ConfigReader | None" = None
    """Reads the SOPS keys in this one's place, if other rules apply to them."""


@dataclass(frozen=True, kw_only=True)
class InstallState:
    """What a bundle's inventory says of its earlier applies to one cluster."""

    origins: Mapping[ObjectRef, str] = field(default_factory=dict)
    """The listed objects, each with the place where it was last declared."""


class ReleaseId(NamedTuple):
    """Names a Helm release. The charts of one bundle may share a release name."""

    namespace: str
    name: str
    chart: str
    label: str
    """The start of its objects' origins. It may change between runs, so it is not in the key."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}/{self.chart}"


class ReleaseState(NamedTuple):
    """What templates see as `.Release.Revision` and `.Release.IsUpgrade`."""

    revision: int = 1
    upgrade: bool = False


@dataclass(frozen=True, kw_only=True)
class GeneratedRecord:
    """The random values that one chart generated for one cluster. Store it only in a Secret."""

    inputs: str = field(repr=False)
    """A hash of the chart, its values, its release name and its namespace."""
    values: dict[str, Any] = field(repr=False)
    """Each field's value, under a key that names the object and the field."""
    looked_up: dict[str, str] = field(default_factory=dict, repr=False)
    """With `lookup`, these hash the Secrets' other entries, on which `values` may depend."""


@dataclass(frozen=True, kw_only=True)
class RenderTarget:
    """The cluster to render for. `client` and `config` are None when there is no cluster."""

    bundle: str
    namespace: str | None
    cluster: str = ""
    cluster_namespace: str = ""
    """The namespace of the cluster's registration on a hub."""
    cluster_type: str = ""
    """The kind of registry that has the cluster."""
    labels: Mapping[str, str] = field(default_factory=dict)
    vars: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The variables that override the Bundle's: the cluster's own, and then those of --var."""
    run_vars: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Those of `vars` that the run gives to every cluster, and that so count for the revision."""
    client: Client | None = None
    config: Config | None = None
    substitute: Callable[[Any, str], Any] | None = field(default=None, repr=False, compare=False)
    """Replaces variables in parsed values, given their origin. None if substitution is off."""
    release: Callable[[ReleaseId, str], Awaitable[ReleaseState]] | None = field(
        default=None, compare=False
    )
    """Says how to render a release. Without it, each is a first install.

    If the chart can tell an install from an upgrade, it is also given a hash of chart and values.
    """
    installed: Callable[[], Awaitable[InstallState]] | None = field(default=None, compare=False)
    """Reads the bundle's inventory. Only a source that depends on its objects calls it."""
    definitions: Callable[[], Awaitable[list[Manifest]]] | None = field(default=None, compare=False)
    """Loads the CRDs of the bundle's other sources, whose kinds a chart finds served."""
    generated: Callable[[], Awaitable[Sequence[GeneratedRecord] | None]] | None = field(
        default=None, compare=False
    )
    """Reads what the last apply stored. It returns None if the account may not use Secrets."""
    preflight: bool = False
    """Whether this render is only a check, made before the cluster is contacted."""
    trial: bool = False
    """With `preflight`, render even a chart whose values all clusters share."""


@dataclass(frozen=True, slots=True)
class SourceRevision:
    """The exact revision of one source. Neither field holds a credential."""

    source: str
    revision: str


@dataclass(frozen=True)
class TextSubstitution:
    """Rewrites a file's text before it is parsed. Equal keys mean equal results."""

    key: object = field(repr=False)
    expand: Callable[[bytes, str], bytes] = field(compare=False)
    """Takes a file's content and its name."""


@dataclass(frozen=True)
class EmptyInput:
    """A source, or a part of one, that produced nothing and is not marked `optional`.

    This is harmless unless it would make a run prune, in which case the run is refused.
    """

    problem: str
    remedy: str
    origins: str = ""
    """A regular expression that matches the file names of the objects it could have produced.

    If it is empty, those are the objects of any file that produces none now.
    """

    @classmethod
    def whole(cls, problem: str) -> Self:
        """Describe a source that produced no objects at all."""
        return cls(
            problem,
            "Check that the source is complete. If it is meant to give nothing, leave it out, or "
            "set `optional: true` on it in the Bundle file.",
        )


@dataclass(frozen=True, kw_only=True)
class Omissions:
    """Why an object can be missing from the manifests although nobody removed it."""

    withheld: frozenset[ObjectRef] = frozenset()
    """Objects that a chart renders only until it is installed, with namespaces defaulted."""
    empty: tuple[EmptyInput, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """The objects of the loaded sources. Clusters may share a result, so it must not be changed."""

    manifests: list[Manifest] = field(repr=False)
    revisions: tuple[SourceRevision, ...] = ()
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    """Values that were decrypted or read from a Secret, to be masked wherever they turn up."""
    warnings: tuple[str, ...] = ()
    sensitive: frozenset[int] = field(default=frozenset(), repr=False)
    """The id() of each manifest that may hold some of `secrets`."""
    templated: frozenset[int] = field(default=frozenset(), repr=False)
    """The id() of each manifest that a chart made, in which no variable is replaced."""
    withheld: tuple[Manifest, ...] = field(default=(), repr=False)
    """Objects that a chart leaves out only because it is already installed."""
    empty: tuple[EmptyInput, ...] = ()
    generated: tuple[GeneratedRecord, ...] = ()
    """What the apply must store, so that later renders give the same objects."""
    single_use: bool = False
    """Whether it is valid for this load only, as after a `lookup`, and so must not be cached."""
