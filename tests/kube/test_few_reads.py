"""A view of a client that saves TLS handshakes by sending its reads in turn."""

import asyncio

from flotil.kube import transport
from flotil.util.tasks import gather
from tests.kube.mocks import stall
from tests.support.harness import eventually


async def test_reads_share_one_connection(serve, monkeypatch):
    monkeypatch.setattr(transport, "_LONGEST_TURN_WAIT", 3600)
    mock = await serve(default=lambda request: {"port": request.get_extra_info("peername")[1]})
    async with mock.client() as client:
        view = client.with_few_reads(1)
        replies = await gather(view.request("GET", "/a") for _ in range(8))
    assert len({reply["port"] for reply in replies}) == 1


async def test_a_read_that_hangs_holds_up_no_write_and_not_for_long_another_read(
    serve, monkeypatch
):
    monkeypatch.setattr(transport, "_LONGEST_TURN_WAIT", 3600)
    mock = await serve(stall)
    async with mock.client() as client:
        view = client.with_few_reads(1)
        hanging = asyncio.create_task(view.request("GET", "/hangs"))
        await eventually(lambda: mock.seen)
        await view.request("POST", "/write", body={})
        monkeypatch.setattr(transport, "_LONGEST_TURN_WAIT", 0)
        await view.request("GET", "/read")
        assert not hanging.done()
        hanging.cancel()
