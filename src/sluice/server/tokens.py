"""/tokenize and /detokenize, under the field names of both vLLM (`prompt`) and llama.cpp (`content`)."""

from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from sluice.server.bodies import Fields, read_body
from sluice.server.chat_fields import Conversation
from sluice.server.counting import ALWAYS_COUNTED, chat_tokens, text_tokens
from sluice.server.errors import ApiError
from sluice.server.service import Service
from sluice.server.wire import json_response

if TYPE_CHECKING:
    from sluice import Engine

router = APIRouter()


class _Text(Fields):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    special: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))


class _Tokens(Fields):
    tokens: list[Any]  # the engine checks them


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return await read_body(request, partial(_tokenize, Service.of(request).engine))


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return await read_body(request, partial(_detokenize, Service.of(request).engine))


def _tokenize(engine: "Engine", body: dict[str, Any]) -> Response:
    if body.get("messages") is not None:
        conversation = Conversation.model_validate(body)
        tokens = chat_tokens(engine, conversation.message_dicts(), conversation.chat_options())
    else:
        text = _Text.model_validate(body)
        with_begin_token = body.get("prompt") is not None if text.special is None else text.special
        tokens = text_tokens(engine, text.prompt)[0 if with_begin_token else len(engine.encode("")) :]
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": engine.context})


def _detokenize(engine: "Engine", body: dict[str, Any]) -> Response:
    tokens = _Tokens.model_validate(body).tokens
    if len(tokens) > (most := max(ALWAYS_COUNTED, engine.context)):
        raise ApiError(400, f"there are {len(tokens)} tokens; send {most} at most", "invalid_value", "tokens")
    text = engine.decode(tokens)
    return json_response({"prompt": text, "content": text})
