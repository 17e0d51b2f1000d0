import asyncio
import random
import time

from bench.relay import HOST, relay

ROUND_TRIP = 0.04


async def echo(reader, writer):
    while chunk := await reader.read(65536):
        writer.write(chunk)
        await writer.drain()
    writer.close()


async def converse(port, payload):
    """Return the payload's echo, and the times of two exchanges that go before it."""
    times = []
    started = time.monotonic()
    reader, writer = await asyncio.open_connection(HOST, port)
    for word in (b"new", b"open"):
        writer.write(word)
        assert await reader.readexactly(len(word)) == word
        times.append(time.monotonic() - started)
        started = time.monotonic()
    for offset in range(0, len(payload), 10_000):
        writer.write(payload[offset : offset + 10_000])
        await asyncio.sleep(0)
    writer.write_eof()
    echoed = await reader.read()
    writer.close()
    await writer.wait_closed()
    return echoed, times


async def test_bytes_arrive_whole_in_order_and_no_sooner_than_the_distance_allows():
    payloads = [random.Random(seed).randbytes(1_000_000) for seed in range(4)]
    async with asyncio.timeout(60), await asyncio.start_server(echo, HOST, 0) as server:
        with relay(server.sockets[0].getsockname()[1], ROUND_TRIP) as port:
            results = await asyncio.gather(*(converse(port, payload) for payload in payloads))

    for payload, (echoed, (with_handshake, once_open)) in zip(payloads, results, strict=True):
        assert echoed == payload
        assert with_handshake >= 2 * ROUND_TRIP
        assert once_open >= ROUND_TRIP
