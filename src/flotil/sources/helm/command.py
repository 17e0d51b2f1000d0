"""Run `helm template`, isolated from the user's settings, plugins and kubeconfig.

Values are passed through a pipe, since they may be secret. Only the chart is written to disk.
"""

import json
import os
import re
import shutil
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from flotil.errors import InputError
from flotil.sources import programs
from flotil.sources.concurrency import run_in_thread
from flotil.sources.helm.capabilities import Capabilities
from flotil.sources.helm.chart import Chart
from flotil.sources.helm.features import TemplateFeature
from flotil.sources.session import SourceContext
from flotil.util.slots import slot

if TYPE_CHECKING:
    from flotil.sources.helm.api_proxy import ApiProxy

MAX_PROCESSES = programs.AT_ONCE
_OLDEST = (3, 17)
_API_VERSION = re.compile(r"[-./\w]+")


@dataclass(frozen=True, kw_only=True)
class HelmInput:
    """Everything that a render depends on, except for the objects in the cluster."""

    chart: Chart
    release: str
    namespace: str
    values: bytes = field(repr=False)
    revision: int = 1
    upgrade: bool = False
    skip_crds: bool = False
    skip_schema: bool = False
    tests: bool = False
    capabilities: Capabilities = field(default_factory=Capabilities)
    features: TemplateFeature
    secrets: frozenset[str] = field(repr=False)
    public_words: str = field(repr=False)
    """Helm's errors may repeat these words, even if there are secrets among the values."""

    def upgrading(self) -> Self:
        return replace(self, upgrade=True)


async def template(
    given: HelmInput, context: SourceContext, server: "ApiProxy | None" = None
) -> programs.ProgramResult:
    chart = given.chart
    key = "helm pack", chart, given.revision
    package = await context.once(key, lambda: _write(_at_revision(chart, given.revision), context))
    options = [f"--namespace={given.namespace}", "--values=-"]
    if not given.skip_crds:
        options.append("--include-crds")
    if given.skip_schema:
        options.append("--skip-schema-validation")
    if given.upgrade:
        options.append("--is-upgrade")
    if server:
        # Without a server, Helm adds every API that it was built with to the capabilities.
        is_helm_3 = (await helm_version(chart.label, context)).startswith("v3.")
        options += ["--dry-run=server", "--take-ownership", "--disable-openapi-validation"]
        options += ["--qps=1000", *(["--validate"] if is_helm_3 else [])]
    else:
        apis = filter(_API_VERSION.fullmatch, sorted(given.capabilities.api_versions))
        options += [f"--api-versions={api}" for api in apis]
    async with (
        slot("render", context.tenant, MAX_PROCESSES) as give_up_slot,
        AsyncExitStack() as stack,
    ):
        home = context.workspace.scratch()
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        if server:  # While it waits for a slow cluster, it holds no slot.
            kubeconfig = await stack.enter_async_context(server.serving(give_up_slot))
            (home / "kubeconfig").touch(0o600)
            (home / "kubeconfig").write_text(json.dumps(kubeconfig))
        return await programs.run(
            ["helm", "template", *options, "--", given.release, str(package)],
            name=chart.label,
            env=_environment(home, context),
            stdin=given.values,
        )


def _at_revision(chart: Chart, revision: int) -> Chart:
    """Add a template that sets the revision, since `helm template` has no option for it.

    All templates share one `.Release`, and Helm runs the one with the deepest path first.
    """
    if revision == 1:
        return chart
    folders = "z/" * max(path.count("/") for path in chart.files)
    code = b'{{ $_ := set .Release "Revision" %d }}' % revision
    return replace(chart, files={**chart.files, f"templates/{folders}revision.yaml": code})


async def _write(chart: Chart, context: SourceContext) -> Path:
    path = context.workspace.scratch() / "chart.tgz"
    await run_in_thread(lambda: path.write_bytes(chart.pack()))
    return path


def _environment(home: Path, context: SourceContext) -> dict[str, str]:
    """HOME is kept, because `helm` may be a version manager's shim."""
    kept = {
        key: value
        for key, value in context.environment().items()
        if not key.startswith(("HELM_", "KUBERNETES_"))
    }
    folders = ("HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME")
    return {
        **kept,
        **dict.fromkeys(folders, str(home)),
        "KUBECONFIG": str(home / "kubeconfig"),
        # client-go goes on without a cache that it cannot write, which saves a file for each API.
        "KUBECACHEDIR": os.devnull,
        "HELM_NO_PLUGINS": "1",
    }


async def helm_version(name: str, context: SourceContext) -> str:
    async def ask(last: str | None) -> str:
        return last or await _read_version(name, context)

    async def read() -> str:
        # A hub has a loader for each Bundle at each commit, and its Helm does not change.
        key = context.tenant, "helm version", os.environ.get("PATH")
        return await context.access.shared.in_memory.get(key, ask)

    return await context.once("helm version", read)


async def _read_version(name: str, context: SourceContext) -> str:
    env = _environment(context.workspace.scratch(), context)
    done = await programs.run(["helm", "version", "--short"], name=name, env=env)
    found = re.search(rb"v(\d+)\.(\d+)[!-~]*", done.stdout)
    if not found or (int(found[1]), int(found[2])) < _OLDEST:
        raise InputError(
            f"{name}: flotil needs Helm {_OLDEST[0]}.{_OLDEST[1]} or later",
            remedy="Check what `helm version` prints, and install a newer one.",
        )
    return found[0].decode()
