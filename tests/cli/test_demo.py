import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from flotil.cli.demo import workspace
from flotil.cli.demo.shell import DemoShell
from flotil.cli.errors import DemoError
from flotil.cli.terminal import OutputStream
from flotil.errors import InputError
from tests.cli.builders import MemoryStream
from tests.cli.processes import PROCESS_TIMEOUT, read_until, started

SILENCE = 600
"""On a busy machine, starting clusters and a hub prints nothing for minutes."""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The demo's temporary folder, and a check that nothing is left of it."""
    folder = tmp_path / "t"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert list(folder.iterdir()) == []
    assert str(folder) not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)


@pytest.mark.long
def test_the_tour_passes_and_leaves_the_users_kubeconfig_alone(scratch):
    users_own = Path(os.environ["KUBECONFIG"])
    users_own.write_text("not: [even YAML")
    with started("demo", cwd=scratch, stderr=subprocess.STDOUT) as process:
        said = read_until(process.stdout, timeout=SILENCE)
        assert process.wait(PROCESS_TIMEOUT) == 0, said
    assert "Pods are simulated" in said
    assert "$ flotil destroy -p flotil.yaml --yes" in said
    assert "The rollout of blog stopped at stage staging" in said
    assert "$ flotil rollback --name payments --hub hub --yes" in said
    assert users_own.read_text() == "not: [even YAML"


@pytest.mark.long
def test_an_interrupted_tour_leaves_nothing(scratch):
    with started("demo", cwd=scratch) as process:
        read_until(process.stdout, "$ flotil apply", SILENCE)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PROCESS_TIMEOUT) == 130


@pytest.mark.long
def test_the_dashboards_demo_has_something_of_each_kind_to_show(scratch):
    with started("demo", "--ui", cwd=scratch, stderr=subprocess.STDOUT) as process:
        said = read_until(process.stdout, "Press Ctrl-C", SILENCE)
        address, token = re.search(r"(http://\S+/)\?token=(\S+)", said).groups()
        request = Request(f"{address}api/overview", headers={"Authorization": f"Bearer {token}"})

        def states():
            with urlopen(request, timeout=SILENCE) as answer:
                return {each["name"]: each["state"] for each in json.load(answer)["bundles"]}

        deadline = time.monotonic() + SILENCE
        while not (found := states()) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert (found["shop"], found["metrics"]) == ("AwaitingApproval", "Drifted")
        process.send_signal(signal.SIGTERM)
        assert process.wait(PROCESS_TIMEOUT) == 130


def test_a_step_with_the_wrong_exit_status_stops_the_tour(tmp_path):
    stage = DemoShell(OutputStream(MemoryStream()), tmp_path, {})
    with pytest.raises(DemoError, match="should exit with 1, and it gave 0"):
        stage.show("flotil --version", status=1)


def test_setting_up_overwrites_nothing(tmp_path):
    with pytest.raises(InputError, match="exists already"):
        workspace.check_absent(tmp_path)
