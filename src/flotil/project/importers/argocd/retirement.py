"""Write the steps after which Argo CD has forgotten the imported Applications.

Its controller restores finalizers, and runs delete hooks even without a cascade, so it is stopped
meanwhile. All this precedes the adoption, which would start an Argo CD that deploys itself.
"""

import json
import shlex
from collections.abc import Iterator, Sequence

from flotil.project.importers.argocd.application import Translated
from flotil.project.importers.argocd.model import (
    APPLICATION,
    APPLICATION_SET,
    GROUP,
    Controller,
    Installation,
    Node,
)
from flotil.project.importers.model import Phase, Step

_CHILDREN = (
    "jsonpath={range .items[*]}{.metadata.name}"
    '{range .status.resources[*]} {.kind}/{.name}{end}{"\\n"}{end}'
)
_NAME = "app.kubernetes.io/name=argocd"
_USUAL = [
    Controller("deployment/argocd-applicationset-controller", f"{_NAME}-applicationset-controller"),
    Controller("statefulset/argocd-application-controller", f"{_NAME}-application-controller"),
]
# With the annotation, a controller that was not stopped after all leaves the finalizers off.
_RELEASE = {"finalizers": None, "annotations": {"argocd.argoproj.io/skip-reconcile": "true"}}


def steps(argo: Installation, apps: Sequence[Translated]) -> Iterator[Step]:
    imported = [app for app in apps if app.spec is not None]
    if not imported:
        return
    left = {app.node for app in apps if app.is_left_out}
    parents = {above for app in imported for above in app.node.ancestors()}
    ordered = sorted(parents, key=lambda node: (len(list(node.ancestors())), node.key))

    def kubectl(namespace: str, *arguments: str) -> str:
        return argo.home.command("kubectl", "-n", namespace, *arguments)

    def patch(node: Node, body: object) -> str:
        text = json.dumps(body, separators=(",", ":"))
        return kubectl(node.namespace, "patch", _name(node), "--type=merge", "-p", text)

    def forget(node: Node) -> str:
        is_set = node.kind == APPLICATION_SET
        delete = ("delete", _name(node), *(["--cascade=orphan"] if is_set else []))
        release = patch(node, {"metadata": {"finalizers": None} if is_set else _RELEASE})
        return f"{release} && {kubectl(node.namespace, *delete)}"

    def scale(controller: Controller, replicas: int) -> str:
        return kubectl(argo.namespace, "scale", controller.workload, f"--replicas={replicas}")

    def step(text: str, commands: Sequence[str], app: Translated | None = None) -> Step:
        name, cluster = (app.name, app.cluster) if app else ("", "")
        return Step(Phase.STOP, text, tuple(commands), name, cluster)

    if argo.controllers is None:
        names = sorted(node.name for node in parents if node.kind == APPLICATION)
        unknown = "".join(f" && $1 != {json.dumps(name)}" for name in names)
        others = f"/ Application(Set)?\\//{unknown} {{ print $1; n++ }} END {{ exit (n > 0) }}"
        listing = kubectl(argo.namespace, "get", f"applications.{GROUP}", "-o", _CHILDREN)
        yield Step(
            Phase.PREPARE,
            "Look for parents that the repository does not declare. If this prints a name, that "
            "app may make the Applications again and later prune them with all their objects, so "
            "stop, and import again with --context.",
            (f"{listing} | awk {shlex.quote(others)}",),
        )
    has_sets = any(node.kind == APPLICATION_SET for node in argo.nodes)
    controllers = argo.controllers or _USUAL[not has_sets :]
    stop = [scale(each, 0) for each in controllers] + [
        kubectl(argo.namespace, "wait", "--for=delete", "pod", "-l", each.selector, "--timeout=10m")
        for each in controllers
    ]
    unchecked = "" if argo.controllers else " These are their usual names and replica counts."
    yield step(
        "Once no sync is running, stop Argo CD's controllers, and go on only if that succeeds. "
        "Never use `argocd app delete`, which runs delete hooks even without a cascade. If an "
        f"operator runs Argo CD, stop that first.{unchecked}",
        stop,
    )
    if staying := [node for node in ordered if node in left]:
        yield step(
            "These parents were not imported, and would make their children again. Turn off their "
            "automated sync, and remove the children from their sources before you sync them.",
            [patch(node, {"spec": {"syncPolicy": {"automated": None}}}) for node in staying],
        )
    if leaving := [node for node in ordered if node not in left]:
        yield step(
            "Remove the parents and ApplicationSets, top first. The Applications that they made "
            "stay, so Argo CD goes on syncing any that were not imported.",
            [forget(node) for node in leaving],
        )
    text = (
        "Remove the imported Applications. Without finalizers, nothing else is deleted and no hook "
        "runs. Also take them, and their parents, out of whatever applied them to the cluster."
    )
    for app in (each for each in imported if each.node not in parents):
        yield step(text, [forget(app.node)], app)
    is_used = any(app.spec and app.spec["namespace"] == argo.namespace for app in imported)
    keep = f" Keep the namespace {argo.namespace}, which will hold inventories." if is_used else ""
    yield step(
        f"Start the controllers again, for the Applications that remain.{keep}",
        [scale(each, each.replicas) for each in reversed(controllers)],
    )


def _name(node: Node) -> str:
    return f"{node.kind.lower()}s.{GROUP}/{node.name}"
