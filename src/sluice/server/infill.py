"""Serves llama-server's /infill, through which editors complete code."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sluice.engine.engine import Engine
from sluice.engine.events import End, Event
from sluice.engine.generation import Generation
from sluice.engine.intake import intake_of
from sluice.engine.prompts import PreparedPrompt
from sluice.server.answers import Answer, StreamedResponse, WholeResponse
from sluice.server.errors import ApiError, openai_error
from sluice.server.fields.generation import GenerationFields
from sluice.server.http.bodies import Fields, Items, read_body
from sluice.server.http.wire import sse
from sluice.server.jobs import Job, Trimmer
from sluice.server.runs import Run
from sluice.text.infill import Gap, Snippet
from sluice.text.parsers.replies import Content

router = APIRouter()


class _Extra(Fields):
    text: str
    filename: str = "tmp"


class _InfillFields(Fields):
    """The fields that only this route takes."""

    input_prefix: str
    input_suffix: str
    input_extra: Items[_Extra] = Field(default_factory=list)
    prompt: str = ""
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = 0
    response_fields: Items[str] = Field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class InfillJob(Job):
    gap: Gap
    min_indent: int
    seconds: float

    def prepare(self, engine: Engine) -> list[PreparedPrompt]:
        return [intake_of(engine).prepare_infill(self.gap, self._options(engine, 0))]

    def trimmer(self, generation: Generation) -> Trimmer:
        if self.only_reads:
            return super().trimmer(generation)
        return _Lines(generation, self.min_indent, self.seconds).trim


class _Lines:
    """Ends an answer where a later line is indented too little, or at a line's end once its time is up."""

    def __init__(self, generation: Generation, min_indent: int, seconds: float) -> None:
        self._generation, self._min_indent, self._seconds = generation, min_indent, seconds
        self._indent: int | None = None  # of a later line, until its text begins

    def trim(self, events: list[Event]) -> list[Event]:
        for at, event in enumerate(events):
            if isinstance(event, Content) and (end := self._end_in(event.text)) is not None:
                return [
                    *events[:at],
                    Content(event.text[:end]),
                    End("length", len(self._generation.token_ids)),
                ]
        return events

    def _end_in(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                return at
            elif character == "\n" and self._is_late:
                return at + 1
            else:
                self._indent = 0 if character == "\n" else None
        return None

    @property
    def _is_late(self) -> bool:
        return 0 < self._seconds < _decoding_seconds(self._generation)


def _decoding_seconds(generation: Generation) -> float:
    return time.perf_counter() - generation.submitted_at - (generation.ttft_s or 0)


@router.post("/infill")
async def infill(request: Request) -> Response:
    own, stream, job = await read_body(request, _read)
    writer = partial(_Writer, own.response_fields)
    if stream:
        return StreamedResponse(job, writer)
    return WholeResponse(job, lambda run, answers: writer(run).whole(answers))


def _read(body: dict[str, Any]) -> tuple[_InfillFields, bool, Job]:
    own = _InfillFields.model_validate(body)
    usual = {name: value for name, value in body.items() if name not in _InfillFields.model_fields}
    # That sampler keeps only the few likeliest tokens, so the likeliest stands in for it.
    is_cautious = isinstance(samplers := usual.get("samplers"), list) and "infill" in samplers
    fields = GenerationFields.model_validate(usual | {"samplers": None} if is_cautious else usual)
    options = fields.options()
    if is_cautious and fields.temperature is None and fields.n == 1:
        options["temperature"] = 0
    snippets = [Snippet(extra.filename, extra.text) for extra in own.input_extra]
    job = InfillJob(
        options,
        n=fields.n,
        only_reads=options["max_tokens"] == 0,
        gap=Gap(own.input_prefix, own.input_suffix, own.prompt, snippets),
        min_indent=own.n_indent,
        seconds=own.t_max_predict_ms / 1000,
    )
    return own, fields.stream, job


class _Writer:
    def __init__(self, wanted: list[str], run: Run) -> None:
        self._wanted, self._run = wanted, run
        self._multiline: set[int] = set()  # the choices that have a line break

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def write(self, choice: int, events: list[Event]) -> str:
        text = self._text(choice, events)
        piece = sse({"index": choice, "content": text, "stop": False}) if text else ""
        return piece + (sse(self._reply(choice, "")) if isinstance(events[-1], End) else "")

    def closing(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return sse(openai_error(error))

    def whole(self, answers: list[Answer]) -> object:
        replies = [
            self._reply(choice, self._text(choice, each.events)) for choice, each in enumerate(answers)
        ]
        return replies if len(replies) > 1 else replies[0]

    def _text(self, choice: int, events: list[Event]) -> str:
        if "\n" in (text := "".join([event.text for event in events if isinstance(event, Content)])):
            self._multiline.add(choice)
        return text

    def _reply(self, choice: int, text: str) -> dict[str, Any]:
        run = self._run
        generation, end = run.generations[choice], run.ends[choice]
        read, cached = generation.prompt_tokens, generation.cached_tokens
        reply: dict[str, Any] = {
            "index": choice,
            "content": text,
            "stop": True,
            "model": run.model,
            "tokens_predicted": end.tokens,
            "tokens_evaluated": read,
            "tokens_cached": read + end.tokens,
            "generation_settings": {"n_ctx": run.context},
            "has_new_line": choice in self._multiline,
            "truncated": run.prepared[0].truncated,
            "stop_type": "limit" if end.finish_reason != "stop" else "word" if end.stop_string else "eos",
            "stopping_word": end.stop_string or "",
            "timings": {
                "cache_n": cached,
                **_timings("prompt", read - cached, generation.ttft_s or 0),
                **_timings("predicted", end.tokens, _decoding_seconds(generation)),
            },
        }
        if not self._wanted:
            return reply
        for name in ("timings", "generation_settings"):
            reply |= {f"{name}/{key}": value for key, value in reply[name].items()}
        return {path: reply[path] for path in self._wanted if path in reply}


def _timings(stage: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }
