"""What a frozen or killed run leaves behind, once its move or pivot has ended, is removed."""

import time
from types import SimpleNamespace

import pytest

from flotil import lifecycle
from flotil.kube import lock
from tests.lifecycle import test_move_interruptions as moves
from tests.lifecycle import test_pivot as pivots
from tests.lifecycle.faults import Faults, once

pytestmark = pytest.mark.long


async def overtake(monkeypatch, work, write, meanwhile):
    async def sleep():
        await meanwhile()
        clock = SimpleNamespace(monotonic=time.monotonic, time=lambda: time.time() + lock.HOLD)
        monkeypatch.setattr(lock, "time", clock)

    with pytest.raises(lifecycle.JournalError, match="no longer locked"):
        await Faults(before=once(write, sleep)).run(work)


@pytest.mark.parametrize("write", ["PATCH /clusters/a", "POST /clusters"])
async def test_a_pause_or_a_copy_that_lands_after_an_abort_is_undone(world, monkeypatch, write):
    stage = await moves.staged(world)
    before = await moves.state(stage)
    await overtake(monkeypatch, stage.move(), write, stage.abort)
    assert await moves.state(stage) == before


async def test_a_journal_that_lands_after_the_move_is_removed(world, monkeypatch):
    stage = await moves.staged(world)
    await overtake(monkeypatch, stage.move(), "POST /configmaps", stage.move)
    assert await stage.here.journals() == {}
    assert not (await stage.move()).changed


@pytest.mark.parametrize("write", ["PATCH /pools/dhcp", "PATCH /applications", "POST /clusters"])
async def test_a_pivots_write_that_lands_after_an_abort_is_undone(world, monkeypatch, write):
    stage = await pivots.staged(world)
    before = await pivots.state(stage, managers=False)
    await overtake(monkeypatch, pivots.pivot(stage), write, lambda: pivots.abort(stage))
    assert await pivots.state(stage, managers=False) == before


async def test_abort_removes_the_secret_of_a_pivot_that_died_at_its_end(world):
    stage = await pivots.staged(world)

    async def die():
        raise lifecycle.MoveError("source", "it died")

    with pytest.raises(lifecycle.MoveError, match="it died"):
        await Faults(before=once("DELETE /secrets/flotil-pivot", die)).run(pivots.pivot(stage))
    assert (await pivots.state(stage))[1:] == [[["done"], ["done"]], 1]
    assert await pivots.abort(stage) is None
    assert (await pivots.state(stage))[1:] == [[["done"], ["done"]], 0]
