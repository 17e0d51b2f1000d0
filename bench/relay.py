"""A TCP relay that makes a loopback server seem far away.

Each chunk is held for half a round trip from its own arrival, so chunks overlap as they do on a
wire. The relay is its own process, and ends when its standard input does: at its owner's death,
at the latest.
"""

import asyncio
import contextlib
import resource
import select
import selectors
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from typing import cast

HOST = "127.0.0.1"

_CHUNK = 256 * 1024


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


class _End(asyncio.BufferedProtocol):
    """One side of a connection, whose bytes and end reach the other side after the delay.

    Plain callbacks and one buffer, since the relay's CPU is taken from what is being timed.
    """

    _buffer = memoryview(bytearray(_CHUNK))

    def __init__(self, delay: float) -> None:
        self.other: _End
        self._transport: asyncio.Transport | None = None
        self._delay, self._loop = delay, asyncio.get_running_loop()
        self._wire: deque[tuple[float, bytes | None]] = deque()
        self._ends = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.other.send(bytes(self._buffer[:nbytes]))

    def eof_received(self) -> bool:
        self.other.send(b"")
        self._end_one_direction()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.other.send(None)

    def send(self, chunk: bytes | None) -> None:
        """No bytes end this direction, and None the connection."""
        self._wire.append((self._loop.time() + self._delay, chunk))
        if len(self._wire) == 1:
            self._loop.call_at(self._wire[0][0], self._deliver)

    def _deliver(self) -> None:
        _, chunk = self._wire.popleft()
        if self._wire:
            self._loop.call_at(self._wire[0][0], self._deliver)
        if self._transport is None or self._transport.is_closing():
            return
        if chunk is None:
            self._transport.close()
        elif chunk:
            self._transport.write(chunk)
        else:
            with contextlib.suppress(OSError):  # It has gone already.
                self._transport.write_eof()
            self._end_one_direction()

    def _end_one_direction(self) -> None:
        self._ends += 1
        if self._ends == 2 and self._transport:
            self._transport.close()


async def _join(client: socket.socket, server_port: int, round_trip: float) -> None:
    loop = asyncio.get_running_loop()
    near, far = _End(round_trip / 2), _End(round_trip / 2)
    near.other, far.other = far, near
    # The kernel has answered the handshake at once, so the first bytes wait it out here.
    await asyncio.sleep(round_trip)
    try:
        await loop.create_connection(lambda: far, HOST, server_port)
    except OSError:
        client.close()
    else:
        await loop.connect_accepted_socket(lambda: near, client)


async def _serve(server_port: int, round_trip: float) -> None:
    async def accept() -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                tasks.create_task(_join(client, server_port, round_trip))

    with socket.create_server((HOST, 0), backlog=4096) as listener:
        listener.setblocking(False)
        accepting = asyncio.create_task(accept())
        print(listener.getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.buffer.read)
        accepting.cancel()


class _PreciseSelector(selectors.EpollSelector):
    """epoll rounds each wait up to a millisecond, which would count against whichever tool makes
    more round trips in a row. select does not, but cannot hold Helm's thousand connections."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            select.select([self.fileno()], [], [], timeout)
        return super().select(0)


def _precise_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_PreciseSelector())


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with asyncio.Runner(loop_factory=_precise_loop) as runner:
        runner.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
