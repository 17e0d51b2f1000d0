"""A shared dashboard, which runs under the rights that `flotil install` gives it."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from flotil import ui
from flotil.controller.install.rbac import DASHBOARD, dashboard_access
from flotil.controller.runtime import sharding
from flotil.kube import Client, is_allowed
from flotil.lifecycle.journal import LABEL, Journal
from flotil.lifecycle.move.record import ClusterIdentity, MoveRecord, MoveScope
from flotil.ui.access import viewer
from flotil.ui.sources import base
from tests.controller.projects import app as app_files
from tests.controller.projects import project_files
from tests.controller.world import settings
from tests.support import objects as o
from tests.support.harness import eventually
from tests.ui.support import calling, dashboard, dead_address, kubeconfig_for, states, user_token

pytestmark = pytest.mark.long


@pytest.fixture
async def shared(world, tmp_path, monkeypatch):
    """Starts the dashboard as its own account."""
    monkeypatch.setattr(viewer, "_REMEMBERED", 0.2)
    account, role, binding = dashboard_access(world.namespace)
    role, binding = (o.with_meta(each, name=world.namespace) for each in (role, binding))
    binding["roleRef"]["name"] = world.namespace
    for each in (account, role, binding):
        await world.put(each)
    config = replace(world.config_of(world.hub), token=await world.token(world.hub, DASHBOARD))
    async with Client(config) as client:
        await eventually(lambda: is_allowed(client, "list", "flotil.dev", "bundles", ""))
    kubeconfig = kubeconfig_for(tmp_path / "ui", **{world.sandbox.contexts[0]: config})
    yield lambda **options: dashboard(world, kubeconfig, **{"sign_in": ui.SignIn()} | options)
    await world.hub.delete(binding)
    await world.hub.delete(role)


async def test_each_person_sees_and_does_only_what_their_rbac_allows(world, shared):
    other = await world.tenant()
    await world.register("one", world.one, labels={"owner": "private-label"})
    await world.register("theirs", world.two, tenant=other)
    shop = {"bundle": f"{world.namespace}/shop", "cluster": f"argocd/{world.namespace}/one"}
    app = await world.bundle("shop", o.config_map("settings", version="private-value"))
    theirs = await world.bundle("their-app", settings("1"), tenant=other)
    tokens = [
        await user_token(world, "editor", "flotil-edit"),
        await user_token(world, "viewer", "flotil-view"),
        await user_token(world, "neighbour", "flotil-edit", tenant=other),
        await user_token(world, "nobody"),
    ]
    async with world.controller(), shared() as server, contextlib.AsyncExitStack() as stack:
        editor, viewing, neighbour, nobody, anonymous = [
            await stack.enter_async_context(calling(server, token)) for token in (*tokens, None)
        ]
        await app.until()
        await theirs.until()
        assert await anonymous.refusal("GET", "overview") == (401, "signed-out")
        for token in ("wrong", "", "a\nb"):
            refusal = await anonymous.refusal("POST", "session", {"token": token})
            assert refusal == (401, "bad-token")

        # The editor fills the cache, from which the others must get nothing.
        target = await editor.until("target", lambda t: t["objects"], **shop)
        node = {**shop, "object": target["objects"][0]["id"]}
        assert "private-value" in (await editor.get("object", **node))["manifest"]
        await editor.get("diff", **shop)

        overview = await viewing.until("overview", lambda v: v["bundles"] and not v["loading"])
        assert [each["name"] for each in overview["bundles"]] == ["shop"]
        assert [(c["name"], c["labels"]) for c in overview["clusters"]] == [("one", None)]
        target = await viewing.get("target", **shop)
        assert (target["error"]["code"], target["objects"]) == ("forbidden", [])
        for view in ("object", "history", "diff"):
            assert await viewing.refusal("GET", view, **node) == (403, "forbidden")
        offered = (await viewing.get("bundle", **shop))["actions"]
        assert {each["allowed"] for each in offered} == {False}
        request = {"action": "suspend", "bundle": shop["bundle"]}
        shown = await viewing.preview(**request)
        assert "flotil-edit" in shown["refusal"]["remedy"]
        confirmed = request | {"digest": shown["digest"]}
        assert await viewing.refusal("POST", "actions/confirm", confirmed) == (403, "forbidden")
        assert "private-" not in "".join(viewing.seen)

        for outsider, own in ((neighbour, ["their-app"]), (nobody, [])):
            assert [b["name"] for b in (await outsider.get("overview"))["bundles"]] == own
            await outsider.get("clusters")
            assert world.namespace not in "".join(outsider.seen[1:])
            for view in ("bundle", "pending", "target", "object", "history", "diff"):
                assert await outsider.refusal("GET", view, **node) == (404, "not-found")
            assert await outsider.refusal("POST", "actions/preview", request) == (404, "not-found")
        crossed = node | {"bundle": f"{other}/their-app"}
        assert await neighbour.refusal("GET", "object", **crossed) == (404, "not-found")

        await editor.act(**request)
        found = await editor.until("bundle", lambda b: b["suspended"], **shop)
        assert found["suspended"].endswith(":editor")

        await world.hub.delete(o.binding("viewer-flotil-view", {}))
        await viewing.until("overview", lambda v: not v["bundles"])
        await world.hub.delete(o.obj("v1", "ServiceAccount", "editor"))

        async def is_revoked():
            return (await editor.send("GET", "overview"))[0] == 401

        await eventually(is_revoked)
        assert await editor.refusal("GET", "target", **shop) == (401, "session-expired")
        [cookie] = nobody.session.cookie_jar
        assert (await nobody.send("DELETE", "session", {}))[1]["signedIn"] is False
        replayed = {"Cookie": f"{cookie.key}={cookie.value}", **nobody.session.headers}
        assert (await anonymous.send("GET", "overview", headers=replayed))[0] == 401


async def test_the_cookie_that_other_ports_also_get_gives_no_data(world, shared):
    token = await user_token(world, "viewer")
    async with shared() as server, calling(server, token) as page, calling(server, token) as other:
        assert (await page.get("session"))["token"] is None
        own = {"Authorization": page.session.headers.pop("Authorization")}
        request = {"action": "suspend", "bundle": f"{world.namespace}/shop", "digest": "0"}
        for headers in ({}, other.session.headers):
            assert await page.refusal("GET", "overview", headers=headers) == (401, "signed-out")
            refusal = await page.refusal("POST", "actions/confirm", request, headers=headers)
            assert refusal == (401, "signed-out")
            assert (await page.get("session", headers=headers))["signedIn"] is False
        await page.get("overview", headers=own)
        page.session.cookie_jar.clear()
        assert await page.refusal("GET", "overview", headers=own) == (401, "signed-out")


async def test_a_sign_in_expires_and_its_stream_says_so(world, shared):
    token = await user_token(world, "viewer")
    async with shared(sign_in=ui.SignIn(lifetime=1)) as server, calling(server, token) as page:
        async with page.session.get(page.base / "api/events") as stream:
            text = await stream.text()
        # On a slow machine, it has expired before the stream is asked for.
        assert stream.status == 401 or text.endswith("event: expired\ndata: {}\n\n")
        assert await page.refusal("GET", "overview") == (401, "session-expired")
        assert (await page.get("session"))["signedIn"] is False


async def test_more_viewers_add_no_load_on_members(world, shared, monkeypatch):
    monkeypatch.setattr(base, "_FRESH_SECONDS", 3600)
    await world.register("one", world.one)
    shop = {"bundle": f"{world.namespace}/shop", "cluster": f"argocd/{world.namespace}/one"}
    async with world.controller():
        await (await world.bundle("shop", settings("1"))).until()
    tokens = [await user_token(world, f"user-{n}", "flotil-inspect") for n in range(3)]

    async def look(server, token):
        async with calling(server, token) as page:
            await page.until("overview", lambda v: v["bundles"] and not v["loading"])
            target = await page.get("target", **shop)
            await page.get("object", object=target["objects"][0]["id"], **shop)
            for view in ("bundle", "pending", "history", "diff", "clusters"):
                await page.get(view, **shop)

    async def load_of(viewers):
        async with world.requests(world.one) as requests, shared(refresh=3600) as server:
            await asyncio.gather(*(look(server, token) for token in viewers))
            await world.one.client.request("GET", "/api/v1/namespaces/default/limitranges")
            await eventually(lambda: ("list", "limitranges") in requests())
            return sum(verb != "watch" for verb, _ in requests())

    # The server logs a request after it has answered, so a count may lack the very last.
    alone, twelve = await load_of(tokens[:1]), await load_of(tokens * 4)
    assert alone > 10
    assert twelve <= alone + 2


async def test_a_project_its_operations_and_what_is_out_of_date(world, git):
    await world.register_both()
    canary = {"name": "canary", "clusters": {"names": ["one"]}, "soak": "1h"}
    files = project_files(world.namespace) | app_files("shop", settings("1"))
    git.commit(files)
    ours = {"namespace": world.namespace, "project": "platform"}
    shop, key = {"bundle": f"{world.namespace}/shop"}, f"{world.namespace}/platform"
    async with git.controller():
        platform = await git.project()
        await platform.until()
        await platform.annotate(
            "reconcile", git.commit(app_files("shop", settings("2"), rollout={"stages": [canary]}))
        )
        await world.app("shop").until("Soaking")
        async with dashboard(world, **ours) as server, calling(server) as page:
            found = await page.until("bundle", lambda b: b["stages"][0]["soakEnds"], **shop)
            assert [each["state"] for each in found["stages"]] == ["Soaking", "Pending"]
            [group] = (await page.until("pending", lambda p: p["groups"], **shop))["groups"]
            assert group["clusters"] == ["two"]
            assert group["changes"][0]["lines"][0]["text"] == '~ data.version: "1" -> "2"'
            await page.act(action="suspend", project=key)
            overview = await page.until("overview", lambda v: v["projects"][0]["suspended"])
            assert overview["projects"][0]["bundles"] == [shop["bundle"]]

    # A tenant's Lease says nothing about the controller, whatever its label.
    renewed = {"renewTime": "2999-01-01T00:00:00.000000Z"}
    lease = o.obj("coordination.k8s.io/v1", "Lease", "mine", spec=renewed)
    await world.put(o.with_meta(lease, labels={sharding.LABEL: "member"}))
    await world.put(o.with_meta(o.config_map("junk"), labels={LABEL: "move"}))
    spec = {"sources": [{"configMap": {"name": "template"}}]}
    await world.put(o.obj("flotil.dev/v1alpha1", "ClusterDef", "edge", spec=spec))
    place = ClusterIdentity("id", "elsewhere")
    scope = MoveScope(namespace=world.namespace, clusters=("edge",))
    record = MoveRecord(id="1", phase="copy", source=place, target=place, scope=scope)
    await Journal(world.hub.client, world.namespace, "flotil-move", "move", MoveRecord).save(record)
    try:
        async with dashboard(world, **ours) as server, calling(server) as page:
            found = await page.until("clusters", lambda c: c["operations"])
            [move], [edge], [_] = found["operations"], found["definitions"], found["errors"]
            assert (move["state"], move["target"]) == ("Interrupted", "elsewhere")
            assert [step["state"] for step in move["steps"][:2]] == ["Done", "Pending"]
            assert (edge["name"], edge["phase"]) == ("edge", "Pending")

            overview = await page.until(
                "overview", lambda v: v["bundles"] and "not running" in str(v["notices"])
            )
            assert overview["staleSince"]
            assert {cell["severity"] for cell in overview["bundles"][0]["cells"]} == {"unknown"}
            await page.until(
                "clusters", lambda c: {e["state"] for e in c["clusters"]} == {"Reachable"}
            )
            with dead_address() as address:
                await world.register("one", world.one, server=address.replace("http", "https"))
                found = await page.until(
                    "bundle", lambda b: states(b)["one"] == "Unreachable", **shop
                )
            assert found["clusters"][0]["lastSeen"]
    finally:
        await world.hub.delete(o.obj("flotil.dev/v1alpha1", "ClusterDef", "edge"))
        for name in ("junk", "flotil-move"):
            await world.hub.delete(o.config_map(name))
