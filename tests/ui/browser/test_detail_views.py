"""A bundle, a bundle on a cluster, and the clusters."""

import base64
import contextlib
import json
import re
from pathlib import Path

import pytest
from playwright.async_api import expect

from flotil.kube import ApiError
from tests.support import objects
from tests.ui.browser import scene
from tests.ui.browser.tabs import has, open_tab

pytestmark = [pytest.mark.long, pytest.mark.asyncio(loop_scope="session")]

JOURNALS = Path(__file__).parents[2] / "lifecycle" / "fixtures" / "journal-1.json"


async def test_a_bundle_shows_its_stages_dependencies_pending_diff_and_history(browser, fleet):
    async with open_tab(browser, fleet.url, f"bundles/{fleet.namespace}/search") as tab:
        page = tab.page
        stages = page.get_by_role("list", name="Stages").get_by_role("listitem")
        await has(stages.first, "canary", "Soaking: 9 h of 10 h left")
        await has(stages.last, "production", "Pending", "0 of 1")

        await tab.visit(f"bundles/{fleet.namespace}/database")
        await tab.region("Needed by").get_by_role("link", name="shop").click()
        await tab.has_state("Awaiting approval")
        await has(tab.region("Depends on"), "database", "Ready")
        await has(stages.first, "Done", "1 of 1", "staging")
        await has(stages.last, "Awaiting approval", "0 of 1", "paris")

        await tab.link("See the changes").click()
        await tab.shows("On 1 cluster", "paris", "shop-settings", '"1" -> "2"')

        await tab.link("History").click()
        await has(tab.region("Runs"), "Run 1", "Run 2", "1 updated")
        await has(tab.region("Changes"), '"1" -> "2"')
        await page.get_by_label("From").select_option("2")
        await page.get_by_label("To", exact=True).select_option("1")
        await has(tab.region("Changes"), '"2" -> "1"')
        await page.reload()
        await has(tab.region("Changes"), '"2" -> "1"')
        await page.get_by_role("combobox", name="Cluster").select_option(label="paris")
        await has(tab.region("Changes"), "Nothing to compare")

        tab.allow(404)
        await tab.visit(f"bundles/{fleet.namespace}/absent")
        await has(page.get_by_role("alert"), "Not found")


async def test_objects_show_why_they_are_not_ready_and_markup_stays_text(browser, fleet):
    web = await fleet.one.get(objects.deployment("web"))
    involved = {key: web["metadata"][key] for key in ("name", "namespace", "uid")}
    event = objects.obj("v1", "Event", "marked-up", type="Warning", reason="Odd")
    event["involvedObject"] = involved | {"apiVersion": "apps/v1", "kind": "Deployment"}
    await fleet.one.create(event | {"message": f"it said {scene.MARKUP}"})

    async with open_tab(browser, fleet.url) as tab:
        tree, panel = tab.region("Objects"), tab.region("Object")
        await tab.cell("checkout", "staging").click()
        await has(tab.region("Events"), "ScalingReplicaSet", f"it said {scene.MARKUP}")
        pod = tree.locator("li li li").get_by_role("link")
        await has(pod, "Pod web-", scene.MARKUP)
        await pod.click()
        await has(panel, scene.MARKUP)
        await tab.link("Live manifest").click()
        await has(panel, "kind: Pod", scene.MARKUP)
        await expect(tab.page.locator("main img, #injected")).to_have_count(0)

        await tree.get_by_role("button", name="What belongs to Deployment web").click()
        await expect(pod).to_have_count(0)
        await tree.get_by_role("searchbox").fill("service")
        await expect(tree.locator(".title")).to_have_text(["Service web"])


async def test_drift_shows_field_by_field_and_secrets_do_not(browser, fleet):
    async with open_tab(browser, fleet.url) as tab:
        tree, panel = tab.region("Objects"), tab.region("Object")
        await tab.cell("ingress", "paris").click()
        await tree.get_by_role("link", name="ingress-settings").click()
        await has(panel, "Drifted", 'data.version: "edited" -> "1"')
        await panel.get_by_role("link", name=re.compile("Events")).click()
        await has(panel, "No recent events")

        await tab.visit("")
        await tab.cell("shop", "paris").click()
        await tree.get_by_role("link", name="Secret login").click()
        await tab.link("Live manifest").click()
        await has(panel, "kind: Secret", "password:")
        content = await tab.page.content()
        assert scene.PASSWORD not in content
        assert base64.b64encode(scene.PASSWORD.encode()).decode() not in content


async def test_clusters_show_labels_reachability_definitions_and_moves(browser, fleet):
    journals = json.loads(JOURNALS.read_text())
    for journal in journals:
        await fleet.hub.create(journal)
    spec = {"sources": [{"configMap": {"name": "no-template"}}]}
    definition = objects.obj("flotil.dev/v1alpha1", "ClusterDef", "edge", spec=spec)
    await fleet.put(definition)
    try:
        async with open_tab(browser, fleet.url, "clusters") as tab:
            rows = tab.region("Clusters").locator("tbody tr")
            await has(rows.first, "rome", "Unreachable", "env=prod")
            await has(rows.filter(has_text="staging"), "Reachable", "v1.", "5 bundles")
            await has(tab.region("Cluster definitions"), "edge", "serviceAccountName")
            move = tab.region("Moves and pivots").locator("li.stack", has_text="Move of")
            await has(move, "Cluster ns/a", "Interrupted", "to sandbox-2")
            await expect(move.get_by_role("img", name="Done")).to_have_count(1)
            await has(tab.region("Moves and pivots"), "Pivot of")

            await tab.page.get_by_role("searchbox").fill("env=prod reachable paris")
            await expect(rows).to_have_count(1)
            await tab.link("paris").click()
            await has(tab.region("Bundles").locator("tbody tr").first, "ingress", "Drifted")
    finally:
        for each in (*journals, definition):
            await fleet.hub.delete(each)
        with contextlib.suppress(ApiError):  # It may be gone.
            await fleet.hub.patch(definition, {"metadata": {"finalizers": None}})
