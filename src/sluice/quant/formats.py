"""One entry a weight format, in ggml's block layouts.

A decoder takes uint8 blocks `[n, block_bytes]` and returns float32 `[n, block_size]`. The CUDA and CPU
back ends each have a decoder of the same name, which the tests hold to this one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int
    block_size: int
    block_bytes: int
    decode_blocks: Callable[[Tensor], Tensor] = field(repr=False)

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def decode(self, rows: Tensor) -> Tensor:
        """uint8 `[n, row_bytes]` to float32 `[n, columns]`."""
        return self.decode_blocks(rows.reshape(-1, self.block_bytes)).reshape(len(rows), -1)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].contiguous().view(torch.float16).float()


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Split bytes `[..., n]` into bit fields `[..., 8 // bits, n]`, lowest field first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-2) >> shifts[:, None]) & ((1 << bits) - 1)


def _plain(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda blocks: blocks.contiguous().view(dtype).float()


def _q8_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


def _q4_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * (_fields(blocks[:, 2:], 4).flatten(1).float() - 8)


def _five_bit_codes(packed: Tensor) -> Tensor:
    high = _fields(packed[:, :4], 1).transpose(1, 2).flatten(1)
    return (_fields(packed[:, 4:], 4).flatten(1) | high << 4).float()


def _q5_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * (_five_bit_codes(blocks[:, 2:]) - 16)


def _q5_1(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * _five_bit_codes(blocks[:, 4:]) + _half(blocks, 2)


def _scale_k(blocks: Tensor, codes: Tensor) -> Tensor:
    """Apply the eight 6-bit scales and minimums that open a Q4_K or Q5_K block to codes `[n, 8, 32]`."""
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([first & 63, (third & 15) | (first >> 6 << 4)], 1) * _half(blocks, 0)
    minimums = torch.cat([second & 63, (third >> 4) | (second >> 6 << 4)], 1) * _half(blocks, 2)
    return (codes * scales[..., None] - minimums[..., None]).flatten(1)


def _nibbles_k(packed: Tensor) -> Tensor:
    return _fields(packed.unflatten(1, (4, 32)), 4).flatten(1, 2)


def _q4_k(blocks: Tensor) -> Tensor:
    return _scale_k(blocks, _nibbles_k(blocks[:, 16:]))


def _q5_k(blocks: Tensor) -> Tensor:
    return _scale_k(blocks, _nibbles_k(blocks[:, 48:]) | _fields(blocks[:, 16:48], 1) << 4)


def _q6_k(blocks: Tensor) -> Tensor:
    low = _fields(blocks[:, :128].unflatten(1, (2, 64)), 4).reshape(-1, 16, 16)
    high = _fields(blocks[:, 128:192].unflatten(1, (2, 32)), 2).reshape(-1, 16, 16)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return (((low | high << 4).float() - 32) * scales[..., None]).flatten(1)


F32 = Format("F32", 0, 1, 4, _plain(torch.float32))
F16 = Format("F16", 1, 1, 2, _plain(torch.float16))
BF16 = Format("BF16", 30, 1, 2, _plain(torch.bfloat16))
Q4_0 = Format("Q4_0", 2, 32, 18, _q4_0)
Q5_0 = Format("Q5_0", 6, 32, 22, _q5_0)
Q5_1 = Format("Q5_1", 7, 32, 24, _q5_1)
Q8_0 = Format("Q8_0", 8, 32, 34, _q8_0)
Q4_K = Format("Q4_K", 12, 256, 144, _q4_k)
Q5_K = Format("Q5_K", 13, 256, 176, _q5_k)
Q6_K = Format("Q6_K", 14, 256, 210, _q6_k)

FORMATS = {entry.name: entry for entry in (F32, F16, BF16, Q4_0, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K)}
