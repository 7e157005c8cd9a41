"""The table of weight formats: ggml's block layouts, and four more for quantized safetensors.

The CUDA and CPU back ends each decode every entry of `FORMATS`, and tests compare them with the decoder here.
Files store these blocks, so a layout never changes. In every format, zero bytes decode to zero.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int | None  # None if GGUF has no such type
    block_size: int
    block_bytes: int
    decoder: str = field(repr=False)  # the name of its function in `decoders`
    # The byte offsets of the float16 scales, if any, to which all of a block's weights are proportional.
    half_scales: tuple[int, ...] = ()

    @property
    def bits(self) -> float:
        """The bits per weight, including the scales."""
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def decode_blocks(self, blocks: "Tensor") -> "Tensor":
        from sluice.quant import decoders  # It imports torch, and reading a header needs only the sizes.

        return getattr(decoders, self.decoder)(blocks)

    def decode(self, rows: "Tensor") -> "Tensor":
        """Decode uint8 `[n, row_bytes]` to float32 `[n, columns]`."""
        return self.decode_blocks(rows.reshape(-1, self.block_bytes)).reshape(len(rows), -1)


F32 = Format("F32", 0, 1, 4, "f32")
F16 = Format("F16", 1, 1, 2, "f16")
BF16 = Format("BF16", 30, 1, 2, "bf16")

Q1_0 = Format("Q1_0", 41, 128, 18, "q1_0", (0,))
Q2_0 = Format("Q2_0", 42, 64, 18, "q2_0", (0,))
Q4_0 = Format("Q4_0", 2, 32, 18, "q4_0", (0,))
Q4_1 = Format("Q4_1", 3, 32, 20, "q4_1", (0, 2))
Q5_0 = Format("Q5_0", 6, 32, 22, "q5_0", (0,))
Q5_1 = Format("Q5_1", 7, 32, 24, "q5_1", (0, 2))
Q8_0 = Format("Q8_0", 8, 32, 34, "q8_0", (0,))
TQ1_0 = Format("TQ1_0", 34, 256, 54, "tq1_0", (52,))
TQ2_0 = Format("TQ2_0", 35, 256, 66, "tq2_0", (64,))

Q2_K = Format("Q2_K", 10, 256, 84, "q2_k", (80, 82))
Q3_K = Format("Q3_K", 11, 256, 110, "q3_k", (108,))
Q4_K = Format("Q4_K", 12, 256, 144, "q4_k", (0, 2))
Q5_K = Format("Q5_K", 13, 256, 176, "q5_k", (0, 2))
Q6_K = Format("Q6_K", 14, 256, 210, "q6_k", (208,))

IQ1_S = Format("IQ1_S", 19, 256, 50, "iq1_s", (0,))
IQ1_M = Format("IQ1_M", 29, 256, 56, "iq1_m")
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66, "iq2_xxs", (0,))
IQ2_XS = Format("IQ2_XS", 17, 256, 74, "iq2_xs", (0,))
IQ2_S = Format("IQ2_S", 22, 256, 82, "iq2_s", (0,))
IQ3_XXS = Format("IQ3_XXS", 18, 256, 98, "iq3_xxs", (0,))
IQ3_S = Format("IQ3_S", 21, 256, 110, "iq3_s", (0,))
IQ4_NL = Format("IQ4_NL", 20, 32, 18, "iq4_nl", (0,))
IQ4_XS = Format("IQ4_XS", 23, 256, 136, "iq4_xs", (0,))

MXFP4 = Format("MXFP4", 39, 32, 17, "mxfp4")
NVFP4 = Format("NVFP4", 40, 64, 36, "nvfp4")

# Safetensors store scales apart from codes. These blocks hold both, so that a row is contiguous.
FP8 = Format("FP8", None, 64, 68, "fp8")
INT4 = Format("INT4", None, 128, 68, "int4", (0,))
NVFP4_64 = Format("NVFP4_64", None, 64, 40, "scaled_nvfp4")
NVFP4_256 = Format("NVFP4_256", None, 256, 148, "scaled_nvfp4")

FORMATS = {entry.name: entry for entry in list(globals().values()) if isinstance(entry, Format)}

# Only files hold this type. Opening a file puts each matrix's scale into its rows, which makes them FP8.
F8_E4M3 = Format("F8_E4M3", 43, 1, 1, "f8_e4m3")

GGML_TYPES = {entry.ggml_type: entry for entry in (*FORMATS.values(), F8_E4M3) if entry.ggml_type is not None}
