"""Turns Ollama's messages and tools into those of OpenAI's chat format."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from sluice.server.attachments import Piece, image, joined
from sluice.server.http.bodies import Fields, Items
from sluice.server.transcript import Transcript, function_tool

Role = Annotated[
    Literal["system", "user", "assistant", "tool", "thinking"],  # Continue sends reasoning under the last.
    BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
]


class CalledFunction(Fields):
    name: str
    arguments: dict[str, Any] | str = Field(default_factory=dict)

    @property
    def source(self) -> str:
        given = self.arguments
        return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Role
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_name: str = Field(default="", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""

    @property
    def attached(self) -> list[Piece]:
        return list(map(image, self.images))


class OfferedFunction(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


class Tool(Fields):
    function: OfferedFunction

    def as_dict(self) -> dict[str, Any]:
        """Go's clients write the keywords that a schema lacks as null or as an empty string."""
        function = self.function
        schema = {key: value for key, value in function.parameters.items() if value not in (None, "")}
        return function_tool(function.name, function.description, schema)


def conversation(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Returns the messages for the chat template, without the blank one that an app adds for the answer."""
    transcript = Transcript()
    unanswered: dict[str, str] = {}  # the name of each call without a result, by its id
    for index, message in enumerate(messages):
        text = joined([*message.attached, message.content])
        if message.role == "tool":
            answered = _take_call(unanswered, message)
            transcript.add_result(answered, text, message.tool_name or None)
        elif message.role == "thinking":
            transcript.add_reasoning(text)
        elif message.role == "assistant":
            if index and messages[index - 1].role != "assistant":
                unanswered.clear()
            transcript.add_reasoning(message.thinking)
            transcript.add_text("assistant", text)
            for place, call in enumerate(message.tool_calls):
                call_id = call.id or f"call_{index}_{place}"
                transcript.add_call(call_id, call.function.name, call.function.source)
                unanswered[call_id] = call.function.name
        else:
            transcript.add_text(message.role, text)
    turns = transcript.messages()
    return turns[:-1] if turns[-1] == {"role": "assistant", "content": ""} else turns


def _take_call(unanswered: dict[str, str], result: Message) -> str | None:
    """Removes the call that `result` answers, and returns its id. An id decides, or else a name and order."""
    named = (call_id for call_id, name in unanswered.items() if result.tool_name in ("", name))
    found = result.tool_call_id if result.tool_call_id in unanswered else next(named, None)
    unanswered.pop(found or "", None)
    return found
