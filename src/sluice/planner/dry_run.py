"""Finds the memory that a model and its draft require without reading a weight, and later allocates it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sluice.cache.storage import Ram, Storage
from sluice.checkpoint import Checkpoint
from sluice.errors import InputError
from sluice.kernels.backend import Backend
from sluice.kernels.cache import Cache, CacheShape, KvFormat, Overflow
from sluice.kernels.operands import Limits
from sluice.kernels.sparse import GROUP_NEURONS
from sluice.kernels.step import ROW_FIELDS, SPAN_FIELDS
from sluice.layers.batch import CacheGroup, Workspace
from sluice.layers.decoder import Decoder
from sluice.layers.parameters import FLOAT_BYTES, Parameters, Requirements
from sluice.layers.sparse_shapes import Sparsity
from sluice.lora.adapters import Adapter
from sluice.lora.updates import load_updates
from sluice.specs.blocks import Mlp
from sluice.specs.config import ModelConfig, block_limits
from sluice.speculate.choice import SELF, Draft
from sluice.speculate.workspace import DraftWorkspaceSizes

TABLE_WORDS = ROW_FIELDS + SPAN_FIELDS


@dataclass(frozen=True)
class CacheSizes:
    """Counts of KV pages and of slots of recurrent state."""

    pages: int
    slots: int
    staged: int = 0  # the most pages of a running sequence that may be in RAM
    ram_pages: int = 0
    ram_slots: int = 0
    window_pages: tuple[int, ...] = ()  # on the device, for each sliding window
    ram_window_pages: int = 0  # for every sliding window


class Allocation(NamedTuple):
    spaces: list[Workspace]  # the target's workspace, and the draft's if it has weights
    pages: list[Storage]  # the pages of full attention, and then those of each sliding window
    states: Storage


class DryRun:
    def __init__(
        self,
        checkpoint: Checkpoint,
        draft: Draft | None,
        backend: Backend,
        context: int,
        kv_format: KvFormat,
        kept_neurons: int | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self._backend, self.context, self.speculates = backend, context, draft is not None
        self.draft_name = draft.description if draft else None
        self._sparsity = Sparsity(kept_neurons) if kept_neurons else None
        if self._sparsity:
            require_dense_blocks(checkpoint)
        recycled = range(1, context)  # A longer window passes no page, and is better off as full attention.
        parameters = Parameters(checkpoint, backend, context, sparsity=self._sparsity, recycled=recycled)
        model = Decoder(parameters)
        for adapter in adapters:
            load_updates(parameters, adapter)
        self.target, self.draft, self._carried = parameters.requirements, Requirements(), 0
        self._configs = [checkpoint.config]
        self._drafts_itself = draft is not None and draft.choice.kind == SELF
        if draft and draft.checkpoint:
            parameters = Parameters(draft.checkpoint, backend, context)
            self._carried = draft.build(parameters, model).carried
            self.draft = parameters.requirements
            self._configs.append(draft.checkpoint.config)
        self._kv_format = kv_format
        groups = [each for requirements, _ in self._models for each in requirements.cache_layers.items()]
        self.page_bytes, *self.window_page_bytes = (
            sum(layers * self._shape(group).page_bytes for group, layers in groups if group.window == window)
            for window in range(1 + len(self.target.windows))
        )
        self.layer_page_bytes = max((self._shape(g).page_bytes for g, _ in groups if not g.window), default=0)
        self.state_bytes = self.target.state_bytes + self.draft.state_bytes
        ours, theirs = self.target.activation_bytes, self.draft.activation_bytes
        self._row_bytes = {name: max(ours.get(name, 0), theirs.get(name, 0)) for name in ours | theirs}

    @property
    def all_page_bytes(self) -> int:
        """The size of one page's tokens in all layers, sliding or not."""
        return self.page_bytes + sum(self.window_page_bytes)

    @property
    def table_bytes(self) -> int:
        return self.target.table_bytes + self.draft.table_bytes

    def with_context(self, context: int) -> "DryRun":
        """Return the same dry run for another context, without building the model again."""
        other, added = copy.copy(self), context - self.context
        other.context = context
        other.target, other.draft = (
            replace(requirements, float_bytes=requirements.float_bytes + added * requirements.position_bytes)
            for requirements in (self.target, self.draft)
        )
        return other

    @property
    def skipped_bytes(self) -> int:
        """The weight bytes that sparsity skips for each decoded token."""
        skipped = GROUP_NEURONS - self._sparsity.kept if self._sparsity else 0
        return self.target.neuron_bytes * skipped // GROUP_NEURONS

    def limits(self, rows: int, outputs: int) -> Limits:
        dense_widths = [block.width for block in self._configs[0].blocks(Mlp)]
        return Limits(
            rows=rows,
            outputs=outputs,
            context=self.context,
            width=max(self.target.widest, self.draft.widest),
            matrix_elements=max(self.target.largest_matmul, self.draft.largest_matmul),
            weight_bytes=self.target.matrix_bytes + self.draft.matrix_bytes,
            sparse_width=max(dense_widths) if self._sparsity else 0,
            vocabulary=max(config.vocabulary for config in self._configs),
            hidden_size=max(config.hidden_size for config in self._configs),
            windows=len(self.target.windows),
            **block_limits(self._configs),
        )

    def workspace(self, tree_rows: int, max_batch: int) -> DraftWorkspaceSizes:
        return DraftWorkspaceSizes(tree_rows, max_batch, self.context, self._carried)

    def activation_bytes(self, rows: int) -> int:
        streams = sum(config.hidden_size for config in self._configs)
        words = streams + len(self.target.windows) * TABLE_WORDS
        return rows * (words * FLOAT_BYTES + sum(self._row_bytes.values()))

    def speculation_bytes(self, workspace: DraftWorkspaceSizes) -> int:
        """Return the memory that only speculative steps use."""
        row_bytes = sum(self.draft.drafting_bytes.values())
        for requirements, _ in self._models:
            row_bytes += requirements.recurrent_layers * self._trace_floats(requirements) * FLOAT_BYTES
        spare = (self.target if self._drafts_itself else self.draft).state_bytes
        return workspace.total_bytes + workspace.rows * row_bytes + workspace.trees * spare

    def allocate(self, rows: int, sizes: CacheSizes, workspace: DraftWorkspaceSizes) -> Allocation:
        backend, empty = self._backend, partial(torch.empty, device=self._backend.device)
        lengths = {name: rows * size for name, size in self._row_bytes.items()}
        lengths |= {name: workspace.rows * size for name, size in self.draft.drafting_bytes.items()}
        buffers: dict[str, Tensor] = {name: empty(size, dtype=torch.uint8) for name, size in lengths.items()}
        caches, pages = self._allocate_caches(sizes)
        spaces = []
        for (requirements, config), cache in zip(self._models, caches, strict=True):
            spare = workspace.trees if requirements is self.draft or self._drafts_itself else 0
            layers, state = requirements.recurrent_layers, requirements.state
            hidden = empty(rows, config.hidden_size, dtype=torch.float32)
            states = backend.allocate_states(layers, sizes.slots + spare, state.floats)
            traces = empty(layers, workspace.rows, self._trace_floats(requirements), dtype=torch.float32)
            tables = [empty(2, rows, ROW_FIELDS, dtype=torch.int32) for _ in requirements.windows]
            spaces.append(Workspace(backend, hidden, buffers, cache, states, traces, state, tables))
        slots = [space.states for space in spaces if len(space.states)]
        in_ram = Ram(sizes.ram_slots, backend.allocate_pinned)
        return Allocation(spaces, pages, Storage(slots, sizes.slots, in_ram))

    def _allocate_caches(self, sizes: CacheSizes) -> tuple[list[dict[CacheGroup, Cache]], list[Storage]]:
        backend, counts = self._backend, (sizes.pages, *sizes.window_pages)
        caches = [
            {
                group: backend.allocate_cache(layers, counts[group.window], self._shape(group))
                for group, layers in requirements.cache_layers.items()
            }
            for requirements, _ in self._models
        ]
        storages = [
            Storage(
                [own[group].data for own in caches for group in own if group.window == window],
                count,
                Ram(sizes.ram_window_pages if window else sizes.ram_pages, backend.allocate_pinned),
            )
            for window, count in enumerate(counts)
        ]
        if sizes.staged:
            staging = torch.empty(
                sizes.staged * self.layer_page_bytes, dtype=torch.uint8, device=backend.device
            )
            full = [(own, group) for own in caches for group in own if not group.window]
            for (own, group), in_ram in zip(full, storages[0].in_ram(), strict=True):
                shape = own[group].shape
                pages = staging[: sizes.staged * shape.page_bytes].view(sizes.staged, *shape.page)
                own[group] = replace(own[group], overflow=Overflow(in_ram, pages))
        return caches, storages

    def _shape(self, group: CacheGroup) -> CacheShape:
        return group.shape._replace(format=self._kv_format)

    @property
    def _models(self) -> list[tuple[Requirements, ModelConfig]]:
        return list(zip((self.target, self.draft), self._configs, strict=False))

    def _trace_floats(self, requirements: Requirements) -> int:
        return requirements.state.trace_floats if self.speculates else 0


def require_dense_blocks(checkpoint: Checkpoint) -> None:
    if not checkpoint.config.first(Mlp):
        raise InputError(
            f"{checkpoint.name} has routed experts in every layer, and sparsity skips the neurons of dense "
            "feed-forward blocks; leave out --sparsity"
        )
    if not all(block.is_plain for block in checkpoint.config.blocks(Mlp)):
        raise InputError(
            f"{checkpoint.name} has GeGLU or squared ReLU, or norms the output of its feed-forward blocks, "
            "and sparsity skips the neurons of plain SwiGLU blocks; leave out --sparsity"
        )
