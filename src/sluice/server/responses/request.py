"""A request for a response, checked and turned into a job."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from sluice.server.bodies import Fields
from sluice.server.errors import unsupported
from sluice.server.generation_fields import CompressionFields
from sluice.server.jobs import Job
from sluice.server.responses.items import Item, conversation
from sluice.server.responses.tools import BuiltIn, Offer, Tool, ToolChoice, offers, tool_options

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


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class TextSetting(Fields):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")

    @property
    def json_schema(self) -> dict[str, Any] | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.json_schema
        return {"type": "object"} if self.format.type == "json_object" else None


class ReasoningSetting(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponseRequest(CompressionFields):
    input: str | list[Item]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSetting = TextSetting()
    reasoning: ReasoningSetting = ReasoningSetting()
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)

    @cached_property
    def offered(self) -> dict[str, Offer]:
        return offers(self.tools)

    def echo(self) -> dict[str, Any]:
        """The settings that a response repeats. Its tools are those that the model was given."""
        tools = [tool.model_dump() for tool in self.tools if not isinstance(tool, BuiltIn)]
        return self.model_dump(include=_ECHOED, by_alias=True) | {"tools": tools}


def translate(body: dict[str, Any]) -> tuple[ResponseRequest, Job]:
    for name, remedy in _REFUSED.items():
        if body.get(name):
            raise unsupported(name, name, remedy)
    asked = ResponseRequest.model_validate(body)
    if _LOGPROBS in asked.include:
        raise unsupported("include", _LOGPROBS, _USE_CHAT)
    effort = asked.reasoning.effort
    options = {
        "max_tokens": asked.max_output_tokens,
        "temperature": asked.temperature,
        "top_p": asked.top_p,
        "compress": asked.compress,
        "keep": asked.keep,
        "json_schema": asked.text.json_schema,
        "reasoning": effort and effort != "none",
        "parallel_tool_calls": asked.parallel_tool_calls,
        **tool_options(asked.offered, asked.tool_choice),
    }
    return asked, Job(options, conversation(asked.instructions, asked.input))
