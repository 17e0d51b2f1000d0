"""The state machine of a move: check, pause, copy, delete, resume.

The journal records a phase before its first write, and each phase works from observed state, so
repeating it is safe. The target is resumed only once the source has nothing left, so a cluster is
never active on both. Once the journal says `delete`, the move can no longer be aborted.
"""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Iterable

from msgspec.structs import replace

from flotil.engine import ContendedError, DeleteGate
from flotil.errors import ClusterError, InputError, Suggestion
from flotil.lifecycle import capi
from flotil.lifecycle.cluster_client import ClusterClient, ObjectMap, gather_objects
from flotil.lifecycle.model import JournalError, Move, MoveError, refuse_if_any
from flotil.lifecycle.move import gitops, inventories, ip_pools, pause, preflight, providers
from flotil.lifecycle.move.copier import Copier
from flotil.lifecycle.move.deletion import force_delete, orphan_patch
from flotil.lifecycle.move.ip_transfer import PoolTransfer
from flotil.lifecycle.move.ledgers import LedgerTransfer
from flotil.lifecycle.move.ledgers import find as find_ledgers
from flotil.lifecycle.move.record import (
    ClusterIdentity,
    MoveEntry,
    MovePhase,
    MoveRecord,
    MoveScope,
    exclusive_refs,
    group_by_wave,
    source_journal,
    target_journal,
)
from flotil.lifecycle.move.scanner import SourceScanner
from flotil.manifests import Json, ObjectRef, annotations_of
from flotil.util.tasks import for_each, gather

_POLL = 1.0
_ANSWER_SECONDS = 60.0


async def connect_both(source: ClusterClient, target: ClusterClient) -> None:
    await gather(side.open() for side in (source, target))
    if source.id == target.id:
        raise InputError(
            f"{source.name} and {target.name} are the same cluster",
            remedy="Give the context of another cluster as the target.",
        )


class Mover:
    def __init__(
        self,
        source: ClusterClient,
        target: ClusterClient,
        scope: MoveScope,
        ledgers: Iterable[ObjectRef] = (),
    ) -> None:
        self._source, self._target, self._scope = source, target, scope
        self._operation = source.operation
        self._journal = source_journal(source, scope.namespace)
        self._scanner = SourceScanner(source, scope.namespace, ledgers)
        self._objects: ObjectMap = {}
        """The source as this run last saw it."""
        self._running: MoveRecord | None = None

    async def plan(self) -> Move:
        await connect_both(self._source, self._target)
        record, problems = await self._load_or_begin(stored := await self._journal.read())
        begun = record is stored or record.phase == "done"
        planned = record.outcome(record.phase if begun else "new")
        return dataclasses.replace(planned, problems=tuple(problems))

    async def run(self, confirmed: Move | None = None) -> Move:
        await connect_both(self._source, self._target)
        while True:
            stored = await self._operation.read_when_unlocked(self._journal)
            record, problems = await self._load_or_begin(stored)
            if confirmed and record is not stored and record.phase != "done":
                problems += self._check_confirmed(record, confirmed)
            refuse_if_any(problems)
            if record.phase == "done":
                if stored:
                    await self._remove_journal(stored)
                return record.outcome("done")
            self._running = record
            try:
                async with self._operation.holding(self._journal, record):
                    await self._run_phases(record)
                    return record.outcome("done", changed=True)
            except ContendedError:
                self._objects = {}
            except JournalError:
                with contextlib.suppress(ClusterError, ContendedError):
                    await self.undo_late_writes()
                raise

    async def undo_late_writes(self) -> None:
        """After losing the lock, undo the writes that landed once another run had ended the move.

        No journal lists them, so nothing else would lift such a pause or delete such a copy.
        """
        record = self._running
        if record is None or record.phase not in ("pause", "copy"):
            return
        self._operation.check_locks()
        stored = await self._journal.read()
        self._objects = await self._source.get_all(item.ref for item in record.objects)
        originals = self._moving(record)
        if stored is None and len(originals) == len(record.leaving):
            record = replace(record, phase="abort")
            async with self._operation.holding(self._journal, record):
                await self._roll_back(record)
        elif stored and (stored.id, stored.phase) == (record.id, "pause") and not originals:
            await self._remove_journal(stored)  # The late write was the one that created it.

    async def abort(self) -> Move | None:
        """Undo the move, if there is one. The source is restored even if the target is down."""
        await self._source.open()
        while record := await self._operation.read_when_unlocked(self._journal):
            self._check_scope(record)
            if await self._is_finished(record):
                await self._remove_journal(record)
                continue
            if record.phase in ("delete", "resume"):
                raise self._source.error(
                    f"the move of {record.scope.title} has begun to delete, and cannot be aborted",
                    remedy=Suggestion(
                        "Run it without --abort to finish it, and then move it back."
                    ),
                )
            record.phase = "abort"
            with contextlib.suppress(ContendedError):
                async with self._operation.holding(self._journal, record):
                    warnings = await self._roll_back(record)
                    return replace(record, warnings=warnings).outcome("aborted", changed=True)
        return None

    async def _load_or_begin(self, stored: MoveRecord | None) -> tuple[MoveRecord, list[MoveError]]:
        if stored is None or await self._is_finished(stored):
            return await self._begin()
        self._check_scope(stored)
        stored.target.check(self._source, self._target, f"{stored.scope.title} is being moved")
        if stored.phase == "abort":
            raise self._source.error(
                f"an abort of the move of {stored.scope.title} is unfinished",
                remedy=Suggestion("Run the command with --abort first."),
            )
        return stored, []

    async def _is_finished(self, record: MoveRecord) -> bool:
        """Whether only the journal's removal is left. The Cluster may have moved back since."""
        if record.phase != "resume":
            return False
        if not self._target.id:
            await self._target.open()
        receipt = await target_journal(self._target, record.source.id, record.scope).read()
        return receipt is not None and (receipt.id, receipt.phase) == (record.id, "done")

    async def _remove_journal(self, record: MoveRecord) -> None:
        with contextlib.suppress(ContendedError):
            async with self._operation.holding(self._journal, record):
                await self._journal.remove()

    async def _begin(self) -> tuple[MoveRecord, list[MoveError]]:
        source, target, scope = self._source, self._target, self._scope
        self._objects, selection = await self._scanner.select(scope)
        moving = {item.ref: self._objects[item.ref] for item in selection.items if not item.stays}
        clusters = tuple(sorted(ref.name for ref in moving if ref.group_kind == capi.CLUSTER))
        if not selection.problems and (not moving or (scope.clusters and not clusters)):
            return await self._finished_record(), []
        record = MoveRecord(
            id=secrets.token_hex(8),
            phase="pause",
            source=ClusterIdentity.of(source),
            target=ClusterIdentity.of(target),
            # A Cluster that is created from now on has passed no check, so it stays.
            scope=replace(scope, clusters=clusters),
            warnings=selection.notes,
            ledgers=selection.ledgers,
            objects=selection.items,
        )
        bundle_problems = await inventories.find_bundles(source, target, moving, record)
        deployers = await gitops.read_deployers(source, moving)
        conflicts, warnings = gitops.check_source(moving, deployers)
        # Read these now too, or a kind that we may not list would stop the move mid-delete.
        record.warnings += warnings + self._orphan_warnings(record, await self._dependents(record))
        selected = {item.ref: self._objects[item.ref] for item in selection.items}
        pools = PoolTransfer(source, target, record)
        pool_problems = await pools.plan(self._objects)
        provider_problems, warnings = await providers.check(
            source, target, (ref.group_kind for ref in selected), selection.provider_secrets
        )
        record.warnings += warnings
        ledgers = {ref: self._objects[ref] for ref in record.ledger_refs}
        checked = await gather(
            (
                self._ledgers(record).check(ledgers),
                preflight.check_no_incoming_move(source, scope.namespace),
                preflight.check_references(source, target, selection.not_copied),
                preflight.check_target_accepts(
                    target, selected, record.id, pools.receiver.as_copied
                ),
                preflight.check_permissions(source, moving, ("patch", "delete")),
            )
        )
        return record, [
            *preflight.as_errors(source, selection.problems),
            *preflight.check_stable(source, moving),
            *bundle_problems,
            *pool_problems,
            *provider_problems,
            *preflight.as_errors(source, conflicts),
            *preflight.as_errors(target, await gitops.check_target(target, moving)),
            *(problem for problems in checked for problem in problems),
        ]

    async def _finished_record(self) -> MoveRecord:
        receipt = await target_journal(self._target, self._source.id, self._scope).read()
        if receipt and receipt.phase == "done":
            return replace(receipt, warnings=[])
        present = [ref.name for ref in self._objects if ref.group_kind == capi.CLUSTER]
        raise self._source.error(
            f"nothing to move: {self._scope.title} "
            + ("holds no Cluster API objects" if self._scope.whole else "does not exist"),
            remedy=f"The Clusters there are: {', '.join(sorted(present))}."
            if present
            else Suggestion("Check the context, and give the namespace with -n."),
        )

    async def _run_phases(self, record: MoveRecord) -> None:
        pools = PoolTransfer(self._source, self._target, record)
        copier = Copier(self._target, record.id, rewrite=pools.receiver.as_copied)
        receipt = target_journal(self._target, record.source.id, record.scope)
        stored = await receipt.read()
        if not self._objects:  # An earlier run began this move.
            await self._find_ledgers(record)
        if record.phase in ("pause", "copy"):
            await self._prepare(record)
            if stored is None or stored.id != record.id:
                await receipt.save(replace(record, objects=[]))
            await self._copy(record, copier, pools)
            await self._ledgers(record).copy(record.ledger_refs)
            await self._enter(record, "delete")
        elif record.phase == "delete":
            self._objects = await self._scanner.read()
            outside = (i.ref for i in record.objects if not (i.stays or i.ref.namespace))
            self._objects |= await self._source.get_all(outside)
        if record.phase == "delete":
            await self._delete(record, copier, pools)
            await self._enter(record, "resume")
        await self._resume(record, copier, pools)
        await receipt.save(replace(record, phase="done"))
        await self._journal.remove()

    def _ledgers(self, record: MoveRecord) -> LedgerTransfer:
        return LedgerTransfer(self._source, self._target, record.id)

    async def _find_ledgers(self, record: MoveRecord) -> None:
        """Add the ledgers that a journal lacks, as those of earlier releases do."""
        self._scanner.known_ledgers.update(record.ledger_refs)
        clusters: ObjectMap = {
            item.ref: {"metadata": {}}
            for item in record.objects
            if record.scope.takes_cluster(item.ref)
        }
        found = await find_ledgers(self._source, clusters, self._scanner.known_ledgers)
        await self._add_ledgers(record, found.entries)

    async def _add_ledgers(self, record: MoveRecord, found: list[MoveEntry]) -> None:
        if new := [item for item in found if item.ref not in record.ledger_refs]:
            record.ledgers += new
            await self._journal.save(record)

    async def _prepare(self, record: MoveRecord) -> None:
        self._operation.say(f"pausing {record.scope.title} on {self._source.name}", "pause")
        await self._target.ensure_namespaces((item.ref for item in record.objects), self._source)
        await pause.pause_refs(self._source, record.suspended, record.id)
        await self._ledgers(record).hold(record.ledger_refs)
        await inventories.set_fence(self._source, record, fenced=True)

    async def _copy(self, record: MoveRecord, copier: Copier, pools: PoolTransfer) -> None:
        """Copy until a fresh read of the source finds exactly the objects that were copied."""
        await pause.pause_all(self._source, self._moving(record).values(), record.id)
        copied = None
        while (items := await self._await_settled(record)) != copied:
            self._operation.say(f"copying {len(items)} objects to {self._target.name}", "copy")
            current = {item.ref for item in items}
            if gone := [item for item in record.objects if item.ref not in current]:
                await copier.refresh(record.objects)
                await copier.discard(gone)
                await pools.release(gone)
            if (record.phase, record.objects) != ("copy", items):
                if record.objects != items:
                    await self._target.ensure_namespaces(current, self._source)
                record.objects = items
                await self._enter(record, "copy")
            await pools.reserve(self._objects)
            await copier.copy_all(items, self._objects)
            copied = items
        self._operation.say("verifying the copies")
        await pools.reserve(self._objects)
        await copier.copy_all(record.objects, self._objects)

    async def _await_settled(self, record: MoveRecord) -> list[MoveEntry]:
        """Return what is to move, once all of it is paused and no object blocks the move."""
        while True:
            self._objects, selection = await self._scanner.select(record.scope)
            moving = self._moving(replace(record, objects=selection.items))
            problems = preflight.as_errors(self._source, selection.problems)
            problems += preflight.check_stable(
                self._source, moving, "Abort the move, since nothing settles while it is paused."
            )
            known = self._moving(record)
            problems += [
                self._source.error(
                    f"the Cluster {name} has been deleted since the move began",
                    remedy="Abort the move.",
                )
                for name in record.scope.clusters or ()
                if ObjectRef(*capi.CLUSTER, record.scope.namespace, name) not in known
            ]
            refuse_if_any(problems)
            await self._add_ledgers(record, selection.ledgers)
            blocking = [
                ref for ref, o in moving.items() if capi.BLOCK_MOVE in annotations_of(o["metadata"])
            ]
            if any(pause.pause_patch(obj, record.id) for obj in moving.values()):
                await pause.pause_all(self._source, moving.values(), record.id)
            elif blocking:
                self._operation.say(f"waiting for {blocking[0]} to drop {capi.BLOCK_MOVE}")
                await asyncio.sleep(_POLL)
            else:
                return selection.items

    async def _delete(self, record: MoveRecord, copier: Copier, pools: PoolTransfer) -> None:
        source, moving = self._source, self._moving(record)
        self._operation.say(f"deleting {len(moving)} objects from {source.name}", "delete")
        await pools.hand_over()
        if not copier.live:
            # An earlier run stopped in this phase, and the objects may have changed since.
            await pause.pause_all(source, moving.values(), record.id)
            await copier.copy_all(record.objects, moving)
        copier.require(record.objects)
        await copier.adopt(record.objects, self._objects)
        await self._orphan_dependents(record)
        gate = DeleteGate(source.client, copied=record.leaving | await pools.superseded())

        async def delete(item: MoveEntry) -> None:
            live = moving[item.ref]
            await force_delete(source, gate, live, record.id, lambda now: copier.copy(item, now))

        for wave in reversed(group_by_wave(item for item in record.objects if item.ref in moving)):
            await for_each(wave, delete, source.concurrency)
            gate.next_wave()

    async def _dependents(self, record: MoveRecord) -> list[Json]:
        """Return the objects that stay on the source although one of their owners moves."""
        leaving = record.leaving
        others = self._objects | await self._scanner.read_unmovable()
        return [
            obj
            for obj in others.values()
            if obj["metadata"]["uid"] not in leaving and orphan_patch(obj, leaving)
            if not ip_pools.is_reservation(obj)
        ]

    def _orphan_warnings(self, record: MoveRecord, dependents: list[Json]) -> list[str]:
        listed = {item.uid for item in record.objects + record.ledgers}
        return [
            f"{ObjectRef.of(obj)} stays on {self._source.name}, without its owner that moved"
            for obj in dependents
            if obj["metadata"]["uid"] not in listed
        ][:20]

    async def _orphan_dependents(self, record: MoveRecord) -> None:
        """Orphan the dependents that stay, or they would be collected with their owners."""
        leaving, dependents = record.leaving, await self._dependents(record)
        warnings = self._orphan_warnings(record, dependents)
        if new := [each for each in warnings if each not in record.warnings]:
            record.warnings += new
            await self._journal.save(record)

        async def disown(obj: Json) -> None:
            await self._source.edit(obj, lambda now: orphan_patch(now, leaving))

        await for_each(dependents, disown, self._source.concurrency)

    async def _resume(self, record: MoveRecord, copier: Copier, pools: PoolTransfer) -> None:
        self._operation.say(f"resuming {record.scope.title} on {self._target.name}", "resume")
        for ref in await self._source.get_all(exclusive_refs(record.objects)):
            raise self._source.error(
                f"{ref} was recreated here, so its copy on {self._target.name} stays paused",
                ref,
                remedy="Stop what recreated it. Pause it, remove its finalizers and delete it. "
                "Then run the move again.",
            )
        await copier.refresh(record.objects)
        copier.require_to_resume(record.objects)
        for bundle_id in record.bundle_ids:
            await inventories.transfer(self._source, self._target, record, copier.live, bundle_id)
        await pools.hand_over()
        await self._ledgers(record).run(record.ledger_refs)
        await pause.unpause_all(self._target, copier.live.values(), record.id)

    async def _roll_back(self, record: MoveRecord) -> list[str]:
        source, target = self._source, self._target
        copier = Copier(target, record.id)
        unreachable = await self._pause_copies(record, copier)
        self._operation.say(f"resuming {record.scope.title} on {source.name}", "abort")
        # A host that appeared after the journal was last written may have been paused too.
        namespace = record.scope.namespace
        paused = await gather_objects(source.list_objects(k, namespace) for k in pause.PAUSE_FIELDS)
        await pause.unpause_all(source, paused.values(), record.id)
        await inventories.set_fence(source, record, fenced=False)
        await self._ledgers(record).restore_source(record.ledger_refs)
        await pause.unpause_refs(source, record.suspended, record.id)
        self._operation.say(f"deleting the copies from {target.name}")
        if unreachable:
            raise target.error(
                f"the source is active again, but the paused copies remain: {unreachable}",
                remedy=f"Abort again once it is back. If it is gone for good, delete the ConfigMap "
                f"{namespace}/flotil-move on {source.name}.",
            )
        record.target.check(source, target, f"{record.scope.title} is being moved")
        await self._ledgers(record).withdraw(record.ledger_refs)
        warnings = await copier.withdraw(record.objects, namespace)
        await PoolTransfer(source, target, record).release(record.objects)
        receipt = target_journal(target, record.source.id, record.scope)
        if (found := await receipt.read()) and found.id == record.id:
            await receipt.remove()
        await self._journal.remove()
        return warnings

    async def _pause_copies(self, record: MoveRecord, copier: Copier) -> str | None:
        """Return why the target is unreachable, if it is. That must not keep the source paused."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._target.open()
                if self._target.id == record.target.id:
                    await copier.pause_copies(record.objects)
        except ClusterError as error:
            return error.message
        except TimeoutError:
            return "it does not answer"
        return None

    async def _enter(self, record: MoveRecord, phase: MovePhase) -> None:
        record.phase = phase
        await self._journal.save(record)

    def _moving(self, record: MoveRecord) -> ObjectMap:
        """Return the moving objects that the source still has. A recreated one is not ours."""
        return {
            item.ref: live
            for item in record.objects
            if not item.stays
            and (live := self._objects.get(item.ref))
            and live["metadata"]["uid"] == item.uid
        }

    def _check_confirmed(self, record: MoveRecord, confirmed: Move) -> list[MoveError]:
        shown = {item.ref for item in confirmed.objects if item.action == "move"}
        return [
            self._source.error(f"{i.ref} was not in the plan", i.ref, remedy="Run it again.")
            for i in record.objects
            if not i.stays and i.ref not in shown
        ]

    def _check_scope(self, record: MoveRecord) -> None:
        if record.scope.title != self._scope.title:
            raise self._source.error(
                f"a move of {record.scope.title} to {record.target.name} is unfinished",
                remedy="Finish or abort that one first: a namespace has one move at a time.",
            )
