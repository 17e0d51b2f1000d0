import contextlib
import logging

import pytest

from flotil.kube import Client, load_config
from tests.controller.projects import GitHost
from tests.controller.world import World
from tests.notify.sinks import sink  # noqa: F401
from tests.support import objects, servers
from tests.support.harness import Kube, unique
from tests.support.hub import install_hub


@pytest.fixture(scope="module")
def controller_kubeconfig(flotil_sandbox, tmp_path_factory):
    return install_hub(flotil_sandbox, tmp_path_factory.mktemp("hub"))


@pytest.fixture
async def git(world, tmp_path):
    """A Git server with one repository, whose login the tenant has."""
    await world.put(objects.secret("login", **servers.login()))
    repository = servers.Repository(tmp_path / "git" / "platform")
    with servers.https_server(tmp_path / "tls", servers.repositories_in(tmp_path / "git")) as host:
        yield GitHost(world, host, repository)


@pytest.fixture
async def world(flotil_sandbox, controller_kubeconfig, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLOTIL_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "flotil")
    namespace, admins = unique(), []
    async with contextlib.AsyncExitStack() as stack:
        for context in flotil_sandbox.contexts[:3]:
            client = Client(load_config(flotil_sandbox.kubeconfig, context))
            admins.append(Kube(await stack.enter_async_context(client), flotil_sandbox, namespace))
            await admins[-1].create(objects.namespace(namespace))
        made = World(flotil_sandbox, controller_kubeconfig, *admins)
        yield made
        await made.clean_up()
    # The controller outlives a bug, so a test could pass in spite of one.
    bugs = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert not bugs, caplog.handler.format(bugs[0])
