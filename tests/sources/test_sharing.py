"""What the loaders of one hub share, and the limits on each of them."""

import asyncio
import gzip
import json
import os
import sys
import time
from functools import partial

import pytest

from flotil.errors import InputError
from flotil.manifests import limits
from flotil.sources import programs, sharing
from flotil.sources.content import SourceTree
from flotil.sources.helm import index
from flotil.sources.inputs import SpecSource
from flotil.sources.loader import Loader
from flotil.sources.model import ConfigReader, SourceAccess
from flotil.sources.remote.credentials import credentials_from
from flotil.sources.session import SourceContext
from flotil.sources.sharing import RecentAnswers, accepting_answers_since
from flotil.spec import spec_from_mapping
from flotil.util import workers
from flotil.util.slots import slot
from tests.sources.git_hosts import git_host
from tests.sources.helpers import SITE, declared, loaded, manifest, names_in, refused
from tests.support import servers

pytestmark = pytest.mark.usefixtures("home")


class Asker:
    """Each request waits to be answered by the test."""

    def __init__(self):
        self.answers, self.requests, self.given = RecentAnswers(10), [], []

    async def _ask(self, last):
        self.given.append(last)
        self.requests.append(answer := asyncio.get_running_loop().create_future())
        return await answer

    async def start(self, key="k", since=None, **options):
        async def get():
            with accepting_answers_since(time.monotonic() if since is None else since):
                return await self.answers.get(key, self._ask, len, **options)

        task = asyncio.create_task(get())
        await self.settle()
        return task

    async def settle(self):
        for _ in range(10):
            await asyncio.sleep(0)

    async def answer(self, value):
        self.requests[-1].set_result(value)
        await self.settle()


async def test_those_who_come_during_a_request_share_the_next_one():
    asker = Asker()
    first, *later = [await asker.start(patience=None) for _ in range(4)]
    await asker.answer("old")
    await asker.answer("new")
    assert await asyncio.gather(first, *later) == ["old", "new", "new", "new"]
    assert asker.given == [None, "old"]


async def test_a_request_that_hangs_is_not_awaited_for_long():
    asker = Asker()
    hung, second = await asker.start(), await asker.start(patience=0)
    await asker.answer("new")
    asker.requests[0].set_result("old")
    assert (await second, await hung, await (await asker.start(since=0))) == ("new", "old", "new")


async def test_a_failure_is_shared_but_a_cancellation_is_not():
    asker = Asker()
    first, second, third = [await asker.start(since=0) for _ in range(3)]
    first.cancel()
    await asker.settle()
    asker.requests[1].set_exception(InputError("away"))
    for each in (second, third):
        with pytest.raises(InputError, match="away"):
            await each
    assert len(asker.requests) == 2


async def test_the_least_recently_used_answers_make_room(monkeypatch):
    asker = Asker()

    async def asks(key):
        before, task = len(asker.requests), await asker.start(key, since=0)
        if not task.done():
            await asker.answer("1234")
        return len(asker.requests) > before

    assert [await asks(key) for key in "abacab"] == [True, True, False, True, False, True]
    monkeypatch.setattr(sharing, "_UNUSED_SECONDS", 0)
    assert [await asks(key) for key in "ba"] == [False, True]


def tenant_of(access, tenant="team", **secret):
    return access, ConfigReader(servers.FakeShelf(login=servers.login(**secret)), tenant)


@pytest.mark.long
async def test_a_commit_is_fetched_once_for_a_tenant_and_never_for_another_login(tmp_path):
    access = SourceAccess(local=False)

    async def load(path, *arguments, **secret):
        async with Loader(*tenant_of(access, *arguments, **secret)) as loader:
            return names_in(await loader.load(declared(host.source("r", path=path)), SITE))

    def asked(command):
        return sum(f"command={command}".encode() in each.body for each in host.server.requests)

    with git_host(tmp_path, {servers.BASIC}) as host, accepting_answers_since(0):
        host.repository("r", {f"{name}/a.yaml": manifest(name) for name in "abc"})
        assert await asyncio.gather(*map(load, "abc")) == [["a"], ["b"], ["c"]]
        assert (asked("ls-refs"), asked("fetch")) == (1, 1)
        with pytest.raises(InputError, match="refused access"):
            await load("a", password="wrong")
        assert await load("a", "other") == ["a"]
        assert (asked("ls-refs"), asked("fetch")) == (2, 2)


KUSTOMIZE = {
    "app/kustomization.yaml": "resources: [../base]\nconfigMapGenerator: [{name: g, envs: [e]}]",
    "app/e": "A=1",
    "base/kustomization.yaml": "resources: [a.yaml]\ntransformers: [labels.yaml]",
    "base/a.yaml": manifest("a"),
    "base/labels.yaml": "{apiVersion: builtin, kind: PatchTransformer, path: patch}",
    "base/patch": manifest("a"),
}
CHART = {"app/Chart.yaml": "{name: a, version: 1.0.0}", "app/files/x": "x", "values.yaml": "a: 1"}


@pytest.mark.parametrize(
    ("source", "read"),
    [
        ({"path": "app"}, {"app/a.yaml": manifest("a"), "app/more/b.json": "{}"}),
        ({"kustomize": "app"}, KUSTOMIZE),
        ({"kustomize": "app", "build": {"generate": True}}, {"app/a.yaml": manifest("a")}),
        ({"helm": {"chart": "app", "valuesFiles": ["values.yaml"]}}, CHART),
    ],
)
async def test_the_digest_covers_the_files_that_are_read_and_no_other(tmp_path, source, read):
    async def digest_after(files):
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            with (tmp_path / name).open("ab") as file:
                file.write(data.encode() if isinstance(data, str) else data)
        [spec] = spec_from_mapping({"sources": [source]}).sources
        async with Loader(*tenant_of(SourceAccess(local=False))) as loader:
            return await loader.digest_files(
                [SpecSource(spec, tmp_path, SourceTree(tmp_path, "r"))]
            )

    seen = [await digest_after(read)]
    assert await digest_after({"README.md": "new", "other/a.yaml": manifest("other")}) == seen[0]
    for name in read:
        seen.append(await digest_after({name: "\n\n"}))
        assert seen[-1] not in seen[:-1], name


async def test_the_digests_change_when_two_links_trade_their_folders(tmp_path):
    root, links, seen = tmp_path.resolve(), ("live", "standby"), []
    specs = spec_from_mapping({"sources": [{"kustomize": link} for link in links]}).sources
    sources = [SpecSource(each, root, SourceTree(root, "r")) for each in specs]
    for name in "ab":
        (root / name).mkdir()
        (root / name / "kustomization.yaml").write_text(f"resources: []\nnamePrefix: {name}")
    for folders in ("ab", "ba"):
        for link, name in zip(links, folders, strict=True):
            (root / link).unlink(missing_ok=True)
            (root / link).symlink_to(name)
        async with Loader(*tenant_of(SourceAccess(local=False))) as loader:
            seen.append(sorted((await loader.digest_files(sources))[""]))
    assert seen[0] != seen[1]


def index_of(*charts, version="1.0.0"):
    sections = (f"  {x}:\n  - urls:\n    - {x}.tgz\n\n    version: {version}\n" for x in charts)
    return f"apiVersion: v1\nentries:\n{''.join(sections)}generated: now\n".encode()


async def versions(server, access, chart, tenant="team", **secret):
    context = SourceContext(*tenant_of(access, tenant))
    data = {key: text.encode() for key, text in servers.login(**secret).items()}
    with context.quota():
        url = f"{server.url}/index.yaml"
        found = await index.fetch_index(url, "index", credentials_from(data, "login"), context)
        return await found.versions(chart, tenant)


@pytest.mark.parametrize(
    ("header", "condition"), [("ETag", "If-None-Match"), ("Last-Modified", "If-Modified-Since")]
)
async def test_an_index_is_downloaded_again_only_if_it_has_changed(tmp_path, header, condition):
    served, statuses, access = ["1.0.0"], [], SourceAccess(local=False)

    def answer(request):
        statuses.append(304 if request.headers.get(condition) == served[0] else 200)
        body = gzip.compress(index_of("a", "b", version=served[0])) * (statuses[-1] == 200)
        return statuses[-1], {header: served[0], "Content-Encoding": "gzip"}, body

    with servers.https_server(tmp_path, answer) as server:
        get = partial(versions, server, access)
        assert [await get("a"), await get("b")] == [{"1.0.0": (f"{x}.tgz", "")} for x in "ab"]
        served[0] = "2.0.0"
        assert list(await get("a")) == list(await get("a", "other")) == ["2.0.0"]
        assert statuses == [200, 304, 200, 200]
        with accepting_answers_since(time.monotonic(), expects_change=True):
            await get("a")
        assert statuses[4:] == [304 if header == "ETag" else 200]
        with pytest.raises(InputError, match="401"), accepting_answers_since(0):
            await get("a", password="wrong")


@pytest.mark.parametrize("block", [1, 7, 1000])
async def test_only_the_wanted_chart_of_an_index_is_parsed(monkeypatch, block):
    monkeypatch.setattr(index, "_BLOCK", block)
    found = index.Index("index")
    found.file.write(index_of("a", "ab", "c").replace(b"- ab.tgz", b"- [broken"))
    found.file.flush()
    for chart in "ac":
        assert await found.versions(chart, "") == {"1.0.0": (f"{chart}.tgz", "")}
    with pytest.raises(InputError, match=r"index:\d+"):
        await found.versions("ab", "")


@pytest.mark.long
async def test_an_index_in_another_layout_is_parsed_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_SMALL", 0)
    served = [b'{"entries": {"a": [{"version": "1.0.0", "urls": ["a.tgz"]}]}}']
    with servers.https_server(tmp_path, lambda _: (200, {}, served[0])) as server:
        get = partial(versions, server, SourceAccess(local=False), "a")
        assert await get() == {"1.0.0": ("a.tgz", "")}
        served[0] = b"entries: [%s]" % (b"[]," * 2_000_000)
        monkeypatch.setattr(index, "_WHOLE_INDEX", workers.Limits(64, 600))
        with pytest.raises(InputError, match="limit of 64 MiB"):
            await get()


async def test_a_whole_index_leaves_no_parsed_chart_in_memory():
    found = index.Index("index")
    charts = {x: [{"version": "1.0.0", "urls": [f"{x}.tgz"]}] for x in "ab"}
    found.file.write(json.dumps({"entries": charts}).encode())
    found.file.flush()
    assert await found.versions("a", "") == {"1.0.0": ("a.tgz", "")}
    assert "b.tgz" not in repr(vars(found))
    assert await found.versions("b", "") == {"1.0.0": ("b.tgz", "")}
    assert await found.versions("c", "") == {}


async def test_an_index_counts_against_the_quota_before_it_is_read(monkeypatch):
    monkeypatch.setattr(index, "_MAX_CHARTS", 2)
    monkeypatch.setattr(index, "read_index", None)
    found = index.Index("index")
    found.file.write(index_of("a", "b", "c"))
    found.file.flush()
    monkeypatch.setattr(limits, "HUB_BYTES", found.size)
    with limits.quota_for("team"), pytest.raises(InputError, match="need more than the limit"):
        await found.versions("a", "team")
    assert found._sections == {}


async def test_a_tenants_sources_together_have_a_limit_on_memory(monkeypatch):
    monkeypatch.setattr(limits, "HUB_BYTES", limits.MIB)
    files = {f"{n}.yaml": manifest(n).decode() + f"x: [{'[],' * 2000}]" for n in "ab"}
    source = {"secret": {"name": "app"}}
    assert names_in(await loaded(source, app={"a.yaml": files["a.yaml"]})) == ["a"]
    assert names_in(await loaded(source, SourceAccess(), app=files)) == ["a", "b"]
    error = await refused(source, app=files)
    assert "b.yaml: with this, the sources need more than the limit of 1 MiB" in error.message


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc")
@pytest.mark.parametrize(
    ("code", "limit"),
    [("x = b'a' * (80 << 20); time.sleep(600)", "64 MiB"), ("while True: pass", "0.5 s of CPU")],
)
async def test_a_tenants_program_is_ended_with_its_children_at_a_limit(monkeypatch, code, limit):
    monkeypatch.setattr(programs, "HUB_MEMORY", 64 * limits.MIB)
    monkeypatch.setattr(programs, "HUB_CPU", 0.5 if "CPU" in limit else 600)
    argv = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, f"import time\n{code}"]
    with limits.quota_for("team"), pytest.raises(InputError, match=f"x: sh .* limit of {limit}"):
        await programs.run(argv, name="x", env=os.environ)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory")
async def test_a_worker_fails_alone_at_its_limits_and_is_otherwise_used_again():
    call = partial(workers.call, limits=workers.Limits(128, 600), tenant="team")
    assert await call(os.getpid) == await call(os.getpid) != os.getpid()
    with pytest.raises(ValueError, match="invalid literal"):
        await call(partial(int, "x"))
    with pytest.raises(workers.LimitError, match="limit of 128 MiB"):
        await call(partial(bytearray, 1 << 28))
    with pytest.raises(workers.LimitError, match=r"limit of 0\.1 s"):
        await call(partial(sum, range(1 << 60)), limits=workers.Limits(128, 0.1))
    assert await call(partial(int, "1")) == 1


async def test_one_tenant_cannot_take_every_slot():
    running, done = [], asyncio.Event()

    async def work(tenant):
        async with slot("test", tenant, 2):
            running.append(tenant)
            await done.wait()

    tasks = [asyncio.create_task(work(tenant)) for tenant in "aaaabc"]
    await asyncio.sleep(0)
    assert running == ["a", "a", "b"]
    done.set()
    await asyncio.gather(*tasks)
