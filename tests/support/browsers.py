"""Headless Chromium, and a tab that shows the chat page."""

import shutil
from contextlib import ExitStack, contextmanager

import pytest
import servers

from sluice.engine.events import End
from sluice.text.parsers.replies import Content

playwright = pytest.importorskip("playwright.sync_api")
expect, sync_playwright = playwright.expect, playwright.sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 30_000

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
expect.set_options(timeout=PATIENCE_MS)


class Tab:
    """Finds things by their roles and labels, as a screen reader would."""

    def __init__(self, page):
        self.page, self.box = page, page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.get_by_role("article", name="You").locator(".bubble")
        self.answer = page.get_by_role("article", name="Answer").last
        self.text = self.answer.locator("> .markdown")
        self.titles = page.get_by_role("navigation").get_by_role("link")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.box.fill(text)
        expect(self.button("Send")).to_be_enabled()
        self.box.press("Enter")

    def ask(self, server, question, answer):
        server.engine.script = [Content(answer), End("stop", 7)]
        before = len(server.engine.started)
        self.send(question)
        self.started(server, before + 1)
        self.wait_for_end()

    def started(self, server, count=1):
        servers.wait_until(lambda: self.page.wait_for_timeout(1) or len(server.engine.started) >= count)
        return server.engine.started[count - 1]

    def wait_for_end(self):
        expect(self.button("Stop")).to_be_hidden()

    def records(self, table):
        """Return a table of the browser's database. The read waits for the writes before it."""
        script = """async (name) => {
            const done = (request) => new Promise((ok) => (request.onsuccess = () => ok(request.result)));
            const database = await done(indexedDB.open("sluice"));
            const all = await done(database.transaction(name).objectStore(name).getAll());
            database.close();
            return all;
        }"""
        return self.page.evaluate(script, table)

    def stored(self):
        return sorted(
            each["content"] for record in self.records("conversations") for each in record["messages"]
        )

    def reload(self):
        self.stored()
        self.page.reload()

    def delete(self, title):
        self.titles.filter(has_text=title).hover()
        self.button(f"Delete “{title}”").click()
        self.button("Delete").click()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextmanager
def visits(browser):
    """Yields what opens a tab, in a new profile or `beside` another. No script may fail or call elsewhere."""
    faults = []
    with ExitStack() as cleanup:

        def visit(server, beside=None, script="", **settings):
            def check(request):
                if not request.url.startswith(f"{server.url}/"):
                    faults.append(request.url)

            context = (
                beside.page.context if beside else browser.new_context(reduced_motion="reduce", **settings)
            )
            cleanup.callback(context.close)
            page = context.new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", check)
            page.on("dialog", lambda dialog: dialog.accept())
            page.add_init_script(script)
            page.goto(beside.page.url if beside else server.url)
            return Tab(page)

        visit.faults = faults
        yield visit
    assert not faults
