"""The fleet view: what it says at a glance, its filters and keys, and how it stays current."""

import contextlib
import re

import pytest
from playwright.async_api import expect

from tests.ui.browser import scene
from tests.ui.browser.tabs import has, open_tab
from tests.ui.support import calling

pytestmark = [pytest.mark.long, pytest.mark.asyncio(loop_scope="session")]


async def lists(tab, *bundles):
    await expect(tab.page.get_by_role("rowheader").locator(".name")).to_have_text(list(bundles))


async def test_it_says_what_is_wrong_and_each_filter_has_a_url(browser, fleet):
    async with open_tab(browser, fleet.url) as tab:
        page, issues = tab.page, tab.region("Needs attention").get_by_role("listitem")
        await lists(tab, "checkout", "ingress", "shop", "search", "database")
        assert "token" not in page.url
        await expect(issues.locator(".badge")).to_have_text(
            ["Failed", "Unreachable", "Drifted", "Awaiting approval"]
        )
        await has(issues.first, "checkout", "staging", "Deployment")
        await has(issues.nth(2), "ingress", "paris")
        await has(tab.cell("shop", "paris"), "Ready, update pending")
        await has(page.get_by_role("columnheader", name="rome"), "Unreachable")
        await expect(tab.link("Unreachable 1 cluster")).to_be_visible()

        await page.get_by_role("link", name=re.compile("Drifted 1 bundle")).click()
        await lists(tab, "ingress")
        await expect(page.get_by_role("columnheader").locator(".name")).to_have_text(["paris"])
        assert tab.view == "?state=drifted"
        await page.go_back()
        await page.get_by_label("Cluster label").select_option("env=prod")
        await page.keyboard.press("/")
        await page.keyboard.type("database")
        await lists(tab, "database")
        await page.reload()
        await lists(tab, "database")
        await expect(tab.cell("database", "staging")).to_have_count(0)
        await expect(page.get_by_role("searchbox")).to_have_value("database")
        await page.get_by_role("searchbox").fill("no-such-thing")
        await tab.shows("Nothing matches these filters")
        await tab.link("Clear filters").click()

        await page.get_by_role("rowheader").first.get_by_role("link").focus()
        await page.keyboard.press("ArrowRight")
        await expect(tab.cell("checkout", "staging")).to_be_focused()
        await page.keyboard.press("ArrowDown")
        await page.keyboard.press("End")
        await has(page.get_by_role("tooltip"), "ingress on paris", "Drifted")
        await page.keyboard.press("Enter")
        await expect(page).to_have_title("ingress on paris · flotil")


async def test_every_view_fits_a_phone_and_follows_the_theme(browser, fleet):
    shop, staging = f"{fleet.namespace}/shop", f"argocd/{fleet.namespace}/staging"
    views = {
        "": "up to date",
        "?layout=grid": "update pending",
        f"bundles/{shop}": "Depends on",
        f"bundles/{shop}?tab=pending": "1 to update",
        f"bundles/{shop}?tab=history": "data.version",
        f"targets/{fleet.namespace}/checkout?cluster={staging}": "ReplicaSet",
        "clusters": "env=prod",
        f"clusters/{staging}": "Registration",
        "no/such/page": "There is no such page",
    }
    # A card hides what overflows it, so its content is measured as well as the page.
    overflowing = """[...document.querySelectorAll("html, .card")]
        .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.innerText)"""
    async with open_tab(browser, fleet.url, size=(375, 800), theme="dark") as tab:
        for view, text in views.items():
            await tab.visit(view)
            await tab.shows(text)
            assert await tab.page.evaluate(overflowing) == [], view
        body = tab.page.locator("body")
        await expect(body).to_have_css("background-color", "rgb(13, 16, 23)")
        await tab.page.get_by_role("button", name="Use the light theme").click()
        await tab.page.reload()
        await expect(body).to_have_css("background-color", "rgb(245, 246, 249)")


async def test_updates_keep_the_focus_and_old_data_shows_its_age(browser, world, dead_server):
    async with contextlib.AsyncExitStack() as serving:
        server = await serving.enter_async_context(scene.dashboard(world))
        async with open_tab(browser, server.url, size=(1280, 300)) as tab:
            await tab.shows("No bundles")
            await world.bundle("shop", scene.release("shop", "1"))
            cell = tab.cell("shop", "paris")
            await has(cell, "Ready")
            await has(tab.cell("shop", "staging"), "Ready")
            await cell.focus()

            await world.register("paris", world.two, server=dead_server)
            await expect(cell).to_have_text(re.compile(r"Unreachable, \d+ \w+ old"))
            await has(tab.region("Needs attention"), "Cluster paris", "Last seen")
            await expect(cell).to_be_focused()
            assert await tab.page.evaluate("scrollY") > 0

            tab.allow("net::ERR_")
            # Another program may take the port, so no further request may leave the browser.
            await tab.page.route("**/api/**", lambda route: route.abort())
            await serving.aclose()
            await tab.shows("This may be out of date. It was last updated", "Reconnecting")
            await has(tab.page.get_by_role("banner").first, "Offline")
            await expect(tab.cell("shop", "staging").locator("svg")).to_have_css(
                "color", "rgb(89, 100, 119)"
            )


def multiplied(overview):
    """Give 50 bundles on 200 clusters, of which the last has failed for one bundle."""
    names = [f"edge-{number}" for number in range(200)]
    cluster = overview["clusters"][0] | {"state": "Reachable", "severity": "ok"}
    bundle = next(each for each in overview["bundles"] if each["name"] == "database")
    ready = bundle["cells"][0] | {"state": "Ready", "severity": "ok"}
    failed = ready | {"state": "Failed", "severity": "error", "clusters": names[-1:]}
    rows = [[failed, ready | {"clusters": names[:-1]}], *[[ready | {"clusters": names}]] * 49]
    return overview | {
        "clusters": [cluster | {"id": name, "name": name} for name in names],
        "bundles": [
            bundle | {"id": f"a/app-{number}", "name": f"app-{number}", "cells": cells}
            for number, cells in enumerate(rows)
        ],
    }


async def test_fifty_bundles_on_200_clusters_show_the_worst_first(browser, fleet):
    """The sandbox cannot run so many, so the page gets a real overview, multiplied."""
    async with calling(fleet.server) as caller:
        overview = multiplied(await caller.until("overview", lambda found: not found["loading"]))
    async with open_tab(browser, fleet.url, "clusters") as tab:
        page = tab.page
        await page.route("**/api/overview", lambda route: route.fulfill(json=overview))
        await tab.link("Fleet").click()
        await expect(page.locator("[data-bundle]")).to_have_count(50)
        assert await page.evaluate("document.querySelectorAll('a.cell').length") == 10_000
        worst = page.locator("a.cell.error")
        await expect(worst).to_be_in_viewport()
        await expect(worst).to_have_attribute("aria-label", re.compile("app-0 on edge-199: Failed"))
        await page.locator("input").fill("edge-199")
        await has(worst, "Failed")
