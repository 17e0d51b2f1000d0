"""Add a Fleet file's labels, variables and pauses to the clusters that a hub registers.

The file only describes clusters that the caller already sees. Their identities and credentials stay
the hub's, so its `context` and `kubeconfig`, which are for runs without a hub, reach nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from msgspec import structs

from flotil.errors import InputError
from flotil.fleet.registry.member import ClusterId, ConfigLoader, Member, paused_by_file
from flotil.kube import Config
from flotil.spec import BundleSpec, read_fleet_file
from flotil.spec.document import read_located
from flotil.spec.errors import closest_match
from flotil.spec.fleet import ClusterSelector, FleetCluster, FleetFile


class HubFleetFile:
    def __init__(self, data: bytes, file: str) -> None:
        self._clusters = read_fleet_file(data, file).spec.clusters
        [self._located] = read_located(data, file, "Fleet", FleetFile)

    def match(self, members: Iterable[Member]) -> "FleetAdditions":
        """Find the one member that each entry names, or raise InputError."""
        named: dict[str, list[ClusterId]] = {}
        for member in members:
            for form in set(member.id._forms()):
                named.setdefault(form, []).append(member.id)
        entries: dict[ClusterId, FleetCluster] = {}
        for index, entry in enumerate(self._clusters):
            found = named.get(entry.name, [])
            if not found:
                guess = closest_match(entry.name, named)
                problem = f"the hub registers no cluster {entry.name} that this project may use"
                remedy = f"Did you mean {guess}?" if guess else "Register it, or remove the entry."
            elif len(found) > 1:
                problem = f"the hub registers {len(found)} clusters of that name"
                remedy = f"Name one in full, such as {found[0]} or {found[1]}."
            elif entries.setdefault(found[0], entry) is not entry:
                problem = f"{entries[found[0]].name} is the same registered cluster"
                remedy = "List each cluster once."
            else:
                continue
            raise self._located.error(("spec", "clusters", index, "name"), problem, remedy)
        return FleetAdditions({str(cluster): entry for cluster, entry in entries.items()})

    def recall(self, names: Mapping[str, str]) -> "FleetAdditions":
        """Repeat an earlier match, given the entry's name for each cluster's ID."""
        entries = {entry.name: entry for entry in self._clusters}
        return FleetAdditions({key: entries[n] for key, n in names.items() if n in entries})


@dataclass(frozen=True)
class FleetAdditions:
    """The entry of a Fleet file for each cluster's ID. It is empty if there is no such file."""

    entries: Mapping[str, FleetCluster] = field(default_factory=dict, repr=False)

    def without_vars(self) -> Self:
        kept = {
            key: structs.replace(entry, context=None, kubeconfig=None, vars={})
            for key, entry in self.entries.items()
        }
        return replace(self, entries=kept)

    def add_to(self, member: Member) -> Member:
        """Where both set a label or a variable, the file wins, as it would without a hub."""
        if any(each.paused for each in self.entries.values()):
            member = replace(member, _load=partial(self._load_unless_paused, member._load))
        if (entry := self.entries.get(str(member.id))) is None:
            return member
        labels, variables = {**member.labels, **entry.labels}, {**member.vars, **entry.vars}
        if entry.paused:
            member = replace(member, paused=True, pause_reason=paused_by_file(entry))
        return replace(member, labels=labels, vars=variables)

    def _load_unless_paused(self, load: ConfigLoader, target: str | None) -> Config:
        for key, entry in self.entries.items():
            if entry.paused and target and f"/{key}".endswith(f"/{target}"):
                raise InputError(f"targetName {target}: that cluster is paused")
        return load(target)

    def spec_for(self, spec: BundleSpec) -> BundleSpec:
        """Give a Bundle that has no `clusters` those of the file, and not all of the hub's."""
        if spec.clusters is not None or not self.entries:
            return spec
        return structs.replace(spec, clusters=ClusterSelector(names=tuple(self.entries)))
