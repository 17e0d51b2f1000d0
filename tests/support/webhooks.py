"""An admission webhook on loopback, whose answers a test decides."""

import base64
import datetime
import ipaddress
import socket
import ssl

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class AdmissionServer:
    """Refuses connections until started. `decide` gives the response for a request."""

    def __init__(self, folder):
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self._runner = None
        certificate, key = _self_signed()
        (folder / "webhook.pem").write_bytes(certificate + key)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(folder / "webhook.pem")
        self.client_config = {
            "url": f"https://127.0.0.1:{self._socket.getsockname()[1]}/",
            "caBundle": base64.b64encode(certificate).decode(),
        }
        self.decide = lambda request: {"allowed": True}

    def deny(self, message):
        self.decide = lambda request: {"allowed": False, "status": {"message": message(request)}}

    async def start(self):
        application = web.Application()
        application.router.add_post("/", self._review)
        self._runner = web.AppRunner(application, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, ssl_context=self._tls).start()

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
        self._socket.close()

    async def _review(self, http_request):
        review = await http_request.json()
        request = review.pop("request")
        return web.json_response(
            review | {"response": self.decide(request) | {"uid": request["uid"]}}
        )


def _self_signed():
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "webhook")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private
