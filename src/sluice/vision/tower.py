"""What every tower has: its checked tensors, its way of sizing an image, and the text that stands for one."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sluice.errors import ModelError
from sluice.quant import views
from sluice.specs.blocks import Shapes
from sluice.specs.config import ModelConfig
from sluice.util.fields import REDOWNLOAD, Fields
from sluice.vision.blocks import ACTIVATIONS, FLOAT_BYTES, Transformer, linear_shapes, squares
from sluice.vision.stored import Stored
from sluice.vision.weights import Loaded

if TYPE_CHECKING:
    from PIL.Image import Image

PATCHES, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
CHANNELS, MAX_SIDE, MAX_LAYERS, MAX_PATCH = 3, 4096, 256, 64
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # These are Pillow's numbers, which transformers' configs state.

Embedding = Generator[None, None, Tensor]  # It returns `[1 + DeepStack's layers, rows, hidden]`.


@dataclass(frozen=True)
class Decoder:
    """The language model that is to read the images."""

    name: str
    config: ModelConfig
    stated: Fields  # its part of config.json, or its architecture's keys in a GGUF


class Layout(NamedTuple):
    grid: tuple[int, int]  # rows and columns of embeddings
    rows: int  # all of them, which may be more than the grid has
    text: str


class Tower(ABC):
    """A subclass reads its settings, puts the stored tensors in its own order, and lists them in `shapes`."""

    marker: ClassVar[str]  # what the chat template writes for an image
    placeholder: ClassVar[str]  # the token whose place an embedding takes
    resampling: ClassVar[int] = BICUBIC
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)

    families: tuple[str, ...]  # the decoders that it is made for
    two_way: Literal["all", "sliding"] | None = None
    mrope_axes: tuple[int, ...] = ()
    taps: tuple[int, ...] = ()  # the layers after which DeepStack takes features
    body: Transformer | None = None
    merge: int  # the side of the square of patches that make one embedding
    max_rows: int
    max_patches: int  # the most that attend to each other

    def __init__(self, stored: Stored, decoder: Decoder) -> None:
        self.stored, self.weights, self.hidden = stored, stored.weights, decoder.config.hidden_size
        self.patch = stored.stated.integer("patch_size", high=MAX_PATCH)
        self.shapes = Shapes()
        processor = stored.processor
        processor.only("do_resize", True)
        processor.only("do_rescale", True)
        processor.only("resample", *range(6))
        if not math.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
            raise processor.unsupported("rescale_factor", "choose a model with 1/255 there")
        self._filter = processor.integer("resample", self.resampling, low=0)
        self.mean, self.deviation = (
            self._colours("image_mean", self.mean),
            self._colours("image_std", self.deviation),
        )
        if not processor.flag("do_normalize", True):
            self.mean, self.deviation = (0, 0, 0), (1, 1, 1)
        if not all(self.deviation):
            raise processor.invalid("image_std", "above 0")

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """Return what an image of this size becomes."""

    @abstractmethod
    def views(self, image: "Image") -> list["Image"]:
        """Resize the image, and cut it into the parts that the tower sees one at a time."""

    @abstractmethod
    def embed(self, weights: Loaded, patches: Tensor) -> Embedding:
        """Embed one view, given as `[rows, columns, values]`."""

    def patches(self, view: "Image", device: torch.device) -> Tensor:
        """Normalize a view and cut it up. A patch has all its red values first, as a convolution's kernel."""
        cut = squares(torch.from_numpy(np.array(view)).to(device), self.patch).mT.contiguous().float()
        mean, deviation = (cut.new_tensor(each).view(-1, 1) * 255 for each in (self.mean, self.deviation))
        return cut.sub_(mean).div_(deviation).flatten(2)

    def working_bytes(self, device: torch.device) -> int:
        """Bound the memory that the largest image takes, beside the weights."""
        results = self.max_rows * self.hidden
        kept = 2 * self.max_patches * CHANNELS * self.patch**2 + 2 * len(self.taps) * results
        widened = max(math.prod(shape) for name, shape in self.shapes.items() if name != POSITIONS)
        projecting = 4 * results + widened + (3 * self.max_patches * self.body.width if self.body else 0)
        layers = self.body.working_bytes(self.max_patches, device) if self.body else 0
        return FLOAT_BYTES * kept + max(layers, FLOAT_BYTES * projecting)

    def check(self, decoder: Decoder) -> None:
        """Refuse a tower that was made for another model, or whose tensors are not those that it needs."""
        source, found = self.stored.stated.source, {name: self.stored.shape(name) for name in self.shapes}
        last = next(name for name in reversed(self.shapes) if name.endswith(".weight"))
        if decoder.config.architecture not in self.families or found[last][0] != self.hidden:
            raise ModelError(
                f"the vision tower in {source} was not made for {decoder.name}; "
                "pass --mmproj with the file that was published with the model"
            )
        for name, shape in self.shapes.items():
            if found[name] != shape:
                raise ModelError(
                    f"{source}: tensor {name} has the shape {list(found[name])}, not {list(shape)}; "
                    f"{REDOWNLOAD}"
                )
        if unknown := self.weights.keys() - self.shapes.keys():
            raise ModelError(
                f"{source}: the tower has a tensor {min(unknown)!r:.120}, which Sluice does not use; "
                "choose another model"
            )

    def _resized(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self._filter)

    def _colours(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        values = self.stored.processor.get(key) or list(default)
        numbers = type(values) is list and all(
            type(each) in (int, float) and abs(each) < 256 for each in values
        )
        if not numbers or len(values) != CHANNELS:
            raise self.stored.processor.invalid(key, "a number for each of three colours")
        return tuple(values)

    def _change(
        self, name: str, change: Callable[[Tensor], Tensor], shape: tuple[int, ...], parts: int = 1
    ) -> None:
        """Rearrange a tensor, or add up its `parts`, as it is read. `check` refuses one of another size."""
        if math.prod(self.stored.shape(name)) == parts * math.prod(shape):
            self.weights[name] = views.mapped(self.weights[name], lambda x: change(x).reshape(shape), shape)

    def _patch_embedding(self, width: int, *, bias: bool) -> Shapes:
        """Make a matrix of the convolution's kernel."""
        shapes = linear_shapes("v.patch_embd", width, CHANNELS * self.patch**2, bias=bias)
        if self.stored.shape(PATCHES) != shapes[PATCHES]:
            self._change(PATCHES, lambda x: x, shapes[PATCHES])
        return shapes

    def _transformer(self, epsilon: float, activation: str = "gelu_pytorch_tanh", **kind: Any) -> Transformer:
        """Read the layers' sizes. Configs leave some of them out, so the tensors give those."""
        stated, width = self.stored.stated, self.stored.shape("v.blk.0.ln1.weight")[0]
        stored = len({match[0] for name in self.weights if (match := re.match(r"v\.blk\.\d+", name))})
        layers = stated.integer("num_hidden_layers", stored, high=MAX_LAYERS)
        heads = stated.integer("num_attention_heads", 16)
        if width % (4 * heads):
            raise stated.invalid("num_attention_heads", f"a divisor of a quarter of {width}")
        stated.only("hidden_act", *ACTIVATIONS)
        for layer in range(layers):
            self._adapt_layer(f"v.blk.{layer}.", width)
        neurons, activation = (
            self.stored.shape("v.blk.0.ffn_up.weight")[0],
            stated.text("hidden_act", activation),
        )
        return Transformer(layers, width, heads, neurons, epsilon, activation, **kind)

    def _adapt_layer(self, prefix: str, width: int) -> None:
        """Split any fused queries, keys and values. Early mmproj files also swap the names of up and down."""
        weights, swapped = self.weights, self.stored.shape(f"{prefix}ffn_down.weight")[0] != width
        for kind in ("weight", "bias"):
            fused, up, down = (f"{prefix}{name}.{kind}" for name in ("attn_qkv", "ffn_up", "ffn_down"))
            if fused in weights and weights[fused].shape[0] == 3 * width:
                parts = views.split(weights.pop(fused), [width] * 3)
                weights |= {
                    f"{prefix}attn_{name}.{kind}": part for name, part in zip("qkv", parts, strict=True)
                }
            if swapped and up in weights and down in weights:
                weights[up], weights[down] = weights[down], weights[up]
