"""Blocks of any quantized format: random bytes, with scales that make weights of about a tenth."""

import torch

from sluice.quant.formats import FORMATS

# The offset of each float16 field, and its standard deviation.
HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0"), ((0, 1e-2),)),
    **dict.fromkeys(("Q4_1", "Q5_1"), ((0, 1e-2), (2, 1e-2))),
    **dict.fromkeys(("Q4_K", "Q5_K"), ((0, 2e-4), (2, 2e-4))),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL"), ((0, 1e-3),)),
    "Q2_K": ((80, 5e-3), (82, 5e-3)),
    "Q3_K": ((108, 2e-3),),
    "Q6_K": ((208, 2e-4),),
    "TQ1_0": ((52, 0.1),),
    "TQ2_0": ((64, 0.1),),
    "IQ1_S": ((0, 1e-2),),
    "IQ4_XS": ((0, 1e-4),),
    "INT4": ((0, 1e-2), (2, 6.0)),
}


def random_blocks(name, count):
    blocks = _bytes(0, 256, count, FORMATS[name].block_bytes)
    for offset, spread in HALVES.get(name, ()):
        blocks[:, offset : offset + 2] = _normal(count, spread, torch.float16)
    if name == "IQ1_M":
        unit = _normal(count, 1e-2, torch.float16)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | torch.stack([unit << 4, unit & 0xF0], 2).flatten(1)
    elif name == "MXFP4":
        blocks[:, :1] = _bytes(118, 124, count, 1)
    elif name == "NVFP4":
        blocks[:, :4] = _bytes(0, 0x1C, count, 4)
    elif name.startswith("NVFP4"):
        blocks[:, :4] = _normal(count, 2e-4, torch.float32)
        for at in range(4, blocks.shape[1], FORMATS["NVFP4"].block_bytes):
            blocks[:, at : at + 4] = _bytes(0x40, 0x7F, count, 4)
    elif name == "FP8":
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
        blocks[:, :4] = _normal(count, 1e-3, torch.float32)
    return blocks


def _bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _normal(count, spread, dtype):
    return (torch.randn(count, 1) * spread).to(dtype).view(torch.uint8)
