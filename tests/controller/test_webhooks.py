"""A signed push has its tenant's sources polled at once. GitHub and GitLab are mocks."""

import asyncio
import json
from urllib.parse import urlencode

import aiohttp
import pytest

from bench.gitea import running_gitea
from flotil.controller.runtime.sharding import LeaseTiming
from flotil.controller.webhooks import receiver
from flotil.controller.webhooks.senders import is_signed, read_push
from flotil.notify.signatures import sign
from tests.controller.projects import app, project_files, text
from tests.controller.world import metric, settings, until_version, version_on
from tests.notify.sinks import HEALTH, to
from tests.support import objects
from tests.support.harness import eventually

KEY = "It's a Secret to Everybody"
# This is the example in GitHub's documentation, for that key.
BODY, DIGEST = b"Hello, World!", "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
HTTPS, SSH = "https://git.test/team/app.git", "git@git.test:team/app.git"
GITHUB = {"ref": "refs/heads/main", "repository": {"clone_url": HTTPS, "ssh_url": SSH, "id": 1}}
GITLAB = {"ref": "refs/heads/main", "project": {"git_http_url": HTTPS, "git_ssh_url": SSH}}


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("X-Hub-Signature-256", f"sha256={DIGEST}"),
        ("X-Signature", f"sha256={DIGEST}"),
        ("X-Gitea-Signature", DIGEST),
        ("X-Gitlab-Token", KEY),
    ],
)
def test_each_senders_signature_is_checked(header, value):
    assert is_signed({header: value}, BODY, KEY.encode())
    assert not is_signed({header: value}, BODY, b"another key")
    assert not any(is_signed({header: v}, BODY, KEY.encode()) for v in ("", value[:-1], "é\udcff"))
    assert is_signed({header: value}, BODY + b" ", KEY.encode()) == (header == "X-Gitlab-Token")


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"X-GitHub-Event": "push"}, json.dumps(GITHUB)),
        ({"X-GitHub-Event": "push"}, urlencode({"payload": json.dumps(GITHUB)})),
        ({"X-Gitlab-Event": "Push Hook"}, json.dumps(GITLAB)),
        ({}, '{"repository": "https://ci:token@git.test/team/app", "ref": "refs/heads/main"}'),
    ],
)
def test_only_the_repository_and_the_ref_are_read(headers, body):
    assert read_push(headers, body.encode()) == (
        ("https://git.test/team/app",),
        ("refs/heads/main",),
    )
    assert read_push({"X-GitHub-Event": "ping"}, body.encode()) is None


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{}", b'{"repository": 1}', b"payload=\xff", b'{"a":' + b"[" * 100_000]
)
def test_a_bad_body_is_refused(body):
    with pytest.raises(ValueError):  # noqa: PT011
        read_push({}, body)


def hook_secret(name="push", key=KEY, **meta):
    return objects.with_meta(objects.secret(name, key=key), labels={receiver.LABEL: "true"}, **meta)


@pytest.mark.long
async def test_any_replica_takes_a_push_for_its_own_tenant_within_limits(world, git, monkeypatch):
    monkeypatch.setattr(receiver, "BURST", 8)
    monkeypatch.setattr(receiver, "PER_SECOND", 0)
    rival, ours = await world.tenant(), world.namespace
    await world.register("one", world.one)
    for secret in (
        hook_secret(),
        hook_secret(namespace=rival, key=KEY[::-1]),
        hook_secret("short", "k"),
    ):
        await world.put(secret)
    await world.put(objects.secret("unlabelled", key=KEY))
    git.commit({"all.yaml": text(settings("1"))})
    push = json.dumps({"repository": git.source["url"]}).encode()
    # A change of leader would poll every source.
    listening = {"webhook_listen": "127.0.0.1:0", "timing": {"leases": LeaseTiming(lease=120)}}
    async with (
        git.controller(**listening) as leader,
        git.controller(**listening) as other,
        aiohttp.ClientSession() as session,
    ):

        async def post(hook, key=KEY, body=push, at=leader, data=None):
            url, headers = (
                f"http://{at.webhook_address}/hooks/{hook}",
                {"X-Signature": sign(key.encode(), body)},
            )
            async with session.post(url, data=data or body, headers=headers) as reply:
                return reply.status, await reply.text()

        shop = await world.bundle("shop", sources=[{"git": git.source}], interval="24h")
        await shop.until()
        await until_version(world.one, "1")
        git.commit({"all.yaml": text(settings("2"))})
        wrong = await post(f"{ours}/push", KEY[::-1])
        assert wrong[0] == 401
        for hook, key in (("unlabelled", KEY), ("short", "k"), ("absent", "")):
            assert await post(f"{ours}/{hook}", key) == wrong
        assert await post(f"{rival}/push", KEY[::-1]) == (
            202,
            "polling for 0 Bundles and Projects\n",
        )
        assert await version_on(world.one) == "1"

        assert metric(other, "flotil_leader") == 0
        await eventually(lambda: other._hub.cache.bundles.items.get((ours, "shop")))
        assert "polling for 1 " in (await post(f"{ours}/push", at=other))[1]
        await until_version(world.one, "2")

        assert (await post(f"{ours}/push", body=b"nonsense"))[0] == 400
        monkeypatch.setattr(receiver, "MAX_BYTES", 1000)

        async def chunks():
            yield b" " * 1001

        for data in (b" " * 1001, chunks()):
            assert (await post(f"{ours}/push", data=data))[0] == 413
        assert [(await post(f"{ours}/push", "wrong"))[0] for _ in range(8)] == [401] * 7 + [429]
        assert [(await post(f"{rival}/push", KEY[::-1]))[0] for _ in range(8)] == [202] * 7 + [429]
        git.commit({"all.yaml": text(settings("3"))})
        assert (await post(f"{ours}/push"))[0] == 202
        await until_version(world.one, "3")


@pytest.fixture
def gitea():
    with running_gitea() as server:
        yield server


@pytest.mark.long
async def test_a_push_to_gitea_reaches_a_member_and_its_commit_gets_a_status(gitea, world):
    async def push(version):
        shop = app("shop", settings(version), interval="24h", readinessChecks=[HEALTH])
        commit = gitea.commit(project_files(world.namespace) | shop)
        await asyncio.to_thread(gitea.push)
        return commit

    async def until_status(commit, state):
        async def last():
            await asyncio.sleep(0.3)  # Each request costs Gitea a process.
            found = await asyncio.to_thread(gitea.statuses, commit)
            return found and found[-1]["status"] == state and found[-1]

        return await eventually(last, 300)

    await world.register("one", world.one)
    await world.put(hook_secret())
    await world.put(objects.secret("gitea", url=gitea.url, token=gitea.token))
    first = await push("1")
    options = {"webhook_listen": "127.0.0.1:0", "dashboard_url": "https://flotil.test"}
    async with world.controller(hosts=(gitea.host,), **options) as manager:
        spec = {
            "source": {"git": {"url": gitea.repository, "branch": "main"}},
            "interval": "24h",
            "notify": [to("gitea", commitStatus={"provider": "gitea"})],
        }
        await world.put(objects.obj("flotil.dev/v1alpha1", "Project", "platform", spec=spec))
        await until_status(first, "success")
        gitea.add_webhook(f"http://{manager.webhook_address}/hooks/{world.namespace}/push", KEY)

        second = await push("2")
        await until_version(world.one, "2")
        status = await until_status(second, "success")
        assert status["context"] == "flotil/project/platform"
        assert status["target_url"] == f"https://flotil.test/#/projects/{world.namespace}/platform"
        assert (
            "shop failed: one: "
            in (await until_status(await push("bad"), "failure"))["description"]
        )
        assert metric(manager, "flotil_webhooks_total", status="202") >= 2
