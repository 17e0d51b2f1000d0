"""The commands on a project, through the real process."""

import json
import re
import subprocess

import pytest
import yaml

from flotil.cli import arguments
from flotil.cli.errors import UsageError
from flotil.cli.flags import ManifestFlags, RemovalFlags
from tests.cli.processes import PROCESS_TIMEOUT, config_maps, document, on_terminal, read_until, run
from tests.cli.test_fleet import NAMES, World
from tests.support import objects


def head(kind, name, **spec):
    meta = {"name": name}
    return json.dumps(
        {"apiVersion": "flotil.dev/v1alpha1", "kind": kind, "metadata": meta, "spec": spec}
    )


def write_project(folder, namespace="shop", **spec):
    defaults = {"namespace": namespace, "createNamespace": True}
    project = head("Project", namespace, bundles=["*.bundle"], defaults=defaults, **spec)
    (folder / "flotil.yaml").write_text(project)
    for name, needs in {"db": [], "web": [{"name": "db"}]}.items():
        bundle = head("Bundle", name, sources=[{"path": f"{name}.yaml"}], dependsOn=needs)
        (folder / f"{name}.bundle").write_text(bundle)
        (folder / f"{name}.yaml").write_text(config_maps(name, v="1"))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def world(flotil_sandbox, checkout, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(flotil_sandbox.kubeconfig))
    world = World(flotil_sandbox, checkout)
    write_project(checkout, world.namespace, fleet="fleet.yaml")
    return world


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"project": ["."], "name": ["a"]}, "--name cannot be combined with -p"),
        ({"project": ["."], "files": ["a"]}, "-f cannot be combined with -p"),
        ({"project": ["."], "bundle_file": ["a"]}, "-b cannot be combined with -p"),
        ({"namespace": ["a"]}, "-n cannot be combined with the project ./flotil.yaml"),
        ({"label": ["a=b"]}, "--label cannot be combined"),
        ({"project": [""]}, "-p is empty"),
        ({"project": ["a", "b"]}, "more than once"),
        ({"project": ["-"]}, "-p takes a file"),
        ({"only": [""]}, "--only is empty"),
        ({"only": ["web"], "bundle_file": ["web.bundle"]}, "--only chooses among"),
    ],
)
def test_flags_that_do_not_fit_a_project_are_refused_by_name(checkout, flags, message):
    with pytest.raises(UsageError, match=message):
        arguments.project_from(ManifestFlags(**flags))


def test_the_project_is_assumed_only_without_other_input_and_never_for_a_removal(checkout):
    assert arguments.project_from(ManifestFlags()).name == "shop"
    assert arguments.project_from(ManifestFlags(name=["web"])) is None
    with pytest.raises(UsageError, match="does not assume"):
        arguments.project_from(RemovalFlags(only=["web"]), by_default=False)


@pytest.mark.parametrize(
    "flags", [{"files": ["flotil.yaml"]}, {"files": ["."]}, {"bundle_file": ["flotil.yaml"]}]
)
def test_a_project_file_is_not_taken_for_manifests_or_a_bundle(checkout, flags):
    with pytest.raises(UsageError, match="is a Project file") as caught:
        arguments.bundle_from(ManifestFlags(name=["a"], **flags))
    assert "-p flotil.yaml" in caught.value.remedy
    (checkout / "hub.yaml").write_text(head("Project", "shop", source={"git": {"url": "u"}}))
    assert arguments.bundle_from(ManifestFlags(name=["a"], files=["hub.yaml"])).name == "a"


@pytest.mark.long
def test_a_project_is_rendered_and_has_a_schema(checkout):
    text = run("render").stdout
    assert [each["metadata"]["name"] for each in yaml.safe_load_all(text)] == ["db", "web"]
    assert "# Bundle: web\n" in text
    assert len(json.loads(run("render", "--only", "web", "-o", "json").stdout)["items"]) == 1
    assert document("render", "--only", "wbe", status=2)["errors"][0]["code"] == "input"
    assert json.loads(run("schema", "project").stdout)["title"] == "flotil Project"


def phases(found):
    return {each["name"]: [c["phase"] for c in each["clusters"]] for each in found["bundles"]}


@pytest.mark.long
def test_a_project_is_previewed_applied_watched_and_destroyed(world):
    diff = run("diff", "-o", "markdown")
    assert diff.returncode == 1, diff.stderr
    assert "**`web on 3 clusters (lisbon, oslo, paris):`**" in diff.stdout
    [digest] = re.findall(r"--expect (\w+)", diff.stdout)
    done = document("apply", "--expect", digest, "--wait-timeout", "5m")
    assert phases(done) == {"db": ["Ready"] * 3, "web": ["Ready"] * 3}
    assert run("diff").returncode == 0

    (world.folder / "web.yaml").write_text(config_maps("web", v="2"))
    assert run("diff", "--only", "db").returncode == 0
    assert run("apply", "--only", "web", "--context", world.contexts["oslo"]).returncode == 0
    rows = [line.split() for line in run("status", "--full").stdout.splitlines()[1:7]]
    assert [row[:2] for row in rows if row[-1] == "pending"] == [
        ["web", "lisbon"],
        ["web", "paris"],
    ]
    every = document("status", "--all", *world.fleet, "-n", world.namespace)
    assert phases(every) == {"db": ["Read"] * 3, "web": ["Read"] * 3}

    assert document("destroy", "--yes", status=2)["errors"][0]["code"] == "usage"
    with on_terminal("destroy", "-p", "flotil.yaml") as (process, screen):
        assert "Destroy 2 bundles (db, web) of project" in read_until(screen, "[y/N]")
        screen.write(b"y\n")
        assert "[y/N]" not in read_until(screen)
        assert process.wait(PROCESS_TIMEOUT) == 0
    assert phases(document("status")) == {"db": ["Absent"] * 3, "web": ["Absent"] * 3}


@pytest.mark.long
def test_a_cluster_that_cannot_be_read_has_no_healthy_bundle(world):
    assert run("apply", "--context", "oslo").returncode == 0
    fleet = json.loads((world.folder / "fleet.yaml").read_text())
    fleet["spec"]["clusters"][0]["context"] = "no-such-context"
    (world.folder / "fleet.yaml").write_text(json.dumps(fleet))
    done = run("status", "--all", *world.fleet, "-n", world.namespace)
    assert done.returncode == 3
    assert done.stdout.split()[:5] == ["BUNDLE", "lisbon", "oslo", "paris", "db"]
    assert "2 bundles on 3 clusters: 2 Unreadable" in done.stdout
    assert done.stderr.count("error:") == 1


@pytest.mark.long
def test_explain_follows_a_pod_to_its_bundle_on_the_cluster_that_has_it(world):
    (world.folder / "web.yaml").write_text(json.dumps(objects.deployment("web")))
    assert run("apply", "--context", "oslo").returncode == 0
    kubectl = [world.sandbox.kubectl, "--context", world.contexts["oslo"], "-n", world.namespace]
    pod = subprocess.check_output([*kubectl, "get", "pods", "-o", "name"], text=True).split()[0]
    flags = *world.fleet, "-n", world.namespace
    text = run("explain", pod, *flags).stdout
    assert re.search(rf"Belongs to: +ReplicaSet/\S+\n +Deployment/{world.namespace}/web\n", text)
    assert f"bundle {world.namespace}/web\n" in text
    assert "Not on 2 clusters (lisbon, paris)" in text
    found = document("explain", pod, *flags)["clusters"][NAMES.index("oslo")]["provenance"]
    assert found["parent"]["parent"]["owners"][0]["bundle"]["name"] == "web"
    assert len(document("explain", "pod/none", *flags, status=3)["errors"]) == 3
