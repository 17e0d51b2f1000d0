"""The verb `history` on a fleet."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from flotil.engine import (
    Bundle,
    BundleHistory,
    BundleNotFoundError,
    DiffRequest,
    Options,
    Run,
    check_diff_request,
    read_history,
)
from flotil.fleet.dispatch import Dispatcher
from flotil.fleet.hub_state import locate_on_hub
from flotil.fleet.member_runner import outcome_for
from flotil.fleet.model import FleetReport, Outcome, Phase
from flotil.fleet.preparation import build_dispatcher, select_members
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import Member
from flotil.fleet.request import FleetRequest


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryOutcome(Outcome):
    """One cluster's `history`, which is None if it lacks the bundle or could not be read."""

    history: BundleHistory | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetHistory(FleetReport):
    """Each cluster's past runs. Every cluster numbers its own records."""

    clusters: tuple[HistoryOutcome, ...]

    def __getitem__(self, cluster: str) -> HistoryOutcome:
        return {outcome.cluster: outcome for outcome in self.clusters}[cluster]


async def history(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    diff: DiffRequest | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetHistory:
    """Read the past runs on each member that a Bundle selects or, for a name, on every member."""
    check_diff_request(diff)
    if isinstance(bundle, str) and namespace is None:
        _, namespace = await locate_on_hub(bundle, fleet, namespace)
    options = Options(timeout=timeout)
    request = FleetRequest(
        bundle=bundle, namespace=namespace, options=options, max_parallel=max_parallel
    )
    fleet, selection = select_members(request, fleet, staged=False)
    members = selection.selected
    return await read_histories(build_dispatcher(request, fleet, members), members, diff)


async def read_histories(
    dispatcher: Dispatcher, members: Sequence[Member], diff: DiffRequest | None
) -> FleetHistory:
    found: dict[str, BundleHistory] = {}

    async def read(member: Member, run: Run) -> Outcome:
        try:
            found[member.name] = await read_history(run, diff)
        except BundleNotFoundError:
            return outcome_for(member, Phase.ABSENT)
        return outcome_for(member, Phase.READ)

    outcomes = await dispatcher.run_all(members, lambda each: dispatcher.runner.run(each, read))
    clusters = (
        HistoryOutcome(
            **{own.name: getattr(each, own.name) for own in fields(each)},
            history=found.get(each.cluster),
        )
        for each in outcomes
    )
    return FleetHistory(bundle=dispatcher.runner.request.name, clusters=tuple(clusters))
