"""A short run of `make chaos`, without the API server restarts, which other tests would feel."""

import pytest

from tests.chaos.arena import Arena
from tests.chaos.move_schedule import MoveArena
from tests.chaos.sabotage import SABOTAGE
from tests.chaos.weather import FAULTS
from tests.support.harness import needs_data


@pytest.mark.long
async def test_no_schedule_breaks_a_promise(flotil_sandbox, tmp_path):
    async with Arena(flotil_sandbox, tmp_path).opened() as arena:
        await arena.play(range(16), at_once=8)
    assert not arena.findings, "\n".join(f"{seed}: {text}" for seed, text in arena.findings.items())
    assert all(arena.tally[what] for what in (*FAULTS, "rival write", "cut off")), arena.tally


@pytest.mark.long
@pytest.mark.parametrize(
    ("removed", "broken"), [("uid-precondition", "deleted"), ("intent-record", "unrecorded")]
)
async def test_the_schedules_notice_a_missing_safeguard(flotil_sandbox, tmp_path, removed, broken):
    with SABOTAGE[removed]():
        async with Arena(flotil_sandbox, tmp_path).opened() as arena:
            await arena.play(range(200), at_once=4, until_found=True)
    assert any(text.startswith(broken) for text in arena.findings.values()), arena.findings


@pytest.mark.long
@needs_data
async def test_no_move_or_pivot_schedule_breaks_a_promise(flotil_sandbox, tmp_path):
    async with MoveArena(flotil_sandbox, tmp_path).opened() as arena:
        await arena.play(range(2), at_once=2)
    assert not arena.findings, "\n".join(f"{seed}: {text}" for seed, text in arena.findings.items())
    assert arena.tally["faulty move"]
    assert arena.tally["faulty pivot"]
