"""What the dashboard refuses, and the decisions that need no cluster."""

import asyncio
import contextlib

import aiohttp
import pytest
from yarl import URL

from flotil import ui
from flotil.errors import ClusterError, InputError
from flotil.fleet import Fleet
from flotil.kube import Config
from flotil.ui.access.oidc import _own_page
from flotil.ui.documents import Cell
from flotil.ui.sources import states
from flotil.ui.sources.cache import SharedReads
from tests.ui.support import calling, dead_address, kubeconfig_for

VIEWS = "overview clusters bundle pending target object history diff events unknown"


@pytest.fixture
def fleet(tmp_path):
    with dead_address() as address:
        kubeconfig = kubeconfig_for(tmp_path / "config", dead=Config("dead", address))
        yield Fleet.from_contexts("dead", kubeconfig=kubeconfig)


@contextlib.asynccontextmanager
async def stranger():
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        yield session


async def test_only_the_token_gives_data(fleet):
    async with ui.serve(fleet) as server, calling(server) as owner, stranger() as browser:

        async def status(path, **options):
            async with browser.get(owner.base.join(URL(path)), **options) as response:
                return response.status

        assert server.url.startswith(f"http://127.0.0.1:{server.port}/?token=")
        wrong = {"Authorization": "Bearer wrong"}
        assert {await status(f"/api/{view}", headers=wrong) for view in VIEWS.split()} == {401}
        assert [await status(path) for path in ("/", "/?token=", "/?token=é")] == [401] * 3
        assert await status(server.url) == 200
        # Another program on this host gets the cookie too, so that opens nothing but the page.
        assert [await status(path) for path in ("/", "/api/overview")] == [200, 401]
        assert (await owner.get("session"))["source"] == {"mode": "context", "title": "dead"}
        assert await status("/static/main.js") == 200
        for path in ("/static/..%2Fserver.py", "/static/%2Fetc%2Fhostname", "/static/"):
            assert await status(path) == 404


async def test_other_hosts_and_sites_are_refused(fleet):
    public = "https://flotil.example.test"
    async with ui.serve(fleet, url=public) as server, calling(server) as owner:
        assert server.url.startswith(f"{public}/?token=")
        hosts = "evil.test", "localhost.evil.test", "a@localhost", "flotil.example.test:8443", "["
        for host in hosts:
            refusal = await owner.refusal("GET", "overview", headers={"Host": host})
            assert refusal == (403, "foreign-host"), host
        for host in ("localhost:9", "[::1]:9", "flotil.example.test", "flotil.example.test:443"):
            assert (await owner.send("GET", "overview", headers={"Host": host}))[0] == 200, host

        request = {"action": "rollback", "bundle": "a/b", "digest": "0"}
        for headers in (
            {"Origin": "https://evil.test"},
            {"Origin": "null"},
            {"Origin": f"http://127.0.0.1:{server.port + 1}"},
            {"Sec-Fetch-Site": "same-site"},
            {"Content-Type": "text/plain"},
        ):
            refusal = await owner.refusal("POST", "actions/confirm", request, headers=headers)
            assert refusal == (403, "cross-site"), headers
        own = {"Host": "flotil.example.test", "Origin": public, "Sec-Fetch-Site": "same-origin"}
        refusal = await owner.refusal("POST", "actions/confirm", {}, headers=own)
        assert refusal == (400, "input")

        for path in ("", "static/main.js", "static/absent", "api/overview", "api/absent"):
            async with owner.session.get(owner.base / path) as response:
                policy = response.headers["Content-Security-Policy"]
                assert policy.startswith("default-src 'none'"), path
                assert "unsafe" not in policy


async def test_bad_requests_are_named(fleet):
    async with ui.serve(fleet) as server, calling(server) as owner:
        assert await owner.refusal("GET", "bundle") == (400, "input")
        for body in (
            [],
            {"action": "destroy", "bundle": "a/b"},
            {"action": "rollback"},
            {"action": "rollback", "bundle": "a/b", "project": "a/c"},
            {"action": "rollback", "bundle": "a/b", "to": 0},
            {"action": "rollback", "bundle": "a/b", "cluster": "context/dead"},
            {"action": "rollback", "bundle": "a/b", "takeOver": True},
            {"action": "suspend", "bundle": "a/b"},
        ):
            assert await owner.refusal("POST", "actions/preview", body) == (400, "input"), body


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"listen": "192.0.2.1:0"}, "in the clear"),
        ({"listen": "nonsense"}, "not an address"),
        ({"url": "http://flotil.example.test"}, "must use https"),
        ({"url": "https://example.test/flotil"}, "has a path"),
        ({"url": ""}, "not a URL"),
        ({"sign_in": ui.SignIn()}, "only a hub"),
    ],
)
async def test_unsafe_settings_are_refused(fleet, options, message):
    with pytest.raises(InputError, match=message):
        async with ui.serve(fleet, **options):
            pass


@pytest.mark.parametrize(
    ("given", "page"),
    [
        ("#/bundles/a/b?tab=history", "/#/bundles/a/b?tab=history"),
        ("/clusters", "/clusters"),
        *((bad, "/") for bad in ("//evil.test", "/\\evil.test", "https://evil.test", "/\t/e", "")),
    ],
)
def test_a_sign_in_returns_only_to_the_dashboard(given, page):
    assert _own_page(given) == page


def test_nothing_unknown_or_old_looks_healthy():
    ready = Cell(state="Ready", severity="ok", health="Current")
    assert states.severity_of("SomeNewReason") == "error"
    cells = {"a": ready, "b": states.stale(ready, "2026-01-01T00:00:00Z"), "c": ready}
    grouped = [(each.clusters, each.severity) for each in states.group_cells(cells)]
    assert grouped == [(("b",), "unknown"), (("a", "c"), "ok")]


async def test_viewers_share_one_read_and_keep_the_last_after_a_failure():
    calls, answer = [], asyncio.Event()

    async def read():
        calls.append(None)
        await answer.wait()
        if len(calls) > 1:
            raise ClusterError("down")
        return "value"

    reads = SharedReads(seconds=3600)
    leaving, *staying = (asyncio.create_task(reads.get("key", read)) for _ in range(5))
    await asyncio.sleep(0)
    leaving.cancel()
    answer.set()
    first, *others = *await asyncio.gather(*staying), await reads.get("key", read)
    assert (first.value, others, len(calls)) == ("value", [first] * 4, 1)
    reads._seconds = 0
    last = await reads.get("key", read)
    assert (last.value, last.time, last.error.message) == ("value", first.time, "down")
