"""Measures prefill and decode speed as llama-bench does, but through the scheduler and the sampler."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sluice.cache.kv import pages_for
from sluice.compress.prompt_parts import SHORT_QUESTION
from sluice.engine.engine import Engine
from sluice.engine.generation import Generation
from sluice.errors import CapacityError, InputError
from sluice.kernels.offload.usage import Traffic
from sluice.kernels.step import MAX_TREE_TOKENS, PAGE_TOKENS
from sluice.settings import check_keep
from sluice.util.progress import progress

REPEATS = 3
# The scorer counts in its own tokens and the question stays whole, so compression keeps more than its share.
KEPT_MARGIN, QUESTION_TOKENS = 1.1, 256

# These make up the random documents, for benchmarks that need text and not just token ids.
OPENING = "Read this record of the valley.\n\n"
QUESTION = "Which keeper opened the lower gate, and on what day?"
_WORDS = """the the the of of and and to a in is was that for on with as by at from it they we one two seven
river water gate keeper mill wheel stone bank field village bridge road morning evening winter summer day
year boat grain harvest market letter record number house family work rain flood level channel valley
opened closed carried measured wrote found built moved waited turned counted reached followed remained
old new lower upper small great early late slowly often never again before after between under"""
_SENTENCE_WORDS, _PARAGRAPH_SENTENCES = (6, 24), (3, 8)


@dataclass(frozen=True)
class Workload:
    """`batch` streams, each with `depth` tokens cached, prefill a prompt and, separately, decode new tokens.

    With `keep`, the prompt is a text of random words, which the engine compresses to that fraction.
    """

    prompt_tokens: int = 0
    new_tokens: int = 0
    depth: int = 0
    batch: int = 1
    keep: float | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if min(self.prompt_tokens, self.new_tokens, self.depth, self.batch - 1) < 0:
            raise InputError(f"token counts cannot be negative and a batch is 1 or more, unlike in {self}")
        if not (self.prompt_tokens or self.new_tokens):
            raise InputError("there is nothing to measure: give prompt tokens (-p) or new tokens (-n)")
        if self.keep is not None and check_keep(self.keep) < 1 and self.depth:
            raise InputError("a compressed prompt has nothing cached before it; leave out -d, or give -p 0")

    def title(self, *, decoding: bool) -> str:
        """Names the workload's decode or prefill phase in a table."""
        phase = f"Decode {self.new_tokens:,}" if decoding else f"Prefill {self.prompt_tokens:,}"
        depth = f" at depth {self.depth:,}" if self.depth else ""
        return phase + depth + (f", {self.batch} streams" if self.batch > 1 else "")

    @property
    def read_tokens(self) -> int:
        """An upper bound on the prompt tokens that the model reads after any compression."""
        kept = math.ceil(self.prompt_tokens * (self.keep or 1) * KEPT_MARGIN) + QUESTION_TOKENS
        return min(self.prompt_tokens, max(kept, SHORT_QUESTION + 1))

    @property
    def stream_tokens(self) -> int:
        """The number of tokens that a decoding stream asks for.

        The first token only starts the clock. Streams may start a step apart, so each generates enough extra
        tokens to keep going until the last stream has been timed.
        """
        return 1 + self.new_tokens + (self.batch if self.batch > 1 else 0)

    @property
    def context(self) -> int:
        return self.depth + 1 + max(self.read_tokens, self.stream_tokens)

    @property
    def cache_tokens(self) -> int:
        """The KV cache size in tokens: whole pages for every stream, plus a spare page for each."""
        return self.batch * (pages_for(self.context) + 1) * PAGE_TOKENS


@dataclass(frozen=True)
class Reading:
    tok_s: float
    ttft_s: float
    traffic: Traffic
    step_ms: float = 0.0
    kept_tokens: int | None = None


@dataclass(frozen=True)
class BenchResult:
    """The medians of the timed runs. Speeds are summed over the streams, and None means not measured.

    `ttft_s` is the time to first token after the prompt or, without a prompt, after a single token. Traffic
    is the total of all timed runs. `step_ms` is the time of a decode step, including any drafting. A
    compressed prompt counts at full length in `prefill_tok_s`, and its times include tokenizing and scoring.
    """

    prefill_tok_s: float | None
    decode_tok_s: float | None
    ttft_s: float
    prefill_traffic: Traffic | None = None
    decode_traffic: Traffic | None = None
    step_ms: float | None = None
    kept_tokens: int | None = None  # tokens that compression kept of one stream's prompt


def engine_sizes(workloads: Sequence[Workload], *, drafted: bool = False) -> dict[str, Any]:
    """Returns the keywords for an `Engine` that is large enough for any of the workloads.

    Unless it is `drafted`, it decodes plainly.
    """
    if drafted:  # Leave room for a full draft tree even at the end of an answer.
        workloads = [
            replace(workload, new_tokens=workload.new_tokens + MAX_TREE_TOKENS) for workload in workloads
        ]
    return {
        "context": max(workload.context for workload in workloads),
        "cache_tokens": max(workload.cache_tokens for workload in workloads),
        "max_batch": max(workload.batch for workload in workloads),
        **({} if drafted else {"draft": "none"}),
    }


class Benchmark:
    """Times single runs of a workload. The depth comes from the prefix cache, but timed tokens never do."""

    def __init__(self, engine: Engine, workload: Workload) -> None:
        if workload.context > engine.context:
            raise InputError(
                f"the benchmark needs a context of {workload.context:,} tokens and has {engine.context:,}; "
                "raise -c, or lower -p, -n or -d"
            )
        self._engine = engine
        self._workload = workload
        self._random = random.Random(repr(workload))
        self._pasts = [self._tokens(workload.depth) for _ in range(workload.batch)]

    def warm_up(self) -> None:
        """Caches the depth, then runs each phase once, so that no timed run compiles or records a step."""
        if self._workload.depth:
            self._run(1, 1, keep=True)
        if self._workload.prompt_tokens:
            self.prefill()
        if self._workload.new_tokens:
            self.decode()

    def prefill(self) -> Reading:
        """Times the prompts from their submission until each has its first token."""
        streams, traffic = self._run(self._workload.prompt_tokens, 1, ratio=self._workload.keep)
        computed = sum(stream.prompt_tokens - stream.cached_tokens for stream in streams)
        submitted = min(stream.submitted_at for stream in streams)
        answered = max(stream.token_times[0] for stream in streams)
        speed = computed / (answered - submitted)
        return Reading(speed, _mean_wait(streams), traffic, kept_tokens=streams[0].kept_tokens)

    def decode(self) -> Reading:
        streams, traffic = self._run(1, self._workload.stream_tokens)
        speed = joint_speed([stream.token_times for stream in streams], self._workload.new_tokens)
        step_s = _step_seconds(streams) if self._engine.draft else len(streams) / speed
        return Reading(speed, _mean_wait(streams), traffic, step_s * 1e3)

    def _run(
        self, prompt_tokens: int, max_tokens: int, *, keep: bool = False, ratio: float | None = None
    ) -> tuple[list[Generation], Traffic]:
        prompts = [
            random_document(self._engine, prompt_tokens, self._random)
            if ratio
            else past + self._tokens(prompt_tokens)
            for past in self._pasts
        ]
        before = self._engine.tiers().traffic
        streams = self._engine.stream_batch(
            prompts,
            max_tokens=max_tokens,
            ignore_eos=True,
            reuse_prefix=self._workload.depth > 0,
            keep_prefix=keep,
            compress=bool(ratio),
            keep=ratio,
        )
        for stream in streams:
            stream.wait()
        return streams, self._engine.tiers().traffic - before

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._engine.vocabulary_size), k=count)


def joint_speed(token_times: Sequence[Sequence[float]], steps: int) -> float:
    """Returns tokens per second, summed over streams, in the first `steps` steps in which all decode.

    Each stream is timed between its own tokens, so the order of the timestamps within a step does not matter.
    """
    start, end = max(times[0] for times in token_times), min(times[-1] for times in token_times)
    shared = [[time for time in times if start <= time <= end][: steps + 1] for times in token_times]
    if any(len(set(times)) < 2 for times in shared):
        raise CapacityError("the streams never all decoded at once; lower the batch or raise -n")
    # With a draft, the step that starts the clock may have given several tokens.
    return sum((len(times) - times.count(times[0])) / (times[-1] - times[0]) for times in shared)


def _step_seconds(streams: Sequence[Generation]) -> float:
    """Returns the mean step time of the stream that ends first, since the others go on in smaller batches."""
    stream = min(streams, key=lambda stream: stream.token_times[-1])
    return (stream.token_times[-1] - stream.token_times[0]) / (stream.steps - 1)


def _mean_wait(streams: Sequence[Generation]) -> float:
    return statistics.fmean(stream.token_times[0] - stream.submitted_at for stream in streams)


def _total_traffic(runs: Sequence[Reading]) -> Traffic | None:
    return sum((run.traffic for run in runs), Traffic()) if runs else None


def bench(engine: Engine, workload: Workload, repeats: int = REPEATS) -> BenchResult:
    benchmark = Benchmark(engine, workload)
    prefills, decodes = [], []
    with progress("Measuring", 1 + repeats) as advance:
        benchmark.warm_up()
        advance(1)
        for _ in range(repeats):
            if workload.prompt_tokens:
                prefills.append(benchmark.prefill())
            if workload.new_tokens:
                decodes.append(benchmark.decode())
            advance(1)
    kept = [run.kept_tokens for run in prefills if run.kept_tokens]
    return BenchResult(
        prefill_tok_s=statistics.median(run.tok_s for run in prefills) if prefills else None,
        decode_tok_s=statistics.median(run.tok_s for run in decodes) if decodes else None,
        ttft_s=statistics.median(run.ttft_s for run in prefills or decodes),
        prefill_traffic=_total_traffic(prefills),
        decode_traffic=_total_traffic(decodes),
        step_ms=statistics.median(run.step_ms for run in decodes) if decodes else None,
        kept_tokens=statistics.median_low(kept) if kept else None,
    )


def random_document(engine: Engine, tokens: int, rng: random.Random) -> str:
    """Returns an instruction, random paragraphs and a question of `tokens` tokens, give or take one.

    The document is cut from a longer text, so its tokens are not cached and a timed run has to tokenize it.
    """
    words, paragraphs, ids = _WORDS.split(), [QUESTION], engine.encode(QUESTION)
    opening = OPENING if tokens > 2 * len(ids) + len(OPENING) else ""
    wanted = max(1, tokens - len(engine.encode(opening)))

    def sentence() -> str:
        return " ".join(rng.choices(words, k=rng.randint(*_SENTENCE_WORDS))).capitalize() + "."

    while len(ids) <= tokens:
        characters = sum(map(len, paragraphs))
        missing = (tokens - len(ids) + 1) * characters // len(ids)
        while missing >= 0:
            paragraphs.append(" ".join(sentence() for _ in range(rng.randint(*_PARAGRAPH_SENTENCES))))
            missing -= len(paragraphs[-1])
        ids = engine.encode("\n\n".join(reversed(paragraphs)))
    return opening + engine.decode(ids[-wanted:])
