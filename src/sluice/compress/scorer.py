"""Loads and runs the scorer, the model that says how much a question attends to each token of a window."""

import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from sluice.checkpoint import Checkpoint
from sluice.compress import relevance
from sluice.compress.cpu_offload import CpuOffload
from sluice.compress.layerwise_prefill import LayerwisePrefill, Window
from sluice.compress.sizes import ScorerDryRun, ScorerSizes
from sluice.compress.sparse_attention import DEFAULT_BUDGET
from sluice.compress.truncated import TruncatedModel
from sluice.errors import InputError, ModelError
from sluice.kernels.backend import Backend
from sluice.kernels.step import PAGE_TOKENS
from sluice.text import load_text
from sluice.util.torch_threads import torch_threads

Run = Callable[[Callable[[], None]], object]  # It runs a slice of work on the thread that owns the device.


class Scorer:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, sizes: ScorerSizes, on_load: Callable[[int], None]
    ) -> None:
        """`backend` must be unused. The scorer owns it, and closes it."""
        self.name, self.window = checkpoint.name, sizes.window
        self.block_budget: int | None = DEFAULT_BUDGET  # earlier pages that a block sees, or None for all
        self._backend, self._rows, self._vocabulary = backend, sizes.rows, checkpoint.config.vocabulary
        self._turn = threading.Lock()
        self._prefill: LayerwisePrefill | None = None
        self._slices: Iterator[None] = iter(())
        try:
            self.tokenizer, self.template = load_text(checkpoint)
            dry_run = ScorerDryRun(checkpoint, backend)
            self._list_pages = dry_run.layout(sizes).positions // PAGE_TOKENS
            self._prefill = _load(checkpoint, backend, dry_run, sizes, on_load)
            if backend.device.type == "cuda":
                self._warm_up()
        except BaseException:
            self.close()
            raise

    def score(self, tokens: Sequence[int], queries: Sequence[int], run: Run) -> np.ndarray:
        """Return the attention weights `[queries, tokens]`, in order of position. Threads take turns.

        `queries` are positions near the end.
        """
        ids = np.asarray(tokens, np.int64)
        if not 0 < len(ids) <= self.window or not 0 <= ids.min() <= ids.max() < self._vocabulary:
            raise InputError(f"a window needs 1 to {self.window:,} tokens of {self.name}'s vocabulary")
        if not 0 < len(queries) <= relevance.MAX_QUERIES or not 0 <= min(queries) <= max(queries) < len(ids):
            raise InputError(f"a window needs 1 to {relevance.MAX_QUERIES} of its positions as queries")
        window = Window(ids, queries, self.block_budget, self._rows, self._list_pages)
        results: list[np.ndarray] = []

        def deliver(scores: Tensor) -> None:
            results.append(scores.cpu().numpy())

        def begin() -> None:
            self._slices = self._loaded_prefill.slices(window, deliver)

        with self._turn:
            run(begin)
            while not results:
                run(self._advance)
        if not np.isfinite(results[0]).all():
            raise ModelError(
                f"{self.name} gave scores that are not numbers; use another model for --compress"
            )
        return results[0]

    def close(self) -> None:
        """Unload the scorer. Do not call this during a slice. A window under way fails at its next slice."""
        self._prefill, self._slices = None, iter(())
        self._backend.close()

    @property
    def _loaded_prefill(self) -> LayerwisePrefill:
        if self._prefill is None:
            raise InputError(f"{self.name} has been unloaded; load it again")
        return self._prefill

    def _advance(self) -> None:
        _ = self._loaded_prefill
        # After an op, PyTorch's other threads would spin on the cores that the kernels' threads need.
        with torch_threads(None if self._backend.asynchronous else 1):
            next(self._slices, None)

    def _warm_up(self) -> None:
        """Compile and load every kernel, with a whole chunk and some sparse blocks."""
        length = min(self.window, max(self._rows, 2 * DEFAULT_BUDGET * PAGE_TOKENS))
        self.score([0] * length, [length - 1], lambda work: work())


def _load(
    checkpoint: Checkpoint,
    backend: Backend,
    dry_run: ScorerDryRun,
    sizes: ScorerSizes,
    on_load: Callable[[int], None],
) -> LayerwisePrefill:
    limits, layout = dry_run.limits(sizes), dry_run.layout(sizes)
    offload = CpuOffload(backend, limits, on_load)
    if dry_run.on_card:
        embedding = offload.embedding(dry_run.truncated)
        if sizes.offloaded:
            offload.offload_layers(dry_run.truncated)
        backend.reserve(limits)
    else:
        backend.reserve(limits)
        embedding = backend.load_matrix(dry_run.truncated.embedding)
        on_load(backend.matrix_bytes(dry_run.truncated.embedding))
    memory = layout.allocate(backend.device)
    offloaded = offload.in_staging_buffer(memory["staging"]) if offload.layers else None
    truncated = TruncatedModel(checkpoint, backend, layout.positions, on_load, offloaded)
    return LayerwisePrefill(backend, truncated, embedding, offload.layers, memory, layout.buffer_bytes)
