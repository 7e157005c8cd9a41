"""Tokenizing for the routes that count, which take prompts beyond the context but not of any length."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluice import Engine

# Tokenizing takes hundreds of bytes a character. So a longer text than this is first prepared as a prompt,
# which quickly refuses one that is far beyond the context.
ALWAYS_COUNTED = 1 << 19


def text_tokens(engine: "Engine", text: str) -> list[int]:
    if len(text) > ALWAYS_COUNTED:
        engine._prepare([text], {})
    return engine.encode(text)


def chat_tokens(engine: "Engine", messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
    if len(json.dumps([messages, options], ensure_ascii=False)) > ALWAYS_COUNTED:
        engine._prepare_chat(messages, options)
    return engine.encode_chat(messages, **options)
