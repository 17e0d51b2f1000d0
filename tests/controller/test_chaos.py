"""Two of the hub's schedules of `make chaos`. They are here since no other controller may run."""

import pytest

from tests.chaos.hub_arena import HubArena


@pytest.mark.long
@pytest.mark.usefixtures("world")
async def test_no_hub_schedule_breaks_a_promise(flotil_sandbox, tmp_path):
    async with HubArena(flotil_sandbox, tmp_path).opened() as arena:
        arena.lease = 20
        await arena.play(range(2), at_once=2)
    assert not arena.findings, "\n".join(f"{seed}: {text}" for seed, text in arena.findings.items())
    assert arena.tally["schedule"] == 2
