"""Runs an encoder's steps. It records each size of step once, and replays it."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from sluice.checkpoint import Checkpoint
from sluice.embedding.inputs import Input
from sluice.embedding.layers import Encoder, Places
from sluice.kernels.backend import Backend, Recording
from sluice.kernels.encoding import Pooling
from sluice.kernels.operands import Limits
from sluice.kernels.step import OUTPUT_FIELDS, ROW_FIELDS, SPAN_FIELDS, StepBuffers
from sluice.layers.batch import Batch, RecurrentState, Workspace
from sluice.layers.parameters import Parameters

MAX_RECORDINGS = 256


class EncoderRunner:
    """One thread at a time may use it. The host writes the step's tables in place."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, limits: Limits, on_load: Callable[[int], None]
    ) -> None:
        assert checkpoint.readout
        backend.reserve(limits)
        parameters, rows = Parameters(checkpoint, backend, limits.context, on_load), limits.rows
        self._model = Encoder(parameters, Pooling[checkpoint.readout.pooling.upper()])
        sizes = parameters.requirements.activation_bytes
        buffers = {name: torch.empty(rows * size, dtype=torch.uint8) for name, size in sizes.items()}
        hidden, nothing = torch.empty(rows, limits.hidden_size, dtype=torch.float32), torch.empty(0)
        self._space = Workspace(backend, hidden, buffers, {}, nothing, nothing, RecurrentState())
        shared = backend.allocate_shared
        self._rows, self._spans = shared(rows, ROW_FIELDS), shared(rows, SPAN_FIELDS)
        self._no_outputs, self._no_pages = shared(0, OUTPUT_FIELDS), shared(0)
        self._places = Places(shared(rows), shared(rows), shared(1))
        self._has_types = getattr(checkpoint.config, "token_types", 0) > 1
        self._layers = lru_cache(MAX_RECORDINGS)(self._record_layers)
        self._read_out = lru_cache(MAX_RECORDINGS)(self._record_read_out)

    def run(self, inputs: Sequence[Input]) -> np.ndarray:
        """Return a row for each input. Together they have at most `limits.rows` tokens."""
        self._layers(self._write(inputs))()
        recording, results = self._read_out(len(inputs))
        recording()
        return results.numpy().copy()

    def close(self) -> None:
        self._layers.cache_clear()
        self._read_out.cache_clear()
        self._space.ops.close()
        del self._model, self._space

    def _write(self, inputs: Sequence[Input]) -> int:
        counts = np.array([len(each.tokens) for each in inputs])
        firsts, numbers = counts.cumsum() - counts, np.arange(len(inputs)).repeat(counts)
        positions = np.arange(len(numbers)) - firsts[numbers]
        rows, spans = self._rows.numpy()[: len(numbers)], self._spans.numpy()
        rows[:, 0] = np.concatenate([each.tokens for each in inputs])
        rows[:, 1], rows[:, 3] = positions, numbers
        spans[: len(inputs), 0], spans[: len(inputs), 1], spans[len(inputs) :, 1] = firsts, counts, 0
        self._places.positions.numpy()[: len(rows)] = positions
        if self._has_types:
            seconds = np.array([each.second for each in inputs])
            self._places.types.numpy()[: len(rows)] = positions >= seconds[numbers]
        return len(rows)

    def _batch(self, rows: int) -> Batch:
        step = StepBuffers(self._rows[:rows], self._spans[:rows], self._no_outputs, self._no_pages)
        return Batch(self._space, step)

    def _record_layers(self, rows: int) -> Recording:
        return self._space.ops.record(lambda: self._model.run(self._batch(rows), self._places))

    def _record_read_out(self, count: int) -> tuple[Recording, Tensor]:
        batch, results = self._batch(len(self._rows)), list[Tensor]()
        recording = batch.ops.record(lambda: results.append(self._model.read_out(batch, count)))
        return recording, results[0]
