"""Connect through a SOCKS5 proxy (RFC 1928 and 1929), such as `ssh -D`.

As in Go, the proxy resolves host names.
"""

import asyncio
from ipaddress import ip_address
from ssl import SSLContext
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import aiohttp
from aiohttp.client_proto import ResponseHandler

from flotil.kube.retry import Fault


class SocksError(OSError):
    def __init__(self, message: str, fault: Fault = Fault.LASTING) -> None:
        super().__init__(message)
        self.fault = fault


class SocksConnector(aiohttp.BaseConnector):
    def __init__(self, proxy: str, idle: float) -> None:
        super().__init__(limit=0, keepalive_timeout=idle)
        self._socks = urlsplit(proxy)

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout
    ) -> ResponseHandler:
        host = req.url.raw_host or ""
        reader, writer = await asyncio.open_connection(
            self._socks.hostname, self._socks.port or 1080
        )
        try:
            await self._log_in(reader, writer)
            await _connect(reader, writer, host, req.url.port or 0)
            # A copy of the socket outlives the stream that did the handshake.
            tunnel = writer.get_extra_info("socket").dup()
        except asyncio.IncompleteReadError:
            raise SocksError("the SOCKS5 proxy closed the connection", Fault.ABSENT) from None
        finally:
            writer.close()
        loop = asyncio.get_running_loop()
        context = req.ssl if req.is_ssl() and isinstance(req.ssl, SSLContext) else None
        _, protocol = await loop.create_connection(
            lambda: ResponseHandler(loop),
            sock=tunnel,
            ssl=context,
            server_hostname=(req.server_hostname or host) if context else None,
        )
        return protocol

    async def _log_in(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        user = self._socks.username
        writer.write(b"\x05\x02\x00\x02" if user else b"\x05\x01\x00")
        version, method = await reader.readexactly(2)
        if version != 5:
            raise SocksError("the proxy does not speak SOCKS5")
        if method == 2 and user:
            login = (unquote_to_bytes(part) for part in (user, self._socks.password or ""))
            writer.write(b"\x01" + b"".join(map(_counted, login)))
            if (await reader.readexactly(2))[1]:
                raise SocksError("the SOCKS5 proxy rejected the login")
        elif method:
            raise SocksError("the SOCKS5 proxy wants a login")


async def _connect(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, host: str, port: int
) -> None:
    try:
        address = ip_address(host)
        target = (b"\x01" if address.version == 4 else b"\x04") + address.packed
    except ValueError:
        target = b"\x03" + _counted(host.encode())
    writer.write(b"\x05\x01\x00" + target + port.to_bytes(2))
    _, failure, _, bound_type = await reader.readexactly(4)
    if failure:
        raise SocksError(f"the SOCKS5 proxy could not connect (reply {failure})", Fault.ABSENT)
    bound_length = {1: 4, 4: 16}.get(bound_type) or (await reader.readexactly(1))[0]
    await reader.readexactly(bound_length + 2)


def _counted(data: bytes) -> bytes:
    if len(data) > 255:
        raise SocksError("a name or password is longer than SOCKS5 allows")
    return bytes([len(data)]) + data
