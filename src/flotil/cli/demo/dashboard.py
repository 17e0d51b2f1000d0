"""Run the example project on a hub, give it something to show, and serve the dashboard."""

import json
import tempfile
from pathlib import Path

from flotil.cli.demo import hosting, workspace
from flotil.cli.demo.shell import DemoShell
from flotil.cli.demo.workspace import CLUSTERS
from flotil.cli.terminal import OutputStream
from flotil.sandbox import running

_FILES = Path(__file__).with_name("dashboard-files")
_REPOSITORY = "host/platform"
_PROJECT = "-p platform --hub hub"
_KUBECTL = "kubectl --context hub"
_GATED = """  namespace: shop
  rollout:
    stages:
      - {name: staging, clusters: {names: [staging]}}
      - {name: production, approval: true}
"""


def serve_dashboard(out: OutputStream) -> None:
    """Serve until the process is interrupted."""
    out.say(f"Starting a hub, and the clusters {' and '.join(CLUSTERS)}.", "bold")
    out.say("The API servers and controllers are real. Pods are simulated: no container runs.")
    programs = workspace.find_programs()
    with (
        running(("hub", *CLUSTERS)) as sandbox,
        tempfile.TemporaryDirectory(prefix="flotil-demo-") as temporary,
    ):
        folder = Path(temporary)
        for files in (workspace.EXAMPLE, _FILES):
            workspace.copy_files(files, folder / _REPOSITORY)
        (folder / _REPOSITORY / workspace.KEY_FILE).rename(folder / workspace.KEY_FILE)
        shell = DemoShell(out, folder, workspace.environment(sandbox, folder, programs))
        with (
            hosting.served(folder / "host") as host,
            hosting.controller(shell, "hub", CLUSTERS, host),
        ):
            _deploy(shell, host)
            _change(shell)
            shell.step("Look", "Open this link. Ctrl-C stops the dashboard and the clusters.")
            shell.show("flotil ui --hub hub")


def _deploy(shell: DemoShell, host: str) -> None:
    shell.step("Deploy", "The hub rolls out a project of five bundles from Git.")
    hosting.commit(shell, _REPOSITORY, "Add the platform")
    project = {
        "apiVersion": "flotil.dev/v1alpha1",
        "kind": "Project",
        "metadata": {"name": "platform"},
        "spec": {
            "source": {"git": {"url": f"http://{host}/platform/.git"}},
            "decryption": {"secretRef": {"name": "keys"}},
        },
    }
    (shell.folder / "project.json").write_text(json.dumps(project))
    shell.capture(f"{_KUBECTL} create secret generic keys --from-file={workspace.KEY_FILE}")
    shell.capture(f"{_KUBECTL} apply --server-side -f project.json")
    shell.capture(f"flotil wait {_PROJECT}")


def _change(shell: DemoShell) -> None:
    shell.step("Promote", "Production gets the shop's new chart, which gives it some history.")
    shell.edit(f"{_REPOSITORY}/fleet.yaml", "SHOP_VERSION: 1.4.0", "SHOP_VERSION: 1.5.0")
    hosting.commit(shell, _REPOSITORY, "Promote the shop")
    shell.capture(f"flotil reconcile {_PROJECT}")

    shell.step(
        "Make trouble",
        "The blog's image cannot be pulled, the shop's next change needs an approval, "
        "and someone edits a ConfigMap by hand.",
    )
    blog, shop = f"{_REPOSITORY}/apps/blog", f"{_REPOSITORY}/apps/shop"
    shell.edit(f"{blog}/manifests.yaml", "platform.example/blog:2.0", "platform.invalid/blog:2.1")
    shell.edit(f"{blog}/bundle.yaml", "  namespace: blog\n", "  namespace: blog\n  timeout: 15s\n")
    shell.edit(f"{shop}/bundle.yaml", "  namespace: shop\n", _GATED)
    shell.edit(f"{shop}/bundle.yaml", "host: shop.", "host: store.")
    hosting.commit(shell, _REPOSITORY, "Update the blog, and rename the shop")
    shell.capture(f"flotil reconcile {_PROJECT} --no-wait")
    _await(shell, "shop", "AwaitingApproval")
    _await(shell, "blog", "Blocked")
    edit = json.dumps({"data": {"retention": "1d"}})
    shell.show(f"kubectl --context production -n metrics patch configmap metrics -p '{edit}'")
    _await(shell, "metrics", "Drifted")


def _await(shell: DemoShell, bundle: str, reason: str) -> None:
    condition = f"""'jsonpath={{.status.conditions[?(@.type=="Ready")].reason}}={reason}'"""
    shell.capture(f"{_KUBECTL} wait --for={condition} bundle/{bundle} --timeout=10m")
