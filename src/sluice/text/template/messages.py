"""Checks OpenAI's chat messages and brings them to one form."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from sluice.errors import InputError
from sluice.util.json_values import parsed_or_none

Message = dict[str, Any]

PART_SEPARATOR = "\n"  # This joins the text parts of one message, as in llama.cpp and vLLM.
PARSED = "parsed_arguments"  # A call keeps this key beside `arguments` until `shape` picks one.
_OPTIONAL = ("tool_calls", "reasoning_content")  # Templates only test whether these are present.
_IMAGE_PART = "{'type': 'image', 'image': ...}"
_SURROGATE = re.compile("[\ud800-\udfff]")


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """Return a copy of JSON-like data in which `change` has been applied to every string and key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_text(change, key): map_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(change, item) for item in value]
    return value


def well_formed(value: Any) -> Any:
    """Replace each lone surrogate with U+FFFD. JavaScript leaves one when it cuts a string in an emoji."""
    return map_text(lambda text: text if text.isascii() else _SURROGATE.sub("\ufffd", text), value)


def checked_message(message: Mapping[str, Any], mark: Callable[[object], str] | None = None) -> Message:
    """Return the message with its content as text. A template would print anything else as Python.

    `mark` gives the text that stands for an image.
    """
    match message:
        case {"images": [_, *_]}:
            raise InputError(
                f"a message has the key images; give each as a part of its content, {_IMAGE_PART}"
            )
        case {"role": str(), "content": str(content)}:
            pass
        case {"role": str(role), "content": [*parts]}:
            content = _joined(parts, mark if role in ("user", "tool") else None)
        case {"role": "assistant"} if message.get("content") is None:
            content = ""
        case _:
            raise InputError(f"{message!r:.80} is no message; give it a role and a content, both as text")
    checked = {key: value for key, value in message.items() if key not in _OPTIONAL or value}
    checked["content"] = content
    if checked["role"] == "developer":
        checked["role"] = "system"
    if not isinstance(reasoning := checked.get("reasoning_content", ""), str):
        raise InputError(f"reasoning_content is {reasoning!r:.80}; give it as text")
    if checked["role"] != "assistant":
        checked.pop("tool_calls", None)
    if calls := checked.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise InputError(f"tool_calls is {calls!r:.80}; give a list of calls")
        checked["tool_calls"] = list(map(_checked_call, calls))
    return {**well_formed(checked)}


def text_before_calls(message: Message) -> list[Message]:
    """Split a message that has both content and calls in two. Its reasoning stays with the content."""
    if not (message["content"] and "tool_calls" in message):
        return [message]
    text = dict(message)
    return [text, {"role": message["role"], "content": "", "tool_calls": text.pop("tool_calls")}]


def text_as_reasoning(message: Message) -> Message:
    """Move the content of a message that has calls to the end of its reasoning."""
    if not (message["content"] and "tool_calls" in message):
        return message
    reasoning = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    return {**message, "content": "", "reasoning_content": reasoning}


def _joined(parts: Sequence[Any], mark: Callable[[object], str] | None) -> str:
    pieces = []
    for are_images, run in groupby(parts, _is_image):
        if not are_images:
            pieces.append(PART_SEPARATOR.join(map(_text_of, run)))
        elif mark is None:
            raise InputError("only a user's message or a tool's result may have an image; move it to one")
        else:
            pieces += (mark(_source_of(part)) for part in run)
    return "".join(pieces)


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _source_of(part: Mapping[str, Any]) -> object:
    match part:
        case {"image": source} | {"image_url": {"url": source}} | {"image_url": source}:
            return source
    raise InputError(f"{part!r:.80} holds no image; give {_IMAGE_PART}")


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InputError(f"{part!r:.80} is not text; give parts of the form {{'type': 'text', 'text': ...}}")


def _checked_call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str | Mapping) and isinstance(call.get("id") or "", str):
                function = {"name": function["name"], "arguments": arguments, PARSED: _parsed(arguments)}
                return {**call, "type": "function", "function": function}
    raise InputError(
        f"{call!r:.80} is no tool call; give {{'id': ..., 'function': {{'name': ..., 'arguments': ...}}}}"
    )


def _parsed(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """Parse a past call's arguments. Invalid ones are wrapped, since refusing them would end the chat."""
    parsed = parsed_or_none(arguments) if isinstance(arguments, str) else arguments
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}
