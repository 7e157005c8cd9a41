"""A conversation in OpenAI's chat form, built from the pieces that other protocols list one by one."""

from collections.abc import Iterable
from typing import Any, NoReturn

from pydantic import model_validator

from sluice.server.bodies import Fields

PARAGRAPH = "\n\n"


class Media(Fields):
    """Base of the kinds of content that are known, so that their refusal can say why."""

    @model_validator(mode="after")
    def _refuse(self) -> NoReturn:
        raise ValueError("the model reads only text, so send text in its place")


class Transcript:
    """Neighbouring pieces of one role make one message, as many templates need roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[tuple[dict[str, Any], dict[str, list[str]]]] = []

    def add_text(self, role: str, text: str) -> None:
        self._turn(role)[1]["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant")[1].setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant")[0].setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(({"role": "tool", "tool_call_id": call_id}, {"content": [text]}))

    def messages(self) -> list[dict[str, Any]]:
        return [
            fields | {name: paragraphs(pieces) for name, pieces in texts.items()}
            for fields, texts in self._turns
        ]

    def _turn(self, role: str) -> tuple[dict[str, Any], dict[str, list[str]]]:
        if not self._turns or self._turns[-1][0]["role"] != role:
            self._turns.append(({"role": role}, {"content": []}))
        return self._turns[-1]


def paragraphs(texts: Iterable[str]) -> str:
    return PARAGRAPH.join(filter(None, texts))


def function_tool(name: str, description: str, parameters: dict[str, Any] | None) -> dict[str, Any]:
    described = {"description": description} if description else {}
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, **described, "parameters": schema}}


def function_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}
