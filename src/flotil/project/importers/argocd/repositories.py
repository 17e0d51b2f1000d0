"""Find the files of an Application's repository: in the user's checkout, or else by fetching it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests import Json
from flotil.sources import programs
from flotil.sources.content import LOCAL_TREE
from flotil.sources.fetchers import git
from flotil.sources.session import SourceContext
from flotil.spec.errors import FieldError
from flotil.spec.git import GitSpec, check_git

_RANGE = re.compile(r"[*^~<>=| ]|\.[xX](?:\.|$)")


def without_login(url: str) -> str:
    """Remove what may be a credential. Over SSH, the user's name is part of the address."""
    return re.sub(r"^(?:(ssh://[^:@/]*):[^/]*(?=@)|(?!ssh:)(\w+://).*@)", r"\1\2", url.strip())


def identity(url: str) -> str:
    """Spell a repository's address so that its HTTPS and SSH forms are equal."""
    rest = re.sub(r"^(?:\w+://)?(?:[^@/]*@)?", "", without_login(url).lower())
    return re.sub(r"^([^/:]+):(?:\d+/|/)?", r"\1/", rest).rstrip("/").removesuffix(".git")


@dataclass(frozen=True)
class Checkout:
    """One revision of a repository."""

    root: Path | None
    git: Json | None = None
    """The `git` field of a source that reads it. The user's own files need none."""
    failure: InputError | None = None

    def require(self) -> Path:
        if self.root is None:
            assert self.failure
            remedy = "Give a checkout of that repository with --repo URL=DIR."
            raise InputError(self.failure.message, remedy=remedy)
        return self.root

    def name(self, path: str) -> str:
        return f"{self.git['url']}//{path}" if self.git else LOCAL_TREE.name(self.require() / path)

    def place(self, path: str) -> Path | str:
        """Return a path of the repository as a Bundle's source takes it."""
        return path if self.git else self.require() / path


@dataclass(frozen=True)
class _Local:
    root: Path
    branches: frozenset[str] | None
    """The revisions that the working tree stands for. Outside Git, it stands for all."""


class Repositories:
    def __init__(self, context: SourceContext) -> None:
        self._context = context
        self._local: dict[str, _Local] = {}
        self._opened: dict[tuple[str, str], Checkout] = {}
        self.unnamed: Path | None = None
        """The user's folder, if it has no remote by which to recognize it."""
        self.assumed: set[str] = set()
        """The addresses that were taken to mean that folder."""

    async def add(self, path: Path | None, repos: Mapping[str, Path]) -> None:
        """Register the checkout that holds `path`, and those that the user named."""
        if path:
            folder = path if path.is_dir() else path.parent
            up = await _git(folder, "rev-parse", "--show-cdup")
            root = Path(os.path.normpath(folder / (up or "")))
            urls = (await _git(root, "config", "--get-regexp", r"^remote\..*\.url$") or "").split()
            self._local |= dict.fromkeys(map(identity, urls[1::2]), await _local(root))
            self.unnamed = None if urls else root
        for url, root in repos.items():
            if not root.is_dir():
                raise InputError(f"{root}: not a folder", remedy="Name a checkout after URL=.")
            self._local[identity(url)] = await _local(root)

    async def open(self, url: str, revision: str, path: str = "") -> Checkout:
        """`path` is a folder that the repository has, by which an unnamed one is recognized."""
        url, revision = without_login(url), revision or "HEAD"
        if self.unnamed and identity(url) not in self._local:
            is_named_alike = identity(url).rpartition("/")[2] == self.unnamed.resolve().name.lower()
            if is_named_alike or (path.strip("./") and (self.unnamed / path).is_dir()):
                self._local[identity(url)] = await _local(self.unnamed)
                self.assumed.add(url)
        local = self._local.get(identity(url))
        if local and (local.branches is None or revision in local.branches):
            return Checkout(local.root)
        if (url, revision) not in self._opened:
            self._opened[url, revision] = await self._fetch(url, revision, local)
        return self._opened[url, revision]

    async def _fetch(self, url: str, revision: str, local: _Local | None) -> Checkout:
        """Argo CD does not say whether a name is a branch or a tag, so each is tried."""
        readings, failure = _readings(revision), None
        attempts = [(url, ref, ref) for ref in readings]
        for ref in readings if local else ():
            assert local
            forms = {"branch": "refs/remotes/origin/", "tag": "refs/tags/", "commit": ""}
            kind, name = next(iter(ref.items()), ("branch", "HEAD"))
            wanted = f"{forms.get(kind, 'refs/tags/')}{name}^{{commit}}"
            if commit := await _git(local.root, "rev-parse", "--verify", "-q", wanted):
                attempts.insert(0, (str(local.root.absolute()), {"commit": commit}, ref))
        if local and re.fullmatch("[0-9a-f]{7,39}", revision):
            wanted = f"{revision}^{{commit}}"
            if commit := await _git(local.root, "rev-parse", "--verify", "-q", wanted):
                ref = {"commit": commit}
                attempts.insert(0, (str(local.root.absolute()), ref, ref))
        for address, fetched, written in attempts:
            try:
                check_git(spec := GitSpec(url=address, **fetched), ())
                tree = (await git.fetch(spec, Path(), self._context)).tree
            except FieldError:
                raise InputError("repoURL and its revision do not name a Git commit") from None
            except InputError as error:
                failure = failure or error
                continue
            assert tree
            return Checkout(tree.root, {"url": url, **written})
        return Checkout(None, {"url": url, **readings[0]}, failure)


def _readings(revision: str) -> list[Json]:
    """Return what a targetRevision can mean as fields of a `git` source, the likeliest first."""
    if revision == "HEAD":
        return [{}]
    if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", revision):
        return [{"commit": revision}]
    if found := re.fullmatch("refs/(heads|tags)/(.+)", revision):
        return [{"branch" if found[1] == "heads" else "tag": found[2]}]
    if _RANGE.search(revision):
        return [{"semver": revision}]
    both: list[Json] = [{"branch": revision}, {"tag": revision}]
    return both[::-1] if re.search(r"\d+\.\d+\.\d+", revision) else both


async def _local(root: Path) -> _Local:
    """The tree stands for its branch, and for the default one while that is at the same commit."""
    if not (head := await _git(root, "rev-parse", "--verify", "-q", "HEAD")):
        return _Local(root, None)
    current = await _git(root, "branch", "--show-current") or "HEAD"
    default = await _git(root, "symbolic-ref", "-q", "--short", "refs/remotes/origin/HEAD")
    names = {current} if default else {current, "HEAD"}
    if default and (
        default == f"origin/{current}" or await _git(root, "rev-parse", default) == head
    ):
        names |= {"HEAD", default.removeprefix("origin/")}
    return _Local(root, frozenset(names | {f"refs/heads/{name}" for name in names}))


async def _git(folder: Path, *arguments: str) -> str | None:
    with suppress(InputError):
        done = await programs.run(["git", *arguments], name="git", env=os.environ, cwd=folder)
        return None if done.status else done.stdout.decode(errors="replace").strip()
    return None
