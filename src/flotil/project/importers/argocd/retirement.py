"""Write the steps after which Argo CD has forgotten the imported Applications.

Its controller restores finalizers, and runs delete hooks even without a cascade, so it is stopped
meanwhile. All this precedes the adoption, which would start an Argo CD that deploys itself.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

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

_RESOURCES = (
    "jsonpath={range .items[*]}{.metadata.name}"
    '{range .status.resources[*]} {.kind}/{.name}{end}{"\\n"}{end}'
)
_OWNED = (
    'jsonpath={range .items[?(@.metadata.ownerReferences[0].name=="NAME")]}'
    '{.metadata.name}{"\\n"}{end}'
)
_NO_OWNER = {"metadata": {"ownerReferences": None}}
_APPLICATIONS = f"applications.{GROUP}"
_NAME = "app.kubernetes.io/name=argocd"
_USUAL = [
    Controller("deployment/argocd-applicationset-controller", f"{_NAME}-applicationset-controller"),
    Controller("statefulset/argocd-application-controller", f"{_NAME}-application-controller"),
]
# With the annotation, a controller that was not stopped after all leaves the finalizers off.
_RELEASE = {"finalizers": None, "annotations": {"argocd.argoproj.io/skip-reconcile": "true"}}
_CHECK = (
    "Look for parents that the repository does not declare. If this prints a name, that app may "
    "make the Applications again and later prune them with all their objects, so stop, and import "
    "again with --context."
)
_STOP = (
    "Once no sync is running, stop Argo CD's controllers, and go on only if that succeeds. Never "
    "use `argocd app delete`, which runs delete hooks even without a cascade. If an operator runs "
    "Argo CD, stop that first."
)
_PAUSE = (
    "These parents were not imported, and would make their children again. Turn off their "
    "automated sync, and remove the children from their sources before you sync them."
)
_PARENTS = (
    "Remove the parents and ApplicationSets, top first. The Applications that they made stay, so "
    "Argo CD goes on syncing any that were not imported."
)
_CHILDREN = (
    "Remove the imported Applications. Without finalizers, nothing else is deleted and no hook "
    "runs. Also take them, and their parents, out of whatever applied them to the cluster."
)
_START = "Start the controllers again, for the Applications that remain."
_ORDER = (_CHECK, _STOP, _PAUSE, _PARENTS, _CHILDREN, _START)


def steps(installations: Iterable[tuple[Installation, Sequence[Translated]]]) -> list[Step]:
    """Keep like steps of every Argo CD together, since the report merges them."""
    found = [step for argo, apps in installations for step in _steps(argo, apps)]
    return [step for text in _ORDER for step in found if step.text.startswith(text)]


def _steps(argo: Installation, apps: Sequence[Translated]) -> Iterator[Step]:
    imported = [app for app in apps if app.spec is not None]
    if not imported:
        return
    left = {app.node for app in apps if app.is_left_out}
    parents = {above for app in imported for above in app.node.ancestors()}
    ordered = sorted(parents, key=lambda node: (len(list(node.ancestors())), node.key))

    def kubectl(*arguments: str, namespace: str = argo.namespace) -> str:
        return argo.home.command("kubectl", "-n", namespace, *arguments)

    def patch(node: Node, body: object) -> str:
        text = json.dumps(body, separators=(",", ":"))
        return kubectl("patch", _name(node), "--type=merge", "-p", text, namespace=node.namespace)

    def forget(node: Node) -> str:
        if node.kind == APPLICATION:
            delete = kubectl("delete", _name(node), namespace=node.namespace)
            return f"{patch(node, {'metadata': _RELEASE})} && {delete}"
        # A garbage collector whose cache lags deletes dependents even with --cascade=orphan.
        owned = _OWNED.replace("NAME", node.name)
        listing = kubectl("get", _APPLICATIONS, "-o", owned, namespace=node.namespace)
        disown = patch(replace(node, kind=APPLICATION, name="%APP%"), _NO_OWNER)
        release = patch(node, {"metadata": {"finalizers": None}})
        delete = kubectl("delete", _name(node), "--cascade=orphan", namespace=node.namespace)
        return f"{listing} | xargs -I %APP% {disown} && {release} && {delete}"

    if argo.controllers is None:
        names = sorted(node.name for node in parents if node.kind == APPLICATION)
        unknown = "".join(f" && $1 != {json.dumps(name)}" for name in names)
        others = f"/ Application(Set)?\\//{unknown} {{ print $1; n++ }} END {{ exit (n > 0) }}"
        listing = kubectl("get", _APPLICATIONS, "-o", _RESOURCES)
        yield Step(Phase.PREPARE, _CHECK, (f"{listing} | awk {shlex.quote(others)}",))
    has_sets = any(node.kind == APPLICATION_SET for node in argo.nodes)
    controllers = argo.controllers or _USUAL[not has_sets :]
    stop = [kubectl("scale", each.workload, "--replicas=0") for each in controllers]
    wait = ("wait", "--for=delete", "pod", "--timeout=10m", "-l")
    stop += [kubectl(*wait, each.selector) for each in controllers]
    unchecked = "" if argo.controllers else " These are their usual names and replica counts."
    yield Step(Phase.STOP, _STOP + unchecked, tuple(stop))
    for node in ordered:
        if node in left and node.kind == APPLICATION:
            manual = patch(node, {"spec": {"syncPolicy": {"automated": None}}})
            yield Step(Phase.STOP, _PAUSE, (manual,))
        else:
            yield Step(Phase.STOP, _PARENTS, (forget(node),))
    for app in (each for each in imported if each.node not in parents):
        yield Step(Phase.STOP, _CHILDREN, (forget(app.node),), app.name, app.cluster)
    at_home = (app.spec for app in imported if app.spec and app.cluster == argo.home.name)
    is_used = any(spec["namespace"] == argo.namespace for spec in at_home)
    keep = f" Keep the namespace {argo.namespace}, which will hold inventories." if is_used else ""
    start = (kubectl("scale", c.workload, f"--replicas={c.replicas}") for c in controllers[::-1])
    yield Step(Phase.STOP, _START + keep, tuple(start))


def _name(node: Node) -> str:
    return f"{node.kind.lower()}s.{GROUP}/{node.name}"
