"""The dashboard on clusters that have nothing installed."""

import json
import signal
import urllib.request
from dataclasses import replace

import pytest
from aiohttp.web import json_response
from yarl import URL

import flotil
from flotil import ui
from flotil.engine import Bundle
from flotil.fleet import Fleet
from flotil.kube import Config
from flotil.manifests import read_manifests
from flotil.project import Project
from tests.cli.processes import read_until, run, started
from tests.controller.projects import app as app_files
from tests.controller.projects import project_files
from tests.controller.world import settings, version_on
from tests.support import objects as o
from tests.support.relay import hang_up, relayed
from tests.ui.support import calling, dead_address, kubeconfig_for, nodes, states, text_of

pytestmark = pytest.mark.long


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


async def test_a_project_shows_what_is_pending_and_rolls_back(world, tmp_path):
    path, shop = tmp_path / "flotil.yaml", {"bundle": f"{world.namespace}/shop"}
    contexts = {"one": world.config_of(world.one), "two": world.config_of(world.two)}
    fleet = Fleet.from_contexts("one", "two", kubeconfig=kubeconfig_for(tmp_path / "k", **contexts))
    write(tmp_path, project_files(world.namespace) | app_files("db", settings("1", "db")))

    def declare(version):
        write(tmp_path, app_files("shop", settings(version), dependsOn=[{"name": "db"}]))

    async def apply(version):
        declare(version)
        async with fleet:
            await flotil.project.apply(Project.from_file(path), fleet)

    await apply("1")
    await apply("2")
    declare("3")
    write(tmp_path, app_files("new", settings("1", "new")))
    project = Project.from_file(path)
    async with ui.serve(fleet, project=project, refresh=3600) as server, calling(server) as page:
        overview = await page.until("overview", lambda v: not v["loading"])
        rows = [(b["name"], b["state"], b["cells"][0]["pending"]) for b in overview["bundles"]]
        assert rows == [("new", "Absent", True), ("db", "Ready", False), ("shop", "Ready", True)]
        [group] = (await page.get("pending", **shop))["groups"]
        assert group["clusters"] == ["one", "two"]
        assert text_of(group["changes"]) == '~ data.version: "2" -> "3"'
        assert (await page.get("bundle", **shop))["dependsOn"][0]["state"] == "Ready"

        request = {"action": "rollback", **shop}
        stale = request | {"digest": (await page.preview(**request))["digest"]}
        await apply("3")
        assert await page.refusal("POST", "actions/confirm", stale) == (409, "plan-changed")
        shown = await page.act(**request)
        assert text_of(shown["groups"][0]["changes"]) == '~ data.version: "3" -> "2"'
        assert [await version_on(each) for each in (world.one, world.two)] == ["2", "2"]
        await page.until("bundle", lambda b: set(states(b).values()) == {"RolledBack"}, **shop)


async def test_a_cluster_that_stops_answering_keeps_only_its_last_state(world, tmp_path):
    secret = "variable-s3cret"
    await world.hub.create(o.secret("values", WORD=secret))
    web = o.deployment("web", simulate="crash-loop")
    web["spec"]["template"]["spec"]["containers"][0]["args"] = ["--word=${WORD}"]
    spec = {"substitute": "values", "varsFrom": [{"kind": "Secret", "name": "values"}]}
    # With no stored manifests and no Secret of its own, only the inventory tells what is secret.
    spec["revisionHistoryLimit"] = 0
    bundle = Bundle.from_objects([web], name="shop", namespace=world.namespace, spec=spec)
    async with world.connect(world.hub) as cluster:
        await flotil.apply(bundle, cluster, wait=False)
    assert secret in json.dumps(await world.hub.get(web))
    shop = {"bundle": f"{world.namespace}/shop", "cluster": "context/near"}
    async with relayed(world.sandbox) as relay:

        async def only_our_namespace(request, forward):
            """Other tests' bundles are on this cluster too."""
            if request.path == "/api/v1/configmaps":
                return json_response({"kind": "Status", "message": "forbidden"}, status=403)
            return await forward()

        relay.intercept = only_our_namespace
        near = replace(relay.cluster._config, namespace=world.namespace)
        with dead_address() as address:
            kubeconfig = kubeconfig_for(tmp_path / "k", near=near, dead=Config("dead", address))
            fleet = Fleet.from_contexts("near", "dead", kubeconfig=kubeconfig)
            async with ui.serve(fleet, refresh=0.5) as server, calling(server) as page:
                expected = {"near": "Failed", "dead": "Unreachable"}
                await page.until("bundle", lambda b: states(b) == expected, **shop)
                assert world.namespace in (await page.get("overview"))["notices"][0]["message"]
                target = await page.until(
                    "target", lambda t: nodes(t["objects"])[-1]["health"] == "Failed", **shop
                )
                for node in nodes(target["objects"]):
                    found = await page.get("object", object=node["id"], **shop)
                    assert "'***'" in found["manifest"]
                assert "CrashLoopBackOff" in node["message"]
                assert secret not in "".join(page.seen)

                async def dropped(request, forward):
                    return hang_up(request)

                relay.intercept = dropped
                target = await page.until(
                    "target", lambda t: t["error"] and t["cell"]["state"] == "Unreachable", **shop
                )
                assert target["cell"]["health"] == "Unknown"
                assert all((target["objects"], target["staleSince"], target["cell"]["staleSince"]))


def test_the_command_prints_its_url_first_and_ends_well(flotil_sandbox):
    with started("ui", "--all", "--kubeconfig", flotil_sandbox.kubeconfig) as process:
        url = URL(read_until(process.stdout, "\n").splitlines()[0])
        headers = {"Authorization": f"Bearer {url.query['token']}"}
        request = urllib.request.Request(str(url.with_path("/api/session")), headers=headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=90) as response:
            assert json.load(response)["source"]["mode"] == "context"
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=90)[1].decode()
    assert (process.returncode, url.query["token"] in said) == (0, False), said


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ui --session 1h", "needs --shared"),
        ("ui --direct", "only with --hub"),
        ("ui --shared --oidc-issuer https://id.example.test", "needs both"),
        ("ui --shared --oidc-issuer http://id.example.test --oidc-client-id a", "must use https"),
        ("install --print --ui-url https://flotil.example.test", "settings of --ui"),
        ("install --print --ui --ui-url http://flotil.example.test", "must use https"),
        ("install --print --ui --crds-only", "installs no controller"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(command, message):
    done = run(*command.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_install_deploys_it_with_the_controllers_ways_to_reach_members():
    flags = "--ui --ui-url https://flotil.example.test --webhooks --oidc-client-id flotil"
    flags += " --oidc-issuer https://id.example.test -- --allow-exec"
    done = run("install", "--print", *flags.split())
    found = {
        (each.body["kind"], each.body["metadata"]["name"]): each.body
        for each in read_manifests(done.stdout.encode(), "out")
    }
    [own], [controller] = (
        found["Deployment", name]["spec"]["template"]["spec"]["containers"]
        for name in ("flotil-ui", "flotil-controller")
    )
    assert {"--shared", "--allow-exec", "--url=https://flotil.example.test"} < set(own["args"])
    assert "--dashboard-url=https://flotil.example.test" in controller["args"]
    # The command takes these arguments, and gets as far as looking for its cluster.
    assert "absent" in run(*own["args"], "--kubeconfig", "absent").stderr
    for name, container in (("flotil-ui", own), ("flotil-webhooks", controller)):
        [port] = found["Service", name]["spec"]["ports"]
        assert port["targetPort"] == container["ports"][-1]["name"]
    verbs = {verb for rule in found["ClusterRole", "flotil-ui"]["rules"] for verb in rule["verbs"]}
    assert verbs == {"get", "list", "watch", "impersonate"}
