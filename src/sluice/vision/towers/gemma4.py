"""Gemma 4's towers, which scale every image to fill a budget of tokens. That of 12B has no layers."""

import math

from torch import Tensor

from sluice.specs.blocks import PerLayerInput
from sluice.vision.blocks import Transformer, axial_turns, frequencies, norm_shapes, pooled
from sluice.vision.stored import Maker, Stored
from sluice.vision.tower import CHANNELS, PATCHES, POSITIONS, Decoder, Embedding
from sluice.vision.towers.gridded import MAX_MERGE, MAX_ROWS, Gridded
from sluice.vision.weights import Loaded

PROJECTION = "mm.input_projection"
STANDARDS = ("v.std_bias", "v.std_scale")
LAYER_NORM_EPSILON = 1e-5
USUAL_BUDGET = 280  # No GGUF states this.


class _Budgeted(Gridded):
    marker = placeholder = "<|image|>"
    families = ("gemma4_text", "gemma4_unified_text")
    mean, deviation = (0, 0, 0), (1, 1, 1)

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        self.merge = stored.stated.integer("pooling_kernel_size", 3, high=MAX_MERGE)
        self.max_rows = stored.processor.integer("max_soft_tokens", USUAL_BUDGET, high=MAX_ROWS)
        self.epsilon = stored.stated.number("layer_norm_eps", 1e-6)
        # A GGUF does not say. The causal sizes, E2B and E4B, are those with per-layer embeddings.
        two_way = not decoder.config.first(PerLayerInput)
        if "use_bidirectional_attention" in decoder.stated.values:
            two_way = decoder.stated.get("use_bidirectional_attention") == "vision"
        self.two_way = "sliding" if two_way else None

    def grid(self, width: int, height: int) -> tuple[int, int]:
        growth = math.sqrt(self.max_rows * self.unit**2 / (height * width))
        rows, columns = (math.floor(growth * side / self.unit) for side in (height, width))
        if rows and columns:
            return rows, columns
        length = min(max(width, height) // min(width, height), self.max_rows)
        return (1, length) if width > height else (length, 1)

    def text(self, rows: int, columns: int) -> str:
        return f"<|image>{self.placeholder * (rows * columns)}<image|>"

    def _colours_first(self, *names: str) -> None:
        """transformers keeps each pixel's three colours together."""
        for name in names if self.stored.maker is Maker.TRANSFORMERS else ():
            if (shape := self.stored.shape(name))[-1] % CHANNELS == 0:
                self._change(name, lambda x: x.unflatten(-1, (-1, CHANNELS)).mT, shape)

    def _list_ends(self, width: int) -> None:
        """List the tables of columns and rows, which must cover the thinnest image, and the projection."""
        positions = max(math.prod(self.stored.shape(POSITIONS)) // (2 * width), self.max_rows * self.merge)
        self.shapes |= {POSITIONS: (2, positions, width), f"{PROJECTION}.weight": (self.hidden, width)}

    def _placed(self, weights: Loaded, grid: Tensor) -> Tensor:
        columns, rows = weights.tensors[POSITIONS]
        return grid.add_(columns[: grid.shape[1]]).add_(rows[: len(grid), None])

    def _projected(self, weights: Loaded, x: Tensor) -> Tensor:
        return weights.linear(PROJECTION, weights.norm("", x, self.epsilon))[None]


class Gemma4(_Budgeted):
    body: Transformer

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        stated, self.max_patches = stored.stated, self.max_rows * self.merge**2
        clamped = stated.flag("use_clipped_linears", "v.blk.0.attn_q.input_min" in self.weights)
        if clamped:
            self.weights.pop("v.clamp_data", None)  # Ollama's files repeat the bounds here.
        self.theta = stated.number("rope_theta", 100)
        self.body = self._transformer(self.epsilon, gated=True, sandwich=True, clamped=clamped)
        self._colours_first(PATCHES)
        self.shapes = self._patch_embedding(self.body.width, bias=False) | self.body.shapes()
        if stated.flag("standardize", STANDARDS[0] in self.weights):
            self.shapes |= dict.fromkeys(STANDARDS, (self.body.width,))
        self._list_ends(self.body.width)

    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        grid = self._placed(weights, weights.linear("v.patch_embd", patches.mul_(2).sub_(1)))
        turning = frequencies(self.theta, self.body.head_size // 4)
        turns = axial_turns(grid, turning, turning, apart=True)
        yield from self.body.run(weights, grid.view(-1, self.body.width), turns)
        x = pooled(grid, self.merge) * self.body.width**0.5
        if STANDARDS[0] in self.shapes:
            bias, scale = (weights.tensors[name] for name in STANDARDS)
            x = (x - bias) * scale
        return self._projected(weights, x)


class Gemma4Unified(_Budgeted):
    """Each embedding comes of one large patch."""

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        self.patch, self.merge, self.max_patches = self.unit, 1, self.max_rows
        width = stored.shape("v.patch_embd.bias")[0]
        self._colours_first(PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias")
        if stored.maker is Maker.TRANSFORMERS and len(shape := stored.shape(POSITIONS)) == 3:
            self._change(POSITIONS, lambda x: x.transpose(0, 1), (shape[1], shape[0], shape[2]))
        self.shapes = self._patch_embedding(width, bias=True)
        for number, size in enumerate((CHANNELS * self.patch**2, width, width), 1):
            self.shapes |= norm_shapes(f"v.patch_norm.{number}", size, bias=True)
        self._list_ends(width)

    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        grid = weights.linear("v.patch_embd", weights.norm("v.patch_norm.1", patches, LAYER_NORM_EPSILON))
        yield
        grid = self._placed(weights, weights.norm("v.patch_norm.2", grid, LAYER_NORM_EPSILON))
        return self._projected(
            weights, weights.norm("v.patch_norm.3", grid.flatten(0, 1), LAYER_NORM_EPSILON)
        )
