"""The `flotil demo` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from flotil.cli.errors import UsageError
from flotil.cli.flags import option

_SET_UP = "Skip the tour: copy its project here, start clusters, and print lines for `eval`."
_UI = "Skip the tour: run its project on a hub, and serve the dashboard until Ctrl-C."


def demo(
    ctx: typer.Context,
    folder: Annotated[Path | None, option("--set-up FOLDER", _SET_UP)] = None,
    ui: Annotated[bool, option("--ui", _UI)] = False,
) -> None:
    """Take a tour of an example project on real local clusters.

    The tour takes about a minute, leaves nothing running, and does not touch your kubeconfig or
    your clusters. The first run downloads Kubernetes, Helm and sops.
    """
    from flotil.sandbox.host import require_extra

    if folder and ui:
        raise UsageError("--set-up and --ui cannot be used together")
    require_extra("rattler")
    if folder:
        _set_up(folder)
    elif ui:
        from flotil.cli.demo.dashboard import serve_dashboard

        serve_dashboard(ctx.obj.out)
    else:
        from flotil.cli.demo.tour import give_tour

        give_tour(ctx.obj.out)


def _set_up(folder: Path) -> None:
    from flotil.cli.demo import workspace
    from flotil.sandbox import host, launcher

    workspace.check_absent(folder)
    programs = workspace.find_programs()
    sandbox, _ = launcher.up(host.state_folder(), ("hub", *workspace.CLUSTERS))
    workspace.copy_files(workspace.EXAMPLE, folder)
    print(
        "The sandbox is up. Its Pods are simulated: no container runs.\n"
        f"  project   {folder}\n"
        f"  contexts  {', '.join(sandbox.contexts)}\n"
        "  to end    flotil sandbox down",
        file=sys.stderr,
    )
    for name, value in workspace.environment(sandbox, folder, programs).items():
        print(f"export {name}={shlex.quote(value)}")
