"""Stop strings cut the same text however it falls into tokens."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from sluice import InputError
from sluice.text.stops import AnswerText, check_stops
from sluice.text.tokenizer import TextStream


def cut(pieces, stops):
    tokenizer = SimpleNamespace(stream=lambda _: TextStream(pieces.__getitem__, b"", False), control_ids=())
    text = AnswerText(tokenizer, [], stops)
    return "".join(map(text.push, range(len(pieces)))) + text.flush(), text.stop_string


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - len(max(ended, key=len))], max(ended, key=len)
    return text, None


def test_any_cutting_gives_the_text_before_the_first_stop_to_end():
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices("abé", k=draw.randrange(14)))
        stops = tuple("".join(draw.choices("abé", k=draw.randint(1, 5))) for _ in range(draw.randint(1, 3)))
        data = text.encode()
        edges = sorted({0, len(data), *draw.choices(range(len(data) + 1), k=draw.randrange(9))})
        pieces = [data[start:end] for start, end in pairwise(edges)]
        assert cut(pieces, stops) == first_stop(text, stops), (pieces, stops)


def test_checking():
    assert (check_stops("a"), check_stops(["", "b"])) == (("a",), ("b",))
    for bad in (7, [7], ["a"] * 65, "a" * 1025):
        with pytest.raises(InputError, match="stop"):
            check_stops(bad)
