"""DFlash: a few Qwen3 layers that guess a whole block in one pass, attending to the target's hidden states.

DFlash 2 adds convolutions along the block, and a selector that scores each candidate after each other.
"""

import torch
from torch import Tensor

from sluice.kernels.drafting import MAX_CANDIDATES, Candidates, Roots
from sluice.layers.attention import AttentionBlock
from sluice.layers.batch import Batch
from sluice.layers.decoder import Decoder
from sluice.layers.mlp import MlpBlock
from sluice.layers.parameters import Parameters
from sluice.specs.blocks import Attention, Mlp
from sluice.specs.config import OUTPUT_NORM, DFlashConfig
from sluice.speculate.drafter import Drafter
from sluice.speculate.workspace import DraftWorkspace

TAP_UNIT = 16.0  # A residual stream can exceed float16's range, and the norm after `fc` undoes any scale.
BEFORE, AFTER = 0, 1


class DFlash(Drafter):
    guesses = absorbs = True

    def __init__(self, parameters: Parameters, target: Decoder) -> None:
        config = parameters.config
        settings, hidden = config.dflash, config.hidden_size
        assert settings is not None
        self.taps, self._settings, self._target = settings.taps, settings, target
        self._block = min(settings.block, config.shortest_window)
        self._fc = parameters.matmul("fc.weight")
        self._tapped = parameters.activation("taps", len(self.taps) * hidden)
        self._context_norm = parameters.norm("enc.output_norm.weight", config.norm_epsilon / TAP_UNIT**2)

        self._attention = [AttentionBlock(parameters, block, n) for n, block in config.numbered(Attention)]
        self._blocks: list[AttentionBlock | MlpBlock | _Filtered] = []
        for attention, (layer, mlp) in zip(self._attention, config.numbered(Mlp), strict=True):
            for name, block in (("attn", attention), ("ffn", MlpBlock(parameters, mlp, layer))):
                prefix = f"blk.{layer}.{name}"
                self._blocks.append(_Filtered(parameters, prefix, block) if settings.lags else block)
        self._keys_and_values = [matrix for attention in self._attention for matrix in attention.qkv[1:]]
        width = sum(matrix.rows for matrix in self._keys_and_values)
        parameters.note_matmul(width, hidden)
        self._projected = parameters.activation("qkv", width)

        self._head_norm = parameters.stream_norm(OUTPUT_NORM, settings.logit_scale)
        self._selector = _Selector(parameters, settings) if settings.selector_rank else None
        parameters.check_all_used()

    def tap(self, workspace: DraftWorkspace, number: int, hidden: Tensor, first_row: Tensor | None) -> None:
        tapped = workspace.own.view(self._tapped, len(workspace.own.hidden))
        column, scale = number * hidden.shape[1], self._target.config.residual_scale
        workspace.ops.drafting.place(hidden, tapped, column, scale=scale / TAP_UNIT, first_row=first_row)

    def absorb(self, workspace: DraftWorkspace, batch: Batch, sampled: Tensor | None) -> None:
        ops, projected = workspace.ops, batch.view(self._projected)
        ops.linear(batch.view(self._tapped), self._fc, batch.hidden)
        ops.linear(batch.hidden, self._keys_and_values, projected, norm=self._context_norm)
        for index, attention in enumerate(self._attention):
            column = index * projected.shape[1] // len(self._attention)
            ops.drafting.store_keys(projected, column, attention.spec, *batch.kv(attention.cache))

    def propose(self, workspace: DraftWorkspace, roots: Roots, size: int) -> Candidates:
        ops, settings, block = workspace.ops, self._settings, min(self._block, size)
        rows, guesses = (len(roots.step.spans) * count for count in (block, block - 1))
        count = self._selector.candidates if self._selector else MAX_CANDIDATES
        candidates = workspace.candidates(roots, block - 1, count, chain=False)
        batch = Batch(workspace.own, workspace.step(roots, ops.bucket(rows), guesses))
        ops.drafting.lay_chains(roots, candidates.tokens, batch.step, count=block, filler=settings.mask_token)
        ops.embed(
            self._target.embedding, batch.step, workspace.history, batch.hidden, settings.embedding_scale
        )
        for each in self._blocks:
            if isinstance(each, _Filtered):
                each(batch, block)
            else:
                ops.run_block(each, batch)
        picked, logits = workspace.picked[:guesses], workspace.logits[:guesses]
        ops.gather(batch.hidden, batch.step, picked)
        ops.linear(picked, (self._target.head,), logits, norm=self._head_norm)
        ops.drafting.rank(logits, roots, workspace.sampler, 0, settings.logit_cap, candidates)
        if self._selector:
            return self._selector.pair(workspace, roots, batch, picked, candidates)
        return candidates


class _Filtered:
    """A DFlash 2 block: attention or an MLP between two short convolutions that depend on the input."""

    def __init__(self, parameters: Parameters, prefix: str, inner: AttentionBlock | MlpBlock) -> None:
        self.inner, hidden = inner, parameters.config.hidden_size
        self.base = parameters.floats(f"{prefix}_conv_base")
        self.projection = parameters.matmul(f"{prefix}_conv_proj.weight")
        self.offsets = parameters.activation("offsets", self.projection[0].rows, torch.float32, drafting=True)
        self.unfiltered = parameters.activation("unfiltered", hidden, torch.float32, drafting=True)
        self.filtered = parameters.activation("filtered", hidden, drafting=True)

    def __call__(self, batch: Batch, block: int) -> None:
        """Record the ops for a step whose spans have `block` rows each."""
        ops, norm = batch.ops, self.inner.norm
        offsets, unfiltered, filtered = map(batch.view, (self.offsets, self.unfiltered, self.filtered))
        ops.linear(batch.hidden, self.projection, offsets, norm=norm)
        ops.drafting.place(batch.hidden, unfiltered, norm=norm)
        ops.drafting.convolve(unfiltered, self.base, offsets, BEFORE, block, filtered)
        self.inner.apply(batch, filtered, None, unfiltered)
        ops.drafting.convolve(unfiltered, self.base, offsets, AFTER, block, batch.hidden)


class _Selector:
    def __init__(self, parameters: Parameters, settings: DFlashConfig) -> None:
        rank, self.candidates = settings.selector_rank, min(settings.selector_candidates, MAX_CANDIDATES)
        self._norm = parameters.stream_norm(OUTPUT_NORM)
        self._projection = parameters.matmul("selector_hidden.weight")
        self._before, self._after = (
            parameters.matrix(f"selector_{name}.weight") for name in ("predecessor", "successor")
        )
        widths = {"hidden": 1, "anchors": 1, "before": self.candidates, "after": self.candidates}
        self._hidden, self._anchors, *self._codes = (
            parameters.activation(f"selector {name}", count * rank, torch.float32, drafting=True)
            for name, count in widths.items()
        )

    def pair(
        self, workspace: DraftWorkspace, roots: Roots, batch: Batch, picked: Tensor, candidates: Candidates
    ) -> Candidates:
        ops, tokens, paired = workspace.ops, candidates.tokens.view(-1), workspace.paired(candidates)
        hidden, anchors = workspace.own.view(self._hidden, len(picked)), batch.view(self._anchors)
        before, after = (
            workspace.own.view(codes, len(picked)).view(len(tokens), -1) for codes in self._codes
        )
        ops.linear(picked, self._projection, hidden, norm=self._norm)
        ops.embed(self._before, batch.step, workspace.history, anchors)
        ops.embed(self._before, workspace.counting(len(tokens)), tokens, before)
        ops.embed(self._after, workspace.counting(len(tokens)), tokens, after)
        ops.drafting.pair(candidates, hidden, anchors, before, after, roots, workspace.sampler, paired.scores)
        return paired
