"""The distances that are measured, and how much faster than kubectl flotil must be at each."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["first", "unchanged"]

# The floors hold for this many objects. With fewer, start-up is most of either tool's time.
FULL_SIZE = 1000


@dataclass(frozen=True)
class Scenario:
    name: str
    round_trip: float
    floors: dict[Phase, float]


SCENARIOS = (
    Scenario("direct", 0, {"first": 1.3, "unchanged": 4}),
    Scenario("40ms", 0.040, {"first": 10, "unchanged": 30}),
)
