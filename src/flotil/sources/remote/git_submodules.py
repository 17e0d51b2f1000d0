"""Fetch the submodules that a source can reach, and join them with its commit in one folder.

One that cannot be fetched stays a placeholder, so it is an error for whatever reads it, and never
an empty folder.
"""

import asyncio
import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from flotil.errors import InputError, Remedy
from flotil.manifests import parse_documents
from flotil.sources.concurrency import gather_in_order, run_in_thread
from flotil.sources.content import SourceTree
from flotil.sources.files import KUSTOMIZATIONS
from flotil.sources.remote import archives
from flotil.sources.remote.git import GitRemote
from flotil.sources.remote.git_objects import Commit, confirm_access, folder_of, read_commit

MAX_SUBMODULES = 100
_AT_ONCE = 4
_DEEPEST = 100
_REFERRING = {*KUSTOMIZATIONS, "Chart.yaml", "requirements.yaml"}

_Location: TypeAlias = tuple[str, ...]
"""A path from the root of the joined folder."""


class _Part(NamedTuple):
    remote: GitRemote
    commit: Commit


@dataclass(frozen=True)
class _JoinedTree(SourceTree):
    failures: Mapping[_Location, InputError] = field(default_factory=dict, compare=False)

    def error(self, path: Path, problem: str, remedy: Remedy = "") -> InputError:
        """For a path in a submodule that could not be fetched, say why it could not."""
        failed = {self.root.joinpath(*at): cause for at, cause in self.failures.items()}
        for resolve in (os.path.normpath, os.path.realpath):
            for folder, cause in failed.items():
                if Path(resolve(path)).is_relative_to(resolve(folder)):
                    return InputError(
                        f"{self.name(folder)}: this is a Git submodule that cannot be read: "
                        f"{cause.message}",
                        remedy=cause.remedy,
                        retryable=cause.retryable,
                    )
        return super().error(path, problem, remedy)


async def with_submodules(
    tree: SourceTree, remote: GitRemote, commit: Commit, paths: tuple[str, ...]
) -> SourceTree:
    """Return a tree like this one, with the submodules that reading these paths may need."""
    key = "git submodules", tree, remote.key, paths
    return await remote.context.once(key, lambda: _Joiner(tree, remote).join(commit, paths))


class _Joiner:
    def __init__(self, tree: SourceTree, source: GitRemote) -> None:
        self._tree, self._source = tree, source
        self._parts: dict[_Location, _Part] = {}
        self._failures: dict[_Location, InputError] = {}
        self._unfetched: dict[_Location, tuple[_Part, str]] = {}
        self._references: dict[_Location, list[_Location]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def join(self, commit: Commit, paths: Iterable[str]) -> SourceTree:
        starts = [_locate((), f"{self._tree.start}/{path}") for path in paths]
        await self._add((), _Part(self._source, commit))
        while self._unfetched:
            reached = await run_in_thread(lambda: _reached(starts, self._references))
            if not (wanted := sorted(reached & self._unfetched.keys())):
                break
            if len(self._parts) - 1 + len(self._failures) + len(wanted) > MAX_SUBMODULES:
                raise InputError(
                    f"{self._source.name}: needs more than the limit of {MAX_SUBMODULES} submodules"
                )
            await gather_in_order(map(self._fetch, wanted))
        root = commit.root
        if len(self._parts) > 1:
            key = (repr((at, x.remote.url, x.commit.id)) for at, x in sorted(self._parts.items()))
            root = await folder_of(self._source, ("git tree", *key), self._fill)
        return _JoinedTree(root, self._tree.label, self._tree.start, self._failures)

    async def _fetch(self, at: _Location) -> None:
        parent, path = self._unfetched.pop(at)
        commit_id = parent.commit.submodules[path]
        async with self._slots:
            try:
                remote = parent.remote.submodule(await _url_of(parent, path), self._source)
                await confirm_access(remote, commit_id)
                commit = await read_commit(remote, commit_id)
            except InputError as error:
                self._failures[at] = error
            else:
                await self._add(at, _Part(remote, commit))

    async def _add(self, at: _Location, part: _Part) -> None:
        self._parts[at] = part
        files, sizes = zip(*(each.commit.usage for each in self._parts.values()), strict=True)
        archives.check_limits(sum(files), sum(sizes), self._source.name)
        self._unfetched |= {_locate(at, path): (part, path) for path in part.commit.submodules}
        found = await self._source.context.once.in_thread(
            ("git references", part.commit), partial(_references, part.commit)
        )
        for path, targets in found.items():
            file = _locate(at, path)
            self._references[file] = [_locate(file[:-1], target) for target in targets]

    async def _fill(self, into: Path) -> None:
        await run_in_thread(lambda: self._write(into))

    def _write(self, into: Path) -> None:
        """Links are checked again, since one may now lead into a submodule or out of one."""
        unpacker = archives.Unpacker(into, self._source.name)
        for at, (_, commit) in self._parts.items():
            unpacker.folder("/".join(at))
            for path in _files(commit):
                with (file := commit.root / path).open("rb") as source:
                    unpacker.file_from("/".join((*at, path)), source, file.stat().st_size)
            for path, target in commit.links.items():
                if _locate(at, path) not in self._parts:
                    unpacker.link("/".join((*at, path)), target)
        unpacker.finish()


async def _url_of(parent: _Part, path: str) -> str:
    """Look a submodule up in .gitmodules, which git parses."""

    async def read() -> dict[str, str]:
        file = parent.commit.root / ".gitmodules"
        data = file.read_bytes() if file.is_file() and not file.is_symlink() else b""
        command = "config", "--file=-", "--no-includes", "--null", "--list"
        entries = os.fsdecode(await parent.remote.git(*command, stdin=data)).split("\0")
        return {key: value for key, _, value in (each.partition("\n") for each in entries)}

    settings = await parent.remote.context.once(("gitmodules", parent.commit), read)
    sections = {v: k.removesuffix("path") for k, v in settings.items() if k.endswith(".path")}
    if not (url := path in sections and settings.get(f"{sections[path]}url")):
        raise InputError(
            ".gitmodules has no URL for it", remedy="Add it with `git submodule add`, or remove it."
        )
    if settings.get(f"{sections[path]}update") == "none":
        raise InputError(
            ".gitmodules sets `update = none` for it",
            remedy="Remove that setting, or choose a path that leaves the submodule out.",
        )
    return url


def _locate(folder: _Location, relative: str) -> _Location:
    path = posixpath.normpath("/".join((".", *folder, relative)))
    return () if path == "." else tuple(path.split("/")[: _DEEPEST + 1])


def _files(commit: Commit) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for folder, _, names in os.walk(commit.root, onerror=fail):
        paths = (Path(folder, name) for name in names)
        yield from (str(x.relative_to(commit.root)) for x in paths if not x.is_symlink())


def _references(commit: Commit) -> dict[str, list[str]]:
    """Map each link, kustomization and chart to the relative paths that it may lead to.

    A folder is taken to be read whole, so of a file's strings only those with `..` matter.
    """
    found = {path: [target] for path, target in commit.links.items()}
    for path in _files(commit):
        if posixpath.basename(path) not in _REFERRING:
            continue
        with suppress(InputError):  # Whatever reads the file reports it.
            data = (commit.root / path).read_bytes()
            values = [value for value, _ in parse_documents(data, path)] if b".." in data else []
            while values:
                match values.pop():
                    case dict(fields):
                        values += fields.values()
                    case list(items):
                        values += items
                    case str(text) if ".." in text:
                        found.setdefault(path, []).append(re.sub(r"\A(file://|[^/=]*=)", "", text))
    return found


def _reached(
    starts: list[_Location], references: Mapping[_Location, list[_Location]]
) -> set[_Location]:
    """Return the references that are in or on the way to a start, or to where one of them leads."""
    ordered, pending = sorted(references), set(starts)
    seen: set[_Location] = set()
    reached: set[_Location] = set()
    while pending:
        seen.add(path := pending.pop())
        inside = ordered[bisect_left(ordered, path) : bisect_left(ordered, (*path, "\U0010ffff"))]
        for each in (*inside, *(path[:length] for length in range(len(path)))):
            if each in references and each not in reached:
                reached.add(each)
                pending.update(target for target in references[each] if target not in seen)
    return reached
