"""One sequence on its way through the engine. It is shared by the caller's thread and the loop's."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from queue import SimpleQueue
from typing import Literal, NamedTuple

from torch import Tensor

from sluice.cache.groups import SequenceState
from sluice.cache.keys import PrefixKey
from sluice.kernels.step import MAX_TREE_TOKENS, Span
from sluice.runtime.logprobs import Score
from sluice.runtime.mask_job import MaskJob
from sluice.runtime.prompt_images import PromptImages
from sluice.sampling.constraint import Constraint
from sluice.sampling.masks import TokenFilter
from sluice.sampling.options import Sampling
from sluice.text.parsers.replies import Reply
from sluice.text.parsers.stops import AnswerText
from sluice.text.template.chat_prompt import SnapshotPositions

FinishReason = Literal["stop", "length", "cancelled"]
MAX_UNSEEN_TOKENS = 2 * MAX_TREE_TOKENS  # The step in flight and the next may sample this many.


class DueSnapshot(NamedTuple):
    position: int
    shared: bool  # whether other conversations are likely to start with the same tokens


class LongSpan(NamedTuple):
    """A launched prompt chunk whose weights come from disk, and which is not yet known to have finished."""

    past: int
    drop: Callable[[], None]  # See `OffloadStore.launching`.


@dataclass(eq=False)
class Request:
    """With `max_tokens` 0 nothing is sampled. The prompt is scored, or else its hidden states are kept."""

    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    reuse_prefix: bool = True
    keep_prefix: bool = True
    salts: dict[int, bytes] = field(default_factory=dict)  # See `PrefixKey`.
    images: PromptImages | None = None
    adapter: int = 0  # its number among the model's. The first is the default, and may change nothing.
    snapshot_positions: SnapshotPositions = field(default_factory=SnapshotPositions)
    token_filter: TokenFilter | None = None
    constraint: Constraint | None = None
    check_reply: Callable[[Reply], None] | None = None  # It raises if a finished answer breaks its schema.
    stop_finder: AnswerText | None = None  # the loop's own decoding of the text, if there are stop strings
    reader: AnswerText | None = None  # the caller's decoding, unless no text is generated
    top_logprobs: int | None = None
    prompt_top_logprobs: int | None = None  # If it is given, the prompt is scored.
    timed: bool = False
    original_tokens: int | None = None  # the prompt's length before it was compressed

    # The caller writes these.
    cancelled: bool = False
    dropped: bool = False  # whether the results of its `long_spans` must be taken to be wrong
    on_progress: Callable[[], object] | None = None
    submitted_at: float = field(default_factory=time.perf_counter)

    # The loop writes these. It calls `wake` after each step and at the end.
    wakeups: SimpleQueue[None] = field(default_factory=SimpleQueue)
    ended: threading.Event = field(default_factory=threading.Event)
    generated: list[int] = field(default_factory=list)
    stop_token: int | None = None
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)  # Entry i is that of the prompt's token i + 1.
    token_times: list[float] = field(default_factory=list)
    first_sampled_at: float | None = None
    steps: int = 0  # the number of steps that gave it tokens
    cached_tokens: int = 0
    read_tokens: int = 0
    hidden: list[Tensor] = field(default_factory=list)
    stage_seconds: list[list[tuple[str, float]]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: BaseException | None = None

    # Only the scheduler and the loop use these.
    state: SequenceState = field(default_factory=SequenceState)
    snapshots_due: list[DueSnapshot] = field(default_factory=list)
    long_spans: list[LongSpan] = field(default_factory=list)  # Any thread may read it.
    slot: int | None = None
    unseen: int = 0  # tokens that a launched step will sample, and the host has not read yet
    unsettled: int = 0  # the most KV entries that launched trees may yet add to `kv`
    restarted: bool = False
    fetching: bool = False  # whether it waits for the prompt cache on disk, and has no valid state till then
    fetches: int = 0
    awaits_images: bool = False  # whether its next chunk has an image that is still being encoded
    held_since: float | None = None  # when it first waited for that cache's writer
    solo_tokens: int = 0  # The masks of this many more tokens are computed apart from other requests'.
    detached_tokens: int = 0  # The masks of this many more tokens are computed between its steps.
    mask_job: MaskJob | None = None  # the job that computes the next of those masks

    @cached_property
    def prompt_key(self) -> PrefixKey:
        return PrefixKey.of(self.prompt, self.salts)

    def key(self) -> PrefixKey:
        """Return the key of every token so far.

        That includes the stop token, which the overlapped loop feeds to the model before the host sees it.
        """
        answer = self.generated if self.stop_token is None else [*self.generated, self.stop_token]
        return PrefixKey.of(self.prompt + answer, self.salts) if answer else self.prompt_key

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.generated

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def scores_prompt(self) -> bool:
        """Whether some of the prompt's tokens are still to be scored."""
        return self.prompt_top_logprobs is not None and len(self.prompt_scores) < len(self.prompt) - 1

    @property
    def skippable(self) -> int:
        """How many leading tokens may come from a cache. The logits after the next one are needed."""
        return len(self.prompt_scores) if self.scores_prompt else self.length - 1

    @property
    def publishes(self) -> bool:
        return self.reuse_prefix and self.keep_prefix

    @property
    def state_known(self) -> bool:
        """Whether the device has gone no further than `kv`. It stops at a stop token and at `max_tokens`."""
        return not self.unsettled or self.stop_token is not None or len(self.generated) == self.max_tokens

    @property
    def masked(self) -> bool:
        if self.token_filter or self.mask_job:
            return True
        return self.constraint is not None and self.constraint.binds(len(self.generated), MAX_UNSEEN_TOKENS)

    @property
    def awaits_input(self) -> bool:
        """Whether it waits for the disk or the vision tower, and not for memory."""
        return self.fetching or self.awaits_images

    @property
    def awaits_mask(self) -> bool:
        return not self.mask_job.done if self.mask_job else self.detached_tokens > 0

    @property
    def spoiled(self) -> bool:
        return self.dropped and bool(self.long_spans)

    def cancel(self) -> None:
        self.cancelled = True
        self.drop_long_spans()

    def drop_long_spans(self) -> None:
        """This takes no lock. Whoever changes `long_spans` looks at `dropped` afterwards."""
        self.dropped = True
        for span in list(self.long_spans):
            span.drop()

    def note_resumed(self) -> None:
        """Count the tokens that its state starts with as cached, unless it has run before."""
        if not (self.generated or self.restarted):
            self.cached_tokens = self.read_tokens = self.state.kv.length

    def wake(self) -> None:
        """Tell the caller about progress. An error in its callback ends only this request."""
        self.wakeups.put(None)
        try:
            if (callback := self.on_progress) is not None:
                callback()
        except BaseException as error:
            self.on_progress = None
            if self.finish_reason is None:
                self.error = error
                self.cancel()
            else:
                logging.getLogger("sluice").exception("A notify callback failed after its answer had ended")

    def end(self, reason: FinishReason) -> None:
        if self.images:
            self.images.release()
        self.finish_reason = reason
        self.ended.set()
        self.wake()
        self.on_progress = self.constraint = self.mask_job = None  # These are large, or refer back to this.


Assignment = tuple[Request, Span]
