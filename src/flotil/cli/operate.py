"""Run an action on a hub: find its subject, show it, ask, and do no more than was shown."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from flotil import hub
from flotil.cli import arguments, prompt, running
from flotil.cli.errors import UsageError
from flotil.cli.flags import ClusterFlags, ConnectionFlags, HubFlags, RemovalFlags
from flotil.cli.report import CommandReport
from flotil.kube import ApiError
from flotil.output.hub import preview_data, preview_lines, report_data, report_lines, subject_data
from flotil.sources.files import read_file
from flotil.spec import read_bundle_file
from flotil.spec.project import PROJECT_FILE, read_project_file

_T = TypeVar("_T")


class HubCommand:
    """Connects to the hub and finds the subject. Each step opens the connection again."""

    def __init__(self, report: CommandReport, flags: HubFlags) -> None:
        self._report = report
        context = arguments.single_nonempty("--hub", flags.hub, "hub")
        if context is None:
            remedy = "Add --hub with the kubeconfig context of the cluster that has the controller."
            raise UsageError(f"{report.command} acts on a hub, and none is named", remedy=remedy)
        subject, inventory_namespace = _subject_from(flags)
        connection = ConnectionFlags(
            kubeconfig=flags.kubeconfig,
            context=[context],
            as_user=flags.as_user,
            as_group=flags.as_group,
        )
        self.cluster = arguments.cluster_from(connection)
        self.subject = subject
        self.subject = self._call(hub.find, inventory_namespace=inventory_namespace)
        report.add(self.cluster.name)
        report.top_level |= subject_data(self.subject)

    def act(
        self,
        plan: Callable[..., Awaitable[hub.Preview]],
        action: Callable[..., Awaitable[hub.Report]],
        *,
        dry_run: bool,
        yes: bool = False,
        expect: str | None = None,
        check: Callable[[hub.Preview], None] = lambda _: None,
        with_clusters: bool = False,
        **keywords: Any,
    ) -> None:
        """`check` may refuse a preview that nobody is asked about."""
        report, preview = self._report, self._call(plan)
        report.top_level |= preview_data(preview)
        asks = preview.needs_consent and not (yes or dry_run)
        if preview.refusal and not dry_run:
            raise preview.refusal
        (report.err.print if asks else report.print)(preview_lines(preview))
        if dry_run:
            if preview.refusal:
                report.warn(f"the hub would refuse it: {preview.refusal.message}")
            if preview.needs_consent and not report.json:
                report.out.say(f"To do exactly this, add --expect {preview.digest}", "dim")
            return
        if asks:
            prompt.require_terminal(report)
            prompt.confirm(report, f"Go ahead on {self.cluster.name}?")
        elif expect is None:
            check(preview)
        digest = preview.digest if expect is None else arguments.parse_digest(expect)
        self.finish(action, expect=digest, with_clusters=with_clusters, **keywords)

    def finish(
        self, call: Callable[..., Awaitable[hub.Report]], *, with_clusters: bool, **keywords: Any
    ) -> None:
        report = self._report
        try:
            result = self._call(call, on_progress=self.on_progress, **keywords)
        except hub.NotReadyError as error:
            report.top_level |= report_data(error.report)
            raise
        report.top_level |= report_data(result)
        report.print(
            report_lines(result, with_clusters=with_clusters and keywords.get("wait", True))
        )
        for warning in result.warnings:
            report.warn(warning)

    def on_progress(self, text: str) -> None:
        self._report.err.say(f"Waiting: {text}", "dim")

    def _call(self, function: Callable[..., Awaitable[_T]], **keywords: Any) -> _T:
        work = partial(function, self.subject, self.cluster, **keywords)
        notice = f"{self.cluster.name}: still waiting..."
        return running.run_connected(self._report, self.cluster, work, None, notice)


def rollback_on_hub(
    report: CommandReport,
    removal: RemovalFlags,
    clusters: ClusterFlags,
    *,
    to: int | None,
    message: str | None,
    timeout: str | None,
    no_wait: bool = False,
    expect: str | None = None,
    refused: Mapping[str, object],
) -> bool:
    """Ask the hub's controller to roll back. Return False if that does not drive the bundle."""
    if removal.take_over:
        return False
    flags = HubFlags(
        name=removal.name,
        bundle_file=removal.bundle_file,
        project=removal.project,
        namespace=removal.namespace,
        hub=clusters.hub,
        hub_namespace=clusters.hub_namespace,
        kubeconfig=clusters.kubeconfig,
        as_user=clusters.as_user,
        as_group=clusters.as_group,
    )
    try:
        command = HubCommand(report, flags)
    except hub.SubjectNotFoundError:
        return False
    except ApiError as error:
        if error.status != 403:
            raise
        report.warn(f"cannot tell whether the hub's controller drives it: {error.message}")
        return False
    others = {
        "--context": clusters.context,
        "--fleet": clusters.fleet,
        "--max-parallel": removal.max_parallel,
    }
    if given := [k for k, v in {**others, **refused}.items() if v is not None and v is not False]:
        raise UsageError(
            f"{given[0]} does not apply to {command.subject}, which the controller rolls back",
            remedy="Leave it out. The Bundle's spec decides, and a mass delete awaits approval.",
        )
    options: dict[str, Any] = {"to": to, "only": removal.only or None, "message": message or ""}
    command.act(
        partial(hub.plan_rollback, **options),
        partial(hub.rollback, **options),
        dry_run=removal.dry_run,
        yes=removal.yes,
        expect=expect,
        with_clusters=True,
        wait=not no_wait,
        timeout=arguments.parse_timeout(timeout or "10m"),
    )
    return True


def _subject_from(flags: HubFlags) -> tuple[hub.Subject, str]:
    """Return the subject, and the namespace of -n."""
    name = arguments.single_nonempty("--name", flags.name, "bundle")
    file = arguments.single_nonempty("-b", flags.bundle_file, "Bundle file")
    project = arguments.single_nonempty("-p", flags.project, "project")
    arguments.refuse_empty("-n", other := arguments.namespace_from(flags.namespace))
    namespace = arguments.single_nonempty("--hub-namespace", flags.hub_namespace, "namespace")
    arguments.refuse_together({"-p": project, "--name": name})
    arguments.refuse_together({"-p": project, "-b": file})
    if project:
        arguments.refuse_together({"-n": other, "--hub-namespace": namespace})
        path = Path(project, PROJECT_FILE) if Path(project).is_dir() else Path(project)
        if not (path.is_file() or os.sep in project or project.endswith((".yaml", ".yml"))):
            return hub.Subject.project(project, namespace or other or ""), ""
        meta = read_project_file(read_file(path, str(path)), str(path)).value.metadata
        return hub.Subject.project(meta.name, namespace or other or meta.namespace or ""), ""
    if file:
        own = read_bundle_file(read_file(Path(file), file), file).metadata
        name, namespace = name or own.name, namespace or own.namespace
    if name is None:
        raise UsageError("no bundle is named", remedy="Add --name NAME, or a project with -p.")
    return hub.Subject.bundle(name, namespace or ""), other or ""
