"""Serves /tokenize and /detokenize, with the field names of vLLM (`prompt`) and llama.cpp (`content`).

Like the other routes that count tokens, they accept prompts beyond the context, but not of any length.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from sluice.engine.engine import Engine
from sluice.engine.intake import intake_of
from sluice.server.errors import ApiError
from sluice.server.http.bodies import Fields, read_body
from sluice.server.http.wire import json_response
from sluice.server.images import Messages, readable
from sluice.server.models.served import ServedModel
from sluice.server.openai.chat_fields import Conversation
from sluice.server.service import Service
from sluice.text.template.chat_prompt import CHAT_OPTIONS

# Tokenizing takes hundreds of bytes of memory per character. So a text with more characters than this is
# first prepared as a prompt, which quickly refuses one that is far beyond the context.
ALWAYS_COUNTED = 1 << 19

Chat = tuple[list[dict[str, Any]], dict[str, Any]]  # messages and chat options

router = APIRouter()


def text_tokens(engine: Engine, text: str, *, special: bool = True) -> list[int]:
    if len(text) > ALWAYS_COUNTED:
        intake_of(engine).prepare_prompts([text], {})
    return engine.encode(text, special=special)


def chat_tokens(
    messages: Messages, options: dict[str, Any], engine: Engine, served: ServedModel
) -> list[int]:
    messages = readable(messages, engine)
    options = {
        name: each for name, each in served.options(options, chat=True).items() if name in CHAT_OPTIONS
    }
    if len(json.dumps([messages, options], ensure_ascii=False, default=lambda image: "")) > ALWAYS_COUNTED:
        intake_of(engine).prepare_chat(messages, options)
    return engine.encode_chat(messages, **options)


class _Text(Fields):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    special: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))


class _Tokens(Fields):
    tokens: list[Any]  # The engine validates them.


async def count_chat(request: Request, read: Callable[[dict[str, Any]], Chat]) -> int:
    chat = await read_body(request, read)
    return len(await Service.of(request).call(request, partial(chat_tokens, *chat)))


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    encode = await read_body(request, _encoder)

    def respond(engine: Engine, served: ServedModel) -> Response:
        tokens = encode(engine, served)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": engine.context})

    return await Service.of(request).call(request, respond)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    fields = await read_body(request, _Tokens.model_validate)
    return await Service.of(request).call(request, lambda engine, _: _detokenize(engine, fields.tokens))


def _encoder(body: dict[str, Any]) -> Callable[[Engine, ServedModel], list[int]]:
    if body.get("messages") is not None:
        conversation = Conversation.model_validate(body)
        return partial(chat_tokens, conversation.message_dicts(), conversation.chat_options())
    text = _Text.model_validate(body)
    with_begin_token = body.get("prompt") is not None if text.special is None else text.special
    return lambda engine, _: text_tokens(engine, text.prompt, special=with_begin_token)


def _detokenize(engine: Engine, tokens: list[Any]) -> Response:
    if len(tokens) > (most := max(ALWAYS_COUNTED, engine.context)):
        raise ApiError(400, f"there are {len(tokens)} tokens; send {most} at most", "invalid_value", "tokens")
    text = engine.decode(tokens)
    return json_response({"prompt": text, "content": text})
