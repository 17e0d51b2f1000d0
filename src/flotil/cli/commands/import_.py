"""The `flotil import` command."""

from typing import Annotated

import typer

from flotil.cli import flags
from flotil.cli.errors import UsageError
from flotil.cli.flags import Values, option
from flotil.cli.report import open_report


def import_(
    ctx: typer.Context,
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="helm, helmfile, flux or argocd.")],
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATH]",
            help="Read this repository or file. For helm, look for the charts in this folder.",
        ),
    ] = None,
    *,
    out: Annotated[Values, option("--out DIR", "Write the project to this folder.")] = None,
    name: Annotated[Values, option("--name NAME", "Name the project so.")] = None,
    context: Annotated[
        Values, option("--context NAME", "Read this cluster. It can be repeated.")
    ] = None,
    kubeconfig: flags.Kubeconfig = None,
    namespace: Annotated[Values, flags.namespace_option("Read only this namespace.")] = None,
    environment: Annotated[
        Values,
        option("--environment -e NAME", "Import only these environments or cluster folders."),
    ] = None,
    cluster: Annotated[
        Values, option("--cluster NAME=CONTEXT", "Give the context of a cluster or environment.")
    ] = None,
    repo: Annotated[
        Values, option("--repo URL=DIR", "Use this checkout of a Git repository.")
    ] = None,
    offline: Annotated[bool, option("--offline", "Fetch no chart.")] = False,
    dry_run: Annotated[bool, option("--dry-run", "Print the report, and write nothing.")] = False,
    print_secrets: Annotated[
        str | None,
        option(
            "--print-secrets CLUSTER", "Only pipe the Secrets that the project reads to kubectl."
        ),
    ] = None,
    expect: Annotated[
        str | None,
        option("--expect DIGEST", "With --print-secrets, fail if the project reads other values."),
    ] = None,
    output: flags.Output = "text",
) -> None:
    """Write a project for what Helm, helmfile, Flux or Argo CD deploys.

    It changes no cluster, overwrites no file and writes no secret. Its report lists what has no
    counterpart, and ends with the steps that adopt the objects and retire the old tool.
    """
    from flotil.cli import arguments, signals
    from flotil.output.imports import import_data, import_lines
    from flotil.project.importers.api import import_from
    from flotil.project.importers.report import secrets_digest
    from flotil.spec.errors import suggest

    report = open_report(ctx, output)
    folder = arguments.single_nonempty("--out", out, "folder")
    for flag, values in (
        ("PATH", [path]),
        ("--context", context),
        ("--environment", environment),
        ("--print-secrets", [print_secrets]),
    ):
        arguments.refuse_empty(flag, *values or ())
    if print_secrets:
        arguments.refuse_together({"--print-secrets": True, "--out": folder})
        if report.out.is_terminal:
            remedy = "Pipe it to `kubectl apply --server-side -f -`."
            raise UsageError("--print-secrets does not write to a terminal", remedy=remedy)
    elif expect is not None:
        raise UsageError("--expect is only for --print-secrets")
    elif folder is None:
        raise UsageError("import needs a folder to write to", remedy="Name one with --out DIR.")
    result = signals.run(
        lambda: import_from(
            tool,
            path,
            out=folder,
            name=arguments.single_nonempty("--name", name, "name"),
            contexts=context or (),
            kubeconfig=kubeconfig,
            namespace=arguments.namespace_from(namespace),
            environments=environment or (),
            clusters=_pairs("--cluster NAME=CONTEXT", cluster),
            repos=_pairs("--repo URL=DIR", repo),
            offline=offline,
            dry_run=dry_run,
        )
    )
    names = [each.name for each in result.clusters]
    if not print_secrets:
        report.top_level = import_data(result, written=not dry_run)
        for each in result.clusters:
            report.add(each.name, lambda each=each: {"context": each.context})  # type: ignore[misc]
        report.print(import_lines(result, written=not dry_run))
    elif print_secrets not in names:
        raise UsageError(
            f"there is no cluster {print_secrets}", remedy=suggest(print_secrets, names)
        )
    elif expect not in (None, secrets_digest(result.secrets, print_secrets)):
        remedy = "The input has changed, or a chart is out of reach. Import again."
        raise UsageError("other values are secret now than at the import", remedy=remedy)
    else:
        report.print_objects(result.secret_manifests(print_secrets))


def _pairs(spelling: str, values: Values) -> dict[str, str]:
    pairs = [text.partition("=")[::2] for text in values or ()]
    if not all(key and value for key, value in pairs):
        raise UsageError(
            f"{spelling.split(maxsplit=1)[0]} needs a pair", remedy=f"Write {spelling}."
        )
    return dict(pairs)
