"""A rollback after a release that the server rejected whole leaves the good release in place."""

import pytest

from tests.controller.test_operate import cli
from tests.controller.world import settings, version_on
from tests.support import objects


@pytest.mark.long
@pytest.mark.parametrize("spec", [{}, {"rollout": {"stages": [{}]}}], ids=["plain", "staged"])
async def test_a_rollback_does_not_undo_the_release_before_a_rejected_one(world, spec):
    await world.register("one", world.one)
    async with world.controller():
        shop = await world.bundle("shop", settings("1"), **spec)
        await shop.until()
        await shop.publish(settings("2"))
        good = await shop.until(number=2)
        await shop.publish(objects.config_map("settings", **{"not a key": "3"}))
        await shop.until_on("one", "Failed")
        assert await version_on(world.one) == "2"

        await cli(world, "rollback", "--name", "shop", "--yes")
        held = await shop.until("RolledBack")
        assert (await version_on(world.one), held["revision"]) == ("2", good["revision"])
