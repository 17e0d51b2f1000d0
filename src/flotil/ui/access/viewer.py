"""The person behind a request, and what the hub's RBAC lets them do."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator

from flotil.engine import Cluster
from flotil.errors import ClusterError
from flotil.kube import CredentialError, is_allowed
from flotil.ui.errors import SessionExpiredError
from flotil.util.tasks import for_each

CONCURRENCY = 8

_REMEMBERED = 10.0
"""A right that is taken away, or a token that is revoked, counts for this many more seconds."""
_OWNER_WAITS = 2.0
_MAX_ANSWERS = 10_000


class Viewer:
    """`hub` is a connection with the viewer's own credentials, which no other viewer uses.

    The owner is who started the dashboard, and so may read all that it has read.
    """

    def __init__(
        self,
        hub: Cluster | None,
        *,
        is_owner: bool = False,
        user: str | None = None,
        expires: float = math.inf,
    ) -> None:
        self.hub, self.is_owner, self.user, self.expires = hub, is_owner, user, expires
        self._answers: dict[tuple[str, ...], tuple[float, bool]] = {}
        self._silent_until = 0.0

    @property
    def has_expired(self) -> bool:
        return time.time() >= self.expires

    async def may_read(self, verb: str, group: str, resource: str, namespace: str) -> bool:
        """Decide whether cached data may be shown. If the hub does not say, this raises."""
        return self.is_owner or await self._may(verb, group, resource, namespace)

    async def may_write(self, verb: str, group: str, resource: str, namespace: str) -> bool:
        """Say whether to offer an action. The owner's pages stay up while the hub is down."""
        if not self.is_owner:
            return await self._may(verb, group, resource, namespace)
        if time.monotonic() >= self._silent_until:
            try:
                async with asyncio.timeout(_OWNER_WAITS):
                    return await self._may(verb, group, resource, namespace)
            except (ClusterError, TimeoutError):
                self._silent_until = time.monotonic() + _REMEMBERED
        return True

    async def ask_ahead(
        self, check: Callable[[str], Awaitable[bool]], namespaces: Collection[str]
    ) -> None:
        """Have a check's answers remembered, without waiting for one namespace after another."""
        if not await check(""):
            await for_each(namespaces, check, CONCURRENCY)

    @contextlib.contextmanager
    def acting(self) -> Iterator[Cluster]:
        """Give the viewer's connection, and end the sign-in if the hub rejects its token."""
        assert self.hub is not None
        if self.has_expired:
            raise SessionExpiredError
        try:
            yield self.hub
        except CredentialError:
            if self.is_owner:
                raise
            self.expires = 0
            raise SessionExpiredError from None

    async def _may(self, verb: str, group: str, resource: str, namespace: str) -> bool:
        """Ask about all namespaces first, since one answer then serves for each."""
        if namespace and await self._may(verb, group, resource, ""):
            return True
        key, now = (verb, group, resource, namespace), time.monotonic()
        until, allowed = self._answers.get(key, (0.0, False))
        if now >= until:
            with self.acting() as hub:
                allowed = await is_allowed(hub._client, *key)
            if len(self._answers) >= _MAX_ANSWERS:
                self._answers.clear()
            self._answers[key] = now + _REMEMBERED, allowed
        return allowed
