"""The real Argo CD for one of the sandbox's clusters, as processes and not as Pods.

Its Deployment and StatefulSet exist, so that they can be patched and scaled, but run nothing.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from flotil.kube import Resource, load_config
from flotil.lifecycle.plugin.manifests import NAME, SHARED_VOLUMES
from flotil.manifests import dig
from flotil.sandbox.control_plane import _reserve_port
from tests.argocd.isolate import programs
from tests.lifecycle import capi
from tests.support import objects as o
from tests.support import servers
from tests.support.harness import eventually

NAMESPACE = "argocd"
IN_CLUSTER = "https://kubernetes.default.svc"
CONTROLLER = "application-controller"
SETS = "applicationset-controller"
PATIENCE = 600
"""The limit on every wait, in seconds, which suits a machine that is badly overloaded."""

_ARGO = "argoproj.io/v1alpha1"
_PODS = Resource("", "v1", "Pod", "pods", namespaced=True)
_RUNNING = "flotil.test/running"


def argo(kind, name, **spec):
    return o.with_meta(o.obj(_ARGO, kind, name, spec=spec), namespace=NAMESPACE)


def application_set_crd():
    crd = capi.simple_crd("argoproj.io", "ApplicationSet")
    crd["spec"]["versions"][0]["name"] = "v1alpha1"
    return crd


def _workload(kind, name, volumes=(), **meta):
    labels = {"app.kubernetes.io/name": name}
    pod = {"containers": [{"name": name, "image": "argocd"}], "terminationGracePeriodSeconds": 0}
    pod["volumes"] = [{"name": each, "emptyDir": {}} for each in volumes]
    template = {"metadata": {"labels": labels, **meta}, "spec": pod}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    return o.obj("apps/v1", kind, name, spec=spec)


def repo_server():
    return _workload("Deployment", "argocd-repo-server", SHARED_VOLUMES)


def _installation():
    def part(kind, name, **fields):
        labels = {"app.kubernetes.io/part-of": "argocd"}
        return o.with_meta(o.obj("v1", kind, name, **fields), labels=labels)

    rbac = "rbac.authorization.k8s.io"
    admin = o.obj(f"{rbac}/v1", "ClusterRoleBinding", "argocd")
    admin["roleRef"] = {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"}
    admin["subjects"] = [{"kind": "ServiceAccount", "name": "argocd", "namespace": NAMESPACE}]
    everything = {
        "sourceRepos": ["*"],
        "destinations": [{"server": "*", "namespace": "*"}],
        "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
    }
    return [
        o.namespace(NAMESPACE),
        part("ServiceAccount", "argocd"),
        admin,
        part("ConfigMap", "argocd-cm", data={"admin.enabled": "false"}),
        part("ConfigMap", "argocd-rbac-cm"),
        part("Secret", "argocd-secret", stringData={"server.secretkey": "not-secret"}),
        argo("AppProject", "default", **everything),
        repo_server(),
        _workload("StatefulSet", f"argocd-{CONTROLLER}", finalizers=[_RUNNING]),
        _workload("Deployment", f"argocd-{SETS}", finalizers=[_RUNNING]),
    ]


class ArgoCD:
    """`site` administers Argo CD's namespace. Each test gives it a connection of its own."""

    def __init__(self, sandbox, context, folder):
        self.sandbox, self.context, self.folder, self.site = sandbox, context, folder, None
        self._processes, self._programs = {}, programs()
        self._ports = {name: _reserve_port() for name in ("redis", "repo-server", "server")}
        for name in ("plugins", "config", "tls", "bin"):
            (folder / name).mkdir(parents=True)
        (folder / "tls" / "127.0.0.1").write_bytes(servers.certificates().authority)
        for name, path in {
            **self._programs,
            "flotil": Path(sys.executable).parent / "flotil",
        }.items():
            (folder / "bin" / name).symlink_to(path)
        self._write_kubeconfig("admin", load_config(sandbox.kubeconfig, context).token, "default")

    def address(self, name):
        return f"127.0.0.1:{self._ports[name][1]}"

    async def install(self):
        """Install Argo CD, and then the plugin as its guide says."""
        await capi.install_crds(self.site, [*capi.real_crds(), application_set_crd()])
        await self.site.add(*_installation())
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/argocd/token"
        issued = await self.site.client.request(
            "POST", path, body={"spec": {"expirationSeconds": 86400}}
        )
        self._write_kubeconfig("argocd", issued["status"]["token"], NAMESPACE)
        await self.start("redis")
        await self.start("repo-server")
        await self.run("flotil argocd-plugin install --image flotil:test --timeout 10m")
        await self._mount_plugin()
        await self.start("cmp-server")
        await self.start(CONTROLLER)

    async def _mount_plugin(self):
        """What the kubelet would do for the sidecar's ConfigMap and token."""
        config = await self.site.get(o.config_map(NAME))
        (self.folder / "config" / "plugin.yaml").write_text(config["data"]["plugin.yaml"])

        async def token():
            return dig(await self.site.get(o.obj("v1", "Secret", NAME)), "data", "token")

        self._write_kubeconfig(
            "plugin", base64.b64decode(await self.until(token)).decode(), NAMESPACE
        )

    def _write_kubeconfig(self, name, token, namespace):
        config = load_config(self.sandbox.kubeconfig, self.context)
        authority = base64.b64encode(config.ca_data).decode()
        cluster = {"server": config.server, "certificate-authority-data": authority}
        context = {"cluster": "it", "user": "it", "namespace": namespace}
        text = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self.context,
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": self.context, "context": context}],
        }
        (self.folder / f"{name}.kubeconfig").write_text(json.dumps(text))

    def _environment(self, user, home):
        (home := self.folder / home).mkdir(exist_ok=True)
        return {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "HOME": str(home),
            "TMPDIR": str(home),
            "GOGC": "300",
            "KUBECONFIG": str(self.folder / f"{user}.kubeconfig"),
            "ARGOCD_FAKE_IN_CLUSTER": "true",
            "ARGOCD_GPG_ENABLED": "false",
            "ARGOCD_EXEC_TIMEOUT": f"{PATIENCE}s",
            "ARGOCD_PLUGINSOCKFILEPATH": str(self.folder / "plugins"),
            "ARGOCD_ASK_PASS_SOCK": str(self.folder / "askpass.sock"),
            "ARGOCD_TLS_DATA_PATH": str(self.folder / "tls"),
            "ARGOCD_GIT_REQUEST_TIMEOUT": f"{PATIENCE}s",
        }

    def _command(self, name):
        port = self._ports[name][1] if name in self._ports else 0
        if name == "redis":
            return ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        redis, repo = f"--redis={self.address('redis')}", self.address("repo-server")
        client = f"--repo-server-plaintext --repo-server-timeout-seconds={PATIENCE}"
        serves = f"--address=127.0.0.1 --port={port} --metrics-port=0 {redis}"
        arguments = {
            "repo-server": f"{serves} --disable-tls",
            "server": f"{serves} --repo-server={repo} {client} --insecure --disable-auth",
            # After any passing failure, an Application is looked at again within 20 s.
            CONTROLLER: f"{redis} --repo-server={repo} {client} --metrics-port=0 "
            "--app-resync=20 --app-resync-jitter=0 --repo-error-grace-period-seconds=0",
            SETS: f"--argocd-repo-server={repo} {client} "
            "--metrics-addr=0 --probe-addr=0 --webhook-addr=127.0.0.1:0",
        }.get(name, "").split()
        config = [f"--config-dir-path={self.folder / 'config'}"] if name == "cmp-server" else []
        return ["argocd", *arguments, *config]

    async def start(self, name):
        if name in self._processes:
            return
        user = {"cmp-server": "plugin", "repo-server": "nobody"}.get(name, "argocd")
        env = self._environment(user, name) | {"ARGOCD_BINARY_NAME": f"argocd-{name}"}
        with self.log(name).open("ab") as log:
            self._processes[name] = subprocess.Popen(
                self._command(name), env=env, cwd=env["HOME"], stdout=log, stderr=log
            )

        def listens():
            if name == "cmp-server":
                return any((self.folder / "plugins").iterdir())
            with socket.socket() as probe:
                return name not in self._ports or not probe.connect_ex(
                    ("127.0.0.1", self._ports[name][1])
                )

        await self.until(listens)

    def stop(self, *names):
        for name in names or list(self._processes):
            if process := self._processes.pop(name, None):
                process.kill()
                process.wait()

    def mark(self):
        """The place in the cluster's audit log after its last whole line."""
        return self.sandbox.audit_log(self.context).read_bytes().rfind(b"\n") + 1

    def log(self, name):
        return self.folder / f"{name}.log"

    async def until(self, check):
        """As `eventually`, but a program that has ended is an error at once."""

        async def checked():
            for name, process in self._processes.items():
                assert process.poll() is None, self.log(name).read_text()[-3000:]
            found = check()
            return await found if asyncio.iscoroutine(found) else found

        return await eventually(checked, PATIENCE)

    @contextlib.asynccontextmanager
    async def following_its_pod(self):
        """Run each controller that runs now only while its Pod exists, as a kubelet would."""
        names = [name for name in (CONTROLLER, SETS) if self.is_running(name)]

        async def follow():
            for name in itertools.cycle(names):
                labels = f"app.kubernetes.io/name=argocd-{name}"
                for pod in (await self.site.client.list(_PODS, NAMESPACE, labels=labels)).items:
                    if "deletionTimestamp" in pod["metadata"]:
                        self.stop(name)
                        await self.site.patch(pod, {"metadata": {"finalizers": None}})
                    else:
                        await self.start(name)
                await asyncio.sleep(0.3)

        task = asyncio.create_task(follow())
        try:
            yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    @contextlib.asynccontextmanager
    async def with_sets(self):
        """Run the ApplicationSet controller."""
        await self.start(SETS)
        try:
            yield
        finally:
            self.stop(SETS)

    @contextlib.asynccontextmanager
    async def configured(self, data):
        """Add settings to argocd-cm. The controller is started anew, so that it has read them."""

        async def change(to):
            if data:
                self.stop(CONTROLLER)
                await self.site.patch(o.config_map("argocd-cm"), {"data": to})
                await self.start(CONTROLLER)

        await change(data)
        try:
            yield
        finally:
            await change(dict.fromkeys(data))

    def is_running(self, name):
        return name in self._processes

    async def run(self, script, folder=None, *, status=0):
        """Run shell commands as the administrator, and give their output."""
        env = self._environment("admin", "admin")
        env["ARGOCD_OPTS"] = f"--server {self.address('server')} --plaintext"
        done = await asyncio.to_thread(
            subprocess.run,
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=folder or env["HOME"],
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=2 * PATIENCE,
        )
        assert done.returncode == status, f"{script}\n{done.stdout}"
        return done.stdout

    async def application(self, name, check):
        """The Application, once `check` accepts its status."""
        last = []

        async def found():
            last[:] = [await self.site.get(argo("Application", name))]
            return last[0] and check(last[0].get("status", {})) and last[0]

        try:
            return await self.until(found)
        except TimeoutError:
            raise AssertionError(f"Application {name} stayed as it was: {last}") from None

    async def synced(self, name):
        def is_synced(status):
            phase = dig(status, "operationState", "phase")
            return dig(status, "sync", "status") == "Synced" and phase in (None, "Succeeded")

        return await self.application(name, is_synced)

    async def error(self, name, saying):
        """The message of the Application's condition that says this."""

        def message(status):
            texts = (each["message"] for each in status.get("conditions", ()))
            return next((text for text in texts if saying in text), None)

        return message((await self.application(name, message))["status"])

    async def refresh(self, name):
        """Have Argo CD fetch, render and compare again, and wait until it has."""
        manifest, key = argo("Application", name), "argocd.argoproj.io/refresh"
        await self.site.patch(manifest, {"metadata": {"annotations": {key: "hard"}}})

        async def done():
            live = await self.site.get(manifest)
            return key not in live["metadata"].get("annotations", {}) and live

        return await self.until(done)
