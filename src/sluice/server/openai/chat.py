"""Serves /v1/chat/completions, and writes its reply in OpenAI's format."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from sluice.engine.events import End, Event, Logprob
from sluice.server.answers import Answer, StreamedResponse, WholeResponse
from sluice.server.http.bodies import read_body
from sluice.server.http.wire import dumps, finite
from sluice.server.openai.chat_fields import read_chat
from sluice.server.openai.envelopes import ChunkWriter, envelope
from sluice.server.runs import Run
from sluice.server.transcript import function_call
from sluice.text.parsers.replies import CallArguments, CallStart, Content, Part, Reasoning, Reply

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    fields, job = await read_body(request, read_chat)
    if fields.stream:
        return StreamedResponse(job, partial(_Writer, include_usage=fields.stream_options.include_usage))
    return WholeResponse(job, _completion)


def _completion(run: Run, answers: list[Answer]) -> dict[str, Any]:
    rendered = [_choice(run, index, answer) for index, answer in enumerate(answers)]
    return envelope(run, "chatcmpl", "chat.completion", rendered)


def _choice(run: Run, index: int, answer: Answer) -> dict[str, Any]:
    reply = Reply.of(answer.events)
    message: dict[str, Any] = {"role": "assistant", "content": reply.content, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            function_call(call.id, call.name, call.arguments) for call in reply.tool_calls
        ]
    logprobs = _logprobs(map(logprob_entry, answer.scores))
    return {
        "index": index,
        "message": message,
        "logprobs": None if run.job.options["logprobs"] is None else logprobs,
        "finish_reason": _finish_reason(run.ends[index], called=bool(reply.tool_calls)),
    }


class _Writer(ChunkWriter):
    """Writes one chunk per part. A token's log-probability goes with the next part, or else with the end."""

    def __init__(self, run: Run, include_usage: bool) -> None:
        super().__init__(run, "chatcmpl", "chat.completion.chunk", include_usage)
        self._called: set[int] = set()
        self._scores: list[list[Logprob]] = [[] for _ in range(run.job.choices)]

    def opening(self) -> str:
        role = '"delta":{"role":"assistant","content":""}'
        return "".join(self.chunk(choice, role) for choice in range(self.run.job.choices))

    def write(self, choice: int, events: list[Event]) -> str:
        text, scores = "", self._scores[choice]
        for event in events:
            if isinstance(event, Logprob):
                scores.append(event)
                continue
            if isinstance(event, CallStart):
                self._called.add(choice)
            if isinstance(event, End):
                delta, finish = "{}", _finish_reason(event, called=choice in self._called)
            else:
                delta, finish = _delta(event), None
            logprobs = _logprobs(list(map(logprob_entry, scores))) if scores else None
            text += self.chunk(choice, f'"delta":{delta}', logprobs, finish)
            scores.clear()
        return text


def _delta(part: Part) -> str:
    match part:
        case Content():
            return f'{{"content":{dumps(part.text)}}}'
        case Reasoning():
            return f'{{"reasoning_content":{dumps(part.text)}}}'
        case CallStart():
            return dumps({"tool_calls": [{"index": part.index, **function_call(part.id, part.name, "")}]})
        case CallArguments():
            return dumps({"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]})


def _finish_reason(end: End, *, called: bool) -> str:
    whole = end.finish_reason == "stop" and end.stop_string is None  # A stop string may have cut the call.
    return "tool_calls" if called and whole else end.finish_reason


def _logprobs(entries: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {"content": entries, "refusal": None}


def logprob_entry(score: Logprob) -> dict[str, Any]:
    return _score(score) | {"top_logprobs": list(map(_score, score.top))}


def _score(score: Logprob) -> dict[str, Any]:
    token = score.token
    return {"token": token.decode(errors="replace"), "logprob": finite(score.logprob), "bytes": list(token)}
