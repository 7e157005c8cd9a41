"""One sequence's passage through the engine, shared by the caller's thread and the loop's."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal

from torch import Tensor

from sluice.engine.logprobs import Score
from sluice.kernels.step import Span
from sluice.sampling.grammar import Constraint
from sluice.sampling.masks import TokenFilter
from sluice.sampling.options import Sampling
from sluice.state.kv import KvSequence
from sluice.state.recurrent import RecurrentSequence
from sluice.text import Tokenizer
from sluice.text.chat_prompt import Landmarks
from sluice.text.stops import AnswerText

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(eq=False)
class Request:
    """With `max_tokens` 0 nothing is sampled, and the prompt's final hidden states are collected instead."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    reuse_prefix: bool = True
    keep_prefix: bool = True
    landmarks: Landmarks = field(default_factory=Landmarks)
    token_filter: TokenFilter | None = None
    constraint: Constraint | None = None
    stop_strings: tuple[str, ...] = ()
    stop_finder: AnswerText | None = None  # the loop's own reading of the text, if there are stop strings
    top_logprobs: int | None = None
    timed: bool = False
    original_tokens: int | None = None  # of the prompt before it was compressed

    # Written by the caller.
    cancelled: bool = False
    on_progress: Callable[[], object] | None = None
    submitted_at: float = field(default_factory=time.perf_counter)

    # Written by the loop. It calls `wake` after each step and at the end.
    wakeups: SimpleQueue[None] = field(default_factory=SimpleQueue)
    ended: threading.Event = field(default_factory=threading.Event)
    generated: list[int] = field(default_factory=list)
    stop_token: int | None = None
    scores: list[Score] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)
    first_sampled_at: float | None = None
    steps: int = 0  # that gave it tokens
    cached_tokens: int = 0
    hidden: list[Tensor] = field(default_factory=list)
    stage_seconds: list[list[tuple[str, float]]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: BaseException | None = None

    # The scheduler's own.
    kv: KvSequence = field(default_factory=KvSequence)
    state: RecurrentSequence = field(default_factory=RecurrentSequence)
    marks: list[tuple[int, bool]] = field(default_factory=list)  # snapshots to come: where, and if shared
    slot: int | None = None
    unseen: int = 0  # tokens that a launched step will sample, and the host has not read yet
    unsettled: int = 0  # the most cells that launched trees may yet add to `kv`

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.generated

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def publishes(self) -> bool:
        return self.reuse_prefix and self.keep_prefix

    @property
    def state_known(self) -> bool:
        """Whether the device has gone no further than `kv`. It knows of stop tokens and of `max_tokens`."""
        return not self.unsettled or self.stop_token is not None or len(self.generated) == self.max_tokens

    @property
    def masked(self) -> bool:
        return self.token_filter is not None or self.constraint is not None

    def new_text(self, tokenizer: Tokenizer) -> AnswerText:
        """Call it before submitting. What a grammar spells takes nothing over from the prompt's end."""
        return AnswerText(tokenizer, None if self.constraint else self.prompt, self.stop_strings)

    def wake(self) -> None:
        self.wakeups.put(None)
        if (callback := self.on_progress) is not None:
            callback()

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.ended.set()
        self.wake()
        self.on_progress = self.constraint = None  # the first may refer back to this, and the second is large


Assignment = tuple[Request, Span]
