"""The histories that agents send reach the prompt whole and in order, whatever the template demands."""

import json
import re

import pytest
from templates import IN_LLAMA_CPP, SMALL, chat_of, from_llama_cpp, published, tool

from sluice.text.template.shaping import NO_RESULT

TOOLS = [tool("read", path={"type": "string"}), {"type": "function", "function": {"name": "now"}}]
FOREIGN = "toolu_01XFDUDYJgAACzvnptvVoYEL"


def says(role, number):
    """Each message has a numbered word, and the numbers give the order in which they must be printed."""
    return {"role": role, "content": f"word{number}"}


def calls(*called):
    functions = [
        (key, {"arguments": json.dumps({"path": f"word{at}"}), "name": "read"}) for key, at in called
    ]
    return {"role": "assistant", "tool_calls": [{"id": key, "function": each} for key, each in functions]}


def result(key, number):
    return says("tool", number) | {"tool_call_id": key}


SYSTEM, ASK = says("system", 0), says("user", 1)
HISTORIES = {
    "another server's ids": [SYSTEM, ASK, calls((FOREIGN, 2)), result(FOREIGN, 3)],
    "no ids": [ASK, calls((None, 2)), says("tool", 3)],
    "one id twice": [ASK, calls(("0", 2)), result("0", 3), calls(("0", 4)), result("0", 5)],
    "two user turns": [SYSTEM, ASK, says("user", 2)],
    "two answers": [ASK, says("assistant", 2), says("assistant", 3), says("user", 4)],
    "an empty answer": [ASK, {"role": "assistant", "content": ""}, says("user", 2)],
    "a greeting": [says("assistant", 1), says("user", 2)],
    "a greeting after the system": [SYSTEM, says("assistant", 1), says("user", 2)],
    "only the system": [SYSTEM],
    "a trimmed question": [SYSTEM, calls(("a", 1)), result("a", 2)],
    "a trimmed call": [SYSTEM, result("a", 1), says("assistant", 2), says("user", 3)],
    "a result after a summary": [ASK, result("a", 2)],
    "an interrupted call": [ASK, calls(("a", 2)), says("user", 3)],
    "the user after a result": [ASK, calls(("a", 2)), result("a", 3), says("user", 4)],
    "a reminder before a result": [ASK, calls(("a", 2)), says("developer", 4), result("a", 3)],
    "a late system message": [SYSTEM, ASK, says("assistant", 2), says("system", 3), says("user", 4)],
}


def assert_all_are_printed(source):
    template = chat_of(source)[1]
    for name, history in HISTORIES.items():
        for options in ({"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}, {}):
            printed = re.findall(r"word\d", template.prepare(history, options).text)
            if "loop.last and system_message" in source:  # Mistral Nemo's moves it to the last question
                printed.sort(key=lambda word: word != "word0")
            assert printed == sorted(re.findall(r"word\d", json.dumps(history))), (name, options)


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_agents_histories_suit_llama_cpps_templates(name):
    assert_all_are_printed(from_llama_cpp(name))


@pytest.mark.parametrize("source", published())
def test_agents_histories_suit_the_published_templates(source):
    assert_all_are_printed(source)


def text_of(source, messages, **options):
    return chat_of(source)[1].prepare(messages, options).text


@pytest.mark.parametrize(
    ("history", "printed"),
    [
        ([calls(("a", 1), ("b", 2)), result("b", 4), result("a", 3)], ["3", "4"]),
        ([calls(("a", 1)), calls(("b", 2)), result("b", 4), result("a", 3)], ["3", "4"]),
        ([calls(("a", 1), ("b", 2)), result("b", 4)], [NO_RESULT, "4"]),
        ([calls(("a", 1), ("a", 2)), result("a", 3), result("a", 4)], ["3", "4"]),
        ([calls(("a", 1), ("b", 2)), result("other", 4), result("a", 3)], ["3", "4"]),
    ],
    ids=["finished out of order", "a message for each call", "one missing", "equal ids", "an unknown id"],
)
def test_results_stand_in_the_order_of_their_calls(history, printed):
    text = text_of(from_llama_cpp("qwen3.5"), [says("user", 0), *history], tools=TOOLS)
    assert re.findall(r"<tool_response>\n(?:word)?(.*)\n", text) == printed


def test_a_history_that_suits_the_template_is_not_changed():
    history = [
        says("assistant", 1),
        says("user", 2),
        says("user", 3),
        says("assistant", 4),
        says("assistant", 5),
    ]
    assert text_of(SMALL["json"], history).count("<|im_start|>") == len(history) + 1


@pytest.mark.parametrize("name", ["llama-3.1", "deepseek-v3.1"])
def test_a_greeting_is_printed_as_the_assistants(name):
    text = text_of(from_llama_cpp(name), HISTORIES["a greeting after the system"], tools=TOOLS)
    assert re.search(r"(assistant<\|end_header_id\|>\s*|<｜Assistant｜>\S*)word1", text)


@pytest.mark.parametrize("name", ["mistral-small", "mistral-nemo"])
def test_mistrals_ids_link_each_result_to_its_call_and_stay_the_same(name):
    history = [ASK, calls((FOREIGN, 2), ("Abcdef123", 3)), result("Abcdef123", 5), result(FOREIGN, 4)]
    text = text_of(from_llama_cpp(name), history)
    first, second, *again = re.findall(r'(?:\[CALL_ID\]|\[TOOL_RESULTS\]|id": ")(\w{9})', text)
    assert again == [first, second] and first != second == "Abcdef123"
    assert text_of(from_llama_cpp(name), [*history, calls(("b", 6)), result("b", 7)]).startswith(text)


@pytest.mark.parametrize("name", ["kimi-k2-instruct", "kimi-k2-thinking"])
def test_kimis_templates_keep_their_own_list_of_ids(name):
    text = text_of(from_llama_cpp(name), HISTORIES["one id twice"], tools=TOOLS)
    assert re.findall(r"(begin\|>|Return of )functions.read:(\d)", text) == [
        (place, index) for index in "01" for place in ("begin|>", "Return of ")
    ]
