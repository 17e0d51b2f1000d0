"""The dashboard's views and actions on a hub whose controller is running."""

import base64

import pytest

from tests.controller.world import settings, until_version, version_on
from tests.support import objects as o
from tests.ui.support import calling, dashboard, nodes, states, text_of

pytestmark = pytest.mark.long

STAGES = [
    {"name": "canary", "clusters": {"selector": {"matchLabels": {"ring": "canary"}}}},
    {"name": "rest", "approval": True},
]


async def test_a_staged_rollout_is_shown_approved_and_rolled_back(world):
    await world.register_both()
    shop, one = f"{world.namespace}/shop", f"argocd/{world.namespace}/one"
    await world.bundle("db", settings("1", "db"))
    options = {"rollout": {"stages": STAGES}, "dependsOn": [{"name": "db"}]}
    app = await world.bundle("shop", settings("1"), **options)
    async with world.controller(), dashboard(world) as server, calling(server) as page:

        def until(check):
            return page.until("bundle", check, bundle=shop)

        await until(lambda b: b["approvals"])
        await page.act(action="approve", bundle=shop)
        await until(lambda b: b["state"] == "Ready" and b["severity"] == "ok")

        await app.publish(settings("2"))
        found = await until(lambda b: b["approvals"] and b["stages"][1]["approval"])
        assert [(s["name"], s["state"], s["ready"]) for s in found["stages"]] == [
            ("canary", "Done", 1),
            ("rest", "AwaitingApproval", 0),
        ]
        assert (found["severity"], found["stages"][0]["clusters"]) == ("warning", [one])
        assert [(d["name"], d["state"]) for d in found["dependsOn"]] == [("db", "Ready")]
        assert sorted(cell["pending"] for cell in found["cells"]) == [False, True]
        overview = await page.get("overview")
        ours = [b["name"] for b in overview["bundles"] if b["namespace"] == world.namespace]
        assert ours == ["shop", "db"]
        pending = await page.until(
            "pending",
            lambda p: p["groups"] and '"2"' in text_of(p["groups"][0]["changes"]),
            bundle=shop,
        )
        assert pending["groups"][0]["clusters"] == ["two"]

        request = {"action": "approve", "bundle": shop}
        shown = await page.preview(**request)
        token = await app.asked()
        await app.publish(settings("3"))
        await app.asked(other_than=token)
        stale = request | {"digest": shown["digest"]}
        assert await page.refusal("POST", "actions/confirm", stale) == (409, "plan-changed")
        assert await page.refusal("POST", "actions/confirm", request) == (400, "input")
        assert await version_on(world.two) == "1"
        await page.act(**request)
        await until_version(world.two, "3")
        await until(lambda b: b["state"] == "Ready")

        history = await page.until(
            "history", lambda h: len(h["history"]) == 3, bundle=shop, cluster=one
        )
        assert [each["number"] for each in history["history"]] == [3, 2, 1]
        diff = await page.get("diff", bundle=shop, cluster=one, **{"from": 1, "to": 3})
        assert text_of(diff["changes"]) == '~ data.version: "1" -> "3"'

        await page.act(action="suspend", bundle=shop, message="<b>freeze</b>")
        found = await until(lambda b: b["state"] == "Suspended")
        assert "<b>freeze</b>" in found["suspended"]
        await page.act(action="resume", bundle=shop)
        await until(lambda b: b["state"] == "Ready")
        await page.act(action="suspend", bundle=shop, cluster=one)
        await until(lambda b: states(b)["one"] == "Paused")
        await page.until(
            "target", lambda t: t["actions"][0]["action"] == "resume", bundle=shop, cluster=one
        )
        await page.act(action="resume", bundle=shop, cluster=one)
        await until(lambda b: b["state"] == "Ready" and set(states(b).values()) == {"Ready"})
        await page.act(action="reconcile", bundle=shop)
        shown = await page.act(action="rollback", bundle=shop, message="bad")
        assert {change["action"] for g in shown["groups"] for change in g["changes"]} == {"update"}
        found = await until(lambda b: set(states(b).values()) == {"RolledBack"})
        assert (found["held"]["message"], await version_on(world.two)) == ("bad", "1")


async def test_objects_are_shown_down_to_pods_without_any_secret(world):
    await world.register("one", world.one)
    shop = {"bundle": f"{world.namespace}/shop", "cluster": f"argocd/{world.namespace}/one"}
    old, new, edited, foreign = "first-s3cret", "second-s3cret", "edited-s3cret", "other-s3cret"
    await world.one.create(o.secret("foreign", word=foreign))
    web = o.deployment("web")
    [container] = web["spec"]["template"]["spec"]["containers"]
    container["envFrom"] = [{"secretRef": {"name": "foreign"}}]
    app = await world.bundle(
        "shop", web, settings("1"), o.secret("login", word=old), drift="report"
    )
    async with world.controller(), dashboard(world) as server, calling(server) as page:
        await app.until()
        await app.publish(web, settings("1"), o.secret("login", word=new))
        await app.until(number=2)
        copy = {"kubectl.kubernetes.io/last-applied-configuration": "forgotten-s3cret"}
        await world.one.patch(web, {"metadata": {"annotations": copy}})
        change = {"stringData": {"word": edited}, "metadata": {"annotations": {"a": "any-s3cret"}}}
        await world.one.patch(o.secret("login"), change)
        await world.one.patch(settings("1"), {"data": {"version": "<i>9</i>"}})
        live = await world.one.get(web)
        about = {
            "kind": "Deployment",
            **{k: live["metadata"][k] for k in ("name", "namespace", "uid")},
        }
        message = f"<img src=x> tried {old}, {new}, {edited} and {foreign}"
        event = {"involvedObject": about, "type": "Warning", "reason": "Login", "message": message}
        await world.one.create(o.obj("v1", "Event", "login", **event))

        def is_complete(target):
            drifted = [n for n in target["objects"] if n["drift"] == "Drifted"]
            return len(drifted) == 2 and any(e["reason"] == "Login" for e in target["events"])

        target = await page.until("target", is_complete, **shop)
        kinds = [node["object"]["kind"] for node in nodes(target["objects"])]
        assert kinds == ["ConfigMap", "Secret", "Deployment", "ReplicaSet", "Pod"]
        [event] = [each for each in target["events"] if each["reason"] == "Login"]
        assert event["message"] == "<img src=x> tried ***, ***, *** and ***"
        details = {
            node["object"]["kind"]: await page.get("object", object=node["id"], **shop)
            for node in nodes(target["objects"])
        }
        assert text_of([details["ConfigMap"]["drift"]]) == '~ data.version: "<i>9</i>" -> "1"'
        assert "data.word" in text_of([details["Secret"]["drift"]])
        assert "example.test/app:1" in details["Pod"]["manifest"]
        assert "managedFields" not in details["Pod"]["manifest"]
        assert "data.word" in text_of((await page.get("diff", **shop))["changes"])
        await page.get("history", **shop)
        other = f"/Secret/{world.namespace}/foreign"
        assert await page.refusal("GET", "object", object=other, **shop) == (404, "not-found")

        said = "".join(page.seen)
        encoded = (base64.b64encode(each.encode()).decode() for each in (old, new, edited, foreign))
        assert not [each for each in ("s3cret", *encoded) if each in said]
