"""Going back on three real clusters."""

import asyncio
import json
import os
import subprocess
import sys
import tarfile

import pytest

from flotil import fleet as fleets
from flotil.fleet import Phase, rollback_run
from flotil.sandbox import find_program
from tests.fleet.testbed import on_phase, phases
from tests.support.harness import codes, eventually
from tests.support.objects import config_map, job
from tests.support.servers import Repository, files_in, https_server, repositories_in

pytestmark = pytest.mark.long

CANARY = {"name": "canary", "clusters": {"names": ["a"]}}
GATED = {"stages": [CANARY, {"name": "rest", "approval": True}]}


def settings(version):
    return config_map("settings", version=str(version))


async def versions(testbed):
    found = [await kube.get(settings(0)) for kube in testbed.kubes.values()]
    return "".join(each["data"]["version"] if each else "-" for each in found)


async def release(testbed, *numbers, only=None, **spec):
    for number in numbers:
        bundle = testbed.bundle(settings(number), **spec)
        approve = ["rest"] if "rollout" in spec else []
        await testbed.apply(bundle, fleet=testbed.fleet(only=only), approve=approve)


async def refused(testbed, **options):
    with pytest.raises(fleets.FleetError) as caught:
        await testbed.call(fleets.rollback, **options)
    return caught.value.result


def failing_on(testbed, name, version, **rollout):
    patch = {"spec": job("check", simulate="fail")["spec"]}
    override = {"clusters": {"names": [name]}, "target": {"kind": "Job"}, "patch": patch}
    rollout = {"onFailure": "rollback", **rollout}
    return testbed.bundle(settings(version), job("check"), overrides=[override], rollout=rollout)


async def test_each_cluster_that_took_the_release_returns_to_its_own_last_one(testbed):
    await release(testbed, 1)
    await release(testbed, 2, only=["b", "c"])
    await release(testbed, 3, only=["a", "b"])
    assert codes(await refused(testbed, to=2)) == ["rollback"] * 3
    for _ in range(2):
        async with testbed.writes() as writes:
            result = await testbed.call(fleets.rollback)
        assert phases(result) == {"a": "RolledBack", "b": "RolledBack", "c": "Skipped"}
        assert (await versions(testbed), "c" in writes) == ("122", False)
    assert writes == {}
    await testbed.call(fleets.rollback, to=1)
    assert await versions(testbed) == "111"


async def test_a_rollback_passes_no_gate_and_the_bad_release_meets_them_again(testbed):
    rollout = {"stages": [CANARY | {"soak": "100ms"}, GATED["stages"][1]]}
    await release(testbed, 1, 2, rollout=rollout)
    bad = testbed.bundle(settings(2), rollout=rollout)
    await testbed.call(fleets.rollback, bad)
    assert await versions(testbed) == "111"
    result = await testbed.apply_failing(bad, rollback_on_failure=True)
    assert (codes(result), result.rollbacks) == (["approval"], {})
    assert (testbed.phase_changes(Phase.SOAKING), await versions(testbed)) == (["a:Soaking"], "211")


async def test_paused_deselected_and_taken_over_clusters_are_left_alone(testbed):
    await release(testbed, 1, 2)
    await release(testbed, 3, only=["a"])
    result = await testbed.call(fleets.rollback, paused=["a"])
    assert phases(result) == {"a": "Paused", "b": "Skipped", "c": "Skipped"}
    await release(testbed, 3)
    other = testbed.fleet(only=["b"], name="other")
    await testbed.apply(testbed.bundle(settings(3)), fleet=other, take_over=True)
    chosen = testbed.bundle(settings(3), clusters={"names": ["a", "b"]})
    result = await testbed.call(fleets.rollback, chosen)
    assert (phases(result), await versions(testbed)) == ({"a": "RolledBack", "b": "Skipped"}, "233")


async def test_a_cluster_that_the_fleet_file_pauses_gets_no_write(testbed):
    await release(testbed, 1, 2)
    testbed.register(a={}, b={"pause": "an incident"}, c={})
    steps = (fleets.apply, testbed.bundle(settings(3)), "323"), (fleets.rollback, "shop", "222")
    for verb, bundle, expected in (*steps, (fleets.destroy, "shop", "-2-")):
        async with testbed.writes() as writes:
            result = await testbed.call(verb, bundle)
        assert (phases(result)["b"], "an incident" in result["b"].reason) == ("Paused", True)
        assert (await versions(testbed), "b" in writes) == (expected, False)


async def test_whoever_takes_a_bundle_over_can_undo_its_last_release(testbed):
    await release(testbed, 1, 2)
    errors = (await refused(testbed, fleet=testbed.fleet(name="other"))).errors
    assert ["--take-over" in each.remedy for each in errors] == [True] * 3
    await testbed.apply(
        testbed.bundle(settings(2)), fleet=testbed.fleet(name="other"), take_over=True
    )
    await testbed.call(fleets.rollback, fleet=testbed.fleet(name="other"))
    assert await versions(testbed) == "111"
    await testbed.call(fleets.rollback, to=2, take_over=True)
    await refused(testbed, fleet=testbed.fleet(name="other"), to=1)
    assert await versions(testbed) == "222"


@pytest.mark.parametrize("has_failed", [False, True])
async def test_a_cluster_that_hangs_delays_no_other(testbed, monkeypatch, has_failed):
    await release(testbed, 1)
    if has_failed:
        await testbed.apply_failing(testbed.bundle(settings(2), job("bad", simulate="fail")))
    else:
        await release(testbed, 2)
    monkeypatch.setattr(rollback_run, "_QUIET_SECONDS", 600 if has_failed else 0.2)
    monkeypatch.setattr(rollback_run, "_ANSWER_SECONDS", 600)
    testbed.register(a={}, b={}, c={"at": "hung"})
    seen = []
    run = asyncio.create_task(testbed.call(fleets.rollback, on_event=seen.append, timeout=600))

    async def are_back():
        return [getattr(event, "phase", None) for event in seen].count(Phase.ROLLED_BACK) == 2

    await eventually(are_back)
    run.cancel()
    await asyncio.wait([run])
    assert await versions(testbed) == "112"


async def test_later_stages_stay_if_only_a_dead_canary_may_have_the_release(testbed):
    await release(testbed, 1, 2, rollout=GATED)
    await release(testbed, 3, only=["a"], rollout=GATED)
    testbed.register(a={"at": "down"}, b={}, c={})
    result = await refused(testbed)
    assert codes(result) == ["rollback", "rollback", "unreachable"]
    assert await versions(testbed) == "322"


async def test_a_failure_in_a_later_run_takes_the_canary_back_too(testbed):
    await release(testbed, 1)
    stages = [CANARY, {"name": "rest", "approval": True, "maxParallel": 1}]
    bad = failing_on(testbed, "b", 2, stages=stages)
    await testbed.apply_failing(bad)
    assert await versions(testbed) == "211"
    with pytest.raises(fleets.FleetError, match=r"check failed.*; a, b: rolled back to") as caught:
        await testbed.apply(bad, approve=["rest"])
    assert phases(caught.value.result) == {"a": "RolledBack", "b": "Failed", "c": "Pending"}
    assert (await versions(testbed), await testbed.clusters_with(job("check"))) == ("111", "")


async def test_a_tolerated_failure_goes_back_alone(testbed):
    await release(testbed, 1)
    result = await testbed.apply_failing(failing_on(testbed, "b", 2, stages=[{"maxFailures": 1}]))
    assert (list(result.rollbacks), await versions(testbed)) == (["b"], "212")


async def test_a_new_cluster_that_fails_takes_no_other_back(testbed):
    await release(testbed, 1, only=["a", "b"])
    bundle = failing_on(testbed, "c", 2)
    await testbed.apply(bundle, fleet=testbed.fleet(only=["a", "b"]))
    result = await testbed.apply_failing(bundle)
    assert "first install" in result["c"].rollback.reason
    assert await versions(testbed) == "222"


async def test_a_failed_soak_is_rolled_back(testbed):
    await release(testbed, 1)
    rollout = {"onFailure": "rollback", "stages": [CANARY | {"soak": "600s"}, {}]}
    lose = on_phase(Phase.SOAKING, "a", lambda: testbed.a.kubectl("delete", "cm", "settings"))
    result = await testbed.apply_failing(
        testbed.bundle(settings(2), rollout=rollout), on_event=lose
    )
    assert (codes(result), result["a"].rollback.ok) == (["soak"], True)
    assert await versions(testbed) == "111"


async def test_one_command_restores_three_clusters_while_the_sources_are_down(testbed, tmp_path):
    testbed.fleet()
    repository, served, chart = (
        Repository(tmp_path / "git/app"),
        tmp_path / "charts",
        tmp_path / "web",
    )
    (chart / "templates").mkdir(parents=True)
    served.mkdir()
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: web, version: 1.0.0}")
    (chart / "templates/web.yaml").write_text(json.dumps(config_map("web", tag="{{.Values.tag}}")))
    with tarfile.open(served / "web-1.0.0.tgz", "w:gz") as archive:
        archive.add(chart, "web")
    entry = {"name": "web", "version": "1.0.0", "urls": ["web-1.0.0.tgz"]}
    (served / "index.yaml").write_text(
        json.dumps({"apiVersion": "v1", "entries": {"web": [entry]}})
    )
    git, charts = repositories_in(tmp_path / "git"), files_in(served)

    def flotil(*arguments, status=0):
        flags = "-b", "bundle.yaml", "--fleet", "fleet.yaml", "--kubeconfig", "members"
        env = {**os.environ, "SSL_CERT_FILE": str(server.ca), "GIT_SSL_CAINFO": str(server.ca)}
        env["PATH"] = f"{find_program('kubernetes-helm', 'helm').parent}{os.pathsep}{env['PATH']}"
        env["XDG_CACHE_HOME"] = str(tmp_path / f"cache-{arguments[0]}")
        command = [sys.executable, "-m", "flotil", *arguments, *flags]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert done.returncode == status, done.stderr
        return done.stdout

    def answer(request):
        return (git if request.path.startswith("/app") else charts)(request)

    with https_server(tmp_path, answer, private=False) as server:
        for number in (1, 2):
            repository.commit({"settings.yaml": json.dumps(settings(number))})
            # Each cluster with values of its own has a revision of its own.
            own = [{"clusters": {"names": ["c"]}, "values": {"tag": f"c{number}"}}]
            helm = {"repo": server.url, "chart": "web", "version": "1.0.0"}
            helm |= {"values": {"tag": f"v{number}"}, "clusterValues": own}
            sources = [{"git": {"url": f"{server.url}/app", "branch": "main"}}, {"helm": helm}]
            spec = {"namespace": testbed.namespace, "sources": sources, "rollout": GATED}
            head = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Bundle"}
            document = head | {"metadata": {"name": "shop"}, "spec": spec}
            (tmp_path / "bundle.yaml").write_text(json.dumps(document))
            flotil("apply", "--approve", "rest")
    assert await versions(testbed) == "222"

    preview = flotil("rollback", "--dry-run")
    assert "goes back from revision" in preview
    digest = preview.rpartition("--expect ")[2].strip()
    done = json.loads(flotil("rollback", "--yes", "--expect", digest, "-o", "json"))
    assert [(c["phase"], c["rollback"]["to"]) for c in done["clusters"]] == [("RolledBack", 1)] * 3
    tags = [(await kube.get(config_map("web")))["data"]["tag"] for kube in testbed.kubes.values()]
    assert (await versions(testbed), tags) == ("111", ["v1", "v1", "c1"])
