"""Run Argo CD or flotil as the processes of a hub, and give each the same orders."""

import base64
import contextlib
import http.client
import json
import os
import secrets
import socket
import subprocess
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import ClassVar

import flotil
from bench import hub
from bench.observed import bundle_ready_at
from bench.processes import Processes
from bench.relay import HOST
from bench.scale import _free_port
from bench.source_host import SourceHost, _Reply
from bench.timing import BenchError
from flotil.controller.bundle.resources import BUNDLES, RECONCILE
from flotil.controller.install import NAMESPACE, access, hub_bundle
from flotil.controller.webhooks.receiver import LABEL
from flotil.kube import CONFIG_MAPS, SECRETS, Client, Config, Resource
from flotil.manifests import Json, dig
from flotil.notify import signatures
from flotil.sandbox import Sandbox, find_program
from flotil.spec.requests import RECONCILE_ID
from flotil.util.tasks import for_each

CRDS = Path(__file__).parents[2] / "shared" / "data" / "crds" / "argo-cd"

_APPLICATIONS = Resource("argoproj.io", "v1alpha1", "Application", "applications", namespaced=True)
_APP_PROJECTS = Resource("argoproj.io", "v1alpha1", "AppProject", "appprojects", namespaced=True)
_REFRESH = "argocd.argoproj.io/refresh"


class GitHost(SourceHost):
    """Answers in the protocol that each client asks for. Argo CD's library has only the oldest."""

    _request = threading.local()

    def _answer(self, request: BaseHTTPRequestHandler) -> _Reply:
        self._request.env = {
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        }
        return super()._answer(request)

    def _git(self, *arguments: str, stdin: bytes = b"", **env: str) -> bytes:
        return super()._git(*arguments, stdin=stdin, **env | getattr(self._request, "env", {}))


@dataclass
class Site:
    sandbox: Sandbox
    folder: Path
    host: GitHost
    home: Config
    member: Config
    client: Client
    """It administers the hub."""

    async def register_member(self) -> None:
        """Both tools read this Secret."""
        authority = {"caData": base64.b64encode(self.member.ca_data or b"").decode()}
        login = json.dumps({"bearerToken": self.member.token, "tlsClientConfig": authority})
        meta = {"name": "member", "labels": {"argocd.argoproj.io/secret-type": "cluster"}}
        data = {"name": "member", "server": self.member.server, "config": login}
        await self.client.create(SECRETS, hub.HOME, {"metadata": meta, "stringData": data})

    async def create(self, resource: Resource, name: str, spec: Json) -> None:
        head = {"apiVersion": resource.api_version, "kind": resource.kind}
        body = head | {"metadata": {"name": name}, "spec": spec}
        await self.client.create(resource, hub.HOME, body, metadata_only=True)

    async def annotate(self, resource: Resource, names: Sequence[str], values: Json) -> None:
        async def annotate(name: str) -> None:
            await self.client.patch(resource, hub.HOME, name, {"metadata": {"annotations": values}})

        await for_each(names, annotate, 8)


class ArgoCD:
    name: ClassVar = "Argo CD"
    resource: ClassVar = _APPLICATIONS

    def __init__(self, site: Site) -> None:
        self._site = site

    @staticmethod
    def programs() -> tuple[Path, Path]:
        """Return Argo CD and Redis. They are downloaded if need be, which needs a network."""
        argocd = find_program("argocd-cli 3.4.*", "argocd")
        return argocd, find_program("redis-server", "redis-server")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Processes]:
        """Only addresses and folders are set. Redis keeps nothing on disk, as in its manifest."""
        await self._install()
        argocd, redis = self.programs()
        ports = {name: _free_port() for name in ("redis", "repo-server", "application-controller")}
        cache, repo, metrics = ports.values()
        uses_cache = argocd, f"--redis={HOST}:{cache}"
        commands: list[list[str | Path]] = [
            [redis, "--bind", HOST, "--port", str(cache), "--save", ""],
            [*uses_cache, f"--address={HOST}", f"--port={repo}", "--metrics-port=0"],
            [*uses_cache, f"--repo-server={HOST}:{repo}", f"--metrics-port={metrics}"],
        ]
        with contextlib.ExitStack() as stack:
            pids = []
            for (name, port), command in zip(ports.items(), commands, strict=True):
                (own := self._site.folder / name).mkdir()
                log = stack.enter_context((own / "log").open("wb"))
                env = self._environment(name, own)
                process = subprocess.Popen(command, env=env, cwd=own, stdout=log, stderr=log)
                stack.enter_context(process)
                stack.callback(process.kill)
                pids.append(process.pid)
                try:
                    await Processes(*pids).until(partial(_listens, port), f"{name} did not start")
                except BenchError as error:
                    raise BenchError(f"{error}:\n{(own / 'log').read_text()[-2000:]}") from None
            yield Processes(*pids)

    async def create(self, name: str) -> None:
        spec = {
            "project": "default",
            "source": {"repoURL": self._site.host.git_url, "targetRevision": "main", "path": name},
            "destination": {"server": self._site.member.server, "namespace": name},
            "syncPolicy": {"automated": {"prune": True, "selfHeal": True}},
        }
        await self._site.create(_APPLICATIONS, name, spec)

    async def announce_push(self, names: Sequence[str]) -> None:
        """Do what its API server, which is not run or counted, does for a push webhook."""
        await self._site.annotate(_APPLICATIONS, names, {_REFRESH: "normal"})

    async def request_each(self, names: Sequence[str]) -> None:
        await self.announce_push(names)

    @staticmethod
    def ready_at(app: Json) -> str | None:
        paths = ("sync", "status"), ("health", "status"), ("operationState", "phase")
        state = [dig(app, "status", *path) for path in paths]
        is_busy = app.get("operation") or dig(app, "metadata", "annotations", _REFRESH)
        if is_busy or state != ["Synced", "Healthy", "Succeeded"]:
            return None
        return str(app["status"]["sync"]["revision"])

    async def _install(self) -> None:
        site = self._site
        async with flotil.connect(kubeconfig=site.sandbox.kubeconfig) as cluster:
            await flotil.apply(flotil.Bundle.from_path(CRDS, name="argocd"), cluster)
        labels = {"app.kubernetes.io/part-of": "argocd"}
        settings = {"metadata": {"name": "argocd-cm", "labels": labels}}
        await site.client.create(CONFIG_MAPS, hub.HOME, settings)
        key = {"server.secretkey": secrets.token_hex()}
        secret = {"metadata": {"name": "argocd-secret", "labels": labels}, "stringData": key}
        await site.client.create(SECRETS, hub.HOME, secret)
        everything = {"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}]}
        await site.create(_APP_PROJECTS, "default", everything)
        kubeconfig = hub.kubeconfig_of({"hub": replace(site.home, namespace=hub.HOME)})
        (site.folder / "argocd.kubeconfig").write_text(kubeconfig)

    def _environment(self, name: str, own: Path) -> dict[str, str]:
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(own),
            "TMPDIR": str(own),
            "KUBECONFIG": str(self._site.folder / "argocd.kubeconfig"),
            "ARGOCD_BINARY_NAME": f"argocd-{name}",
            "ARGOCD_FAKE_IN_CLUSTER": "true",
            "ARGOCD_GPG_ENABLED": "false",  # Its keyring needs the scripts of its image.
            "ARGOCD_PLUGINSOCKFILEPATH": str(own),
            "ARGOCD_ASK_PASS_SOCK": str(own / "askpass.sock"),
            "ARGOCD_TLS_DATA_PATH": str(own),
        }


class Flotil:
    name: ClassVar = "flotil"
    resource: ClassVar = BUNDLES

    def __init__(self, site: Site) -> None:
        self._site, self._key, self._port = site, secrets.token_hex(), 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Processes]:
        site, self._port = self._site, _free_port()
        async with flotil.connect(kubeconfig=site.sandbox.kubeconfig) as cluster:
            await flotil.apply(hub_bundle(NAMESPACE, *access(NAMESPACE)), cluster)
        meta = {"name": "push", "labels": {LABEL: "true"}}
        secret = {"metadata": meta, "stringData": {signatures.KEY: self._key}}
        await site.client.create(SECRETS, hub.HOME, secret)
        flags = f"--allow-host={site.host.address}", f"--webhook-listen={HOST}:{self._port}"
        with hub.controller(site.sandbox, site.folder, *flags) as pid:
            processes = Processes(pid)
            await processes.until(partial(_listens, self._port), "the controller did not start")
            yield processes

    async def create(self, name: str) -> None:
        source = {"git": {"url": self._site.host.git_url, "branch": "main", "path": name}}
        spec = {"sources": [source], "clusters": {"selector": {}}, "namespace": name}
        await self._site.create(BUNDLES, name, spec)

    async def announce_push(self, names: Sequence[str]) -> None:
        body = json.dumps({"repository": self._site.host.git_url}).encode()
        headers = {signatures.HEADER: signatures.sign(self._key.encode(), body)}
        connection = http.client.HTTPConnection(HOST, self._port, timeout=900)
        with contextlib.closing(connection):
            connection.request("POST", f"/hooks/{hub.HOME}/push", body, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        if reply.status != HTTPStatus.ACCEPTED or str(len(names)) not in text.split():
            raise BenchError(f"the push did not refresh every Bundle: {text}")

    async def request_each(self, names: Sequence[str]) -> None:
        """Do what `flotil reconcile` does, which also reads every object from the member."""
        request = dict.fromkeys((RECONCILE, RECONCILE_ID), secrets.token_hex(6))
        await self._site.annotate(BUNDLES, names, request)

    @staticmethod
    def ready_at(bundle: Json) -> str | None:
        request = dig(bundle, "metadata", "annotations", RECONCILE_ID) or ""
        is_answered = request in (dig(bundle, "status", "reconciled") or "")
        return bundle_ready_at(bundle) if is_answered else None


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, port))
