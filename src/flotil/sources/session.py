"""The context that fetchers and renderers are given, with the state that one run shares.

Every run imports this module, so the disk cache is imported only when it is needed.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from flotil.errors import InputError, Suggestion
from flotil.manifests import limits
from flotil.sources.concurrency import TaskCache
from flotil.sources.config_objects import ConfigObject, read_config_object
from flotil.sources.inputs import Source, SpecSource
from flotil.sources.model import ConfigReader, RenderTarget, SourceAccess, SourceRevision
from flotil.sources.remote.credentials import SourceCredentials, credentials_from
from flotil.sources.remote.retries import AccessRefusedError, HostUnavailableError
from flotil.spec.base import SecretRef
from flotil.spec.helm import ConfigObjectRef

if TYPE_CHECKING:
    from flotil.sources.remote.cache import DiskCache

T = TypeVar("T")

_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # A command prints the warnings of its result instead.


class ClusterRequiredError(InputError):
    """A source must read from a cluster, and none is available yet."""


def local_path_error(name: str) -> InputError:
    return InputError(
        f"{name}: a local path cannot be read here",
        remedy="Use a remote git or oci source, a url, a configMap or a secret.",
    )


class Workspace:
    """The temporary folders and cache entries that a run holds until it ends."""

    def __init__(self) -> None:
        self.held = ExitStack()
        self._temporary: Path | None = None

    def scratch(self) -> Path:
        """Create a private folder that is removed when the run ends."""
        import tempfile

        try:
            # One parent holds them all, so that a long run keeps no state for removed folders.
            if not (self._temporary and self._temporary.is_dir()):
                made = tempfile.TemporaryDirectory(prefix="flotil-", ignore_cleanup_errors=True)
                self._temporary = Path(self.held.enter_context(made)).resolve()
            return Path(tempfile.mkdtemp(dir=self._temporary))
        except OSError as error:
            raise InputError(
                f"cannot make a temporary folder: {error.strerror}", remedy="Set TMPDIR."
            ) from None

    @cached_property
    def home(self) -> Path:
        return self.scratch()

    @cached_property
    def cache(self) -> DiskCache:
        from flotil.sources.remote.cache import DiskCache, default_folder

        try:
            return DiskCache(default_folder(), self.held)
        except (OSError, RuntimeError):
            # The home folder may be read-only or missing. Every run then fetches its sources.
            return DiskCache(self.scratch(), self.held)


@dataclass(frozen=True)
class SourceContext:
    """What a source can use while it loads. The copies of one context share their caches."""

    access: SourceAccess
    config_reader: ConfigReader | None = None
    pins: Sequence[SourceRevision] = ()
    target: RenderTarget | None = None
    """The cluster to render for. It is None while sources are only being resolved."""
    decryption: str | None = None
    """The name of the Secret that holds the SOPS keys."""
    source: SpecSource | None = None
    """The Bundle's source that is being loaded, whose `verify` covers all that it fetches."""
    once: TaskCache = field(default_factory=TaskCache)
    workspace: Workspace = field(default_factory=Workspace)
    warnings: set[str] = field(default_factory=set)
    """Warnings about fetching. A source is fetched only once, so every later load repeats them."""

    def for_source(self, source: Source) -> SourceContext:
        return replace(self, source=source if isinstance(source, SpecSource) else None)

    async def close(self) -> None:
        with self.workspace.held:
            await self.once.close()

    def environment(self, **extra: str) -> dict[str, str]:
        return {**os.environ, **extra} if self.access.local else self.bare_environment(**extra)

    def bare_environment(self, **extra: str) -> dict[str, str]:
        """Return an environment that gives a program none of this machine's settings or keys."""
        home = str(self.workspace.home)
        return {"PATH": os.environ.get("PATH", os.defpath), "HOME": home, "TMPDIR": home, **extra}

    def pinned(self, source: str, form: re.Pattern[str]) -> str | None:
        """Return the revision that the run is pinned to. It is validated, since it is untrusted."""
        revision = {pin.source: pin.revision for pin in self.pins}.get(source)
        if revision is not None and not form.fullmatch(revision):
            raise InputError(f"{source}: the pinned revision is not valid")
        return revision

    async def pin(self, key: Hashable, value: T) -> T:
        """Return the first value given for a key, so that clusters with their own logins agree."""

        async def first() -> T:
            return value

        return await self.once(("pin", key), first)

    @property
    def tenant(self) -> str:
        return self.config_reader.namespace if self.config_reader else ""

    async def shared(
        self, name: str, key: Hashable, ask: Callable[[], Awaitable[T]], size_of: Callable[[T], int]
    ) -> T:
        """Make one request for the tenant's loaders that need it now. The key names the login."""
        with limits.separate_quota():  # One Bundle's other sources must not fail it for all.
            answers = self.access.shared.in_memory
            answer = await answers.get((self.tenant, key), lambda _: ask(), size_of)
        limits.reserve(name, size_of(answer))
        return answer

    async def cached(
        self, key: tuple[str, ...], fill: Callable[[Path], Awaitable[None]], login: Hashable = None
    ) -> Path:
        """Return a folder that `fill` wrote, in this run or an earlier one. It is read-only.

        Of the loaders that ask for it at once with one login, only the first fills or checks it.
        """
        key, cache, own = self.cache_key(key), self.workspace.cache, list[Path]()

        async def first(_: Path | None) -> Path:
            own.append(await cache.get(key, fill))
            return own[0]

        async def get() -> Path:
            if login is None:
                return await cache.get(key, fill)
            with limits.separate_quota():
                whole = await self.access.shared.in_memory.get((key, login), first, patience=None)
            return own[0] if own else await cache.get(key, fill, whole)

        return await self.once(("cached", key), get)

    async def private_folder(
        self, key: Hashable, fill: Callable[[Path], Awaitable[None]], login: Hashable
    ) -> Path:
        """Like `cached`, but only this process has ever written the folder."""
        key, folders = (self.tenant, key, login), self.access.shared.folders
        return await self.once(key, lambda: folders.hold(key, fill, self.workspace.held))

    def quota(self) -> AbstractContextManager[object]:
        """Put a block, and the tasks that it starts, under a tenant's limits or the local ones."""
        return limits.quota_for(None if self.access.local else self.tenant)

    async def ask_host(
        self,
        key: tuple[str, ...],
        ask: Callable[[], Awaitable[bytes]],
        *,
        resolves_to: Callable[[bytes], str] | None = None,
    ) -> bytes:
        """Return a host's answer about a pinned revision, or its last one while it is away.

        A key starts with a kind and a repository, and ends with the revision. Any other error
        forgets the answer, and a refusal of access holds back all those of the repository.

        With `resolves_to` the revision is one that moves, such as a tag. The host must then answer,
        and its answer is kept for the pinned revision that this function finds in it.
        """
        cache, access, key = self.workspace.cache, self.cache_key(key[:2]), self.cache_key(key)
        try:
            answer = await ask()
        except HostUnavailableError as error:
            if resolves_to or cache.recall(access) is None or (last := cache.recall(key)) is None:
                raise
            self.warnings.add(text := f"{error.message}. Using the pinned revision from the cache.")
            _log.warning("%s", text)  # A hub's polls have no result to hold it.
            return last
        except InputError as error:
            cache.forget(key)
            if isinstance(error, AccessRefusedError):
                cache.forget(access)
            raise
        cache.remember(access, b"")
        cache.remember((*key[:-1], resolves_to(answer)) if resolves_to else key, answer)
        return answer

    def cache_key(self, key: tuple[str, ...]) -> tuple[str, ...]:
        # Tenants share no entries, or one's index could name a package that another fetched.
        return ("local" if self.access.local else f"confined/{self.tenant}", *key)

    async def find_config_object(self, kind: str, name: str) -> ConfigObject | None:
        reader = self._reader_for(f"{kind}/{name}")
        return await self.once((reader, kind, name), lambda: read_config_object(reader, kind, name))

    async def config_object(self, kind: str, name: str) -> ConfigObject:
        if found := await self.find_config_object(kind, name):
            return found
        raise InputError(
            f"{kind}/{self._reader_for(name).namespace}/{name}: not found",
            remedy="Create it first: a bundle cannot read what it has yet to apply.",
            retryable=True,
        )

    async def referenced_object(
        self, ref: ConfigObjectRef, *, optional: bool
    ) -> tuple[ConfigObject | None, SourceRevision]:
        """Read what `valuesFrom` or `varsFrom` names. An absent object has a revision too."""
        reader, context = self._reader_for(f"{ref.kind}/{ref.name}"), self
        if ref.namespace and ref.namespace != reader.namespace:
            if self.config_reader:
                raise InputError(
                    f"{ref.kind}/{ref.namespace}/{ref.name}: a Bundle on a hub reads only from its "
                    f"own namespace, {reader.namespace}",
                    remedy="Put the object there, and remove `namespace` beside its name.",
                )
            context = replace(self, config_reader=replace(reader, namespace=ref.namespace))
        read = context.find_config_object if optional else context.config_object
        found = await read(ref.kind, ref.name)
        return found, found.revision if found else SourceRevision(
            f"{ref.kind}/{ref.name}", "absent"
        )

    async def decryption_keys(self, name: str) -> ConfigObject:
        reader = self._reader_for(f"Secret/{name}")
        context = replace(self, config_reader=reader.for_keys or reader)
        return await context.config_object("Secret", name)

    def _reader_for(self, what: str) -> ConfigReader:
        if self.config_reader:
            return self.config_reader
        if self.target and (client := self.target.client):
            return ConfigReader(client, self.target.namespace or client.namespace)
        raise ClusterRequiredError(
            f"{what}: reading it needs a cluster", remedy=Suggestion("Name one with --context.")
        )

    async def credentials(self, ref: SecretRef | None) -> SourceCredentials:
        if ref is None:
            return SourceCredentials()
        secret = await self.config_object("Secret", ref.name)
        return credentials_from(secret.data, secret.revision.source)
