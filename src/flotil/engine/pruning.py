"""Delete what left the manifests, wave by wave.

Every delete names the UID and resourceVersion that were judged, so an object that changed in any
way since is looked at again. An entry leaves the inventory only once its object is gone.
"""

from flotil.engine import kinds
from flotil.engine.changes import Action
from flotil.engine.entries import Entries
from flotil.engine.judge import CONTAINERS, Judge, removal_waves
from flotil.engine.marks import PART_OF
from flotil.engine.order import Tier, tier
from flotil.engine.patience import patiently
from flotil.engine.planner import Work, removal_error
from flotil.engine.run import Run
from flotil.engine.steps import Removal
from flotil.engine.tasks import each
from flotil.engine.tracker import Tracker
from flotil.engine.waiting import Waiter
from flotil.engine.writer import TRIES
from flotil.kube import ApiError
from flotil.manifests import Json, dig, maps


class Pruner:
    """`home` is the inventory's Namespace, if it is to go: deleting that ends the lock."""

    def __init__(self, run: Run, work: Work, entries: Entries, tracker: Tracker) -> None:
        self._run = run
        self._entries = entries
        self._waiter = Waiter(run, tracker)
        self._judge = Judge(run, work.in_use)
        self._waves = removal_waves(run, work.removals)
        self._last_wave = {removal.ref for wave in self._waves[-1:] for removal in wave}
        self._lingering: list[Removal] = []
        self.home: Removal | None = None

    async def prune(self) -> None:
        """Go on until the first wave with a failure. After any failure, nothing more goes."""
        run = self._run
        for wave in self._waves:
            if run.report.errors:
                for removal in wave:
                    self._pass_over(removal)
                continue
            run.phase = "deleting objects"
            self._judge.look_again()
            await each(wave, self._remove, run.concurrency)
            await self.see_off()

    async def delete_home(self) -> None:
        assert self.home is not None
        await self._remove(self.home)

    async def see_off(self) -> None:
        lingering, self._lingering = self._lingering, []
        await each(lingering, self._await_gone, len(lingering))

    def _pass_over(self, removal: Removal) -> None:
        if removal.error:
            self._run.report.failed(removal.error)
        elif removal.action in (Action.KEEP, Action.FORGET):
            self._leave(removal)
        else:
            self._run.report.skipped(removal.ref, "nothing is deleted after a failure")

    async def _remove(self, removal: Removal) -> None:
        run, ref = self._run, removal.ref
        if removal.error is None:
            try:
                await patiently(run, ref, lambda: self._act(removal))
            except ApiError as error:
                detail = run.redactor.error(ref, error)
                removal.error = removal_error(run, ref, detail, retryable=error.retryable)
        if removal.error:
            run.report.failed(removal.error)
        self._judge.note(removal)

    async def _act(self, removal: Removal) -> None:
        # What the plan keeps stays, except a Namespace or CRD that earlier waves have emptied.
        emptied = removal.ref.group_kind in CONTAINERS and self._judge.any_going
        if removal.action is Action.DELETE or (removal.action is Action.KEEP and emptied):
            await self._judge.judge(removal)
        for tries_left in reversed(range(TRIES)):
            try:
                if removal.action is Action.DELETE:
                    return await self._delete(removal)
                if removal.action is Action.RELEASE:
                    await self._release(removal)
                return self._leave(removal)
            except ApiError as error:
                if error.status not in (404, 409) or not tries_left:
                    raise
            await self._look_again(removal)
        return None

    async def _look_again(self, removal: Removal) -> None:
        assert removal.resource is not None
        ref, releasing = removal.ref, removal.action is Action.RELEASE
        found = await self._run.client.get(
            removal.resource, ref.namespace, ref.name, metadata_only=True
        )
        removal.live = dig(found, "metadata")
        await self._judge.judge(removal)
        if releasing and removal.action is Action.DELETE:  # Never more than the plan showed.
            removal.action, removal.reason = Action.KEEP, "it was protected when this run began"

    async def _delete(self, removal: Removal) -> None:
        run, ref, live = self._run, removal.ref, removal.live
        assert live is not None
        assert removal.resource is not None
        if ref == kinds.namespace_ref(run.me.namespace) and self.home is None:
            self.home = removal
            return
        reply: Json | None = {"metadata": live}
        if "deletionTimestamp" not in live:
            async with run.writing():
                reply = await run.client.delete(
                    removal.resource,
                    ref.namespace,
                    ref.name,
                    uid=live["uid"],
                    resource_version=live["resourceVersion"],
                    warn=run.warn_about(ref),
                )
        run.report.deleting(ref)
        if dig(reply, "metadata", "deletionTimestamp") is None:
            self._gone(removal)
        elif run.options.wait or self._must_go_first(removal):
            self._lingering.append(removal)
        else:
            run.report.deleted(ref, gone=False)

    def _must_go_first(self, removal: Removal) -> bool:
        """Even a run that does not wait leaves an operator until what it finalizes is gone."""
        with_objects = removal.ref.group_kind == kinds.CRD and self._run.options.delete_data
        finalized = tier(removal.ref) is Tier.CUSTOM or with_objects
        return finalized and removal.ref not in self._last_wave

    async def _await_gone(self, removal: Removal) -> None:
        assert removal.live is not None
        assert removal.resource is not None
        try:
            await self._waiter.until_gone(removal.ref, removal.resource, removal.live["uid"])
        except ApiError as error:
            detail = self._run.redactor.error(removal.ref, error)
            self._run.report.failed(removal_error(self._run, removal.ref, detail, retryable=True))
        else:
            self._gone(removal)

    def _gone(self, removal: Removal) -> None:
        del self._entries[removal.ref]
        self._run.report.deleted(removal.ref, gone=True)

    async def _release(self, removal: Removal) -> None:
        """Take our marks and our field manager off the object, and change nothing else."""
        run, ref, live = self._run, removal.ref, removal.live
        assert live is not None
        assert removal.resource is not None
        others = [e for e in maps(live, "managedFields") if e.get("manager") != run.me.manager]
        meta = {
            "uid": live["uid"],
            "resourceVersion": live["resourceVersion"],
            "labels": {run.me.key: None, PART_OF: None},
            "annotations": {run.me.key: None},
            "managedFields": others or [{}],  # The server ignores an empty list.
        }
        async with run.writing():
            await run.client.patch(
                removal.resource, ref.namespace, ref.name, {"metadata": meta}, metadata_only=True
            )

    def _leave(self, removal: Removal) -> None:
        if removal.action is Action.KEEP:
            self._run.report.kept(removal.ref, removal.reason)
        else:
            self._entries.pop(removal.ref, None)
            self._run.report.released(removal.ref, removal.action, removal.reason)
