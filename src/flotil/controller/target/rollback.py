"""Take one cluster back to its last good content, and notice when the held-off content changes.

The destination is written to the target's status before anything is applied, as the content that
the cluster is to have. So a retry, a restart or another replica finishes the same rollback.
"""

from collections.abc import Sequence

from msgspec import structs

from flotil.controller.bundle import holds, proposals, revisions
from flotil.controller.bundle.artifacts import ArtifactUnavailableError
from flotil.controller.bundle.requesters import requesters_of
from flotil.controller.runtime.conditions import describe_error
from flotil.controller.target import stored, undo
from flotil.controller.target.content import ContentSelector
from flotil.controller.target.context import TargetContext
from flotil.engine import HistoryRecord, Inventory, RollbackError, records_of, rollback_target
from flotil.errors import FlotilError
from flotil.spec.status import Hold, PinnedContent, TargetHold, TargetStatus


def destination(
    cluster: str, uid: str, status: TargetStatus, history: Sequence[HistoryRecord], to: int
) -> tuple[PinnedContent | None, HistoryRecord]:
    """Return the record to go back to, with its pin if it has one. `uid` is the Bundle's."""
    pins = {
        each.stored: each
        for each in status.pinned
        if (each.record == to if to else each.content != status.content)
    }
    record = next((each for each in history if each.wrote and each.content), None)
    # The change may have been admitted and never written. The history then ends before it.
    is_unready = not (status.content_ready or stored.pin_of(status))
    # Or it has succeeded, and its run was stopped before the status said so.
    own = status.change and revisions.change_digest(uid, status.change)
    is_written = record and any(r.rollout == own and r.content == record.content for r in history)
    is_earlier = record and record.good and record.stored and is_unready and not is_written
    if to or not (record and (is_earlier or (record.good and record.digest in pins))):
        record = rollback_target(cluster, history, to or None)
    return pins.get(record.digest), record


class TargetRollback:
    """Serves one reconcile. `hold` is the Bundle's, one that has ended, or this cluster's own."""

    def __init__(self, ctx: TargetContext, selector: ContentSelector) -> None:
        self._ctx, self._writer, self._selector = ctx, ctx.writer, selector
        self._digest = ctx.hub.installation.digest
        self._registration = proposals.registration_digest(self._digest, ctx.target, ctx.member)
        bundle, status = ctx.bundle.status, ctx.writer.status
        self._newest = bundle.rollout_id + ctx.bundle.commit_in(bundle.sources)
        self._own = None if bundle.hold else self._own_hold()
        self.hold = bundle.hold or self._own or holds.due_after_end(bundle, status)
        self.is_unsettled = False
        """Whether a comparison is still due, and so the reconcile is to be repeated."""

    def _own_hold(self) -> Hold | None:
        """Return a hold of this cluster alone, for a failure that its stage tolerates."""
        target, status = self._ctx.target, self._writer.status
        spec, part = target.spec, status.hold
        if part and part.cause and part.state == "RollingBack":
            return Hold(id=part.id, rollout_id="", change=status.change, cause=part.cause)
        if not (spec.rollback and status.content_failed and status.change):
            return None
        name = f"{spec.rollout_id}.{revisions.digest(target.meta.uid, status.change.time)}"
        return Hold(
            id=name,
            rollout_id=spec.rollout_id,
            sources=spec.sources,
            change=status.change,
            cause=holds.failure_of(status),
        )

    async def acknowledge(self) -> None:
        """Report whether the cluster goes back. This needs no answer from it."""
        ctx, hold, status = self._ctx, self.hold, self._writer.status
        old, proposal = status.hold, status.proposal
        is_alone = old is not None and old.cause and old.state == "RolledBack"
        if old and is_alone and old.id in holds.resumed(requesters_of(ctx.hub, ctx.bundle)):
            await self._writer.update(hold=None)
        if not hold or holds.part_in(hold, status):
            return
        is_due, commit = holds.is_due(hold, status), ctx.bundle.commit_in(hold.sources)
        rejected = status.content if is_due else ""
        if proposal and proposal.content and proposal.rollout_id == hold.rollout_id:
            rejected = proposal.stable or proposal.content
        part = TargetHold(
            id=hold.id,
            state="RollingBack" if is_due else "Kept",
            cause=hold.cause if self._own else "",
            rejected=rejected,
            registration=(proposal and proposal.registration) or self._registration,
            compared=hold.rollout_id + commit,
        )
        if old and not old.cause and old.id.partition(".")[0] == hold.rollout_id:
            # Another destination was asked for, and the same content is still held off.
            part = structs.replace(
                old, id=hold.id, state=part.state, record=0, message="", unpinned=""
            )
        elif old and old.record and not is_due and (old.cause or old.state == "RollingBack"):
            part = structs.replace(part, state=old.state, record=old.record, restored=old.restored)
        if is_due and (ctx.bundle.status.hold or self._own):
            await self._writer.set_phase("Applying", "RollingBack", "", hold=part)
        else:
            await self._writer.update(hold=part)

    async def choose_destination(self, inventory: Inventory) -> None:
        """Make the cluster's last good content the one that it is to have, if that is due.

        If new content is about to be admitted instead, say what a rollback of that would change.
        """
        ctx, hold, writer, latest = self._ctx, self.hold, self._writer, self._selector.latest
        if latest and self._selector.takes_latest and latest.digest != writer.status.content:
            writer.prepare(undo=await undo.summarize(ctx, latest, inventory))
        part = hold and holds.part_in(hold, writer.status)
        if not (hold and part) or part.record or part.state == "Kept":
            return
        if self._selector.takes_latest and not self._own:
            return
        part = structs.replace(part, unpinned="")
        try:
            history, uid = records_of(inventory), ctx.bundle.meta.uid
            pin, record = destination(ctx.member.name, uid, writer.status, history, hold.to)
            if pin:
                content = await stored.read_pinned(ctx, pin, inventory)
            else:
                part = structs.replace(part, unpinned=record.digest)
                self._check_approved(record)
                pin, content = await stored.read_unpinned(ctx, record, inventory)
        except RollbackError as error:
            if error.retryable:
                raise
            why = describe_error(error).removeprefix(f"{ctx.member.name}: ")
            await writer.update(hold=structs.replace(part, state="Impossible", message=why))
            if part.state != "Impossible":
                await ctx.event("RollbackImpossible", why, warning=True)
            return
        bad, known = writer.status.content, writer.status.pinned
        if pin not in known:
            known = *(p for p in known if p.stored != pin.stored and p.content != pin.content), pin
        pins = (
            structs.replace(each, undone=each is not pin and (each.undone or each.content == bad))
            for each in known
        )
        await writer.set_phase(
            "Applying",
            "RollingBack",
            "",
            hold=structs.replace(
                part, state="RollingBack", record=record.number, restored=pin.name, message=""
            ),
            pinned=tuple(pins),
            content=pin.content,
            content_ready=False,
            inputs="",
            change=None,
            undo=None,
            undone=writer.status.change or writer.status.undone,
        )
        ctx.state.content = content

    def _check_approved(self, record: HistoryRecord) -> None:
        ctx = self._ctx
        if not (ctx.bundle.status.hold and ctx.target.spec.restore == record.digest):
            raise RollbackError(
                ctx.member.name,
                f"record {record.number} is not one that this Bundle has made ready, so a return "
                "to it needs an approval",
                remedy="" if ctx.bundle.status.hold else "`flotil rollback --hub` asks for one.",
            )

    @property
    def has_news(self) -> bool:
        """Whether the Bundle or the cluster's registration has changed since the comparison."""
        part = self._watched()
        now = self._newest, self._registration
        return part is not None and (part.compared, part.registration) != now

    def _watched(self) -> TargetHold | None:
        part, hold = self._writer.status.hold, self._ctx.bundle.status.hold
        return part if part and (part.id == hold.id if hold else part.cause) else None

    async def compare(self) -> None:
        """Report whether the newest revision would still give the content that is held off.

        The rollback itself alters what a chart looks up, its release's number and dependencies'
        exports. So a render from the same sources and registration is never a change, and becomes
        what later ones are compared with.
        """
        ctx, part, has_news = self._ctx, self._watched(), self.has_news
        if part is None or not revisions.is_published(ctx.bundle):
            return
        if part.newest in ("Changed", "Reconfigured") and not has_news:
            return
        status, hold = ctx.bundle.status, ctx.bundle.status.hold
        try:
            new = await self._selector.stable_digest_at(status.rollout_id, status.sources)
        except (FlotilError, ArtifactUnavailableError) as error:
            if has_news:
                self.is_unsettled = True
                cause = error.cause if isinstance(error, ArtifactUnavailableError) else error
                await self._writer.update(hold=structs.replace(part, error=describe_error(cause)))
            return
        old = part.rejected if has_news else new
        has_own_news = part.registration != self._registration or part.newest == "Reconfigured"
        is_own = has_own_news and old not in ("", new)
        if old != new and hold:
            is_same_input = self._newest == hold.rollout_id + ctx.bundle.commit_in(hold.sources)
            old = new if is_same_input else await self._digest_then(hold) or old
        if not old and has_own_news:
            old = new
        newest = "Same" if old == new else "Changed" if old else "Unknown"
        newest = "Reconfigured" if newest == "Same" and is_own else newest
        part = structs.replace(
            part,
            newest=newest,
            rejected=new if newest == "Same" else part.rejected,
            compared=self._newest,
            registration=self._registration,
            error="",
        )
        await self._writer.update(hold=part)

    async def _digest_then(self, hold: Hold) -> str:
        """Render the stopped revision on the cluster as it is now, if its sources still exist."""
        bundle = self._ctx.bundle
        if not (bundle.project or revisions.matches_spec(bundle, hold.rollout_id, hold.sources)):
            return ""
        try:
            return await self._selector.stable_digest_at(
                hold.rollout_id, hold.sources, patient=True
            )
        except (FlotilError, ArtifactUnavailableError):
            return ""
