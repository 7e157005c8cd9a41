"""Validates a Responses request and turns it into a job."""

from functools import cached_property
from typing import Any

from pydantic import Field

from sluice.server.attachments import refuse_attached
from sluice.server.errors import unsupported
from sluice.server.fields.generation import EngineFields
from sluice.server.fields.template import TemplateFields
from sluice.server.http.bodies import Items
from sluice.server.jobs import Job
from sluice.server.responses.items import (
    AdditionalTools,
    ConfigurationUpdate,
    Item,
    MessageItem,
    ReasoningSetting,
    TextSetting,
    conversation,
    pieces,
)
from sluice.server.responses.tools import BuiltIn, Offer, Tool, Toolbox, ToolChoice, tool_options

_RESEND = "this server stores nothing, so send the whole conversation as input"
_USE_CHAT = "ask /v1/chat/completions for log-probabilities"
_REFUSED = {
    "previous_response_id": _RESEND,
    "conversation": _RESEND,
    "prompt": "this server stores nothing, so send the prompt's text as instructions",
    "background": "leave it out, and stream the response",
    "context_management": "leave it out, and shorten the conversation in the client",
    "moderation": "leave it out",
    "top_logprobs": _USE_CHAT,
}
_LOGPROBS = "message.output_text.logprobs"
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature",
    "text", "tool_choice", "top_p",
}  # fmt: skip


class Prompt(TemplateFields):
    """The fields that decide the prompt's tokens."""

    input: str | Items[Item]
    instructions: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningSetting = ReasoningSetting()

    @cached_property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(type="message", role="user", content=self.input)]
        return self.input

    @cached_property
    def updates(self) -> list[ConfigurationUpdate]:
        """The input's configuration updates, latest first."""
        return [item for item in reversed(self.items) if isinstance(item, ConfigurationUpdate)]

    @cached_property
    def offered(self) -> dict[str, Offer]:
        """The tools after all of the input's changes. A template lists them all at the prompt's start."""
        toolbox = Toolbox(self.tools)
        for item in self.items:
            if isinstance(item, AdditionalTools):
                toolbox.add(item.tools)
            elif isinstance(item, ConfigurationUpdate):
                toolbox.update(item.tools)
        return toolbox.offered()

    def chat(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the messages and the chat options."""
        messages = conversation(self.instructions, self.items)
        has_tools = self.offered or any(message["role"] == "tool" for message in messages)
        if not has_tools and self.items and isinstance(last := self.items[-1], MessageItem):
            refuse_attached(messages, pieces(last.content), f"input[{len(self.items) - 1}].content")
        efforts = [*(update.reasoning.effort for update in self.updates), self.reasoning.effort]
        return messages, {
            "parallel_tool_calls": self.parallel_tool_calls,
            **tool_options(self.offered, self.tool_choice),
            **self.template_options(next(filter(None, efforts), None)),
        }


class ResponseRequest(Prompt, EngineFields):
    text: TextSetting = TextSetting()
    max_output_tokens: int | None = Field(None, ge=1)
    stop: Items[str] | str | None = None  # an extension of vLLM and llama-server
    stream: bool = False
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)

    def echo(self) -> dict[str, Any]:
        """Returns the settings that a response repeats. Its tools are those that the model was given."""
        tools = [tool.model_dump() for tool in self.tools if not isinstance(tool, BuiltIn)]
        return self.model_dump(include=_ECHOED, by_alias=True) | {"tools": tools}


def refuse_unsupported(body: dict[str, Any]) -> None:
    for name, remedy in _REFUSED.items():
        if body.get(name):
            raise unsupported(name, name, remedy)


def translate(body: dict[str, Any]) -> tuple[ResponseRequest, Job]:
    refuse_unsupported(body)
    asked = ResponseRequest.model_validate(body)
    if _LOGPROBS in asked.include:
        raise unsupported("include", _LOGPROBS, _USE_CHAT)
    messages, chat_options = asked.chat()
    text = next((update.text for update in asked.updates if update.text), asked.text)
    options = asked.engine_options(asked.max_output_tokens, text.json_schema)
    return asked, Job(options | chat_options | {"stop": asked.stop or None}, messages)
