"""Turns a step into work on the back end: owns the buffers, records each size once, and replays."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sluice.engine import logprobs
from sluice.engine.handoff import HandOff
from sluice.kernels.backend import Backend, Recording
from sluice.kernels.operands import Limits, SamplerState
from sluice.kernels.step import Step, StepLayout
from sluice.layers.batch import Batch
from sluice.models.decoder import Decoder, Layer
from sluice.sampling.masks import mask_words
from sluice.state.kv import pages_for

MAX_RECORDINGS = 48
STEPS_IN_FLIGHT = 2  # one runs while the next is prepared

Stage = tuple[str, Callable[[], None]]


def _layout(limits: Limits) -> StepLayout:
    return StepLayout(limits.rows, limits.outputs, pages_for(limits.context))


def runner_bytes(limits: Limits, row_bytes: Mapping[str, int]) -> int:
    """The device memory that a Runner allocates."""
    words = (limits.rows + limits.outputs) * limits.hidden_size + limits.outputs * (limits.vocabulary + 1)
    words += _layout(limits).size(limits.rows)
    return 4 * words + limits.rows * sum(row_bytes.values())


@dataclass(frozen=True)
class Launch:
    """A step under way. Once `wait` has returned, `tokens` has one entry for each span with a slot."""

    wait: Callable[[], None]
    tokens: np.ndarray
    scores: Tensor  # a row for `logprobs.read_score` beside each token that was to be scored
    stage_seconds: list[tuple[str, float]]


class Runner:
    def __init__(
        self,
        backend: Backend,
        model: Decoder,
        limits: Limits,
        row_bytes: Mapping[str, int],
        cache: Tensor,
        states: Tensor,
        sampler: SamplerState,
    ) -> None:
        self._backend, self._model, self._sampler = backend, model, sampler
        self._cache, self._states = cache, states
        empty = partial(torch.empty, dtype=torch.float32, device=backend.device)
        self._layout = _layout(limits)
        self._step = self._layout.allocate(backend.device)
        self._hidden = empty(limits.rows, limits.hidden_size)
        self._buffers = {
            name: empty(limits.rows * size, dtype=torch.uint8) for name, size in row_bytes.items()
        }
        self._picked = empty(limits.outputs, limits.hidden_size)
        self._logits = empty(limits.outputs, limits.vocabulary)
        self._tokens = empty(limits.outputs, dtype=torch.int32)
        self._masks = backend.allocate_shared(limits.outputs, mask_words(limits.vocabulary))
        self._host_buffers = [
            (
                backend.allocate_shared(len(self._step)),
                backend.allocate_shared(limits.outputs),
                backend.allocate_shared(limits.outputs, logprobs.WORDS),
            )
            for _ in range(STEPS_IN_FLIGHT)
        ]
        self._launches = 0
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self.handoff = HandOff(backend)

    def warm_up(self) -> None:
        """Record the common sizes now, so that any compiling is done before the first request."""
        for rows in self._backend.warm_rows:
            outputs = rows if rows <= len(self._picked) else 1
            self._step_recording(min(rows, len(self._hidden)), outputs, masked=False)
        self._backend.fence()()

    def launch(
        self,
        step: Step,
        fill_masks: Callable[[np.ndarray], None] | None = None,
        *,
        scored: Collection[int] = (),
        timed: bool = False,
    ) -> Launch:
        """Start `step`. The launch before the previous one must have been waited for.

        `fill_masks` runs on the hand-off's worker while the layers do, when earlier steps' tokens are
        known, and sets one mask for each output. `scored` are the outputs whose log-probabilities are
        wanted. `timed` runs and times the stages one at a time.
        """
        bucket = self._backend.bucket
        rows, outputs, masked = bucket(step.rows), bucket(step.outputs), fill_masks is not None
        upload, tokens, scores = self._host_buffers[self._launches % STEPS_IN_FLIGHT]
        self._launches += 1
        recording = self._step_recording(rows, outputs, masked)
        self._layout.write(step, upload.numpy(), rows)
        size = self._layout.size(rows)
        self._step[:size].copy_(upload[:size], non_blocking=True)
        if fill_masks is not None:
            self.handoff.expect(partial(fill_masks, self._masks.numpy()[: step.outputs]))
        seconds = []
        if timed:
            seconds = self._time(self._stages(rows, outputs, masked))
        else:
            recording()
        tokens.copy_(self._tokens, non_blocking=True)
        if scored:  # the sampler has overwritten the logits, so they are computed again
            logprobs.start_scoring(self._project_picked(outputs), self._tokens, scored, scores)
        return Launch(self._backend.fence(), tokens.numpy(), scores, seconds)

    def read_hidden(self, first_row: int, count: int) -> Tensor:
        """A host copy of rows of the last launch's final residual stream."""
        return self._hidden[first_row : first_row + count].to("cpu", copy=True)

    def project(self, hidden: Tensor) -> Tensor:
        """Host logits for at most `limits.outputs` rows from `read_hidden`."""
        self._picked[: len(hidden)].copy_(hidden)
        return self._project_picked(self._backend.bucket(len(hidden)))[: len(hidden)].to("cpu", copy=True)

    def take_read_failure(self) -> str | None:
        return self._backend.take_read_failure()

    def close(self) -> None:
        self.handoff.close()
        self._recordings.clear()

    def _project_picked(self, rows: int) -> Tensor:
        picked, logits = self._picked[:rows], self._logits[:rows]
        self._recording(rows, lambda: self._model.project(self._backend, picked, logits))()
        return logits

    def _stages(self, rows: int, outputs: int, masked: bool) -> list[Stage]:
        ops, model = self._backend, self._model
        step = self._layout.views(self._step, rows, outputs)
        batch = Batch(ops, step, self._hidden[:rows], self._buffers, self._cache, self._states)
        picked, logits = self._picked[:outputs], self._logits[:outputs]

        def embed() -> None:
            if masked:
                self.handoff.signal()
            ops.embed(model.embedding, step, self._sampler.last, batch.hidden, model.embedding_scale)

        def run(layer: Layer) -> None:
            for block in layer:
                block(batch)

        def head() -> None:
            ops.gather(batch.hidden, step, picked)
            model.project(ops, picked, logits)

        def sample() -> None:
            if masked:
                self.handoff.wait()
            ops.sample(logits, step, self._sampler, self._masks[:outputs] if masked else None, self._tokens)

        stages: list[Stage] = [("embedding", embed)]
        stages += [(f"layer {index}", partial(run, layer)) for index, layer in enumerate(model.layers)]
        return [*stages, ("output", head), ("sampling", sample)] if outputs else stages

    def _step_recording(self, rows: int, outputs: int, masked: bool) -> Recording:
        def every_stage() -> None:
            for _, stage in self._stages(rows, outputs, masked):
                stage()

        return self._recording((rows, outputs, masked), every_stage)

    def _recording(self, key: Hashable, ops: Callable[[], None]) -> Recording:
        if key not in self._recordings:
            self._recordings[key] = self._backend.record(ops)
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def _time(self, stages: list[Stage]) -> list[tuple[str, float]]:
        recordings = [(name, self._backend.record(stage)) for name, stage in stages]
        seconds = []
        self._backend.fence()()
        for name, recording in recordings:
            start = time.perf_counter()
            recording()
            self._backend.fence()()
            seconds.append((name, time.perf_counter() - start))
        return seconds
