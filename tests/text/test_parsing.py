"""Replies are split into reasoning, content and calls, in the same way however they are cut."""

import json

import pytest
from replies import CALLS, NOW, as_written, calls_for, prompt_of, read
from templates import EVERY, SMALL

from sluice.text.replies import CallArguments, CallStart, Content, Reply


@pytest.mark.parametrize("source", EVERY)
def test_calls_that_a_template_prints_are_read_back(source):
    calls = calls_for(source)
    reasoning, content, found = read(prompt_of(source), *as_written(source, calls))
    assert (reasoning, content, [(name, json.loads(text)) for name, text in found]) == ("", "", calls)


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
