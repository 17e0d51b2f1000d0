"""How long a push to a real Gitea takes to reach a member, and to get its commit status.

A Project follows the repository and polls it once a day, so only the webhook can explain a change.
The clock runs from before `git push` starts until a watch on the member shows the new value.
"""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import flotil
from bench import hub, report
from bench.cluster import Cluster
from bench.gitea import Gitea, running_gitea
from bench.options import parser_for
from bench.timing import BenchError
from flotil.controller.install import NAMESPACE, access, hub_bundle
from flotil.controller.project.resources import PROJECTS
from flotil.controller.webhooks.receiver import LABEL
from flotil.kube import CONFIG_MAPS, SECRETS, Client, Config, Listing, load_config
from flotil.manifests import Json, dig
from flotil.sandbox import Sandbox, running

LIMIT = 5.0

_PUSHES_A_REPEAT = 3
_PAUSE = 2.0  # A source is polled at most once a second.


def main(arguments: Sequence[str]) -> bool:
    options = parser_for("push", __doc__).parse_args(arguments)
    load, key = os.getloadavg()[0], secrets.token_hex()
    with (
        tempfile.TemporaryDirectory(prefix="flotil-bench-") as temporary,
        running(2, progress=True) as sandbox,
        running_gitea() as gitea,
    ):
        folder, member = Path(temporary), load_config(sandbox.kubeconfig, sandbox.contexts[1])
        first = gitea.commit(_files(0))
        gitea.push()
        asyncio.run(_set_up(sandbox, member, gitea, key))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        with hub.controller(
            sandbox, folder, "--allow-host", gitea.host, "--webhook-listen", address
        ):
            _await_success(gitea, first)
            gitea.add_webhook(f"http://{address}/hooks/{hub.HOME}/push", key)
            count = options.repeats * _PUSHES_A_REPEAT
            times = [_time_one(gitea, member, number + 1) for number in range(count)]
        versions = Cluster(sandbox, folder).versions() | {"Gitea": gitea.api("version")["version"]}
    pushed, reached, marked = zip(*times, strict=True)
    met = bool(max(reached) < LIMIT)
    rows = [["From the start of `git push` until", "Median (s)", "Worst (s)", "Limit (s)"]]
    for name, seconds, limit in (
        ("it returns", pushed, ""),
        ("the member has the change", reached, f"{LIMIT:g}, {'met' if met else 'MISSED'}"),
        ("the commit has the status success", marked, ""),
    ):
        rows.append([name, f"{median(seconds):.2f}", f"{max(seconds):.2f}", limit])
    print(report.grid(rows), "", f"- Pushes: {count}", report.machine(versions, load), sep="\n")
    return met


def _files(version: int) -> dict[str, str]:
    documents = {
        "flotil.yaml": _resource("Project", bundles=["bundle.yaml"]),
        "bundle.yaml": _resource("Bundle", sources=[{"path": "app"}], interval="24h"),
        "app/settings.yaml": {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "settings"},
            "data": {"version": str(version)},
        },
    }
    return {name: json.dumps(document) for name, document in documents.items()}


def _resource(kind: str, **spec: object) -> Json:
    head = {"apiVersion": PROJECTS.api_version, "kind": kind}
    return {**head, "metadata": {"name": "bench"}, "spec": spec}


async def _set_up(sandbox: Sandbox, member: Config, gitea: Gitea, key: str) -> None:
    statuses = {"secretRef": {"name": "gitea"}, "commitStatus": {"provider": "gitea"}}
    source = {"git": {"url": gitea.repository, "branch": "main"}}
    project = _resource("Project", source=source, interval="24h", notify=[statuses])
    async with flotil.connect(kubeconfig=sandbox.kubeconfig) as cluster:
        await flotil.apply(hub_bundle(NAMESPACE, *access(NAMESPACE)), cluster)
        for secret in (
            hub._registration("member", member),
            {"metadata": {"name": "gitea"}, "stringData": {"url": gitea.url, "token": gitea.token}},
            {"metadata": {"name": "push", "labels": {LABEL: "true"}}, "stringData": {"key": key}},
        ):
            await cluster._client.create(SECRETS, hub.HOME, secret)
        await cluster._client.create(PROJECTS, hub.HOME, project)


def _time_one(gitea: Gitea, member: Config, version: int) -> tuple[float, float, float]:
    sleep(_PAUSE)
    commit = gitea.commit(_files(version))
    try:
        started, pushed, reached = asyncio.run(_push(gitea, member, version))
    except TimeoutError:
        raise BenchError("the push did not reach the member") from None
    _await_success(gitea, commit)
    return pushed - started, reached - started, perf_counter() - started


async def _push(gitea: Gitea, member: Config, version: int) -> tuple[float, float, float]:
    def push() -> tuple[float, float]:
        started = perf_counter()
        gitea.push()
        return started, perf_counter()

    async with asyncio.timeout(120), Client(member) as client:
        news = client.watch(CONFIG_MAPS, hub.HOME, fields="metadata.name=settings")
        async with contextlib.aclosing(news):
            await anext(news)
            pushing = asyncio.create_task(asyncio.to_thread(push))
            async for item in news:
                if not isinstance(item, Listing) and dig(item.object, "data", "version") == str(
                    version
                ):
                    break
        reached = perf_counter()
        return *await pushing, reached


def _await_success(gitea: Gitea, commit: str) -> None:
    deadline = perf_counter() + 180
    while not any(each["status"] == "success" for each in gitea.statuses(commit)):
        if perf_counter() > deadline:
            raise BenchError(f"commit {commit} did not get the status success")
        sleep(0.1)
