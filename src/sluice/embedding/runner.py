"""Runs an encoder's steps. It records each size of step once, and replays it."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from sluice.checkpoint import Checkpoint
from sluice.embedding.inputs import Input
from sluice.embedding.layers import Encoder, Places
from sluice.kernels.backend import Backend, Ops, Recording
from sluice.kernels.encoding import Pooling
from sluice.kernels.operands import Limits
from sluice.kernels.step import OUTPUT_FIELDS, PADDING_ROW, ROW_FIELDS, SPAN_FIELDS, StepBuffers
from sluice.layers.batch import Batch, RecurrentState, Workspace
from sluice.layers.parameters import Parameters

MAX_RECORDINGS = 256
TABLE_FIELDS = (ROW_FIELDS, SPAN_FIELDS, 1, 1)  # A row also has a position and a token type.


class EncoderRunner:
    """One thread at a time may use it."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, limits: Limits, on_load: Callable[[int], None]
    ) -> None:
        assert checkpoint.readout
        backend.reserve(limits)
        parameters, rows = Parameters(checkpoint, backend, limits.context, on_load), limits.rows
        self._model = Encoder(parameters, Pooling[checkpoint.readout.pooling.upper()])
        empty, sizes = partial(torch.empty, device=backend.device), parameters.requirements.activation_bytes
        buffers = {name: empty(rows * size, dtype=torch.uint8) for name, size in sizes.items()}
        hidden, nothing = empty(rows, limits.hidden_size, dtype=torch.float32), empty(0)
        self._space = Workspace(backend, hidden, buffers, {}, nothing, nothing, RecurrentState())
        words = partial(torch.zeros, dtype=torch.int32, device=backend.device)
        self._flat, self._no_outputs = words(rows * sum(TABLE_FIELDS)), words(0, OUTPUT_FIELDS)
        self._rows, self._spans, positions, types = _tables(self._flat)
        self._places, self._no_pages = Places(positions[:, 0], types[:, 0], words(1)), words(0)
        self._has_types = getattr(checkpoint.config, "token_types", 0) > 1
        self._layers = lru_cache(MAX_RECORDINGS)(self._record_layers)
        self._read_out = lru_cache(MAX_RECORDINGS)(self._record_read_out)

    def start(self, inputs: Sequence[Input]) -> Callable[[], np.ndarray]:
        """Start a step of at most `limits.rows` tokens. The function returned waits for each input's row.

        Any thread may call that function, also after later steps have been started.
        """
        backend, count = self._space.ops, len(inputs)
        self._layers(self._write(inputs))()
        recording, results = self._read_out(backend.bucket(count))
        recording()
        if results.is_cpu:
            copied = results.numpy()[:count].copy()
            return lambda: copied
        pinned, wait = results[:count].to("cpu", non_blocking=True), backend.fence()

        def finish() -> np.ndarray:
            wait()
            return pinned.numpy()

        return finish

    def close(self) -> None:
        self._layers.cache_clear()
        self._read_out.cache_clear()
        backend = self._space.ops
        del self._model, self._space
        backend.close()

    def choose_kernels(self) -> None:
        """Have a card tune and compile all that any step can need."""
        backend, most = self._space.ops, len(self._rows)

        def step(rows: int) -> None:
            self._model.run(self._batch(rows), self._places)
            self._model.read_out(self._batch(rows), rows)

        backend.tune(partial(step, most))
        backend.find_repeats(partial(step, most))
        if backend.compiles_kernels:
            sizes = sorted(set(map(backend.bucket, range(1, most + 1))))
            steps: dict[Hashable, Ops] = {("encoder", rows): partial(step, rows) for rows in sizes}
            backend.preload({rows: partial(step, rows) for rows in (1, most)}, steps)

    def _write(self, inputs: Sequence[Input]) -> int:
        """Fill the tables, and return the padded rows. PyTorch keeps pinned memory until it is copied."""
        backend, flat = self._space.ops, self._flat
        if not flat.is_cpu:
            flat = torch.empty(len(flat), dtype=torch.int32, device="cpu", pin_memory=True)
            flat.numpy().fill(0)  # PyTorch would wake threads for this, which compete with the tokenizer.
        rows, spans, places, types = (each.numpy() for each in _tables(flat))
        counts = np.array([len(each.tokens) for each in inputs])
        firsts, numbers = counts.cumsum() - counts, np.arange(len(inputs)).repeat(counts)
        used, padded = len(numbers), backend.bucket(len(numbers))
        positions = np.arange(used) - firsts[numbers]
        rows[:used, 0] = np.concatenate([each.tokens for each in inputs])
        rows[:used, 1], rows[:used, 3], rows[used:padded] = positions, numbers, PADDING_ROW
        spans[: len(inputs), 0], spans[: len(inputs), 1], spans[len(inputs) :, 1] = firsts, counts, 0
        places[:used, 0] = positions
        if self._has_types:
            seconds = np.array([each.second for each in inputs])
            types[:used, 0] = positions >= seconds[numbers]
        if flat is not self._flat:
            self._flat.copy_(flat, non_blocking=True)
        return padded

    def _batch(self, rows: int) -> Batch:
        step = StepBuffers(self._rows[:rows], self._spans[:rows], self._no_outputs, self._no_pages)
        return Batch(self._space, step)

    def _record_layers(self, rows: int) -> Recording:
        return self._space.ops.record(lambda: self._model.run(self._batch(rows), self._places))

    def _record_read_out(self, count: int) -> tuple[Recording, Tensor]:
        batch, results = self._batch(len(self._rows)), list[Tensor]()
        recording = batch.ops.record(lambda: results.append(self._model.read_out(batch, count)))
        return recording, results[0]


def _tables(flat: Tensor) -> list[Tensor]:
    rows = len(flat) // sum(TABLE_FIELDS)
    return [table.view(rows, -1) for table in flat.split([rows * fields for fields in TABLE_FIELDS])]
