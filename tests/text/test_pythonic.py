"""LFM2's calls, against Python's own reading of them, and with the published templates."""

import ast
import json
import random

import pytest
from replies import ASK, TOOLS, prompt_of, read
from seeds import blaming, seeds
from templates import SMALL, calling, chat_of, from_llama_cpp

from sluice.text.tool_calls import syntaxes
from sluice.text.tool_calls.pythonic import LFM2

START, END = "<|tool_call_start|>", "<|tool_call_end|>"
PIECES = [*"a é🙂'\"\\\n\t\0\xa0\U000e0001,=()[]{}", "')", "', b=", "')]", "'''", END]


def calls_in(text):
    """Return the content and the calls, which are the same however the text is cut."""
    prompt = prompt_of(SMALL["python"])
    _, content, calls = read(prompt, text)
    assert read(prompt, *text) == ("", content, calls)
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def random_value(choose, depth=0):
    members = range(choose.randrange(4))
    match choose.randrange(6 if depth < 2 else 3):
        case 0:
            return choose.choice([None, True, False, 0, -1.5e-9, 10**30])
        case 1 | 2:
            return "".join(choose.choices(PIECES, k=choose.randrange(5)))
        case 3:
            return [random_value(choose, depth + 1) for _ in members]
        case 4:
            return tuple(random_value(choose, depth + 1) for _ in members)
    return {f"k{number}'": random_value(choose, depth + 1) for number in members}


def test_valid_python_is_read_as_python_reads_it():
    for seed in seeds(150):
        choose = random.Random(seed)
        written = (
            ", ".join(f"p{n}={random_value(choose)!r}" for n in range(choose.randrange(4))) for _ in "ab"
        )
        source = "[write({}), a.b({})]".format(*written)
        expected = [
            (ast.unparse(call.func), {each.arg: ast.literal_eval(each.value) for each in call.keywords})
            for call in ast.parse(source, mode="eval").body.elts
        ]
        with blaming(seed, source):
            assert calls_in(f"{START}{source}{END}Done.") == (
                "Done.",
                [(name, json.loads(json.dumps(own))) for name, own in expected],
            )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("text='it's\nok', force=true", {"text": "it's\nok", "force": True}),
        ("text='print('a', 'b')'", {"text": "print('a', 'b')"}),
        ("text='[f('a')]', count=1", {"text": "[f('a')]", "count": 1}),
        ('text="""a "b"\n\\tc"""', {"text": 'a "b"\n\tc'}),
        ('items=[{"a": null}], max-age = 2,', {"items": [{"a": None}], "max-age": 2}),
        ('**{"text": "a"}', {"text": "a"}),
        ("'a', count=1", {"0": "a", "count": 1}),
    ],
)
def test_irregular_arguments(arguments, expected):
    assert calls_in(f"{START}[write({arguments})]{END}") == ("", [("write", expected)])


def test_a_list_without_tags_counts_only_at_the_start_and_for_an_offered_tool():
    assert calls_in(" [now(), write(text='a')]") == ("", [("now", {}), ("write", {"text": "a"})])
    for text in ("[len(x)] is a list", "now() tells the time", "Write [now()] there", "[now] or never"):
        assert calls_in(text) == (text, [])


@pytest.mark.parametrize(
    ("name", "syntax"),
    [
        *((name, LFM2) for name in ("lfm2", "lfm2.5", "LFM2.5-8B-A1B")),
        *((name, syntaxes.QWEN35) for name in ("lfm3", "nemotron-3")),
        ("NVIDIA-Nemotron-Nano-v2", syntaxes.NEMOTRON_2),
    ],
)
def test_a_published_template_shows_past_calls_as_they_are_read(name, syntax):
    tokenizer, template = chat_of(from_llama_cpp(name))
    calls = [("write", {"text": "it's", "count": 2, "force": True, "items": ["a"]}), ("now", {})]
    results = [{"role": "tool", "tool_call_id": f"c{n}", "content": "ok"} for n in range(2)]
    prompt = template.prepare([*ASK, calling(*calls), *results], {"tools": TOOLS, "reasoning": False})
    past = tokenizer.decode(prompt.tokens).partition("Go.")[2]
    _, _, found = read(prompt, past[past.index(syntax.openers[0]) :])
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls
