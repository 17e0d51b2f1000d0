"""Helm's hooks: when they run, in what order, and what they leave."""

import asyncio
import base64
import json
import signal
import sys
from pathlib import Path

import pytest
import yaml

import flotil
from flotil import events
from tests.engine.hooked import argo_hook, helm_hook, summarize_writes, told
from tests.support import objects as o
from tests.support.harness import actions, codes, eventually, failure, unique, when

WEB, WEB2 = o.config_map("web"), o.config_map("web", key="new")
BOTH = "pre-install,pre-upgrade"


def job(name, events, policy=None, weight=None, **options):
    return helm_hook(o.job(name, **options), events, policy, weight)


def write_chart(folder, *manifests):
    (folder / "templates").mkdir(parents=True, exist_ok=True)
    (folder / "Chart.yaml").write_text("{apiVersion: v2, name: shop, version: 1.0.0}")
    (folder / "templates" / "all.yaml").write_text(yaml.safe_dump_all(manifests))
    return str(folder)


@pytest.mark.long
async def test_install_upgrade_and_uninstall_write_in_the_order_of_the_real_helm(
    app, kube, helm, tmp_path
):
    account = o.obj("v1", "ServiceAccount", "z-account")
    hooks = [
        job("a-job", BOTH, "hook-succeeded"),
        helm_hook(account, f"{BOTH},post-install", "before-hook-creation,hook-succeeded"),
        helm_hook(o.secret("first", key="value"), BOTH, weight=-5),
        helm_hook(o.config_map("late"), "pre-upgrade", weight=10),
        helm_hook(o.config_map("soon"), "pre-upgrade", weight=9),
        job("after", "post-install,post-upgrade"),
        job("before-end", "pre-delete", "hook-succeeded"),
        helm_hook(o.config_map("after-end"), "post-delete", "hook-succeeded"),
        job("tested", "test"),
        job("rolled-back", "pre-rollback"),
    ]
    ours = [
        await told(kube, app.apply(WEB, *hooks)),
        await told(kube, app.apply(WEB2, *hooks)),
    ]
    await app.assert_settled(WEB2, *hooks)
    assert list(await app.status()) == list(await app.status(WEB2, *hooks)) == ["web"]
    ending = await told(kube, app.destroy())
    # Helm leaves these behind.
    left = {"-first", "-late", "-soon", "-after"}
    assert set(ending[-4:]) == left
    ours.append(ending[:-4])
    assert kube.kubectl("get", "secrets,jobs", "-o", "name") == ""
    assert (await app.stored()).meta is None

    log = kube.sandbox.audit_log(kube.sandbox.contexts[0])

    async def written_by_helm(*arguments):
        start = await kube._mark(log)
        helm(*arguments)
        end = await kube._mark(log)
        return summarize_writes(map(json.loads, log.read_bytes()[start:end].splitlines()))

    assert ours == [
        await written_by_helm("install", "shop", write_chart(tmp_path / "c", WEB, *hooks)),
        await written_by_helm("upgrade", "shop", write_chart(tmp_path / "c", WEB2, *hooks)),
        await written_by_helm("uninstall", "shop"),
    ]


async def test_adopting_a_release_is_an_upgrade_and_takes_what_its_hooks_left(
    app, kube, helm, tmp_path
):
    password = helm_hook(o.secret("password", key="value"), "pre-install")
    hooks = [password, job("migrate", BOTH)]
    helm("install", "old", write_chart(tmp_path / "c", WEB, *hooks))
    uid = await kube.uid(password)
    assert set(codes(await failure(app.apply(WEB, *hooks)))) == {"ownership-conflict"}

    plan = await app.plan(WEB, *hooks, adopt=True)
    assert actions(plan) == {"web": "adopt", "password": "adopt", "migrate": "replace"}
    assert actions(await app.apply(WEB, *hooks, adopt=True)) == actions(plan)
    assert await told(kube, app.apply(WEB2, *hooks)) == ["-migrate", "+migrate", "~web"]
    assert await kube.uid(password) == uid


async def test_a_failed_install_stops_early_and_is_still_an_install(app, kube):
    upgrade = job("upgrade", "pre-upgrade")
    result = await failure(app.apply(WEB, upgrade, job("setup", "pre-install", simulate="fail")))
    assert codes(result) == ["wait"]
    assert "pre-install hook" in str(result.errors[0])
    assert (result.stats.skipped, await kube.is_gone(WEB)) == (1, True)
    assert (await app.status())["setup"].health is flotil.Health.FAILED

    setup = job("setup", "pre-install")
    bad = job("check", "post-install", "hook-failed", simulate="fail")
    assert await told(kube, failure(app.apply(WEB, upgrade, setup, bad))) == [
        *("-setup", "+setup", "+web", "+check", "-check")
    ]
    # Nothing has changed, but the hook is still pending.
    assert actions(await app.plan(WEB, upgrade, setup, bad))["check"] == "create"
    assert await told(kube, app.apply(WEB, upgrade, setup, bad, no_hooks=True)) == []
    await app.assert_settled(WEB, upgrade, setup, bad)


async def test_hooks_run_for_changed_manifests_and_not_for_drift(app, kube):
    def hooks(value="one", password="one"):
        return (
            helm_hook(o.config_map("a", key=value), "pre-upgrade", "hook-succeeded"),
            helm_hook(o.secret("b", key=f"hunter2-{password}"), "pre-upgrade", "hook-succeeded"),
        )

    ran, extra = ["+a", "+b", "-b", "-a"], o.config_map("extra")
    assert await told(kube, app.apply(WEB, *hooks())) == ["+web"]
    await kube.delete(WEB)
    assert await told(kube, app.apply(WEB, *hooks())) == ["+web"]
    assert await told(kube, app.apply(WEB, *hooks("two"))) == ran
    plan = await app.plan(WEB, *hooks("two", "two"))
    reasons = [change.reason for change in plan.select(flotil.Action.CREATE)]
    assert reasons == ["pre-upgrade hook"] * 2
    assert "hunter2" not in repr(plan)
    assert await told(kube, app.apply(WEB, *hooks("two", "two"))) == ran
    assert await told(kube, app.apply(WEB, extra, *hooks("two", "two"))) == [*ran, "+extra"]
    assert await told(kube, app.apply(WEB, *hooks("two", "two"))) == [*ran, "-extra"]
    await app.assert_settled(WEB, *hooks("two", "two"))
    assert await app.listed() == {"web"}

    await app.apply(WEB)
    assert "lifecycle" not in (await app.stored()).header
    others = "flotil.dev/inventory!=history"
    assert kube.kubectl("get", "secrets", "-l", others, "-o", "name") == ""


async def test_a_hook_never_deletes_what_is_anothers_data_or_protected(app, kube):
    theirs = helm_hook(o.config_map("theirs"), BOTH)
    await kube.create(theirs)
    async with kube.audit() as requests:
        assert codes(await failure(app.apply(WEB, theirs))) == ["ownership-conflict"]
    assert requests.writes == []

    kept = o.annotated(o.config_map("kept"), {"helm.sh/resource-policy": "keep"})
    hooks = [
        helm_hook(m, BOTH, "before-hook-creation,hook-succeeded") for m in (o.claim("data"), kept)
    ]
    await app.apply(WEB, *hooks)
    uids = [await kube.uid(hook) for hook in hooks]
    result = await app.apply(WEB2, *hooks)
    assert any("holds data" in warning for warning in result.warnings)
    assert actions(await app.destroy()) == {"web": "delete", "data": "keep", "kept": "release"}
    assert [await kube.uid(hook) for hook in hooks] == uids

    # The inventory still lists the claim, but the bundle has been uninstalled.
    install = helm_hook(o.config_map("install"), "pre-install")
    assert await told(kube, app.apply(WEB, install, hooks[0])) == ["~data", "+install", "+web"]


async def test_no_hook_runs_for_an_upgrade_that_is_known_to_fail(app, kube):
    hook = helm_hook(o.config_map("migrate"), "pre-upgrade")
    await app.apply(o.job("fixed"), hook)
    changed = o.job("fixed", image="example.test/app:2")
    assert await told(kube, failure(app.apply(changed, hook))) == []


async def test_hooks_do_not_count_toward_the_mass_delete_limit(app):
    await app.apply(WEB, *(argo_hook(o.job(f"job-{n}"), "PostSync") for n in range(11)))
    assert (await app.apply(WEB)).stats.deleted == 11


@pytest.mark.long
async def test_hooks_work_in_the_bundles_own_namespaces_from_first_to_last(app, kube):
    home, other = unique(), unique()
    own = app.another(namespace=home)
    hooks = [
        o.with_meta(job("first", "pre-install", ttl=0), namespace=other),
        o.with_meta(job("last", "post-delete"), namespace=other),
        job("goodbye", "pre-delete"),
    ]
    manifests = [helm_hook(o.namespace(home), "pre-install"), o.namespace(other), WEB, *hooks]
    assert not (await own.plan(*manifests)).errors
    assert await told(kube, own.apply(*manifests)) == [f"+{home}", f"+{other}", "+first", "+web"]
    plan = await flotil.plan_destroy(own.name, own.cluster, namespace=home)
    assert [actions(plan)[name] for name in (home, other, "last")] == ["delete", "delete", "create"]
    ending = await told(kube, own.destroy(wait=False, confirmed=plan))
    assert ending[:3] == ["+goodbye", "-web", "+last"]
    assert (set(ending[3:5]), ending[5:]) == ({"-goodbye", "-last"}, [f"-{other}", f"-{home}"])


async def test_a_failed_delete_hook_stops_a_destroy_until_it_is_waived(app, kube):
    await app.apply(WEB, job("stuck", "pre-delete", simulate="fail"))
    result = await failure(app.destroy())
    assert "--no-hooks" in result.errors[0].remedy
    assert await kube.is_there(WEB)

    await kube.delete(o.secret(f"{app.id.inventory}-hooks"))
    assert "missing" in str((await failure(app.destroy())).errors[0])
    assert actions(await app.destroy(no_hooks=True)) == {"web": "delete", "stuck": "delete"}
    assert (await app.stored()).meta is None


async def test_a_hook_that_never_ends_is_named_with_a_remedy(app):
    await app.apply(WEB, job("endless", "pre-delete", simulate="ignore"))
    (error,) = (await failure(app.destroy(wait_timeout=1))).errors
    assert (error.code, error.ref.name) == ("wait-timeout", "endless")
    assert "--no-hooks" in error.remedy


async def test_a_release_runs_no_hook(app, kube):
    await app.apply(WEB, job("goodbye", "pre-delete,post-delete"))
    assert await told(kube, app.release()) == ["~web"]
    assert kube.kubectl("get", "secrets,jobs", "-o", "name") == ""


@pytest.mark.parametrize(
    ("event", "rest"),
    [
        ("pre-install", ["-slow", "+slow", "+web"]),
        ("post-install", ["-slow", "+slow"]),
        ("pre-upgrade", ["-slow", "+slow", "~web"]),
        ("post-upgrade", ["-slow", "+slow"]),
        ("pre-delete", ["-slow", "+slow", "-web", "-slow"]),
        ("post-delete", ["-slow", "+slow", "-slow"]),
    ],
)
async def test_a_cancelled_hook_is_still_pending(app, kube, event, rest):
    hooks = [job("slow", event, simulate="ignore")]
    if event == "post-delete":  # It has run by then, and must not run again.
        hooks.append(helm_hook(o.config_map("once"), "pre-delete", "hook-succeeded"))
    if "install" not in event:
        await app.apply(WEB, *hooks)

    def act(on_event):
        if "delete" in event:
            return app.destroy(on_event=on_event)
        return app.apply(WEB if "install" in event else WEB2, *hooks, on_event=on_event)

    run = asyncio.create_task(act(when(events.Waiting, lambda: run.cancel(), "slow")))
    with pytest.raises(asyncio.CancelledError):
        await run
    assert "slow" in await app.listed()

    async def finish():
        await started.wait()
        owner = f"batch.kubernetes.io/controller-uid={await kube.uid(hooks[0])}"
        pods = await kube.address(o.obj("v1", "Pod", "any"))

        async def listed():
            return (await kube.client.list(*pods[:2], labels=owner)).items

        name = (await eventually(listed))[0]["metadata"]["name"]
        await kube.client.request(
            "PATCH",
            pods[0].object_path(pods[1], name, "status"),
            body={"status": {"phase": "Succeeded"}},
            content_type="application/merge-patch+json",
        )

    started = asyncio.Event()
    both = asyncio.gather(act(when(events.Applied, started.set, "slow")), finish())
    assert [line for line in await told(kube, both) if "slow-" not in line] == rest


@pytest.mark.long
async def test_what_a_killed_run_made_of_a_hook_is_not_leaked(app, kube, tmp_path, quick_lock):
    twice = helm_hook(o.config_map("twice"), "pre-install,post-install", weight=-1)
    stuck = job("stuck", "post-install", simulate="ignore")
    (tmp_path / "app.yaml").write_text(yaml.safe_dump_all([WEB, twice, stuck]))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "flotil", "apply", "--name", app.name, "-n", app.namespace),
        *("-f", tmp_path / "app.yaml", "--kubeconfig", kube.sandbox.kubeconfig),
    )
    try:
        await eventually(lambda: kube.is_there(stuck))
    finally:
        process.send_signal(signal.SIGKILL)
        await process.wait()
    assert actions(await app.plan(WEB, twice, stuck))["stuck"] == "replace"
    assert actions(await app.destroy()) == dict.fromkeys(["web", "twice", "stuck"], "delete")


async def test_format_2_of_the_hooks_opens_and_a_newer_format_is_refused(app, kube):
    """The fixture is a bundle as it stood on a cluster, with hooks and a sync wave."""
    stored = json.loads((Path(__file__).parent / "fixtures" / "hooks-format-2.json").read_text())
    for manifest in stored["cluster"]:
        await kube.create(manifest)
    old = app.another("shop", "hooks-format-2")
    entries = (await old.stored()).entries
    assert {ref.name: (e.hook, e.wave) for ref, e in entries.items()} == {
        "settings": (True, 0),
        "web": (False, 2),
    }
    assert not (await old.plan(*stored["manifests"])).select(flotil.Action.REPLACE)

    secret = stored["cluster"][-1]
    newer = json.loads(base64.b64decode(secret["data"]["hooks"])) | {"format": 3}
    await kube.patch(secret, {"stringData": {"hooks": json.dumps(newer)}})
    assert "format 3" in str((await failure(old.destroy())).errors[0])
    await kube.patch(secret, {"data": secret["data"]})
    assert await told(kube, old.destroy()) == ["+goodbye", "-goodbye"]
