"""An HTTP relay on loopback, in front of the sandbox, where a test can spoil chosen requests."""

import contextlib
import ssl

import aiohttp
from aiohttp import web
from yarl import URL

from flotil import Cluster
from flotil.kube import Config, load_config


class Relay:
    """`intercept(request, forward)` gives the response; `forward()` gets the real one."""

    def __init__(self, config, session):
        self._config, self._session = config, session
        self.intercept = lambda request, forward: forward()
        self.cluster = None

    async def handle(self, request):
        forward = await forwarding(request, self._config, self._session, request.raw_path)
        return await self.intercept(request, forward)


async def forwarding(request, config, session, path):
    """A function that sends the request on to the real server, and gives its response."""
    body = await request.read()

    async def forward():
        headers = {
            k: request.headers[k]
            for k in ("Accept", "Content-Type", "User-Agent")
            if k in request.headers
        }
        headers["Authorization"] = f"Bearer {config.token}"
        url = URL(config.server + path, encoded=True)
        async with session.request(request.method, url, data=body or None, headers=headers) as real:
            if "watch" not in request.query:
                return web.Response(
                    status=real.status,
                    body=await real.read(),
                    headers={"Content-Type": real.headers["Content-Type"]},
                )
            stream = web.StreamResponse(status=real.status)
            await stream.prepare(request)
            async for chunk in real.content.iter_any():
                await stream.write(chunk)
            return stream

    return forward


def hang_up(request):
    if request.transport:
        request.transport.abort()
    return web.Response()


def is_write(request):
    asks = request.method == "GET" or request.path.endswith("/selfsubjectreviews")
    return not asks and "dryRun" not in request.query


@contextlib.asynccontextmanager
async def relayed(sandbox):
    config = load_config(sandbox.kubeconfig)
    trust = ssl.create_default_context(cadata=config.ca_data.decode())
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust)) as session:
        relay = Relay(config, session)
        server = web.Server(relay.handle, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        address = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            async with Cluster(
                lambda _: Config(name="relayed", server=address), None, 64
            ) as relay.cluster:
                yield relay
        finally:
            await runner.cleanup()


def is_object_write(request):
    """Whether it writes one of a bundle's objects, and not one of flotil's own records."""
    is_record = "flotil-" in request.path or request.query.get("fieldManager") == "flotil"
    return is_write(request) and not is_record
