"""Cache a Bundle's sources at each revision, so that a replica fetches them once for all clusters.

The leader resolves branches and tags, and publishes the result. Every other replica loads exactly
those source revisions, or fails.
"""

import asyncio
import contextlib
import hmac
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from flotil.controller.bundle import unchanged
from flotil.controller.bundle.resources import BundleResource
from flotil.controller.bundle.revisions import matches_spec, next_revision
from flotil.controller.project.allowlist import Allowlist
from flotil.controller.project.commits import CommitCache, SourceMovedError, keeping_renders
from flotil.controller.registry import RegistryWatcher
from flotil.controller.runtime.informer import ObjectKey
from flotil.controller.runtime.references import ReadVersions, ReferenceIndex
from flotil.engine import Bundle, Renderer
from flotil.errors import FlotilError
from flotil.fleet.member_runner import member_target
from flotil.fleet.registry.fleet_file import FleetAdditions
from flotil.fleet.registry.member import ClusterId, Member
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget, SourceAccess, SourceRevision
from flotil.spec.durations import parse_duration
from flotil.spec.status import SourceStatus, TargetSpec


class ArtifactUnavailableError(Exception):
    """A revision's sources could not be fetched. Content that is in place can still be repaired."""

    def __init__(self, cause: FlotilError) -> None:
        self.cause = cause


@dataclass(eq=False)
class SourceArtifact:
    bundle: Bundle
    renderer: Renderer
    sources: tuple[SourceStatus, ...]
    loader: contextlib.AsyncExitStack
    additions: FleetAdditions
    """What the Fleet file of its project adds to the clusters."""
    allowlist: Allowlist | None
    """What its loader may read, if it belongs to a project."""
    users: int = 0
    has_served: bool = False
    failed_on: set[ClusterId] = field(default_factory=set)
    key_versions: ReadVersions = field(default_factory=dict)
    """The Secrets of trusted keys that its sources were verified with."""


@dataclass
class _ArtifactSlot:
    artifact: SourceArtifact | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    discarded: bool = False
    failures: int = 0
    failure: FlotilError | None = None
    loading: asyncio.Task[FlotilError | None] | None = None
    awaited_until: float = 0.0


class ArtifactCache:
    def __init__(
        self,
        access: SourceAccess,
        references: ReferenceIndex,
        registry: RegistryWatcher,
        commits: CommitCache,
    ) -> None:
        self._access, self._references, self._commits = access, references, commits
        self._registry = registry
        self._slots: dict[ObjectKey, dict[str, _ArtifactSlot]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._loading: set[asyncio.Task[FlotilError | None]] = set()

    async def fetch_latest(
        self, bundle: BundleResource, members: Sequence[Member], reads: ReadVersions
    ) -> tuple[SourceStatus, ...]:
        """Fetch and cache what the sources hold now, and return their revisions."""
        artifact = await self._open(bundle, reads, (), members)
        try:
            sources = await _with_unchanged_files(bundle, artifact, members)
        except BaseException:
            self._close(artifact)
            raise
        slot = self._slot(bundle.key, _slot_name(next_revision(bundle, sources), sources), True)
        if slot.artifact:  # It is kept, since a chart may render differently each time.
            self._close(artifact)
        else:
            slot.artifact = artifact
        return sources

    @contextlib.asynccontextmanager
    async def pinned(
        self, bundle: BundleResource, spec: TargetSpec, member: Member, wait: float | None = None
    ) -> AsyncIterator[SourceArtifact]:
        """Yield the artifact that a target's spec pins, or raise ArtifactUnavailableError.

        A loader caches its failures, which may be transient. So a cluster whose render failed gets
        its own artifact, fetched again until one works, while the other clusters keep theirs.
        After `wait` seconds the caller gives up, and the fetch goes on for its next attempt.
        """
        cluster, name = member.id, _slot_name(spec.rollout_id, spec.sources)
        newest = _slot_name(bundle.status.rollout_id, bundle.status.sources)
        slot = self._slot(bundle.key, name, name == newest)
        if private := slot.artifact is not None and cluster in slot.artifact.failed_on:
            slot = self._slot(bundle.key, f"{name} {cluster}", newest=False)
        if wait is not None and slot.artifact is None:
            await self._load_within(bundle, spec, slot, wait)
        artifact = await self._load(bundle, spec, slot)
        artifact.users += 1
        try:
            if _varies(artifact.bundle):
                await self._load_own_sources(artifact, spec, member)
            yield artifact
            artifact.has_served = True
        except (FlotilError, ArtifactUnavailableError):
            artifact.failed_on.add(cluster)
            unneeded = private or (artifact.users == 1 and not artifact.has_served)
            if slot.artifact is artifact and unneeded:
                self._retire(slot)
            raise
        finally:
            artifact.users -= 1
            if not artifact.users and slot.artifact is not artifact:
                self._close(artifact)

    @contextlib.asynccontextmanager
    async def sibling(self, bundle: BundleResource, name: str) -> AsyncIterator[SourceArtifact]:
        """Yield another bundle of this one's commit, with what its remote sources hold now."""
        artifact = await self._open(bundle, {}, (), name=name)
        try:
            yield artifact
        finally:
            self._close(artifact)

    def forget(self, key: ObjectKey) -> None:
        for slot in self._slots.pop(key, {}).values():
            slot.discarded = True
            self._retire(slot)

    async def aclose(self) -> None:
        for task in self._loading:
            task.cancel()
        await asyncio.gather(*self._loading, return_exceptions=True)
        for key in list(self._slots):
            self.forget(key)
        await asyncio.gather(*self._closing)

    def _slot(self, key: ObjectKey, rollout_id: str, newest: bool) -> _ArtifactSlot:
        """Find or add a slot. A new revision evicts the others, whose renders are kept."""
        if newest and rollout_id not in self._slots.get(key, ()):
            self.forget(key)
        return self._slots.setdefault(key, {}).setdefault(rollout_id, _ArtifactSlot())

    async def _load_within(
        self, bundle: BundleResource, spec: TargetSpec, slot: _ArtifactSlot, seconds: float
    ) -> None:
        async def load() -> FlotilError | None:
            try:
                artifact = await self._load(bundle, spec, slot)
            except ArtifactUnavailableError as error:
                return error.cause
            if artifact is not slot.artifact:
                self._close(artifact)
            return None

        late = FlotilError("the sources are still being fetched", retryable=True)
        if slot.loading is None or slot.loading.done():
            slot.loading, slot.awaited_until = (
                asyncio.create_task(load()),
                time.monotonic() + seconds,
            )
            self._loading.add(slot.loading)
            slot.loading.add_done_callback(self._loading.discard)
        task = slot.loading
        await asyncio.wait([task], timeout=max(slot.awaited_until - time.monotonic(), 0))
        if error := task.result() if task.done() else late:
            raise ArtifactUnavailableError(error)

    async def _load(
        self, bundle: BundleResource, spec: TargetSpec, slot: _ArtifactSlot
    ) -> SourceArtifact:
        failures = slot.failures
        async with slot.lock:
            if (held := slot.artifact) and (
                self._references.changed(held.key_versions) or held.allowlist != _allowlist(bundle)
            ):
                self._retire(slot)
            if slot.artifact:
                return slot.artifact
            # Callers that waited for a failed fetch share its error, to spare the server.
            if slot.failure and slot.failures > failures:
                raise ArtifactUnavailableError(slot.failure)
            try:
                artifact = await self._open(bundle, {}, spec.sources)
                try:
                    _check_published(artifact.sources, spec, whole=not _varies(artifact.bundle))
                except SourceMovedError:
                    self._close(artifact)
                    raise
            except FlotilError as error:
                slot.failures, slot.failure = slot.failures + 1, error
                raise ArtifactUnavailableError(error) from None
            if not (slot.artifact or slot.discarded):  # Otherwise it is used only once.
                slot.artifact = artifact
            return artifact

    async def _load_own_sources(
        self, artifact: SourceArtifact, spec: TargetSpec, member: Member
    ) -> None:
        target = offline_target(artifact.bundle, artifact.additions.add_to(member))
        try:
            async with fetch_deadline(artifact.bundle._spec.timeout):
                found = _statuses(await artifact.renderer.resolve([target]))
            _check_published(found, spec, whole=False)
        except FlotilError as error:
            raise ArtifactUnavailableError(error) from None

    async def _open(
        self,
        resource: BundleResource,
        reads: ReadVersions,
        pins: tuple[SourceStatus, ...],
        members: Sequence[Member] = (),
        name: str = "",
    ) -> SourceArtifact:
        """Fetch the sources that all clusters share, and those that `members` choose."""
        spec, link, namespace = resource.spec, resource.project, resource.key.namespace
        if allowlist := _allowlist(resource):
            reader = allowlist.reader(self._references, self._registry, namespace, reads)
        else:
            reader = self._references.reader(namespace, reads)
        pinned = [SourceRevision(each.source, each.revision) for each in pins]
        first: tuple[SourceStatus, ...] = ()
        additions, keys = FleetAdditions(), ReadVersions()
        async with contextlib.AsyncExitStack() as stack, fetch_deadline(spec.timeout):
            if link:
                first = unchanged.fetched(pins[:1]) or (link.commit,)
                opening = self._commits.open(namespace, link.source, first[0], reads)
                commit = await stack.enter_async_context(opening)
                bundle = commit.bundle(name or resource.key.name, link.decryption)
                additions, keys = commit.additions(link), dict(commit.key_versions)
            else:
                bundle = Bundle._build((), resource.key.name, None, None, spec)
            access = keeping_renders(self._access)
            loader = await stack.enter_async_context(Loader(access, reader, pins=pinned))
            renderer = Renderer(bundle, loader)
            targets = [offline_target(bundle, additions.add_to(member)) for member in members]
            found = _statuses(await renderer.resolve(targets))
            if _varies(bundle):  # Otherwise the order of the clusters would count.
                found.sort(key=structs.astuple)
            verified = (each.verify.secret_ref for each in bundle._spec.sources if each.verify)
            names = {ref.name for ref in verified if ref}
            keys |= {k: v for k, v in reads.items() if k[0] == "Secret" and k[1].name in names}
            sources, loaded = (*first, *found), stack.pop_all()
            return SourceArtifact(
                bundle, renderer, sources, loaded, additions, allowlist, key_versions=keys
            )

    def _retire(self, slot: _ArtifactSlot) -> None:
        artifact, slot.artifact = slot.artifact, None
        if artifact and not artifact.users:
            self._close(artifact)

    def _close(self, artifact: SourceArtifact) -> None:
        task = asyncio.create_task(artifact.loader.aclose())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


@contextlib.asynccontextmanager
async def fetch_deadline(timeout: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(parse_duration(timeout)):
            yield
    except TimeoutError:
        message = f"timed out after {timeout} while fetching the sources"
        raise FlotilError(message, retryable=True) from None


def offline_target(bundle: Bundle, member: Member) -> RenderTarget:
    return member_target(RenderTarget(bundle=bundle.name, namespace=bundle.namespace), member, {})


def _slot_name(rollout_id: str, sources: Iterable[SourceStatus]) -> str:
    """Each commit has a slot, or one that changed nothing would keep an old checkout on disk."""
    return " ".join((rollout_id, *(each.revision for each in sources)))


async def _with_unchanged_files(
    bundle: BundleResource, artifact: SourceArtifact, members: Sequence[Member]
) -> tuple[SourceStatus, ...]:
    """Return the artifact's sources, dated from earlier commits if that keeps the rollout."""
    first, status = bundle.project_source, bundle.status
    own, old = artifact.sources[len(first) :], status.sources[len(first) :]
    has_moved = own != unchanged.fetched(old)
    is_known = any(each.digest for each in old) and not (has_moved or members)
    if is_known and matches_spec(bundle, status.rollout_id, status.sources):
        return *first, *old
    files: dict[str, list[str]] = {}
    if any(source.git or source.oci for source in artifact.bundle._spec.sources):
        targets = (offline_target(artifact.bundle, artifact.additions.add_to(m)) for m in members)
        with contextlib.suppress(FlotilError):  # Each cluster's render will report it.
            async with fetch_deadline(bundle.spec.timeout):
                files = await artifact.renderer.digest_files(targets)
    new = [structs.replace(x, digest=_keyed(bundle.salt, files.get(x.source))) for x in own]
    known = {each.source: each for each in old}
    dated = *first, *(unchanged.following(known.get(each.source), each) for each in new)
    # A commit is also the way to try again what has failed.
    is_retry = status.clusters.failed and has_moved
    is_same = not is_retry and matches_spec(bundle, status.rollout_id, dated)
    return dated if is_same else (*first, *new)


def _keyed(key: str, digests: list[str] | None) -> str:
    text = " ".join(sorted(digests or ())).encode()
    return hmac.digest(key.encode(), text, "sha256").hex()[:16] if digests else ""


def _allowlist(bundle: BundleResource) -> Allowlist | None:
    return Allowlist.of(bundle.project) if bundle.project else None


def _varies(bundle: Bundle) -> bool:
    return any(source.varies_by_cluster for source in bundle._spec.sources)


def _statuses(found: Iterable[SourceRevision]) -> list[SourceStatus]:
    return [SourceStatus(source=each.source, revision=each.revision) for each in found]


def _check_published(found: Iterable[SourceStatus], spec: TargetSpec, *, whole: bool) -> None:
    """Refuse a source that the leader did not publish. Unless `whole`, it may have had more."""
    published = {*unchanged.fetched(spec.sources)}
    moved = {*found} ^ published if whole else {*found} - published
    if moved:
        message = f"{min(each.source for each in moved)} has changed since this rollout began"
        raise SourceMovedError(message, retryable=True)
