"""The chat page's files and its Markdown, without a browser."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import servers

from sluice.server.page import markdown, renderer, routes

DOCUMENT = """\
Title
=====
A paragraph with *emphasis*
#hashtag, which is no heading
| a | b |
|---|--:|
| 1 | 2 |

1. one

2. two
   ```python
   def f():

       return "<b>"
   ```

10. ten

| not | a table |
|---|---|x

> quoted
lazily

    indented

    code
~~~
```
~~~
---
The end.
"""


@pytest.fixture(scope="module")
def server():
    with servers.scripted(key="secret") as server:
        yield server


def post(server, text):
    return server.http.post("/page/markdown", json={"text": text})


def html_of(text):
    return "".join(markdown.render(text)["blocks"])


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_and_all_its_files_need_no_key(server):
    anonymous = {"authorization": "", "accept": "text/html,*/*;q=0.8"}
    page, head = (server.http.request(method, "/", headers=anonymous) for method in ("GET", "HEAD"))
    assert (page.status_code, head.status_code, head.content) == (200, 200, b"")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy

    wanted, found = set(re.findall(r'"page/assets/(.+?)"', page.text)), set()
    while wanted - found:
        found.add(name := min(wanted - found))
        asset = server.http.get(f"/page/assets/{name}", headers=anonymous)
        assert asset.status_code == 200, name
        wanted.update(re.findall(r'from "\./(.+?)"', asset.text))
    assert found == {path.name for path in Path(routes.__file__).with_name("assets").iterdir()}

    servers.refusal(server.http.post("/page/markdown", json={"text": "a"}, headers=anonymous), 401)
    for name in ("routes.py", "..%2Froutes.py", "%2E%2E"):
        servers.refusal(server.http.get(f"/page/assets/{name}"), 404)


def test_a_text_rendered_as_it_grows_is_the_same_as_one_rendered_whole():
    settled, start = [], 0
    for end in range(len(DOCUMENT) + 1):
        reply = markdown.render(tail := DOCUMENT[start:end])
        assert settled + reply["blocks"] == markdown.render(DOCUMENT[:end])["blocks"], DOCUMENT[:end]
        settled += reply["blocks"][: reply["settled_blocks"]]
        start += sum(map(len, tail.splitlines(keepends=True)[: reply["settled_lines"]]))
    assert DOCUMENT[start:] == "---\nThe end.\n"


@pytest.mark.parametrize(
    ("text", "in_code"),
    [("```py", False), ("```py\nx", True), ("```\nx\n", True), ("```\nx\n```", False), ("- ```\n  x", True)],
)
def test_an_open_code_block_is_reported(text, in_code):
    assert markdown.render(text)["in_code"] is in_code


@pytest.mark.parametrize("language", ["python", "html", "console", "raw", "robotframework", '"><b>', ""])
def test_colouring_keeps_the_code(language):
    code = '\n\tif a < b: print("</code><b>&amp;")  # é\n\n$ x'
    parsed = Parsed(html_of(f"```{language}\n{code}"))
    assert parsed.text == f"{language}Copy{code}"
    assert {tag for tag, _ in parsed.tags} == {"div", "span", "button", "pre", "code"}
    assert language != "python" or ("span", {"class": "keyword"}) in parsed.tags


@pytest.mark.parametrize(
    "address",
    [
        "javascript:f()",
        "JAVA&#83;CRIPT:f()",
        "data:image/png;base64,AA",
        "file:///a",
        "//a.test",
        "/status",
        "",
    ],
)
def test_only_web_and_mail_addresses_become_links(address):
    text = f"[a]({address}) ![b]({address}) <{address}> [c]\n\n[c]: {address}"
    assert not [attributes for _, attributes in Parsed(html_of(text)).tags if attributes]


@pytest.mark.parametrize("formula", [r"\(a*b*c\)", "\\[\n\\{x\\} <b> y\n\\]", r"$$a \\ _b_$$"])
def test_a_formula_keeps_every_character(formula):
    assert Parsed(html_of(f"So {formula}, for $5.")).text == f"So {formula}, for $5.\n"


def test_bad_and_costly_texts_are_refused_and_the_next_one_is_rendered(server, monkeypatch):
    assert servers.refusal(post(server, 7)).param == "text"
    assert "200,000" in servers.refusal(post(server, "a" * 200_001), 413).message
    swelling = "[a] " * 3000 + "\n\n[a]: http://a.test/" + "a" * 1900
    assert "too much HTML" in servers.refusal(post(server, swelling), 413).message
    with monkeypatch.context() as patch:
        patch.setattr(renderer, "PATIENCE_SECONDS", 0)
        assert "not formatted" in servers.refusal(post(server, "*a* " * 50_000), 503).message
    assert post(server, "*é*\r\n\u2028").json()["blocks"][0].startswith("<p><em>é</em>")
