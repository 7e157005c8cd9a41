"""Pixtral's tower, as Mistral Small 3, Ministral 3 and Devstral 2 have it."""

import math

from torch import Tensor
from torch.nn import functional

from sluice.quant import views
from sluice.util.rounding import ceil_div
from sluice.vision.blocks import Transformer, axial_turns, frequencies, linear_shapes, squares
from sluice.vision.stored import Maker, Stored
from sluice.vision.tower import MAX_SIDE, Decoder, Embedding
from sluice.vision.towers.gridded import MAX_MERGE, Gridded
from sluice.vision.weights import Loaded

EPSILON = 1e-5


class Pixtral(Gridded):
    marker = placeholder = "[IMG]"
    families = ("mistral", "ministral3", "llama")
    mean, deviation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    body: Transformer

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        stated = stored.stated
        stated.only("projector_hidden_act", "gelu")
        stated.only("vision_feature_layer", -1)
        self.merge = stated.integer("spatial_merge_size", 2, high=MAX_MERGE)
        self.longest = stored.processor.integer("longest_edge", 0, high=MAX_SIDE) or stated.integer(
            "image_size", high=MAX_SIDE
        )
        self.max_rows = ceil_div(self.longest, self.unit) ** 2
        self.max_patches = self.max_rows * self.merge**2
        self.theta, self.merger_epsilon = stated.number("rope_theta", 1e4), decoder.config.norm_epsilon
        uses_gelu = stated.flag("use_gelu", stored.maker is Maker.TRANSFORMERS)
        self.body = self._transformer(EPSILON, "gelu" if uses_gelu else "silu", gated=True)
        width, biased = self.body.width, "mm.1.bias" in self.weights
        self.shapes = self._patch_embedding(width, bias=False) | self.body.shapes()
        self.shapes |= dict.fromkeys(("v.pre_ln.weight", "mm.input_norm.weight"), (width,))
        self.shapes |= linear_shapes("mm.patch_merger", width, width * self.merge**2, bias=False)
        self.shapes |= linear_shapes("mm.1", self.hidden, width, bias=biased)
        self.shapes |= linear_shapes("mm.2", self.hidden, self.hidden, bias=biased)
        for name in self.shapes if stored.maker is Maker.LLAMA_CPP else ():
            if name.endswith(("attn_q.weight", "attn_k.weight")) and stored.shape(name) == self.shapes[name]:
                self.weights[name] = views.halves_first(self.weights[name], self.body.head_size)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        excess = max(1, height / self.longest, width / self.longest)
        rows, columns = (max(1, ceil_div(math.floor(side / excess), self.unit)) for side in (height, width))
        return rows, columns

    def text(self, rows: int, columns: int) -> str:
        return "[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]"

    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        grid = weights.norm("v.pre_ln", weights.linear("v.patch_embd", patches), EPSILON)
        turning = frequencies(self.theta, self.body.head_size // 2)
        turns = axial_turns(grid, turning[::2], turning[1::2])
        yield from self.body.run(weights, grid.view(-1, self.body.width), turns)
        groups = squares(weights.norm("mm.input_norm", grid, self.merger_epsilon), self.merge)
        x = weights.linear("mm.patch_merger", groups.mT.flatten(2).flatten(0, 1))
        return weights.linear("mm.2", functional.gelu(weights.linear("mm.1", x)))[None]
