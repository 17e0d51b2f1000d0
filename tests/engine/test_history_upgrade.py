"""The first change to a bundle that the last release applied can be rolled back."""

import asyncio

import pytest

from flotil.engine import RollbackError
from flotil.engine.apply.diff import content
from flotil.manifests import dump_yaml
from tests.engine.histories import history_secrets, outline, roll_back, run_of
from tests.support import objects as o

pytestmark = pytest.mark.long

SAME = o.config_map("same")


def web(image, **container):
    manifest = o.deployment("web", replicas=2, image=image)
    manifest["spec"]["template"]["spec"]["containers"][0] |= container
    return manifest


@pytest.fixture
def old_apply(app, kube, old_flotil, tmp_path):
    def apply(*manifests):
        (file := tmp_path / "old.yaml").write_text(dump_yaml(manifests))
        where = "--kubeconfig", kube.sandbox.kubeconfig, "-n", app.namespace
        with old_flotil("apply", "--name", app.name, "-f", file, *where) as process:
            printed = process.stdout.read()
            assert process.wait() == 0, printed

    return lambda *manifests: asyncio.to_thread(apply, *manifests)


async def test_the_first_change_is_undone_exactly(app, kube, old_apply):
    # The server rewrites the quantity, and adds a default to the key of each port.
    extras = {"ports": [{"containerPort": 80}], "resources": {"limits": {"cpu": 0.5}}}
    old = [
        SAME,
        web("example.test/app:1", env=[{"name": "MODE", "value": "calm"}], **extras),
        o.secret("db", password="the-old-password"),
        o.config_map("dropped", key="was here"),
        o.service("web"),
    ]
    await old_apply(*old)
    await app.assert_settled(*old)

    async def state():
        found = [content(await kube.get(each)) for each in old]
        return [{key: each.get(key) for key in ("spec", "data")} for each in found]

    before = await state()
    added = o.config_map("added")
    new = SAME, web("example.test/app:2"), o.secret("db", password="the-new-password"), added
    await app.apply(*new, o.service("web", ports=[{"port": 81}]))
    assert await outline(app) == [
        (1, "baseline", "succeeded", True),
        (2, "apply", "succeeded", True),
    ]
    async with run_of(app) as run:
        plan = await run.preview(await run.render_rollback())
    assert "-password" not in repr([change.fields for change in plan.changes])

    await roll_back(app)
    assert await state() == before
    assert await kube.is_gone(added)
    assert not (await app.plan(*old)).has_changes
    await app.destroy()
    assert not await history_secrets(app)


async def test_an_edited_object_is_not_taken_for_what_was_applied(app, kube, old_apply):
    await old_apply(SAME, settings := o.config_map("settings", a="applied"))
    await kube.patch(settings, {"data": {"a": "edited"}})
    result = await app.apply(SAME, o.config_map("settings", a="new"))
    assert any("cannot roll back" in each for each in result.warnings)
    with pytest.raises(RollbackError, match="settings was edited after it was applied"):
        await roll_back(app)
