"""Serves /v1/messages and its token count, and writes messages, events and errors in Anthropic's format."""

import secrets
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import HTTPConnection

from sluice.server.anthropic.request import Prompt, translate
from sluice.server.blocks import Block, BlockWriter, respond
from sluice.server.errors import CONTEXT_FULL, ApiError
from sluice.server.http.bodies import read_body
from sluice.server.http.wire import json_response, sse
from sluice.server.runs import Run
from sluice.server.tokens import count_chat
from sluice.text.parsers.replies import CallStart, Content, Reasoning

PATH = "/v1/messages"

router = APIRouter()

SIGNATURE = "unsigned"  # Nothing checks the signature, but a client may drop thinking that has none.
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    Content: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}


def is_anthropic(request: HTTPConnection) -> bool:
    return request.scope["path"].startswith(PATH) or "anthropic-version" in request.headers


@router.post(PATH)
async def messages(request: Request) -> Response:
    asked, job = await read_body(request, translate)
    return respond(job, partial(MessageWriter, max_tokens=asked.max_tokens), stream=asked.stream)


@router.post(f"{PATH}/count_tokens")
async def count_tokens(request: Request) -> Response:
    tokens = await count_chat(request, lambda body: Prompt.model_validate(body).chat())
    return json_response({"input_tokens": tokens})


def anthropic_error(error: ApiError) -> dict[str, Any]:
    """Formats an error. There is no code field, so clients detect a full context by Anthropic's wording."""
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    lead = "prompt is too long: " if error.code == CONTEXT_FULL else ""
    return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


class MessageWriter(BlockWriter):
    def __init__(self, run: Run, max_tokens: int) -> None:
        super().__init__(run)
        self._max_tokens = max_tokens
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}

    def opening(self) -> str:
        return _event(
            "message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None})
        )

    def keep_alive(self) -> str:
        return _event("ping")

    def block_opening(self, block: Block) -> str:
        return _event("content_block_start", index=block.index, content_block=_content(block))

    def block_piece(self, block: Block, text: str) -> str:
        kind, name = _DELTAS[type(block.first)]
        return _event("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def block_closing(self, block: Block) -> str:
        stop = _event("content_block_stop", index=block.index)
        if not isinstance(block.first, Reasoning):
            return stop
        signed = {"type": "signature_delta", "signature": SIGNATURE}
        return _event("content_block_delta", index=block.index, delta=signed) + stop

    def closing(self) -> str:
        return _event("message_delta", delta=self._stop(), usage=self._usage()) + _event("message_stop")

    def failure(self, error: ApiError) -> str:
        return sse(anthropic_error(error), "error")

    def whole(self) -> dict[str, Any]:
        return self._message(list(map(_content, self.blocks)), self._stop())

    def _message(self, content: list[dict[str, Any]], stop: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "model": self.run.model, "content": content, **stop, "usage": self._usage()}

    def _stop(self) -> dict[str, Any]:
        end = self.run.ends[0]
        if end.stop_string is not None:
            reason = "stop_sequence"
        elif end.finish_reason != "stop":
            reason = "max_tokens" if end.tokens >= self._max_tokens else "model_context_window_exceeded"
        else:
            reason = (
                "tool_use" if any(isinstance(block.first, CallStart) for block in self.blocks) else "end_turn"
            )
        return {"stop_reason": reason, "stop_sequence": end.stop_string}

    def _usage(self) -> dict[str, int]:
        usage = self.run.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.completion,
            **usage.kept_field,
        }


def _event(kind: str, **fields: Any) -> str:
    return sse({"type": kind, **fields}, kind)


def _content(block: Block) -> dict[str, Any]:
    match block.first:
        case CallStart(_, call_id, name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": block.arguments or {}}
        case Reasoning():
            return {
                "type": "thinking",
                "thinking": block.text,
                "signature": SIGNATURE if block.pieces else "",
            }
    return {"type": "text", "text": block.text}
