"""Rewriting a conversation into one that its template prints whole. All text in it is already escaped."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from sluice.text.abilities import Abilities
from sluice.text.calls.syntaxes import GENERIC, Syntax, numbered_id
from sluice.text.messages import PARSED, Message

_STAND_IN = "stand_in"  # marks a user message that was made of another role's


def shape(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], has_tools: bool, able: Abilities
) -> dict[str, Any]:
    """The template's `messages` and `tools`."""
    syntax, shaped = able.syntax or GENERIC, list(messages)
    has_calls = any("tool_calls" in message for message in shaped)
    generic = able.syntax is None and has_tools
    if generic or not able.calls:
        shaped = [_with_calls_as_text(message, syntax) for message in shaped]
    else:
        shaped = [_with_arguments(message, able) for message in shaped]
        if syntax.numbered:
            shaped = list(_numbered(shaped, able.call_ids))
        if not able.parallel_calls:
            shaped = list(_one_call_a_turn(shaped))
    if generic or not able.results:
        shaped = list(map(_with_result_as_text, shaped))
    elif has_calls:
        shaped = [{**each, "role": syntax.result_role} if each["role"] == "tool" else each for each in shaped]

    native = able.tools and not generic
    if tools or not able.late_system:
        shaped = _with_one_opening(shaped, _description(tools, syntax) if tools and not native else "")
    for at, message in enumerate(shaped):
        if message["role"] == "system" and not (able.late_system if at else able.system):
            shaped[at] = _stand_in(message["content"])
    return {"messages": _joined(shaped), "tools": list(tools) if tools and native else None}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _source(function: Mapping[str, Any]) -> str:
    arguments = function["arguments"]
    return arguments if isinstance(arguments, str) else _json(arguments)


def _with_calls_as_text(message: Message, syntax: Syntax) -> Message:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    functions = [call["function"] for call in message.pop("tool_calls")]
    calls = syntax.write((function["name"], _source(function)) for function in functions)
    return {**message, "content": "\n".join(filter(None, [message["content"], calls]))}


def _with_arguments(message: Message, able: Abilities) -> Message:
    """They stay as they were given if the template takes either form."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        parsed = function.pop(PARSED)
        if not able.string_arguments:
            function["arguments"] = parsed
        elif not able.mapping_arguments:
            function["arguments"] = _source(function)
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls}


def _numbered(messages: list[Message], across_turns: bool) -> Iterator[Message]:
    """A template that does not print a call's id makes its own, counting from 0 in each turn."""
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        if "tool_calls" in message:
            count, calls = count if across_turns else 0, []
            for call in message["tool_calls"]:
                ids[str(call.get("id"))] = new = numbered_id(call["function"]["name"], count)
                calls.append({**call, "id": new})
                count += 1
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool" and (old := str(message.get("tool_call_id"))) in ids:
            yield {**message, "tool_call_id": ids[old]}
        else:
            yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while rest and rest[-1]["role"] == "tool":
            results.setdefault(str(rest[-1].get("tool_call_id")), []).append(rest.pop())
        for call in message["tool_calls"]:
            yield {**message, "tool_calls": [call]}
            if answers := results.get(str(call.get("id"))):
                yield answers.pop(0)
            message = {"role": message["role"], "content": ""}
        for unclaimed in results.values():
            yield from unclaimed


def _with_result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return _stand_in(f"The tool returned this result:\n{message['content']}")


def _description(tools: Sequence[Mapping[str, Any]], syntax: Syntax) -> str:
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    example = syntax.write([("TOOL_NAME", '{"PARAMETER": VALUE}')])
    return (
        f"You can call these tools. Each one's parameters are given as a JSON Schema.\n{listed}\n\n"
        f"To call a tool, write exactly this, with the arguments as JSON:\n{example}\n\n"
        "You will then be given its result. If no tool is needed, answer in plain text."
    )


def _with_one_opening(messages: list[Message], addition: str) -> list[Message]:
    """The system messages at the start become one, which ends with `addition`."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2 and not addition:
        return messages
    texts = [*(message["content"] for message in opening), addition]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *messages[len(opening) :]]


def _stand_in(content: str) -> Message:
    return {"role": "user", "content": content, _STAND_IN: True}


def _joined(messages: list[Message]) -> list[Message]:
    """A stand-in joins the user messages beside it, since some templates demand that roles alternate."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] == "user" and _STAND_IN in last | message:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[0]
        if len(run) == 1 and _STAND_IN not in run[0]
        else {"role": "user", "content": "\n\n".join(message["content"] for message in run)}
        for run in runs
    ]
