"""One entry a weight format: ggml's block layouts, and four more for what quantized safetensors hold.

The CUDA and CPU back ends each have a decoder of an entry's name, which the tests hold to the one here.
Files store these blocks, so a layout never changes. In every format, zero bytes decode to zero.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sluice.quant.decoders import floats, grouped, indexed, integers


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int | None  # None if GGUF has no such type
    block_size: int
    block_bytes: int
    decode_blocks: Callable[[Tensor], Tensor] = field(repr=False)

    @property
    def bits(self) -> float:
        """For each weight, with the scales."""
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def decode(self, rows: Tensor) -> Tensor:
        """uint8 `[n, row_bytes]` to float32 `[n, columns]`."""
        return self.decode_blocks(rows.reshape(-1, self.block_bytes)).reshape(len(rows), -1)


F32 = Format("F32", 0, 1, 4, floats.plain(torch.float32))
F16 = Format("F16", 1, 1, 2, floats.plain(torch.float16))
BF16 = Format("BF16", 30, 1, 2, floats.plain(torch.bfloat16))

Q4_0 = Format("Q4_0", 2, 32, 18, integers.q4_0)
Q4_1 = Format("Q4_1", 3, 32, 20, integers.q4_1)
Q5_0 = Format("Q5_0", 6, 32, 22, integers.q5_0)
Q5_1 = Format("Q5_1", 7, 32, 24, integers.q5_1)
Q8_0 = Format("Q8_0", 8, 32, 34, integers.q8_0)
TQ1_0 = Format("TQ1_0", 34, 256, 54, integers.tq1_0)
TQ2_0 = Format("TQ2_0", 35, 256, 66, integers.tq2_0)

Q2_K = Format("Q2_K", 10, 256, 84, grouped.q2_k)
Q3_K = Format("Q3_K", 11, 256, 110, grouped.q3_k)
Q4_K = Format("Q4_K", 12, 256, 144, grouped.q4_k)
Q5_K = Format("Q5_K", 13, 256, 176, grouped.q5_k)
Q6_K = Format("Q6_K", 14, 256, 210, grouped.q6_k)

IQ1_S = Format("IQ1_S", 19, 256, 50, indexed.iq1_s)
IQ1_M = Format("IQ1_M", 29, 256, 56, indexed.iq1_m)
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66, indexed.iq2_xxs)
IQ2_XS = Format("IQ2_XS", 17, 256, 74, indexed.iq2_xs)
IQ2_S = Format("IQ2_S", 22, 256, 82, indexed.iq2_s)
IQ3_XXS = Format("IQ3_XXS", 18, 256, 98, indexed.iq3_xxs)
IQ3_S = Format("IQ3_S", 21, 256, 110, indexed.iq3_s)
IQ4_NL = Format("IQ4_NL", 20, 32, 18, indexed.iq4_nl)
IQ4_XS = Format("IQ4_XS", 23, 256, 136, indexed.iq4_xs)

MXFP4 = Format("MXFP4", 39, 32, 17, floats.mxfp4)
NVFP4 = Format("NVFP4", 40, 64, 36, floats.nvfp4)

# Safetensors keep scales apart from codes. These blocks hold both, so that a row is one run of bytes.
FP8 = Format("FP8", None, 64, 68, floats.fp8)
INT4 = Format("INT4", None, 128, 68, integers.int4)
NVFP4_64 = Format("NVFP4_64", None, 64, 40, floats.scaled_nvfp4)
NVFP4_256 = Format("NVFP4_256", None, 256, 148, floats.scaled_nvfp4)

FORMATS = {entry.name: entry for entry in list(globals().values()) if isinstance(entry, Format)}
