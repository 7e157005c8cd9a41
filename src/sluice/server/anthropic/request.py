"""A request for a message, checked and turned into a job."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from sluice.server.bodies import Fields
from sluice.server.errors import unsupported
from sluice.server.generation_fields import CompressionFields
from sluice.server.jobs import Job
from sluice.server.transcript import Media, Transcript, function_choice, function_tool, paragraphs

# Claude Code opens its system prompt with this line, which differs between requests and would defeat reuse.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_HOSTED_FIELDS = ("mcp_servers", "container")


class Text(Fields):
    type: Literal["text"]
    text: str


class Attachment(Media):
    type: Literal["image", "document"]


Texts = str | list[Annotated[Text | Attachment, Field(discriminator="type")]]


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = ""
    is_error: bool = False


class UserMessage(Fields):
    role: Literal["user"]
    content: str | list[Annotated[Text | ToolResult | Attachment, Field(discriminator="type")]] = Field(
        min_length=1
    )


class AssistantMessage(Fields):
    role: Literal["assistant"]
    content: str | list[Annotated[Text | Thinking | ToolUse, Field(discriminator="type")]]


class SystemMessage(Fields):
    role: Literal["system"]
    content: Texts


class Tool(Fields):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]

    @field_validator("type")
    @classmethod
    def _is_custom(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError("built-in tools are not supported, so give a name and an input_schema")
        return kind


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSetting(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None


class Prompt(Fields):
    """What decides the prompt's tokens."""

    messages: list[Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]] = (
        Field(min_length=1)
    )
    system: Texts = ""
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSetting = ThinkingSetting(type="disabled")

    def chat(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages and the chat options. The reply continues a final message of the assistant's."""
        messages, options = self._conversation(), self._options()
        if messages and messages[-1]["role"] == "assistant":
            if "tool_calls" in messages[-1] or not messages[-1]["content"]:
                what = "a final assistant message that has a call, or no text,"
                raise unsupported("messages", what, "end with a user message, such as the call's result")
            options["template_options"] = {"continue_final_message": True}
        return messages, options

    def _conversation(self) -> list[dict[str, Any]]:
        transcript = Transcript()
        if system := paragraphs(_BILLING_LINE.sub("", text) for text in _texts(self.system)):
            transcript.add_text("system", system)
        for message in self.messages:
            if isinstance(message.content, str):
                transcript.add_text(message.role, message.content)
                continue
            for block in message.content:
                _add_block(transcript, message.role, block)
        messages = transcript.messages()
        return messages[:-1] if messages[-1:] == [{"role": "assistant", "content": ""}] else messages

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"reasoning": self.thinking.type != "disabled"}
        choice = self.tool_choice
        if self.tools or choice.type in ("any", "tool"):
            choices = {"any": "required", "tool": function_choice(choice.name)}
            options |= {
                "tools": [
                    function_tool(tool.name, tool.description, tool.input_schema) for tool in self.tools
                ],
                "tool_choice": choices.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
            }
        return options


class MessageRequest(Prompt, CompressionFields):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for output_config.format


def translate(body: dict[str, Any]) -> tuple[MessageRequest, Job]:
    for name in _HOSTED_FIELDS:
        if body.get(name):
            raise unsupported(name, name, "run the tools in the client")
    asked = MessageRequest.model_validate(body)
    messages, chat_options = asked.chat()
    form = asked.output_config.format or asked.output_format
    if form and messages and messages[-1]["role"] == "assistant":
        raise unsupported("messages", "a final assistant message with an output format", "give one of them")
    options = asked.model_dump(
        include={"max_tokens", "temperature", "top_p", "top_k", "compress", "keep"}
    ) | {
        "stop": asked.stop_sequences,
        "json_schema": form and form.json_schema,
    }
    return asked, Job(options | chat_options, messages)


def _texts(content: Texts) -> list[str]:
    return (
        [content] if isinstance(content, str) else [part.text for part in content if isinstance(part, Text)]
    )


def _add_block(transcript: Transcript, role: str, block: Fields) -> None:
    match block:
        case Text():
            transcript.add_text(role, block.text)
        case Thinking():
            transcript.add_reasoning(block.thinking)
        case ToolUse():
            transcript.add_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
        case ToolResult():
            text = paragraphs(_texts(block.content))
            transcript.add_result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
