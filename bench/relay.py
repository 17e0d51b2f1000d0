"""A TCP relay that makes a loopback server seem far away.

Each chunk is held for half a round trip from its own arrival, so chunks overlap as they do on a
wire. The relay is its own process, and ends when its standard input does: at its owner's death,
at the latest.
"""

import asyncio
import contextlib
import selectors
import subprocess
import sys
import time
from collections.abc import Iterator

HOST = "127.0.0.1"

_CHUNK = 256 * 1024
_CHUNKS_IN_FLIGHT = 1024


@contextlib.contextmanager
def relay(server_port: int, round_trip: float) -> Iterator[int]:
    """Yield a port that leads to the server's, `round_trip` seconds there and back."""
    with subprocess.Popen(
        [sys.executable, "-I", __file__, str(server_port), str(round_trip)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl-C is the owner's to handle.
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """Copy one direction of a connection, its end included."""
    wire: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)

    async def take() -> None:
        # A reset must not overtake the bytes that were sent before it.
        with contextlib.suppress(ConnectionError):
            while chunk := await source.read(_CHUNK):
                await wire.put((time.monotonic() + delay, chunk))
        await wire.put((time.monotonic() + delay, b""))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(take())
        while True:
            due, chunk = await wire.get()
            await asyncio.sleep(due - time.monotonic())
            if not chunk:
                sink.write_eof()
                return
            sink.write(chunk)
            await sink.drain()


async def _serve(server_port: int, round_trip: float) -> None:
    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            # The kernel has answered the handshake at once, so the first bytes wait it out here.
            await asyncio.sleep(round_trip)
            from_server, to_server = await asyncio.open_connection(HOST, server_port)
            with contextlib.closing(to_server):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(_carry(from_client, to_server, round_trip / 2))
                    tasks.create_task(_carry(from_server, to_client, round_trip / 2))
        except* OSError:
            pass  # One side has gone, which the other learns from being closed.
        finally:
            to_client.close()

    server = await asyncio.start_server(connect, HOST, 0, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.buffer.read)


def _precise_loop() -> asyncio.AbstractEventLoop:
    # epoll rounds each wait up to a millisecond, which would count against whichever tool makes
    # more round trips in a row. select does not, and its limit of 500 connections is ample.
    return asyncio.SelectorEventLoop(selectors.SelectSelector())


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=_precise_loop) as runner:
        runner.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
