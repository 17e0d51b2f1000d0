"""Sign-in at a mock OIDC provider, which a real API server is started to trust."""

import base64
import hashlib
import json
import shlex
import ssl
import time
from urllib.parse import parse_qsl

import pytest
from joserfc import jwt
from joserfc.jwk import RSAKey
from yarl import URL

from flotil import ui
from flotil.fleet import Fleet
from flotil.sandbox import running
from flotil.sandbox.binaries import ASSETS_VARIABLE, find_binaries
from tests.support import servers
from tests.support.harness import eventually
from tests.support.hub import install_hub
from tests.ui.support import calling

pytestmark = pytest.mark.long

CLIENT, SECRET = "flotil", "client-s3cret"


class Provider:
    """Signs everyone in as alice. `spoil` has claims to change, and `signer` may be a stranger."""

    def __init__(self):
        self.key = self.signer = RSAKey.generate_key(2048, {"kid": "1"})
        self.url, self.spoil, self._asked = "", {}, {}

    def answer(self, request):
        if request.path == "/authorize":
            asked = self._asked[code := f"code-{time.time_ns()}"] = dict(parse_qsl(request.query))
            back = URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"])
            return 303, {"Location": str(back)}, b""
        if request.path == "/token":
            document = self._token(request)
        elif request.path == "/keys":
            document = {"keys": [self.key.as_dict(private=False)]}
        else:
            paths = {"authorization_endpoint": "authorize", "token_endpoint": "token"}
            document = {k: f"{self.url}/{v}" for k, v in (paths | {"jwks_uri": "keys"}).items()}
            document |= {"issuer": self.url, "id_token_signing_alg_values_supported": ["RS256"]}
        status = 400 if "error" in document else 200
        return status, {"Content-Type": "application/json"}, json.dumps(document).encode()

    def _token(self, request):
        form = dict(parse_qsl(request.body.decode()))
        asked = self._asked.pop(form["code"], {})
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        is_proven = asked.get("code_challenge") == base64.urlsafe_b64encode(digest).decode()[:-1]
        login = "Basic " + base64.b64encode(f"{CLIENT}:{SECRET}".encode()).decode()
        if not is_proven or request.headers["Authorization"] != login:
            return {"error": "invalid_grant"}
        now = int(time.time())
        claims = {"iss": self.url, "sub": "1", "aud": CLIENT, "iat": now, "exp": now + 3000}
        claims |= {"nonce": asked["nonce"], "email": "alice@example.test", **self.spoil}
        token = jwt.encode({"alg": "RS256", "kid": "1"}, claims, self.signer)
        return {"access_token": "unused", "token_type": "Bearer", "id_token": token}


@pytest.fixture
def trusting(tmp_path, monkeypatch):
    provider, real, assets = Provider(), find_binaries(), tmp_path / "assets"
    with servers.https_server(tmp_path / "tls", provider.answer, private=False) as host:
        provider.url = host.url
        assets.mkdir()
        for program in (real.etcd, real.kubectl, real.controller_manager):
            (assets / program.name).symlink_to(program)
        flags = {"issuer-url": host.url, "client-id": CLIENT, "ca-file": host.ca}
        command = [str(real.apiserver), "--oidc-username-claim=email"]
        command += [f"--oidc-{name}={value}" for name, value in flags.items()]
        (assets / "kube-apiserver").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (assets / "kube-apiserver").chmod(0o755)
        monkeypatch.setenv(ASSETS_VARIABLE, str(assets))
        monkeypatch.delenv("FLOTIL_SANDBOX_KUBERNETES_VERSION", raising=False)
        monkeypatch.setenv("SSL_CERT_FILE", str(host.ca))
        with running(1) as sandbox:
            install_hub(sandbox, tmp_path)
            yield provider, sandbox, ssl.create_default_context(cafile=host.ca)


async def test_only_a_token_that_was_issued_for_this_very_sign_in_counts(trusting, caplog):
    provider, sandbox, trust = trusting
    oidc = ui.Oidc(issuer=provider.url, client_id=CLIENT, client_secret=SECRET)
    hub = Fleet.from_hub(kubeconfig=sandbox.kubeconfig)
    async with ui.serve(hub, sign_in=ui.SignIn(oidc=oidc)) as server:

        async def step(page, url):
            async with page.session.get(url, allow_redirects=False, ssl=trust) as response:
                return response.headers["Location"]

        async def callback_of(page):
            login = (page.base / "auth/login").with_query(next="#/clusters")
            return await step(page, await step(page, login))

        async with calling(server) as alice, calling(server) as victim:

            async def signs_in():  # The API server fetches the provider's keys after it starts.
                back = URL(await step(alice, await callback_of(alice)))
                return "token" in back.query and back

            back = await eventually(signs_in)
            assert (back.path, back.fragment) == ("/", "/clusters")
            assert await alice.refusal("GET", "overview") == (401, "signed-out")
            alice.session.headers["Authorization"] = f"Bearer {back.query['token']}"
            session = await alice.get("session")
            assert (session["user"], session["methods"]) == (
                "alice@example.test",
                ["token", "oidc"],
            )
            assert session["expires"] < time.strftime("%FT%TZ", time.gmtime(time.time() + 3600))
            assert (await alice.get("overview"))["bundles"] == []

            await callback_of(victim)
            assert await step(victim, await callback_of(alice)) == "/?error=oidc-failed"
            for spoil, error in (
                ({"nonce": "other"}, "failed"),
                ({"aud": "other"}, "failed"),
                ({"iss": "https://other.example.test"}, "failed"),
                ({"exp": 1}, "failed"),
                ({"email_verified": False}, "untrusted"),
            ):
                provider.spoil = spoil
                assert await step(victim, await callback_of(victim)) == f"/?error=oidc-{error}"
            provider.spoil, provider.signer = {}, RSAKey.generate_key(2048)
            assert await step(victim, await callback_of(victim)) == "/?error=oidc-failed"
            state = URL(await callback_of(victim)).query["state"]
            denied = (victim.base / "auth/callback").with_query(state=state, error="access_denied")
            assert await step(victim, denied) == "/?error=oidc-denied"
            assert (await victim.get("session"))["signedIn"] is False
    assert SECRET not in caplog.text
