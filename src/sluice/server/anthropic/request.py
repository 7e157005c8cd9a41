"""Validates a Messages request and turns it into a job."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from sluice.server.anthropic.content import (
    Compaction,
    Effort,
    InputMessage,
    SystemMessage,
    Text,
    blocks,
    conversation,
    pieces,
)
from sluice.server.anthropic.tools import Tool, ToolChange, ToolChoice, tool_options
from sluice.server.attachments import refuse_attached
from sluice.server.errors import unsupported
from sluice.server.fields.generation import EngineFields
from sluice.server.fields.template import TemplateFields, Thinking
from sluice.server.http.bodies import Fields, Items
from sluice.server.jobs import Job

_REFUSED = {
    "mcp_servers": "run the tools in the client",
    "container": "run the tools in the client",
    "thread": "this server stores nothing, so send the whole conversation as messages",
    "compaction": "ask the model for a summary in a message",
}


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Effort):
    format: OutputFormat | None = None


class Prompt(TemplateFields):
    """The fields that decide the prompt's tokens."""

    messages: Items[InputMessage] = Field(min_length=1)
    system: str | Items[Text] = ""
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the messages and the chat options. The reply continues a final assistant message."""
        messages = conversation(self.system, self.messages)
        tools = tool_options(self.tools, self._tool_changes(), self.tool_choice)
        if not tools and not any(message["role"] == "tool" for message in messages):
            param = f"messages[{len(self.messages) - 1}].content"
            refuse_attached(messages, pieces(self.messages[-1].content), param)
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        if continues and ("tool_calls" in messages[-1] or not messages[-1]["content"]):
            what = "a final assistant message that has a call, or no text,"
            raise unsupported("messages", what, "end with a user message, such as the call's result")
        return messages, tools | self.template_options(self._effort(), self.thinking, continues=continues)

    def _tool_changes(self) -> Iterator[ToolChange]:
        for block in (block for message in self.messages for block in blocks(message)):
            if isinstance(block, Compaction):
                yield from block.tool_changes
            elif isinstance(block, ToolChange):
                yield block

    def _effort(self) -> str | None:
        """Returns the reasoning effort. A system message may change it, and the latest one wins."""
        configs = [each.output_config for each in reversed(self.messages) if isinstance(each, SystemMessage)]
        return next((config.effort for config in (*configs, self.output_config) if config.effort), None)


class MessageRequest(Prompt, EngineFields):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: Items[str] | None = None
    output_format: OutputFormat | None = None  # the beta's name for output_config.format


def translate(body: dict[str, Any]) -> tuple[MessageRequest, Job]:
    for name, remedy in _REFUSED.items():
        if body.get(name):
            raise unsupported(name, name, remedy)
    asked = MessageRequest.model_validate(body)
    messages, chat_options = asked.chat()
    form = asked.output_config.format or asked.output_format
    if form and messages and messages[-1]["role"] == "assistant":
        raise unsupported("messages", "a final assistant message with an output format", "give one of them")
    schema = form.json_schema if form else None
    options = asked.engine_options(asked.max_tokens, schema, asked.thinking.budget_tokens)
    options |= chat_options | {"stop": asked.stop_sequences}
    return asked, Job(options, messages, only_reads=asked.max_tokens == 0)
