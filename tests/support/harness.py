"""Drive flotil against the sandbox, and look at the cluster as another user would."""

import asyncio
import contextlib
import inspect
import json
import re
import subprocess
import uuid
from pathlib import Path

import pytest

import flotil
from flotil.engine import records_of
from flotil.engine.inventory.store import InventoryStore
from flotil.engine.ownership.owner_labels import BundleId
from flotil.kube import ApiError
from tests.support import objects

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


def unique(prefix="t"):
    return f"{prefix}{uuid.uuid4().hex[:10]}"


async def eventually(check, seconds=150):
    """The first true value that `check` gives."""
    pause = 0.02
    async with asyncio.timeout(seconds):
        while True:
            value = check()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(pause := min(pause * 1.5, 0.3))


def codes(result):
    return sorted(error.code for error in result.errors)


def actions(plan_or_result):
    items = getattr(plan_or_result, "changes", None) or plan_or_result.objects
    return {item.ref.name: str(item.action) for item in items}


class Kube:
    """Someone else with access to the cluster. Objects are addressed by their manifests."""

    def __init__(self, client, sandbox, namespace):
        self.client, self.sandbox, self.namespace = client, sandbox, namespace
        self._discovery = None
        self._cluster_wide = []

    async def address(self, manifest):
        group, _, version = manifest["apiVersion"].rpartition("/")
        key = group, manifest["kind"], version
        if self._discovery is None or not self._discovery.find(*key):

            async def served():
                self._discovery = await self.client.discover()
                return self._discovery.find(*key)

            await eventually(served)
        resource = self._discovery.find(*key)
        namespace = manifest["metadata"].get("namespace", self.namespace)
        return resource, namespace if resource.namespaced else "", manifest["metadata"]["name"]

    async def get(self, manifest):
        return await self.client.get(*await self.address(manifest))

    async def uid(self, manifest):
        return (await self.get(manifest))["metadata"]["uid"]

    async def create(self, manifest, **options):
        resource, namespace, _ = await self.address(manifest)
        created = await self.client.create(
            resource, namespace, manifest, manager="other", **options
        )
        self.clean_up_later(manifest)
        return created

    async def patch(self, manifest, patch, manager="other", **options):
        address = await self.address(manifest)
        return await self.client.patch(*address, patch, manager=manager, **options)

    async def delete(self, manifest):
        await self.client.delete(*await self.address(manifest))

    async def is_gone(self, manifest):
        return await self.get(manifest) is None

    async def is_there(self, manifest):
        live = await self.get(manifest)
        return live is not None and "deletionTimestamp" not in live["metadata"]

    async def until_refused(self, request):
        """Wait for the server to take up a new webhook or policy."""

        async def refused():
            try:
                await request()
            except ApiError:
                return True

        await eventually(refused)

    def kubectl(self, *arguments, stdin=None):
        """Blocks, so it can act in the middle of a run, from an event callback."""
        command = [self.sandbox.kubectl, "--kubeconfig", self.sandbox.kubeconfig]
        command += ["-n", self.namespace, *arguments]
        text = json.dumps(stdin) if isinstance(stdin, dict) else stdin
        done = subprocess.run(command, input=text, text=True, capture_output=True, timeout=180)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextlib.asynccontextmanager
    async def audit(self):
        """Gives a Requests that, after the block, holds what flotil asked of the server."""
        log = self.sandbox.audit_log(self.sandbox.contexts[0])
        requests = Requests()
        start = await self._mark(log)
        yield requests
        end = await self._mark(log)
        lines = log.read_bytes()[start:end].splitlines()
        events = map(json.loads, lines)
        ours = [event for event in events if event.get("userAgent", "").startswith("flotil/")]
        requests.all = ours[:-1]  # The last is the mark.

    async def _mark(self, log):
        marker, start = unique("mark"), log.stat().st_size
        await self.get(objects.config_map(marker))

        def position():
            with log.open("rb") as file:
                file.seek(start)
                for line in file:
                    if marker.encode() in line and line.endswith(b"\n"):
                        return file.tell()
            return None

        return await eventually(position)

    def clean_up_later(self, *manifests):
        kinds = ("APIService", "CustomResourceDefinition", "ValidatingWebhookConfiguration")
        self._cluster_wide += [manifest for manifest in manifests if manifest["kind"] in kinds]

    async def clean_up(self):
        """What could disturb later tests goes; the rest goes with the sandbox."""
        for manifest in self._cluster_wide:
            await self.delete(manifest)


class Requests:
    all = ()

    @property
    def _mutating(self):
        return [e for e in self.all if e["verb"] not in ("get", "list", "watch")]

    @property
    def writes(self):
        """Each as "verb resource/name"."""
        return [self._describe(e) for e in self._mutating if "dryRun=" not in e["requestURI"]]

    @property
    def dry_runs(self):
        return [self._describe(e) for e in self._mutating if "dryRun=" in e["requestURI"]]

    @property
    def object_writes(self):
        """The writes other than those to the inventory and its history."""
        own = r"configmaps/flotil-|secrets/flotil-.*-(history|key)\b|selfsubjectreviews"
        return [write for write in self.writes if not re.search(own, write)]

    @staticmethod
    def _describe(event):
        target = event["objectRef"]
        return f"{event['verb']} {target['resource']}/{target.get('name')}"


class App:
    """One bundle, whose manifests each call gives anew."""

    def __init__(self, cluster, kube, name, namespace):
        self.cluster, self.kube, self.name, self.namespace = cluster, kube, name, namespace
        self.id = BundleId(name, namespace)
        self.inventory = objects.config_map(self.id.inventory, namespace)

    def another(self, name=None, namespace=None, cluster=None):
        return App(
            cluster or self.cluster, self.kube, name or self.name, namespace or self.namespace
        )

    def bundle(self, *manifests, spec=None):
        self.kube.clean_up_later(*manifests)
        return flotil.Bundle.from_objects(
            manifests, name=self.name, namespace=self.namespace, spec=spec
        )

    async def plan(self, *manifests, spec=None, **options):
        return await flotil.plan(self.bundle(*manifests, spec=spec), self.cluster, **options)

    async def apply(self, *manifests, spec=None, timeout=180, **options):
        return await flotil.apply(
            self.bundle(*manifests, spec=spec), self.cluster, timeout=timeout, **options
        )

    async def destroy(self, timeout=180, **options):
        where = {"namespace": self.namespace, "timeout": timeout}
        return await flotil.destroy(self.name, self.cluster, **where, **options)

    async def release(self, **options):
        return await flotil.release(self.name, self.cluster, namespace=self.namespace, **options)

    async def status(self, *manifests):
        bundle = self.bundle(*manifests) if manifests else self.name
        found = await flotil.status(bundle, self.cluster, namespace=self.namespace)
        return {item.ref.name: item for item in found.objects}

    async def stored(self):
        return await InventoryStore(self.kube.client, self.id).read()

    async def history(self):
        return records_of(await self.stored())

    async def listed(self):
        return {ref.name for ref in (await self.stored()).entries}

    async def assert_settled(self, *manifests, **options):
        """The preview is empty, and applying writes nothing."""
        async with self.kube.audit() as requests:
            plan = await self.plan(*manifests, **options)
            await self.apply(*manifests, **options)
        assert not plan.errors
        assert not plan.has_changes, plan.changes
        assert requests.writes == []
        return requests


async def failure(run):
    """The result of a run that must fail."""
    with pytest.raises(flotil.RunError) as caught:
        await run
    return caught.value.result


def when(event_type, act, name=None):
    """An `on_event` that calls `act` once, at the first such event."""
    pending = [act]

    def on_event(event):
        if pending and isinstance(event, event_type) and (name is None or event.ref.name == name):
            pending.pop()()

    return on_event
