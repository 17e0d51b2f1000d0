"""Run a pivot's steps in order, or roll them back.

Nothing is written until the target answers, the recipe's initial waits are over and all that will
move has settled. The journal counts the finished steps, so an interrupted step is simply repeated.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import secrets
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from flotil.engine import ContendedError, render_bundle
from flotil.errors import ClusterError, FlotilError, InputError, Suggestion
from flotil.lifecycle import capi
from flotil.lifecycle.cluster_client import ClusterClient, ObjectMap, format_kind
from flotil.lifecycle.model import JournalError, MoveError, Pivot, PivotStep, refuse_if_any
from flotil.lifecycle.move import graph, preflight
from flotil.lifecycle.move.ip_transfer import check_pools
from flotil.lifecycle.move.mover import Mover, connect_both
from flotil.lifecycle.move.preflight import unstable_reason
from flotil.lifecycle.move.record import (
    ClusterIdentity,
    MoveScope,
    as_move_items,
    source_journal,
    target_journal,
)
from flotil.lifecycle.move.scanner import SourceScanner
from flotil.lifecycle.pivot import agents, checks, handover, summaries, wait_step
from flotil.lifecycle.pivot.actions import StepActions
from flotil.lifecycle.pivot.handover import ClusterDefHandover
from flotil.lifecycle.pivot.inputs import RecipeInputs
from flotil.lifecycle.pivot.record import PivotRecord, PivotSecret, UndoEntry, pivot_journal
from flotil.lifecycle.pivot.target import TargetConnector
from flotil.manifests import ObjectRef
from flotil.spec.durations import parse_duration
from flotil.spec.pivot import AgentsAction, StepSpec
from flotil.util.text import join_first

_HANDOVER_SECONDS = 900.0


class PivotRunner:
    def __init__(
        self, inputs: RecipeInputs, connector: TargetConnector, handover: ClusterDefHandover | None
    ) -> None:
        self._inputs, self._connector, self._handover = inputs, connector, handover
        self._source, self._cluster = inputs.source, inputs.cluster
        self._operation = self._source.operation
        self._journal = pivot_journal(self._source.client, self._cluster)
        self._secret = PivotSecret(self._source, self._cluster)
        self._scope = MoveScope(namespace=self._cluster.namespace, clusters=(self._cluster.name,))
        self._ledgers = handover.ledgers if handover else ()
        self._recipe = ""
        self._steps: dict[str, StepSpec] = {}
        self._skipped: set[str] = set()
        self._mover: Mover | None = None

    async def plan(self, recipe: str, parameters: Mapping[str, str]) -> Pivot:
        """Plan without checking the target, since the recipe may be what prepares it."""
        await self._load_recipe(recipe, parameters)
        if record := await self._current(await self._journal.read()):
            return self._outcome(record)
        problems = await self._preflight()
        _, selection = await self._select()
        return dataclasses.replace(
            self._outcome(self._new_record(ClusterIdentity("", self._connector.name), 0)),
            phase="new",
            objects=as_move_items(selection.items + selection.ledgers),
            warnings=(*selection.warnings, *(problem.message for problem in selection.problems)),
            problems=tuple(problems),
        )

    async def run(self, recipe: str, parameters: Mapping[str, str]) -> Pivot:
        """If the target's credentials expire, continue from the journal with newer ones."""
        await self._source.open()
        while True:
            try:
                return await self._run(recipe, parameters)
            except FlotilError:
                if not await self._connector.has_expired():
                    raise
                await self._connector.aclose()

    async def _run(self, recipe: str, parameters: Mapping[str, str]) -> Pivot:
        while True:
            record = await self._current(await self._operation.read_when_unlocked(self._journal))
            if record and record.phase == "done":
                await self._secret.remove()
                return self._outcome(record)
            await self._load_recipe(recipe, parameters)
            if record:
                self._check_resumable(record)
            else:
                await self._require_cluster()
            target = await self._connector.await_reachable()
            if target.id == self._source.id and not (record or self._connector.is_explicit):
                itself = self._new_record(ClusterIdentity.of(target), 0)
                return dataclasses.replace(self._outcome(itself), phase="done", steps=())
            record = record or await self._begin(target)
            record.target.check(self._source, target, f"{self._scope.title} is pivoting")
            actions = self._actions(record, target)
            try:
                async with (
                    self._operation.holding(self._journal, record),
                    self._connector.following_rotation(),
                ):
                    await self._run_steps(actions)
                    return self._outcome(record, changed=True)
            except ContendedError:
                continue
            except JournalError:
                with contextlib.suppress(ClusterError, ContendedError):
                    await self._undo_late_writes(actions)
                raise

    async def _undo_late_writes(self, actions: StepActions) -> None:
        """After losing the lock, undo the writes that landed once another run had ended the pivot.

        Only the step that was running can have made any.
        """
        record = actions.record
        if self._mover:
            await self._mover.undo_late_writes()
        if stored := await self._journal.read():
            if stored.phase == "done":
                await self._secret.remove()
            return
        await self._check_abortable(record)
        late = [
            entry
            for entry in record.objects
            if entry.step == self._operation.recipe_step
            and (entry.action != "delete" or entry.step in actions.deleted)
        ]
        # The journal must not name deleted objects that the Secret no longer has.
        record.phase, record.objects = "abort", []
        async with self._operation.holding(self._journal, record):
            record.objects = late
            await self._roll_back(actions, None)

    async def abort(self) -> Pivot | None:
        await self._source.open()
        while record := await self._operation.read_when_unlocked(self._journal):
            if record.phase == "done":
                await self._secret.remove()  # The run may have died just before it did that.
                break
            await self._check_abortable(record)
            target, target_error = await self._connector.connect(), None
            try:
                await target.open()
            except ClusterError as error:
                target_error = error
            else:
                record.target.check(self._source, target, f"{self._scope.title} is pivoting")
            record.phase = "abort"
            with contextlib.suppress(ContendedError):
                async with self._operation.holding(self._journal, record):
                    await self._roll_back(self._actions(record, target), target_error)
                    outcome = self._outcome(record, changed=True)
                    return dataclasses.replace(outcome, phase="aborted", steps=(), warnings=())
        return None

    async def _load_recipe(self, recipe: str, parameters: Mapping[str, str]) -> None:
        if not self._source.id:
            await self._source.open()
        self._recipe, steps = await self._inputs.recipe(recipe, parameters)
        self._steps = {step.name: step for step in steps}
        self._skipped = summaries.skipped_steps(steps)

    async def _current(self, stored: PivotRecord | None) -> PivotRecord | None:
        """Ignore a finished pivot once the source has a Cluster of that name again."""
        if stored and stored.phase == "done" and await self._source.get_all([self._cluster]):
            return None
        return stored

    async def _require_cluster(self) -> None:
        if not await self._source.get_all([self._cluster]):
            raise self._source.error(
                f"nothing to pivot: {self._scope.title} does not exist",
                remedy=Suggestion("Check the context, and give the namespace with -n."),
            )

    def _initial_waits(self) -> list[StepSpec]:
        return list(itertools.takewhile(lambda step: step.wait, self._steps.values()))

    async def _begin(self, target: ClusterClient) -> PivotRecord:
        await connect_both(self._source, target)
        refuse_if_any(await self._preflight())
        record = self._new_record(ClusterIdentity.of(target), len(self._initial_waits()))
        for step in self._initial_waits():
            await self._run_step(step.name, self._actions(record, target))
        await self._await_settled(target)
        return record

    async def _select(
        self, more: Iterable[ObjectRef] = ()
    ) -> tuple[ObjectMap, graph.MoveSelection]:
        move = next(step for step in self._steps.values() if step.move)
        roots, _ = await self._inputs.find(self._source, move.objects)
        scope = replace(self._scope, roots=(*roots, *more))
        return await SourceScanner(self._source, scope.namespace, self._ledgers).select(scope)

    async def _await_settled(self, target: ClusterClient) -> None:
        """Wait before any step stops Ironic, without which a provisioning host never settles."""
        while True:
            objects, selection = await self._select()
            moving = (item.ref for item in selection.items if not item.stays)
            busy = [f"{ref} {why}" for ref in moving if (why := unstable_reason(ref, objects[ref]))]
            if not busy:
                items = selection.items
                refuse_if_any(await check_pools(self._source, target, self._scope, items, objects))
                return
            self._operation.say(f"waiting on {self._source.name}, where {busy[0]}")
            await asyncio.sleep(wait_step.POLL * 5)

    async def _preflight(self) -> list[MoveError]:
        """Find mistyped names, unreadable manifests and refused steps before the first write."""
        await self._require_cluster()
        problems = await preflight.check_no_incoming_move(self._source, self._scope.namespace)
        applied_on_source = False
        for step in self._steps.values():
            if step.name in self._skipped or step.wait:
                continue
            if step.apply:
                await render_bundle(await self._inputs.bundle(step, step.apply))
                applied_on_source |= step.apply.at == "source"
            elif not applied_on_source and getattr(step.action, "at", "source") == "source":
                named = [objects for objects in step.objects if objects.names]
                found, _ = await self._inputs.find(self._source, step.objects)
                problems += await checks.check_step(self._source, step, found)
                _, missing = await self._inputs.find(self._source, named)
                problems += [checks.not_found_error(self._source, step, what) for what in missing]
        return problems

    def _new_record(self, target: ClusterIdentity, done: int) -> PivotRecord:
        steps = list(self._steps)
        if self._handover:
            steps = self._handover.add_steps(list(self._steps.values()), len(self._initial_waits()))
        return PivotRecord(
            id=secrets.token_hex(8),
            phase="run",
            recipe=self._recipe,
            steps=steps,
            done=done,
            target=target,
        )

    def _actions(self, record: PivotRecord, target: ClusterClient) -> StepActions:
        save = functools.partial(self._journal.save, record)
        return StepActions(self._source, target, self._inputs, self._secret, record, save)

    async def _run_steps(self, actions: StepActions) -> None:
        record = actions.record
        for name in record.steps[record.done :]:
            await self._run_step(name, actions)
            record.done += 1
            if name not in self._skipped:
                await actions.save()
        record.phase, record.objects = "done", []
        await actions.save()
        await self._secret.remove()

    async def _run_step(self, name: str, actions: StepActions) -> None:
        if name in self._skipped:
            return
        step = self._steps.get(name)
        self._operation.recipe_step = name
        self._operation.say(self._summary(name))
        seconds = parse_duration(step.timeout) if step else _HANDOVER_SECONDS
        async with self._operation.deadline(seconds):
            if step and step.move:
                await self._move(step, actions)
            elif step and step.agents:
                await self._prepare_agents(step.agents, actions)
            elif step:
                await actions.run(step)
            elif self._handover:
                await self._handover.run_step(name, actions)

    async def _move(self, step: StepSpec, actions: StepActions) -> None:
        source, scope = self._source, self._scope
        under_way = await source_journal(source, scope.namespace).read()
        # A move that has begun has its objects in its own journal, and a finished one needs none.
        if not under_way and await source.get(self._cluster):
            named, declared = await actions.select(source, step), await self._declared(actions)
            scope = replace(scope, roots=tuple(dict.fromkeys([*named, *declared])))
            refuse_if_any(await self._check_later_steps(actions, declared))
            await self._connector.save_credentials()
            await actions.record_undo(UndoEntry(step.name, "move", "source", self._cluster))
        elif under_way and not any(entry.action == "move" for entry in actions.record.objects):
            raise source.error(
                f"a move of {under_way.scope.title} is unfinished", remedy="Finish or abort it."
            )
        self._mover = Mover(source, actions.target, scope, self._ledgers)
        moved = await self._mover.run()
        actions.record.warnings += moved.warnings

    async def _declared(self, actions: StepActions) -> list[ObjectRef]:
        """Return an Application's custom objects that can move. A new one would have no status."""
        if not (self._handover and self._handover.application):
            return []
        declared = await self._handover.application.declared(actions)
        objects, selection = await self._select(custom := [ref for ref in declared if ref.group])
        if staying := set(declared) - {item.ref for item in selection.items if not item.stays}:
            warning = (
                f"no Application manages {join_first(sorted(map(str, staying)))} on "
                f"{self._source.name} any more. Delete there what no other cluster uses"
            )
            actions.record.warnings = list(dict.fromkeys([warning, *actions.record.warnings]))
        refused = {problem.ref for problem in selection.problems}
        return [ref for ref in custom if ref in objects and ref not in refused]

    async def _check_later_steps(
        self, actions: StepActions, declared: list[ObjectRef]
    ) -> list[MoveError]:
        """Find what would stop a step after the move, when the pivot can no longer be aborted."""
        target, record = actions.target, actions.record
        await target.open()
        later = [
            self._steps[name]
            for name in record.steps[record.done :]
            if name in self._steps and name not in self._skipped
        ]
        problems = [p for s in later if s.agents for p in agents.check_target(target, s.agents)]
        restored = {s.restore.step for s in later if s.restore and s.restore.at != "source"}
        recreated = {
            entry.ref.group_kind
            for entry in record.objects
            if entry.action == "delete" and entry.step in restored
        }
        problems += [
            target.error(
                f"a {format_kind(kind)} is to be created here, and that kind is not served",
                remedy="Install what brings it, such as Argo CD.",
            )
            for kind in sorted(recreated)
            # A later step may be what installs it.
            if not target.find(kind) and not any(step.apply for step in later)
        ]
        if self._handover:
            _, selection = await self._select(declared)
            moving = {item.ref for item in selection.items if not item.stays}
            problems += await self._handover.check_target(actions, moving)
        return problems

    async def _prepare_agents(self, action: AgentsAction, actions: StepActions) -> None:
        target, record = actions.target, actions.record
        receipt = await target_journal(target, self._source.id, self._scope).read()
        moved = (item.ref for item in (receipt.objects if receipt else ()))
        record.agents = sorted(ref.name for ref in moved if ref.group_kind == capi.BYO_HOST)
        await agents.prepare(target, self._cluster, record.agents, action)

    async def _roll_back(self, actions: StepActions, target_error: ClusterError | None) -> None:
        """Undo in reverse, so that the target's Ironic is gone before the source's starts."""
        source, target, record = self._source, actions.target, actions.record
        for entry in reversed(record.objects):
            if target_error and entry.at == "target":
                continue
            self._operation.recipe_step = entry.step
            self._operation.say(f"undoing what it did to {entry.ref}")
            if entry.action != "move":
                await actions.undo(entry, actions.side(entry.at))
            elif await self._move_phase():
                try:
                    await Mover(source, target, self._scope).abort()
                except MoveError as error:
                    if not target_error or error.cluster != target.name:
                        raise
        if target_error:
            raise target.error(
                f"the source is active again, but the target is as it was: {target_error.message}",
                remedy="Abort again once it is back.",
            )
        # The journal must not name deleted objects that the Secret no longer has.
        record.objects = []
        await actions.save()
        await self._secret.remove()
        await self._journal.remove()

    async def _move_phase(self) -> str | None:
        move = await source_journal(self._source, self._scope.namespace).read()
        return move.phase if move and move.scope.title == self._scope.title else None

    async def _check_abortable(self, record: PivotRecord) -> None:
        """Go by the journals, because a Cluster of that name on the source may be a new one."""
        source, title = self._source, self._scope.title
        phase = await self._move_phase()
        step = next((entry.step for entry in record.objects if entry.action == "move"), None)
        gone = await source.get(self._cluster) is None
        if phase in ("delete", "resume") or step in record.steps[: record.done] or (gone and step):
            raise source.error(
                f"the move of {title} has begun to delete, and cannot be aborted",
                remedy=Suggestion("Run the pivot without --abort to finish it."),
            )
        if gone:
            raise source.error(
                f"{title} has gone by other means, and undoing the pivot might recreate it",
                remedy="Undo the finished steps by hand. Then delete the pivot's ConfigMap and "
                "Secret, which are labelled flotil.dev/journal=pivot.",
            )

    def _check_resumable(self, record: PivotRecord) -> None:
        if record.phase == "abort":
            raise self._source.error(
                f"an abort of the pivot of {self._scope.title} is unfinished",
                remedy=Suggestion("Run the command with --abort first."),
            )
        # A pivot that an earlier release began lacks these steps, and ends without them.
        added = {handover.COPY, *(name for name, step in self._steps.items() if step.agents)}
        steps = self._new_record(record.target, 0).steps
        if record.steps != [name for name in steps if name in record.steps or name not in added]:
            by = ", for a ClusterDef" if handover.COPY in record.steps else ""
            raise InputError(
                f"the pivot of {self._scope.title} began with other steps, of the recipe "
                f"{record.recipe}{by}",
                remedy="Continue it as it began, or abort it.",
            )

    def _summary(self, name: str) -> str:
        step = self._steps.get(name)
        return summaries.describe_step(step) if step else handover.SUMMARIES.get(name, "")

    def _outcome(self, record: PivotRecord, *, changed: bool = False) -> Pivot:
        def step(number: int, name: str) -> PivotStep:
            if name in self._skipped:
                return PivotStep(name=name, summary="", state="skipped")
            summary, is_done = self._summary(name), number < record.done
            return PivotStep(name=name, summary=summary, state="done" if is_done else "pending")

        return Pivot(
            source=self._source.name,
            target=record.target.name,
            namespace=self._cluster.namespace,
            cluster=self._cluster.name,
            recipe=record.recipe,
            phase=record.phase,
            changed=changed,
            steps=tuple(itertools.starmap(step, enumerate(record.steps))),
            warnings=tuple(record.warnings) if changed else (),
            host_tasks=agents.host_tasks(
                record.agents, self._cluster.namespace, record.target.name
            ),
        )
