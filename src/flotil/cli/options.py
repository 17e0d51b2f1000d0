"""The flags that commands share, so that each is spelled and explained once.

Values arrive as text, and `arguments` gives them meaning. Flags that name a target are lists,
so that a repeat is seen and refused instead of the last one silently winning.
"""

from typing import Annotated

import typer

DEFAULT_TIMEOUT = "5m"


def _contexts(ctx: typer.Context, incomplete: str) -> list[str]:
    from flotil.kube import context_names

    names = context_names(ctx.params.get("kubeconfig"))
    return [name for name in names if name.startswith(incomplete) and name.isprintable()]


def _formats(*names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        "--output",
        "-o",
        metavar="FORMAT",
        help=f"{' or '.join(names)}.",
        autocompletion=lambda: list(names),
    )
    return option


Name = Annotated[
    list[str] | None,
    typer.Option("--name", metavar="NAME", help="The bundle's name. Needed without -b."),
]
_FILES = "A file, a folder (read recursively), a URL, or - for standard input. Repeatable."
Files = Annotated[list[str] | None, typer.Option("--filename", "-f", metavar="PATH", help=_FILES)]
BundleFile = Annotated[
    list[str] | None,
    typer.Option(
        "--bundle",
        "-b",
        metavar="FILE",
        help="A Bundle file, which names the bundle and its manifests. Flags override it.",
    ),
]
HomeNamespace = Annotated[
    list[str] | None,
    typer.Option(
        "--namespace", "-n", metavar="NAME", help="The bundle's namespace. Default: the context's."
    ),
]
Namespace = Annotated[
    list[str] | None,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        help="The namespace of the bundle, and of objects that name none. Default: the context's.",
    ),
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="A label for every object. Repeatable."),
]
Scope = Annotated[
    list[str] | None,
    typer.Option(
        "--scope",
        metavar="SCOPE",
        help="namespace refuses anything outside the bundle's namespace. Default: cluster.",
        autocompletion=lambda: ["namespace", "cluster"],
    ),
]

Adopt = Annotated[
    bool,
    typer.Option(
        "--adopt",
        help="Take over declared objects that exist and belong to no bundle, such as those "
        "made by kubectl, Helm, Flux or Argo CD.",
    ),
]
AdoptFrom = Annotated[
    list[str] | None,
    typer.Option(
        "--adopt-from",
        metavar="BUNDLE",
        help="Take declared objects from this bundle: NAME or NAMESPACE/NAME. Repeatable.",
    ),
]
PruneFirst = Annotated[
    list[str] | None,
    typer.Option(
        "--prune-first",
        metavar="KIND/NAME",
        help="Prune this object before applying, to free what its successor needs. Repeatable.",
    ),
]

Kubeconfig = Annotated[
    str | None,
    typer.Option("--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, then ~/.kube/config."),
]
Contexts = Annotated[
    list[str] | None,
    typer.Option(
        "--context",
        metavar="NAME",
        help="The kubeconfig context. Default: the current one.",
        autocompletion=_contexts,
    ),
]
AsUser = Annotated[str | None, typer.Option("--as", metavar="USER", help="Act as this user.")]
AsGroups = Annotated[
    list[str] | None,
    typer.Option("--as-group", metavar="GROUP", help="With --as, act in this group. Repeatable."),
]

NoWait = Annotated[
    bool, typer.Option("--no-wait", help="Do not wait for objects to be ready, or gone.")
]
Timeout = Annotated[
    str,
    typer.Option("--timeout", metavar="DURATION", help="For the whole run, as in 90s or 1h30m."),
]
AllowMassDelete = Annotated[
    bool,
    typer.Option(
        "--allow-mass-delete",
        help="Allow pruning more than 10 objects that are also more than half of the bundle.",
    ),
]
DeleteData = Annotated[
    bool,
    typer.Option(
        "--delete-data",
        help="Also delete volumes and claims, and Namespaces or CRDs that hold data or "
        "others' objects.",
    ),
]
CreateNamespace = Annotated[
    bool, typer.Option("--create-namespace", help="Create the bundle's namespace if it is absent.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. Needed outside a terminal.")]

Output = Annotated[str, _formats("text", "json")]
ManifestOutput = Annotated[str, _formats("yaml", "json")]
