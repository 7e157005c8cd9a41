"""Builds a conversation in OpenAI's chat format from the pieces that other protocols list one by one."""

from typing import Any

from sluice.server.attachments import Piece, joined


class Transcript:
    """Joins consecutive pieces of one role into one message, since many templates need roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[tuple[dict[str, Any], dict[str, list[Piece]]]] = []
        self._unanswered: dict[str, str] = {}  # the name of each call without a result, by its id

    def add_text(self, role: str, text: Piece) -> None:
        self._turn(role)[1]["content"].append(text)

    def add_reasoning(self, text: Piece) -> None:
        if text:
            self._turn("assistant")[1].setdefault("reasoning_content", []).append(str(text))

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._turn("assistant")[0].setdefault("tool_calls", []).append(
            function_call(call_id, name, arguments)
        )
        self._unanswered[call_id] = name

    def add_result(self, call_id: str | None, text: Piece, name: str | None = None) -> None:
        """Adds a tool result. One without an id answers the first open call, unless `name` contradicts it."""
        if call_id is None:
            call_id, called = next(iter(self._unanswered.items()), (None, None))
            if name not in (None, called):
                call_id, text = None, joined([f"Output of {name}:\n", text], "")
        self._unanswered.pop(call_id or "", None)
        answered = {} if call_id is None else {"tool_call_id": call_id}
        self._turns.append(({"role": "tool", **answered}, {"content": [text]}))

    def messages(self) -> list[dict[str, Any]]:
        return [
            fields | {name: joined(pieces) for name, pieces in texts.items()} for fields, texts in self._turns
        ]

    def _turn(self, role: str) -> tuple[dict[str, Any], dict[str, list[Piece]]]:
        if not self._turns or self._turns[-1][0]["role"] != role:
            self._turns.append(({"role": role}, {"content": []}))
            if role == "assistant":
                self._unanswered.clear()
        return self._turns[-1]


def function_tool(
    name: str, description: str, parameters: dict[str, Any] | None, strict: bool | None = None
) -> dict[str, Any]:
    described = {"description": description} if description else {}
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, **described, "parameters": schema, **({"strict": True} if strict else {})}
    return {"type": "function", "function": function}


def function_call(call_id: str | None, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_choice(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}
