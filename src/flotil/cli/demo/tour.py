"""The demo's script. Effects are checked with kubectl, never by flotil's own word alone."""

import shutil
import tempfile
import time
from pathlib import Path

from flotil.cli.demo.stage import Stage, check
from flotil.cli.terminal import Line, Stream
from flotil.sandbox import running
from flotil.sandbox.host import require_extra

_CLUSTERS = ("dev", "staging", "prod")
_SHOP = "--name store -n shop"
_APPLY = f"flotil apply {_SHOP} -f shop/"
_DIFF = f"flotil diff {_SHOP} -f shop/"
_KINDS = "deploy,svc,cm,secret,sa,job,cronjob,netpol"
_PASSWORD = "made-up-for-the-demo"


def give_tour(out: Stream) -> None:
    require_extra("cryptography")
    started = time.monotonic()
    out.say(f"Starting three Kubernetes control planes: {', '.join(_CLUSTERS)}.", "bold")
    out.print(
        [
            Line("The API servers and controllers are real. Pods are simulated: no container"),
            Line("runs. Your own kubeconfig and clusters are not touched."),
        ]
    )
    with (
        running(_CLUSTERS, progress=True) as sandbox,
        tempfile.TemporaryDirectory(prefix="flotil-demo-") as folder,
    ):
        _copy_shop(Path(folder) / "shop")
        stage = Stage(out, sandbox, Path(folder))
        for step in (_preview, _apply, _look, _repair, _prune, _refuse, _destroy):
            step(stage)
    seconds = time.monotonic() - started
    out.print(
        [
            Line(),
            Line(f"Every step was checked, and the clusters are gone ({seconds:.0f}s).", "bold"),
            Line("To try your own manifests on a cluster like these:"),
            Line('  eval "$(flotil sandbox up)"'),
            Line("  flotil diff --name mine -f path/to/manifests/"),
        ]
    )


def _copy_shop(folder: Path) -> None:
    # Not copytree, which would keep a read-only installation's modes.
    folder.mkdir()
    for file in Path(__file__).with_name("shop").glob("*.yaml"):
        shutil.copyfile(file, folder / file.name)


def _preview(stage: Stage) -> None:
    stage.step("Preview", "The folder shop/ holds a small application. A diff writes nothing.")
    said = stage.show(f"{_DIFF} --context dev", status=1, head=12)
    check("14 to create" in said, "the diff should show 14 new objects")
    check(_PASSWORD not in said, "the diff should mask the Secret")
    check(not _has_namespace(stage, "dev"), "the diff should create nothing")


def _apply(stage: Stage) -> None:
    stage.step("Apply", "Objects are written in the order that they need, then awaited.")
    stage.show(f"{_APPLY} --context dev")
    stage.show(*(f"{_APPLY} --context {cluster}" for cluster in _CLUSTERS[1:]), head=1)
    for cluster in _CLUSTERS:
        ready = _field(stage, cluster, "deploy", ".items[*].status.readyReplicas")
        check(ready == "2 2", f"both Deployments should be ready on {cluster}")
        done = _field(stage, cluster, "job/migrate", ".status.succeeded")
        check(done == "1", f"the Job should be complete on {cluster}")


def _look(stage: Stage) -> None:
    stage.step("Look", "Each cluster keeps its own record, so these need no manifests.")
    check("store" in stage.show("flotil list --context prod"), "list should show the bundle")
    said = stage.show(f"flotil status {_SHOP} --context prod")
    check("Current, 14 objects, no drift" in said, "status should find everything in order")


def _repair(stage: Stage) -> None:
    stage.step("Repair drift", "Someone edits prod by hand. A diff finds it; an apply undoes it.")
    stage.show("kubectl --context prod -n shop set image deploy/web web=shop.example/web:test")
    stage.show("kubectl --context prod -n shop delete service api")
    said = stage.show(f"{_DIFF} --context prod", status=1)
    check("shop.example/web:test" in said, "the diff should show the edited image")
    stage.show(f"{_APPLY} --context prod")
    image = _field(stage, "prod", "deploy/web", ".spec.template.spec.containers[0].image")
    check(image == "shop.example/web:1.4", "the image should be restored")
    check("service/api" in _objects(stage, "prod"), "the Service should be back")


def _prune(stage: Stage) -> None:
    stage.step("Prune", "What leaves the manifests is deleted. What others made is not.")
    stage.show("kubectl --context prod -n shop create configmap notes")
    before = _objects(stage, "prod")
    stage.show("rm shop/sale.yaml")
    stage.show(f"{_APPLY} --context prod")
    gone = before - _objects(stage, "prod")
    check(gone == {"configmap/sale"}, f"only the ConfigMap sale should go, not {sorted(gone)}")
    stage.show("kubectl --context prod -n shop delete configmap notes")


def _refuse(stage: Stage) -> None:
    stage.step("Refuse a mass delete", "A slip: one file is given in place of the folder.")
    before = _objects(stage, "prod")
    said = stage.show(f"flotil apply {_SHOP} -f shop/namespace.yaml --context prod", status=3)
    check("--allow-mass-delete" in said, "the refusal should name its flag")
    check(_objects(stage, "prod") == before, "the refused apply should delete nothing")


def _destroy(stage: Stage) -> None:
    stage.step("Destroy", "Everything that the bundle owns goes, and its Namespace last.")
    commands = [f"flotil destroy {_SHOP} --context {cluster} --yes" for cluster in _CLUSTERS]
    stage.show(*commands, head=4)
    for cluster in _CLUSTERS:
        check(not _has_namespace(stage, cluster), f"nothing should be left on {cluster}")


def _has_namespace(stage: Stage, cluster: str) -> bool:
    return bool(stage.ask(f"kubectl --context {cluster} get namespace shop --ignore-not-found"))


def _objects(stage: Stage, cluster: str) -> set[str]:
    return set(stage.ask(f"kubectl --context {cluster} -n shop get {_KINDS} -o name").split())


def _field(stage: Stage, cluster: str, what: str, path: str) -> str:
    return stage.ask(f"kubectl --context {cluster} -n shop get {what} -o jsonpath={{{path}}}")
