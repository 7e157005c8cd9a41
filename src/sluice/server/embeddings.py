"""Serves embeddings in OpenAI's and Ollama's forms, and reranking in Jina's and Cohere's."""

import base64
import time
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BeforeValidator, Field

from sluice.engine.engine import Engine
from sluice.server.errors import unsupported
from sluice.server.http.bodies import Fields, Items, read_body
from sluice.server.http.wire import json_response, long_json_response
from sluice.server.ollama.replies import NANOSECONDS
from sluice.server.ollama.request import KeepAlive
from sluice.server.request_log import Entry
from sluice.server.service import Service

MAX_INPUTS = 16384

router = APIRouter()


def _as_batch(given: Any) -> Any:
    """One text, or one list of token ids, is a batch of one."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    return [given] if is_one else given


def _document_text(given: Any) -> Any:
    return given["text"] if isinstance(given, dict) and given.keys() == {"text"} else given


Batch = Annotated[Items[str | Items[int]], Field(max_length=MAX_INPUTS), BeforeValidator(_as_batch)]


class _Truncating(Fields):
    truncate: bool = False
    truncate_prompt_tokens: int | None = None  # vLLM's field, where -1 stands for the model's limit

    @property
    def truncates(self) -> bool:
        if self.truncate_prompt_tokens not in (None, -1):
            raise unsupported("truncate_prompt_tokens", "a length of one's own", "give -1 for the model's")
        return self.truncate or self.truncate_prompt_tokens is not None


class _OpenAiInputs(_Truncating):
    input: Annotated[Batch, Field(min_length=1)]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"


class _OllamaInputs(Fields):
    model: str = ""
    input: Batch = Field(default_factory=list)
    prompt: str = ""  # the input of the older route
    dimensions: int = 0
    truncate: bool = True
    keep_alive: KeepAlive = None


class _Documents(_Truncating):
    query: str
    documents: Items[Annotated[str, BeforeValidator(_document_text)]] = Field(max_length=MAX_INPUTS)
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    asked = await read_body(request, _OpenAiInputs.model_validate)
    embed = partial(Engine.embed, inputs=asked.input, dimensions=asked.dimensions, truncate=asked.truncates)
    result = await Service.of(request).encode(request, embed)
    spelled = (
        each.tolist() if asked.encoding_format == "float" else _base64(each) for each in result.vectors
    )
    data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelled))
    return long_json_response({"object": "list", "data": data, **_usage(request, result.tokens)})


@router.post("/api/embed")
async def ollama_embed(request: Request) -> Response:
    """A request without input only loads the model, or unloads it."""
    asked, entry = await read_body(request, _OllamaInputs.model_validate), Entry.of(request)
    inputs = [] if asked.input == [""] else asked.input
    dimensions = asked.dimensions or None
    embed = partial(
        Engine.embed, inputs=inputs, dimensions=dimensions, truncate=asked.truncate, normalize=True
    )
    result = await Service.of(request).encode(request, embed, asked.keep_alive)
    return long_json_response(
        {
            "model": asked.model or entry.model,
            "embeddings": map(np.ndarray.tolist, result.vectors),
            "total_duration": round((time.perf_counter() - entry.began) * NANOSECONDS),
            "load_duration": round(entry.load_seconds * NANOSECONDS),
            "prompt_eval_count": result.tokens,
        }
    )


@router.post("/api/embeddings")
async def ollama_embeddings(request: Request) -> Response:
    """Ollama does not normalize these, and an app's stored vectors must stay comparable with new ones."""
    asked = await read_body(request, _OllamaInputs.model_validate)
    embed = partial(Engine.embed, inputs=[asked.prompt] * bool(asked.prompt), truncate=True, normalize=False)
    result = await Service.of(request).encode(request, embed, asked.keep_alive)
    return json_response({"embedding": result.vectors.ravel().tolist()})


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(request: Request) -> Response:
    asked = await read_body(request, _Documents.model_validate)
    score = partial(Engine.rerank, query=asked.query, documents=asked.documents, truncate=asked.truncates)
    ranking = await Service.of(request).encode(request, score)
    best = sorted(enumerate(ranking.scores), key=lambda entry: -entry[1])[: asked.top_n]
    results = (
        {"index": index, "relevance_score": score}
        | ({"document": {"text": asked.documents[index]}} if asked.return_documents else {})
        for index, score in best
    )
    return long_json_response({"object": "list", "results": results, **_usage(request, ranking.tokens)})


def _base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _usage(request: Request, tokens: int) -> dict[str, Any]:
    return {"model": Entry.of(request).model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
