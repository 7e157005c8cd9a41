"""Measures a draft's speedup by answering the same prompts without it and with it, one engine at a time."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sluice.checkpoint import open_checkpoint
from sluice.commands.bench.prompt_files import Conversation
from sluice.commands.bench.throughput import Workload
from sluice.engine.engine import Engine
from sluice.engine.generation import Generation
from sluice.errors import ContextError, InputError
from sluice.kernels.step import MAX_TREE_TOKENS
from sluice.planner.machine import Machine
from sluice.sampling.options import resolve_sampling
from sluice.settings import check_settings
from sluice.text import load_text
from sluice.util.progress import progress

DRAFT_SETTINGS = ("draft", "draft_quant", "tree_budget")
WARM_UP_TOKENS = 96
SEED = 0


@dataclass(frozen=True)
class Task:
    """The conversations are answered `batch` at a time, each with at most `new_tokens`."""

    conversations: Sequence[Conversation]
    new_tokens: int
    batch: int = 1
    temperature: float = 0.0
    reasoning: bool = False

    def __post_init__(self) -> None:
        if self.new_tokens < 2:
            raise InputError(f"-n is {self.new_tokens}, but timing starts at the first token; give 2 or more")
        if self.batch > len(self.conversations):
            raise InputError(
                f"--batch is {self.batch}, but there are {len(self.conversations)} prompts; give that or less"
            )
        resolve_sampling(self.options, {}, vocabulary=1)

    @property
    def options(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "seed": SEED, "reuse_prefix": False}


@dataclass(frozen=True)
class Answers:
    """One engine's answers. The speeds leave out each answer's first token, which comes from prefill."""

    token_ids: list[list[int]]
    seconds: float
    tokens_per_step: float
    device: str
    description: str
    draft: str | None

    @property
    def tokens(self) -> int:
        return sum(len(answer[1:]) for answer in self.token_ids)

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Comparison:
    plain: Answers
    speculative: Answers | None

    @property
    def speedup(self) -> float | None:
        return self.speculative.tok_s / self.plain.tok_s if self.speculative else None

    @property
    def identical(self) -> int | None:
        if self.speculative is None:
            return None
        return sum(a == b for a, b in zip(self.plain.token_ids, self.speculative.token_ids, strict=True))


def compare(
    task: Task, model: str, settings: Mapping[str, Any], load: Callable[..., Engine] = Engine
) -> Comparison:
    """Answers the task without the draft in `Engine`'s `settings`, and then with it if one is set."""
    prompts, settings = _prepare(task, model, settings)
    others = {name: settings[name] for name in settings if name not in DRAFT_SETTINGS}
    with load(model, draft="none", **others) as engine:
        plain = answer_all(engine, prompts, task)
    if not settings.get("draft"):
        return Comparison(plain, None)
    with load(model, **settings) as engine:
        return Comparison(plain, answer_all(engine, prompts, task))


def _prepare(task: Task, model: str, settings: Mapping[str, Any]) -> tuple[list[list[int]], dict[str, Any]]:
    """Returns the prompts' tokens, and the settings with a context and a KV cache just large enough."""
    checked = check_settings(settings)
    with closing(open_checkpoint(model, quant=checked.quant)) as checkpoint:
        template = load_text(checkpoint, checked.chat_template)[1]
        if not template.available:
            raise InputError(f"{model} has no chat template, which --dataset needs; use an instruct model")
        room, prompts = checked.context or checkpoint.config.max_context, []
        for number, conversation in enumerate(task.conversations, 1):
            try:
                prompts.append(template.prepare(conversation, {"reasoning": task.reasoning}).tokens)
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from error
            if len(prompts[-1]) + task.new_tokens > room:
                raise ContextError(
                    f"prompt {number} has {len(prompts[-1]):,} tokens, which with {task.new_tokens:,} more "
                    f"is too many for a context of {room:,}; lower -n{' or raise -c' * bool(checked.context)}"
                )
        longest = Workload(0, task.new_tokens + MAX_TREE_TOKENS, max(map(len, prompts)), task.batch)
        context = min(room, longest.context) if checked.context is None else room
        sizes = {
            "context": context,
            "cache_tokens": max(context, longest.cache_tokens),
            "max_batch": task.batch,
        }
        if settings.get("draft"):  # Refuse an unusable draft now, and not after the plain answers.
            Machine(sizes | dict(settings), None, {}).plan(checkpoint)
    return prompts, sizes | dict(settings)


def answer_all(engine: Engine, prompts: Sequence[list[int]], task: Task) -> Answers:
    """Answers and times all prompts. This thread only waits meanwhile, and no token is detokenized."""
    answers: list[Generation] = []
    label = "Answering with the draft" if engine.draft else "Answering"
    with progress(label, len(prompts), announce=True) as advance:
        _warm_up(engine, prompts, task)
        for start in range(0, len(prompts), task.batch):
            group = engine.stream_batch(
                prompts[start : start + task.batch], max_tokens=task.new_tokens, **task.options
            )
            for answer in group:
                answer.wait()
            answers += group
            advance(len(group))
    seconds = decoding_seconds(answer.token_times for answer in answers)
    if not seconds:
        raise InputError("no answer had a second token, so there is nothing to time; give other prompts")
    pooled = statistics.fmean(
        [answer.tokens_per_step or 1 for answer in answers], [max(answer.steps - 1, 0) for answer in answers]
    )
    token_ids = [answer.token_ids for answer in answers]
    return Answers(token_ids, seconds, pooled, engine.device, engine.description, engine.draft)


def _warm_up(engine: Engine, prompts: Sequence[list[int]], task: Task) -> None:
    """Runs streams that end one by one, so that the steps of smaller batches are recorded too."""
    tokens = min(task.new_tokens, WARM_UP_TOKENS)
    streams = [
        engine.stream(prompt, max_tokens=tokens + at, ignore_eos=True, **task.options)
        for at, prompt in enumerate(prompts[: task.batch])
    ]
    for stream in streams:
        stream.wait()


def decoding_seconds(token_times: Iterable[Sequence[float]]) -> float:
    """Returns the wall-clock seconds during which some answer was between its first token and its last."""
    seconds, counted_until = 0.0, -math.inf
    for first, last in sorted((times[0], times[-1]) for times in token_times if times):
        seconds += max(0.0, last - max(first, counted_until))
        counted_until = max(counted_until, last)
    return seconds
