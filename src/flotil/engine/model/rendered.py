"""The output of rendering, which is the input of planning."""

from dataclasses import dataclass, field

from flotil.manifests import Manifest
from flotil.sources.model import GeneratedRecord, Omissions, ReleaseId, ReleaseState, SourceRevision


@dataclass(frozen=True, kw_only=True)
class Release:
    """A Helm release as it was rendered."""

    id: ReleaseId
    state: ReleaseState
    is_new: bool
    """Whether the render is for a new install or upgrade, and not a repetition of the last."""
    is_adopted: bool
    """Whether another tool or bundle installed it."""
    digest: str = field(repr=False)
    """A digest of its content."""
    is_private: bool
    """Whether the digest may cover a secret value, and so may be stored only in a Secret."""
    inputs: dict[str, str] = field(default_factory=dict, repr=False)
    """Its entry for `HookStore.inputs`, if it needs one."""


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """The manifests for one cluster. The default is empty, which is what `destroy` uses."""

    manifests: list[Manifest] = field(default_factory=list, repr=False)
    revision: str = ""
    """A digest of the objects before `values` substitution and overrides, without secrets."""
    sources: tuple[SourceRevision, ...] = ()
    commit: str = ""
    """The Git commit that the sources were read at, in full, or "" if none is in a repository."""
    dirty: bool = False
    """Whether a local file that was read differs from that commit."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    warnings: tuple[str, ...] = ()
    omissions: Omissions = field(default_factory=Omissions)
    generated: tuple[GeneratedRecord, ...] = ()
    releases: tuple[Release, ...] = ()
    variables: frozenset[str] = frozenset()
    """The names of the variables that the sources and overrides use."""
