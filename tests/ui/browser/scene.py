"""The bundles that the browser tests look at and act on."""

import asyncio

from flotil import ui
from flotil.fleet import Fleet
from tests.support import objects

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"
PASSWORD = "hunter2-of-the-shop"
GATED = {
    "stages": [
        {"name": "canary", "clusters": {"names": ["staging"]}},
        {"name": "production", "approval": True},
    ]
}
LIVE = {"names": ["staging", "paris"]}


def dashboard(world, **options):
    context, kubeconfig = world.hub.client.name, world.sandbox.kubeconfig
    fleet = Fleet.from_hub(context, namespace=world.namespace, kubeconfig=kubeconfig)
    return ui.serve(fleet, **{"refresh": 3} | options)


async def register(world):
    await world.register("staging", world.one, labels={"env": "staging"})
    await world.register("paris", world.two, labels={"env": "prod"})


def release(name, version):
    return objects.config_map(f"{name}-settings", version=version)


async def version_on(member, name):
    live = await member.get(release(name, ""))
    return live and live["data"]["version"]


async def awaiting_approval(world, name, *manifests, **spec):
    """Version 1 is everywhere, and version 2 waits at the second stage."""
    app = await world.bundle(name, release(name, "1"), *manifests, clusters=LIVE, **spec)
    await app.until()
    await app.change(rollout=GATED)
    await app.until()
    await app.publish(release(name, "2"), *manifests)
    await app.asked()
    return app


async def build(world, dead_server):
    """Give the world a bundle in each state, and a cluster that does not answer."""
    await register(world)
    await world.register("rome", world.two, labels={"env": "prod"}, server=dead_server)

    async def shop():
        await (await world.bundle("database", release("database", "1"), clusters=LIVE)).until()
        login = objects.secret("login", password=PASSWORD)
        await awaiting_approval(world, "shop", login, dependsOn=[{"name": "database"}])

    async def checkout():
        # The sandbox quotes an outcome that it does not know in the Pod's message.
        broken = objects.deployment("web", simulate=MARKUP)
        broken["spec"]["progressDeadlineSeconds"] = 1
        staging = {"names": ["staging"]}
        app = await world.bundle("checkout", broken, objects.service("web"), clusters=staging)
        await app.until_on("staging", "Failed")

    async def ingress():
        app = await world.bundle("ingress", release("ingress", "1"), clusters=LIVE, drift="report")
        await app.until()
        await world.two.patch(release("ingress", ""), {"data": {"version": "edited"}})
        await app.until_on("paris", "Drifted")

    async def search():
        soaked = {"name": "canary", "clusters": {"names": ["staging"]}, "soak": "10h"}
        rollout = {"stages": [soaked, {"name": "production"}]}
        app = await world.bundle("search", release("search", "1"), clusters=LIVE, rollout=rollout)
        await app.until("Soaking")

    await asyncio.gather(shop(), checkout(), ingress(), search())
