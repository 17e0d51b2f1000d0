"""The output of rendering, which is the input of planning."""

from dataclasses import dataclass, field

from flotil.engine.model.rollback import Rollback
from flotil.manifests import Manifest
from flotil.sources.model import GeneratedRecord, Omissions, ReleaseId, ReleaseState, SourceRevision
from flotil.sources.work_tree import WorkTree
from flotil.spec import BundleSpec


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
    """The name of this content. It covers no secret, nor a cluster's own variables or overrides."""
    sources: tuple[SourceRevision, ...] = ()
    commit: str = ""
    """The Git commit that the sources were read at, in full, or "" if none is in a repository."""
    dirty: bool = False
    """Whether the local tree that was read differs from that commit."""
    work_tree: WorkTree | None = field(default=None, repr=False, compare=False)
    """The local paths, until `with_commit` has asked Git about them."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    warnings: tuple[str, ...] = ()
    omissions: Omissions = field(default_factory=Omissions)
    generated: tuple[GeneratedRecord, ...] = ()
    releases: tuple[Release, ...] = ()
    variables: frozenset[str] = frozenset()
    """The names of the variables that the sources and overrides use."""
    rollback: Rollback | None = None
    """Set if these are stored manifests that the run goes back to."""
    spec: BundleSpec | None = field(default=None, repr=False)
    """For a rollback, the settings with which they were applied."""
