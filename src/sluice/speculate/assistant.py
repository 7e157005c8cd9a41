"""Drafts with an assistant, Gemma 4's MTP head, which reads the target's KV cache and has none of its own.

Every guess is made at the anchor's position, from the keys before it. So each pass is laid out as the row
before the anchor, whose keys are the last that it sees, and its queries turn by the next row of RoPE's table.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sluice.kernels.operands import Norm
from sluice.layers.attention import AttentionBlock
from sluice.layers.batch import Batch, Workspace
from sluice.layers.decoder import Decoder, build_layers, run_layers
from sluice.layers.parameters import Parameters
from sluice.specs.blocks import Attention
from sluice.specs.config import OUTPUT, OUTPUT_NORM
from sluice.speculate.chains import Chain
from sluice.speculate.workspace import DraftWorkspace


class Assistant(Chain):
    def __init__(self, parameters: Parameters, target: Decoder) -> None:
        self.carried, self._target = target.config.hidden_size, target
        for block in parameters.config.blocks(Attention):
            assert block.kv_source is not None
            source = target.layers[block.kv_source][0]
            assert isinstance(source, AttentionBlock)
            parameters.kv_caches[block.kv_source] = source.cache
            parameters.borrow_rotary(block.rope, source.spec.rotary[1:])
        # A window counts the anchor, which has no key yet.
        parameters.config = parameters.config.mapped(
            Attention, lambda block: replace(block, window=block.window and max(1, block.window - 1))
        )
        self._layers = build_layers(parameters)
        self._enter = parameters.matmul("nextn.pre_projection.weight")
        self._leave = parameters.matmul("nextn.post_projection.weight")
        self._norm, self._head = parameters.norm(OUTPUT_NORM), parameters.matrix(OUTPUT)
        self._states = parameters.activation("target states", self.carried, torch.float32, drafting=True)
        self._joined = parameters.activation("target inputs", 2 * self.carried, drafting=True)
        parameters.check_all_used()

    def _lag(self, depth: int) -> int:
        return depth + 1

    def _space(self, workspace: DraftWorkspace) -> Workspace:
        target = workspace.target
        return replace(workspace.own, caches=target.caches, window_tables=target.window_tables)

    def _predict(self, workspace: DraftWorkspace, batch: Batch, depth: int, logits: Tensor) -> None:
        ops, states, joined = workspace.ops, batch.view(self._states), batch.view(self._joined)
        norm: Norm | None = None
        if depth:
            ops.linear(batch.hidden, self._leave, states, norm=self._norm)
        else:
            ops.drafting.carry(workspace.carried, batch.step.outputs, states, to_slots=False)
            norm = self._target.norm
        ops.drafting.place(states, joined, self.carried, norm=norm)
        scale = self._target.config.embedding_scale
        ops.embed(self._target.embedding, batch.step, workspace.history, states, scale)
        ops.drafting.place(states, joined)
        ops.linear(joined, self._enter, batch.hidden)
        batch.begin()
        run_layers(self._layers, batch)
        ops.linear(batch.hidden, (self._head,), logits, norm=self._norm)
