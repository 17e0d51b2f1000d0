"""The demo's script. Each effect is checked with kubectl, and not only from flotil's output."""

import base64
import re
import tempfile
import time
from pathlib import Path

from flotil.cli.demo import outage, workspace
from flotil.cli.demo.shell import DemoShell, check
from flotil.cli.demo.workspace import CLUSTERS
from flotil.cli.terminal import OutputStream
from flotil.output.text import Line
from flotil.sandbox import running

_CONTEXTS = (*outage.CLUSTERS, "hub")
_OLD, _NEW = "platform.example/shop:1.4.0", "platform.example/shop:1.5.0"
_GOOD, _BAD = "platform.example/blog:2.0", "platform.invalid/blog:2.1"
_BLOG = "apps/blog/manifests.yaml"
_KINDS = "deploy,svc,ingress,cm,secret"
_PASSWORD = "made-up-for-"


def give_tour(out: OutputStream) -> None:
    started = time.monotonic()
    out.say(f"Starting four Kubernetes control planes: {', '.join(_CONTEXTS)}.", "bold")
    out.say("The API servers and controllers are real. Pods are simulated: no container runs.")
    out.say("Your own kubeconfig and clusters are not touched.")
    out.say("The first run downloads Kubernetes, Helm and sops.")
    programs = workspace.find_programs()
    with (
        running(_CONTEXTS) as sandbox,
        tempfile.TemporaryDirectory(prefix="flotil-demo-") as temporary,
    ):
        folder = Path(temporary)
        workspace.copy_files(workspace.EXAMPLE, folder)
        shell = DemoShell(out, folder, workspace.environment(sandbox, folder, programs))
        for step in (_preview, _roll_out, _promote, _stop, _repair, _remove, _destroy):
            step(shell)
        outage.undo_a_release(shell)
    seconds = time.monotonic() - started
    out.print(
        [
            Line(),
            Line(f"Every step was checked, and the clusters are gone ({seconds:.0f}s).", "bold"),
            Line("To try this project yourself, on clusters like these:"),
            Line('  eval "$(flotil demo --set-up platform)" && cd platform && flotil diff'),
            Line("To start one from your own manifests and charts, run `flotil init` there."),
        ]
    )


def _preview(shell: DemoShell) -> None:
    shell.step("Preview", "This project has four bundles. One diff covers its two empty clusters.")
    shell.show("cat flotil.yaml")
    output = shell.show("flotil diff", status=1, head=12)
    check("4 of 4 bundles, on 2 of 2 clusters" in output, "the diff should cover everything")
    check(_PASSWORD not in output, "the diff should mask the Secret")
    found = shell.capture("kubectl --context staging get namespace shop --ignore-not-found")
    check(not found, "the diff should create nothing")


def _roll_out(shell: DemoShell) -> None:
    shell.step("Roll out", "Infrastructure goes before the apps, and staging before production.")
    shell.show("flotil apply", head=12)
    for cluster in CLUSTERS:
        ready = shell.capture(_get(cluster, "deploy -A", ".items[*].status.readyReplicas"))
        check(ready == "1 1 1 1", f"all four Deployments should be ready on {cluster}")
        address = shell.capture(_get(cluster, "-n shop service/database", ".spec.clusterIP"))
        given = _container(shell, cluster, "shop", "env[0].value")
        check(given == address, f"the shop should have the database's address on {cluster}")
        stored = shell.capture(_get(cluster, "-n shop secret/database", ".data.DB_PASSWORD"))
        decrypted = base64.b64decode(stored).decode() == _PASSWORD + cluster
        check(decrypted, f"{cluster} should have its own password, decrypted")
    check(_images(shell, "shop") == [_NEW, _OLD], "each cluster should have its own version")
    shell.show("flotil status")


def _promote(shell: DemoShell) -> None:
    shell.step("Promote", "One line changes production's chart. What others made is never pruned.")
    shell.show("kubectl --context production -n shop create configmap notes")
    before = _objects(shell, "production", "shop")
    shell.edit("fleet.yaml", "SHOP_VERSION: 1.4.0", "SHOP_VERSION: 1.5.0")
    [digest] = re.findall(r"--expect (\w+)", shell.show("flotil diff", status=1))
    shell.show(f"flotil apply --expect {digest}", head=0)
    check(_images(shell, "shop") == [_NEW, _NEW], "both clusters should have the new version")
    gone = before - _objects(shell, "production", "shop")
    check(gone == {"configmap/sale"}, f"only the ConfigMap sale should go, not {sorted(gone)}")
    shell.show("kubectl --context production -n shop delete configmap notes")


def _stop(shell: DemoShell) -> None:
    shell.step("Stop a bad revision", "This image cannot be pulled. Only staging gets it.")
    shell.edit(_BLOG, _GOOD, _BAD)
    shell.show("flotil apply --only blog --fail-fast", status=3)
    check(_images(shell, "blog") == [_BAD, _GOOD], "the bad image should be on staging alone")
    shell.edit(_BLOG, _BAD, _GOOD)


def _repair(shell: DemoShell) -> None:
    shell.step("Repair", "Someone also deletes a Service by hand. One apply puts both right.")
    shell.show("kubectl --context production -n shop delete service shop")
    check("drifted" in shell.show("flotil status"), "status should find the drift")
    shell.show("flotil apply", head=0)
    check(_images(shell, "blog") == [_GOOD, _GOOD], "staging should have its image back")
    check("service/shop" in _objects(shell, "production", "shop"), "the Service should be back")


def _remove(shell: DemoShell) -> None:
    shell.step("Remove an app", "A lost file deletes nothing. Removing a bundle takes a flag.")
    before = _objects(shell, "production", "blog")
    shell.show("rm -r apps/blog")
    output = shell.show("flotil apply", status=3, head=0)
    check("--allow-mass-delete" in output, "the refusal should name its flag")
    check(_objects(shell, "production", "blog") == before, "that apply should delete nothing")
    shell.show("flotil apply --allow-mass-delete", head=0)
    check("service/blog" not in _objects(shell, "production", "blog"), "the blog should be gone")


def _destroy(shell: DemoShell) -> None:
    shell.step("Destroy", "The apps go first, and then what they depend on.")
    shell.show("flotil destroy -p flotil.yaml --yes", head=0)
    for cluster in CLUSTERS:
        left = shell.capture(f"kubectl --context {cluster} get deploy,ingressclass -A -o name")
        check(not left, f"nothing should be left on {cluster}")


def _images(shell: DemoShell, app: str) -> list[str]:
    return [_container(shell, cluster, app, "image") for cluster in CLUSTERS]


def _container(shell: DemoShell, cluster: str, app: str, field: str) -> str:
    path = f".spec.template.spec.containers[0].{field}"
    return shell.capture(_get(cluster, f"-n {app} deploy/{app}", path))


def _objects(shell: DemoShell, cluster: str, namespace: str) -> set[str]:
    command = f"kubectl --context {cluster} -n {namespace} get {_KINDS} -o name"
    return set(shell.capture(command).split())


def _get(cluster: str, what: str, path: str) -> str:
    return f"kubectl --context {cluster} get {what} -o jsonpath={{{path}}}"
