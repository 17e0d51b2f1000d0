"""The fields of a Bundle that say when it is applied, as whom, and what a run may do."""

from typing import Annotated, Literal

from flotil.spec.base import DnsLabel, Duration, Spec, Subdomain, Text, VariableName, at_least, doc
from flotil.spec.checks import check_one_second
from flotil.spec.durations import parse_duration
from flotil.spec.errors import FieldError
from flotil.spec.notify import Notify, check_notify


class Dependency(Spec, frozen=True, kw_only=True):
    """Names a bundle that must be ready on a cluster before this one is applied there."""

    name: Annotated[Subdomain, doc("Names the bundle. On a hub, it is in the same namespace.")]
    namespace: Annotated[
        DnsLabel | None, doc("Gives that bundle's spec.namespace, if its name is ambiguous.")
    ] = None
    vars: Annotated[
        dict[VariableName, Text],
        doc("Sets variables from its exports, as in {DB_HOST: database.host}."),
    ] = {}


class RunSettings(Spec, frozen=True, kw_only=True):
    """These apply on the command line and on a hub, except for `interval` and `drift`."""

    suspend: Annotated[bool, doc("Changes nothing. A hub also stops runs in progress.")] = False
    interval: Annotated[Duration, doc("A hub rechecks sources and clusters this often.")] = "10m"
    timeout: Annotated[Duration, doc("Limits the time for one run on one cluster.")] = "5m"
    wait_timeout: Annotated[
        Duration | None, doc("Limits each wait, as for an object to be ready or gone.")
    ] = None
    drift: Annotated[Literal["repair", "report"], doc("Says how a hub handles drift.")] = "repair"
    depends_on: Annotated[
        tuple[Dependency, ...], doc("These must be ready first, per cluster.")
    ] = ()
    service_account_name: Annotated[
        Subdomain | None, doc("Acts on clusters as this ServiceAccount of the Bundle's namespace.")
    ] = None
    deletion_policy: Annotated[
        Literal["destroy", "orphan"],
        doc("Says what happens to the objects when the bundle leaves a cluster."),
    ] = "destroy"
    adopt: Annotated[bool, doc("Takes over objects that no bundle owns.")] = False
    no_hooks: Annotated[bool, doc("Skips all Helm and Argo CD hooks.")] = False
    delete_data: Annotated[bool, doc("Allows volumes and other data to be deleted.")] = False
    create_namespace: Annotated[
        bool, doc("Creates the inventory's namespace, and each `helm.namespace`, if absent.")
    ] = False
    revision_history_limit: Annotated[
        int,
        at_least(0),
        doc("Stores the manifests of this many good revisions, for rollback. 0 stores none."),
    ] = 10
    notify: Annotated[Notify, doc("Lists where to tell of failures, approvals and rollbacks.")] = ()


def check_run_settings(spec: RunSettings) -> None:
    check_one_second(spec.interval, ("spec", "interval"))
    check_one_second(spec.timeout, ("spec", "timeout"))
    if spec.wait_timeout is not None:
        check_one_second(spec.wait_timeout, ("spec", "waitTimeout"))
        if parse_duration(spec.wait_timeout) > parse_duration(spec.timeout):
            problem = f"is longer than the whole run's timeout of {spec.timeout}"
            raise FieldError(("spec", "waitTimeout"), problem, "Raise spec.timeout.")
    check_notify(spec.notify, ("spec", "notify"))
    names: set[str] = set()
    variables: set[str] = set()
    for index, dependency in enumerate(spec.depends_on):
        path = ("spec", "dependsOn", index)
        if dependency.name in names:
            raise FieldError((*path, "name"), "is listed twice", "Merge the two.")
        if twice := sorted(variables & dependency.vars.keys()):
            raise FieldError((*path, "vars", twice[0]), "is set by two dependencies", "Rename one.")
        names.add(dependency.name)
        variables.update(dependency.vars)
