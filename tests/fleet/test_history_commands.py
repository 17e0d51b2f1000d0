"""`history` and `status --check` through the real process, on a context, a fleet and a project."""

import json
import subprocess

import pytest

from tests.cli.conftest import plain_environment  # noqa: F401
from tests.cli.processes import config_maps, document, on_terminal, read_until, run
from tests.cli.test_fleet import NAMES, World
from tests.cli.test_project import write_project

pytestmark = pytest.mark.long


@pytest.fixture
def world(flotil_sandbox, tmp_path, monkeypatch, plain_environment):  # noqa: F811
    monkeypatch.setenv("KUBECONFIG", str(flotil_sandbox.kubeconfig))
    monkeypatch.chdir(tmp_path)
    return World(flotil_sandbox, tmp_path)


def commit(folder):
    who = "-c", "user.name=t", "-c", "user.email=t@example.test", "-c", "commit.gpgSign=false"
    for command in (("init", "-q"), ("add", "*.yaml"), ("commit", "--allow-empty", "-qm", "x")):
        subprocess.run(["git", *who, *command], cwd=folder, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def test_a_fleets_release_has_one_name_and_commit_in_every_command(world):
    bundle = world.bundle(config_maps("a", v="${TAG}", city="${CITY}"), substitute="values")
    first = commit(world.folder)
    given = *bundle, *world.fleet, "--var", "TAG=v1"
    planned = [each["plan"] for each in document("diff", *given, status=1)["clusters"]]
    message = "first\x1b[2J\nrelease"
    applied = [c["result"] for c in document("apply", *given, "--message", message)["clusters"]]

    commit(world.folder)  # A new commit alone is no change.
    document("apply", *given)
    named = *world.named, *world.fleet
    statuses = [each["status"] for each in document("status", *named, "--check")["clusters"]]
    lists = document("list", "-n", world.namespace, *world.fleet)["clusters"]
    recorded = [r for each in document("history", *named)["clusters"] for r in each["history"]]
    every = [*planned, *applied, *statuses, *(c["bundles"][0] for c in lists), *recorded]
    assert len(every) == 5 * len(NAMES)
    [(name, *rest)] = {(each["revision"], each["commit"], each["dirty"]) for each in every}
    assert rest == [first, False]

    bundle = world.bundle(config_maps("a", v="${TAG}", city="-"), substitute="values")
    document("apply", *bundle, *world.fleet, "--var", "TAG=v2")
    with on_terminal("history", *named) as (_, screen):
        shown = read_until(screen)
    assert shown.count(name) == shown.count("-dirty") == 1
    assert "\x1b[2J" not in shown
    assert "release" in shown
    diff = run("history", *bundle[:2], *world.fleet, "--diff", f"{first[:7]}..latest")
    assert diff.stdout.count('~ data.v: "v1" -> "v2"') == len(NAMES), diff
    alone = *world.named, "--context", world.contexts["oslo"]
    [cluster] = document("history", *alone, "--diff", "1..2")["clusters"]
    assert (cluster["diff"]["from"], cluster["diff"]["to"]) == (1, 2)
    assert document("history", *alone, "--diff", "7", status=3)["errors"][0]["code"] == "history"


def test_a_check_fails_on_drift_on_absence_and_on_a_cluster_that_cannot_be_read(world):
    write_project(world.folder, world.namespace, fleet="fleet.yaml")
    assert len(document("status", "--check", status=1)["check"]["problems"]) == 2 * len(NAMES)
    document("apply")
    assert document("status", "--check")["check"] == {"ok": True, "problems": []}
    history = document("history", "--only", "web")
    assert [each["name"] for each in history["bundles"]] == ["web"]
    assert [[r["number"] for r in c["history"]] for c in history["clusters"]] == [[1]] * len(NAMES)
    assert run("history", "--diff", "1").returncode == 2

    kubectl = world.sandbox.kubectl, "--context", world.contexts["oslo"], "-n", world.namespace
    subprocess.run([*kubectl, "delete", "cm", "db"], check=True, capture_output=True)
    problems = document("status", "--check", status=1)["check"]["problems"]
    assert {each.partition(":")[0] for each in problems} == {"db on oslo"}
    assert run("status").returncode == 0
    named = "-n", world.namespace, "--context", world.contexts["oslo"], "--check"
    for name, status in {"web": 0, "db": 1, "absent": 1}.items():
        assert run("status", "--name", name, *named).returncode == status

    fleet = json.loads((world.folder / "fleet.yaml").read_text())
    fleet["spec"]["clusters"][2]["kubeconfig"] = "missing"
    (world.folder / "fleet.yaml").write_text(json.dumps(fleet))
    found = document("status", "--name", "web", *named[:2], *world.fleet, "--check", status=1)
    assert found["check"]["problems"] == ["paris: it could not be read"]
