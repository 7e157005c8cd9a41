"""Replies are split into reasoning, content and calls, in the same way however they are cut."""

import json
import random
import re
from functools import cache

import pytest
from templates import EVERY, SMALL, calling, chat_of, tool

from sluice.text.replies import CallArguments, CallStart, Content, Reply

ASK = [{"role": "user", "content": "Go."}]
TEXT = {"type": "string"}
TOOLS = [
    tool("now"),
    tool(
        "write",
        text=TEXT,
        digits=TEXT,
        note={"anyOf": [TEXT, {"type": "null"}]},
        count={"type": "integer"},
        ratio={"type": "number"},
        force={"type": "boolean"},
        items={"type": "array"},
        day={"type": "string", "format": "date"},
    ),
]
ARGUMENTS = {
    "text": ' a "}\\" é🙂 <b>`\n</parameter> or </tool_call>\n',
    "digits": "12",
    "note": None,
    "count": -3,
    "ratio": 2,
    "force": True,
    "items": [{"a": "{"}, None],
    "day": "2024",
    "unlisted": {"b": 1.5},
}
CALLS = [("write", ARGUMENTS), ("now", {})]
NOW = '{"name": "now", "arguments": {}}'


@cache
def prompt_of(source, **options):
    return chat_of(source)[1].prepare(ASK, {"tools": TOOLS, "reasoning": False} | options)


def read(prompt, *pieces):
    """The reasoning, the content, and each call's name and arguments."""
    parser = prompt.parser()
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    assert all(part.text for part in parts if not isinstance(part, CallStart))
    reply = Reply.of(parts)
    assert len({call.id for call in reply.tool_calls}) == len(reply.tool_calls)
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.tool_calls]


def as_written(source, calls):
    """What the template itself prints of the calls, up to the end of the assistant's turn."""
    tokenizer, template = chat_of(source)
    tokens = template.prepare([*ASK, calling(*calls)], {"tools": TOOLS}).tokens
    turn = re.split(
        r"assistant\n|assistant<\|\w+\|>|<｜Assistant｜>", tokenizer.decode(tokens).split("Go.")[1]
    )[1]
    return re.split(r"<\|im_end\|>|<\|eot_id\|>|<｜end▁of", turn.split("</think>")[-1])[0]


def calls_for(source):
    return CALLS[:1] if '"parameters": ' in source else CALLS


@pytest.mark.parametrize("source", EVERY)
def test_calls_that_a_template_prints_are_read_back(source):
    calls = calls_for(source)
    reasoning, content, found = read(prompt_of(source), *as_written(source, calls))
    assert (reasoning, content, [(name, json.loads(text)) for name, text in found]) == ("", "", calls)


@pytest.mark.parametrize("syntax", SMALL)
def test_the_cut_of_a_reply_changes_nothing_and_no_word_is_lost(syntax):
    source, rng = SMALL[syntax], random.Random(syntax)
    valid = as_written(source, calls_for(source))
    atoms = re.findall(r"<[^<>]*>|\w+|.", valid, re.DOTALL)
    extras = [*atoms, "<think>", "</think>", "<|python_tag|>", "<", "\\", " ", "\n"]
    for _ in range(250):
        words = [*rng.choice([[], ["<think>", "\n", "Hm", "</think>"], ["Well", " "]]), *atoms]
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(words))
            words[at : at + rng.randrange(3)] = rng.choices(extras, k=rng.randrange(3))
        words.insert(rng.randrange(len(words)), "§")
        text = "".join(words)[: rng.choice([None, rng.randrange(len(valid))])]
        prompt = prompt_of(source, reasoning=rng.choice([None, False]), parallel_tool_calls=True)
        whole = read(prompt, text)
        cuts = sorted(rng.choices(range(len(text) + 1), k=8))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(prompt, *text) == read(prompt, *pieces) == whole, text
        assert ("§" in text) == ("§" in str(whole)), text


@pytest.mark.parametrize("syntax", SMALL)
def test_a_long_string_is_passed_on_as_it_comes(syntax):
    before, after = as_written(SMALL[syntax], [("write", {"note": "LONG"})]).split("LONG")
    parser = prompt_of(SMALL[syntax]).parser()
    assert [type(part) for part in parser.push(before + "word")] == [CallStart, CallArguments]
    assert all(parser.push(" word") == [CallArguments(0, " word")] for _ in range(100))
    assert Reply.of([CallStart(0, "", ""), *parser.push(after)]).tool_calls[0].arguments == '"}'


@pytest.mark.parametrize("syntax", SMALL)
def test_options_limit_what_is_read_as_a_call(syntax):
    source = SMALL[syntax]
    text = as_written(source, calls_for(source))
    assert read(prompt_of(source, tool_choice="none"), text) == ("", text, [])
    assert read(prompt_of(source, tools=None), text) == ("", text, [])
    _, content, calls = read(prompt_of(source, parallel_tool_calls=False), text)
    assert (content, [(name, json.loads(text)) for name, text in calls]) == ("", CALLS[:1])


@pytest.mark.parametrize(
    ("syntax", "text", "reasoning", "content"),
    [
        ("json", "\n<think>\nOne.\n\nTwo.\n</think>\n\nYes. \n", "One.\n\nTwo.", "Yes. \n"),
        ("json", "<think>\n\n</think>\n\n", "", ""),
        ("json", " Write <think> or </think>.", "", " Write <think> or </think>."),
        ("json", "<thin", "", "<thin"),
        ("xml", "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("xml", "Use <tool_call>.\n</thi", "Use <tool_call>.\n</thi", ""),
        ("generic", "<think>Hm.</think>", "", "<think>Hm.</think>"),
    ],
)
def test_reasoning_is_split_off(syntax, text, reasoning, content):
    assert read(prompt_of(SMALL[syntax], reasoning=None), *text) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("json", "Write <tool_call> first, or <tool_"),
        ("json", '<tool_call>\n{"name": "no'),
        ("json", '<tool_call>\n{"name": "two words", "arguments": {}}\n</tool_call>'),
        ("json", '<tool_call>\n{"name": "now", "arguments": 5}\n</tool_call>'),
        ("xml", "<tool_call>\n<function="),
        ("list", "<tool_call>[1, 2]"),
        ("bare", ' {"name": "Ada", "parameters": {}}'),
        ("bare", '{"name": "now"}'),
        ("bare", '{"name": "now", "age": 3, "parameters": {}}'),
        ("bare", '{"type": {"name": "now", "parameters": {}}}'),
        ("bare", 'Send {"name": "now", "parameters": {}}'),
        ("numbered", "<|tool_calls_section_begin|><|tool_call_begin|>functions.now:0"),
    ],
)
def test_what_only_looks_like_a_call_is_content(syntax, text):
    assert read(prompt_of(SMALL[syntax]), *text) == ("", text, [])


def test_json_content_is_not_held_back_once_it_cannot_be_a_call():
    assert prompt_of(SMALL["bare"]).parser().push('{"name": "Ada",') == [
        Content('{"name": "Ada"'),
        Content(","),
    ]


@pytest.mark.parametrize(
    ("syntax", "text", "content", "arguments"),
    [
        ("json", f"First.\n\n<tool_call>{NOW}</tool_call>\nThen.", "First.\nThen.", ["{}"]),
        ("json", f"<tool_call>{NOW}\n</tool_", "", ["{}"]),
        ("json", f"<tool_call><tool_call>{NOW}", "<tool_call>", ["{}"]),
        ("json", '<tool_call>{"arguments": {"a": 1}, "name": "now"}</tool_call>\n', "", ['{"a": 1}']),
        ("json", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}</tool_call>', "", ['{"a": 1}']),
        ("json", '<tool_call>{ "name" : "unknown" }</tool_call>', "", ["{}"]),
        ("json", '<tool_call>{"name": "now", "arguments": {"a": {}</tool_call>', "", ['{"a": {}']),
        ("json", '<tool_call>{"name": "now", "arguments": {"a": "cu', "", ['{"a": "cu']),
        ("list", f"<tool_call>[{NOW},\n{NOW}]", "", ["{}", "{}"]),
        ("bare", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', "", ["{}"]),
        ("bare", f"{NOW}; {NOW}", "", ["{}", "{}"]),
        ("separated", "<｜tool▁call▁begin｜>now<｜tool▁sep｜><｜tool▁call▁end｜>", "", ["{}"]),
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\ncu", "", ['{"text": "cu']),
        ("xml", "<tool_call>\n<function=write>\n<parameter=items>\n[1,", "", ['{"items": [1,']),
        (
            "xml",
            "<tool_call><function=write><parameter=force>False</parameter><parameter=note>None</parameter>"
            "<parameter=count>NaN</parameter><parameter=text>\n\n</parameter></function></tool_call>",
            "",
            ['{"force": false, "note": null, "count": "NaN", "text": ""}'],
        ),
    ],
)
def test_irregular_calls_are_read_as_far_as_they_go(syntax, text, content, arguments):
    _, found, calls = read(prompt_of(SMALL[syntax]), *text)
    assert (found, [text for _, text in calls]) == (content, arguments)
