"""Prefills a window of tokens layer by layer: each layer runs over all the chunks before the next starts.

So one layer's KV cache and recurrent state are enough, and an offloaded layer is fetched once per window.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sluice.compress import sparse_attention
from sluice.compress.heads import Heads, cached_keys
from sluice.compress.relevance import attention_logits, raise_peaks
from sluice.compress.sparse_attention import BLOCK_PAGES, BLOCK_TOKENS, choose_pages
from sluice.compress.truncated import Stage, TruncatedModel
from sluice.kernels.backend import Backend, Recording
from sluice.kernels.cache import Cache
from sluice.kernels.operands import Matrix
from sluice.kernels.step import (
    PADDING,
    PADDING_ROW,
    PAGE_TOKENS,
    ROW_FIELDS,
    SPAN_FIELDS,
    UNUSED_OUTPUT,
    UNUSED_SPAN,
    StepBuffers,
)
from sluice.layers.batch import Batch, Run, Workspace
from sluice.layers.decoder import run_layers
from sluice.util.arena import Arena
from sluice.util.rounding import round_up

WHOLE, BY_BLOCK = KINDS = range(2)  # the kinds of step: one span per chunk, or one per block of the chunk
TAIL_ROWS = 1024  # A window's last chunk is padded to a multiple of this many rows, or to a whole chunk.


def table_words(rows: int) -> int:
    """Return the int32 words in a chunk's step table, which holds its rows and then its spans."""
    return rows * ROW_FIELDS + rows // BLOCK_TOKENS * SPAN_FIELDS


class Window:
    """A window's chunks and step tables. Token t has KV entry t, and only the last chunk may be short."""

    def __init__(
        self, tokens: np.ndarray, queries: Sequence[int], budget: int | None, rows: int, list_pages: int
    ) -> None:
        """A whole chunk has `rows` tokens, and each block's page list can hold `list_pages` pages."""
        self.length, self.queries, self.budget = len(tokens), np.sort(np.asarray(queries)), budget or 0
        self.chunks = [range(at, min(at + rows, self.length)) for at in range(0, self.length, rows)]
        self.sparse = sparse_attention.sparse_blocks(budget, int(self.queries[0]))
        self.rules = sparse_attention.page_rules(self.sparse.stop if self.sparse else 0, self.budget)
        self._rows, self._tokens, self._list_pages = rows, tokens, list_pages
        self.tables = np.array([[self._table(kind, chunk) for chunk in self.chunks] for kind in KINDS])

    def sparse_in(self, chunk: range) -> range:
        first, end = chunk.start // BLOCK_TOKENS, chunk.stop // BLOCK_TOKENS
        return range(max(first, self.sparse.start), min(end, self.sparse.stop))

    def queries_in(self, chunk: range) -> slice:
        return slice(*np.searchsorted(self.queries, [chunk.start, chunk.stop]).tolist())

    def _table(self, kind: int, chunk: range) -> np.ndarray:
        """Build a chunk's step table. A sparse chunk stores its keys first, so its spans can have any order.

        They are reversed, because the question's spans have the most keys and would idle a card if run last.
        """
        table = np.empty(table_words(self._rows), np.int32)
        rows, spans = np.split(table, [self._rows * ROW_FIELDS])
        rows, spans = rows.reshape(-1, ROW_FIELDS), spans.reshape(-1, SPAN_FIELDS)
        rows[:], spans[:] = PADDING_ROW, UNUSED_SPAN
        own = rows[: len(chunk)]
        own[:, 0], own[:, 3] = self._tokens[chunk.start : chunk.stop], 0
        own[:, 1] = own[:, 2] = np.arange(chunk.start, chunk.stop)
        if kind == WHOLE:
            spans[0] = 0, len(chunk), chunk.start, 0, 0 if chunk.start else PADDING, 0
            return table
        firsts = range(0, len(chunk), BLOCK_TOKENS)
        for index, first in enumerate(firsts[::-1] if self.sparse_in(chunk) else firsts):
            block, position = own[first : first + BLOCK_TOKENS], chunk.start + first
            past = self.budget * PAGE_TOKENS if position // BLOCK_TOKENS in self.sparse else position
            spans[index, :4] = first, len(block), past, first // BLOCK_TOKENS * self._list_pages
            block[:, 3] = index
        return table


class LayerwisePrefill:
    def __init__(
        self,
        backend: Backend,
        truncated: TruncatedModel,
        embedding: Matrix,
        offloaded: Sequence[Tensor],
        memory: dict[str, Tensor],
        buffer_bytes: dict[str, int],
    ) -> None:
        """`offloaded` has each layer's bytes for the staging buffer, or is empty if layers are resident."""
        self._backend, self._truncated, self._offloaded = backend, truncated, offloaded
        self._embed = partial(
            _embed, embedding, truncated.config.embedding_scale / truncated.config.residual_scale
        )
        self._memory, work = memory, Arena(memory["work"])
        buffers = {name: work.take(size, dtype=torch.uint8) for name, size in buffer_bytes.items()}
        self._spare = work.free
        group, states = truncated.heads.block.cache.group, memory["states"]
        cache = Cache(group.shape, memory["cache"])
        self._space = Workspace(
            backend,
            memory["hidden"],
            buffers,
            {group: cache},
            states,
            states[:0],
            truncated.requirements.state,
        )
        self._keys = cached_keys(cache)
        self._steps: dict[tuple[int, int], Batch] = {}
        self._recordings: dict[tuple[int, Sequence[Run]], Recording] = {}
        memory["all pages"].copy_(torch.arange(len(memory["all pages"])))
        memory["outputs"].copy_(torch.tensor(UNUSED_OUTPUT))

    def slices(self, window: Window, deliver: Callable[[Tensor], None]) -> Iterator[None]:
        """Run the window, and yield the device to others after each layer, or each chunk on the CPU."""
        self._upload(window)
        peaks = torch.zeros(len(window.queries), window.length, device=self._backend.device)
        for number, stage in enumerate(self._truncated.stages):
            if self._offloaded:
                staging = self._memory["staging"][: stage.weight_bytes]
                staging.copy_(self._offloaded[number], non_blocking=True)
            for index in range(len(window.chunks)):
                self._run_chunk(stage, window, index, embeds=number == 0)
                if not self._backend.asynchronous:
                    yield
            if stage.heads and stage.scores:
                self._compare(stage.heads, window, peaks)
            yield
        deliver(peaks)

    def _upload(self, window: Window) -> None:
        memory, queries = self._memory, window.queries
        after = np.arange(queries[0], window.length) > queries[:, None]
        tables = {
            "tables": window.tables,
            "rules": window.rules,
            "query places": queries % len(memory["hidden"]),
            "after queries": after,
        }
        for name, table in tables.items():
            memory[name][tuple(map(slice, table.shape))].copy_(torch.from_numpy(table))

    def _run_chunk(self, stage: Stage, window: Window, index: int, *, embeds: bool) -> None:
        memory, heads, chunk = self._memory, stage.heads, window.chunks[index]
        kind = BY_BLOCK if heads and not heads.windowed else WHOLE
        batch = self._batch(kind, min(round_up(len(chunk), TAIL_ROWS), len(memory["hidden"])))
        kept, hidden = memory["stream"][chunk.start : chunk.stop], memory["hidden"][: len(chunk)]
        memory["table"].copy_(memory["tables"][kind, index])
        if embeds:
            self._replay(batch, self._embed)
        else:
            hidden.copy_(kept)
        if heads:
            self._replay(batch, heads.block.project)
            if not stage.blocks or (kind == BY_BLOCK and window.sparse_in(chunk)):
                heads.store_keys(batch, chunk, self._spare, self._replay)
            asked = window.queries_in(chunk)
            if stage.scores and asked.start < asked.stop:
                places, out = memory["query places"][asked], memory["query rows"][asked]
                torch.index_select(batch.view(heads.projected), 0, places, out=out)
        if stage.blocks:
            if heads and kind == BY_BLOCK:
                self._list_pages(heads, batch, window, chunk)
            self._replay(batch, *stage.blocks)
            kept.copy_(hidden)

    def _list_pages(self, heads: Heads, batch: Batch, window: Window, chunk: range) -> None:
        memory = self._memory
        lists = memory["page lists"].copy_(memory["all pages"])
        if not (sparse := window.sparse_in(chunk)):
            return
        first, pages = sparse.start * BLOCK_TOKENS, sparse.stop * BLOCK_PAGES
        new = slice(0 if sparse.start == window.sparse.start else first // PAGE_TOKENS, pages)
        torch.mean(self._keys[:, new], 2, dtype=torch.float32, out=memory["means"][:, new])
        row = first - chunk.start
        choose_pages(
            heads,
            batch.view(heads.projected).narrow(0, row, len(sparse) * BLOCK_TOKENS),
            first,
            memory["means"][:, :pages],
            memory["rules"][:, sparse.start : sparse.stop, :pages],
            lists.narrow(1, row // BLOCK_TOKENS, len(sparse))[..., : window.budget + BLOCK_PAGES],
            Arena(self._spare),
        )

    def _compare(self, heads: Heads, window: Window, peaks: Tensor) -> None:
        memory, count, first = self._memory, len(window.queries), int(window.queries[0])
        rows, after = memory["query rows"][:count], memory["after queries"][:count, : window.length - first]
        magnitude, work = self._truncated.rope_magnitude, Arena(memory["work"])
        for logits in attention_logits(heads, rows, self._keys, window.length, magnitude, work):
            logits[..., first:].masked_fill_(after, -torch.inf)
            raise_peaks(peaks, logits)

    def _batch(self, kind: int, rows: int) -> Batch:
        if (kind, rows) not in self._steps:
            memory = self._memory
            table, spans = memory["table"].tensor_split([len(memory["hidden"]) * ROW_FIELDS])
            lists = memory["page lists"]
            step = StepBuffers(
                table.view(-1, ROW_FIELDS)[:rows],
                spans.view(-1, SPAN_FIELDS)[: rows // BLOCK_TOKENS if kind == BY_BLOCK else 1],
                memory["outputs"],
                lists.view(-1) if kind == BY_BLOCK else memory["all pages"],
                head_stride=lists.stride(0) if kind == BY_BLOCK else 0,
            )
            self._steps[kind, rows] = Batch(self._space, step)
        return self._steps[kind, rows]

    def _replay(self, batch: Batch, *blocks: Run) -> None:
        key = len(batch.step.rows), blocks
        if key not in self._recordings:
            self._recordings[key] = self._backend.record(partial(run_layers, [blocks], batch))
        self._recordings[key]()


def _embed(table: Matrix, scale: float, batch: Batch) -> None:
    batch.ops.embed(table, batch.step, batch.step.pages, batch.hidden, scale)  # No token refers to a slot.
