"""The items of a request's input, and the conversation that they make."""

import json
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator, Field, model_validator

from sluice.server.bodies import Fields
from sluice.server.responses.tools import CUSTOM_ARGUMENT, flat_name
from sluice.server.transcript import Media, Transcript, paragraphs


class Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Attachment(Media):
    type: Literal["input_image", "input_file", "input_audio", "input_video"]


Texts = str | list[Annotated[Text | Refusal | Attachment, Field(discriminator="type")]]


class Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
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
    call_id: str
    output: Texts


class Reference(Fields):
    type: Literal["item_reference"]

    @model_validator(mode="after")
    def _refuse(self) -> NoReturn:
        raise ValueError("this server stores nothing, so send the item itself")


def _typed(item: Any) -> Any:
    """Messages and references may leave their type out."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


Item = Annotated[
    Message | Thought | FunctionCall | CustomCall | CallOutput | Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def conversation(instructions: str | None, items: str | list[Item]) -> list[dict[str, Any]]:
    transcript = Transcript()
    if instructions:
        transcript.add_text("system", instructions)
    for item in [Message(type="message", role="user", content=items)] if isinstance(items, str) else items:
        match item:
            case Message():
                transcript.add_text("system" if item.role == "developer" else item.role, _text(item.content))
            case Thought():
                transcript.add_reasoning(_text(item.content) or _text(item.summary))
            case FunctionCall() | CustomCall():
                transcript.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
            case CallOutput():
                transcript.add_result(item.call_id, _text(item.output))
    return transcript.messages()


def _text(content: Texts) -> str:
    if isinstance(content, str):
        return content
    return paragraphs(part.text for part in content if not isinstance(part, Attachment))
