"""Validates a request to /v1/chat/completions and turns it into a job."""

import json
from typing import Any, Literal

from pydantic import AliasChoices, Field

from sluice.kernels.scores import MAX_TOP
from sluice.server.attachments import Piece, attachment, file_piece, image, joined, refuse_attached
from sluice.server.errors import ApiError, missing, unsupported
from sluice.server.fields.generation import GenerationFields
from sluice.server.fields.template import TemplateFields, Thinking
from sluice.server.http.bodies import Fields, Items
from sluice.server.jobs import Job
from sluice.server.transcript import function_call
from sluice.text.template.messages import PART_SEPARATOR

_REFUSED = {
    "audio": "leave it out",
    "web_search_options": "give the model a search function in tools",
    "moderation": "leave it out",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "echo": "add the message's start in the client",
    "add_special_tokens": "leave it out, since the template writes the begin token",
}
_ATTACHMENTS = ("image_embeds", "input_audio", "audio_url", "video_url", "input_video")


class File(Fields):
    filename: str = ""
    file_data: str = ""


class ContentPart(Fields):
    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    file: File = File()
    source: Any = Field(None, validation_alias=AliasChoices("image_url", "image"))

    def piece(self, param: str) -> Piece:
        if self.type == "file":
            return file_piece(self.file.filename, self.file.file_data)
        if self.type in ("image_url", "image"):
            return image(self.source)
        if self.type in _ATTACHMENTS:
            return attachment(self.type)
        if self.type not in ("text", "refusal"):
            raise unsupported(param, f"content of type {self.type!r:.40}", "send text only")
        if self.text is None:
            raise missing(f"{param}.text")
        return self.text


class ChatMessage(Fields):
    """One chat message. Its tool calls are validated later, by the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Items[ContentPart] | str | None = Field(
        None, validation_alias=AliasChoices("content", "refusal")
    )
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_calls: Items[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    function_call: dict[str, Any] | None = None
    audio: Any = None

    def pieces(self, param: str) -> list[Piece]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.piece(f"{param}.content[{at}]") for at, part in enumerate(parts)]

    def as_dict(self, index: int) -> dict[str, Any]:
        """Returns the message for the template. A legacy `function` call or result becomes a tool's."""
        param = f"messages[{index}]"
        if self.content is None and self.role not in ("assistant", "function"):
            raise missing(f"{param}.content")
        pieces = self.pieces(param)
        message = self.model_dump(exclude={"content", "function_call", "audio"}, exclude_none=True)
        if not isinstance(self.content, list):
            message["content"] = self.content or ("" if self.audio is None else joined([attachment("audio")]))
        elif all(isinstance(piece, str) for piece in pieces):
            message["content"] = [{"type": "text", "text": piece} for piece in pieces]
        else:
            message["content"] = joined(pieces, PART_SEPARATOR)
        if self.tool_calls:
            message["tool_calls"] = list(map(_as_function_call, self.tool_calls))
        if self.function_call is not None and not self.tool_calls:
            message["tool_calls"] = [
                {"id": f"call_{index}", "type": "function", "function": self.function_call}
            ]
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": f"call_{index - 1}"}
        return message


def _as_function_call(call: dict[str, Any]) -> dict[str, Any]:
    """Turns a call of a free-text tool, from a conversation that began elsewhere, into a function call."""
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            return function_call(call.get("id"), name, json.dumps({"input": text}, ensure_ascii=False))
    return call


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[dict[str, Any]]


class ToolChoice(Fields):
    """A `tool_choice` object. The engine validates the form that names a function."""

    type: str
    function: Any = None
    allowed_tools: AllowedTools | None = None


class Conversation(TemplateFields):
    """The fields that decide the prompt's tokens."""

    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: ToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking: Thinking | None = None

    def message_dicts(self) -> list[dict[str, Any]]:
        messages = [message.as_dict(index) for index, message in enumerate(self.messages)]
        if not self.tools and not any(message.role in ("tool", "function") for message in self.messages):
            param = f"messages[{len(self.messages) - 1}]"
            refuse_attached(messages, self.messages[-1].pieces(param), f"{param}.content")
        return messages

    def chat_options(self) -> dict[str, Any]:
        tools, choice = self._tools_and_choice()
        return {
            "tools": tools or None,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            **self.template_options(self.reasoning_effort, self.thinking),
        }

    def _tools_and_choice(self) -> tuple[list[dict[str, Any]], object]:
        for index, tool in enumerate(self.tools):
            if (kind := tool.get("type")) not in ("function", None):
                raise unsupported(f"tools[{index}].type", f"a tool of type {kind!r:.40}", "use a function")
        if not isinstance(self.tool_choice, ToolChoice):
            return self.tools, self.tool_choice
        if self.tool_choice.type != "allowed_tools":
            return self.tools, self.tool_choice.model_dump(exclude_none=True)
        if (allowed := self.tool_choice.allowed_tools) is None:
            raise missing("tool_choice.allowed_tools")
        names = set(map(_name, allowed.tools))
        if unknown := names.difference(map(_name, self.tools)):
            message = f"tool_choice allows {min(unknown)!r:.80}, which is not in tools; add it there"
            raise ApiError(400, message, "invalid_value", "tool_choice")
        return [tool for tool in self.tools if _name(tool) in names], allowed.mode


def _name(tool: dict[str, Any]) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return ""


class ChatFields(Conversation, GenerationFields):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)
    modalities: Items[str] = Field(default_factory=list)

    def job(self) -> Job:
        if set(self.modalities) - {"text"}:
            raise unsupported("modalities", "output other than text", 'give ["text"]')
        if self.top_logprobs and not self.logprobs:
            raise ApiError(
                400, "top_logprobs needs logprobs; set that to true", "invalid_value", "top_logprobs"
            )
        options = self.options(self.thinking.budget_tokens if self.thinking else None) | self.chat_options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        return Job(options, messages=self.message_dicts(), n=self.n)


def read_chat(body: dict[str, Any]) -> tuple[ChatFields, Job]:
    for name, remedy in _REFUSED.items():
        if body.get(name) not in (None, False, [], "none"):
            raise unsupported(name, name, remedy)
    fields = ChatFields.model_validate(body)
    return fields, fields.job()
