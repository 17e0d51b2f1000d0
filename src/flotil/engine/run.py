"""One run of one bundle on one cluster, as the engine's callers see it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from flotil.engine import pipeline
from flotil.engine.context import RunContext
from flotil.engine.depends_on import (
    ExportNow,
    peek_export,
    read_dependency,
    render_with_dependencies,
    render_with_exports,
)
from flotil.engine.history.failures import record_later_failure
from flotil.engine.history.reader import read_stored, records_of
from flotil.engine.history.records import HistoryRecord
from flotil.engine.history.rollback import render_rollback
from flotil.engine.inventory.entries import Entries
from flotil.engine.inventory.record import Inventory
from flotil.engine.masking.plans import fingerprint_of
from flotil.engine.model.bundle import Bundle
from flotil.engine.model.cluster import Cluster
from flotil.engine.model.events import Event
from flotil.engine.model.plan import Plan
from flotil.engine.model.rendered import Rendered
from flotil.engine.model.result import Result, RunError
from flotil.engine.model.status import BundleStatus
from flotil.engine.ownership.owner_labels import BundleId
from flotil.engine.prune.verify_removed import check_nothing_is_left
from flotil.engine.releases import ReleaseTracker
from flotil.engine.render.renderer import Renderer
from flotil.engine.render.substitution import check_run_variables
from flotil.engine.request import Request, Verb
from flotil.engine.status import read_status
from flotil.engine.upcoming import Upcoming
from flotil.engine.wait.checks import await_checks
from flotil.engine.wait.exports import collect_exports
from flotil.errors import ClusterError, FlotilError
from flotil.kube import Client, read_when_unlocked
from flotil.sources.loader import Loader
from flotil.sources.model import RenderTarget
from flotil.spec.bundle import Export
from flotil.spec.run_settings import Dependency

# This is long enough to read the objects of a bundle's readiness checks on a slow cluster.
_CHECKS_WITHIN = 15.0


class Run:
    """Render a bundle, and then `preview` it, `execute` it or read its `status`.

    The request's timeout counts from the moment that the run is made, and covers all of its
    calls. Those three close the run when they end, so a second one needs `with_new_deadline`.
    """

    def __init__(
        self, request: Request, cluster: Cluster, on_event: Callable[[Event], object] | None = None
    ) -> None:
        self.request = request
        self._context = RunContext(request, cluster, on_event)
        self._releases: dict[str, ReleaseTracker] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._context.aclose()

    @property
    def bundle_id(self) -> BundleId:
        return self._context.bundle_id

    @property
    def cluster(self) -> Cluster:
        return self._context.connection

    @property
    def client(self) -> Client:
        return self._context.client

    @property
    def verb(self) -> Verb:
        """The request's verb, or RELEASE once a DESTROY has found the deletion policy `orphan`."""
        return self._context.verb

    @property
    def inventory(self) -> Inventory:
        """The inventory as this run last read or wrote it."""
        return self._context.store.latest

    @property
    def locked_entries(self) -> Entries | None:
        """The entries that this run is about to store, or None if it has not taken the lock."""
        return self._context.lock.entries if self._context.lock else None

    @property
    def found_objects(self) -> bool:
        """Whether `execute` found any object to act on."""
        return bool(self._context.report.statuses)

    @property
    def render_target(self) -> RenderTarget:
        """The cluster as a kubeconfig context, which has no fleet labels or variables."""
        context = self._context
        return RenderTarget(
            bundle=context.bundle_id.name,
            namespace=context.bundle_id.namespace,
            cluster=context.cluster,
            client=context.client,
            config=context.connection._config,
        )

    def deadline(self, phase: str = "") -> AbstractAsyncContextManager[None]:
        """End a block with DeadlineError at the run's deadline. `phase` says what it is doing."""
        return self._context.in_time(phase)

    def with_new_deadline(self) -> "Run":
        """Return a run of the same request with a new deadline, which masks the same secrets."""
        other = Run(self.request, self._context.connection)
        other._context.store, other._context.spec = self._context.store, self._context.spec
        other._context.masker.update(self._context.masker)
        return other

    async def render(self, vars: Mapping[str, str] | None = None) -> Rendered:
        """Read the bundle's sources, and render them for `render_target`."""
        bundle, vars = self.request.bundle, dict(vars or {})
        assert isinstance(bundle, Bundle)
        check_run_variables(bundle._spec, vars)
        async with Loader() as loader:
            target = replace(self.render_target, vars=vars, run_vars=vars)
            return await self.render_with(
                Renderer(bundle, loader), target, vars, "reading the sources"
            )

    async def render_with(
        self, renderer: Renderer, target: RenderTarget, vars: Mapping[str, str], phase: str = ""
    ) -> Rendered:
        """Render with a renderer that clusters share. `vars` win over dependencies' exports."""
        # A second render for one cluster, as with other secret values, must get the same revisions.
        releases = self._releases.setdefault(target.cluster, ReleaseTracker(self._context))
        async with self.deadline(phase):
            render = partial(releases.render, renderer)
            return await render_with_dependencies(self._context, render, target, vars)

    async def render_given(
        self, renderer: Renderer, target: RenderTarget, exported: Mapping[str, str]
    ) -> Rendered:
        """Render with these exports as variables. The caller has checked the dependencies."""
        releases = self._releases.setdefault(target.cluster, ReleaseTracker(self._context))
        async with self.deadline("reading the sources"):
            return await render_with_exports(partial(releases.render, renderer), target, exported)

    async def render_rollback(
        self, to: int | None = None, *, digest: str | None = None
    ) -> Rendered:
        """Return the stored manifests of the record `to`, or else of the last good revision.

        `preview` and `execute` take them like any render. Raises RollbackError.
        """
        async with self.deadline("reading the stored manifests"):
            return await render_rollback(self._context, to, digest)

    async def read_dependency(self, dependency: Dependency, *, exports: bool) -> dict[str, Any]:
        """Raise DependencyError unless the dependency is ready, and return its exports if asked."""
        async with self.deadline(f"checking bundle {dependency.name}"):
            return await read_dependency(self._context, dependency, with_exports=exports)

    async def peek_export(self, export: Export, namespace: str) -> ExportNow | None:
        """Read an export of the bundle in that namespace, without waiting for it to be set."""
        async with self.deadline(f"reading the export {export.key!r}"):
            return await peek_export(self._context, export, namespace)

    async def preview(
        self, rendered: Rendered | None = None, upcoming: Upcoming | None = None
    ) -> Plan:
        """Plan the request without writing. DESTROY and RELEASE take no manifests."""
        self._context.use(rendered or Rendered())
        return await pipeline.preview(self._context, upcoming)

    async def execute(self, rendered: Rendered | None = None) -> Result:
        """Plan the request and carry it out. Raises RunError with the result if anything fails."""
        self._context.use(rendered or Rendered())
        return await pipeline.execute(self._context)

    async def status(self, rendered: Rendered | None = None) -> BundleStatus:
        """Read health and drift. Without manifests, drift is judged from the inventory."""
        self._context.use(rendered or Rendered())
        return await read_status(self._context, compare=rendered is not None)

    def failure(self, error: ClusterError) -> RunError:
        """Report an error that came before `execute`, and wrap it as `execute` would have."""
        self._context.report.failed(error)
        return RunError(self._context.report.result())

    def renders_match(self, one: Rendered, other: Rendered) -> bool:
        """Whether two renders give the same objects, apart from values that charts generate."""
        masker = self._context.masker
        masker.add(one.secrets | other.secrets)
        bodies = ([manifest.body for manifest in each.manifests] for each in (one, other))
        return fingerprint_of(masker, next(bodies)) == fingerprint_of(masker, next(bodies))

    async def read_inventory(self, *, when_unlocked: bool = False) -> Inventory:
        store = self._context.store
        async with self.deadline():
            if when_unlocked:
                return await read_when_unlocked(store, lambda _: None, self.request.lock_seen)
            return await store.read()

    async def read_history(self) -> tuple[HistoryRecord, ...]:
        """Return the bundle's records, newest first. There are none if it has no inventory."""
        return records_of(await self.read_inventory())

    async def read_stored(self, number: int, *, digest: str | None = None) -> Rendered:
        """Return the manifests and settings of a record, or raise RollbackError with the reason.

        `digest` is the record's as the caller remembers it. Other content is then refused.
        """
        async with self.deadline("reading the stored manifests"):
            return await read_stored(self._context, number, digest)

    async def record_failure(self, *errors: FlotilError, revision: str = "") -> None:
        """Record a failure that came outside `execute`, if the bundle has an inventory.

        After a SoakError, CheckError or WaitError, the revision on the cluster is no longer good,
        unless `revision` is given and the cluster has another by now.
        """
        await record_later_failure(self._context, errors, revision)

    async def read_exports(self, exports: Sequence[Export]) -> dict[str, Any]:
        async with self.deadline():
            return await collect_exports(self._context, exports)

    async def failing_check(self) -> str:
        """Describe one of the Bundle's readiness checks that does not hold, if there is one."""
        try:
            async with asyncio.timeout(_CHECKS_WITHIN):
                await await_checks(self._context, self._context.spec.readiness_checks)
        except TimeoutError:
            return self._context.phase
        return ""

    async def check_removed(self) -> None:
        """Search the whole cluster, and raise NotRemovedError if anything of the bundle is left."""
        await check_nothing_is_left(self._context)
