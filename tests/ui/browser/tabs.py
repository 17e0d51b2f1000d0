"""A browser tab that fails its test for any console error, policy violation or foreign request."""

import contextlib
import re

from playwright.async_api import expect
from yarl import URL

PATIENCE = 240_000
# Chromium would otherwise call its maker. The last flag leaves it no host but loopback.
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) =>
  console.error(`violated ${event.violatedDirective} with ${event.blockedURI}`));
"""

expect.set_options(timeout=PATIENCE)


class Tab:
    def __init__(self, page, url):
        self.page, self.origin, self.problems = page, str(URL(url).origin()), []
        # The server answers 503 until its first read is finished.
        self._expected = ["status of 503"]
        self.dialog = page.get_by_role("dialog")
        self.listeners = {
            "console": self._on_console,
            "pageerror": lambda error: self.problems.append(error.stack),
            "request": self._on_request,
        }

    def allow(self, *failures):
        """Chromium logs each failed request. Name those that are meant, by status or error."""
        self._expected += [f"status of {e}" if isinstance(e, int) else e for e in failures]

    async def visit(self, view):
        await self.page.goto(f"{self.origin}/#/{view}")

    @property
    def view(self):
        return self.page.url.removeprefix(f"{self.origin}/#/")

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def cell(self, bundle, cluster):
        return self.page.get_by_role("link", name=re.compile(f"^{bundle} on {cluster}: "))

    def action(self, name):
        return self.page.get_by_role("group", name="Actions").get_by_role("button", name=name)

    def choice(self, name):
        return self.dialog.get_by_role("button", name=name, exact=True)

    async def shows(self, *texts):
        await has(self.page.get_by_role("main"), *texts)

    async def has_state(self, state):
        await expect(self.page.locator(".page-header .badge")).to_have_text(state)

    async def confirm(self, name):
        await self.choice(name).click()
        await expect(self.dialog).to_have_count(0)

    async def sign_in(self, token):
        await self.page.get_by_label("Kubernetes token").fill(token)
        await self.page.get_by_role("button", name="Sign in", exact=True).click()

    def _on_console(self, message):
        is_request = message.text.startswith("Failed to load resource")
        is_expected = is_request and any(each in message.text for each in self._expected)
        if message.type == "error" and not is_expected:
            self.problems.append(f"{message.text} at {message.location['url']}")

    def _on_request(self, request):
        if not request.url.startswith(f"{self.origin}/"):
            self.problems.append(f"asked for {request.url}")


async def has(locator, *texts):
    for text in texts:
        await expect(locator).to_contain_text(text)


@contextlib.asynccontextmanager
async def open_tab(browser, url, view="", *, allow=(), size=(1280, 800), theme="light"):
    """`url` is the dashboard's, and `view` is what follows `#/`. Nothing is left for the next."""
    [context] = browser.contexts
    [page] = context.pages
    await page.set_viewport_size({"width": size[0], "height": size[1]})
    await page.emulate_media(color_scheme=theme)
    tab = Tab(page, url)
    tab.allow(*allow)
    for event, listener in tab.listeners.items():
        page.on(event, listener)
    try:
        await page.goto(f"{url}#/{view}")
        yield tab
        assert not tab.problems
    except Exception as error:
        error.add_note(f"{tab.problems}\n{await page.locator('body').inner_text()}")
        raise
    finally:
        for event, listener in tab.listeners.items():
            page.remove_listener(event, listener)
        await page.evaluate("location.protocol === 'http:' && localStorage.clear()")
        await page.goto("about:blank")
        await page.unroute_all(behavior="ignoreErrors")
        await context.clear_cookies()
