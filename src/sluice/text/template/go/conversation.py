"""Gives a Go template the conversation as Ollama would, from the variables that a Jinja template takes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NoReturn

from sluice.errors import InputError, ModelError, one_line
from sluice.text.template.go.execution import Execution
from sluice.text.template.go.syntax import Node, parse
from sluice.text.template.messages import Message
from sluice.text.template.render_limits import Exceeded
from sluice.text.template.shaping import merged
from sluice.util.json_values import parsed_or_none

REPLACE = "give a Jinja template with --chat-template"


class _Answering(Exception):
    """A template of one exchange has reached the place of the answer."""


def compile_template(source: str, title: str) -> Callable[[Mapping[str, Any]], str]:
    try:
        nodes = parse(source)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{title} is not a valid Go template ({one_line(error)}); {REPLACE}") from None
    takes_messages = re.search(r"\.Messages\b", source)
    if not takes_messages and not re.search(r"\.Response\b", source):
        nodes += parse("{{ .Response }}")

    def render(variables: Mapping[str, Any]) -> str:
        execution, messages = Execution(), list(_joined(variables["messages"]))
        # Ollama has a model think unless it is told not to.
        thinking = {"isthinkset": True, "think": variables.get("enable_thinking", True)}
        thinking["thinklevel"] = variables.get("ThinkLevel", "")
        try:
            if takes_messages:
                system = "\n\n".join(each["content"] for each in messages if each["role"] == "system")
                execution.run(
                    nodes, {**thinking, "system": system, "messages": messages, "tools": variables["tools"]}
                )
            else:
                _by_exchange(execution, nodes, messages, thinking)
        except Exception as error:  # A template can fail in any way that a Python expression can.
            problem = error if isinstance(error, Exceeded) else f"fails ({one_line(repr(error))})"
            raise InputError(f"{title} {problem} on these messages; {REPLACE}") from error
        return variables.get("bos_token", "") + "".join(execution.pieces)

    return render


def _joined(messages: Sequence[Message]) -> Iterator[Message]:
    """Join neighbours of one role, except for results, and name the fields as Ollama does."""
    names: dict[str | None, str] = {}
    for role, run in groupby(messages, lambda message: message["role"]):
        for message in run if role == "tool" else [merged(list(run))]:
            calls, call_id = message.get("tool_calls", []), message.get("tool_call_id")
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            yield {
                "role": role,
                "content": message["content"] or "",
                "thinking": message.get("reasoning_content") or message.get("thinking", ""),
                "toolcalls": list(map(_with_parsed_arguments, calls)),
                "toolname": names.get(call_id, ""),
                "toolcallid": call_id,
            }


def _with_parsed_arguments(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    parsed = parsed_or_none(arguments) if isinstance(arguments, str) else None
    return call if parsed is None else {**call, "function": {**call["function"], "arguments": parsed}}


def _by_exchange(
    execution: Execution, nodes: list[Node], messages: list[Message], thinking: Mapping[str, Any]
) -> None:
    """Run an older template once for each exchange. The last run ends where the answer goes."""
    fields = {"system": "system", "user": "prompt", "assistant": "response"}
    order, exchanges = list(fields), [dict[str, str]()]
    for message in (each for each in messages if each["role"] in fields):
        if any(fields[role] in exchanges[-1] for role in order[order.index(message["role"]) :]):
            exchanges.append({})
        exchanges[-1][fields[message["role"]]] = message["content"]
    *earlier, last = exchanges
    for exchange in earlier:
        execution.run(nodes, {**thinking, **exchange})
    with suppress(_Answering):
        execution.run(nodes, {**thinking, **last, "response": _answering})
    execution.pieces.append(last.get("response", ""))


def _answering() -> NoReturn:
    raise _Answering
