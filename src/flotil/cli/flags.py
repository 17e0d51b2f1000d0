"""The flags that commands share, so that each is spelled and explained once.

Values arrive as text, and `arguments` converts them. A flag that names a target is a list, so that
a repeat is refused instead of the last value silently winning. Each dataclass is a group of flags
that a command takes as one parameter, and its docstring appears in docs/reference/cli.md.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, TypeAlias

import typer

Values: TypeAlias = list[str] | None


def option(spelling: str, help: str, **settings: Any) -> Any:
    """Declare a flag from its names and the placeholder of its value, as in "--bundle -b FILE"."""
    names = spelling.split()
    metavar = None if names[-1].startswith("-") else names.pop()
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees a flag for each field of its dataclass parameters."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(group := parameter.annotation):
            groups[parameter.name] = group
            flags += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            flags.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group)})
        command(**values)

    wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return wrapper


def namespace_option(help: str) -> Any:
    return option("--namespace -n NAME", help)


def _context_option(spelling: str, help: str) -> Any:
    def complete(ctx: typer.Context, incomplete: str) -> list[str]:
        from flotil.kube import context_names

        names = context_names(ctx.params.get("kubeconfig"))
        return [name for name in names if name.startswith(incomplete) and name.isprintable()]

    return option(spelling, help, autocompletion=complete)


def _override_option(spelling: str, help: str) -> Any:
    """Declare a pair of flags that turn a field of the Bundle on or off for one run."""
    return option(spelling, help, show_default=False)


def _output_option(*formats: str) -> Any:
    help = f"Print {', '.join(formats[:-1])} or {formats[-1]}."
    return option("--output -o FORMAT", help, autocompletion=lambda: list(formats))


Output = Annotated[str, _output_option("text", "json")]
DiffOutput = Annotated[str, _output_option("text", "json", "markdown")]
ManifestOutput = Annotated[str, _output_option("yaml", "json")]

Timeout = Annotated[str, option("--timeout DURATION", "Give each cluster this long.")]
TotalTimeout = Annotated[str, option("--timeout DURATION", "Give the whole run this long.")]
BundleTimeout = Annotated[
    str | None,
    option("--timeout DURATION", "Give each cluster this long, not the Bundle's timeout or 5m."),
]
WaitTimeout = Annotated[
    str | None,
    option(
        "--wait-timeout DURATION",
        "Give up on an object that is not ready, or not gone, after this long.",
    ),
]
MaxParallel = Annotated[
    int | None, option("--max-parallel N", "Work on at most this many clusters at once.", min=1)
]
NoWait = Annotated[bool, option("--no-wait", "Do not wait for objects to be ready or gone.")]
Yes = Annotated[bool, option("--yes -y", "Do not ask first. This is required without a terminal.")]
DryRun = Annotated[bool, option("--dry-run", "Show the plan, and change nothing.")]
LookupNamespace = Annotated[Values, namespace_option("Look in this namespace, not the context's.")]

Adopt = Annotated[
    bool | None,
    _override_option("--adopt/--no-adopt", "Adopt declared objects that exist outside any bundle."),
]
TakeOver = Annotated[
    bool, option("--take-over", "Act on a bundle that another fleet or a controller drives.")
]
NoHooks = Annotated[
    bool | None, _override_option("--no-hooks/--hooks", "Run no Helm or Argo CD hook.")
]
DeleteData = Annotated[
    bool | None,
    _override_option(
        "--delete-data/--no-delete-data",
        "Also delete volumes and claims, and Namespaces or CRDs that hold data or others' objects.",
    ),
]
Message = Annotated[
    str | None, option("--message -m TEXT", "Record this note with the run in the history.")
]
RollbackOnFailure = Annotated[
    bool | None,
    _override_option(
        "--rollback-on-failure/--no-rollback-on-failure",
        "Return to the last good revision if the apply, a check or a soak fails.",
    ),
]
To = Annotated[
    int | None,
    option("--to NUMBER", "Return to this record of the history, not the last good one.", min=1),
]
Check = Annotated[
    bool, option("--check", "Exit with 1 unless everything is healthy and nothing has drifted.")
]

Kubeconfig = Annotated[
    str | None, option("--kubeconfig FILE", "Use this file, not $KUBECONFIG or ~/.kube/config.")
]
AllowExec = Annotated[bool, option("--allow-exec", "Let the hub's credentials run programs here.")]
AllowFiles = Annotated[bool, option("--allow-files", "Let the hub's credentials read files here.")]
AccessProviders = Annotated[
    str | None,
    option("--access-providers FILE", "Log in to ClusterProfiles with the programs in this file."),
]


@dataclass(frozen=True, kw_only=True)
class ConnectionFlags:
    """These flags choose a cluster and an identity, as in kubectl."""

    kubeconfig: Kubeconfig = None
    context: Annotated[
        Values, _context_option("--context NAME", "Use this context, not the current one.")
    ] = None
    as_user: Annotated[str | None, option("--as USER", "Impersonate this user.")] = None
    as_group: Annotated[
        Values, option("--as-group GROUP", "With --as, impersonate this group (repeatable).")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ClusterFlags(ConnectionFlags):
    """These flags choose one cluster or many."""

    context: Annotated[
        Values,
        _context_option(
            "--context NAME",
            "Use this context, not the current one (repeatable). With --fleet or --hub, use only "
            "the cluster of this name.",
        ),
    ] = None
    fleet: Annotated[
        Values,
        option(
            "--fleet FILE",
            "Use the clusters of this Fleet file. With --hub, use only its labels and variables.",
        ),
    ] = None
    hub: Annotated[
        Values, _context_option("--hub CONTEXT", "Use the clusters that this hub registers.")
    ] = None
    hub_namespace: Annotated[
        Values, option("--hub-namespace NAME", "Look only in this namespace of the hub.")
    ] = None
    allow_exec: AllowExec = False
    allow_files: AllowFiles = False
    allow_hub_identity: Annotated[
        bool,
        option("--allow-hub-identity", "Reach Argo CD's in-cluster entry with your hub login."),
    ] = False
    access_providers: AccessProviders = None

    @property
    def is_fleet(self) -> bool:
        return bool(self.fleet or self.hub or len(set(self.context or ())) > 1)


@dataclass(frozen=True, kw_only=True)
class BundleFlags:
    """These flags identify a project or a bundle."""

    project: Annotated[
        Values,
        option(
            "--project -p FILE",
            "Use every bundle of this Project file. With no other input, render, diff, apply and "
            "status use ./flotil.yaml.",
        ),
    ] = None
    only: Annotated[
        Values, option("--only BUNDLE", "Use only this bundle of the project (repeatable).")
    ] = None
    name: Annotated[Values, option("--name NAME", "Use the bundle of this name.")] = None
    bundle_file: Annotated[
        Values, option("--bundle -b FILE", "Read this Bundle file. Other flags override it.")
    ] = None
    namespace: Annotated[
        Values,
        namespace_option(
            "Use this namespace, not the context's, for the bundle and objects that name none."
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ManifestFlags(BundleFlags):
    """These flags give a bundle's manifests."""

    files: Annotated[
        Values,
        option(
            "--filename -f PATH",
            "Read this file, folder tree or URL, or standard input for - (repeatable).",
        ),
    ] = None
    label: Annotated[
        Values, option("--label KEY=VALUE", "Add this label to every object (repeatable).")
    ] = None
    var: Annotated[
        Values,
        option("--var NAME=VALUE", "Set a variable over the Bundle's or cluster's (repeatable)."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SafetyFlags:
    """These flags say what an apply may do. Give `diff` the same ones to preview it."""

    scope: Annotated[
        Values,
        option(
            "--scope namespace|cluster",
            "With namespace, refuse anything outside the bundle's namespace.",
            autocompletion=lambda: ["namespace", "cluster"],
        ),
    ] = None
    adopt: Adopt = None
    adopt_from: Annotated[
        Values,
        option("--adopt-from [NAMESPACE/]NAME", "Take objects from this bundle (repeatable)."),
    ] = None
    take_over: TakeOver = False
    prune_first: Annotated[
        Values, option("--prune-first KIND/NAME", "Prune this object before applying (repeatable).")
    ] = None
    create_namespace: Annotated[
        bool | None,
        _override_option(
            "--create-namespace/--no-create-namespace", "Create the bundle's namespace if absent."
        ),
    ] = None
    allow_mass_delete: Annotated[
        bool,
        option(
            "--allow-mass-delete",
            "Allow a prune of over 10 objects and half the bundle, or of a deselected cluster.",
        ),
    ] = False
    delete_data: DeleteData = None
    no_hooks: NoHooks = None


@dataclass(frozen=True, kw_only=True)
class RemovalFlags(BundleFlags):
    """These flags control the removal of a bundle."""

    yes: Yes = False
    dry_run: DryRun = False
    take_over: TakeOver = False
    max_parallel: MaxParallel = None


@dataclass(frozen=True, kw_only=True)
class HubFlags:
    """These flags choose a Bundle or a Project on a hub, and an identity there."""

    name: Annotated[Values, option("--name NAME", "Use the Bundle of this name.")] = None
    bundle_file: Annotated[
        Values, option("--bundle -b FILE", "Use the Bundle that this file names.")
    ] = None
    project: Annotated[
        Values,
        option("--project -p FILE|NAME", "Use the Project of this name, or that has this file."),
    ] = None
    hub: Annotated[Values, _context_option("--hub CONTEXT", "Act on this hub.")] = None
    hub_namespace: Annotated[
        Values, option("--hub-namespace NAME", "Look only in this namespace of the hub.")
    ] = None
    namespace: Annotated[
        Values,
        namespace_option("Look in this namespace of the hub, or else for this spec.namespace."),
    ] = None
    kubeconfig: Kubeconfig = None
    as_user: Annotated[str | None, option("--as USER", "Impersonate this user.")] = None
    as_group: Annotated[
        Values, option("--as-group GROUP", "With --as, impersonate this group (repeatable).")
    ] = None


@dataclass(frozen=True, kw_only=True)
class MoveFlags(ConnectionFlags):
    """These flags choose a Cluster API cluster and its new management cluster."""

    cluster: Annotated[Values, option("--cluster NAME", "Act on this Cluster object.")] = None
    namespace: LookupNamespace = None
    to_context: Annotated[Values, option("--to-context NAME", "Move to this context.")] = None
    to_kubeconfig: Annotated[
        Values, option("--to-kubeconfig FILE", "Find the target in this kubeconfig.")
    ] = None
    dry_run: DryRun = False
    abort: Annotated[bool, option("--abort", "Undo a run that has not begun to delete.")] = False
    yes: Yes = False


@dataclass(frozen=True, kw_only=True)
class ConventionFlags:
    """These flags hold the administrator's settings for every ClusterDef."""

    argocd_namespace: Annotated[
        str | None, option("--argocd-namespace NAME", "Register clusters with the Argo CD here.")
    ] = None
    argocd_project: Annotated[
        str | None, option("--argocd-project NAME", "Use this project, not flotil-NAMESPACE.")
    ] = None
    argocd_plugin: Annotated[
        str | None, option("--argocd-plugin NAME", "Give Applications this plugin, not flotil.")
    ] = None
    infra_namespace: Annotated[
        str | None,
        option("--infra-namespace NAME", "Put new clusters here, not beside their ClusterDef."),
    ] = None
    template_file: Annotated[
        str | None,
        option("--template-file NAME", "Read this, not cluster-template.yaml, from git or oci."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ClusterDefFlags(ConventionFlags, ConnectionFlags):
    """These flags choose a ClusterDef."""

    file: Annotated[str, typer.Argument(metavar="FILE", help="Read this ClusterDef file.")]
    namespace: Annotated[Values, namespace_option("Use this if the file names none.")] = None
    timeout: Annotated[
        str | None,
        option("--timeout DURATION", "Give the run this long, not the file's timeout or 1h."),
    ] = None
    output: Output = "text"
