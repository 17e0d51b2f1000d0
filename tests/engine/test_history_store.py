"""The records that runs leave, and the manifests that are stored for them."""

import base64
import itertools
import json
import random

import pytest

from flotil.engine import OwnershipError, Rendered, RollbackError, SoakError
from flotil.engine.history import archive, snapshot
from flotil.kube import LOCK_ANNOTATION, SECRETS, record_store
from flotil.manifests import Manifest, Origin
from flotil.spec import BundleSpec
from tests.engine.histories import (
    history_secrets,
    outline,
    readable,
    roll_back,
    run_of,
    stored_bodies,
)
from tests.support import objects as o
from tests.support.harness import eventually, failure, unique
from tests.support.kills import killed
from tests.support.waits import user_with

pytestmark = pytest.mark.long

PASSWORD = "correct-horse-battery"
BAD = o.deployment("bad", replicas=-1)
CONFIG_MAP_RIGHTS = ("", "configmaps", "get list watch create patch delete")


def version(number):
    return o.config_map("settings", version=f"v{number}")


async def test_a_change_is_recorded_and_an_unchanged_run_is_not(app, kube):
    await app.apply(version(1), o.secret("db", password=PASSWORD))
    requests = await app.assert_settled(version(1), o.secret("db", password=PASSWORD))
    assert not [each for each in requests.all if "-history-" in each["requestURI"]]
    (record,) = await app.history()
    me = json.loads(kube.kubectl("auth", "whoami", "-o", "json"))["status"]["userInfo"]
    assert (record.user, record.counts["created"], record.good) == (me["username"], 2, True)
    assert record.revision == (await app.stored()).revision
    assert await stored_bodies(app, 1) == [version(1), o.secret("db", password=PASSWORD)]
    assert PASSWORD not in json.dumps(await kube.get(app.inventory))

    await app.apply(version(1), o.secret("db", password="another-password"))
    assert [each.content for each in await app.history()] == [2, 1]
    await app.destroy()
    assert not await history_secrets(app)


async def test_retries_make_one_record_and_refusals_none(app, kube):
    await app.apply(version(1))
    for _ in range(3):
        await failure(app.apply(version(2), BAD))
    failed, _ = await app.history()
    assert (failed.outcome, failed.number, failed.wrote) == ("failed", 2, True)
    assert "spec.replicas" in failed.errors[0].message

    await kube.create(foreign := o.config_map("foreign"))
    async with kube.audit() as requests:
        result = await failure(app.apply(version(3), foreign))
    assert isinstance(result.errors[0], OwnershipError)
    assert requests.writes == []


async def test_a_rejected_change_is_recorded_once_and_spoils_no_revision(app, kube):
    fixed = version(1) | {"immutable": True}
    await app.apply(fixed)
    await failure(app.apply(version(2) | {"immutable": True}))
    async with kube.audit() as requests:
        await failure(app.apply(version(2) | {"immutable": True}))
    assert requests.writes == []
    assert await outline(app) == [(1, "apply", "succeeded", True), (2, "apply", "failed", False)]
    assert (await app.history())[0].errors[0].code == "immutable-field"
    await app.assert_settled(fixed)


async def test_the_limit_counts_good_revisions_and_content_is_stored_once(app, kube):
    spec = {"revisionHistoryLimit": 2}
    for number in (1, 2, 3):
        await app.apply(version(number), spec=spec)
    for _ in range(2):
        await kube.delete(version(3))
        await app.apply(version(3), spec=spec)
    await app.apply(version(2), spec=spec)
    history = (await app.history())[::-1]
    assert [each.content for each in history] == [1, 2, 3, 3, 3, 2]
    assert [each.action for each in history[3:]] == ["repair", "repair", "apply"]
    assert len(await history_secrets(app)) == 2
    with pytest.raises(RollbackError, match="no longer stored"):
        await stored_bodies(app, 1)
    await app.apply(version(2), spec={"revisionHistoryLimit": 0})
    assert not await history_secrets(app)


async def test_a_revision_is_good_only_until_it_is_seen_to_fail(app, kube):
    check = {"name": "flag", "apiVersion": "v1", "kind": "ConfigMap", "names": ["flag"]}
    check["requirements"] = [{"jsonPath": ".data.key", "operator": "exists"}]
    await app.apply(version(1), o.job("broken", simulate="fail"), wait=False)
    assert (await app.history())[0].good
    await failure(app.apply(version(1), o.job("broken", simulate="fail")))
    await app.apply(version(1), o.job("broken", simulate="fail"), wait=False)
    assert not any(each.good for each in await app.history())

    spec = {"readinessChecks": [check]}
    await failure(app.apply(version(2), spec=spec, wait_timeout=0.2))
    await kube.create(o.config_map("flag"))
    await app.apply(version(2), spec=spec)
    ready, late, *_ = await app.history()
    assert (ready.good, ready.stored, ready.content) == (True, True, late.content)

    async with run_of(app) as run:
        await run.record_failure(SoakError(run.cluster.name, "Job crashed"))
    await app.assert_settled(version(2), spec=spec)
    await kube.delete(version(2))
    await app.apply(version(2), spec=spec)
    repair, soaked, *_ = await app.history()
    assert (soaked.outcome, soaked.errors[0].message) == ("failed", "Job crashed")
    assert (repair.good, soaked.good) == (False, False)


async def test_an_account_without_secrets_applies_and_is_told(app, kube):
    async with user_with(kube, CONFIG_MAP_RIGHTS) as cluster:
        narrow = app.another(cluster=cluster)
        result = await narrow.apply(version(1))
        assert any("cannot roll back" in each for each in result.warnings)
        await narrow.apply(version(2))
        assert [(r.user, r.good, r.stored) for r in await app.history()] == [
            ("narrow", True, False)
        ] * 2
        with pytest.raises(RollbackError, match='cannot create resource "secrets"'):
            await roll_back(narrow)
        assert not (await narrow.apply(version(2))).warnings
        await narrow.destroy()
    assert await kube.is_gone(app.inventory)


async def test_other_namespaces_are_unreadable_here_and_return_after_a_prune(app, kube):
    other = unique()
    role = o.role(unique("marker"), ("", "pods", "get"), kind="ClusterRole")
    secret = o.with_meta(o.secret("db", password=PASSWORD), namespace=other)
    await app.apply(version(1), o.namespace(other), secret, role)
    seen = readable(await history_secrets(app, app.namespace))
    assert PASSWORD not in seen
    assert role["metadata"]["name"] not in seen
    keys = await history_secrets(app, role="history-key")
    assert {each["metadata"]["namespace"] for each in keys} == {other, "kube-system"}
    async with user_with(kube, ("", "secrets", "get list"), CONFIG_MAP_RIGHTS) as cluster:
        with pytest.raises(RollbackError, match="cannot be read"):
            await stored_bodies(app.another(cluster=cluster), 1)

    await app.apply(version(2))
    await eventually(lambda: kube.is_gone(o.namespace(other)))
    await roll_back(app)
    assert base64.b64decode((await kube.get(secret))["data"]["password"]).decode() == PASSWORD
    keys = await history_secrets(app, role="history-key")
    assert sorted(each["metadata"]["namespace"] for each in keys) == ["kube-system", other]
    await app.release()
    assert not await history_secrets(app)
    await kube.delete(role)


async def test_replaced_secrets_are_refused_and_stored_anew(app, kube, monkeypatch):
    monkeypatch.setattr(record_store, "SHARD_BYTES", 100)
    await app.apply(version(1))
    shards = await history_secrets(app)
    assert await stored_bodies(app, 1) == [version(1)]
    with pytest.raises(RollbackError, match="not the ones"):
        await stored_bodies(app, 1, digest="0" * 40)
    meta = {key: shards[1]["metadata"][key] for key in ("name", "labels")}
    await kube.client.delete(SECRETS, app.namespace, meta["name"])
    await kube.create(o.obj("v1", "Secret", "", data={"data": "eA=="}) | {"metadata": meta})
    with pytest.raises(RollbackError, match="were changed"):
        await stored_bodies(app, 1)
    await kube.delete(version(1))
    await app.apply(version(1))
    assert await stored_bodies(app, 2) == [version(1)]


@pytest.mark.parametrize("lands", [True, False])
async def test_a_kill_at_any_write_loses_and_leaves_nothing(app, kube, tmp_path, lands):
    other, spec = unique(), {"revisionHistoryLimit": 2}
    await kube.create(o.namespace(other))
    for write in itertools.count(1):
        each = app.another(f"app{write}")
        names = f"settings{write}", f"far{write}"
        one, two, three = (o.config_map(names[0], version=f"v{n}") for n in (1, 2, 3))
        last = three, o.config_map(names[1], other)
        await each.apply(one, spec=spec)
        await each.apply(two, spec=spec)

        def start(cluster, each=each, last=last):
            return each.another(cluster=cluster).apply(*last, spec=spec)

        if not await killed(kube.sandbox, tmp_path, start, write=write, lands=lands):
            break
        assert await stored_bodies(each, 2) == [two]
        if (await each.stored()).lock:
            await kube.patch(each.inventory, {"metadata": {"annotations": {LOCK_ANNOTATION: None}}})
            assert (await each.history())[0].outcome == "interrupted"
        await each.apply(*last, spec=spec)
        assert await stored_bodies(each, (await each.history())[0].number) == list(last)
        await kube.delete(three)
        await each.apply(*last, spec=spec)
        assert len(await history_secrets(each, role="history")) == 2
        await each.destroy()
        assert not await history_secrets(each)
    assert write > 6


async def test_fifty_thousand_objects_are_stored_and_read(app, kube):
    filler = random.Random(0)
    bodies = (o.config_map(f"cm-{n}", key=filler.randbytes(32).hex()) for n in range(50_000))
    rendered = Rendered(manifests=[Manifest(body, Origin("all.yaml", 1)) for body in bodies])
    compressed = await archive.compress(snapshot.encode(rendered, BundleSpec()))
    stored, sealed = archive.Archive(kube.client, app.id), archive.seal(compressed, b"", (), b"")
    await stored.write(sealed)
    assert len(await history_secrets(app)) > 2
    read = snapshot.decode(await stored.read(sealed.digest), BundleSpec())
    assert read.manifests == rendered.manifests
    await stored.prune(())
