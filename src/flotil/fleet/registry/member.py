"""One registered cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from flotil.errors import FlotilError, Suggestion
from flotil.kube import Config
from flotil.spec.fleet import FleetCluster
from flotil.spec.selection import name_forms

CONTEXT = "context"
"""The type of a bare kubeconfig context, which has no labels or variables."""
LIST_CLUSTERS = Suggestion("`flotil clusters` lists them.")

ConfigLoader: TypeAlias = Callable[[str | None], Config]
"""Loads a member's own Config for None, or else that of a `targetName`. Raises FlotilError."""


class ClusterId(NamedTuple):
    """The identity of a registered cluster. `type` names its registry, such as `capi` or `file`."""

    type: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return "/".join(filter(None, self))

    def _forms(self) -> tuple[str, str, str]:
        """Return the ways to write this ID, shortest first."""
        return name_forms(*self)


@dataclass(frozen=True, kw_only=True)
class Member:
    """A cluster of a fleet. `name` is the shortest form of its `id` that no other member has."""

    id: ClusterId
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    vars: Mapping[str, str] = field(default_factory=dict, repr=False)
    paused: bool = False
    """Whether its registration is paused or being deleted, so that nothing may be changed there."""
    pause_reason: str = ""
    """A clause that says what has paused it, if more is known than that its registry has."""
    deleting: bool = False
    _load: ConfigLoader = field(repr=False, compare=False)

    def _config_or_none(self) -> Config | None:
        try:
            return self._load(None)
        except FlotilError:
            return None

    def _answers_to(self, name: str) -> bool:
        return name in self.id._forms()


def paused_by_file(entry: FleetCluster) -> str:
    """Return the `pause_reason` that an entry of a Fleet file gives its member, if any."""
    reason = f" ({entry.pause_reason})" if entry.pause_reason else ""
    return f"the Fleet file has paused it{reason}" if entry.paused else ""


def context_member(name: str, load: ConfigLoader) -> Member:
    return Member(id=ClusterId(CONTEXT, "", name), name=name, _load=load)
