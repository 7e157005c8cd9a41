"""Defines the input items of a Responses request, and turns them into a conversation."""

import json
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from sluice.server.attachments import Piece, attachment, file_piece, image, joined, record_text
from sluice.server.fields.form import ANY_OBJECT
from sluice.server.http.bodies import Fields, Items
from sluice.server.responses.tools import CUSTOM_ARGUMENT, Tool, ToolUpdate, flat_name
from sluice.server.transcript import Transcript

_ENCRYPTED = "[Text was left out here because another server encrypted it.]"
_OUTCOMES = ("results", "outputs", "output", "error")  # the fields that hold a built-in tool's result


class Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def piece(self) -> Piece:
        return self.text


class Refusal(Fields):
    type: Literal["refusal"]
    refusal: str

    def piece(self) -> Piece:
        return self.refusal


class Attachment(Fields):
    type: Literal["input_image", "input_file", "input_audio", "input_video", "input_video_reference"]
    filename: str = ""
    file_data: str = ""
    image_url: Any = None

    def piece(self) -> Piece:
        if self.type == "input_image":
            return image(self.image_url)
        return file_piece(self.filename, self.file_data) if self.file_data else attachment(self.type)


class EncryptedText(Fields):
    type: Literal["encrypted_content"]

    def piece(self) -> Piece:
        return _ENCRYPTED


Texts = str | Items[Annotated[Text | Refusal | Attachment | EncryptedText, Field(discriminator="type")]]


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class AgentMessage(Fields):
    """Codex's item for what one of its agents tells another."""

    type: Literal["agent_message"]
    author: str = "another agent"
    content: Texts


class Thought(Fields):
    type: Literal["reasoning"]
    content: Texts = ""
    summary: Texts = ""


class Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({CUSTOM_ARGUMENT: self.input}, ensure_ascii=False)


class CallOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Texts


class BuiltInItem(Fields):
    """An item of one of OpenAI's built-in tools, in a conversation that began there."""

    model_config = ConfigDict(extra="allow")

    id: str = ""
    call_id: str = ""

    @property
    def details(self) -> dict[str, Any]:
        return {name: value for name, value in (self.model_extra or {}).items() if name != "status"}


class BuiltInCall(BuiltInItem):
    """A built-in tool's call whose result is a separate item."""

    type: Literal[
        "apply_patch_call", "clock_call", "computer_call", "local_shell_call", "program", "shell_call",
        "tool_search_call", "video_metadata_call", "video_read_call",
    ]  # fmt: skip


class BuiltInOutput(BuiltInItem):
    type: Literal[
        "apply_patch_call_output", "clock_call_output", "computer_call_output", "local_shell_call_output",
        "program_output", "shell_call_output", "video_metadata_call_output", "video_read_call_output",
    ]  # fmt: skip


class HostedCall(BuiltInItem):
    """A built-in tool's call that holds its own result."""

    type: Literal[
        "code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call", "web_search_call"
    ]


class AdditionalTools(Fields):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Items[Tool]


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
        return ANY_OBJECT if self.format.type == "json_object" else None


class ReasoningSetting(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ConfigurationUpdate(Fields):
    """An item that changes the request's settings or tools from this point of the input on."""

    type: Literal["configuration_update"]
    reasoning: ReasoningSetting = ReasoningSetting()
    text: TextSetting | None = None
    tools: ToolUpdate = ToolUpdate()


class TimeReminder(Fields):
    type: Literal["current_time_reminder"]
    current_time: str


class Compaction(Fields):
    type: Literal["compaction"]


class Bookkeeping(Fields):
    """An item that records what OpenAI's servers did. The model does not see it."""

    type: Literal["mcp_approval_request", "mcp_approval_response", "mcp_list_tools", "reasoning_deadline"]


class Unanswerable(Fields):
    type: Literal["item_reference", "compaction_trigger"]

    @model_validator(mode="after")
    def _refuse(self) -> NoReturn:
        if self.type == "item_reference":
            raise ValueError("this server stores nothing, so send the item itself")
        raise ValueError("this server does not compact, so ask the model for a summary in a message")


def _typed(item: Any) -> Any:
    """Fills in the type, which messages and references may leave out."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


_Said = MessageItem | AgentMessage | Thought | TimeReminder | Compaction
_Called = FunctionCall | CustomCall | CallOutput | BuiltInCall | BuiltInOutput | HostedCall
Item = Annotated[
    _Said | _Called | AdditionalTools | ConfigurationUpdate | Bookkeeping | Unanswerable,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def conversation(instructions: str | None, items: list[Item]) -> list[dict[str, Any]]:
    transcript = Transcript()
    if instructions:
        transcript.add_text("system", instructions)
    for item in items:
        match item:
            case MessageItem():
                transcript.add_text("system" if item.role == "developer" else item.role, _text(item.content))
            case AgentMessage():
                transcript.add_text("user", joined([f"From {item.author}:\n", _text(item.content)], ""))
            case Thought():
                transcript.add_reasoning(_text(item.content) or _text(item.summary))
            case TimeReminder():
                transcript.add_text("system", f"The time is {item.current_time}.")
            case Compaction():
                transcript.add_text("user", _ENCRYPTED)
            case FunctionCall() | CustomCall():
                transcript.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
            case CallOutput():
                name = item.name and flat_name(item.namespace, item.name)
                transcript.add_result(item.call_id, _text(item.output), name)
            case AdditionalTools(type="tool_search_output"):
                transcript.add_result(item.call_id, "The tools that were found are now among your tools.")
            case BuiltInCall() | BuiltInOutput() | HostedCall():
                _add_record(transcript, item)
    return transcript.messages()


def pieces(content: Texts) -> list[Piece]:
    return [content] if isinstance(content, str) else [part.piece() for part in content]


def _text(content: Texts) -> Piece:
    return joined(pieces(content))


def _add_record(transcript: Transcript, item: BuiltInCall | BuiltInOutput | HostedCall) -> None:
    call_id, details = item.call_id or item.id, item.details
    if isinstance(item, BuiltInOutput):
        match details.get("output", item.model_extra):
            case {"type": "computer_screenshot", "image_url": str(url)}:
                transcript.add_result(call_id, image(url))
            case output:
                transcript.add_result(call_id, record_text(output))
        return
    outcome = {name: details.pop(name) for name in _OUTCOMES if name in details}
    drawn = details.pop("result", None)  # a generated image, in base64
    transcript.add_call(call_id, item.type.removesuffix("_call"), record_text(details))
    if isinstance(item, HostedCall):
        transcript.add_result(
            call_id, image(drawn) if drawn else record_text(outcome or "The result was not kept.")
        )
