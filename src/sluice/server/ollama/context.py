"""The `context` of /api/generate: a list of integers that a client sends back to continue a conversation.

Ollama's holds tokens. Ours holds the messages, so that a continued conversation is rendered by the chat
template, and shortened, like any other. Apps take its length for a token count, which it stays near.
"""

import json
from collections.abc import Sequence

from pydantic import TypeAdapter

from sluice.server.attachments import attachment, joined
from sluice.server.errors import ApiError
from sluice.server.ollama.messages import Message

VERSION_MARK = 0x534C0001  # the first integer, which is beyond every vocabulary
WIDTH = 3  # the bytes in each other integer

_LEFT_OUT = attachment("image").note("it was shown only once")
_TURNS = TypeAdapter(list[tuple[str, str]])


def pack(messages: Sequence[Message]) -> list[int]:
    turns = [
        (message.role, str(joined([*[_LEFT_OUT] * len(message.images), message.content])))
        for message in messages
    ]
    data = json.dumps(turns, ensure_ascii=False, separators=(",", ":")).encode()
    return [
        VERSION_MARK,
        *(int.from_bytes(data[at : at + WIDTH], "little") for at in range(0, len(data), WIDTH)),
    ]


def unpack(context: Sequence[int]) -> list[Message]:
    if not context:
        return []
    message = "context is not from a reply of Sluice; leave it out to start a new conversation"
    foreign = ApiError(400, message, "invalid_value", "context")
    if context[0] != VERSION_MARK:
        raise foreign
    try:
        data = b"".join(number.to_bytes(WIDTH, "little") for number in context[1:])
        turns = _TURNS.validate_json(data.rstrip(b"\0"))
        return [Message.model_validate({"role": role, "content": text}) for role, text in turns]
    except (ValueError, OverflowError):
        raise foreign from None
