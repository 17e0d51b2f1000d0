"""Find the repository and the commit of the Git work tree that a run reads local files from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from flotil.errors import InputError
from flotil.notify.repositories import Commit, Repository, parse_repository
from flotil.sources import source_for
from flotil.sources.inputs import Source
from flotil.sources.work_tree import _NO_PROGRAMS, WorkTree, _git, _root_of


@dataclass(frozen=True)
class WorkTreeOrigin:
    """The repository is the remote `origin`."""

    tree: WorkTree

    @classmethod
    def of(cls, sources: Sequence[Source]) -> Self:
        return cls(WorkTree(sources))

    @classmethod
    def of_file(cls, file: Path) -> Self:
        return cls.of([source_for(file)])

    async def repository(self) -> Repository | None:
        paths = self.tree._paths or filter(None, [self.tree._folder])
        if root := next(filter(None, (_root_of(Path(os.path.realpath(p))) for p in paths)), None):
            try:
                found = await _git(root, _NO_PROGRAMS, "config", "-z", "--get", "remote.origin.url")
            except InputError:
                return None
            return parse_repository(found[0]) if found else None
        return None

    async def commit(self) -> tuple[Commit | None, bool]:
        """Return the commit if it is known, and whether the tree has changes."""
        repository = await self.repository()
        sha, is_dirty = await self.tree.describe() if repository else ("", False)
        return Commit(repository, sha) if repository and sha else None, is_dirty
