"""Turns Markdown into HTML that is safe to show, whoever wrote it. `renderer.py` runs this as a program."""

import json
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from itertools import groupby, pairwise
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import token as kinds  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]
from pygments.util import ClassNotFound  # type: ignore[import-untyped]

MAX_HTML_CHARACTERS = 8 << 20  # A short text can refer to a long address many times.
_SAFE_LINK = re.compile(r"(https?://|mailto:).{1,2000}", re.IGNORECASE)
_FORMULA = re.compile(r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$", re.DOTALL)
_COLOURS = (
    (kinds.Comment.Preproc, "keyword"),
    (kinds.Comment, "comment"),
    (kinds.Keyword, "keyword"),
    (kinds.Operator.Word, "keyword"),
    (kinds.Generic.Deleted, "keyword"),
    (kinds.String, "string"),
    (kinds.Generic.Inserted, "string"),
    (kinds.Number, "constant"),
    (kinds.Name.Builtin, "constant"),
    (kinds.Name.Attribute, "constant"),
    (kinds.Name.Function, "name"),
    (kinds.Name.Class, "name"),
    (kinds.Name.Decorator, "name"),
    (kinds.Name.Tag, "name"),
)


class _Html(RendererHTML):
    """The page's policy forbids images and `style` attributes, so these rules write neither."""

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return _anchor(tokens[idx].attrs["href"])

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        description = self.renderInlineAsText(tokens[idx].children, options, env)
        return f"{_anchor(tokens[idx].attrs['src'])}Image{description and ': '}{escape(description)}</a>"

    def table_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return '<div class="table" tabindex="0"><table>'

    def table_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return "</table></div>"

    def td_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        side = str(tokens[idx].attrs.get("style", "")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{side}">' if side else f"<{tokens[idx].tag}>"

    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        language = "".join(tokens[idx].info.split()[:1])[:40]
        return (
            f'<div class="code"><div class="code-head"><span>{escape(language)}</span>'
            '<button type="button" aria-label="Copy code">Copy</button></div>'
            f'<pre tabindex="0"><code>{_coloured(tokens[idx].content, language)}</code></pre></div>'
        )

    th_open, code_block = td_open, fence


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return _SAFE_LINK.fullmatch(url) is not None


def _formula(state: StateInline, silent: bool) -> bool:
    """Shows LaTeX as code. As Markdown it would lose backslashes, asterisks and underscores."""
    if found := _FORMULA.match(state.src, state.pos, state.posMax):
        if not silent:
            state.push("code_inline", "code", 0).content = found[0]
        state.pos = found.end()
    return found is not None


_PARSER = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Html)
_PARSER.inline.ruler.before("escape", "formula", _formula)


def _anchor(address: object) -> str:
    if not (quoted := escape(str(address))):
        return "<a>"
    return f'<a href="{quoted}" title="{quoted}" target="_blank" rel="noopener noreferrer">'


@lru_cache(maxsize=64)
def _lexer(language: str) -> Any:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


@lru_cache(maxsize=256)
def _colour(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS if kind in family), None)


def _coloured(code: str, language: str) -> str:
    lexer = _lexer(language) if code else None
    pieces = list(lexer.get_tokens(code)) if lexer else []
    if "".join(text for _, text in pieces) not in (code, code + "\n"):  # A few lexers rewrite their text.
        return escape(code)
    html, left = [], len(code)
    for colour, run in groupby(pieces, lambda piece: _colour(piece[0])):
        text = "".join(text for _, text in run)[:left]
        left -= len(text)
        html.append(f'<span class="{colour}">{escape(text)}</span>' if colour else escape(text))
    return "".join(html)


def render(text: str) -> dict[str, Any]:
    """Returns the HTML of each top-level block, and what the page needs to follow a text that grows.

    More text cannot change the first `settled_blocks`, which span `settled_lines`, so the page need not send
    those again. `in_code` says that the text ends inside a code block.
    """
    tokens = _PARSER.parse(text)
    starts = [(at, token.map[0]) for at, token in enumerate(tokens) if token.level == 0 and token.map]
    edges = pairwise([*(at for at, _ in starts), len(tokens)])
    # A block is sure to be a new one once it has two whole lines, which is what a table takes.
    last_sure_line = text.count("\n") - 2
    sure = [line for _, line in starts if line <= last_sure_line] or [0]
    return {
        "blocks": [_PARSER.renderer.render(tokens[start:end], _PARSER.options, {}) for start, end in edges],
        "settled_blocks": len(sure) - 1,
        "settled_lines": sure[-1],
        "in_code": _is_open_fence(next((token for token in reversed(tokens) if token.map), None)),
    }


def _is_open_fence(token: Token | None) -> bool:
    if token is None or token.type != "fence" or not token.map or not token.content:
        return False
    return token.map[1] - token.map[0] == token.content.removesuffix("\n").count("\n") + 2


if __name__ == "__main__":
    for line in sys.stdin:
        rendering = render(json.loads(line))
        fits = sum(map(len, rendering["blocks"])) <= MAX_HTML_CHARACTERS
        print(json.dumps(rendering) if fits else "", flush=True)
