"""Call the library on one cluster, and add the outcome to the command's report."""

import asyncio
import importlib
import itertools
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias, TypeVar

from flotil.cli import signals
from flotil.cli.progress import ClusterProgressPrinter, ProgressPrinter
from flotil.cli.report import CommandReport
from flotil.engine import BundleSummary, Cluster, Event, Plan, Result, RunError, list_bundles
from flotil.errors import ClusterError
from flotil.kube import ApiError
from flotil.output.documents import plan_data, result_data
from flotil.output.errors import warning_line
from flotil.output.markdown import DiffBlock
from flotil.output.plan import approval_lines, plan_lines
from flotil.output.result import export_lines, result_lines
from flotil.output.rollback import rollback_lines

_T = TypeVar("_T")
_SLOW_AFTER = 5.0

OnEvent: TypeAlias = Callable[[Event], None]


def run_connected(
    report: CommandReport,
    connection: AbstractAsyncContextManager[object],
    work: Callable[[], Awaitable[_T]],
    progress: ProgressPrinter | None,
    slow_notice: str,
) -> _T:
    """Run `work` with a cluster or a fleet open. If it stays silent, print `slow_notice`."""

    def report_slowness() -> None:
        if not (progress and progress.has_begun):
            report.err.say(slow_notice, "dim")

    async def connected() -> _T:
        asyncio.get_running_loop().call_later(_SLOW_AFTER, report_slowness)
        async with connection:
            return await work()

    _import_aiohttp()
    return signals.run(connected, progress.on_stop if progress else lambda: None)


def _import_aiohttp() -> None:
    """Import aiohttp without letting it load the system's certificates, which takes up to 0.1 s.

    They only go into its default TLS contexts, and every request of ours brings its own.
    """
    before = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        importlib.import_module("aiohttp")
    finally:
        if before is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = before


def on_cluster(
    report: CommandReport,
    cluster: Cluster,
    work: Callable[[], Awaitable[_T]],
    progress: ProgressPrinter | None = None,
) -> _T | None:
    """Return what `work` returns. If the cluster fails, report that and return None."""
    report.add(cluster.name)
    notice = f"{cluster.name}: still reading the cluster..."
    try:
        return run_connected(report, cluster, work, progress, notice)
    except ClusterError as error:
        if not error.message.startswith(f"{cluster.name}: "):
            error.message = f"{cluster.name}: {error.message}"
        report.fail(error, cluster.name)
        return None


def execute(
    report: CommandReport, cluster: Cluster, verb: Callable[[OnEvent], Awaitable[Result]]
) -> Result | None:
    """Run a verb that writes, and show its progress. A run that failed has a result too."""
    progress = ClusterProgressPrinter(report)
    result: Result | None = None

    async def work() -> None:
        nonlocal result
        try:
            result = await verb(progress.on_event)
        except RunError as error:
            result = error.result
        finally:
            progress.close()

    try:
        on_cluster(report, cluster, work, progress)
    except KeyboardInterrupt:
        report.record(cluster.name, progress.errors)
        raise
    if result is not None:
        unseen = [text for text in result.warnings if text not in progress.warnings]
        report.record(cluster.name, result.errors, unseen)
    return result


async def find_bundles(
    cluster: Cluster, namespace: str | None, timeout: float, warnings: list[tuple[str, str | None]]
) -> tuple[list[BundleSummary], str | None]:
    """Return the bundles, and the namespace that was searched, which is None for all."""
    try:
        return await list_bundles(cluster, namespace=namespace, timeout=timeout), namespace
    except ApiError as error:
        if namespace is not None or error.status != 403:
            raise
    own = cluster.namespace
    message = f"you may not list all namespaces, so this is only {own}; choose another with -n"
    warnings.append((message, cluster.name))
    return await list_bundles(cluster, namespace=own, timeout=timeout), own


def show_plan(report: CommandReport, plan: Plan, *, full: bool = False) -> None:
    """Print a plan. Its warnings come last, so that a long plan cannot scroll them away."""
    if report.markdown:
        *lines, summary = plan_lines(plan, full=full)
        body = lines if lines and lines[-1].text else lines[:-1]
        block = DiffBlock(None, [*body, *approval_lines(plan)])
        report.diff = summary.text, [block]
    else:
        report.add(
            plan.cluster,
            lambda: {**plan_data(plan), "approval": plan.approval or None},
            itertools.chain(approval_lines(plan), plan_lines(plan, full=full)),
        )
    report.record(plan.cluster, plan.errors, plan.warnings)


def show_digest(report: CommandReport, digest: str, *, has_changes: bool) -> None:
    if report.json or (report.markdown and has_changes):
        report.top_level["digest"] = digest
    elif has_changes:
        report.out.say(f"To apply exactly this plan, add --expect {digest}", "dim")


def show_result(report: CommandReport, result: Result | None) -> None:
    if result is None:
        return
    lines = itertools.chain(result_lines(result), export_lines(result.masked_exports))
    report.add(result.cluster, lambda: result_data(result), lines)
    if result.rollback:
        report.print(rollback_lines({result.cluster: result.rollback}))
    # The warnings are repeated, since the previous tool may still delete what was adopted.
    if result.stats.adopted and result.warnings:
        report.err.say("Objects were adopted, so mind this run's warnings:", "bold")
        report.err.print(map(warning_line, result.warnings))
