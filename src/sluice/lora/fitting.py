"""Checks that an adapter fits a model, and brings its matrices into the order in which layers take theirs."""

import re
from dataclasses import replace

import torch

from sluice.checkpoint import Checkpoint
from sluice.checkpoint.tensor_names import is_text_tensor
from sluice.errors import ModelError
from sluice.lora.stored import MERGE, Pair, StoredAdapter
from sluice.quant import views
from sluice.quant.formats import F32
from sluice.quant.weight import Weight
from sluice.specs.blocks import DeltaNet
from sluice.specs.config import ModelConfig
from sluice.specs.transforms import DELTA_OUTPUT, Layout, tiled_orders

# Ops other than a plain matmul use these matrices. The first match counts.
FIXED = {
    "a router": r"\.ffn_gate_inp",
    "a shared expert": r"_shexp\.",
    "routed experts": r"_exps\.|\.ffn_(gate|up|down)\.\d|experts",
    "the expansion of MLA's latents": r"\.attn_(kv|k|v)_b\.",
    "a convolution": r"conv1d|shortconv\.conv\.",
    "an embedding": r"token_embd\.",
    "the output head": r"^output\.",
}


def fitted(source: str, stored: StoredAdapter, base: Checkpoint) -> dict[str, Pair]:
    """Return the pairs by the names of the base's matrices. A fused matrix's pair becomes one for each part.

    A pair that cannot be applied is refused, unless training has left its B at zero.
    """
    usable = {}
    for name, pair in stored.pairs.items():
        if not _applies(source, name, pair):
            continue
        if len(pair.a.shape) != 2 or pair.b.shape[1:] != (pair.rank,):
            raise ModelError(
                f"{source}: A and B of {pair.module!r:.120} do not match; save or convert it again"
            )
        usable[name] = pair
    moved, shapes = _laid_out(usable, stored.layout, base.config), base.config.tensors()
    # Only the layout tells Granite's shared expert from a dense block.
    pairs = {name: pair for name, pair in moved.items() if _applies(source, name, pair)}
    for name, pair in pairs.items():
        if (shape := (pair.b.rows, pair.a.columns)) != shapes.get(name):
            found = f"is {list(shapes[name])}, not {list(shape)}" if name in shapes else "does not exist"
            raise ModelError(
                f"{source} does not fit {base.name}, whose {pair.module!r:.120} {found}; use the model that "
                "the adapter was trained on"
            )
    for layer, block in base.config.numbered(DeltaNet):
        if block.shape.tiled != stored.tiled:
            _reorder_heads(pairs, layer, block)
    return pairs


def _applies(source: str, name: str, pair: Pair) -> bool:
    kind = next((kind for kind, pattern in FIXED.items() if re.search(pattern, name)), None)
    kind = kind if is_text_tensor(name) else "a part of the model besides its text decoder"
    if kind and pair.b.decode().any():
        raise ModelError(f"{source} adapts {kind} ({pair.module!r:.120}), which Sluice cannot; {MERGE}")
    return not kind


def _laid_out(pairs: dict[str, Pair], layout: Layout, config: ModelConfig) -> dict[str, Pair]:
    """A layout only moves a matrix's rows. So it is given stand-ins, whose rows say where they came from."""
    listed, stand_ins = list(pairs.values()), {}
    for number, (name, pair) in enumerate(pairs.items()):
        origins = torch.stack([torch.full((pair.b.rows,), number), torch.arange(pair.b.rows)], 1)
        stand_ins[name] = Weight.from_blocks(F32, origins.float().view(torch.uint8))
    layout.read(stand_ins, replace(config, hidden_size=2))
    moved = {}
    for name, stand_in in stand_ins.items():
        numbers, rows = stand_in.decode().long().T
        pair = listed[int(numbers[0])]
        moved[name] = replace(pair, b=_rows(pair.b, rows))
    return moved


def _reorder_heads(pairs: dict[str, Pair], layer: int, block: DeltaNet) -> None:
    """Put DeltaNet's value heads into the block's order, from the other one."""
    for tensor, order in tiled_orders(block.shape).items():
        if pair := pairs.get(name := f"blk.{layer}.{tensor}"):
            order = order if block.shape.tiled else order.argsort()
            if tensor == DELTA_OUTPUT:
                pairs[name] = replace(pair, a=views.columns_in_order(views.decoded(pair.a), order))
            else:
                pairs[name] = replace(pair, b=_rows(pair.b, order))


def _rows(weight: Weight, rows: torch.Tensor) -> Weight:
    return views.mapped(weight, lambda values: values[rows], (len(rows), weight.columns))
