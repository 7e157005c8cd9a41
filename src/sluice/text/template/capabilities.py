"""Finds what a chat template can print and which reasoning efforts it knows, by rendering it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sluice.text.template.messages import Message
from sluice.text.tool_calls.known import SYNTAXES
from sluice.text.tool_calls.syntaxes import PROBE, Syntax

_ARGUMENTS = {"probe_key": "probe_value"}
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "Key"}}}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "probe_about", "parameters": _SCHEMA}}
_ID, _LONG_ID = "probe0001", "call_probe0001"  # Some templates demand ids of nine characters.
_SYSTEM = {"role": "system", "content": "probe_system"}
_LATE_SYSTEM = {"role": "system", "content": "probe_late"}
_USER = {"role": "user", "content": "probe_user"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_POSING = {**_ANSWER, "role": "user"}
_LATE_USER = {"role": "user", "content": "probe_again"}
_LATE_ANSWER = {"role": "assistant", "content": "probe_more"}

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")  # the templates' names for the `reasoning` option

Variables = Mapping[str, Any]

_VARIABLE = re.compile(r"\b(?:reasoning|thinking)_(?:effort|strength|level)\b|\bThinkLevel\b")
_FLAG = re.compile(r"\b(minimal|low|medium)_effort\b")  # Such a flag selects one level below the usual.
_SPELLINGS = {**{effort: effort for effort in EFFORTS}, "no_think": "none"}
_USUAL = ("low", "medium", "high")
_NONSENSE = "probe_level"


@dataclass(frozen=True)
class Capabilities:
    """Each flag says that the template accepts and prints the thing that the flag names."""

    syntax: Syntax | None
    system: bool
    late_system: bool
    system_mid_turn: bool  # a system message, even if the last message is not the user's
    tools: bool
    mapping_arguments: bool
    string_arguments: bool
    parallel_calls: bool
    call_ids: bool
    long_ids: bool
    results: bool
    user_after_results: bool
    repeated_roles: bool
    joined_answers: bool  # neighbouring assistant messages, as one turn
    empty_answers: bool
    greeting: bool  # an assistant's message before the user's first
    no_user: bool

    @property
    def calls(self) -> bool:
        return self.mapping_arguments or self.string_arguments


def probe(render: Callable[[Mapping[str, Any]], str]) -> Capabilities:
    """Probe a template through `render`, which returns "" for a conversation that the template refuses."""

    def printed(*messages: Message, tools: list[Any] | None = None) -> str:
        return render({"messages": list(messages), "tools": tools})

    def loop(
        arguments: object, count: int = 1, content: str | None = "", call_id: str = _ID
    ) -> list[Message]:
        call = {"id": call_id, "type": "function", "function": {"name": PROBE, "arguments": arguments}}
        result = {"role": "tool", "content": "probe_result", "tool_call_id": call_id}
        return [
            _USER,
            {"role": "assistant", "content": content, "tool_calls": [call] * count},
            *[result] * count,
        ]

    def exchange(arguments: object, **changes: Any) -> str:
        return printed(*loop(arguments, **changes), tools=[_TOOL])

    def keeps(*messages: Message) -> bool:
        """Tell whether each message is printed, both without tools and, if the template takes any, with."""
        texts = [printed(*messages), *([printed(*messages, tools=[_TOOL])] if offer else [])]
        return all(text and message["content"] in text for text in texts for message in messages)

    source = json.dumps(_ARGUMENTS)
    from_mapping, from_string = exchange(_ARGUMENTS), exchange(source)
    takes_mapping = "probe_value" in from_mapping and str(_ARGUMENTS) not in from_mapping
    arguments, text = (_ARGUMENTS, from_mapping) if takes_mapping else (source, from_string)
    offer = printed(_USER, tools=[_TOOL])
    evidence = text + offer + exchange(arguments, content=None)  # Some print calls only without content.
    evidence += printed({**_SYSTEM, "tools": json.dumps([_TOOL["function"]])}, _USER)
    syntax = next((syntax for syntax in SYNTAXES if re.search(syntax.sign, evidence)), None)
    late = printed(_SYSTEM, _USER, _ANSWER, _LATE_SYSTEM, _LATE_USER)
    # Llama's template takes a greeting for the user's message, and DeepSeek's joins it to the system's.
    greeted, posing = (printed(_SYSTEM, first, _USER, tools=[_TOOL]) for first in (_ANSWER, _POSING))
    mistakes_greeting = greeted and (greeted == posing or "probe_systemprobe_answer" in greeted)
    return Capabilities(
        syntax=syntax,
        system="probe_system" in printed(_SYSTEM, _USER),
        late_system="probe_system" in late and "probe_late" in late.partition("probe_answer")[2],
        system_mid_turn="probe_system" in printed(_SYSTEM, _USER, _ANSWER),
        tools="probe_about" in offer or bool(syntax and syntax.tools_in_system),
        mapping_arguments=takes_mapping,
        # A template that pastes in a string of JSON would give the wrong notation.
        string_arguments=source in from_string and not (syntax and syntax.notation),
        parallel_calls=exchange(arguments, count=2).count("probe_value") > 1,
        call_ids=text.count(_ID) > 1,
        long_ids=bool(exchange(arguments, call_id=_LONG_ID)),
        results="probe_result" in text,
        user_after_results=keeps(*loop(arguments), _LATE_USER),
        repeated_roles=keeps(_USER, _LATE_USER, _ANSWER, _LATE_ANSWER, _USER),
        joined_answers="probe_answerprobe_more" in printed(_USER, _ANSWER, _LATE_ANSWER, _LATE_USER),
        empty_answers=keeps(_USER, {**_ANSWER, "content": ""}, _LATE_USER),
        greeting=keeps(_ANSWER, _USER) and not mistakes_greeting,
        no_user=keeps(_ANSWER) and not mistakes_greeting,
    )


def known_levels(source: str, printed: Callable[[Variables], str]) -> dict[str, Variables]:
    """Return the variables that select each level. `printed` returns "" for what the template refuses."""
    on, off = dict.fromkeys(SWITCHES, True), dict.fromkeys(SWITCHES, False)
    levels: dict[str, Variables] = {}
    for name in dict.fromkeys(_VARIABLE.findall(source)):
        if levels := _levels_of(name, source, lambda variables: printed({**on, **variables})):
            break
    if not levels and (flag := _FLAG.search(source)):
        levels = {flag[1]: {flag[0]: True}, "high": {}}
    if levels and printed(on) != printed(off):
        levels.setdefault("none", {})  # The switch turns reasoning off without a level.
    return levels


def nearest_level(levels: Mapping[str, Variables], effort: str) -> Variables:
    """Return the nearest level's variables. A tie goes to the higher, and only "none" can get "none"."""
    wanted = EFFORTS.index(effort)
    ranks = [rank for rank, level in enumerate(EFFORTS) if level in levels and (rank or not wanted)]
    return levels[EFFORTS[min(ranks, key=lambda rank: (abs(rank - wanted), -rank))]] if ranks else {}


def _levels_of(name: str, source: str, printed: Callable[[Variables], str]) -> dict[str, Variables]:
    unknown = printed({name: _NONSENSE})
    if _NONSENSE in unknown:  # It prints any word, so only its source shows which the model has seen.
        words = [word for word in _SPELLINGS if word in _USUAL or re.search(f"['\"]{word}['\"]", source)]
    else:
        words = [word for word in _SPELLINGS if printed({name: word}) not in ("", unknown)]
        if words and unknown:  # What it prints for an unknown word is its middle level.
            words.append("medium")
    return {_SPELLINGS[word]: {name: word} for word in words}
