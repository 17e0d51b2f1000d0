"""The tour's last part: undo a bad release on three clusters while its sources are down."""

import contextlib
from pathlib import Path

from flotil.cli.demo import hosting, workspace
from flotil.cli.demo.shell import DemoShell, check

CLUSTERS = (*workspace.CLUSTERS, "edge")
_FILES = Path(__file__).with_name("outage-files")
_HUB = "--name payments --hub hub"
_GOOD = ("platform.example/service:2.0.0", "30s")
_BAD = ("platform.example/service:2.1.0", "30ms")


def undo_a_release(shell: DemoShell) -> None:
    workspace.copy_files(_FILES, shell.folder)
    with contextlib.ExitStack() as hub:
        with hosting.served(shell.folder / "host") as host:
            _deploy(shell, hub, host)
            _release(shell)
        _roll_back(shell)


def _deploy(shell: DemoShell, hub: contextlib.ExitStack, host: str) -> None:
    shell.step(
        "Deploy from Git and a chart host",
        "Two apps go to three clusters: checkout by a command, and payments by the hub.",
    )
    template = (shell.folder / "bundle.yaml").read_text().replace("HOST", host)
    for name in ("checkout", "payments"):
        (shell.folder / f"{name}.yaml").write_text(template.replace("NAME", name))
    _publish(shell, "2.0.0", "Add the settings")
    hub.enter_context(hosting.controller(shell, "hub", CLUSTERS, host))
    shell.show("cat checkout.yaml")
    shell.show("kubectl --context hub apply --server-side -f payments.yaml")
    shell.show("flotil apply -b checkout.yaml --fleet three.yaml", head=0)
    shell.show(f"flotil wait {_HUB}")


def _release(shell: DemoShell) -> None:
    shell.step(
        "Release something bad",
        "A new chart and a typing error become ready everywhere, so no stage would stop them.",
    )
    shell.edit("host/settings/settings.yaml", _GOOD[1], _BAD[1])
    _publish(shell, "2.1.0", "Tune the timeout")
    shell.show("flotil apply -b checkout.yaml --fleet three.yaml -m 'release 2.1'", head=0)
    shell.show(f"flotil reconcile {_HUB}")
    for app in ("checkout", "payments"):
        _expect(shell, app, _BAD)


def _roll_back(shell: DemoShell) -> None:
    shell.step(
        "Roll back",
        "Git and the chart host are now stopped. Each cluster stores what it needs to go back.",
    )
    shell.show("rm -r host .cache")
    shell.show("flotil rollback --name checkout -n checkout --fleet three.yaml --yes")
    _expect(shell, "checkout", _GOOD)
    shell.show("flotil history --name checkout -n checkout --context edge")
    shell.show(f"flotil rollback {_HUB} --yes")
    _expect(shell, "payments", _GOOD)


def _publish(shell: DemoShell, version: str, message: str) -> None:
    shell.capture(f"helm package chart --version {version} --destination host/charts")
    shell.capture("helm repo index host/charts")
    hosting.commit(shell, "host/settings", message)


def _expect(shell: DemoShell, app: str, expected: tuple[str, str]) -> None:
    paths = "{.items[0].spec.template.spec.containers[0].image},{.items[1].data.TIMEOUT}"
    for cluster in CLUSTERS:
        get = f"kubectl --context {cluster} -n {app} get deploy/{app} configmap/settings"
        found = tuple(shell.capture(f"{get} -o jsonpath={paths}").split(","))
        check(found == expected, f"{app} on {cluster} should have {expected}, and has {found}")
