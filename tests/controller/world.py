"""A hub and two members, a tenant's namespace, and a controller under the shipped RBAC."""

import asyncio
import contextlib
import functools
import json
import re
from dataclasses import replace
from pathlib import Path

import flotil
from flotil.controller.bundle.resources import BUNDLES, TARGETS
from flotil.controller.install import ACCOUNT, NAMESPACE
from flotil.controller.manager import Manager
from flotil.controller.project.resources import PROJECTS
from flotil.controller.runtime import sharding
from flotil.controller.settings import Settings, Timing
from flotil.engine import BundleId, InventoryStore
from flotil.kube import CONFIG_MAPS, Timeouts, load_config
from tests.fleet.registry.builders import argocd, b64
from tests.support import objects
from tests.support.harness import eventually, unique

CONTROLLER = f"system:serviceaccount:{NAMESPACE}:{ACCOUNT}"
# A status may name these, since they are the controller's settings and only an admin can help.
CONTROLLER_FLAGS = {
    *("--access-providers", "--allow-exec", "--allow-files", "--allow-host", "--argocd-namespace")
}
FLAG = re.compile(r"(?<![-\w])--[a-z]+(?:-[a-z]+)*")
BRISK = Timeouts(outage=0.5, pause=0.02)
TIMING = Timing(
    first_retry=0.2,
    last_retry=1,
    discovery=1,
    leases=sharding.LeaseTiming(lease=6),
    hub=BRISK,
    members=BRISK,
)


class World:
    """`hub`, `one` and `two` administer each cluster, in a namespace of the same name."""

    def __init__(self, sandbox, kubeconfig, hub, one, two):
        self.sandbox, self.kubeconfig = sandbox, kubeconfig
        self.hub, self.one, self.two = hub, one, two
        self.namespace = hub.namespace
        self._tenants = [self.namespace]

    @contextlib.asynccontextmanager
    async def controller(self, config=None, timing=None, ready=True, **settings):
        timing = replace(TIMING, **(timing or {}))
        settings = Settings(namespace=NAMESPACE, timing=timing, **settings)
        manager = Manager(config or load_config(self.kubeconfig), settings)
        task = asyncio.create_task(manager.run())
        try:
            await eventually(lambda: task.done() or not ready or manager.why_not_ready() is None)
            assert not task.done(), task.result()
            yield manager
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def tenant(self):
        name = unique()
        await self.hub.create(objects.namespace(name))
        self._tenants.append(name)
        return name

    def config_of(self, member):
        index = (self.hub, self.one, self.two).index(member)
        return load_config(self.sandbox.kubeconfig, self.sandbox.contexts[index])

    def connect(self, member):
        return flotil.connect(kubeconfig=self.sandbox.kubeconfig, context=member.client.name)

    async def put(self, manifest, **options):
        """Apply to the hub."""
        address = await self.hub.address(manifest)
        return await self.hub.client.apply(*address, manifest, manager="test", **options)

    async def register(self, name, member=None, *, tenant=None, labels=None, **fields):
        """As Argo CD would. `fields` are the server, config or annotations, to have others."""
        if member:
            real = self.config_of(member)
            login = {"bearerToken": real.token, "tlsClientConfig": {"caData": b64(real.ca_data)}}
            fields = {"server": real.server, **fields, "config": login | fields.get("config", {})}
        secret = argocd(name, tenant or self.namespace, labels=labels or {}, **fields)
        await self.put(secret)
        return secret

    async def register_both(self):
        await self.register("one", self.one, labels={"ring": "canary"})
        await self.register("two", self.two)

    def app(self, name):
        """A Bundle that the test is going to create by other means."""
        return HostedApp(self, name, self.namespace)

    async def bundle(self, name, *manifests, tenant=None, annotations=None, **spec):
        """By default for every cluster, from a ConfigMap of these manifests."""
        app = HostedApp(self, name, tenant or self.namespace)
        if manifests:
            await app.publish(*manifests)
        usual = {"sources": [{"configMap": {"name": name}}], "clusters": {"selector": {}}}
        body = app.manifest | {"spec": usual | {"namespace": self.namespace} | spec}
        await self.put(objects.annotated(body, annotations) if annotations else body)
        return app

    async def account(self, member, name, *rules, tenant=None):
        """A tenant's account that may do only this, in the world's namespace of a cluster."""
        subject = {"kind": "ServiceAccount", "name": name, "namespace": tenant or self.namespace}
        await member.create(objects.obj("v1", "ServiceAccount", name))
        await member.create(objects.role(name, *rules))
        await member.create(objects.binding(name, subject))

    async def token(self, member, account):
        path = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{account}/token"
        return (await member.client.request("POST", path, body={"spec": {}}))["status"]["token"]

    @contextlib.asynccontextmanager
    async def requests(self, member, user=None):
        """Gives a function for what flotil has asked of a cluster since, as (verb, resource)."""
        log = self.sandbox.audit_log(member.client.name)
        start = log.stat().st_size

        def since():
            with log.open("rb") as file:
                file.seek(start)
                events = [json.loads(line) for line in file if line.endswith(b"\n")]
            return [
                (event["verb"], event.get("objectRef", {}).get("resource"))
                for event in events
                if event.get("userAgent", "").startswith("flotil/")
                and user in (None, event["user"].get("username"))
                and "dryRun=" not in event["requestURI"]
            ]

        yield since

    async def all_that_is_said(self):
        """Every Bundle status, target and event of the tenant, as text."""
        client, events = self.hub.client, f"/api/v1/namespaces/{self.namespace}/events"
        bundles = (await client.list(BUNDLES, self.namespace)).items
        said = (
            [bundle.get("status") for bundle in bundles],
            await client.list(TARGETS, self.namespace),
        )
        return json.dumps([said, await client.request("GET", events)])

    async def clean_up(self):
        """Or the next test's controller would take all this up."""
        client = self.hub.client
        await client.delete(CONFIG_MAPS, "kube-public", "flotil-hub")
        for tenant in self._tenants:
            for resource in (PROJECTS, BUNDLES, TARGETS):
                for item in (await client.list(resource, tenant)).items:
                    if item["metadata"].get("finalizers"):
                        address = resource, tenant, item["metadata"]["name"]
                        await client.patch(*address, {"metadata": {"finalizers": None}})
                    await client.delete(resource, tenant, item["metadata"]["name"])
            await client.request("DELETE", f"/api/v1/namespaces/{tenant}/secrets")


class HostedApp:
    """One Bundle on the hub."""

    def __init__(self, world, name, tenant):
        self.world, self.name, self.tenant = world, name, tenant
        self.manifest = objects.obj("flotil.dev/v1alpha1", "Bundle", name, tenant)

    async def publish(self, *manifests):
        text = "\n---\n".join(map(json.dumps, manifests))
        await self.world.put(objects.config_map(self.name, self.tenant, **{"all.yaml": text}))

    async def change(self, **spec):
        await self.world.hub.patch(self.manifest, {"spec": spec})

    async def annotate(self, key, value):
        annotations = {f"flotil.dev/{key}": value}
        await self.world.hub.patch(self.manifest, {"metadata": {"annotations": annotations}})

    async def status(self):
        """With the Ready condition's reason and message. Empty while it is of an older spec."""
        live = await self.world.hub.get(self.manifest)
        status = live.get("status", {})
        assert not run_flags_in(json.dumps(status)), status
        if status.get("observedGeneration") != live["metadata"]["generation"]:
            return {}
        ready = status["conditions"][0]
        return status | {"reason": ready["reason"], "message": ready["message"]}

    async def until(self, reason="Ready", *, seconds=180, number=None, saying="", **fields):
        """`number` is that of the rollout."""

        async def reached():
            status = await self.status()
            rollout = status.get("rolloutId") or status.get(
                "revision", ""
            )  # as in the last release
            return (
                ({"reason": reason} | fields).items() <= status.items()
                and (number is None or rollout.startswith(f"{number}-"))
                and saying in status["message"]
                and status
            )

        return await self._awaiting(reached, seconds)

    async def targets(self):
        labels = f"flotil.dev/bundle={self.name}"
        listing = await self.world.hub.client.list(TARGETS, self.tenant, labels=labels)
        statuses = [item.get("status") for item in listing.items]
        assert not run_flags_in(json.dumps(statuses)), statuses
        return {item["spec"]["cluster"]["name"]: item for item in listing.items}

    async def until_on(self, cluster, phase, **fields):
        async def reached():
            status = (await self.targets()).get(cluster, {}).get("status", {})
            return ({"phase": phase} | fields).items() <= status.items() and status

        return await self._awaiting(reached, 180)

    async def asked(self, other_than=None):
        """The token of the one approval that it comes to wait for."""

        async def awaiting():
            found = (await self.status()).get("awaiting", [])
            return [each for each in found if each["token"] != other_than]

        [approval] = await self._awaiting(awaiting, 180)
        return approval["token"]

    async def events(self):
        path = f"/api/v1/namespaces/{self.tenant}/events"
        items = (await self.world.hub.client.request("GET", path))["items"]
        return [item["reason"] for item in items if item["involvedObject"]["name"] == self.name]

    async def inventory(self, member):
        return await InventoryStore(member.client, BundleId(self.name, self.world.namespace)).read()

    async def delete(self):
        await self.world.hub.delete(self.manifest)
        await self.until_gone()

    async def until_gone(self):
        await self._awaiting(lambda: self.world.hub.is_gone(self.manifest), 180)
        assert await self.targets() == {}

    async def _awaiting(self, check, seconds):
        try:
            return await eventually(check, seconds)
        except TimeoutError:
            targets = [(t["spec"], t.get("status")) for t in (await self.targets()).values()]
            raise AssertionError(f"{await self.status()}\n{targets}") from None


@functools.cache
def _run_flags():
    sources = (Path(flotil.__file__).parent / "cli").rglob("*.py")
    return {flag for path in sources for flag in FLAG.findall(path.read_text("utf-8"))}


def run_flags_in(text):
    """Return flotil's flags in a text, except in a whole `command`, which anyone can run."""
    prose = re.sub(r"`(flotil|kubectl|helm|sops) [^`]*`?", "", text)
    return sorted(set(FLAG.findall(prose)) & _run_flags() - CONTROLLER_FLAGS)


def settings(version, name="settings"):
    return objects.config_map(name, version=version)


async def version_on(member, name="settings"):
    live = await member.get(settings("", name))
    return live and live["data"]["version"]


async def until_version(member, version, name="settings"):
    async def reached():
        return await version_on(member, name) == version

    await eventually(reached)


def writes(requests):
    return [request for request in requests if request[0] not in ("get", "list", "watch")]


def metric(manager, name, **labels):
    """The sum of the samples that have these labels."""
    samples = (each for family in manager.metrics.registry.collect() for each in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
