"""Images in the chat page, in headless Chromium."""

import base64
import io
import random

import pytest
import servers
from browsers import expect, needs_chromium
from PIL import Image

from sluice.server.models.pool import ModelPool
from sluice.server.models.served import ServedModel, ServedModels

pytestmark = needs_chromium

RED, BLUE = (255, 0, 0), (0, 0, 255)


def upload(name, image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return {"name": name, "mimeType": f"image/{format.lower()}", "buffer": file.getvalue()}


ONE, TWO = (
    upload("<b>one.png", Image.new("RGB", (40, 30), RED)),
    upload("two.png", Image.new("RGB", (9, 50), BLUE)),
)
NOISE = upload("noise.png", Image.frombytes("RGB", (500, 500), random.Random(0).randbytes(750_000)))


@pytest.fixture
def server():
    with servers.scripted() as server:
        server.engine.sees_images = True
        yield server


def attached(tab):
    return tab.page.get_by_role("list", name="Attached images").get_by_role("img")


def pick(tab, *files):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").press("Enter")
    chooser.value.set_files(list(files))


def drop(tab, *files):
    script = """(files) => {
        const transfer = new DataTransfer();
        for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    transfer = tab.page.evaluate_handle(script, [[file["name"], list(file["buffer"])] for file in files])
    tab.page.dispatch_event("#scroller", "drop", {"dataTransfer": transfer})


def parts(server, message=0):
    return [
        part.get("image") or part["text"] for part in server.engine.started[-1].prompt[message]["content"]
    ]


def expect_colour(tab, name, colour):
    canvas = tab.page.get_by_role("article").get_by_role("img", name=name)
    read = "(canvas) => [...canvas.getContext('2d').getImageData(2, 2, 1, 1).data]"
    servers.wait_until(lambda: canvas.evaluate(read) == [*colour, 255])


def test_images_are_sent_kept_edited_and_deleted_with_their_conversation(server, visit):
    tab = visit(server)
    pick(tab, ONE, NOISE)
    drop(tab, TWO, {"name": "notes.png", "buffer": b"text"})
    expect(tab.page.get_by_role("alert")).to_contain_text("“notes.png” is not an image")
    tab.button("Remove “noise.png”").press("Enter")
    expect(tab.button("Remove “two.png”")).to_be_focused()
    tab.ask(server, "Compare", "A")
    assert parts(server) == [ONE["buffer"], TWO["buffer"], "Compare"]
    expect(attached(tab)).to_have_count(0)

    expect_colour(visit(server, beside=tab), ONE["name"], RED)
    tab.reload()
    expect_colour(tab, "two.png", BLUE)
    tab.ask(server, "More", "B")
    assert parts(server) == [ONE["buffer"], TWO["buffer"], "Compare"]

    tab.button("Chat settings").click()
    with tab.page.expect_download() as download:
        tab.button("Download chat").click()
    assert (
        f"base64,{base64.b64encode(TWO['buffer']).decode()})\n\nCompare" in download.value.path().read_text()
    )
    tab.button("Done").click()

    tab.page.get_by_role("button", name="Edit").first.click()
    tab.button(f"Remove “{ONE['name']}”").click()
    tab.page.get_by_label("Edit your message").press("Enter")
    tab.started(server, 3)
    assert parts(server) == [TWO["buffer"], "Compare"]

    tab.button("New chat").click()
    drop(tab, ONE)
    tab.ask(server, "", "C")
    assert parts(server) == [ONE["buffer"]] and len(tab.records("images")) == 3
    tab.delete("Compare")
    expect(tab.titles).to_have_text([ONE["name"]])
    assert len(tab.records("images")) == 1


def test_a_picture_is_pasted_unless_it_comes_with_formatted_text(server, visit):
    tab = visit(server, permissions=["clipboard-read", "clipboard-write"])
    expect(tab.button("Attach images")).to_be_visible()
    copy = """([bytes, others]) => {
        const picture = new Blob([new Uint8Array(bytes)], { type: "image/png" });
        return navigator.clipboard.write([new ClipboardItem({ ...others, "image/png": picture })]);
    }"""
    for others in {"text/plain": "cells", "text/html": "<b>cells</b>"}, {}:
        tab.page.evaluate(copy, [list(ONE["buffer"]), others])
        tab.box.press("Control+V")
    expect(attached(tab)).to_have_count(1)
    tab.ask(server, tab.box.input_value(), "A")
    pasted, text = parts(server)
    assert text == "cells" and Image.open(io.BytesIO(pasted)).getpixel((0, 0))[:3] == RED


def test_a_phones_photo_is_made_upright_and_smaller(server, visit):
    photo, exif = Image.new("RGB", (4000, 3000), BLUE), Image.Exif()
    photo.paste(RED, (0, 0, 2000, 3000))
    exif[0x0112] = 6  # The left side is the top.
    tab = visit(server, viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True)
    clear = upload("clear.webp", Image.new("RGBA", (3000, 20)), "WEBP")
    pick(tab, upload("photo.jpg", photo, "JPEG", exif=exif), clear, *[TWO] * 15)
    expect(tab.page.get_by_role("alert")).to_contain_text("takes 16 images")
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    tab.button("Send").tap()
    tab.started(server)
    sent, flat, *others = (Image.open(io.BytesIO(file)) for file in parts(server))
    assert sent.size == (1732, 2309) and sent.getpixel((1700, 9)) == pytest.approx(RED, abs=3)
    assert not sent.getexif() and flat.getpixel((9, 9)) == (255, 255, 255) and len(others) == 14
    assert tab.page.locator("#scroller").evaluate("(node) => node.scrollWidth") <= 360


def test_only_a_model_that_sees_images_is_offered_them(visit):
    models = [
        ServedModel("blind", "blind"),
        ServedModel("seeing", "seeing", settings={"mmproj": "tower.gguf"}),
    ]
    with servers.scripted(pool=ModelPool(ServedModels(models), None)) as server:
        tab = visit(server)
        picker, alert = tab.page.get_by_label("Model", exact=True), tab.page.get_by_role("alert")
        expect(picker).to_have_value("blind")
        drop(tab, ONE)
        expect(alert).to_contain_text("blind reads only text")
        expect(tab.button("Attach images")).to_be_hidden()

        picker.select_option("seeing")
        pick(tab, TWO)
        expect(attached(tab)).to_have_count(1)
        expect(tab.button("Send")).to_be_enabled()
        picker.select_option("blind")
        tab.box.fill("Hello")
        expect(alert).to_contain_text("Remove the images")
        expect(tab.button("Send")).to_be_disabled()
        tab.button("Remove “two.png”").click()
        expect(tab.button("Send")).to_be_enabled()


def test_an_image_without_room_costs_no_text_and_is_stored_once_there_is_room(server, visit):
    tab = visit(server)
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 500_000})
    tab.ask(server, "old", "A")
    tab.button("New chat").click()
    pick(tab, NOISE)
    tab.ask(server, "kept", "B")
    expect(tab.page.get_by_role("alert")).to_contain_text("storage is full")
    # Newer Chromium counts the failed write as used space, so the answer may have to wait for room too.
    assert parts(server) == [NOISE["buffer"], "kept"] and {"A", "kept", "old"} < set(tab.stored())

    other = visit(server, beside=tab)
    expect(other.page.get_by_text("“noise.png” is not stored.")).to_be_visible()
    other.ask(server, "more", "C")
    assert "no longer stored" in parts(server)[0]

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.delete("old")
    servers.wait_until(lambda: tab.records("images"))
    expect(tab.page.get_by_role("alert")).to_be_hidden()
    assert {"B", "kept"} <= set(tab.stored())


def test_conversations_in_the_first_version_of_the_format_go_on(server, visit):
    script = """indexedDB.open("sluice", 1).onupgradeneeded = ({ target: { result } }) => {
        result.onversionchange = () => result.close();
        const messages = [{ id: "m", parent: null, created: 1, revision: 0, role: "user", content: "old" }];
        const settings = { model: "scripted", system: "", options: {} };
        const table = result.createObjectStore("conversations", { keyPath: "id" });
        table.put({ id: "c", title: "old", edited: 0, ...settings, messages, leaf: "m" });
    }"""
    tab = visit(server, script=script)
    tab.titles.click()
    expect(tab.questions).to_have_text(["old"])
    pick(tab, ONE)
    tab.ask(server, "new", "A")
    assert parts(server, 1) == [ONE["buffer"], "new"]
    assert tab.stored() == ["A", "new", "old"] and len(tab.records("images")) == 1
