"""Keep a bundle's history in step with one run that takes the lock.

The run's record is written with the lock as `running`, so that it outlasts a kill, and is completed
by the write that frees the lock. Its manifests are stored in between, and are named only by that
last write.
"""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from flotil.engine.changeset import ChangeSet
from flotil.engine.deadline import errors_of
from flotil.engine.history import describe, ledger
from flotil.engine.history.archive import ArchiveError
from flotil.engine.history.baseline import Baseline
from flotil.engine.history.failures import with_failure
from flotil.engine.history.records import FORMAT, History, HistoryRecord
from flotil.engine.history.released import with_released
from flotil.engine.history.storing import (
    STORE_ERRORS,
    ManifestStore,
    namespaces_with_keys,
)
from flotil.errors import ClusterError, FlotilError
from flotil.manifests import Json

# A run that has done its work waits at most this long for its manifests to be stored.
_STORE_SECONDS = 30.0


class HistoryRecorder:
    """Call `begin` before the lock is taken, `end` before it is freed, and `prune` after."""

    def __init__(self, change_set: ChangeSet) -> None:
        self._run, self._change_set = change_set.run, change_set
        self._stored = History.of(change_set.snapshot.inventory)
        self._earlier = ledger.close_interrupted(self._stored)
        self._store = ManifestStore(change_set)
        self._record: HistoryRecord | None = None
        self._final: History | None = None
        self._is_news = self._stores = False
        self._tasks: list[asyncio.Task[None]] = []

    def update_header(self, header: Json) -> Json:
        if self._final or self._record is None:
            return self._final.in_header(header) if self._final else header
        records = (*self._earlier.records, *[self._record] * self._is_news)
        return replace(self._earlier, records=records).in_header(header)

    @property
    def has_new_limit(self) -> bool:
        is_kept = bool(self._stored.records) and not self._run.verb.removes
        return is_kept and self._stored.limit != self._limit()

    @property
    def is_unconfirmed(self) -> bool:
        """Whether a run that succeeds without writing has news: what was in doubt is now good."""
        last = ledger.current(self._earlier)
        if last is None or self._run.verb.removes:
            return False
        if self._run.rendered.rollback:
            return last.outcome != "succeeded" or last.rollback_to != self._run.rendered.rollback.to
        if last.good or last.rejected == "soak" or not self._run.options.wait:
            return False
        return last.fingerprint == describe.fingerprint_of(self._change_set)

    async def begin(self) -> None:
        """Make the run's record, and find out whether its manifests are stored already."""
        run, history = self._run, self._earlier
        if history.format > FORMAT:
            run.report.warn(f"its history has format {history.format}, so this run is not in it")
            return
        if not run.verb.removes:
            history = await self._with_baseline(replace(history, limit=self._limit()))
        history = with_released(history, self._change_set)
        record = describe.new_record(run, ledger.next_number(history))
        last = ledger.current(history)
        if not run.verb.removes:
            record = await self._with_content(record, history)
            self._stores = bool(history.limit) and not record.stored
        is_same = bool(last and record.content and last.content == record.content)
        was_good = any(each.good and each.content == record.content for each in history.records)
        if is_same and was_good and record.action == "apply" and self._change_set.writes:
            record = replace(record, action="repair")
        if target := self._rollback_target():
            history = ledger.roll_back(history, target)
        # A new commit that renders the same is written to the inventory, but is no event.
        self._is_news = (
            not (is_same and last and (last.good or last.rejected == "soak"))
            or self._change_set.writes
            or record.action == "rollback"
            or bool(record.message)
            or run.request.driver != self._change_set.snapshot.inventory.driver
        )
        if self._stores:
            keys = dict.fromkeys(self._store.key_namespaces, record.number)
            history = replace(history, secrets=True, keys=history.keys | keys)
        self._earlier, self._record = history, record

    def start(self, on_change: Callable[[], None]) -> None:
        """Begin the work that goes on beside the run's. `on_change` is told of a new header."""
        if self._record is None:
            return
        if self._is_news and not self._record.user:
            self._tasks.append(asyncio.create_task(self._ask_user(on_change)))
        if not self._run.verb.removes:
            self._tasks.append(asyncio.create_task(self._tidy()))
            self._tasks += [asyncio.create_task(self._store_own())] if self._stores else []

    async def finish(self, *, remove: bool) -> None:
        """Wait for the manifests to be stored, or delete all history. The lock is still held."""
        self._store.applied.set()
        if remove:
            await self._store.remove(self._earlier)
            # The inventory stays if it lists data, and then has only this run's record.
            self._earlier = replace(self._earlier, records=(), released=())
        if self._tasks:
            left = self._run.deadline - asyncio.get_running_loop().time()
            await asyncio.wait(self._tasks, timeout=min(_STORE_SECONDS, left * 0.9))

    async def end(self, interruption: BaseException | None) -> None:
        """Complete the record. `interruption` is what cut the run short."""
        run, errors = self._run, errors_of(self._run, interruption)
        is_interrupted = interruption is not None and not isinstance(interruption, FlotilError)
        await self._stop_tasks()
        if (record := self._record) is None:
            return
        record = describe.with_result(run, record, errors)
        if is_interrupted:
            record = replace(record, outcome="interrupted")
        if self._stores and not record.stored:
            record = replace(
                record, unstored=record.unstored or describe.unstored(run, TimeoutError())
            )
            if record.outcome == "succeeded":
                run.report.warn(
                    f"flotil cannot roll back to this revision, as its manifests could not be "
                    f"stored: {record.unstored}"
                )
        history = self._earlier
        if record.stored:  # Earlier records of this content have it from now on.
            same = {each.number for each in history.records if each.content == record.content}
            records = (
                replace(each, digest=record.digest, unstored="")
                if each.number in same and each.wrote
                else each
                for each in history.records
            )
            history = replace(history, records=tuple(records))
        if self._is_news:
            history = ledger.add(history, record)
        elif record.outcome == "failed":
            history = with_failure(history, record)
        self._final = ledger.trim(history)

    async def prune(self) -> None:
        """Delete the Secrets that the stored history no longer names. A later run would too."""
        if self._final:
            with contextlib.suppress(ClusterError):
                await self._store.archive.prune({each.digest for each in self._final.records})

    def _limit(self) -> int:
        run = self._run
        if not isinstance(run.request.bundle, str):
            return run.request.spec.revision_history_limit
        # A name alone is a rollback, or one of the bundles that flotil builds for itself.
        return self._stored.limit if run.rendered.spec else 0

    async def _with_baseline(self, history: History) -> History:
        """Record what a release without history applied, if this run is the first to change it.

        Its manifests are stored before the lock is taken, because that write replaces the digests
        that they are checked against.
        """
        inventory = self._change_set.snapshot.inventory
        if not inventory.entries or ledger.current(history):
            return history
        if not (baseline := Baseline(self._change_set)).differs:
            return history
        record = describe.baseline_record(inventory, ledger.next_number(history))
        if history.limit:
            namespaces = namespaces_with_keys(baseline.objects, self._run.bundle_id.namespace)
            try:
                rendered, spec = await baseline.read()
                keys = dict.fromkeys(namespaces, record.number)
                history = replace(history, secrets=True, keys=history.keys | keys)
                digest = await self._store.store(rendered, spec, namespaces, self._stored)
                record = replace(record, digest=digest)
            except STORE_ERRORS as error:
                record = replace(record, unstored=describe.unstored(self._run, error))
                self._run.report.warn(
                    "flotil cannot roll back this change, as the manifests that an earlier release "
                    f"applied could not be stored: {record.unstored}"
                )
            # A run that was killed before it took the lock may have left Secrets.
            self._stored = replace(self._stored, secrets=True)
        return replace(history, records=(*history.records, record))

    def _rollback_target(self) -> HistoryRecord | None:
        to = self._run.rendered.rollback and self._run.rendered.rollback.to
        return next((each for each in self._earlier.records if each.number == to), None)

    async def _with_content(self, record: HistoryRecord, history: History) -> HistoryRecord:
        if (same := self._rollback_target()) and same.stored:
            return replace(
                record, content=same.content, fingerprint=same.fingerprint, digest=same.digest
            )
        fingerprint = describe.fingerprint_of(self._change_set)
        alike = [each for each in history.records[::-1] if each.fingerprint == fingerprint]
        record = replace(record, content=record.number, fingerprint=fingerprint)
        if same := await self._store.find(each for each in alike if each.stored):
            return replace(record, content=same.content, digest=same.digest)
        # Without manifests to read, only the plan can tell that no secret value has changed.
        last, steps = ledger.current(history), self._change_set.steps.values()
        if last and last in alike and (not last.stored or last.digest in self._store.unread):
            is_retry = last.outcome != "succeeded" and last.content == last.number
            keeps_secrets = not any(step.writes and step.desired.has_secrets for step in steps)
            if keeps_secrets or (is_retry and not last.stored):
                is_lost = isinstance(self._store.unread.get(last.digest), ArchiveError)
                return replace(record, content=last.content, digest="" if is_lost else last.digest)
        return record

    async def _ask_user(self, on_change: Callable[[], None]) -> None:
        user = await describe.ask_user(self._run)
        assert self._record is not None
        self._record = replace(self._record, user=user)
        on_change()

    async def _store_own(self) -> None:
        digest = why = ""
        try:
            digest = await self._store.store_own(self._stored)
        except STORE_ERRORS as error:
            why = describe.unstored(self._run, error)
        assert self._record is not None
        self._record = replace(self._record, digest=digest, unstored=why)

    async def _tidy(self) -> None:
        # What is unused is judged by the stored history, which a kill would leave in force.
        gone = await self._store.tidy(replace(self._stored, limit=self._earlier.limit))
        keys = {ns: number for ns, number in self._earlier.keys.items() if ns not in gone}
        self._earlier = replace(self._earlier, keys=keys)

    async def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                self._run.report.warn(f"history is incomplete, after a {type(outcome).__name__}")
