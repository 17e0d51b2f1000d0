"""List a repository's refs, and copy its commits and tags into the cache.

The files are copied straight from Git's objects. A checkout would run the user's filters, and
`git archive` would leave out whatever .gitattributes marks export-ignore.
"""

import asyncio
import json
import os
import re
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flotil.errors import InputError
from flotil.sources import programs
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import Placeholder, printable
from flotil.sources.remote import archives
from flotil.sources.remote.cache import folder_usage
from flotil.sources.remote.git import GitRemote
from flotil.sources.session import SourceContext
from flotil.util.tasks import task_group

OBJECT_ID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
PINNED_SECONDS = 45.0
"""A host that is silent for this long about a pinned commit is away."""
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
_LONGER_THAN_A_LINK = 8192
_LINK, _SUBMODULE = b"120000", b"160000"


@dataclass(frozen=True, eq=False)
class Commit:
    """A commit on disk. Each of its submodules is a placeholder in `root`."""

    id: str
    root: Path
    raw: bytes
    """The commit object, which holds the signature."""
    links: Mapping[str, str]
    """The target of each link and placeholder, before those that lead outside were replaced."""
    submodules: Mapping[str, str]
    """The commit that is recorded for each submodule's path."""
    usage: tuple[int, int]
    """The number of files, and their size."""


class _TreeEntry(NamedTuple):
    mode: bytes
    object: bytes
    size: int
    path: str


async def _ls_remote(remote: GitRemote, pattern: str | None, seconds: float) -> bytes:
    if pattern:
        # With these flags the server leaves out other refs, such as those of pull requests.
        wanted = ["--heads", "--tags", "--", remote.url, pattern, f"{pattern}^{{}}"]
    else:
        wanted = ["--", remote.url, "HEAD"]
    ask = partial(remote.ask, "ls-remote", *wanted, seconds=seconds)
    key = "git refs", remote.key, pattern, seconds
    return await remote.context.shared(remote.name, key, ask, len)


def _refs_in(listing: bytes) -> dict[str, str]:
    pairs = (line.partition("\t") for line in os.fsdecode(listing).split("\n"))
    return {name: commit for commit, _, name in pairs if OBJECT_ID.fullmatch(commit)}


async def list_refs(remote: GitRemote, pattern: str | None) -> dict[str, str]:
    """List the branches and tags that match, or else HEAD. These move, so the host must answer."""

    async def listed() -> dict[str, str]:
        ask = partial(_ls_remote, remote, pattern, programs.SECONDS)
        key = "git", remote.url, "refs"
        return _refs_in(await remote.context.ask_host(key, ask, resolves_to=lambda _: "refs"))

    return await remote.context.once(("git refs", remote.key, pattern), listed)


async def confirm_access(
    remote: GitRemote, commit: str, tag: str = "", refs: Mapping[str, str] | None = None
) -> str:
    """Prove the right to read a commit, even a cached one, and return the tag's object ID, if any.

    While the host is away, its last answer counts. `refs` is an answer that it has just given.
    """

    async def ask() -> bytes:
        listed = refs or _refs_in(await _ls_remote(remote, tag or commit, PINNED_SECONDS))
        return listed.get(f"refs/tags/{tag}", "").encode()

    asking = partial(remote.context.ask_host, ("git", remote.url, commit, tag), ask)
    return (await remote.context.once(("git access", remote.key, commit, tag), asking)).decode()


async def read_commit(remote: GitRemote, commit: str) -> Commit:
    export = _export_from_pack if is_verified(remote.context) else _export_from_host
    key = "git commit", remote.url, commit
    entry = await folder_of(remote, key, partial(export, remote, commit))

    def read() -> Commit:
        index = json.loads((entry / "index.json").read_bytes())
        raw, usage = (entry / "commit").read_bytes(), tuple(index["usage"])
        return Commit(commit, entry / "files", raw, index["links"], index["submodules"], usage)

    return await remote.context.once.in_thread(("git commit", entry), read)


def is_verified(context: SourceContext) -> bool:
    return bool(context.source and context.source.spec.verify)


async def folder_of(
    remote: GitRemote, key: tuple[str, ...], fill: Callable[[Path], Awaitable[None]]
) -> Path:
    """Return a folder that `fill` wrote. Only with `verify` is it never that of an earlier run.

    No signature covers the files in the cache. Git's objects are checked by their hashes.
    """
    context = remote.context
    return await (context.private_folder if is_verified(context) else context.cached)(
        key, fill, remote.key
    )


async def read_tag(remote: GitRemote, object_id: str) -> bytes:
    """Return the tag object with this ID. A lightweight tag has none, and gives nothing."""

    async def fill(into: Path) -> None:
        async with _downloaded(remote, object_id) as repository:
            git = partial(remote.git, "cat-file", cwd=repository)
            annotated = await git("-t", object_id) == b"tag\n"
            (into / "tag").write_bytes(await git("tag", object_id) if annotated else b"")

    entry = await remote.context.cached(("git tag", remote.url, object_id), fill, remote.key)
    return (entry / "tag").read_bytes()


def init_arguments(object_id: str) -> list[str]:
    """Return git's arguments to make an empty repository that can hold this object."""
    hashing = ["--object-format=sha256"] if len(object_id) == 64 else []
    return ["init", "--quiet", "--bare", "--template=", *hashing]


@asynccontextmanager
async def _empty_repository(remote: GitRemote, object_id: str) -> AsyncIterator[Path]:
    repository = remote.context.workspace.scratch()
    try:
        await remote.git(*init_arguments(object_id), cwd=repository)
        yield repository
    finally:
        await run_in_thread(lambda: shutil.rmtree(repository, ignore_errors=True))


@asynccontextmanager
async def _downloaded(remote: GitRemote, object_id: str) -> AsyncIterator[Path]:
    """Yield a temporary repository that has this commit or tag."""
    async with _empty_repository(remote, object_id) as repository:
        try:
            await _fetch(remote, repository, "--depth=1", "--", remote.url, object_id)
        except InputError as error:
            if not re.search("unadvertised object|does not support shallow", error.message):
                raise
            everything = [f"+refs/{kind}/*:refs/{kind}/*" for kind in ("heads", "tags")]
            await _fetch(remote, repository, "--", remote.url, *everything)
        yield repository


async def _fetch(remote: GitRemote, repository: Path, *arguments: str) -> None:
    """Git cannot limit the size of a download, so the folder is measured while it runs."""
    options = "--quiet", "--no-tags", "--no-recurse-submodules"
    async with task_group() as tasks:
        running = tasks.create_task(remote.ask("fetch", *options, *arguments, cwd=repository))
        while not running.done():
            await asyncio.wait([running], timeout=0.25)
            archives.check_limits(*folder_usage(repository), remote.name)


async def _export_from_host(remote: GitRemote, commit: str, into: Path) -> None:
    async with _downloaded(remote, commit) as repository:
        await _export(remote, repository, commit, into)


async def _export_from_pack(remote: GitRemote, commit: str, into: Path) -> None:
    """Cache the commit as a pack, since git computes every hash anew when it reads one in."""

    async def fill(folder: Path) -> None:
        async with _downloaded(remote, commit) as repository:
            git = partial(remote.git, cwd=repository)
            objects = await git("rev-list", "--objects", "--no-object-names", "--no-walk", commit)
            with (folder / "pack").open("wb") as pack:
                await git("pack-objects", "--quiet", "--stdout", stdin=objects, into=pack)

    entry = await remote.context.cached(("git pack", remote.url, commit), fill, remote.key)
    async with _empty_repository(remote, commit) as repository:
        run = partial(remote.run, cwd=repository)
        with (entry / "pack").open("rb") as pack:
            await run("index-pack", "--stdin", stdin=pack)
        if not (await run("rev-list", "--objects", "--quiet", "--no-walk", commit)).status:
            return await _export(remote, repository, commit, into)
    return await _export_from_host(remote, commit, into)  # The pack was damaged.


async def _export(remote: GitRemote, repository: Path, commit: str, into: Path) -> None:
    git = partial(remote.git, cwd=repository)
    entries = _entries(await git("ls-tree", "-r", "-l", "-z", f"{commit}^{{commit}}"))
    usage = len(entries), sum(entry.size for entry in entries)
    archives.check_limits(*usage, remote.name)
    wanted = b"".join(entry.object + b"\n" for entry in entries if entry.mode != _SUBMODULE)
    with (contents := repository / "contents").open("wb") as file:
        await git("cat-file", "--batch", stdin=wanted, into=file)
    (into / "commit").write_bytes(await git("cat-file", "commit", commit))
    (into / "files").mkdir()
    links = await run_in_thread(lambda: _write(entries, contents, into / "files", remote.name))
    submodules = {each.path: each.object.decode() for each in entries if each.mode == _SUBMODULE}
    index = {"links": links, "submodules": submodules, "usage": usage}
    (into / "index.json").write_text(json.dumps(index))


def _entries(listing: bytes) -> list[_TreeEntry]:
    entries = []
    for line in listing.split(b"\0")[:-1]:
        facts, _, path = line.partition(b"\t")
        mode, _, name, size = facts.split()
        entries.append(
            _TreeEntry(mode, name, int(size) if size.isdigit() else 0, os.fsdecode(path))
        )
    return entries


def _write(entries: list[_TreeEntry], contents: Path, into: Path, name: str) -> dict[str, str]:
    """Write the files, and return the links."""
    unpacker, links = archives.Unpacker(into, name), {}

    def link(path: str, target: str) -> None:
        unpacker.link(path, target)
        links[path] = target

    with contents.open("rb") as stream:
        for entry in entries:
            if entry.mode == _SUBMODULE:
                link(entry.path, Placeholder.SUBMODULE.value)
                continue
            header, start = stream.readline(), stream.tell()
            read = partial(os.pread, stream.fileno())
            expected = b"%s blob %d\n" % (entry.object, entry.size), b"\n"
            if (header, read(1, start + entry.size)) != expected:
                problem = f"{name}: git did not give {printable(entry.path)}"
                raise InputError(problem, retryable=True)
            head = read(min(entry.size, _LONGER_THAN_A_LINK), start)
            if entry.mode == _LINK:
                link(entry.path, os.fsdecode(head))
            elif head.startswith(_LFS_POINTER):
                link(entry.path, Placeholder.LFS.value)
            else:
                unpacker.file_from(entry.path, stream, entry.size)
            stream.seek(start + entry.size + 1)
    unpacker.finish()
    return links
