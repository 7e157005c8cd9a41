"""A regular expression means in a grammar what it means to Python or JavaScript."""

import itertools
import re

import pytest
from byte_grammars import accepts, matcher

from sluice.errors import InputError

TEXTS = [
    "".join(letters) for size in range(3) for letters in itertools.product("ab1-[&~/{<é٣\n", repeat=size)
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "pattern",
    [
        *("", ".+a", r"[^\n]+\/", "^a$|^b", r"\Aa*?\Z", "a{,2}", "a{", "{1", r"\<", "(?i)A", "(?s)."),
        *("[[]", "[a&&b]", "[~~a]", "[+--]", "[]a]", "[^]a]+", r"[\d-]", r"[^\W\d]", r"\D\w", r"[\D]"),
        *(r"\u00e9|\x611", r"\012", "(?P<name>a)b", "(?#note)a", "(?x) a [ b] # (", "a\nb|\\\n"),
    ],
)
def test_a_regex_allows_what_python_matches(pattern):
    start = matcher(regex=pattern)
    expected = [text for text in TEXTS if re.fullmatch(pattern, text, re.ASCII)]
    assert [text for text in TEXTS if accepts(start, text)] == expected


@pytest.mark.parametrize(
    ("pattern", "text"),
    [(r"\uD83D\uDE00\u{e9}", "😀é"), ("[^]+", "\n]"), (r"[\w-.]+", "a-."), (r"(?<n>\p{Lu})\cJ", "É\n")],
)
def test_javascript_s_own_syntax(pattern, text):
    assert accepts(matcher(regex=pattern), text)


@pytest.mark.parametrize("pattern", ["(", ")", "[a", "a\\", "*", r"\q", "(?=a)a", r"\ba", r"(a)\1", "a*+a"])
def test_a_regex_that_cannot_be_enforced_is_refused(pattern):
    with pytest.raises(InputError, match="the regex is not valid"):
        matcher(regex=pattern)
