"""The real process against a real API server."""

import json
import signal
import subprocess

import pytest

from tests.cli.processes import (
    PROCESS_TIMEOUT,
    apply,
    config_maps,
    document,
    on_terminal,
    read_until,
    run,
    run_unforked,
    started,
)

NEVER_READY = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: stuck}
spec:
  selector: {matchLabels: {app: stuck}}
  template:
    metadata:
      labels: {app: stuck}
      annotations: {sandbox.flotil.dev/simulate: ignore}
    spec:
      containers: [{name: app, image: app.example/app}]
"""


@pytest.fixture
def stuck(tmp_path):
    (tmp_path / "stuck.yaml").write_text(NEVER_READY)
    return "-f", tmp_path / "stuck.yaml"


def test_a_bundle_is_previewed_applied_and_destroyed(shop, kubectl, flotil_namespace):
    preview = run("diff", *shop, "-f", "-", stdin=config_maps("a", "b", k="1"))
    assert preview.returncode == 1
    assert preview.stdout.endswith(": 2 to create\n")

    first = apply(shop, "a", "b", k="1")
    assert "2 created" in first.stdout
    assert f"ConfigMap/{flotil_namespace}/a created" in first.stderr
    # Not a fork, so that what depends on the order of a set would show as a change.
    again = run_unforked("apply", *shop, "-f", "-", stdin=config_maps("a", "b", k="1"))
    assert "2 unchanged" in again.stdout
    assert "ConfigMap" not in again.stderr
    assert run("diff", *shop, "-f", "-", stdin=config_maps("a", "b", k="1")).returncode == 0

    edit = config_maps("a", k="2")
    [cluster] = document("diff", *shop, "-f", "-", stdin=edit, status=1)["clusters"]
    assert [(item["action"], item["fields"]) for item in cluster["plan"]["changes"]] == [
        ("delete", []),
        ("update", [{"op": "change", "path": "data.k", "before": "1", "after": "2"}]),
    ]
    [cluster] = document("apply", *shop, "-f", "-", "--label", "t=x", stdin=edit)["clusters"]
    assert [cluster["result"]["counts"][key] for key in ("updated", "deleted")] == [1, 1]
    assert kubectl("get", "cm", "-l", "t=x", "-o", "name") == "configmap/a\n"

    [cluster] = document("list")["clusters"]
    mine = [item for item in cluster["bundles"] if item["namespace"] == flotil_namespace]
    assert [(item["name"], item["objectCount"]) for item in mine] == [("shop", 1)]

    dry = run("destroy", *shop, "--dry-run")
    assert (dry.returncode, dry.stdout.endswith(": 1 to delete\n")) == (0, True)
    assert "1 deleted" in run("destroy", *shop, "--yes").stdout
    assert kubectl("get", "cm", "a", "b", "--ignore-not-found") == ""


@pytest.mark.long
def test_status_exits_with_0_whenever_it_can_report(shop, kubectl):
    assert document("status", *shop, status=3)["errors"][0]["code"] == "bundle-not-found"
    apply(shop, "a", "b", k="1")
    kubectl("delete", "cm", "b")
    by_name = run("status", *shop)
    assert (by_name.returncode, "1 missing" in by_name.stdout) == (0, True)
    [cluster] = document("status", *shop, "-f", "-", stdin=config_maps("a", "b", k="2"))["clusters"]
    assert [item["drift"] for item in cluster["status"]["objects"]] == ["Pending", "Missing"]


@pytest.mark.parametrize("flag", ["--yes", "--dry-run"])
def test_destroying_an_absent_bundle_says_where_to_look(shop, flag):
    done = run("destroy", *shop, flag)
    assert (done.returncode, done.stdout) == (0, "")
    assert "no bundle shop" in done.stderr
    assert "flotil list" in done.stderr


@pytest.mark.long
def test_refusals_exit_with_3_in_diff_and_apply(shop, flotil_namespace):
    many = [f"cm-{n}" for n in range(30)]
    apply(shop, *many)
    rival = ("--name", "blog", "-n", flotil_namespace, "-f", "-")
    refused = run("apply", *rival, stdin=config_maps(*many))
    assert refused.returncode == 3
    assert refused.stderr.count("error:") == 3
    assert "27 more" in refused.stderr

    one = {"stdin": config_maps("cm-0")}
    for verb, allowed in (("diff", 1), ("apply", 0)):
        errors = document(verb, *shop, "-f", "-", status=3, **one)["errors"]
        assert [error["code"] for error in errors] == ["mass-delete"]
        document(verb, *shop, "-f", "-", "--allow-mass-delete", status=allowed, **one)


@pytest.mark.long
def test_data_is_kept_and_listed_until_asked_for(shop, kubectl):
    claim = """
        apiVersion: v1
        kind: PersistentVolumeClaim
        metadata: {name: orders}
        spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
    """
    document("apply", *shop, "-f", "-", "--no-wait", stdin=claim)
    kept = run("destroy", *shop, "--yes")
    assert kept.returncode == 0
    assert "/orders kept: " in kept.stdout
    assert "--delete-data" in kept.stdout
    document("destroy", *shop, "--yes", "--delete-data")
    assert kubectl("get", "pvc", "-o", "name") == ""


@pytest.mark.long
def test_a_missing_namespace_is_created_only_on_request(shop, kubectl, flotil_namespace):
    args = ("--name", "shop", "-n", f"{flotil_namespace}-new", "-f", "-")
    refused = run("apply", *args, stdin=config_maps("a"))
    assert (refused.returncode, "--create-namespace" in refused.stderr) == (3, True)
    document("apply", *args, "--create-namespace", stdin=config_maps("a"))
    kubectl("delete", "namespace", args[3], "--wait=false")


@pytest.mark.long
def test_the_diff_masks_secrets_and_escapes_control_characters(shop):
    secret = "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {pw: hunter22}}"
    manifests = config_maps("a", text="\x1b[2J\ncafé\n") + "\n---\n" + secret
    done = run("diff", *shop, "-f", "-", stdin=manifests, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 1
    assert "pw" in done.stdout
    assert r"caf\xe9" in done.stdout
    assert not [bad for bad in ("\x1b", "hunter22", "aHVudGVyMjI") if bad in done.stdout]


@pytest.mark.long
def test_list_falls_back_to_the_contexts_namespace(shop, kubectl, flotil_namespace, tmp_path):
    apply(shop, "a")
    kubectl("create", "role", "read", "--verb=get,list", "--resource=configmaps")
    kubectl("create", "rolebinding", "read", "--role=read", "--group=readers")
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    config["contexts"][0]["context"]["namespace"] = flotil_namespace
    (tmp_path / "config").write_text(json.dumps(config))
    limited = ("--kubeconfig", tmp_path / "config", "--as", "ann", "--as-group", "readers")
    found = document("list", *limited)
    assert [item["name"] for item in found["clusters"][0]["bundles"]] == ["shop"]
    assert flotil_namespace in found["warnings"][0]["message"]
    refused = document("list", *limited, "-n", "default", status=3)
    assert refused["warnings"] == []
    assert refused["errors"][0]["message"].startswith(refused["clusters"][0]["name"] + ": ")


@pytest.mark.long
def test_a_timeout_names_what_was_awaited(shop, stuck):
    document("apply", *shop, *stuck, "--no-wait")
    [error] = document("apply", *shop, *stuck, "--wait-timeout", "3s", status=3)["errors"]
    assert (error["code"], error["object"]["name"]) == ("wait-timeout", "stuck")


@pytest.mark.long
@pytest.mark.parametrize(("keys", "status"), [(b"y\n", 0), (b"\n", 2), (b"\x04", 2), (None, 130)])
def test_destroy_asks_on_a_terminal(shop, kubectl, keys, status):
    apply(shop, "a")
    with on_terminal("destroy", *shop) as (process, screen):
        assert "\x1b[31m- delete ConfigMap/" in read_until(screen, "[y/N]")
        if keys is None:
            process.send_signal(signal.SIGINT)
        else:
            screen.write(keys)
        assert "Traceback" not in read_until(screen)
        assert process.wait(PROCESS_TIMEOUT) == status
    assert bool(kubectl("get", "cm", "a", "--ignore-not-found")) == bool(status)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_frees_the_lock_and_keeps_the_inventory(shop, stuck, kubectl, number):
    with started("apply", *shop, *stuck, "-o", "json") as process:
        read_until(process.stderr, "waiting")
        assert '"flotil.dev/lock"' in kubectl("get", "cm", "-o", "json")
        process.send_signal(number)
        out, err = process.communicate(timeout=PROCESS_TIMEOUT)
    assert process.returncode == 130
    [error] = json.loads(out)["errors"]
    assert (error["code"], error["object"]["name"]) == ("interrupted", "stuck")
    assert b"interrupted while waiting for objects to be ready, at Deployment/" in err
    assert b"Traceback" not in err
    assert '"flotil.dev/lock"' not in kubectl("get", "cm", "-o", "json")
    assert "1 deleted" in run("destroy", *shop, "--yes").stdout


@pytest.mark.long
def test_a_terminal_shows_what_is_awaited_and_may_be_closed(shop, stuck, kubectl):
    with on_terminal("apply", *shop, *stuck) as (process, screen):
        assert "1/1 applied, 0/1 ready" in read_until(screen, "waiting for Deployment/")
        screen.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait(PROCESS_TIMEOUT) == 130
    assert '"flotil.dev/lock"' not in kubectl("get", "cm", "-o", "json")


@pytest.mark.long
def test_an_apply_finishes_after_its_output_pipe_is_closed(shop, kubectl, tmp_path):
    (tmp_path / "a.yaml").write_text(config_maps("a"))
    with started("apply", *shop, "-f", tmp_path / "a.yaml", stderr=subprocess.STDOUT) as process:
        process.stdout.close()
        assert process.wait(PROCESS_TIMEOUT) == 0
    assert kubectl("get", "cm", "a", "-o", "name") == "configmap/a\n"
