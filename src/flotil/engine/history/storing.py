"""Store a run's manifests while it waits for its objects, and remove what history has let go."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable
from functools import cached_property

from flotil.engine.changeset import ChangeSet
from flotil.engine.history import archive, snapshot
from flotil.engine.history.archive import Archive, ArchiveError
from flotil.engine.history.keys import MissingKeyError, system_namespace
from flotil.engine.history.records import History, HistoryRecord
from flotil.engine.hooks.annotations import has_hook_annotation
from flotil.engine.model.plan import Action
from flotil.engine.model.rendered import Rendered
from flotil.engine.model.result import Actuation
from flotil.errors import ClusterError
from flotil.kube import ApiError
from flotil.manifests import ObjectRef, kinds
from flotil.spec import BundleSpec

STORE_ERRORS = (ArchiveError, MissingKeyError, ClusterError)
_POLL_SECONDS = 0.05


class ManifestStore:
    """One run's access to the stored manifests. The run holds the lock whenever it writes."""

    def __init__(self, change_set: ChangeSet) -> None:
        self._run, self._change_set = change_set.run, change_set
        self.archive = Archive(self._run.client, self._run.bundle_id)
        self.unread: dict[str, Exception] = {}
        """The digests that `find` could not compare, each with the cause."""
        self.applied = asyncio.Event()
        """Set once the run has written all the objects that it is going to."""

    @cached_property
    def key_namespaces(self) -> set[str]:
        """The namespaces that hold a key to this run's manifests."""
        change_set, own = self._change_set, self._run.bundle_id.namespace
        desired = (
            *(step.desired for step in change_set.steps.values()),
            *change_set.hooks.declared,
        )
        refs = [(each.ref, each.has_secrets) for each in desired]
        refs += [(ref, False) for ref in change_set.ignored]
        for body in (each.body for each in self._run.rendered.manifests):
            if has_hook_annotation(body["metadata"]):  # Those that do not run are stored too.
                ref = ObjectRef.of(body)
                resource = change_set.snapshot.discovery.find(*ref.group_kind)
                namespace = "" if resource and not resource.namespaced else ref.namespace or own
                refs.append((ref._replace(namespace=namespace), False))
        return namespaces_with_keys(refs, own)

    async def find(self, candidates: Iterable[HistoryRecord]) -> HistoryRecord | None:
        """Return the first of these records whose stored manifests are this run's."""
        for record in {each.digest: each for each in candidates}.values():
            try:
                if await self.archive.holds(record.digest, self._identity):
                    return record
            except (ApiError, ArchiveError) as error:
                self.unread[record.digest] = error
        return None

    async def store_own(self, history: History) -> str:
        """Store the run's manifests, and return their digest. Raises one of `STORE_ERRORS`."""
        run = self._run
        compressed = await archive.compress(snapshot.encode(run.rendered, run.spec))
        await self._await_turn()
        return await self._store(compressed, self._identity, self.key_namespaces, history)

    async def store(
        self, rendered: Rendered, spec: BundleSpec, namespaces: Collection[str], history: History
    ) -> str:
        """Like `store_own`, for other manifests, whose namespaces exist."""
        compressed = await archive.compress(snapshot.encode(rendered, spec))
        identity = snapshot.identity_of(rendered, spec)
        return await self._store(compressed, identity, namespaces, history)

    async def tidy(self, history: History) -> set[str]:
        """Look for unused Secrets, and delete unused keys. Return the namespaces of those."""
        run, steps = self._run, self._change_set.steps
        oldest = min((each.content for each in history.records if each.stored), default=None)
        unused = {ns for ns, last in history.keys.items() if oldest is None or last < oldest}
        unused = unused - self.key_namespaces if history.limit else set(history.keys)
        with contextlib.suppress(ClusterError):
            if history.secrets:
                await self.archive.look()
            created = (
                steps.get(kinds.namespace_ref(each)) for each in history.keys.keys() - unused
            )
            back = [step.ref.name for step in created if step and step.action is Action.CREATE]
            if back:
                await self._await_turn()
            async with run.writing():
                await self.archive.keys.bring_back(back)
                await self.archive.keys.remove(unused)
            return unused
        return set()

    async def remove(self, history: History) -> None:
        """Delete all the stored manifests and their keys."""
        own, entries = self._run.bundle_id.namespace, self._change_set.snapshot.inventory.entries
        keys = set(history.keys)
        if is_older := bool(entries) and not any(each.wrote for each in history.records):
            # A first change may have been killed after it had stored what it found.
            keys |= namespaces_with_keys(((ref, True) for ref in entries), own)
        try:
            if history.secrets or is_older:
                await self.archive.look()
                async with self._run.writing():
                    await self.archive.prune(())
                    await self.archive.keys.remove(keys)
        except ApiError as error:
            if error.status != 403:
                raise
            if any(each.stored for each in history.records):
                label = f"flotil.dev/inventory-of={self._run.bundle_id.hash}"
                self._run.report.warn(
                    f"the stored manifests stay in the Secrets labelled {label}: {error.message}"
                )

    @cached_property
    def _identity(self) -> bytes:
        return snapshot.identity_of(self._run.rendered, self._run.spec)

    async def _store(
        self, compressed: bytes, identity: bytes, namespaces: Collection[str], history: History
    ) -> str:
        async with self._run.writing():
            keys = await self.archive.keys.obtain(namespaces, history.keys)
            sealed = archive.seal(compressed, identity, namespaces, keys)
            await self.archive.write(sealed)
        return sealed.digest

    async def _await_turn(self) -> None:
        """Let Namespaces come first, as keys go there, and Secrets, which may be under a quota."""
        change_set, statuses = self._change_set, self._run.report.statuses
        first = (kinds.NAMESPACE, kinds.SECRET)
        steps = (*change_set.steps.values(), *change_set.hooks.all_steps)
        for ref in (step.ref for step in steps if step.writes and step.ref.group_kind in first):
            while statuses[ref].actuation is Actuation.PENDING and not self.applied.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self.applied.wait()


def namespaces_with_keys(objects: Iterable[tuple[ObjectRef, bool]], own: str) -> set[str]:
    """Say where keys must be, given each object and whether it has a secret field.

    Every user may read a CRD's schema, and the inventory names the Namespaces, so those need none.
    """
    return {
        ref.namespace or system_namespace(own)
        for ref, has_secrets in objects
        if has_secrets or ref.group_kind not in kinds.CONTAINERS
    } - {own}


def why_unstored(error: BaseException) -> str:
    if isinstance(error, ArchiveError):
        return f"they {error}"
    if isinstance(error, MissingKeyError):
        return f"their key in the namespace {error} is damaged"
    return error.message if isinstance(error, ApiError) else str(error) or "there was no time"
