"""What a chat template can print, found by giving it short conversations."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sluice.text.calls.syntaxes import PROBE, SYNTAXES, Syntax
from sluice.text.messages import Message

_ARGUMENTS = {"probe_key": "probe_value"}
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "Key"}}}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "probe_about", "parameters": _SCHEMA}}
_ID = "probe0001"  # some templates demand nine characters
_SYSTEM = {"role": "system", "content": "probe_system"}
_LATE_SYSTEM = {"role": "system", "content": "probe_late"}
_USER = {"role": "user", "content": "probe_user"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _ID}


@dataclass(frozen=True)
class Abilities:
    syntax: Syntax | None
    system: bool
    late_system: bool
    tools: bool
    mapping_arguments: bool
    string_arguments: bool
    parallel_calls: bool
    call_ids: bool
    results: bool

    @property
    def calls(self) -> bool:
        return self.mapping_arguments or self.string_arguments


def probe(render: Callable[[Mapping[str, Any]], str]) -> Abilities:
    """`render` gives "" for what the template refuses."""

    def printed(*messages: Message, tools: list[Any] | None = None) -> str:
        return render({"messages": list(messages), "tools": tools})

    def exchange(arguments: object, count: int = 1, content: str | None = "") -> str:
        call = {"id": _ID, "type": "function", "function": {"name": PROBE, "arguments": arguments}}
        answer = {"role": "assistant", "content": content, "tool_calls": [call] * count}
        return printed(_USER, answer, *[_RESULT] * count, tools=[_TOOL])

    source = json.dumps(_ARGUMENTS)
    from_mapping, from_string = exchange(_ARGUMENTS), exchange(source)
    takes_mapping = "probe_value" in from_mapping and str(_ARGUMENTS) not in from_mapping
    arguments, text = (_ARGUMENTS, from_mapping) if takes_mapping else (source, from_string)
    offer = printed(_USER, tools=[_TOOL])
    evidence = text + offer + exchange(arguments, content=None)  # some print calls only without content
    return Abilities(
        syntax=next((syntax for syntax in SYNTAXES if re.search(syntax.sign, evidence)), None),
        system="probe_system" in printed(_SYSTEM, _USER),
        late_system="probe_late" in printed(_SYSTEM, _USER, _ANSWER, _LATE_SYSTEM, _USER),
        tools="probe_about" in offer,
        mapping_arguments=takes_mapping,
        string_arguments=source in from_string,
        parallel_calls=exchange(arguments, count=2).count("probe_value") > 1,
        call_ids=text.count(_ID) > 1,
        results="probe_result" in text,
    )
