"""Choose the content that one cluster may be given now.

That is the newest render once its stage has admitted it, or if it would change nothing. Until then
it is the content that was last admitted, so that repairing drift never lets a change through.
During a hold nothing is proposed or admitted.
"""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from msgspec import structs

from flotil.controller.bundle import holds, proposals, revisions
from flotil.controller.bundle.artifacts import ArtifactUnavailableError
from flotil.controller.project.commits import SourceMovedError
from flotil.controller.runtime.conditions import timestamp
from flotil.controller.target import stored
from flotil.controller.target.context import TargetContent, TargetContext
from flotil.controller.target.dependencies import DependencyPendingError, dependency_variables
from flotil.controller.target.siblings import project_scope
from flotil.engine import Inventory, Options, Plan, RollbackError, render_with_secrets
from flotil.errors import FlotilError, InputError
from flotil.fleet.member_runner import render_for_member
from flotil.fleet.policy.selection import SelectionError, check_fleet
from flotil.fleet.registry.member import Member
from flotil.sources.model import SourceRevision
from flotil.sources.work_tree import commit_of
from flotil.spec.status import ContentChange, SourceStatus, TargetSpec


class ContentSelector:
    """Serves one reconcile, which calls `propose` and then `choose`."""

    def __init__(self, ctx: TargetContext) -> None:
        self._ctx, self._writer, self._spec = ctx, ctx.writer, ctx.target.spec
        self._digest = ctx.hub.installation.digest
        bundle = ctx.bundle
        is_published = revisions.is_published(bundle) and not bundle.status.hold
        self.is_current = is_published and self._spec.rollout_id == bundle.status.rollout_id
        """Whether the target's spec names the Bundle's newest revision."""
        self.latest: TargetContent | None = None
        """The render at that revision."""
        self.error: FlotilError | None = None
        """Why the content that the cluster should have could not be rendered, or was refused."""
        self.is_blocked = False
        """Whether that error keeps a new revision from the cluster, which can only be repaired."""
        self._wait: float | None = None
        """How long a render waits for its sources."""
        self._commit = bundle.commit_in(bundle.status.sources)
        self._proposes = self.is_current or (is_published and bundle.has_stages)
        if self._proposes:
            # The leader waits for a proposal, so even a failure to connect must report one.
            registration = proposals.registration_digest(self._digest, ctx.target, ctx.member)
            status = self._writer.status
            answer = proposals.carried_over(
                status, bundle.status.rollout_id, registration, self._commit
            )
            self._writer.prepare(proposal=answer)

    async def propose(self, inventory: Inventory) -> None:
        """Render the newest revision, and prepare the proposal for the next status write."""
        if not self._proposes:
            return
        writer, bundle = self._writer, self._ctx.bundle.status
        old = writer.status.proposal
        assert old is not None
        # After a restart, a source that does not answer must not keep drift from being repaired.
        if old.content and writer.status.content_ready and stored.pin_of(writer.status):
            is_settled = not self.is_current or self._has_begun()
            self._wait = self._ctx.hub.settings.timing.source_wait if is_settled else None
        try:
            newest = structs.replace(
                self._spec, rollout_id=bundle.rollout_id, sources=bundle.sources
            )
            latest = await self._render_in_turn(newest)
            is_known = latest.digest in (old.content, writer.status.content)
            if not is_known and await self._is_in_place(latest, inventory):
                writer.prepare(content=latest.digest, content_ready=self.is_finished)
        except ArtifactUnavailableError as error:
            self.error = error.cause
        except FlotilError as error:
            if self.is_current and not isinstance(error, DependencyPendingError):
                raise
            self.error = error
        else:
            self.latest, status = latest, writer.status
            self._ctx.state.proposed = latest
            new = proposals.with_render(old, status, content=latest.digest, inputs=latest.inputs)
            stable = self._stable_digest(latest) if latest.rendered.secrets else latest.digest
            new = structs.replace(new, stable="" if stable == latest.digest else stable)
            name = latest.rendered.revision
            writer.prepare(proposal=structs.replace(new, commit=self._commit, revision=name))

    @property
    def takes_latest(self) -> bool:
        """Whether the cluster is to have the newest render."""
        status, latest = self._writer.status, self.latest
        if latest is None or latest.digest == status.content:
            return latest is not None
        is_rejected = (
            holds.is_back_alone(status) and status.hold and status.hold.newest != "Changed"
        )
        return not is_rejected and self._is_admitted()

    async def stable_digest_at(
        self, rollout_id: str, sources: tuple[SourceStatus, ...], *, patient: bool = False
    ) -> str:
        """Render a revision only to compare it. Unless `patient`, give up on a slow source."""
        self._wait = None if patient else self._ctx.hub.settings.timing.source_wait
        spec = structs.replace(self._spec, rollout_id=rollout_id, sources=sources)
        return self._stable_digest(await self._render(spec, wait=False))

    def _stable_digest(self, content: TargetContent) -> str:
        spec = content.bundle._spec
        return proposals.stable_digest(self._digest, self._ctx.target, spec, content.rendered)

    async def choose(self, inventory: Inventory) -> TargetContent | None:
        """Return the content to apply, or None if the cluster can only be inspected.

        New content is recorded in the status as admitted before anything is applied.
        """
        state, writer, latest = self._ctx.state, self._writer, self.latest
        if latest and self.takes_latest:
            if latest.digest != writer.status.content:
                new = {"content": latest.digest, "change": self._change()}
                writer.prepare(hold=None, undone=None)
                await writer.update(
                    **new, inputs=latest.inputs, content_ready=False, ready_since=""
                )
            elif not (self._ctx.bundle.status.ended_hold or holds.is_under_way(writer.status)):
                writer.prepare(hold=None)
            registration = writer.status.proposal.registration if writer.status.proposal else ""
            writer.prepare(inputs=latest.inputs, registration=registration)
            state.content = latest
        elif state.content is None or state.content.digest != writer.status.content:
            state.content = await self._read_stored(inventory)
            is_newest = self.is_current and self._spec.sources == self._ctx.bundle.status.sources
            went_back = writer.status.hold and writer.status.hold.record
            if not (state.content or is_newest or went_back):
                state.content = await self._render_again(inventory)
        if state.content:
            rendered = state.content.rendered
            writer.prepare(revision=rendered.revision, commit=rendered.commit)
        if self.error and self.is_current and not self._has_begun():
            is_waiting = isinstance(self.error, DependencyPendingError | SourceMovedError)
            can_repair = writer.status.content_ready and not is_waiting
            if not (state.content and (can_repair or holds.is_under_way(writer.status))):
                raise self.error
            self.is_blocked = True
        return state.content

    def _change(self) -> ContentChange:
        """Describe the change that is being admitted."""
        ctx, status, rollout_id = self._ctx, self._writer.status, self._spec.rollout_id
        registration = status.proposal.registration if status.proposal else ""
        is_own = status.applied_rollout_id == rollout_id and status.registration not in (
            "",
            registration,
        )
        return ContentChange(
            previous=status.applied_rollout_id,
            rollout_id=rollout_id,
            time=timestamp(time.time(), "milliseconds"),
            commit="" if is_own else self._commit,
            cluster=ctx.member.id.name if is_own else "",
        )

    async def _read_stored(self, inventory: Inventory) -> TargetContent | None:
        """Read the content that was last admitted from the cluster's history, if it is pinned."""
        status = self._writer.status
        if (pin := stored.pin_of(status)) is None:
            return None
        try:
            return await stored.read_pinned(self._ctx, pin, inventory)
        except RollbackError as error:
            if error.retryable or holds.is_under_way(status):
                raise
            return None

    @property
    def is_finished(self) -> bool:
        """Whether the content that was last admitted has become ready."""
        status = self._writer.status
        if status.content:
            return status.content_ready
        # An earlier release, which kept no digests, wrote this status.
        return bool(status.applied_rollout_id) and status.applied_rollout_id == status.rollout_id

    async def _render_in_turn(self, spec: TargetSpec) -> TargetContent:
        """Render once the dependencies are ready. Content that is in place need not wait."""
        status = self._writer.status
        try:
            return self._with_same_random_values(await self._render(spec))
        except DependencyPendingError:
            if status.content_ready:
                with contextlib.suppress(FlotilError):
                    found = self._with_same_random_values(await self._render(spec, wait=False))
                    if found.digest == status.content:
                        return found
            raise

    async def _render(self, spec: TargetSpec, *, wait: bool = True) -> TargetContent:
        ctx = self._ctx
        exports = await dependency_variables(ctx.hub, ctx.bundle, ctx.member, wait=wait)
        return await self.render_with(spec, ctx.member, exports)

    async def render_with(
        self, spec: TargetSpec, member: Member, exports: Mapping[str, str]
    ) -> TargetContent:
        """Render for this registration, or for another of the same cluster."""
        ctx, digest, artifacts = self._ctx, self._digest, self._ctx.hub.artifacts
        async with (
            artifacts.pinned(ctx.bundle, spec, member, self._wait) as artifact,
            ctx.run() as run,
        ):
            member = artifact.additions.add_to(member)
            render = partial(render_for_member, run, artifact.renderer, member)
            rendered = await render_with_secrets(render, exports, exports.keys())
        since = {each.source: each.since for each in spec.sources if each.since}
        found = [replace(x, revision=since.get(x.source, x.revision)) for x in rendered.sources]
        if commit := ctx.bundle.commit_in(spec.sources):
            found.insert(0, SourceRevision(spec.sources[0].source, commit))
        if (sources := tuple(dict.fromkeys(found))) != rendered.sources:
            rendered = replace(rendered, sources=sources, commit=commit_of(sources))
        return TargetContent(
            rollout_id=spec.rollout_id,
            bundle=artifact.bundle,
            rendered=rendered,
            digest=proposals.content_digest(digest, ctx.target, artifact.bundle._spec, rendered),
            inputs=proposals.inputs_digest(digest, ctx.target, member, exports, commit),
        )

    async def preview(self, content: TargetContent) -> Plan:
        """Plan an apply of the content, whichever driver has the bundle."""
        project = project_scope(self._ctx)
        async with self._ctx.run(content.bundle, Options(take_over=True), project=project) as run:
            return await run.preview(content.rendered)

    def _with_same_random_values(self, latest: TargetContent) -> TargetContent:
        """Keep the admitted or the proposed render, if only a chart's random values differ."""
        ctx, status, spec = self._ctx, self._writer.status, latest.bundle._spec
        if latest.digest == status.content:
            return latest
        proposed = status.proposal.content if status.proposal else ""
        for held, known in (
            (ctx.state.content if status.content_ready else None, status.content),
            (ctx.state.proposed if proposed != status.content else None, proposed),
        ):
            if held and latest.digest != known:
                digest = proposals.content_digest(self._digest, ctx.target, spec, held.rendered)
                if digest == known and held.renders_like(latest):
                    return replace(latest, rendered=held.rendered, digest=digest)
        return latest

    def _is_admitted(self) -> bool:
        ctx, proposal = self._ctx, self._writer.status.proposal
        if not self.is_current or proposal is None:
            return False
        if ctx.bundle.has_stages:
            return self._spec.proposal == proposal.number
        # The leader checked the selection for the revision, but a label may have changed since.
        if proposal.number > 1:
            members = ctx.hub.members_for(ctx.bundle)
            try:
                check_fleet(ctx.bundle.spec, list(members.values()))
            except SelectionError as error:
                self.error = error
                return False
        return True

    def _has_begun(self) -> bool:
        """Whether the cluster has had the target's revision, and so can do without a render."""
        held, rollout_id = self._ctx.state.content, self._spec.rollout_id
        return rollout_id in (self._writer.status.applied_rollout_id, held and held.rollout_id)

    async def _is_in_place(self, content: TargetContent, inventory: Inventory) -> bool:
        """Whether content with a new digest changes nothing, and so needs no admission."""
        bundle, status = self._ctx.bundle, self._writer.status
        only_reports = bundle.spec.drift == "report"
        if status.applied_rollout_id == content.rollout_id and self.is_finished:
            # An earlier release applied this revision and kept no digest to compare with.
            if not status.content and (only_reports or not bundle.has_stages):
                return True
            # After a restart a chart makes new random values, which are reported as drift.
            is_first_render = self._ctx.state.content is None
            if only_reports and is_first_render and content.inputs == status.inputs:
                return True
        if not bundle.has_stages or inventory.meta is None:
            return False
        try:
            plan = await self.preview(content)
        except InputError:
            return False  # The apply will report it.
        return not (plan.has_changes or plan.errors)

    async def _render_again(self, inventory: Inventory) -> TargetContent | None:
        """Render the target's revision from its pinned sources, as after a restart."""
        bundle, spec = self._ctx.bundle, self._spec
        # A project's commit holds the spec as it was then.
        has_spec = bundle.project or revisions.matches_spec(bundle, spec.rollout_id, spec.sources)
        if bundle.problem or not has_spec:
            return None
        try:
            content = await self._render(spec, wait=not self._writer.status.content_ready)
        except (ArtifactUnavailableError, DependencyPendingError) as error:
            self.error = error.cause if isinstance(error, ArtifactUnavailableError) else error
            return None
        if content.digest != self._writer.status.content:
            # The cluster's variables may have changed since, which no stage has admitted.
            if not await self._is_in_place(content, inventory):
                return None
            await self._writer.update(content=content.digest, content_ready=self.is_finished)
        return content
