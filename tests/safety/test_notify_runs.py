"""A run from the library or the command line tells of its result, as a hub would."""

import json
import socket

import pytest

import flotil
from flotil import fleet as fleets
from flotil import project as projects
from tests.cli.processes import document
from tests.controller import projects as files
from tests.notify.sinks import ALL, HEALTH, PRIVATE, to
from tests.support import objects, servers
from tests.support.harness import failure

pytestmark = pytest.mark.long


def settings(version):
    return objects.config_map("settings", version=version)


async def test_a_run_tells_of_a_finish_a_failure_a_recovery_and_a_rollback(app, sink):
    await app.kube.create(sink.secret())
    spec = {"notify": [to("chat", *ALL)], "readinessChecks": [HEALTH]}
    for _ in range(2):
        await app.apply(settings("1"), spec=spec)
    await failure(app.apply(settings("bad"), spec=spec))
    assert "health" in (await sink.until("success", "failure"))["text"]
    for _ in range(2):
        await app.apply(settings("2"), spec=spec)
    await failure(app.apply(settings("bad"), spec=spec, rollback_on_failure=True))
    told = await sink.until("success", "failure", "recovery", "rollback")
    assert "rolled back to revision" in told["text"]
    await app.apply(settings("3"), spec=spec)
    await flotil.rollback(app.bundle(settings("3"), spec=spec), app.cluster)
    assert sink.events[4:] == ["recovery", "rollback"]


async def test_a_fleet_finds_the_secret_past_a_hung_cluster_and_asks_for_approval(testbed, sink):
    testbed.register(first={"at": "hung"}, a={}, b={})
    await testbed.b.create(sink.secret())
    stages = [{"name": "all", "clusters": {"names": ["a", "b"]}, "approval": True}, {}]
    bundle = testbed.bundle(settings("1"), notify=[to()], rollout={"stages": stages})
    with pytest.raises(fleets.FleetError):
        await testbed.apply(bundle)
    assert "all" in (await sink.until("approval"))["text"]


async def test_a_dead_destination_is_a_warning(app, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}{PRIVATE}"
        await app.kube.create(objects.secret("chat", url=url))
        written = files.app("shop", settings("1"), notify=[to("chat", "success")])
        servers.Repository(tmp_path / "app").commit(written)
        where = "--kubeconfig", app.kube.sandbox.kubeconfig, "-n", app.namespace
        found = document("apply", "-b", tmp_path / "app/bundles/shop.yaml", *where)
    [warning] = found["warnings"]
    assert "a notification was not sent" in warning["message"]
    assert PRIVATE not in json.dumps(found)


async def test_a_project_gives_one_message_and_its_commit_a_status(app, sink, tmp_path):
    await app.kube.create(sink.secret())
    await app.kube.create(objects.secret("git", url=f"http://{sink.host}", token="token"))
    own = [to("git", commitStatus={"provider": "github"})]
    defaults = {"namespace": app.namespace, "notify": [to()], "readinessChecks": [HEALTH]}
    spec = {"bundles": ["bundles/*.yaml"], "defaults": defaults, "notify": own}
    repository = servers.Repository(tmp_path / "platform")
    commit = repository.commit(
        {"flotil.yaml": files.text(files.document("Project", app.namespace, **spec))}
        | files.app("a", settings("bad"))
        | files.app("b", objects.config_map("b"))
        | files.app("c", objects.config_map("c"), dependsOn=[{"name": "a"}])
    )
    project = projects.Project.from_file(repository.path)
    with pytest.raises(flotil.InputError, match="no Git repository that is rolled out"):
        await projects.apply(project, app.cluster)
    assert await app.kube.is_gone(settings("bad"))
    repository.git("remote", "add", "origin", f"http://{sink.host}/team/platform.git")
    with pytest.raises(projects.ProjectError):
        await projects.apply(project, app.cluster, timeout=180)
    status, message = sorted(sink.taken, key=lambda each: each.path)
    assert status.path == f"/api/v3/repos/team/platform/statuses/{commit}"
    assert (status.json["state"], status.json["context"]) == (
        "failure",
        f"flotil/project/{project.name}",
    )
    told = message.json["data"]
    assert [(each["bundle"], each["event"]) for each in told["results"]] == [
        *(("a", "failure"), ("b", "failure"))
    ]
    assert told["link"] == f"http://{sink.host}/team/platform/commit/{commit}"
