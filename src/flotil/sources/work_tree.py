"""Find the Git commit that local sources were read at, and whether their tree was dirty.

A repository's config can name programs for `git status` to run: a file system monitor, hooks,
filters, and the transport of a partial clone. The folder may be a stranger's, so all are turned
off. Nothing is written to the repository.
"""

import asyncio
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from flotil.errors import InputError
from flotil.sources.inputs import DecryptedSource, PathSource, Source, SpecSource
from flotil.sources.model import SourceRevision

_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_SECONDS = 20.0
_NO_PROGRAMS = {"core.fsmonitor": "", "core.hooksPath": os.devnull}
_NO_FILTER = {"clean": "", "smudge": "", "process": "", "required": "false"}
_ENVIRONMENT = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_LITERAL_PATHSPECS": "1",
}
# Git sets these for its hooks, where they would stand for another repository than the sources'.
_OF_A_HOOK = re.compile("GIT_(.*DIR.*|WORK_TREE|INDEX_FILE|PREFIX|CONFIG(_PARAMETERS)?)")


class LocalCommit(NamedTuple):
    commit: str = ""
    dirty: bool = False


def commit_of(sources: Iterable[SourceRevision]) -> str:
    """Return the commit of the first Git source, or "" if there is none."""
    return next((each.revision for each in sources if _COMMIT.fullmatch(each.revision)), "")


class WorkTree:
    """The local paths of a bundle. Git runs only if `describe` is called, and then once."""

    def __init__(self, sources: Sequence[Source]) -> None:
        plain = [s.source if isinstance(s, DecryptedSource) else s for s in sources]
        self._paths = [path for source in plain for path in _paths_read(source)]
        specs = (s for s in plain if isinstance(s, SpecSource) and not s.tree)
        self._folder = next((source.folder for source in specs), None)
        self._lock = asyncio.Lock()
        self._found: LocalCommit | None = None

    @property
    def has_sources(self) -> bool:
        """Whether a source is read from it. Otherwise it holds at most the Bundle file."""
        return bool(self._paths)

    async def describe(self) -> LocalCommit:
        """Return the commit, which is "" outside a repository or if Git cannot tell."""
        async with self._lock:
            if self._found is None:
                try:
                    self._found = await _describe(self._paths, self._folder)
                except (InputError, OSError):
                    self._found = LocalCommit()
            return self._found


def _paths_read(source: Source) -> Iterator[Path]:
    if isinstance(source, PathSource):
        yield source.path
    elif isinstance(source, SpecSource) and not (source.tree or source.spec.git or source.spec.oci):
        spec = source.spec
        names = [spec.path, spec.kustomize]
        names += (
            [f"{spec.kustomize}/{name}" for name in spec.build.components] if spec.build else []
        )
        if helm := spec.helm:
            names += [] if helm.repo else [helm.chart]
            names += [name for layer in helm.layers for name in layer.values_files]
        paths = (source.folder / name for name in names if name)
        # A values file may be a URL, or lie inside the chart.
        yield from filter(os.path.lexists, paths)


def _root_of(path: Path) -> Path | None:
    return next((each for each in (path, *path.parents) if os.path.lexists(each / ".git")), None)


async def _describe(paths: Sequence[Path], folder: Path | None) -> LocalCommit:
    real = [Path(os.path.realpath(each)) for each in paths or filter(None, [folder])]
    if (root := next(filter(None, map(_root_of, real)), None)) is None:
        return LocalCommit()
    settings = dict(_NO_PROGRAMS)
    for key in await _git(root, settings, "config", "-z", "--list", "--name-only"):
        if key.startswith("filter."):
            settings |= {f"{key.rpartition('.')[0]}.{k}": v for k, v in _NO_FILTER.items()}
    # Looking inside a submodule would run Git there, with the filters of that one's config.
    only = "--untracked-files=no", "--ignore-submodules=dirty", "--no-renames", "--no-ahead-behind"
    status = await _git(root, settings, "status", "-z", "--porcelain=v2", "--branch", *only)
    commit = next((each[13:] for each in status if each.startswith("# branch.oid ")), "")
    if not _COMMIT.fullmatch(commit):
        return LocalCommit()
    inside = [str(each.relative_to(root)) for each in real if each.is_relative_to(root)]
    wanted = "--cached", "--others", "--exclude-standard"
    files = await _git(root, settings, "ls-files", "-z", "-t", *wanted, "--", *inside)
    tracked = {str(p) for f in files if f[0] != "?" for p in (Path(f[2:]), *Path(f[2:]).parents)}
    if not paths and tracked.isdisjoint(inside):
        return LocalCommit()
    is_changed = any(not each.startswith("#") for each in status)
    has_new_files = bool(paths) and any(each[0] == "?" for each in files)
    is_uncommitted = len(inside) < len(real) or not tracked.issuperset(inside)
    return LocalCommit(commit, is_changed or has_new_files or is_uncommitted)


async def _git(root: Path, settings: Mapping[str, str], *arguments: str) -> list[str]:
    from flotil.sources import programs  # A run that needs no commit starts faster without it.

    env = {k: v for k, v in os.environ.items() if not _OF_A_HOOK.fullmatch(k)} | _ENVIRONMENT
    # With -c, a filter whose name has "=" in it could not be turned off.
    options = []
    for number, (key, value) in enumerate(settings.items()):
        env[f"FLOTIL_GIT_{number}"] = value
        options.append(f"--config-env={key}=FLOTIL_GIT_{number}")
    argv = "git", *options, *arguments
    done = await programs.run(argv, name=str(root), env=env, cwd=root, seconds=_SECONDS)
    if done.status:
        raise InputError(f"{root}: git {arguments[0]} failed")
    return [each for each in os.fsdecode(done.stdout).split("\0") if each]
