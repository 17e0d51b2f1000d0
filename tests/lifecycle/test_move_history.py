"""A move or a backup carries a bundle's history, and the manifests that a rollback needs."""

from pathlib import Path

import pytest

import flotil
from flotil import lifecycle
from flotil.lifecycle.move import backup
from tests.engine.histories import history_secrets, outline, stored_bodies
from tests.lifecycle import capi
from tests.support import objects as o
from tests.support.harness import App, unique

FIXTURE = Path(__file__).parent / "fixtures" / "bundles-format-1.json"
RECIPE = """
apiVersion: flotil.dev/v1alpha1
kind: PivotRecipe
metadata: {name: only-move}
spec: {steps: [{name: move, move: {}}]}
"""


@pytest.mark.long
@pytest.mark.parametrize("way", ["move", "pivot", "backup"])
async def test_history_arrives(way, world, tmp_path):
    stage, cluster = await world.stage(), capi.cluster("a")
    declared = {key: value for key, value in cluster.items() if key != "status"}
    far = unique()
    first = [declared, o.namespace(far), o.config_map("far", far)]
    old = App(world.source, stage.here, "infra", stage.namespace)
    new = App(world.target, stage.there, "infra", stage.namespace)
    await old.apply(*first, wait=False)
    await old.apply(o.annotated(declared, {"version": "2"}), *first[1:], wait=False)
    await stage.here.set_status(cluster, cluster["status"])
    records = await outline(old)

    if way == "pivot":
        (recipe := tmp_path / "recipe.yaml").write_text(RECIPE)
        how = {"namespace": stage.namespace, "recipe": str(recipe), "target": world.target}
        await lifecycle.pivot_cluster(world.source, "a", timeout=300, **how)
    elif way == "move":
        await stage.move()
    if way != "backup":
        assert not await history_secrets(old)
        assert not any(each.stored for each in await old.history())
    else:
        await lifecycle.back_up(world.source, tmp_path / "saved", namespace=stage.namespace)
        await lifecycle.restore(tmp_path / "saved", world.target)

    assert await outline(new) == records
    assert await stored_bodies(new, 1) == first
    await flotil.rollback("infra", world.target, namespace=stage.namespace, wait=False)
    assert "version" not in (await stage.there.get(cluster))["metadata"]["annotations"]
    assert await stage.there.is_there(first[2])
    await new.release()
    assert not await history_secrets(new)


def test_saved_bundles_of_format_1_are_read(tmp_path):
    (saved,) = backup._read_bundles(FIXTURE)
    assert (saved.bundle_id.name, len(saved.manifests.revisions)) == ("infra", 2)
    (later := tmp_path / "bundles.json").write_text('{"format": 2, "bundles": []}')
    with pytest.raises(flotil.InputError, match="not a list of bundles"):
        backup._read_bundles(later)
