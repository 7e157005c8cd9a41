"""SmolVLM and Gemma 3. Both use SigLIP, which sees a square of one size and has learned positions."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from sluice.util.rounding import ceil_div
from sluice.vision.blocks import Transformer, joined, linear_shapes, norm_shapes, pooled
from sluice.vision.stored import Maker, Stored
from sluice.vision.tower import BILINEAR, LANCZOS, MAX_SIDE, POSITIONS, Decoder, Embedding, Layout, Tower
from sluice.vision.weights import Loaded

if TYPE_CHECKING:
    from PIL.Image import Image


class Siglip(Tower):
    body: Transformer

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        self.side = stored.stated.integer("image_size", low=self.patch, high=MAX_SIDE)
        self.across = self.side // self.patch
        self.max_patches = self.across**2
        self.body = self._transformer(stored.stated.number("layer_norm_eps", 1e-6))
        width = self.body.width
        self.shapes = self._patch_embedding(width, bias=True) | {POSITIONS: (self.max_patches, width)}
        self.shapes |= self.body.shapes() | norm_shapes("v.post_ln", width, bias=True)

    def _merge_size(self, default: int) -> int:
        """Return the side of the square of patches that becomes one embedding."""
        size = self.stored.stated.integer("scale_factor", default)
        if self.across % size:
            raise self.stored.stated.invalid("scale_factor", f"a divisor of {self.across}")
        return size

    def _states(self, weights: Loaded, patches: Tensor) -> Embedding:
        x = weights.linear("v.patch_embd", patches.flatten(0, 1)) + weights.tensors[POSITIONS]
        yield from self.body.run(weights, x)
        return weights.norm("v.post_ln", x, self.body.epsilon).view(self.across, self.across, -1)


class SmolVlm(Siglip):
    """It sees a large copy of the image in tiles, and then an overview."""

    marker = placeholder = "<image>"
    resampling = LANCZOS
    families = ("llama",)
    AROUND, OVERVIEW = "<fake_token_around_image>", "<global-img>"

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        stored.processor.only("max_image_size", {"longest_edge": self.side})
        self.splits = stored.processor.flag("do_image_splitting", True)
        self.longest = stored.processor.integer("longest_edge", 4 * self.side, high=MAX_SIDE)
        self.merge = self._merge_size(2)
        self.max_rows = self.layout(1, 1).rows
        self.shapes |= linear_shapes("mm.model.fc", self.hidden, self.body.width * self.merge**2, bias=False)

    def _sizes(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the size with the stated longest side, and then the columns and rows of tiles."""

        def shorter(longer: int, width: int, height: int) -> int:
            return int(longer / (width / height)) if width >= height else int(longer * (width / height))

        short = shorter(self.longest, width, height)
        short = max(1, short + short % 2)
        width, height = (self.longest, short) if width >= height else (short, self.longest)
        most = ceil_div(max(width, height), self.side) if self.splits else 1
        least = max(1, ceil_div(shorter(most * self.side, width, height), self.side))
        return (width, height), (most, least) if width >= height else (least, most)

    def layout(self, width: int, height: int) -> Layout:
        (columns, rows), across = self._sizes(width, height)[1], self.across // self.merge
        tile = self.placeholder * across**2
        text = f"{self.AROUND}{self.OVERVIEW}{tile}{self.AROUND}"
        if rows * columns == 1:
            return Layout((across, across), across**2, text)
        lines = (
            "".join(f"{self.AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        grid = rows * across, columns * across
        return Layout(grid, (rows * columns + 1) * across**2, "\n".join([*lines, "", text]))

    def views(self, image: "Image") -> list["Image"]:
        (size, (columns, rows)), side = self._sizes(*image.size), self.side
        image = self._resized(self._resized(image, *size), columns * side, rows * side)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return tiles if len(tiles) == 1 else [*tiles, self._resized(image, side, side)]

    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        states = yield from self._states(weights, patches)
        return weights.linear("mm.model.fc", joined(states, self.merge))[None]


class Gemma3(Siglip):
    marker, placeholder = "<start_of_image>", "<image_soft_token>"
    resampling = BILINEAR
    families = ("gemma3_text",)
    two_way = "all"

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        stored.processor.only("do_pan_and_scan", False)
        tokens = stored.stated.integer("mm_tokens_per_image", 0, high=self.max_patches)
        self.merge = self._merge_size(self.across // math.isqrt(tokens) if tokens else 4)
        self.max_rows, width = self.max_patches // self.merge**2, self.body.width
        if stored.maker is Maker.TRANSFORMERS:
            self._change("mm.soft_emb_norm.weight", lambda x: 1 + x, (width,))
        projection = "mm.input_projection.weight"
        if len(shape := stored.shape(projection)) == 2:
            self._change(projection, Tensor.t, shape[::-1])
        self.shapes |= {"mm.soft_emb_norm.weight": (width,), projection: (self.hidden, width)}

    def layout(self, width: int, height: int) -> Layout:
        text = f"\n\n{self.marker}{self.placeholder * self.max_rows}<end_of_image>\n\n"
        return Layout((self.across // self.merge, self.across // self.merge), self.max_rows, text)

    def views(self, image: "Image") -> list["Image"]:
        return [self._resized(image, self.side, self.side)]

    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        states = yield from self._states(weights, patches)
        normed = weights.norm("mm.soft_emb_norm", pooled(states, self.merge), self.body.epsilon)
        return weights.linear("mm.input_projection", normed)[None]
