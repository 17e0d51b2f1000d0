"""A hub tells of each change of state once, and no destination can hold up a rollout."""

import asyncio
import contextlib

import pytest

from tests.controller.projects import app, document, text
from tests.controller.test_rollback import GATED, reconciled
from tests.controller.world import metric, settings, until_version, version_on
from tests.notify.sinks import ALL, HEALTH, PRIVATE, running_sink, to
from tests.support import objects
from tests.support.harness import eventually

pytestmark = pytest.mark.long

TIMING = {"settle": 0.2}


async def destination(subject, secret="chat"):
    found = (await subject.status()).get("notifications", [])
    return next((each for each in found if each["secret"] == secret), {})


async def until_error(subject, secret, saying):
    async def is_reported():
        return saying in (await destination(subject, secret)).get("error", "")

    await eventually(is_reported)


async def until_delivered(subject):
    async def is_empty():
        return (found := await destination(subject)) and not found.get("messages")

    await eventually(is_empty)


async def test_each_state_is_told_once_across_retries_restarts_and_leaders(
    world, sink, monkeypatch
):
    monkeypatch.setattr("flotil.controller.notify.delivery._GRACE", 150)
    monkeypatch.setattr("flotil.notify.http.SECONDS", 150)
    await world.register_both()
    await world.put(sink.secret())
    options = {"hosts": (sink.host,), "timing": TIMING, "dashboard_url": "https://flotil.test/"}
    async with contextlib.AsyncExitStack() as first:
        await first.enter_async_context(world.controller(**options))
        sink.answer = 503
        shop = await world.bundle("shop", settings("bad"), notify=[to()], readinessChecks=[HEALTH])
        await until_error(shop, "chat", "HTTP status 503")
        async with world.controller(**options):
            await first.aclose()
            sink.answer = 200
            told = await sink.until("failure")
            await until_delivered(shop)
    assert len({each.body for each in sink.attempts}) == 1
    assert told["link"] == f"https://flotil.test/#/bundles/{world.namespace}/shop"
    assert all(word in told["text"] for word in ("one: ", "health", "1 more"))

    async with world.controller(**options) as manager:
        await reconciled(shop)
        await shop.publish(settings("1"))
        await sink.until("failure", "recovery")
        await shop.change(rollout=GATED | {"onFailure": "rollback"})
        await shop.until()
        await shop.publish(settings("2"))
        token = await shop.asked()
        assert token in (await sink.until("failure", "recovery", "approval"))["text"]
        await shop.annotate("approve", token)
        await until_version(world.two, "2")
        await shop.until()
        await shop.publish(settings("bad"))
        told = await sink.until("failure", "recovery", "approval", "rollback")
        assert all(word in told["text"] for word in ("health", "one returned to"))
        await until_delivered(shop)
        assert metric(manager, "flotil_notifications_total", result="sent") == 3

        async def answer_during_shutdown():
            await eventually(manager.why_not_ready)
            sink.answer = 200
            sink.released.set()

        sink.answer, sent = "hang", len(sink.attempts)
        await shop.change(rollout=None)
        await shop.publish(settings("3"))
        await eventually(lambda: len(sink.attempts) > sent)
        answering = asyncio.create_task(answer_during_shutdown())
    await answering
    assert sink.events[4:] == ["recovery"]
    assert (await destination(shop)).keys() == {"id", "secret", "told"}


async def test_a_dead_or_forbidden_destination_delays_nothing_and_shows_no_url(world, sink, caplog):
    await world.register("one", world.one)
    async with running_sink() as dead, running_sink() as forbidden:
        dead.answer = "hang"
        for secret in (sink.secret(), dead.secret("dead"), forbidden.secret("forbidden")):
            await world.put(secret)
        async with world.controller(hosts=(sink.host, dead.host), timing=TIMING, workers=1):
            shop = await world.bundle("shop", settings("1"))
            before = await shop.until(), (await shop.targets())["one"]["status"]["content"]
            await shop.change(
                notify=[to(name, *ALL) for name in ("dead", "forbidden", "late", "chat")]
            )
            await sink.until("success")
            after = await shop.until(), (await shop.targets())["one"]["status"]["content"]
            assert (after[0]["rolloutId"], after[1]) == (before[0]["rolloutId"], before[1])
            await eventually(lambda: dead.attempts)
            await shop.publish(settings("2"))
            await sink.until("success", "success")
            await until_error(shop, "forbidden", "is not allowed")
            await until_error(shop, "late", "not found")
            await world.put(sink.secret("late"))
            await sink.until(*["success"] * 4)

            async def is_contested():
                if await version_on(world.one) == "2":
                    await world.one.patch(settings(""), {"data": {"version": "edited"}})
                return (await shop.status()).get("reason") == "Drifted"

            await eventually(is_contested)
            await eventually(lambda: "drift" in sink.events)
            assert "keeps changing" in sink.taken[sink.events.index("drift")].json["data"]["text"]
            assert "NotifyFailed" in await shop.events()
            dead.released.set()
        assert not forbidden.attempts
    said = await world.all_that_is_said() + caplog.text
    assert PRIVATE not in said
    assert forbidden.host not in said.replace(sink.host, "").replace(dead.host, "")


async def test_one_commit_makes_one_message_and_its_files_use_only_allowed_secrets(
    world, git, sink
):
    await world.register("one", world.one)
    for name in ("chat", "unlisted"):
        await world.put(sink.secret(name))
    defaults = {"namespace": world.namespace, "readinessChecks": [HEALTH], "notify": [to()]}
    spec = {"bundles": ["bundles/*.yaml"], "defaults": defaults, "notify": [to("unlisted")]}
    commit = git.commit(
        {"flotil.yaml": text(document("Project", world.namespace, **spec))}
        | app("a", settings("bad"))
        | app("b", objects.config_map("b"), dependsOn=[{"name": "a"}])
        | app("c", objects.job("c", simulate="fail"), readinessChecks=[])
    )
    async with world.controller(hosts=(git.server.host, sink.host), timing=TIMING):
        project = await git.project(allowedSecrets=["chat"])
        told = await sink.until("failure")
        assert [each["bundle"] for each in told["results"]] == ["a", "c"]
        assert (told["kind"], told["commit"]) == ("Project", commit)
        assert told["link"].endswith(f"/platform/commit/{commit}")
        await until_error(project, "unlisted", "does not allow its files")

        refused = git.commit({"bundles/a.yaml": "kind: Bundle\nspec: ["})
        await project.annotate("reconcile", refused)
        told = await sink.until("failure", "failure")
        assert (told["commit"], "bundles/a.yaml" in told["text"]) == (refused, True)
        await project.push(app("a", settings("1")) | app("c", objects.config_map("c")))
        told = await sink.until("failure", "failure", "recovery")
        assert [each["bundle"] for each in told["results"]] == ["", "a", "c"]
