"""Fetch a project's commit once on each replica, and share it among all of its bundles.

An OCI artifact counts as a commit, and its digest as the commit's ID.
"""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from flotil.controller.runtime.references import ReadVersions, ReferenceIndex
from flotil.engine import Bundle
from flotil.errors import FlotilError, InputError
from flotil.fleet.registry.fleet_file import FleetAdditions, HubFleetFile
from flotil.project import files
from flotil.project.loader import Project
from flotil.sources import fetchers
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import SourceTree
from flotil.sources.inputs import SpecSource
from flotil.sources.model import SourceAccess, SourceRevision
from flotil.sources.session import SourceContext
from flotil.spec.project import ProjectSource
from flotil.spec.project_link import ProjectLink
from flotil.spec.sources import Decryption
from flotil.spec.status import SourceStatus

_Key = tuple[str, ProjectSource, SourceStatus | None]


def keeping_renders(access: SourceAccess) -> SourceAccess:
    """Each commit has loaders of its own, and most of their charts have not changed."""
    return replace(access, keeps_renders=True)


class SourceMovedError(FlotilError):
    """A source that keeps no history has changed since the leader read it."""

    code = "source-moved"


class RefusedCommitError(InputError):
    """A commit holds bad input, so nothing of it is rolled out."""

    def __init__(self, commit: SourceStatus, cause: FlotilError) -> None:
        super().__init__(cause.message, remedy=cause.suggestions, retryable=cause.retryable)
        self.commit = commit


@dataclass(eq=False)
class Commit:
    id: SourceStatus
    source: ProjectSource
    tree: SourceTree
    project: Project
    fleet: HubFleetFile | None
    context: SourceContext = field(repr=False)
    """It keeps the files on disk until it is closed."""
    key_versions: ReadVersions
    """The Secret of trusted keys that it was verified with."""
    users: int = 0

    def bundle(self, name: str, decryption: Decryption | None) -> Bundle:
        """Return a bundle whose paths resolve in this commit. `decryption` is a default."""
        if (declared := self.project.declared.get(name)) is None:
            raise InputError(f"{self.tree.label}: the project has no bundle {name}")
        spec = declared.document.spec
        spec = structs.replace(spec, suspend=False, decryption=spec.decryption or decryption)
        tree = replace(self.tree, start=self.path_of(name))
        sources = (SpecSource(each, Path(), tree) for each in spec.sources)
        return Bundle._build((), name, None, None, spec)._with_sources(sources)

    def path_of(self, name: str) -> str:
        """Return the folder that a bundle's paths start from."""
        return os.path.relpath(self.project.declared[name].path.parent, self.tree.root)

    def additions(self, link: ProjectLink) -> FleetAdditions:
        """Return the Fleet file's entries, with the variables that a link leaves out."""
        names = {cluster: entry.name for cluster, entry in link.clusters.items()}
        return self.fleet.recall(names) if self.fleet else FleetAdditions()


@dataclass
class _Attempt:
    """Callers that waited for a failed fetch share its error, to spare the server."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: FlotilError | None = None


class CommitCache:
    def __init__(self, access: SourceAccess, references: ReferenceIndex) -> None:
        self._access, self._references = access, references
        self._commits: dict[_Key, Commit] = {}
        self._attempts = weakref.WeakValueDictionary[_Key, _Attempt]()

    @contextlib.asynccontextmanager
    async def open(
        self, namespace: str, source: ProjectSource, pin: SourceStatus | None, reads: ReadVersions
    ) -> AsyncIterator[Commit]:
        """Yield the pinned commit, or else the newest. It is cached while anyone has it open."""
        key = namespace, source, pin
        attempt = self._attempts.setdefault(key, _Attempt())
        earlier = attempt.failure
        async with attempt.lock:
            if (commit := self._cached(key)) is None:
                if attempt.failure and attempt.failure is not earlier:
                    raise attempt.failure
                try:
                    commit = await self._fetch(namespace, source, pin, reads)
                except FlotilError as error:
                    attempt.failure = error
                    raise
        key = namespace, source, commit.id
        self._commits[key] = commit
        commit.users += 1
        try:
            yield commit
        finally:
            commit.users -= 1
            if not commit.users:
                if self._commits.get(key) is commit:
                    del self._commits[key]
                await commit.context.close()

    def _cached(self, key: _Key) -> Commit | None:
        commit = self._commits.get(key)
        return None if commit is None or self._references.changed(commit.key_versions) else commit

    async def _fetch(
        self, namespace: str, source: ProjectSource, pin: SourceStatus | None, reads: ReadVersions
    ) -> Commit:
        pins = [SourceRevision(pin.source, pin.revision)] if pin else []
        context = SourceContext(self._access, self._references.reader(namespace, reads), pins)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(context.close)
            with context.quota():
                tree, found = await _fetch_tree(source, context)
            if pin and found != pin:
                raise SourceMovedError(f"{pin.source} is no longer the project's source")
            if self._cached((namespace, source, found)):
                await stack.aclose()
                known = self._cached((namespace, source, found))
                return known or await self._fetch(namespace, source, found, reads)
            try:
                with context.quota():
                    project, fleet = await run_in_thread(lambda: _read(tree))
            except InputError as error:
                raise RefusedCommitError(found, error) from None
            trusted = source.verify and source.verify.secret_ref
            keys = {k: v for k, v in reads.items() if trusted and k[1].name == trusted.name}
            stack.pop_all()
            return Commit(found, source, tree, project, fleet, context, keys)


async def _fetch_tree(
    source: ProjectSource, context: SourceContext
) -> tuple[SourceTree, SourceStatus]:
    """Fetch from the root, since a bundle may lead out of `path` and into any submodule."""
    git, oci = source.git, source.oci
    spec = structs.replace(source.as_source(), git=git and structs.replace(git, path=None))
    whole = SpecSource(spec, Path())
    fetched = await fetchers.fetch(whole, context.for_source(whole))
    assert fetched.tree is not None
    [found], start = fetched.revisions, (git and git.path) or (oci and oci.path) or ""
    commit = SourceStatus(source=found.source, revision=found.revision)
    return replace(fetched.tree, start=start), commit


def _read(tree: SourceTree) -> tuple[Project, HubFleetFile | None]:
    project = Project._from_tree(tree)
    path = project.fleet_path
    return project, HubFleetFile(files.read(tree, path), tree.name(path)) if path else None
