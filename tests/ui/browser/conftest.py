"""One browser and one controller serve all these tests, which so share one event loop."""

import contextlib
import socket

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright

from flotil.controller.runtime.sharding import LeaseTiming
from flotil.kube import Client, Timeouts, load_config
from tests.controller.world import World
from tests.support import objects, servers
from tests.support.harness import Kube, unique
from tests.support.hub import install_hub
from tests.ui.browser import scene
from tests.ui.browser.tabs import FLAGS, PATIENCE, REPORT_VIOLATIONS

shared = pytest_asyncio.fixture(scope="package", loop_scope="session")


@shared
async def browser():
    path = servers.installed("chromium")
    async with async_playwright() as playwright:
        launch = playwright.chromium.launch(executable_path=path, args=FLAGS, timeout=PATIENCE)
        async with await launch as launched:
            # A window costs more than most tests do, so they take turns in one.
            context = await launched.new_context()
            context.set_default_timeout(PATIENCE)
            await context.add_init_script(REPORT_VIOLATIONS)
            await context.new_page()
            yield launched


@shared
async def git_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("git")
    with servers.https_server(folder / "tls", servers.repositories_in(folder)) as server:
        yield server, folder


@shared
async def new_world(browser, flotil_sandbox, git_server, tmp_path_factory):
    """Gives a function that makes a tenant of the one controller."""
    folder, contexts = tmp_path_factory.mktemp("hub"), flotil_sandbox.contexts[:3]
    kubeconfig = install_hub(flotil_sandbox, folder)
    async with contextlib.AsyncExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("FLOTIL_CACHE_DIR", str(folder / "cache"))
        configs = (load_config(flotil_sandbox.kubeconfig, each) for each in contexts)
        clients = [await stack.enter_async_context(Client(each)) for each in configs]
        clean_ups = await stack.enter_async_context(contextlib.AsyncExitStack())

        async def make():
            namespace = unique()
            admins = [Kube(client, flotil_sandbox, namespace) for client in clients]
            for admin in admins:
                await admin.create(objects.namespace(namespace))
            made = World(flotil_sandbox, kubeconfig, *admins)
            clean_ups.push_async_callback(made.clean_up)
            return made

        # A failing bundle is retried rarely, and a busy machine loses no lease.
        timing = {"last_retry": 60, "leases": LeaseTiming(lease=90), "hub": Timeouts()}
        async with (await make()).controller(timing=timing, hosts=(git_server[0].host,)):
            yield make


@shared
async def dead_server():
    """The port stays ours, and refuses connections because nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"https://127.0.0.1:{unused.getsockname()[1]}"


@shared
async def fleet(new_world, dead_server):
    """A tenant whose bundles tests only look at. Its `url` is its dashboard's link."""
    world = await new_world()
    await scene.build(world, dead_server)
    async with scene.dashboard(world) as server:
        world.server, world.url = server, server.url
        yield world


@pytest_asyncio.fixture(loop_scope="session")
async def world(new_world):
    """A tenant of the test's own, with the clusters staging and paris."""
    made = await new_world()
    await scene.register(made)
    return made
