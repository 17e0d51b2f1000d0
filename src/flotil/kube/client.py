"""A client for the verbs of the Kubernetes API, on one cluster.

A write may be sent again after a lost response, so callers add a precondition where that matters.
The client logs nothing: it passes the server's warnings to the request's `warn` callback. The
server's errors and warnings about a write to a Secret are withheld.
"""

import asyncio
import builtins
import copy
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias

from flotil.errors import InputError
from flotil.kube import secret_writes, wire
from flotil.kube.config import Config
from flotil.kube.discovery import Discovery, discover
from flotil.kube.errors import ApiError
from flotil.kube.resource import Resource, segment
from flotil.kube.retry import Timeouts
from flotil.kube.watch import Collection, Listing, WatchEvent
from flotil.manifests import Json, maps

Warn: TypeAlias = Callable[[str], None] | None


class Identity:
    """The user that a connection acts as, which `current_user` asks the server for once."""

    def __init__(self) -> None:
        self.user: str | None = None
        self.asking = asyncio.Lock()


class Client:
    """Sends at most `concurrency` requests at once, not counting watches.

    With `metadata_only`, a response is a PartialObjectMetadata, or the whole object if the server
    does not support that. With `max_depth`, anything nested more deeply in a response is read as
    null, so such a client must not write back what it has read.
    """

    def __init__(
        self,
        config: Config,
        *,
        concurrency: int = 64,
        timeouts: Timeouts | None = None,
        max_depth: int | None = None,
    ) -> None:
        # Importing aiohttp here keeps the commands that need no cluster fast.
        from flotil.kube.transport import Transport

        if concurrency < 1:
            raise InputError(f"concurrency must be at least 1, not {concurrency}")
        self.name = config.name
        self.namespace = config.namespace
        self.concurrency = concurrency
        self.identity = Identity()
        self.upcoming: Sequence[Resource] = ()
        """For a preview, the resources that count as served although their CRDs are yet to come."""
        self._timeouts = timeouts or Timeouts()
        self._transport = Transport(config, concurrency, self._timeouts, max_depth)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    @property
    def written_at(self) -> float:
        """The time of the last successful write or dry run, on the monotonic clock."""
        return self._transport.written_at

    def with_few_reads(self, count: int) -> Self:
        """Return a view that sends only `count` reads at once, and so opens fewer connections.

        Close this client, and not the view.
        """
        view = copy.copy(self)
        view._transport = self._transport.with_few_reads(count)
        return view

    async def probe(self) -> None:
        """Raise UnreachableError unless the server answers one request, which is not repeated."""
        await self._transport.probe()

    async def discover(self) -> Discovery:
        """Fetch the resources that the cluster serves now. Only a `ClientPool` skips asking."""
        found = await self._discover()
        return found.with_resources(self.upcoming) if self.upcoming else found

    async def _discover(self) -> Discovery:
        return await discover(self._transport)

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        content_type: str = wire.JSON,
        metadata_only: bool = False,
        warn: Warn = None,
    ) -> Json:
        """Send any request whose response is a JSON object. `path` must already be URL-escaped."""
        if not path.startswith("/") or not path.isprintable() or " " in path:
            raise InputError(f"{path!r} is not a quoted path that starts with '/'")
        secret = secret_writes.written_secret(method, path)
        try:
            return await self._transport.call(
                method,
                path,
                query=query,
                accept=wire.METADATA if metadata_only else wire.JSON,
                body=None if body is None else wire.encode(body, content_type),
                content_type=content_type,
                warn=secret_writes.withhold_warnings(secret, warn) if secret and warn else warn,
            )
        except ApiError as error:
            if secret:
                secret_writes.withhold_error(error)
            raise

    async def get(
        self, resource: Resource, namespace: str, name: str, *, metadata_only: bool = False
    ) -> Json | None:
        """Return the object, or None if it does not exist.

        Its metadata is found even while its CRD does not serve the resource's version.
        """
        if metadata_only:
            return await self._at_any_version("GET", resource, namespace, name, metadata_only=True)
        return await self._request_or_none("GET", resource.object_path(namespace, name))

    async def list(
        self,
        resource: Resource,
        namespace: str = "",
        *,
        labels: str = "",
        fields: str = "",
        metadata_only: bool = False,
    ) -> Listing:
        """Return every matching object, from one consistent snapshot."""
        collection = Collection(self._transport, resource, namespace, labels, fields, metadata_only)
        return await collection.list()

    def watch(
        self,
        resource: Resource,
        namespace: str = "",
        *,
        labels: str = "",
        fields: str = "",
        metadata_only: bool = False,
        since: str | None = None,
    ) -> AsyncGenerator[Listing | WatchEvent, None]:
        """Yield a Listing and then events, forever. A later Listing replaces all earlier state.

        Given `since`, the resourceVersion of an earlier Listing, start with the events after it.
        The caller sets the deadline, and closes the generator with `contextlib.aclosing`.
        """
        collection = Collection(self._transport, resource, namespace, labels, fields, metadata_only)
        return collection.watch(self._timeouts, since)

    async def apply(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        body: Json,
        *,
        manager: str,
        force: bool = True,
        dry_run: bool = False,
        metadata_only: bool = False,
        warn: Warn = None,
    ) -> Json:
        """Send a server-side apply. Unknown fields are errors."""
        query = _write_query(manager, dry_run)
        # An apply rejects unknown fields at any validation level. A stricter level only makes the
        # server parse the body again to look for duplicate keys, which our JSON cannot have.
        query |= {"fieldValidation": "Ignore", "force": "true" if force else "false"}
        return await self.request(
            "PATCH",
            resource.object_path(namespace, name),
            query=query,
            body=body,
            content_type=wire.APPLY,
            metadata_only=metadata_only,
            warn=warn,
        )

    async def create(
        self,
        resource: Resource,
        namespace: str,
        body: Json,
        *,
        manager: str = "flotil",
        dry_run: bool = False,
        strict: bool = False,
        metadata_only: bool = False,
        warn: Warn = None,
    ) -> Json:
        """Create an object. With `strict`, unknown fields are errors."""
        return await self.request(
            "POST",
            resource.path(namespace),
            query=_write_query(manager, dry_run, strict),
            body=body,
            metadata_only=metadata_only,
            warn=warn,
        )

    async def replace(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        body: Json,
        *,
        manager: str = "flotil",
        dry_run: bool = False,
        subresource: str = "",
        metadata_only: bool = False,
        warn: Warn = None,
    ) -> Json:
        return await self.request(
            "PUT",
            resource.object_path(namespace, name, subresource),
            query=_write_query(manager, dry_run),
            body=body,
            metadata_only=metadata_only,
            warn=warn,
        )

    async def patch(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        patch: Json | builtins.list[Json],
        *,
        manager: str = "flotil",
        dry_run: bool = False,
        strict: bool = False,
        subresource: str = "",
        metadata_only: bool = False,
        warn: Warn = None,
    ) -> Json:
        """Send a map as a merge patch, or a list as a JSON patch."""
        style = "merge" if isinstance(patch, dict) else "json"
        return await self.request(
            "PATCH",
            resource.object_path(namespace, name, subresource),
            query=_write_query(manager, dry_run, strict),
            body=patch,
            content_type=f"application/{style}-patch+json",
            metadata_only=metadata_only,
            warn=warn,
        )

    async def delete(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        *,
        uid: str | None = None,
        resource_version: str | None = None,
        propagation: str = "Background",
        dry_run: bool = False,
        warn: Warn = None,
    ) -> Json | None:
        """Return the server's Status or the deleted object, or None if it did not exist."""
        options: Json = {
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "propagationPolicy": propagation,
        }
        # An empty precondition is sent too, so that the delete fails instead of being unguarded.
        given = {"uid": uid, "resourceVersion": resource_version}
        if preconditions := {key: value for key, value in given.items() if value is not None}:
            options["preconditions"] = preconditions
        if dry_run:
            # The server ignores dryRun in the query when a delete has a body.
            options["dryRun"] = ["All"]
        return await self._at_any_version(
            "DELETE", resource, namespace, name, body=options, warn=warn
        )

    async def _at_any_version(
        self, method: str, resource: Resource, namespace: str, name: str, **options: Any
    ) -> Json | None:
        """Send a request that means the same at every version. Return None if there is no object.

        A version that a CRD has just gained or lost answers 404 too, although the object exists.
        Only the answer for an absent object names it.
        """
        try:
            return await self.request(method, resource.object_path(namespace, name), **options)
        except ApiError as error:
            if error.status != 404:
                raise
            if not resource.group or f'"{name}" not found' in error.message:
                return None
        group = await self._request_or_none("GET", f"/apis/{segment(resource.group, 'API group')}")
        for served in maps(group, "versions"):
            path = replace(resource, version=served["version"]).object_path(namespace, name)
            if found := await self._request_or_none(method, path, **options):
                return found
        return None

    async def _request_or_none(self, method: str, path: str, **options: Any) -> Json | None:
        try:
            return await self.request(method, path, **options)
        except ApiError as error:
            if error.status != 404:
                raise
            return None


def _write_query(manager: str, dry_run: bool, strict: bool = False) -> dict[str, str]:
    query = {"fieldManager": manager} | ({"dryRun": "All"} if dry_run else {})
    return query | ({"fieldValidation": "Strict"} if strict else {})
