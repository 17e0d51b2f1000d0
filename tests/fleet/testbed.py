"""A fleet on the sandbox's three clusters, with members that are down or that hang."""

import asyncio
import contextlib
import dataclasses
import json
import socket

import pytest
import yaml

import flotil
from flotil import fleet as fleets
from flotil.engine import BundleId, InventoryStore
from flotil.kube import Client, load_config
from tests.support import objects
from tests.support.harness import Kube, unique

NAMES = ("a", "b", "c")


class FleetTestbed:
    """Members `a`, `b` and `c` are the three clusters, until `register` says otherwise."""

    def __init__(self, sandbox, folder, kubes, namespace, kubeconfig):
        self.sandbox, self.folder, self.namespace = sandbox, folder, namespace
        self.kubes, self.kubeconfig = kubes, kubeconfig
        self.a, self.b, self.c = kubes.values()
        self.events = []
        self.register(a={}, b={}, c={})

    def register(self, **members):
        """`at` is a, b, c, `down` or `hung`. Keys but `vars`, `namespace`, `pause` are labels."""
        self.members = members

    def fleet(self, only=None, name="prod"):
        places = dict(zip(NAMES, self.sandbox.contexts, strict=True))
        document = json.loads(self.kubeconfig.read_text())
        known = {each["name"]: each["context"] for each in document["contexts"]}
        clusters, document["contexts"] = [], []
        for member, given in self.members.items():
            labels = dict(given)
            at, variables = labels.pop("at", member), labels.pop("vars", {})
            context = dict(known[places.get(at, at)])
            if "namespace" in labels:
                context["namespace"] = labels.pop("namespace")
            document["contexts"].append({"name": member, "context": context})
            pause = (
                {"paused": True, "pauseReason": labels.pop("pause")} if "pause" in labels else {}
            )
            clusters.append({"name": member, "labels": labels, "vars": variables, **pause})
        file, kubeconfig = self.folder / "fleet.yaml", self.folder / "members"
        kubeconfig.write_text(json.dumps({**document, "current-context": ""}))
        head = {"apiVersion": "flotil.dev/v1alpha1", "kind": "Fleet", "metadata": {"name": name}}
        file.write_text(json.dumps({**head, "spec": {"clusters": clusters}}))
        return fleets.Fleet.from_file(file, only=only, kubeconfig=kubeconfig)

    def bundle(self, *manifests, name="shop", **spec):
        return flotil.Bundle.from_objects(manifests, name=name, namespace=self.namespace, spec=spec)

    async def call(self, verb, bundle="shop", *, fleet=None, paused=(), **options):
        if isinstance(bundle, str):
            options["namespace"] = self.namespace
        async with fleet or self.fleet() as opened:
            opened._members = [
                dataclasses.replace(each, paused=True) if each.name in paused else each
                for each in opened.members
            ]
            return await verb(bundle, opened, **{"timeout": 90, **options})

    async def plan(self, bundle, **options):
        return await self.call(fleets.plan, bundle, **options)

    async def apply(self, bundle, *, on_event=lambda _: None, **options):
        self.events = []

        def record(event):
            self.events.append(event)
            on_event(event)

        return await self.call(fleets.apply, bundle, on_event=record, **options)

    async def apply_failing(self, bundle, **options):
        with pytest.raises(fleets.FleetError) as caught:
            await self.apply(bundle, **options)
        return caught.value.result

    async def clusters_with(self, manifest):
        """The clusters that have the object, as in "ac"."""
        return "".join([name for name, kube in self.kubes.items() if await kube.is_there(manifest)])

    async def stored(self, name):
        return await InventoryStore(
            self.kubes[name].client, BundleId("shop", self.namespace)
        ).read()

    @contextlib.asynccontextmanager
    async def writes(self):
        """Gives a dict that, after the block, has flotil's writes on each cluster that had any."""
        found = {}
        async with contextlib.AsyncExitStack() as stack:
            seen = {n: await stack.enter_async_context(k.audit()) for n, k in self.kubes.items()}
            yield found
        found |= {name: requests.writes for name, requests in seen.items() if requests.writes}

    def phase_changes(self, *phases):
        """The phase changes of the last apply, as in "a:Ready"."""
        changes = (e for e in self.events if isinstance(e, fleets.PhaseChanged))
        return [f"{e.cluster}:{e.phase}" for e in changes if e.phase in phases]


class _SandboxWithFirstContext:
    """A view of the sandbox in which the given context comes first, as `Kube` expects."""

    def __init__(self, sandbox, context):
        self.contexts, self.audit_log = [context], sandbox.audit_log
        self.kubectl, self.kubeconfig = sandbox.kubectl, sandbox.kubeconfig


class MemberKube(Kube):
    def kubectl(self, *arguments, stdin=None):
        return super().kubectl("--context", self.sandbox.contexts[0], *arguments, stdin=stdin)


def phases(report):
    return {outcome.cluster: str(outcome.phase) for outcome in report.clusters}


def on_phase(phase, cluster, act):
    """An `on_event` that calls `act` once, when the cluster enters the phase."""
    pending = [act]

    def on_event(event):
        if pending and getattr(event, "phase", None) == phase and event.cluster == cluster:
            pending.pop()()

    return on_event


@pytest.fixture
async def testbed(flotil_sandbox, tmp_path):
    namespace = unique()
    async with contextlib.AsyncExitStack() as stack:
        kubes = {}
        for name, context in zip(NAMES, flotil_sandbox.contexts, strict=True):
            config = load_config(flotil_sandbox.kubeconfig, context)
            client = await stack.enter_async_context(Client(config))
            kubes[name] = MemberKube(
                client, _SandboxWithFirstContext(flotil_sandbox, context), namespace
            )
        home = objects.namespace(namespace)
        await asyncio.gather(*(kube.create(home) for kube in kubes.values()))
        document = yaml.safe_load(flotil_sandbox.kubeconfig.read_text())
        for name in ("down", "hung"):
            port = stack.enter_context(socket.socket())
            port.bind(("127.0.0.1", 0))
            if name == "hung":
                port.listen(128)  # The kernel accepts connections, and nothing ever reads them.
            server = f"https://127.0.0.1:{port.getsockname()[1]}"
            cluster = {**document["clusters"][0]["cluster"], "server": server}
            context = {**document["contexts"][0]["context"], "cluster": name}
            document["clusters"].append({"name": name, "cluster": cluster})
            document["contexts"].append({"name": name, "context": context})
        kubeconfig = tmp_path / "kubeconfig"
        kubeconfig.write_text(json.dumps(document))
        yield FleetTestbed(flotil_sandbox, tmp_path, kubes, namespace, kubeconfig)
        await asyncio.gather(*(kube.delete(home) for kube in kubes.values()))
