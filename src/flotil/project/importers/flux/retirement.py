"""Write the steps that retire Flux without its deleting anything.

Both controllers skip their clean-up for an object that is suspended when it is deleted, and then
remove their finalizer. A Kustomization above it would create it again, so that is suspended first.
"""

from collections.abc import Collection, Iterator, Mapping

from flotil.project.importers.flux.model import (
    HELM_RELEASE,
    HOME,
    KUSTOMIZATION,
    OPERATOR,
    FluxObject,
    Installation,
)
from flotil.project.importers.flux.releases import release_name, storage_namespace
from flotil.project.importers.model import Phase, Step

# kustomize-controller undoes kubectl's edits, except under this field manager.
_SUSPEND = "--type=merge", "--field-manager=flux-client-side-apply", '-p={"spec":{"suspend":true}}'

_OPERATOR = "Stop the Flux Operator, which would resume the root Kustomization."
_PARENTS = (
    "Suspend the Kustomizations that apply other Flux objects, from the top down. Flux then takes "
    "no change from Git below them, also for what is not imported."
)
_ASSUMED = (
    " The first is in no file: if `flux get kustomizations -A` shows another root, name that."
)
_APPS = "Suspend the imported Kustomizations and HelmReleases."
_DELETE = (
    "Delete the imported Kustomizations and HelmReleases, each only once it is suspended, so that "
    "Flux deletes none of their objects. For a release, also delete Helm's record, so that no "
    "`helm uninstall` can. Remove no file from Git before this."
)
_PARENTS_GO = "Delete the suspended Kustomizations that applied nothing but Flux's own objects."
_UNINSTALL = (
    "Once `flux get all -A` shows nothing that you still need, remove Flux. Keep its namespace, "
    "where inventories and keys may be."
)
_BY_OPERATOR = (
    "Once `flux get all -A` shows nothing that you still need, remove the FluxInstance and the "
    "Flux Operator as its manual says. Keep their namespace, where inventories and keys may be."
)
_STAYS = (
    "Keep Flux for what is not imported. Before you resume a suspended Kustomization, remove the "
    "imported objects from its files, or Flux will take their apps back."
)


def retirement_steps(
    flux: Installation, names: Mapping[FluxObject, str], left: Collection[FluxObject]
) -> Iterator[Step]:
    """`names` are those of the Bundles, and `left` is what Flux goes on managing."""
    cluster = flux.cluster

    def kubectl(verb: str, each: FluxObject, *more: str) -> str:
        resource = f"{each.ref.kind.lower()}s.{each.ref.group}/{each.ref.name}"
        return cluster.command("kubectl", verb, resource, "-n", each.ref.namespace, *more)

    def remove(each: FluxObject) -> str:
        return f"{kubectl('patch', each, *_SUSPEND)} && {kubectl('delete', each)}"

    def step(phase: Phase, text: str, *commands: str, app: str = "") -> Step:
        return Step(phase, text, commands, app, cluster.name)

    if not names:
        return
    above = dict.fromkeys(x for each in names for x in each.ancestors())
    parents = sorted(above, key=lambda each: len(list(each.ancestors())))
    releases = flux.of_kind(HELM_RELEASE)
    instances = [x.ref.namespace for x in flux.of_kind((OPERATOR, "FluxInstance"))]
    instances += (
        x.ref.namespace for x in releases if flux.installs_flux(x) and "instance" in x.ref.name
    )
    for namespace in dict.fromkeys(instances):
        marked = f"fluxinstances.{OPERATOR}/flux", "-n", namespace, "--overwrite"
        command = cluster.command(
            "kubectl", "annotate", *marked, _SUSPEND[1], f"{OPERATOR}/reconcile=disabled"
        )
        yield step(Phase.STOP, _OPERATOR, command)
    if parents:
        text = _PARENTS + _ASSUMED * parents[0].is_assumed
        yield step(Phase.STOP, text, *(kubectl("patch", each, *_SUSPEND) for each in parents))
    for each, name in names.items():
        if each not in above:
            yield step(Phase.STOP, _APPS, kubectl("patch", each, *_SUSPEND), app=name)
    for each, name in reversed(list(names.items())):
        command = remove(each)
        if each.ref.group_kind == HELM_RELEASE:
            record = "-n", storage_namespace(each), "-l", f"owner=helm,name={release_name(each)}"
            command += f" && {cluster.command('kubectl', 'delete', 'secrets', *record)}"
        yield step(Phase.RETIRE, _DELETE, command, app=name)
    needed = {*left, *(x for each in left for x in each.ancestors())}
    empty = [x for x in reversed(parents) if x not in names and x not in needed and not x.failure]
    if empty:
        yield step(Phase.RETIRE, _PARENTS_GO, *map(remove, empty))
    if left:
        yield step(Phase.RETIRE, _STAYS)
    elif instances or any(map(flux.installs_flux, releases)):
        yield step(Phase.RETIRE, _BY_OPERATOR)
    else:
        roots = (
            x.ref.namespace
            for x in flux.of_kind(KUSTOMIZATION)
            if x.ref.name == x.ref.namespace and not x.parent
        )
        uninstall = "uninstall", "-n", next(roots, HOME), "--keep-namespace", "--silent"
        yield step(Phase.RETIRE, _UNINSTALL, cluster.command("flux", *uninstall))
