"""Each action shows what it will do, asks, and then does it to the real clusters."""

import pytest
from playwright.async_api import expect

import flotil
from flotil import ui
from flotil.fleet import Fleet
from tests.controller.projects import GitHost, app, project_files
from tests.support import objects, servers
from tests.support.harness import eventually
from tests.ui.browser import scene
from tests.ui.browser.tabs import has, open_tab

pytestmark = [pytest.mark.long, pytest.mark.asyncio(loop_scope="session")]


async def until_version(member, version):
    async def reached():
        return await scene.version_on(member, "shop") == version

    await eventually(reached, 240)


async def test_an_approval_is_refused_once_the_plan_has_changed(browser, world):
    shop = await scene.awaiting_approval(world, "shop")
    async with scene.dashboard(world) as server, open_tab(browser, server.url) as tab:
        review = tab.page.get_by_role("button", name="Review")
        await review.press("Enter")
        await has(tab.dialog, "open stage production", "paris", '"1" -> "2"')
        await tab.page.keyboard.press("Escape")
        await expect(review).to_be_focused()

        await review.click()
        await has(tab.dialog, '"1" -> "2"')
        shown = await shop.asked()
        await shop.publish(scene.release("shop", "3"))
        await shop.asked(other_than=shown)
        tab.allow(409)
        await tab.choice("Approve").click()
        await has(tab.dialog, "Nothing was done, because the plan has changed")
        await expect(tab.choice("Approve")).to_have_count(0)
        assert await scene.version_on(world.two, "shop") == "1"

        await tab.choice("Preview again").click()
        await has(tab.dialog, '"1" -> "3"')
        await tab.confirm("Approve")
        await until_version(world.two, "3")
        await expect(tab.region("Needs attention")).to_have_count(0)


async def test_roll_back_resume_suspend_and_reconcile(browser, world):
    shop = await world.bundle("shop", scene.release("shop", "1"))
    await shop.until(number=1)
    await shop.publish(scene.release("shop", "2"))
    await shop.until(number=2)
    view = f"bundles/{world.namespace}/shop"
    async with scene.dashboard(world) as server, open_tab(browser, server.url, view) as tab:
        await tab.action("Roll back").click()
        await has(tab.dialog, "paris", "staging")
        await tab.dialog.get_by_label("Message").fill("checkout is down")
        assert await scene.version_on(world.two, "shop") == "2"
        await tab.confirm("Roll back")
        await tab.has_state("Rolled back")
        await tab.shows("checkout is down")
        assert await scene.version_on(world.two, "shop") == "1"

        await tab.action("Resume").click()
        await tab.confirm("Resume")
        await until_version(world.two, "2")
        await tab.has_state("Ready")

        await tab.action("Reconcile").click()
        await tab.confirm("Reconcile")

        async def reconciled():
            return (await shop.status()).get("reconciled")

        await eventually(reconciled, 240)

        await tab.action("Suspend").click()
        await tab.dialog.get_by_label("Reason").fill("database migration")
        await tab.page.keyboard.press("Enter")
        await tab.confirm("Suspend")
        await tab.has_state("Suspended")
        await tab.shows("database migration")
        await tab.action("Resume").click()
        await tab.confirm("Resume")
        await tab.has_state("Ready")

        await tab.region("Clusters").get_by_role("link", name="paris").click()
        await expect(tab.page).to_have_title("shop on paris · flotil")
        await tab.action("Suspend").click()
        await tab.choice("Preview").click()
        await has(tab.dialog.get_by_role("list", name="Effects"), "paris")
        await tab.confirm("Suspend")
        await tab.has_state("Paused")
        await shop.until_on("staging", "Ready")


async def test_a_project_lists_its_bundles_and_is_suspended(browser, world, git_server):
    host, folder = git_server
    await world.put(objects.secret("login", **servers.login()))
    git = GitHost(world, host, servers.Repository(folder / "platform"))
    git.commit(project_files(world.namespace) | app("shop", scene.release("shop", "1")))
    project = await git.project()
    await project.until()
    view = f"bundles/{world.namespace}/shop"
    async with scene.dashboard(world) as server, open_tab(browser, server.url, view) as tab:
        await tab.link(f"{world.namespace}/platform").click()
        await has(tab.region("Bundles"), "shop", "2 of 2 up to date")
        await tab.action("Suspend").click()
        await tab.choice("Preview").click()
        await tab.confirm("Suspend")
        await project.until("Suspended")
        await tab.has_state("Suspended")


async def test_without_a_hub_a_rollback_names_what_it_deletes(browser, world):
    extra = objects.config_map("sale")
    async with world.connect(world.one) as cluster:
        for manifests in ([scene.release("shop", "1")], [scene.release("shop", "2"), extra]):
            bundle = flotil.Bundle.from_objects(manifests, name="shop", namespace=world.namespace)
            await flotil.apply(bundle, cluster, timeout=240)
    fleet = Fleet.from_contexts(world.one.client.name, kubeconfig=world.sandbox.kubeconfig)
    view = f"bundles/{world.namespace}/shop?tab=history"
    async with ui.serve(fleet) as server, open_tab(browser, server.url, view) as tab:
        await tab.page.get_by_role("button", name="Roll back to this").click()
        await has(tab.dialog, "This deletes objects.", f"ConfigMap/{world.namespace}/sale")
        await tab.choice("Cancel").click()
        assert await world.one.is_there(extra)
        await tab.page.get_by_role("button", name="Roll back to this").click()
        await tab.confirm("Roll back")
        assert await scene.version_on(world.one, "shop") == "1"
        assert await world.one.is_gone(extra)
        await has(tab.region("Runs"), "Rollback to run 1")
