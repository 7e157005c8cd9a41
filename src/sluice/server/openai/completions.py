"""Serves /v1/completions, which continues prompts as they are, with no chat template."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator

from sluice.engine.engine import Engine
from sluice.engine.events import End, Event, Logprob
from sluice.engine.intake import intake_of
from sluice.server.answers import Answer, StreamedResponse, WholeResponse
from sluice.server.errors import unsupported
from sluice.server.fields.generation import GenerationFields
from sluice.server.http.bodies import read_body
from sluice.server.http.wire import dumps, finite
from sluice.server.jobs import Job
from sluice.server.openai.envelopes import ChunkWriter, envelope
from sluice.server.runs import Run
from sluice.server.service import Service
from sluice.text.parsers.replies import Content

DEFAULT_MAX_TOKENS = 16  # OpenAI's default

router = APIRouter()


class _CompletionFields(GenerationFields):
    prompt: list[Any]
    add_special_tokens: bool = True
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = Field(1, ge=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, given: object) -> list[Any]:
        """Normalizes `prompt` to a list of prompts. The engine validates the token ids."""
        if isinstance(given, str) or (isinstance(given, list) and set(map(type, given)) <= {int}):
            return [given]
        if isinstance(given, list) and all(isinstance(item, str | list) for item in given):
            return given
        raise ValueError("give a string, a list of token ids, or a list of those")

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def job(self) -> Job:
        if self.best_of > self.n:
            raise unsupported("best_of", "best_of above n", "ask for n answers and choose among them")
        if self.scores_prompt and self.suffix:
            raise unsupported("suffix", "suffix beside echo and logprobs", "leave one of them out")
        if not self.add_special_tokens and any(isinstance(prompt, str) for prompt in self.prompt):
            raise unsupported("add_special_tokens", "text without the model's begin token", "send token ids")
        options = self.options() | {"logprobs": self.logprobs}
        if not self.states_limit:
            options["max_tokens"] = DEFAULT_MAX_TOKENS
        if self.suffix:
            options["suffix"] = self.suffix
        if self.scores_prompt:
            options["prompt_logprobs"] = self.logprobs
        only_echoes = self.echo and not self.scores_prompt and options["max_tokens"] == 0
        return Job(options, prompts=self.prompt, n=self.n, only_reads=only_echoes)


class _Choice:
    """Turns a choice's events into text and log-probabilities. Offsets count from the prompt's start."""

    def __init__(self, fields: _CompletionFields, prompt: str, prompt_tokens: Callable[[], int]) -> None:
        self._prompt, self._echo = prompt, prompt if fields.echo else ""
        self._scored, self._prompt_tokens = fields.logprobs is not None, prompt_tokens
        self._opens_with_prompt = fields.scores_prompt  # whether the next score is the prompt's first
        self._prompt_left, self._offset = 0, 0 if fields.scores_prompt else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, events: list[Event]) -> tuple[str, str | None]:
        """Returns the text and the finish reason that `events` add."""
        text = self._echo + "".join([event.text for event in events if isinstance(event, Content)])
        self._echo = ""
        return text, last.finish_reason if isinstance(last := events[-1], End) else None

    def logprobs(self, scores: Iterable[Logprob]) -> dict[str, Iterable[Any]] | None:
        """Returns the `logprobs` object. Each member is lazy, and iterates over `scores` again."""
        if not self._scored:
            return None
        unscored, self._opens_with_prompt = int(self._opens_with_prompt), False
        if unscored:
            self._prompt_left = self._prompt_tokens()

        def values(value_of: Callable[[Logprob], object]) -> Iterator[object]:
            yield from [None] * unscored  # Nothing predicts the prompt's first token.
            yield from map(value_of, islice(scores, unscored, None))

        return {
            "tokens": (_spelling(score.token) for score in scores),
            "token_logprobs": values(lambda score: finite(score.logprob)),
            "top_logprobs": values(_top),
            "text_offset": map(self._advance, scores),
        }

    def _advance(self, score: Logprob) -> int:
        offset, piece = self._offset, self._decoder.decode(score.token)
        if not self._prompt_left:
            self._offset += len(piece)
            return offset
        self._prompt_left -= 1
        # The tokenizer may have added a begin token or a space, or normalized the text.
        forms = (each for each in (piece, piece.removeprefix(" ")) if self._prompt.startswith(each, offset))
        end = offset + len(next(forms, piece if offset else ""))
        self._offset = min(end, len(self._prompt)) if self._prompt_left else len(self._prompt)
        return offset


def _top(score: Logprob) -> dict[str, float]:
    """Returns the top tokens plus the chosen one. Of two tokens with the same text, the likelier stays."""
    top: dict[str, float] = {}
    for other in (*score.top, score):
        top.setdefault(_spelling(other.token), finite(other.logprob))
    return top


def _spelling(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    fields, job = await read_body(request, _read)
    prompts = [prompt for prompt in job.prompts if isinstance(prompt, str)]
    if len(prompts) < len(job.prompts):
        prompts = await Service.of(request).call(request, lambda engine, _: _texts(engine, fields, job))

    def choices(run: Run) -> list[_Choice]:  # This is called once the job is admitted, which bounds n.
        def choice(index: int) -> _Choice:
            return _Choice(fields, prompts[index // job.n], lambda: run.generations[index].prompt_tokens)

        return list(map(choice, range(job.choices)))

    if fields.stream:
        return StreamedResponse(
            job, lambda run: _Writer(run, choices(run), fields.stream_options.include_usage)
        )
    return WholeResponse(job, lambda run, answers: _completion(run, choices(run), answers))


def _read(body: dict[str, Any]) -> tuple[_CompletionFields, Job]:
    fields = _CompletionFields.model_validate(body)
    return fields, fields.job()


def _texts(engine: Engine, fields: _CompletionFields, job: Job) -> list[str]:
    """Returns the prompts as text, if the reply needs that."""
    needed = fields.echo or fields.logprobs is not None
    longest = max((len(prompt) for prompt in job.prompts if isinstance(prompt, list)), default=0)
    if longest > engine.context and not engine.compress:  # Refuse before checking millions of ids.
        intake_of(engine).check_length(longest)
    return [
        prompt if isinstance(prompt, str) else engine.decode(prompt) if needed else ""
        for prompt in job.prompts
    ]


def _completion(run: Run, choices: list[_Choice], answers: list[Answer]) -> dict[str, Any]:
    rendered = []
    for index, choice in enumerate(choices):
        text, finish = choice.read(answers[index].events)
        logprobs = choice.logprobs(answers[index].scores)
        rendered.append({"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish})
    return envelope(run, "cmpl", "text_completion", rendered)


class _Writer(ChunkWriter):
    def __init__(self, run: Run, choices: list[_Choice], include_usage: bool) -> None:
        super().__init__(run, "cmpl", "text_completion", include_usage)
        self._choices = choices

    def opening(self) -> str:
        return ""

    def write(self, choice: int, events: list[Event]) -> str:
        text, finish = self._choices[choice].read(events)
        members = self._choices[choice].logprobs([event for event in events if isinstance(event, Logprob)])
        logprobs = members and {name: list(values) for name, values in members.items()}
        return self.chunk(choice, f'"text":{dumps(text)}', logprobs, finish)
