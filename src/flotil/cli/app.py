"""The Typer application, with the commands in the order that `--help` lists them."""

from typing import Annotated

import typer

from flotil._version import __version__
from flotil.cli.commands import (
    apply,
    argocd_plugin,
    clusterdef,
    clusters,
    controller,
    demo,
    destroy,
    diff,
    explain,
    history,
    import_,
    init,
    install,
    listing,
    move,
    operate,
    pivot,
    release,
    render,
    rollback,
    sandbox,
    schema,
    status,
    ui,
)
from flotil.cli.flags import option, with_groups

app = typer.Typer(
    help="Put Kubernetes manifests on clusters, and remove exactly what was put there.",
    epilog="Run `flotil demo` for a tour on local clusters. Write durations as in 90s or 1h30m.\n\n"
    "The exit status is 0 on success, 1 if diff found changes or status --check a problem, "
    "2 for bad input, 3 if the run "
    "failed or was refused, and 130 if it was interrupted.",
    # Formatting the help with rich would double the time that it takes.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


def _print_version(ctx: typer.Context, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        ctx.obj.out.write(f"flotil {__version__}\n")
        raise typer.Exit


@app.callback()
def _root(
    ctx: typer.Context,
    version: Annotated[
        bool, option("--version", "Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    ctx.obj.command = ctx.invoked_subcommand


for command in (
    init.init,
    import_.import_,
    render.render,
    diff.diff,
    apply.apply,
    status.status,
    history.history,
    rollback.rollback,
    listing.list_,
    explain.explain,
    destroy.destroy,
    release.release,
    clusters.clusters,
    ui.ui,
    install.install,
    controller.controller,
    operate.approve,
    operate.suspend,
    operate.resume,
    operate.reconcile,
    operate.wait,
    move.move,
    pivot.pivot,
    schema.schema,
    demo.demo,
):
    app.command(command.__name__.removesuffix("_"))(with_groups(command))
app.add_typer(clusterdef.app, name="clusterdef")
app.add_typer(argocd_plugin.app, name="argocd-plugin")
app.add_typer(sandbox.app, name="sandbox")
