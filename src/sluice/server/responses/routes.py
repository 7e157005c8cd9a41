"""Serves /v1/responses and its token count, and writes responses and their events in OpenAI's format."""

import secrets
import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from sluice.server.blocks import Block, BlockWriter, respond
from sluice.server.errors import CONTEXT_FULL, ApiError
from sluice.server.http.bodies import read_body
from sluice.server.http.wire import json_response, sse
from sluice.server.responses.request import Prompt, ResponseRequest, refuse_unsupported, translate
from sluice.server.responses.tools import CUSTOM_ARGUMENT, Custom
from sluice.server.runs import Run
from sluice.server.tokens import Chat, count_chat
from sluice.text.parsers.replies import CallStart, Content, Reasoning

router = APIRouter()

_MESSAGE, _REASONING, _FUNCTION, _CUSTOM = "message", "reasoning", "function_call", "custom_tool_call"
# Each item type maps to its id prefix, the stem of its text events, and the field with its whole text.
_KINDS = {
    _MESSAGE: ("msg", "output_text", "text"),
    _REASONING: ("rs", "reasoning_text", "text"),
    _FUNCTION: ("fc", "function_call_arguments", "arguments"),
    _CUSTOM: ("ctc", "custom_tool_call_input", "input"),
}


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    asked, job = await read_body(request, translate)
    return respond(job, partial(ResponseWriter, asked=asked), stream=asked.stream)


@router.post("/v1/responses/input_tokens")
async def input_tokens(request: Request) -> Response:
    def read(body: dict[str, Any]) -> Chat:
        refuse_unsupported(body)
        return Prompt.model_validate(body).chat()

    return json_response({"object": "response.input_tokens", "input_tokens": await count_chat(request, read)})


class ResponseWriter(BlockWriter):
    def __init__(self, run: Run, asked: ResponseRequest) -> None:
        super().__init__(run)
        self._offered, self._echo = asked.offered, asked.echo()
        self._serial, self._created_at = secrets.token_hex(12), int(time.time())
        self._events = 0
        self._done: list[dict[str, Any]] = []

    def opening(self) -> str:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def keep_alive(self) -> str:
        """Returns an event, since Codex does not count an SSE comment as a sign of life."""
        return self._event("in_progress", response=self._response("in_progress"))

    def block_opening(self, block: Block) -> str:
        item = self._item(block, "in_progress", "", parts=[])
        added = self._event("output_item.added", output_index=block.index, item=item)
        return added + self._part_event(block, "added")

    def block_piece(self, block: Block, text: str) -> str:
        """Returns a delta event. A custom tool's input is wrapped in JSON, so it waits for the call's end."""
        return "" if self._kind(block) == _CUSTOM else self._text_event(block, "delta", delta=text)

    def block_closing(self, block: Block) -> str:
        kind, text, written = self._kind(block), block.text, ""
        if kind == _CUSTOM:
            given = (block.arguments or {}).get(CUSTOM_ARGUMENT)
            text = given if isinstance(given, str) else text
            written = self._text_event(block, "delta", delta=text)
        written += self._text_event(block, "done", **{_KINDS[kind][2]: text})
        written += self._part_event(block, "done")
        item = self._item(block, "incomplete" if block.cut else "completed", text, parts=[_part(block)])
        self._done.append(item)
        return written + self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> str:
        """Sends both a failed response, which agents look for, and an `error`, which the SDK raises for."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        fault = {"code": error.code if error.code == CONTEXT_FULL else code, "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": fault}, error=fault)

    def whole(self) -> dict[str, Any]:
        if self.run.ends[0].finish_reason == "stop":
            ending = self._response("completed") | {"completed_at": int(time.time())}
        else:
            ending = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return ending | {"usage": self._usage()}

    def _response(self, status: str) -> dict[str, Any]:
        return {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.run.model,
            "status": status,
            "output": self._done,
            **dict.fromkeys(("error", "incomplete_details", "completed_at", "usage", "previous_response_id")),
            **self._echo,
            "store": False,
            "background": False,
            "truncation": "disabled",
        }

    def _usage(self) -> dict[str, Any]:
        """Returns the usage. A token gives at most one piece of text, so pieces count reasoning tokens."""
        usage = self.run.usage
        reasoning = sum(len(block.pieces) for block in self.blocks if isinstance(block.first, Reasoning))
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, usage.completion)},
            "total_tokens": usage.prompt + usage.completion,
            **usage.kept_field,
        }

    def _kind(self, block: Block) -> str:
        if not isinstance(block.first, CallStart):
            return _MESSAGE if isinstance(block.first, Content) else _REASONING
        offer = self._offered.get(block.first.name)
        return _CUSTOM if offer and isinstance(offer.tool, Custom) else _FUNCTION

    def _item_id(self, block: Block) -> str:
        return f"{_KINDS[self._kind(block)][0]}_{self._serial}{block.index}"

    def _item(self, block: Block, status: str, text: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        kind = self._kind(block)
        item: dict[str, Any] = {"id": self._item_id(block), "type": kind, "status": status}
        if isinstance(call := block.first, CallStart):
            item |= {"call_id": call.id, "name": call.name, _KINDS[kind][2]: text}
            if (offer := self._offered.get(call.name)) and offer.namespace:
                item |= {"name": offer.tool.name, "namespace": offer.namespace}
        elif kind == _MESSAGE:
            item |= {"role": "assistant", "content": parts}
        else:
            item |= {"summary": [], "content": parts}
        return item

    def _part_event(self, block: Block, stage: str) -> str:
        if isinstance(block.first, CallStart):
            return ""
        return self._block_event(block, f"content_part.{stage}", part=_part(block))

    def _text_event(self, block: Block, stage: str, **fields: Any) -> str:
        kind = self._kind(block)
        if kind == _MESSAGE:
            fields["logprobs"] = []
        return self._block_event(block, f"{_KINDS[kind][1]}.{stage}", **fields)

    def _block_event(self, block: Block, name: str, **fields: Any) -> str:
        if not isinstance(block.first, CallStart):
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, **fields: Any) -> str:
        self._events += 1
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": self._events - 1, **fields}, kind)


def _part(block: Block) -> dict[str, Any]:
    if isinstance(block.first, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
