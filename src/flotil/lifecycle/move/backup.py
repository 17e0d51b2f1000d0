"""Save the objects that a move would take to a directory, and restore them from there.

A backup holds Secrets, so only its owner may read it. Its index is written last, so an interrupted
backup is never mistaken for a complete one. Taking a backup writes nothing to the cluster.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from flotil.engine import ContendedError, check_inventory_header
from flotil.errors import InputError, Suggestion
from flotil.lifecycle import capi
from flotil.lifecycle.cluster_client import ClusterClient, ObjectMap
from flotil.lifecycle.clusterdef import ledger
from flotil.lifecycle.clusterdef.model import ClusterDefError
from flotil.lifecycle.journal import FORMAT
from flotil.lifecycle.model import Move, MoveError, refuse_if_any
from flotil.lifecycle.move import inventories, ip_receiver, ip_transfer, pause, preflight, transform
from flotil.lifecycle.move.copier import Copier
from flotil.lifecycle.move.ledgers import LedgerReceiver
from flotil.lifecycle.move.record import (
    ClusterIdentity,
    MoveEntry,
    MoveRecord,
    MoveScope,
    source_journal,
    target_journal,
)
from flotil.lifecycle.move.scanner import SourceScanner
from flotil.manifests import Json, ObjectRef, dump_yaml, parse_documents
from flotil.sources import read_file

INDEX = "move.json"
BUNDLES = "bundles.json"


class _SavedBundles(msgspec.Struct):
    format: Literal[1]
    bundles: list[inventories.SavedBundle]


async def back_up(source: ClusterClient, scope: MoveScope, folder: Path, *, dry_run: bool) -> Move:
    with _translate_os_errors(folder):
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty", remedy="Give each backup a new directory.")
    await source.open()
    if unfinished := await source_journal(source, scope.namespace).read():
        raise source.error(
            f"a move of {unfinished.scope.title} is unfinished", remedy="Finish or abort it first."
        )
    scanner, before = SourceScanner(source, scope.namespace), None
    while True:
        objects, selection = await scanner.select(scope)
        # Kinds are listed one by one, so the snapshot is consistent only once two reads agree.
        entries = selection.items + selection.ledgers
        now = [(item, transform.content(objects[item.ref])) for item in entries]
        if now == before:
            break
        before = now
        source.operation.say(f"reading {scope.title} until it stops changing", "copy")
    problems = preflight.as_errors(source, selection.problems)
    problems += await preflight.check_no_incoming_move(source, scope.namespace)
    if not (selection.items or problems):
        problems.append(source.error(f"nothing to save: there is no Cluster in {scope.title}"))
    refuse_if_any(problems)
    saved = {item.ref: objects[item.ref] for item in selection.items}
    record = MoveRecord(
        id=secrets.token_hex(8),
        phase="copy",
        source=ClusterIdentity.of(source),
        target=ClusterIdentity("", str(folder)),
        scope=scope,
        warnings=selection.warnings + [e.message for e in preflight.check_stable(source, saved)],
        ledgers=selection.ledgers,
        objects=selection.items,
    )
    saved |= {ref: objects[ref] for ref in record.ledger_refs}
    saved |= await ip_transfer.saved_pools(source, record)
    items = [replace(item, stays=item.stays or "it is a backup") for item in entries]
    shown = replace(record, objects=items, ledgers=[])
    if dry_run:
        return shown.outcome("new")
    bundles = await inventories.save_histories(source, record, saved)
    with _translate_os_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        for number, item in enumerate(entries):
            _write_private(folder / _file_name(number, item), dump_yaml([saved[item.ref]]).encode())
        if bundles:
            _write_private(folder / BUNDLES, msgspec.json.encode(_SavedBundles(1, bundles)))
        index = msgspec.json.encode({"format": FORMAT, **msgspec.to_builtins(record)})
        _write_private(folder / INDEX, msgspec.json.format(index))
    return shown.outcome("done", changed=True)


class Restorer:
    """Creates every object paused, and then unpauses them all. The journal is on the target."""

    def __init__(self, folder: Path, target: ClusterClient) -> None:
        self._target = target
        self._record, self._objects = _read_backup(folder)
        self._ledgers = {ref: self._objects.pop(ref) for ref in self._record.ledger_refs}
        self._bundles, self._source_id = _read_bundles(folder / BUNDLES), self._record.source.id
        self._record.source = ClusterIdentity(self._record.id, str(folder))
        self._journal = target_journal(target, self._record.id, self._record.scope)

    async def plan(self) -> Move:
        await self._target.open()
        record, problems = await self._decide(await self._journal.read())
        refuse_if_any(problems)
        return record.outcome("new" if record is self._record else record.phase)

    async def run(self) -> Move:
        target, operation = self._target, self._target.operation
        await target.open()
        while True:
            record, problems = await self._decide(await operation.read_when_unlocked(self._journal))
            refuse_if_any(problems)
            if record.phase == "done":
                return record.outcome("done")
            await target.ensure_namespaces(self._objects | self._ledgers)
            with contextlib.suppress(ContendedError):
                async with operation.holding(self._journal, record):
                    await self._carry_out(record)
                    return record.outcome("done", changed=True)

    async def abort(self) -> Move | None:
        operation = self._target.operation
        await self._target.open()
        while (
            record := await operation.read_when_unlocked(self._journal)
        ) and record.phase != "done":
            if record.phase == "resume":
                raise self._target.error(
                    "the restore has begun to resume its Clusters, and cannot be aborted",
                    remedy=Suggestion("Run it without --abort to finish it."),
                )
            with contextlib.suppress(ContendedError):
                async with operation.holding(self._journal, record):
                    copier = Copier(self._target, record.id)
                    await copier.pause_copies(record.objects)
                    await self._receiver(record).withdraw(record.ledger_refs)
                    record.warnings = await copier.withdraw(record.objects, record.scope.namespace)
                    await self._journal.remove()
                    return record.outcome("aborted", changed=True)
        return None

    async def _decide(self, stored: MoveRecord | None) -> tuple[MoveRecord, list[MoveError]]:
        target, record = self._target, self._record
        roots = {
            item.ref
            for item in record.objects
            if item.ref.group_kind == capi.CLUSTER or not (item.parent or item.stays)
        }
        # A finished restore is repeated only if one of its top-level objects has since been lost.
        if stored and (stored.phase != "done" or roots == set(await target.get_all(roots))):
            return stored, []
        record.id, record.target = secrets.token_hex(8), ClusterIdentity.of(target)
        pools = self._pools(record)
        problems = await preflight.check_target_accepts(
            target, self._objects, record.id, pools.as_copied
        )
        problems += await pools.check()
        return record, problems + await self._receiver(record).check(self._ledgers)

    def _pools(self, record: MoveRecord) -> ip_receiver.PoolReceiver:
        pools = ip_receiver.PoolReceiver(self._target, record.id)
        pools.shares = ip_receiver.restored_shares(self._objects)
        return pools

    def _receiver(self, record: MoveRecord) -> LedgerReceiver:
        return LedgerReceiver(self._target, record.id, record.source.name)

    async def _carry_out(self, record: MoveRecord) -> None:
        target, pools = self._target, self._pools(record)
        copier = Copier(target, record.id, rewrite=pools.as_copied)
        if record.phase == "copy":
            target.operation.say(f"copying {len(record.objects)} objects to {target.name}", "copy")
            await copier.copy_all(record.objects, self._objects)
            await self._receiver(record).receive(self._ledgers)
            refuse_if_any(await pools.check())
            record.phase = "resume"
            await self._journal.save(record)
        target.operation.say(f"resuming {record.scope.title} on {target.name}", "resume")
        await copier.refresh(record.objects)
        copier.require_to_resume(record.objects)
        await copier.adopt(record.objects, self._objects)
        for saved in self._bundles:
            await inventories.restore_history(target, record, copier.live, saved, self._source_id)
        await pools.widen()
        await self._receiver(record).activate(record.ledger_refs)
        await pause.unpause_all(target, copier.live.values(), record.id)
        record.phase = "done"
        await self._journal.save(record)


def _file_name(number: int, item: MoveEntry) -> str:
    return re.sub(r"[^-.\w]", "_", f"{number:04}-{item.ref.kind}-{item.ref.name}")[:200] + ".yaml"


def _write_private(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def _read_backup(folder: Path) -> tuple[MoveRecord, ObjectMap]:
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has no {INDEX}, so it is not a complete backup",
            remedy=Suggestion(
                "Give a directory that `flotil move --to-directory` has finished writing."
            ),
        )
    index = _read_document(folder / INDEX)
    if index.get("format") != FORMAT:
        raise InputError(f"{folder / INDEX}: not of format {FORMAT}", remedy="Upgrade flotil.")
    try:
        record = msgspec.convert(index, MoveRecord)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / INDEX}: {error}") from None
    objects = {}
    for number, item in enumerate(record.objects + record.ledgers):
        if item.ref in objects:
            raise InputError(f"{folder / INDEX}: {item.ref} is listed twice")
        if item.stays and item.ref.group_kind in capi.EXCLUSIVE_KINDS:
            raise InputError(f"{folder / INDEX}: {item.ref} would be restored without a pause")
        path = folder / _file_name(number, item)
        obj = objects[item.ref] = _read_document(path)
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, ClusterDefError):
            if item in record.ledgers:
                ledger.contents_of(obj)
            if ObjectRef.of(obj) == item.ref and obj["metadata"]["resourceVersion"]:
                continue
        raise InputError(f"{path}: this is not {item.ref} as it was saved")
    if any(ref.group_kind in capi.EXCLUSIVE_KINDS for ref in objects):
        record.warnings.append(
            f"nothing checks that {record.source.name} has stopped managing what is restored"
        )
    return record, objects


def _read_bundles(path: Path) -> list[inventories.SavedBundle]:
    if not path.exists():
        return []
    try:
        bundles = msgspec.json.decode(read_file(path), type=_SavedBundles).bundles
        for each in bundles:
            check_inventory_header(each.header)
            each.manifests.check()
    except (RecursionError, ValueError):
        # The decoder's message may quote the file, which holds secrets.
        remedy = "Upgrade flotil, or delete that file to restore without the bundles' history."
        raise InputError(f"{path}: this is not a list of bundles as saved", remedy=remedy) from None
    return bundles


def _read_document(path: Path) -> Json:
    match parse_documents(read_file(path), str(path)):
        case [(dict() as found, _)]:
            return found
    raise InputError(f"{path}: expected exactly one object")


@contextlib.contextmanager
def _translate_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
