"""The tower of Qwen3.5 and later, and of Qwen3-VL, which adds DeepStack's features from its inner layers."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sluice.errors import InputError
from sluice.models import qwen
from sluice.specs.blocks import Attention, Shapes
from sluice.vision.blocks import Transformer, axial_turns, frequencies, joined, linear_shapes, norm_shapes
from sluice.vision.stored import Maker, Stored
from sluice.vision.tower import CHANNELS, PATCHES, POSITIONS, Decoder, Embedding
from sluice.vision.towers.gridded import MAX_MERGE, MAX_ROWS, Gridded
from sluice.vision.weights import Loaded

EPSILON, FRAMES, MAX_RATIO, MIN_PIXELS, MAX_PIXELS = 1e-6, 2, 200, 1 << 16, 1 << 24
SECTION_KEYS = (
    "rope.dimension_sections",
    "mrope_sections",
    "rope.mrope_section",
)  # The last two are Ollama's.


class Qwen(Gridded):
    marker, placeholder = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    body: Transformer

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        super().__init__(stored, decoder)
        stated = stored.stated
        self.merge = stated.integer("spatial_merge_size", 2, high=MAX_MERGE)
        self.theta, self.body = stated.number("rope_theta", 1e4), self._transformer(EPSILON)
        most = self._pixels("max_pixels", "longest_edge", MAX_PIXELS)
        self.max_rows = max(1, min(most // self.unit**2, MAX_ROWS))
        self.max_pixels = min(most, MAX_ROWS * self.unit**2)
        self.min_pixels = self._pixels("min_pixels", "shortest_edge", MIN_PIXELS)
        self.max_patches, width = self.max_rows * self.merge**2, self.body.width

        flagged = [layer for layer, flag in enumerate(stated.array("is_deepstack_layers", bool, [])) if flag]
        self.taps = tuple(stated.array("deepstack_visual_indexes", int, flagged))
        if list(self.taps) != sorted({*self.taps} & {*range(self.body.layers)}):
            raise stated.invalid("deepstack_visual_indexes", "some of the tower's layers, in order")
        self.families = (
            ("qwen3_vl_text", "qwen3_vl_moe_text") if self.taps else ("qwen3_5_text", "qwen3_5_moe_text")
        )
        self.mrope_axes = _mrope_axes(decoder)

        self._add_frames(width)
        self.table_side = math.isqrt(stored.shape(POSITIONS)[0])
        self.shapes = self._patch_embedding(width, bias=True) | {POSITIONS: (self.table_side**2, width)}
        self.shapes |= self.body.shapes()
        for name in map(self._tap_name, self.taps):
            self.shapes |= norm_shapes(f"{name}.norm", width * self.merge**2, bias=True)
            self.shapes |= self._merger_shapes(f"{name}.fc1", f"{name}.fc2")
        self.shapes |= norm_shapes("v.post_ln", width, bias=True) | self._merger_shapes("mm.0", "mm.2")

    def _pixels(self, key: str, newer_key: str, default: int) -> int:
        processor = self.stored.processor
        return (
            processor.integer(key, 0, high=1 << 40)
            or processor.integer(newer_key, 0, low=0, high=1 << 40)
            or default
        )

    def _add_frames(self, width: int) -> None:
        """A still image fills both frames of the convolution, so its two kernels are added."""
        shape = width, CHANNELS * self.patch**2
        if self.stored.maker is Maker.LLAMA_CPP:
            if self.stored.shape(f"{PATCHES}.1") == self.stored.shape(PATCHES):
                second = self.weights.pop(f"{PATCHES}.1")
                self._change(PATCHES, lambda first: first + second.decode(), shape)
        else:
            self._change(PATCHES, lambda x: x.view(-1, FRAMES, self.patch**2).sum(1), shape, FRAMES)

    def _tap_name(self, layer: int) -> str:
        if self.stored.maker is Maker.LLAMA_CPP:
            return f"v.deepstack.{layer}"
        return f"v.deepstack_merger.{self.taps.index(layer)}"

    def _merger_shapes(self, first: str, second: str) -> Shapes:
        wide = self.body.width * self.merge**2
        return linear_shapes(first, wide, wide, bias=True) | linear_shapes(
            second, self.hidden, wide, bias=True
        )

    def grid(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > (ratio := min(MAX_RATIO, self.max_rows)) * min(width, height):
            raise InputError(
                f"an image of {width:,} by {height:,} pixels is too thin for this model; "
                f"crop or pad it, so that one side is at most {ratio} times the other"
            )
        rows, columns = (round(side / self.unit) for side in (height, width))
        if rows * columns * self.unit**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * growth / self.unit) for side in (height, width))
        if rows * columns > self.max_rows:
            excess = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / excess / self.unit)) for side in (height, width))
        return rows, columns

    def text(self, rows: int, columns: int) -> str:
        return self.marker.replace(self.placeholder, self.placeholder * (rows * columns))

    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        table = weights.tensors[POSITIONS].float().T.reshape(1, -1, self.table_side, self.table_side)
        grid = weights.linear("v.patch_embd", patches)
        grid += functional.interpolate(table, grid.shape[:2], mode="bilinear", align_corners=True)[0].permute(
            1, 2, 0
        )
        turning = frequencies(self.theta, self.body.head_size // 4)
        turns, features = axial_turns(grid, turning, turning), []

        def merged(x: Tensor, first: str, second: str) -> Tensor:
            return weights.linear(second, functional.gelu(weights.linear(first, x)))

        for layer in range(self.body.layers):
            yield from self.body.run_layer(weights, layer, grid.view(-1, self.body.width), turns)
            if layer in self.taps:
                name = self._tap_name(layer)
                normed = weights.norm(f"{name}.norm", joined(grid, self.merge), EPSILON)
                features.append(merged(normed, f"{name}.fc1", f"{name}.fc2"))
        normed = joined(weights.norm("v.post_ln", grid, EPSILON), self.merge)
        return torch.stack([merged(normed, "mm.0", "mm.2"), *features])


def _mrope_axes(decoder: Decoder) -> tuple[int, ...]:
    """Pairs go to time, row and column in turn. Once the last two have their shares, time takes the rest."""
    stated, attention = decoder.stated, decoder.config.first(Attention)
    pairs = len(attention.rope.frequencies) if attention else 0
    rope = stated.section("rope_scaling" if stated.get("rope_scaling") else "rope_parameters")
    listed = [rope.array("mrope_section", int, []), *(stated.array(key, int, []) for key in SECTION_KEYS)]
    sections = next((each for each in listed if len(each) >= 3), qwen.usual_sections(pairs))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
