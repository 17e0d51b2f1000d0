"""Read the clusters of local kubeconfigs, as bare contexts or as members of a Fleet file.

Each kubeconfig is parsed once. A context is resolved only when its member is loaded, so a broken
one fails only that member.
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flotil.errors import InputError
from flotil.fleet.registry.base import FleetRegistry
from flotil.fleet.registry.member import CONTEXT, ClusterId, Member, paused_by_file
from flotil.kube import Config
from flotil.kube.kubeconfig import Kubeconfig
from flotil.spec.fleet import FleetCluster


class LocalRegistry(FleetRegistry):
    """`identity` is the Fleet file's name, and `folder` is where that file is."""

    def __init__(
        self,
        clusters: Sequence[FleetCluster],
        *,
        identity: str | None = None,
        folder: Path = Path(),
        kubeconfig: str | os.PathLike[str] | None,
        as_user: str | None,
        as_groups: Sequence[str],
    ) -> None:
        self.identity = identity
        self._clusters = {cluster.name: cluster for cluster in clusters}
        self._folder = folder.absolute()
        self._kubeconfig = kubeconfig
        self._as_user, self._as_groups = as_user, tuple(as_groups)
        self._parsed: dict[str | None, Kubeconfig | InputError] = {}
        members = tuple(
            Member(
                id=ClusterId("file" if identity else CONTEXT, "", cluster.name),
                name=cluster.name,
                labels=cluster.labels,
                vars=cluster.vars,
                paused=cluster.paused,
                pause_reason=paused_by_file(cluster),
                _load=functools.partial(self._load, cluster),
            )
            for cluster in clusters
        )
        super().__init__(members, user_is_given=bool(as_user))

    async def close(self) -> None:
        self._parsed.clear()

    async def refresh(self, member: Member) -> Member:
        listed = self._clusters.get(member.name)
        parsed = self._parsed.get(listed.kubeconfig if listed else None)
        if isinstance(parsed, Kubeconfig):
            parsed.refresh()
        return member

    def _load(self, cluster: FleetCluster, target: str | None) -> Config:
        if target is not None:
            sibling = FleetCluster(name=target, kubeconfig=cluster.kubeconfig)
            cluster = self._clusters.get(target, sibling)
            place = cluster.kubeconfig, cluster.context or cluster.name
            paused = (each for each in self._clusters.values() if each.paused)
            if any((each.kubeconfig, each.context or each.name) == place for each in paused):
                raise InputError(f"targetName {target}: that cluster is paused")
        config = self._parse(cluster.kubeconfig).config(
            cluster.context or cluster.name, as_user=self._as_user, as_groups=self._as_groups
        )
        return replace(config, name=cluster.name)

    def _parse(self, file: str | None) -> Kubeconfig:
        if file not in self._parsed:
            path = self._folder / os.path.expanduser(file) if file else self._kubeconfig  # noqa: PTH111
            try:
                self._parsed[file] = Kubeconfig(path)
            except InputError as error:
                self._parsed[file] = error
        parsed = self._parsed[file]
        if isinstance(parsed, InputError):
            raise InputError(parsed.message, remedy=parsed.suggestions)
        return parsed
