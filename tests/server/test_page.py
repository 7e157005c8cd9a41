"""The chat page in headless Chromium, against the real server over a scripted engine."""

import base64
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import servers
from browsers import expect, needs_chromium

from sluice.engine.events import End
from sluice.engine.status import Status
from sluice.errors import InputError, SluiceError
from sluice.kernels.offload.usage import ByTier, Tiers
from sluice.server.models.pool import ModelPool
from sluice.server.models.served import ServedModel, ServedModels
from sluice.text.parsers.replies import Content, Reasoning

pytestmark = needs_chromium


@pytest.fixture
def server():
    with servers.scripted() as server:
        yield server


def contents(generation):
    return [message["content"] for message in generation.prompt]


def test_an_answer_streams_with_folded_reasoning_and_code_to_copy(server, visit):
    tab = visit(server, permissions=["clipboard-read", "clipboard-write"])
    sent = []
    tab.page.on("request", lambda each: each.url.endswith("markdown") and sent.append(each.post_data_json))
    server.engine.script = []
    tab.send("Hello")
    generation = tab.started(server)
    generation.feed(Reasoning("Let me *see*."))
    tab.answer.get_by_text("Thinking…").click()
    expect(tab.answer.locator("details em")).to_have_text("see")

    pieces = [
        "# Title 🙂\r\n\r\nFirst.\n\n",
        "```python\nif a < b:\n",
        "    pass  # one",
        "\n```\n\n| a |\n|-:|\n| z |",
    ]
    for piece, seen in zip(pieces, ["First.", "a < b", "# one", "z"], strict=True):
        generation.feed(Content(piece))
        expect(tab.text).to_contain_text(seen)
    expect(tab.text.get_by_role("cell")).to_have_css("text-align", "right")
    assert sent[-1]["text"].startswith("```python"), "settled blocks are not sent again"
    streamed = tab.text.inner_html()
    generation.feed(End("stop", 42))
    expect(tab.answer.locator(".facts")).to_contain_text("tok/s · 42 tokens")

    tab.button("Copy code").click()
    expect(tab.button("Copy code")).to_have_text("Copied")
    assert tab.page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass  # one"
    tab.page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine
    tab.button("Copy").click()
    tab.box.press("Control+V")
    expect(tab.box).to_have_value("".join(pieces).replace("\r", ""))

    tab.reload()
    expect(tab.text.get_by_role("cell")).to_be_visible()
    assert tab.text.inner_html() == streamed
    expect(tab.answer.locator("summary")).to_contain_text("Thought for")
    expect(tab.answer.get_by_text("Let me")).to_be_hidden()


def test_regenerating_and_editing_keep_the_earlier_versions(server, visit):
    tab = visit(server)
    tab.ask(server, "one", "A")
    tab.ask(server, "two", "B")
    server.engine.script = [Content("C"), End("stop", 1)]
    tab.button("Regenerate").click()
    assert contents(tab.started(server, 3)) == ["one", "A", "two"]
    expect(tab.answer).to_contain_text("2 / 2")
    tab.wait_for_end()

    server.engine.script = [Content("D"), End("stop", 1)]
    tab.box.press("ArrowUp")
    tab.page.get_by_label("Edit your message").fill("three")
    tab.page.keyboard.press("Enter")
    assert contents(tab.started(server, 4)) == ["one", "A", "three"]
    tab.wait_for_end()

    tab.reload()
    expect(tab.text).to_have_text("D")
    for answer in "CB":
        tab.button("Previous version").click()
        expect(tab.text).to_have_text(answer)
    expect(tab.questions).to_have_text(["one", "two"])


def test_every_way_that_an_answer_can_end_early_is_shown(server, visit):
    tab = visit(server)
    server.engine.script = InputError("the prompt is too long; shorten it")
    tab.send("Hello")
    expect(tab.answer).to_contain_text("The prompt is too long; shorten it.")

    server.engine.script = [Content("One")]
    tab.button("Try again").click()
    expect(tab.text).to_have_text("One")
    tab.page.keyboard.press("Escape")
    expect(tab.answer).to_contain_text("You stopped this answer.")
    servers.wait_until(lambda: server.engine.started[0].cancelled)

    server.engine.script = [Content(" two"), End("length", 1)]
    tab.button("Continue").click()
    expect(tab.answer).to_contain_text("cut short")
    assert contents(resumed := tab.started(server, 2)) == ["Hello", "One"]
    assert resumed.options["template_options"] == {"continue_final_message": True}

    server.engine.script = [Content(" three"), End("cancelled", 1, error=SluiceError("the card fell out"))]
    tab.button("Continue").click()
    expect(tab.answer).to_contain_text("The card fell out.")

    server.engine.script = [Content(" four")]
    tab.button("Continue").click()
    servers.wait_until(lambda: "One two three four" in tab.stored())
    tab.page.reload()
    expect(tab.answer).to_contain_text("unfinished")
    expect(tab.text).to_have_text("One two three four")

    tab.page.route("**/chat/completions", lambda route: route.fulfill(body=": keep-alive\n\n"))
    tab.button("Regenerate").click()
    expect(tab.answer).to_contain_text("broke before the answer ended")


def test_settings_reach_the_model_and_stay_with_their_conversation(server, visit):
    tab = visit(server)
    tab.button("Chat settings").click()
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Top P": "7", "Seed": "5"}.items():
        tab.page.get_by_label(label).fill(value)
    tab.page.get_by_label("Reasoning").select_option("Off")
    tab.button("Done").click()
    expect(tab.page.get_by_label("Top P")).to_be_focused()
    tab.page.get_by_label("Top P").fill("0.5")
    tab.button("Done").click()
    tab.ask(server, "first", "A")
    assert contents(first := server.engine.started[0]) == ["Be brief.", "first"]
    assert first.options.items() >= {"temperature": 0, "top_p": 0.5, "seed": 5, "reasoning": False}.items()

    tab.page.keyboard.press("Control+Shift+O")
    tab.button("Chat settings").click()
    tab.button("Reset sampling").click()
    tab.button("Done").click()
    tab.ask(server, "second", "B")
    assert contents(second := server.engine.started[1]) == ["Be brief.", "second"]
    assert second.options.get("temperature") is None

    tab.reload()
    tab.page.get_by_label("Search conversations").fill("FIR")
    expect(tab.titles).to_have_text(["first"])
    tab.titles.click()
    expect(tab.text).to_have_text("A")
    tab.button("Chat settings").click()
    expect(tab.page.get_by_label("Top P")).to_have_value("0.5")
    with tab.page.expect_download() as download:
        tab.button("Download chat").click()
    assert download.value.path().read_text().endswith("Be brief.\n\n## You\n\nfirst\n\n## scripted\n\nA\n")


def test_enter_sends_unless_it_ends_a_composition_or_has_shift(server, visit):
    tab = visit(server)
    tab.box.fill("a")
    expect(tab.button("Send")).to_be_enabled()
    tab.box.press("Shift+Enter")
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3})
    devtools.send(
        "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13}
    )
    devtools.send("Input.insertText", {"text": "日本"})
    tab.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})  # Safari's, after the composition
    tab.box.press("Enter")
    assert contents(tab.started(server)) == ["a\n日本"]


def test_the_key_is_asked_for_and_kept_only_as_long_as_the_user_says(visit):
    with servers.scripted(key="secret") as server:
        tab = visit(server)
        for key, hint in ("wrong", "Enter the key"), (" secret ", "refused that key"):
            expect(tab.page.get_by_role("dialog")).to_contain_text(hint)
            tab.page.get_by_label("API key", exact=True).fill(key)
            tab.button("Connect").click()
        tab.ask(server, "Hello", "**Hi**")
        tab.reload()
        expect(tab.text.locator("strong")).to_have_text("Hi")

        other = visit(server, beside=tab)
        other.page.get_by_label("API key", exact=True).fill("secret")
        other.page.get_by_label("Remember").check()
        other.button("Connect").click()
        expect(other.text.locator("strong")).to_have_text("Hi")
        expect(visit(server, beside=tab).text.locator("strong")).to_have_text("Hi")


def test_a_picked_model_is_seen_to_load_and_then_to_work(visit):
    engine, loaded, steps = servers.ScriptedEngine(), threading.Event(), iter(range(0, 10**9, 100))
    engine.tiers = lambda: Tiers(ByTier(vram=6 << 30, ram=3 << 29, disk=200 << 20))
    engine.status = lambda: Status(max_batch=2, decode_tokens=next(steps))
    engine.failure, engine.close = None, lambda: None

    def load(process, served, report):
        report(0.25)
        assert loaded.wait(servers.PATIENCE_SECONDS)
        return engine

    pool = ModelPool(ServedModels([ServedModel(name, name) for name in ("small", "<i>large")]), load)
    with servers.scripted(engine=engine, pool=pool) as server:
        tab = visit(server)
        tab.page.get_by_label("Model", exact=True).select_option(label="<i>large")
        engine.script = [Content("Hi"), End("stop", 1)]
        tab.send("Hello")
        expect(tab.answer).to_contain_text("Loading <i>large… 25%")
        loaded.set()
        expect(tab.answer.locator(".facts")).to_contain_text("<i>large")
        tab.button("Server status").click()
        status = tab.page.get_by_role("dialog")
        expect(status.get_by_role("heading", level=3)).to_have_text(["<i>large"])
        expect(status).to_contain_text("Weights in VRAM6.0 GiBWeights in RAM1.5 GiBWeights on disk200 MiB")
        expect(status.locator("#throughput")).to_have_text(re.compile(r"^[1-9]"))


@pytest.fixture
def remote():
    """Another origin on loopback, which notes the paths that it is asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            other.asked.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        other.asked, other.url = [], f"http://127.0.0.1:{other.server_port}"
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        yield other
        other.shutdown()


def test_hostile_text_stays_text_even_without_the_policy(server, visit, remote):
    tags = [
        f'<img src="{remote.url}/img" onerror="window.ran = 1">',
        f'<script src="{remote.url}/script"></script><script>window.ran = 1</script>',
        f'<iframe src="{remote.url}/frame"></iframe><link rel="stylesheet" href="{remote.url}/link">',
        f'<meta http-equiv="refresh" content="0;{remote.url}/meta"><svg onload="window.ran = 1"/>',
        "[run](javascript:window.ran=1)",
    ]
    markdown = [
        f'![a" onerror="window.ran = 1]({remote.url}/picture)',
        f'[![nested][ref]]({remote.url}/"onfocus="window.ran=1 \'a" autofocus x="\')',
        f"[ref]: {remote.url}/ref",
        f'```"><img/src={remote.url}/language>\n</code></pre>{tags[0]}\n```',
        f"| {tags[0]} |\n|---|\n| last |",
    ]
    hostile = "\n\n".join(tags + markdown)
    tab = visit(server, bypass_csp=True)
    server.engine.script = [
        Reasoning(hostile),
        *map(Content, hostile.splitlines(keepends=True)),
        End("stop", 9),
    ]
    tab.send(hostile)
    tab.answer.locator("summary").click()
    expect(tab.answer.get_by_role("cell", name="last")).to_have_count(2)
    tab.wait_for_end()
    for tag in tags:
        expect(tab.text).to_contain_text(tag)
    assert tab.questions.text_content() == hostile
    expect(tab.titles).to_contain_text("<img src=")
    server.engine.script = InputError(tags[0])
    tab.send("again")
    expect(tab.answer).to_contain_text(tags[0])

    shown = tab.page.locator("#thread, #conversations")
    expect(shown.locator("img, script, iframe, link, meta, [onerror], [onload], [onfocus]")).to_have_count(0)
    for link in tab.page.locator("#thread a").all():
        assert link.get_attribute("href").startswith(remote.url) and "noreferrer" in link.get_attribute("rel")
    assert tab.page.evaluate("window.ran") is None
    assert remote.asked == []


def test_the_policy_would_stop_what_the_renderer_let_through(server, visit, remote):
    tab = visit(server)
    attempts = """async (url) => {
        await fetch(url, { mode: "no-cors" }).catch(() => {});
        await Object.assign(new Image(), { src: url }).decode().catch(() => {});
        try { document.body.innerHTML = "<b>"; } catch (error) { return error.name; }
    }"""
    assert tab.page.evaluate(attempts, remote.url) == "TypeError"
    assert remote.asked == []
    visit.faults[:] = [fault for fault in visit.faults if fault != f"{remote.url}/"]


def test_an_answer_that_cannot_be_formatted_is_shown_as_it_is(server, visit):
    tab = visit(server)
    tab.ask(server, "Hello", "<b>*a* " + "b" * 200_000)
    expect(tab.text).to_contain_text("Shown without formatting. The text is over 200,000 characters")
    expect(tab.text).to_contain_text("<b>*a* bbb")


def test_two_tabs_follow_each_other_and_lose_nothing_when_they_cross(server, visit):
    first = visit(server)
    first.ask(server, "start", "A")
    second = visit(server, beside=first)
    second.ask(server, "from the second", "B")
    expect(first.text).to_have_text("B")

    deaf = "Object.defineProperty(BroadcastChannel.prototype, 'onmessage', { set() {} })"
    stale = visit(server, beside=first, script=deaf)
    expect(stale.text).to_have_text("B")
    first.ask(server, "from the first", "C")
    first.button("Chat settings").click()
    first.page.get_by_label("Title").fill("renamed")
    first.button("Done").click()
    first.stored()
    stale.ask(server, "from the stale", "D")
    assert stale.stored() == [*"ABCD", "from the first", "from the second", "from the stale", "start"]
    expect(first.page.get_by_text("1 / 2")).to_be_visible()

    server.engine.script = [Content("E")]
    first.send("running")
    expect(first.text).to_have_text("E")
    second.delete("renamed")
    expect(first.questions).to_have_count(0)
    servers.wait_until(lambda: server.engine.started[-1].cancelled)
    assert first.stored() == []


def test_a_full_quota_loses_nothing_and_deleting_makes_room(server, visit):
    tab = visit(server)
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 400_000})
    tab.ask(server, "old", "A")
    tab.button("New chat").click()
    tab.ask(server, "kept", "B")
    large = base64.b64encode(random.Random(0).randbytes(450_000)).decode()
    tab.ask(server, large, "C")
    expect(tab.page.get_by_role("alert")).to_contain_text("storage is full")
    expect(tab.text).to_have_text("C")
    assert tab.stored() == ["A", "B", "kept", "old"]

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.delete("old")
    expect(tab.titles).to_have_text(["kept"])
    expect(tab.page.get_by_role("alert")).to_be_hidden()
    assert tab.stored() == sorted(["B", "C", "kept", large])


def test_a_newer_format_is_left_alone(server, visit):
    tab = visit(server)
    tab.ask(server, "old", "A")
    tab.stored()
    tab.page.evaluate("""new Promise((ok) => {
        indexedDB.open("sluice", 3).onsuccess = ({ target }) => ok(target.result.close());
    })""")
    tab.reload()
    expect(tab.page.get_by_role("alert")).to_contain_text("A newer Sluice")
    tab.ask(server, "new", "B")
    expect(tab.text).to_have_text("B")
    assert tab.stored() == ["A", "old"]


def test_on_a_phone_nothing_overflows_and_the_list_is_a_drawer(server, visit):
    tab = visit(server, viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True)
    wide = "w" * 300
    server.engine.script = [Content(f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|\n|-|\n\n" * 4), End("stop", 1)]
    tab.box.fill(wide)
    tab.box.press("Enter")
    expect(tab.box).to_have_value(f"{wide}\n")
    tab.button("Send").tap()
    expect(tab.text.get_by_role("table")).to_have_count(4)
    expect(tab.button("Regenerate")).to_be_in_viewport()
    assert tab.page.locator("#scroller").evaluate("(node) => node.scrollWidth") <= 360
    expect(tab.titles).to_be_hidden()
    tab.button("Conversations").tap()
    tab.button("New chat").tap()
    expect(tab.titles).to_be_hidden()
    expect(tab.questions).to_have_count(0)
