"""Serves /tokenize and /detokenize, with the field names of vLLM (`prompt`) and llama.cpp (`content`).

Like the other routes that count tokens, they accept prompts beyond the context, but not of any length.
"""

import json
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from sluice.engine.engine import Engine
from sluice.engine.intake import intake_of
from sluice.server.errors import ApiError
from sluice.server.http.bodies import Fields, read_body
from sluice.server.http.wire import json_response
from sluice.server.openai.chat_fields import Conversation
from sluice.server.service import Service

# Tokenizing takes hundreds of bytes of memory per character. So a text with more characters than this is
# first prepared as a prompt, which quickly refuses one that is far beyond the context.
ALWAYS_COUNTED = 1 << 19

router = APIRouter()


def text_tokens(engine: Engine, text: str, *, special: bool = True) -> list[int]:
    if len(text) > ALWAYS_COUNTED:
        intake_of(engine).prepare_prompts([text], {})
    return engine.encode(text, special=special)


def chat_tokens(engine: Engine, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
    if len(json.dumps([messages, options], ensure_ascii=False)) > ALWAYS_COUNTED:
        intake_of(engine).prepare_chat(messages, options)
    return engine.encode_chat(messages, **options)


class _Text(Fields):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    special: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))


class _Tokens(Fields):
    tokens: list[Any]  # The engine validates them.


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return await read_body(request, partial(_tokenize, Service.of(request).engine))


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return await read_body(request, partial(_detokenize, Service.of(request).engine))


def _tokenize(engine: Engine, body: dict[str, Any]) -> Response:
    if body.get("messages") is not None:
        conversation = Conversation.model_validate(body)
        tokens = chat_tokens(engine, conversation.message_dicts(), conversation.chat_options())
    else:
        text = _Text.model_validate(body)
        with_begin_token = body.get("prompt") is not None if text.special is None else text.special
        tokens = text_tokens(engine, text.prompt, special=with_begin_token)
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": engine.context})


def _detokenize(engine: Engine, body: dict[str, Any]) -> Response:
    tokens = _Tokens.model_validate(body).tokens
    if len(tokens) > (most := max(ALWAYS_COUNTED, engine.context)):
        raise ApiError(400, f"there are {len(tokens)} tokens; send {most} at most", "invalid_value", "tokens")
    text = engine.decode(tokens)
    return json_response({"prompt": text, "content": text})
