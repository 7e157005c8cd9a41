"""A request to /v1/chat/completions, and the job that it stands for."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from sluice.engine.logprobs import MAX_TOP
from sluice.server.bodies import Fields, Items
from sluice.server.errors import ApiError, missing, unsupported
from sluice.server.generation_fields import GenerationFields
from sluice.server.jobs import Job

_REFUSED = {
    "audio": "leave it out",
    "web_search_options": "give the model a search function in tools",
    "moderation": "leave it out",
    "functions": "use tools",
    "function_call": "use tool_choice",
}


class ContentPart(Fields):
    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))

    def as_dict(self, param: str) -> dict[str, str]:
        if self.type not in ("text", "refusal"):
            raise unsupported(param, f"content of type {self.type!r:.40}", "send text only")
        if self.text is None:
            raise missing(f"{param}.text")
        return {"type": "text", "text": self.text}


class Message(Fields):
    """The chat template checks the calls."""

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

    def as_dict(self, index: int) -> dict[str, Any]:
        """The role `function`, and the call in the message before it, become a tool's result and call."""
        param = f"messages[{index}]"
        if self.audio is not None:
            raise unsupported(f"{param}.audio", "audio", "send text only")
        if self.content is None and self.role not in ("assistant", "function"):
            raise missing(f"{param}.content")
        message = self.model_dump(exclude={"content", "function_call"}, exclude_none=True)
        if isinstance(self.content, list):
            parts = enumerate(self.content)
            message["content"] = [part.as_dict(f"{param}.content[{at}]") for at, part in parts]
        else:
            message["content"] = self.content or ""
        if self.function_call is not None and not self.tool_calls:
            message["tool_calls"] = [
                {"id": f"call_{index}", "type": "function", "function": self.function_call}
            ]
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": f"call_{index - 1}"}
        return message


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[dict[str, Any]]


class ToolChoice(Fields):
    """The engine checks the form that names a function."""

    type: str
    function: Any = None
    allowed_tools: AllowedTools | None = None


class Conversation(Fields):
    """All that shapes the prompt."""

    messages: Items[Message] = Field(min_length=1)
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: ToolChoice | str | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def message_dicts(self) -> list[dict[str, Any]]:
        return [message.as_dict(index) for index, message in enumerate(self.messages)]

    def chat_options(self) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs)
        reasoning = variables.pop("enable_thinking", None)
        if reasoning is None and self.reasoning_effort is not None:
            reasoning = self.reasoning_effort.lower() != "none"
        tools, choice = self._tools_and_choice()
        return {
            "tools": tools or None,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": reasoning,
            "template_options": variables or None,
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
        options = self.options() | self.chat_options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        return Job(options, messages=self.message_dicts(), n=self.n)


def read_chat(body: dict[str, Any]) -> tuple[ChatFields, Job]:
    for name, remedy in _REFUSED.items():
        if body.get(name) not in (None, [], "none"):
            raise unsupported(name, name, remedy)
    fields = ChatFields.model_validate(body)
    return fields, fields.job()
