"""The `rollback` command and `apply --rollback-on-failure`, on one context."""

import json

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
)
from tests.support.objects import job

pytestmark = pytest.mark.long


def test_rollback_shows_where_it_goes_and_asks(shop, kubectl):
    apply(shop, "a", v="1")
    apply(shop, "a", v="2")
    assert "--yes" in run("rollback", *shop).stderr
    [cluster] = document("rollback", *shop, "--dry-run")["clusters"]
    assert cluster["plan"]["rollback"]["to"] == 1
    assert kubectl("get", "cm", "a", "-o", "jsonpath={.data.v}") == "2"
    with on_terminal("rollback", *shop) as (process, screen):
        assert "goes back" in read_until(screen, "[y/N]")
        screen.write(b"y\n")
        read_until(screen)
        assert process.wait(PROCESS_TIMEOUT) == 0
    assert kubectl("get", "cm", "a", "-o", "jsonpath={.data.v}") == "1"


def test_a_project_says_what_failed_and_what_was_restored(shop, kubectl, tmp_path):
    head = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Project", "metadata": {"name": shop[-1]}}
    project = tmp_path / "flotil.yaml"
    project.write_text(json.dumps(head | {"spec": {"bundles": ["bundle.yaml"]}}))
    for version in "12":
        bundle_file(tmp_path, config_maps("a", v=version), namespace=shop[-1])
        document("apply", "-p", project)
    bundle_file(tmp_path, json.dumps(job("broken", simulate="fail")), namespace=shop[-1])
    done = run("apply", "-p", project, "--rollback-on-failure")
    assert done.returncode == 3
    assert "broken failed" in done.stderr
    assert "rolled back to revision" in done.stdout
    assert kubectl("get", "jobs", "-o", "name") == ""

    assert "--only" in run("rollback", "-p", project, "--yes").stderr
    document("rollback", "-p", project, "--only", "shop", "--to", "1", "--yes")
    assert kubectl("get", "cm", "a", "-o", "jsonpath={.data.v}") == "1"
