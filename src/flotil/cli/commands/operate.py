"""The commands that operate a hub: `approve`, `suspend`, `resume`, `reconcile` and `wait`."""

from functools import partial
from typing import Annotated, Any

import typer

from flotil.cli import flags
from flotil.cli.flags import Values, option
from flotil.cli.report import open_report

_Clusters = Annotated[Values, option("--cluster NAME", "Act only on this cluster (repeatable).")]
_NoWait = Annotated[bool, option("--no-wait", "Only store the request on the hub.")]
_Timeout = Annotated[str, option("--timeout DURATION", "Wait this long for the controller.")]
_Expect = Annotated[
    str | None, option("--expect DIGEST", "Act only if --dry-run would still print this digest.")
]


def approve(
    ctx: typer.Context,
    *,
    tokens: Annotated[
        Values,
        typer.Argument(metavar="[TOKEN]...", help="Give only the approvals of these tokens."),
    ] = None,
    stage: Annotated[Values, option("--stage NAME", "Approve only this stage.")] = None,
    where: flags.HubFlags,
    yes: flags.Yes = False,
    dry_run: flags.DryRun = False,
    expect: _Expect = None,
    no_wait: _NoWait = False,
    timeout: _Timeout = "2m",
    output: flags.Output = "text",
) -> None:
    """Approve a stage or a deletion that a hub waits for.

    It shows the controller's plan for each cluster, and asks first. It needs the right to create
    Approvals, but no right to edit the Bundle or to reach its clusters.
    """
    from flotil import hub
    from flotil.cli import arguments
    from flotil.cli.operate import HubCommand
    from flotil.hub.approval import refuse_unseen_deletion

    report, seconds = open_report(ctx, output), arguments.parse_timeout(timeout)
    chosen = arguments.single_nonempty("--stage", stage, "stage")
    arguments.refuse_empty("TOKEN", *tokens or ())
    arguments.refuse_together({"TOKEN": tokens, "--stage": chosen})
    options: dict[str, Any] = {"tokens": tokens or None, "stage": chosen}
    command = HubCommand(report, where)

    def check(preview: hub.Preview) -> None:
        if not tokens:
            refuse_unseen_deletion(command.cluster.name, preview.approvals)

    command.act(
        partial(hub.plan_approve, **options, on_progress=command.on_progress),
        partial(hub.approve, **options),
        dry_run=dry_run,
        yes=yes,
        expect=expect,
        check=check,
        wait=not no_wait,
        timeout=seconds,
    )


def suspend(
    ctx: typer.Context,
    *,
    reason: Annotated[str, option("--reason TEXT", "Say why, for whoever sees the status.")] = "",
    cluster: _Clusters = None,
    where: flags.HubFlags,
    dry_run: flags.DryRun = False,
    no_wait: _NoWait = False,
    timeout: _Timeout = "2m",
    output: flags.Output = "text",
) -> None:
    """Stop a hub from changing a bundle or a project.

    Runs in progress are cancelled, and nothing is applied, repaired or deleted until `flotil
    resume`. No commit, and no apply of the Bundle's file, ends the suspension.
    """
    from flotil import hub
    from flotil.cli import arguments
    from flotil.cli.operate import HubCommand

    report, seconds = open_report(ctx, output), arguments.parse_timeout(timeout)
    arguments.refuse_empty("--cluster", *cluster or ())
    options: dict[str, Any] = {"clusters": cluster or None, "reason": reason}
    HubCommand(report, where).act(
        partial(hub.plan_suspend, **options),
        partial(hub.suspend, **options),
        dry_run=dry_run,
        wait=not no_wait,
        timeout=seconds,
    )


def resume(
    ctx: typer.Context,
    *,
    cluster: _Clusters = None,
    where: flags.HubFlags,
    yes: Annotated[bool, option("--yes -y", "End a rollback's hold without asking.")] = False,
    dry_run: flags.DryRun = False,
    expect: _Expect = None,
    no_wait: _NoWait = False,
    timeout: _Timeout = "2m",
    output: flags.Output = "text",
) -> None:
    """End a suspension on a hub, or the hold after a rollback.

    If there are both, it ends only the suspension. It asks before it ends a hold, since the
    revision that was rolled back then rolls out again.
    """
    from flotil import hub
    from flotil.cli import arguments
    from flotil.cli.operate import HubCommand

    report, seconds = open_report(ctx, output), arguments.parse_timeout(timeout)
    arguments.refuse_empty("--cluster", *cluster or ())
    HubCommand(report, where).act(
        partial(hub.plan_resume, clusters=cluster or None),
        partial(hub.resume, clusters=cluster or None),
        dry_run=dry_run,
        yes=yes,
        expect=expect,
        wait=not no_wait,
        timeout=seconds,
    )


def reconcile(
    ctx: typer.Context,
    *,
    where: flags.HubFlags,
    dry_run: flags.DryRun = False,
    no_wait: _NoWait = False,
    timeout: _Timeout = "10m",
    output: flags.Output = "text",
) -> None:
    """Have a hub poll the sources and compare the clusters now.

    It waits for the result of this request, as far as the next soak or approval.
    """
    from flotil import hub
    from flotil.cli import arguments
    from flotil.cli.operate import HubCommand

    report, seconds = open_report(ctx, output), arguments.parse_timeout(timeout)
    HubCommand(report, where).act(
        hub.plan_reconcile,
        hub.reconcile,
        dry_run=dry_run,
        with_clusters=True,
        wait=not no_wait,
        timeout=seconds,
    )


def wait(
    ctx: typer.Context,
    *,
    commit: Annotated[
        Values,
        option("--commit ID", "Wait for this commit, or a later one that the local clone knows."),
    ] = None,
    keep_waiting: Annotated[
        bool, option("--keep-waiting", "Go on waiting after a failure, a rollback or a suspension.")
    ] = False,
    where: flags.HubFlags,
    timeout: _Timeout = "10m",
    output: flags.Output = "text",
) -> None:
    """Wait until a bundle or a project on a hub is ready.

    It waits through soaks and approvals, and fails at once on a failure, a rollback or a
    suspension. It only reads.
    """
    from flotil import hub
    from flotil.cli import arguments
    from flotil.cli.operate import HubCommand

    report, seconds = open_report(ctx, output), arguments.parse_timeout(timeout)
    wanted = arguments.single_nonempty("--commit", commit, "commit")
    HubCommand(report, where).finish(
        hub.wait,
        with_clusters=True,
        commit=wanted,
        repository=".",
        keep_waiting=keep_waiting,
        timeout=seconds,
    )
