"""Crashes, concurrent runs and bad connections lose no inventory entry, and need no repair."""

import asyncio
import json
import signal
import sys
import time

import pytest
import yaml
from aiohttp import web

import flotil
from flotil import events
from flotil.kube import lock
from tests.support import objects as o
from tests.support.harness import codes, eventually, failure, when
from tests.support.relay import hang_up, is_object_write, is_write

KEEP, X = o.config_map("keep"), o.config_map("x")
STUCK = o.job("stuck", simulate="ignore")


async def is_locked(app):
    return (await app.stored()).lock


def finish_pods(kube):
    kube.kubectl("wait", "--for=create", "pod", "-l", "app=stuck")
    kube.kubectl("annotate", "pod", "-l", "app=stuck", f"{o.SIMULATE}-")


async def test_c29_c31_after_a_kill_the_next_run_waits_out_the_lock_and_prunes(app, kube, tmp_path):
    (tmp_path / "app.yaml").write_text(yaml.safe_dump_all([KEEP, X, STUCK]))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "flotil", "apply", "--name", app.name, "-n", app.namespace),
        *("-f", tmp_path / "app.yaml", "--kubeconfig", kube.sandbox.kubeconfig),
    )
    try:
        await eventually(lambda: kube.is_there(STUCK))
    finally:
        process.send_signal(signal.SIGKILL)
        await process.wait()
    assert not any(entry.uid for entry in (await app.stored()).entries.values())

    seen = []
    assert (await app.apply(KEEP, on_event=seen.append)).stats.deleted == 2
    assert isinstance(seen[0], events.Queued)
    assert f"process {process.pid}" in seen[0].holder
    assert await kube.is_gone(X)
    assert not await is_locked(app)


def test_the_lock_expires_within_30_seconds_and_after_its_holder_has_stopped():
    assert 2 * lock.RENEW < lock.HOLD < lock.EXPIRY < 30


async def test_c29_what_a_failed_run_created_is_pruned(app, kube):
    await failure(app.apply(X, o.deployment("bad", replicas=-1)))
    await app.apply(KEEP)
    assert await kube.is_gone(X)
    assert await app.listed() == {"keep"}


async def test_intent_is_stored_before_any_object_is_written(app, kube, relay):
    await app.apply(KEEP, X)
    await kube.delete(X)
    recorded = {}

    async def intercept(request, forward):
        if is_object_write(request):
            name = request.path.rpartition("/")[2]
            entries = (await app.stored()).entries
            recorded[name] = [entry.uid for ref, entry in entries.items() if ref.name == name]
        return await forward()

    relay.intercept = intercept
    await app.another(cluster=relay.cluster).apply(KEEP, X, o.config_map("new"))
    # The old UID of x must be gone, or after a crash the new x would look like someone else's.
    assert recorded == {"x": [""], "new": [""]}


async def test_cancelling_records_what_was_written_and_frees_the_lock(app, kube):
    waiting = asyncio.Event()
    run = asyncio.create_task(app.apply(X, STUCK, on_event=when(events.Waiting, waiting.set)))
    await waiting.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    stored = await app.stored()
    assert stored.lock is None
    assert {entry.uid for entry in stored.entries.values()} == {
        await kube.uid(m) for m in (X, STUCK)
    }


async def test_cancelling_while_the_lock_is_being_taken_frees_it(app, relay):
    async def intercept(request, forward):
        response = await forward()
        if request.method == "POST":
            run.cancel()
        return response

    relay.intercept = intercept
    run = asyncio.create_task(app.another(cluster=relay.cluster).apply(X))
    with pytest.raises(asyncio.CancelledError):
        await run
    assert (await app.listed(), await is_locked(app)) == ({"x"}, None)


async def test_an_error_in_the_callback_is_raised_and_frees_the_lock(app):
    with pytest.raises(ZeroDivisionError):
        await app.apply(X, on_event=when(events.Applied, lambda: 1 / 0))
    assert not await is_locked(app)


@pytest.mark.long
@pytest.mark.usefixtures("quick_lock")
async def test_a_living_holder_keeps_the_lock_past_its_expiry(app, kube):
    first = asyncio.create_task(app.apply(X, STUCK))
    await eventually(lambda: is_locked(app))
    # Someone labelling the inventory must not cost the holder its lock either.
    await kube.patch(app.inventory, {"metadata": {"labels": {"seen": "yes"}}})

    assert codes(await failure(app.destroy(timeout=lock.EXPIRY * 1.5))) == ["lock"]
    assert "locked by" in (await app.plan(X)).warnings[0]
    finish_pods(kube)
    assert (await first).stats.ready == 2


@pytest.mark.usefixtures("quick_lock")
@pytest.mark.parametrize("how", ["taken", "frozen"])
async def test_a_holder_that_loses_the_lock_stops(app, kube, how):
    await app.apply(KEEP, X)

    def lose():
        if how == "frozen":
            time.sleep(lock.HOLD)
        else:
            name = f"configmap/{app.id.inventory}"
            kube.kubectl("annotate", "--overwrite", name, 'flotil.dev/lock={"id":"rival"}')

    manifests = (KEEP, o.config_map("new"), *([STUCK] if how == "taken" else []))
    result = await failure(app.apply(*manifests, on_event=when(events.Applied, lose, "new")))
    assert codes(result) == ["lock"]
    assert await kube.is_there(X)
    assert await is_locked(app) == ('{"id":"rival"}' if how == "taken" else None)


@pytest.mark.parametrize("meanwhile", ["apply", "destroy"])
async def test_a_creation_that_lands_after_the_lock_was_lost_is_recorded(
    app, kube, relay, monkeypatch, meanwhile
):
    monkeypatch.setattr(lock, "EXPIRY", 0)
    monkeypatch.setattr(lock, "RENEW", 600)
    monkeypatch.setattr(lock, "HOLD", 900)

    async def intercept(request, forward):
        if is_write(request) and request.path.endswith("/x"):
            await (app.apply(KEEP) if meanwhile == "apply" else app.destroy())
            assert "x" not in await app.listed()
        return await forward()

    await app.apply(KEEP)
    relay.intercept = intercept
    groups = {"deletionGroups": [{"predefinedResourceGroup": {"type": "namespaced-resources"}}]}
    await failure(app.another(cluster=relay.cluster).apply(KEEP, X, spec=groups))

    assert await kube.is_there(X)
    assert await app.listed() == ({"keep", "x"} if meanwhile == "apply" else {"x"})
    assert not (await app.stored()).header.get("deletionGroups")
    await app.apply(KEEP)
    assert await kube.is_gone(X)


@pytest.mark.long
async def test_racing_runs_take_turns_and_lose_no_entry(app, kube):
    versions = [[KEEP, o.config_map(f"only-{index}")] for index in range(5)]
    await asyncio.gather(*(app.apply(*manifests) for manifests in versions))
    live = {m["metadata"]["name"] for _, m in versions if await kube.is_there(m)}
    assert len(live) == 1
    assert await app.listed() == live | {"keep"}


async def test_of_bundles_that_race_to_create_an_object_one_wins(app, kube):
    rivals = [app.another(f"rival-{index}") for index in range(8)]
    results = await asyncio.gather(*(r.apply(X) for r in rivals), return_exceptions=True)
    (winner,) = (
        r for r, result in zip(rivals, results, strict=True) if isinstance(result, flotil.Result)
    )
    assert [key for key in (await kube.get(X))["metadata"]["labels"] if "owner" in key] == [
        winner.id.key
    ]


async def test_losing_the_reply_to_every_write_changes_nothing(app, kube, relay):
    dropped = set()

    async def intercept(request, forward):
        response, key = await forward(), (request.method, request.path, await request.read())
        if not is_write(request) or key in dropped:
            return response
        dropped.add(key)
        return hang_up(request)

    relay.intercept = intercept
    flaky = app.another(cluster=relay.cluster)
    assert (await flaky.apply(KEEP, X)).stats.created == 2
    await app.assert_settled(KEEP, X)
    assert (await flaky.apply(o.config_map("keep", key="new"))).stats.deleted == 1
    await flaky.destroy()
    assert await kube.is_gone(KEEP)
    assert await kube.is_gone(app.inventory)


async def test_c33_a_job_that_completes_while_its_watch_has_expired_is_seen(app, kube, relay):
    expired = []

    async def complete():
        return (await kube.get(STUCK))["status"].get("succeeded")

    async def intercept(request, forward):
        if "watch" not in request.query or expired:
            return await forward()
        expired.append(request.path)
        finish_pods(kube)
        await eventually(complete)
        gone = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}
        return web.Response(text=json.dumps({"type": "ERROR", "object": gone}) + "\n")

    relay.intercept = intercept
    assert (await app.another(cluster=relay.cluster).apply(STUCK)).stats.ready == 1
    assert expired


async def test_c32_a_plugins_token_that_expires_during_a_wait_is_renewed(app, kube, tmp_path):
    await kube.create(o.role("all", ("*", "*", "*")))
    await kube.create(o.binding("all", {"kind": "ServiceAccount", "name": "deployer"}))
    account, token = o.obj("v1", "ServiceAccount", "deployer"), tmp_path / "token"
    await kube.create(account)
    token.write_text(kube.kubectl("create", "token", "deployer").strip())
    plugin = f"""
import datetime, json
open({str(tmp_path / "runs")!r}, "a").write("x")
soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
status = {{"token": open({str(token)!r}).read(), "expirationTimestamp": soon.strftime("%FT%TZ")}}
version = "client.authentication.k8s.io/v1"
print(json.dumps({{"apiVersion": version, "kind": "ExecCredential", "status": status}}))
"""
    config = yaml.safe_load(kube.sandbox.kubeconfig.read_text())
    for user in config["users"]:
        command = {"command": sys.executable, "args": ["-c", plugin], "interactiveMode": "Never"}
        user["user"] = {"exec": command | {"apiVersion": "client.authentication.k8s.io/v1"}}
    (tmp_path / "config").write_text(yaml.safe_dump(config))

    async with flotil.connect(kubeconfig=tmp_path / "config") as cluster:
        run = asyncio.create_task(app.another(cluster=cluster).apply(STUCK))
        await eventually(lambda: kube.is_there(STUCK))
        runs = len((tmp_path / "runs").read_text())
        await eventually(lambda: len((tmp_path / "runs").read_text()) > runs)
        finish_pods(kube)
        assert (await run).stats.ready == 1


async def test_an_unreachable_cluster_is_a_typed_failure(app, relay):
    async def intercept(request, forward):
        await asyncio.sleep(30)

    relay.intercept = intercept
    result = await failure(app.another(cluster=relay.cluster).apply(X, timeout=0.5))
    assert codes(result) == ["deadline"]
    assert "reading the cluster" in str(result.errors[0])
