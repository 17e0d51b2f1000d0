"""Who gets in, and what they may see and do once they have."""

import time
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from flotil import ui
from flotil.ui.access import viewer
from tests.ui.browser import scene
from tests.ui.browser.tabs import has, open_tab
from tests.ui.support import user_token

pytestmark = [pytest.mark.long, pytest.mark.asyncio(loop_scope="session")]


async def test_without_the_links_token_nothing_is_shown(browser, fleet):
    wrong = f"{fleet.url.partition('?')[0]}?token=wrong"
    async with open_tab(browser, wrong, allow=[401]) as tab:
        await tab.shows("Open the link that flotil ui printed")
        await tab.page.goto(fleet.url)
        await tab.shows("checkout")


async def test_people_see_and_do_only_what_their_roles_allow(browser, fleet):
    nobody = await user_token(fleet, "nobody")
    reader = await user_token(fleet, "reader", "flotil-view")
    view = f"bundles/{fleet.namespace}/shop"
    async with (
        scene.dashboard(fleet, sign_in=ui.SignIn()) as server,
        open_tab(browser, server.url, view, allow=[401, 403, 404]) as tab,
    ):
        page = tab.page
        await tab.sign_in("not-a-token")
        await has(page.get_by_role("alert"), "does not accept that token")
        await tab.sign_in(nobody)
        await has(page.get_by_role("alert"), "Not found")
        await tab.link("Fleet").click()
        await tab.shows("0 bundles on 0 clusters", "nothing that you may see")
        await page.get_by_role("button", name="Sign out").click()

        await tab.sign_in(reader)
        await page.get_by_role("button", name="Review").click()
        await has(tab.dialog.get_by_role("alert"), "flotil-approve")
        await expect(tab.choice("Approve")).to_have_count(0)
        await tab.choice("Close").click()
        await tab.cell("shop", "paris").click()
        await tab.shows("You may not see this", "flotil-inspect")
        await tab.visit(view)
        await tab.shows("Ask for the ClusterRole flotil-approve", "flotil-edit")
        for name in ("Approve", "Suspend", "Reconcile", "Roll back"):
            await expect(tab.action(name)).to_be_disabled()
            await tab.action(name).press("Enter")
        await tab.link("History").click()
        await tab.shows("You may not see this")
        await expect(tab.dialog).to_have_count(0)


async def test_an_expired_sign_in_hides_the_data_and_keeps_the_view(browser, fleet, monkeypatch):
    token = await user_token(fleet, "late", "flotil-view")
    view = f"bundles/{fleet.namespace}/shop?tab=pending"
    async with (
        scene.dashboard(fleet, sign_in=ui.SignIn(lifetime=3600)) as server,
        open_tab(browser, server.url, view, allow=[401]) as tab,
    ):
        await tab.sign_in(token)
        await tab.shows("shop-settings")
        with monkeypatch.context() as patch:
            later = SimpleNamespace(time=lambda: time.time() + 3601, monotonic=time.monotonic)
            patch.setattr(viewer, "time", later)
            await tab.shows("Your sign-in has expired.")
            assert "shop-settings" not in await tab.page.content()
        await tab.sign_in(token)
        await tab.shows("shop-settings")
        assert tab.view == view
