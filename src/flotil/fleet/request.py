"""The request that starts a run on a fleet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from flotil.engine import Event, Request
from flotil.errors import InputError


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetRequest(Request):
    """The engine's request, which all members share, with the settings that only a fleet has."""

    vars: Mapping[str, str] | None = field(default=None, repr=False)
    adopt_on: frozenset[str] | None = None
    """The names of the members on which to adopt. If given, it replaces `options.adopt`."""
    expect: str | None = None
    """The digest of a reviewed plan."""
    approve: tuple[str, ...] = ()
    skip_earlier_stages: bool = False
    max_parallel: int | None = None
    concurrency: int | None = None
    """The limit on requests at once to one cluster. The default depends on the fleet's size."""
    on_event: Callable[[Event], object] | None = None

    @property
    def rolls_back_on_failure(self) -> bool:
        asked = self.options.rollback_on_failure
        return self.spec.rollback_on_failure if asked is None else asked


def check_not_suspended(request: Request) -> None:
    """Refuse a suspended Bundle. Every verb that writes calls this first."""
    if request.spec.suspend:
        raise InputError(
            f"spec.suspend of bundle {request.name} is true, so nothing may be changed",
            remedy="Set it to false, or remove it, to go on.",
        )
