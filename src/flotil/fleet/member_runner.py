"""Run the engine on one member of a fleet, and turn its result or its error into an Outcome.

Each run opens and closes its own connection, and its deadline counts from when it starts.
"""

import contextlib
import functools
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from flotil.engine import (
    BundleNotFoundError,
    Cluster,
    DeadlineError,
    Rendered,
    Renderer,
    Run,
    RunError,
    Verb,
    WaitTimeoutError,
)
from flotil.errors import ClusterError, FlotilError
from flotil.fleet.model import Outcome, Phase
from flotil.fleet.policy.bare_contexts import check_take_over
from flotil.fleet.registry.member import CONTEXT, ConfigLoader, Member
from flotil.fleet.request import FleetRequest
from flotil.kube import UnreachableError
from flotil.kube.pool import ClientPool
from flotil.sources.model import RenderTarget

RunStep: TypeAlias = Callable[[Member, Run], Awaitable[Outcome]]
"""What to do with a member's open run, such as `MemberRunner.preview`."""


@dataclass(frozen=True, kw_only=True)
class MemberRunner:
    """Holds what all members share in one fleet run."""

    request: FleetRequest
    renderer: Renderer | None
    """None if the run goes by the inventories alone."""
    loader_for: Callable[[Member], ConfigLoader]
    concurrency: int
    records_member: bool
    """Whether each inventory records the member through which it was written."""
    pool: ClientPool | None = None

    @property
    def timeout(self) -> float:
        return self.request.options.with_defaults(self.request.spec).timeout or 0.0

    def request_for(self, member: Member, *, applying: bool = False) -> FleetRequest:
        """Return the member's request. Adoption and `prune_first` count only when `applying`."""
        request, options = self.request, self.request.options
        if not applying:
            options = replace(options, adopt=None, adopt_from=(), prune_first=())
        elif request.adopt_on is not None:
            options = replace(options, adopt=member.name in request.adopt_on)
        if member.id.type == CONTEXT and self.renderer:
            check = functools.partial(
                check_take_over, request.spec, member.name, request.vars or ()
            )
            request = replace(request, check_take_over=check)
        recorded = str(member.id) if self.records_member else None
        return replace(request, options=options, member=recorded)

    @contextlib.asynccontextmanager
    async def open(self, member: Member, request: FleetRequest | None = None) -> AsyncIterator[Run]:
        """Connect to the member and start a run there."""
        request = request or self.request_for(member)
        async with (
            Cluster(self.loader_for(member), None, self.concurrency, pool=self.pool) as cluster,
            Run(request, cluster, request.on_event) as run,
        ):
            with wrap_unexpected_errors(member):
                yield run

    async def run(
        self, member: Member, step: RunStep, request: FleetRequest | None = None
    ) -> Outcome:
        """Do a step on the member. A FlotilError goes into the outcome, and is never raised."""
        try:
            async with self.open(member, request) as run:
                outcome = await step(member, run)
        except FlotilError as error:
            return failed_outcome(member, [error])
        return replace(outcome, revision=run.inventory.revision)

    async def preview(self, member: Member, run: Run) -> Outcome:
        plan = await run.preview(await self.render(member, run))
        if plan.errors:
            return replace(failed_outcome(member, plan.errors), plan=plan)
        return replace(outcome_for(member, Phase.READ), plan=plan)

    async def execute(self, member: Member, run: Run) -> Outcome:
        try:
            rendered = await self.render(member, run)
        except FlotilError as error:
            if not isinstance(error, DeadlineError):  # It may be the cluster that hangs.
                await run.record_failure(error)
            raise
        try:
            result = await run.execute(rendered)
        except RunError as error:
            return replace(failed_outcome(member, error.result.errors), result=error.result)
        if run.verb.removes:
            phase = Phase.RELEASED if run.verb is Verb.RELEASE else Phase.REMOVED
        else:
            phase = Phase.READY if run.request.options.wait else Phase.APPLIED
        return replace(outcome_for(member, phase, str(result.stats)), result=result)

    async def read_status(self, member: Member, run: Run) -> Outcome:
        rendered = await self.render(member, run) if self.renderer else None
        try:
            return replace(outcome_for(member, Phase.READ), status=await run.status(rendered))
        except BundleNotFoundError:
            return outcome_for(member, Phase.ABSENT)

    async def render(self, member: Member, run: Run) -> Rendered:
        if run.verb.removes:
            return Rendered()
        assert self.renderer is not None
        return await render_for_member(run, self.renderer, member, self.request.vars or {})

    def offline_target(self, member: Member) -> RenderTarget:
        """Describe the member to a render that does not connect to it."""
        bundle = self.request.bundle
        assert not isinstance(bundle, str)
        base = RenderTarget(bundle=bundle.name, namespace=bundle.namespace)
        return member_target(base, member, self.request.vars or {})


async def render_for_member(
    run: Run, renderer: Renderer, member: Member, vars: Mapping[str, str]
) -> Rendered:
    """Render the bundle with the member's name, labels and variables. `vars` win over its own."""
    return await run.render_with(renderer, member_target(run.render_target, member, vars), vars)


def member_target(base: RenderTarget, member: Member, vars: Mapping[str, str]) -> RenderTarget:
    return replace(
        base,
        cluster=member.id.name,
        cluster_namespace=member.id.namespace,
        cluster_type=member.id.type,
        labels=member.labels,
        vars={**member.vars, **vars},
        run_vars=vars,
    )


@contextlib.contextmanager
def wrap_unexpected_errors(member: Member) -> Iterator[None]:
    """Turn a malformed response into a ClusterError, so that it fails only its own member."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        # The exception's text may quote a Secret, so only its type and place are reported.
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ClusterError(
            f"{member.name}: unexpected {type(error).__name__} "
            f"at {Path(place.filename).name}:{place.lineno}",
            remedy="Check that its address is that of a Kubernetes API server. If it is, this is "
            "a fault in flotil: please report it.",
        ) from None


def outcome_for(member: Member, phase: Phase, reason: str = "") -> Outcome:
    return Outcome(cluster=member.name, id=member.id, phase=phase, reason=reason)


def paused_outcome(member: Member) -> Outcome:
    reason = member.pause_reason or "its registry has paused it"
    reason = "it is being deleted" if member.deleting else reason
    return outcome_for(member, Phase.PAUSED, reason)


def failed_outcome(member: Member, errors: Sequence[FlotilError]) -> Outcome:
    """The first error decides the phase, because the others mostly follow from it."""
    first, phase = errors[0], Phase.FAILED
    if isinstance(first, UnreachableError):
        phase = Phase.UNREACHABLE
    elif isinstance(first, DeadlineError | WaitTimeoutError):
        phase = Phase.TIMED_OUT
    more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
    reason = str(first).removeprefix(f"{member.name}: ").partition("\n")[0] + more
    for error in errors:
        # A traceback would keep the whole run in memory, for each of a thousand clusters.
        error.__traceback__ = error.__context__ = error.__cause__ = None
    return replace(outcome_for(member, phase, reason), errors=tuple(errors))
