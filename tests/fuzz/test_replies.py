"""A damaged reply is read in one way however it is cut, loses no word, and gives calls with names."""

import json
import random
import re
from functools import cache

import pytest
from replies import as_written, calls_for, prompt_of, read
from seeds import blaming, seeds
from templates import SMALL

MARK = "§"
OPENINGS = [[], [], ["<think>", "\n", "Hm", "</think>"], ["Well", " "]]
STRAYS = [
    "<think>",
    "</think>",
    "<|python_tag|>",
    "<",
    "\\",
    "\\u",
    "\\ud83d",
    " ",
    "\n",
    "\r\n",
    "\0",
    "```",
]
VALUES = ["NaN", "1e999", "-", "9" * 5000, "[" * 2000, "True", "None", "'a'", '"\\ud800"']


@cache
def words_of(syntax):
    return re.findall(r"<[^<>]*>|\w+|.", as_written(SMALL[syntax], calls_for(SMALL[syntax])), re.DOTALL)


def damaged_reply(choose, syntax):
    words = [*choose.choice(OPENINGS), *words_of(syntax)]
    for _ in range(choose.randrange(4)):
        source = choose.choice([words, words, words_of(choose.choice(list(SMALL))), STRAYS, VALUES])
        at = choose.randrange(len(words))
        words[at : at + choose.randrange(3)] = choose.choices(source, k=choose.randrange(3))
    words.insert(choose.randrange(len(words)), MARK)
    return "".join(words)


@pytest.mark.parametrize("syntax", SMALL)
def test_a_damaged_reply(syntax):
    for seed in seeds(250):
        choose = random.Random(f"{syntax} {seed}")
        text = damaged_reply(choose, syntax)
        text = text[: choose.choice([None, choose.randrange(len(text))])]
        prompt = prompt_of(SMALL[syntax], reasoning=choose.choice([None, False]), parallel_tool_calls=True)
        cuts = sorted(choose.choices(range(len(text) + 1), k=8))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        with blaming(seed, repr(text)):
            whole = read(prompt, text)
            assert read(prompt, *text) == read(prompt, *pieces) == whole
            assert (MARK in text) == (MARK in str(whole))
            json.dumps(whole, ensure_ascii=False).encode()
            assert all(name.strip() == name != "" for name, _ in whole[2])
