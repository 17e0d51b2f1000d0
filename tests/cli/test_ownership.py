"""Bundle files, adoption, sharing and release, by the real process against a real API server."""

import json
import signal

import pytest

from tests.cli.builders import bundle_file
from tests.cli.processes import (
    PROCESS_TIMEOUT,
    apply,
    config_maps,
    document,
    on_terminal,
    read_until,
    run,
    started,
)

SECRET = "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {pw: hunter22}}"


def export(name):
    source = {"apiVersion": "v1", "kind": "ConfigMap", "name": name}
    return {"key": "web.colour", "fromResource": source, "jsonPath": ".data.k"}


def only(found):
    [cluster] = found["clusters"]
    return cluster


@pytest.mark.long
def test_an_object_is_adopted_handed_over_and_released(shop, kubectl, flotil_namespace):
    kubectl("create", "cm", "a", "--from-literal=k=1")
    kubectl("annotate", "cm", "a", "meta.helm.sh/release-name=old")
    kubectl("annotate", "cm", "a", f"meta.helm.sh/release-namespace={flotil_namespace}")
    kubectl("create", "secret", "generic", "release")
    kubectl("label", "secret", "release", "owner=helm", "name=old")
    uid = kubectl("get", "cm", "a", "-o", "jsonpath={.metadata.uid}")
    unowned = run("explain", "cm/a", "-n", flotil_namespace).stdout
    assert "no flotil bundle manages it" in unowned
    assert "Helm release old" in unowned

    manifests = {"stdin": config_maps("a", k="2")}
    preview = run("diff", *shop, "-f", "-", "--adopt", **manifests)
    assert (preview.returncode, "helm uninstall" in preview.stderr) == (1, True)
    assert preview.stdout.startswith(f"> adopt ConfigMap/{flotil_namespace}/a")
    assert '~ data.k: "1" -> "2"' in preview.stdout
    assert preview.stdout.endswith(": 1 to adopt, 1 warning\n")
    adopted = run("apply", *shop, "-f", "-", "--adopt", **manifests)
    assert "1 adopted" in adopted.stdout
    assert "/a adopted from Helm release old" in adopted.stderr
    assert "helm uninstall" in adopted.stderr.splitlines()[-1]

    blog = ("--name", "blog", "-n", flotil_namespace)
    taken = document("apply", *blog, "-f", "-", "--adopt-from", "shop", **manifests)
    assert only(taken)["result"]["counts"]["adopted"] == 1
    [owner] = only(document("explain", "cm/a", "-n", flotil_namespace))["provenance"]["owners"]
    assert (owner["bundle"]["name"], owner["adopted"], owner["policy"]) == ("blog", True, "manage")

    assert run("release", *blog, "--dry-run").stdout.endswith(": 1 to release\n")
    assert "1 released" in run("release", *blog, "--yes").stdout
    left = json.loads(kubectl("get", "cm", "a", "-o", "json"))
    assert (left["metadata"]["uid"], left["data"]) == (uid, {"k": "2"})
    assert "flotil.dev" not in json.dumps(left)


@pytest.mark.long
def test_a_bundle_file_exports_and_outlives_its_manifests(
    shop, kubectl, flotil_namespace, tmp_path
):
    file = bundle_file(
        tmp_path,
        config_maps("a", "b", "ignored", k="red") + "\n---\n" + SECRET,
        namespace=flotil_namespace,
        objects=[{"target": {"name": "ignored"}, "policy": "ignore"}],
        exports=[export("a")],
    )
    done = run("apply", "-b", file)
    assert done.stdout.splitlines()[-3:] == ["exports:", "  web:", "    colour: red"]
    assert "/ignored skipped: its policy is ignore" in done.stderr
    assert only(document("apply", "-b", file))["result"]["exports"] == {"web": {"colour": "red"}}
    assert only(document("status", "-b", file))["status"]["drifted"] is False
    secret = run("explain", "secret/s", "-n", flotil_namespace).stdout
    assert "Content digest: withheld" in secret
    assert "objects.yaml:7" in secret

    (tmp_path / "objects.yaml").unlink()
    assert "1 released" in run("release", "-b", file, "cm/a", "--yes").stdout
    assert "2 deleted" in run("destroy", "-b", file, "--yes").stdout
    assert kubectl("get", "cm", "a", "b", "--ignore-not-found", "-o", "name") == "configmap/a\n"


@pytest.mark.long
def test_a_shared_object_is_joined_and_new_content_proposed(shop, flotil_namespace, tmp_path):
    def share(name, value):
        file = bundle_file(tmp_path, config_maps("a", k=value), objects=[{"shared": True}])
        return run("apply", "-b", file, "--name", name, "-n", flotil_namespace)

    assert "1 created" in share("shop", "1").stdout
    assert "/a joined: it is shared with" in share("blog", "1").stderr
    assert "1 proposed" in share("blog", "2").stdout
    said = run("explain", "cm/a", "-n", flotil_namespace).stdout
    assert [said.count(text) for text in ("Owner:", "Wants:", "(not applied)")] == [2, 2, 1]


@pytest.mark.long
def test_prune_first_deletes_early_and_scope_refuses_other_namespaces(shop):
    apply(shop, "old")
    first = (*shop, "-f", "-", "--prune-first", "cm/old")
    assert "before anything is applied" in run("diff", *first, stdin=config_maps("new")).stdout
    said = run("apply", *first, stdin=config_maps("new")).stderr
    assert said.index("/old deleted") < said.index("/new created")

    outside = "{apiVersion: v1, kind: ConfigMap, metadata: {name: x, namespace: default}}"
    for verb in ("diff", "apply"):
        refused = run(verb, *shop, "-f", "-", "--scope", "namespace", stdin=outside)
        assert (refused.returncode, "outside the namespace" in refused.stderr) == (2, True)


@pytest.mark.long
def test_destroy_needs_allow_mass_delete_for_a_large_deletion_group(
    shop, kubectl, flotil_namespace, tmp_path
):
    names = [f"other-{n}" for n in range(11)]
    (tmp_path / "others.yaml").write_text(config_maps(*names).replace("\n---\n", "\n"))
    kubectl("create", "-f", tmp_path / "others.yaml")
    match = {"apiVersion": "v1", "kind": "ConfigMap", "names": names}
    match["namespaces"] = [flotil_namespace]
    groups = [{"customResourceGroup": {"resources": [match], "deleteAllResources": True}}]
    file = bundle_file(tmp_path, config_maps("a"), deletionGroups=groups)
    document("apply", *shop, "-b", file)
    assert document("destroy", *shop, "--yes", status=3)["errors"][0]["code"] == "mass-delete"
    preview = run("destroy", *shop, "--dry-run", "--allow-mass-delete")
    assert (preview.returncode, preview.stdout.count("a deletion group covers it")) == (0, 11)
    done = run("destroy", *shop, "--yes", "--allow-mass-delete")
    assert (done.returncode, done.stderr.count("deleted: it is not the bundle's")) == (0, 11)


@pytest.mark.long
@pytest.mark.parametrize("verb", ["destroy", "release"])
def test_a_yes_covers_only_what_was_shown(shop, kubectl, verb):
    apply(shop, "a")
    with on_terminal(verb, *shop) as (process, screen):
        read_until(screen, "[y/N]")
        apply(shop, "a", "b")
        screen.write(b"y\n")
        assert "plan has changed" in read_until(screen)
        assert process.wait(PROCESS_TIMEOUT) == 3
    for name in "ab":
        assert "owner.flotil.dev" in kubectl("get", "cm", name, "-o", "json")


@pytest.mark.long
def test_an_interrupted_run_names_the_export_that_it_awaited(shop, tmp_path):
    file = bundle_file(tmp_path, config_maps("a"), exports=[export("absent")])
    with started("apply", *shop, "-b", file) as process:
        read_until(process.stderr, "waiting for export")
        process.send_signal(signal.SIGINT)
        last = read_until(process.stderr).splitlines()[-1]
        assert process.wait(PROCESS_TIMEOUT) == 130
    assert last.startswith("error: interrupted while awaiting checks and exports")
    assert "web.colour" in last
