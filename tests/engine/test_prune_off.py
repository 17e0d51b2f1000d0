"""A Bundle with `prune: false` deletes nothing in an apply, unless the run names the object."""

import pytest

from tests.support import objects as o
from tests.support.harness import actions

pytestmark = pytest.mark.long

STAYS, LEAVES, NAMED = (o.config_map(name) for name in ("stays", "leaves", "named"))
OFF = {"prune": False}


async def test_what_left_the_sources_stays_listed_until_it_is_named_or_pruning_is_on(app, kube):
    await app.apply(STAYS, LEAVES, NAMED, spec=OFF)
    assert actions(await app.plan(STAYS, spec=OFF))["leaves"] == "keep"

    await app.apply(STAYS, spec=OFF, prune_first=["ConfigMap/named"])
    assert await app.listed() == {"stays", "leaves"}
    assert (await kube.is_gone(NAMED), await kube.is_gone(LEAVES)) == (True, False)

    await app.apply(STAYS)
    assert await kube.is_gone(LEAVES)
