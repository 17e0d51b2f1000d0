"""Judge a fleet's status for `status --check`. What could not be read never passes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from flotil.engine import Bundle, StatusCheck
from flotil.fleet import api
from flotil.fleet.hub_state import HubState, locate_on_hub
from flotil.fleet.model import FleetStatus, Phase
from flotil.fleet.registry.fleet import Fleet

_S_co = TypeVar("_S_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class FleetCheck(StatusCheck[_S_co]):
    """A check of many clusters. `hub` has what a hub says of the same bundles, if there is one."""

    hub: tuple[HubState, ...] = ()


async def check(
    bundle: Bundle | str,
    fleet: Fleet,
    *,
    namespace: str | None = None,
    vars: Mapping[str, str] | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetCheck[FleetStatus]:
    """Read the status, and judge whether all is healthy and nothing has drifted on any member."""
    hub, namespace = await locate_on_hub(bundle, fleet, namespace)
    found = await api.status(
        bundle, fleet, namespace=namespace, vars=vars, max_parallel=max_parallel, timeout=timeout
    )
    problems = find_problems([found], hub, has_manifests=isinstance(bundle, Bundle))
    return FleetCheck(status=found, hub=hub, problems=problems)


def find_problems(
    bundles: Sequence[FleetStatus], hub: Sequence[HubState], *, has_manifests: bool
) -> tuple[str, ...]:
    """Without manifests it is not known which clusters are selected, so some may lack a bundle."""
    outcomes = [outcome for each in bundles for outcome in each.clusters]
    has_controller = any(each.status and each.status.has_controller for each in outcomes)
    problems = [
        note for each in hub if not each.ok and (each.name or has_controller) for note in each.notes
    ]
    for each in bundles:
        own = [state for state in hub if (state.kind, state.name) == ("Bundle", each.bundle)]
        is_verified = bool(own) and all(state.ready for state in own)
        prefix = f"{each.bundle} on " if len(bundles) > 1 else ""
        problems += [prefix + text for text in _problems_of(each, has_manifests, is_verified)]
    if not problems and not any(each.status for each in outcomes):
        problems.append("no cluster has the bundle" if len(bundles) == 1 else "no bundle was found")
    return tuple(problems)


def _problems_of(status: FleetStatus, has_manifests: bool, is_verified: bool) -> Iterator[str]:
    for each in status.clusters:
        if each.status:
            verified = is_verified and each.status.has_controller
            yield from (f"{each.cluster}: {p}" for p in each.status.problems(verified=verified))
        elif each.errors or each.phase in (Phase.UNCHECKED, Phase.UNREACHABLE):
            yield f"{each.cluster}: it could not be read"
        elif each.phase is Phase.PAUSED:
            yield f"{each.cluster}: it is paused, and lacks the bundle or could not be read"
        elif each.phase is Phase.ABSENT and has_manifests:
            yield f"{each.cluster}: it is selected, and lacks the bundle"
