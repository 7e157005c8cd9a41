"""The reference decoders, from uint8 blocks `[n, block_bytes]` to float32 `[n, block_size]`.

They come in four groups: floating-point weights of 4 to 32 bits; evenly spaced codes with one scale per
block; the K-quants, whose blocks of 256 weights have group scales that are small integers times a float16;
and the IQ formats, whose codes are indices into a code book.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sluice.quant.codebooks import grid, nonlinear_levels
from sluice.quant.decoders.bits import half, in_order, runs, scaled, single, typed, unsigned

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 of a code is its sign
E4M3_NAN = 0x7F
E8M0_BIAS = 127
NVFP4_BYTES = 36

IQ1_SHIFT = 0.125


def _plain(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda blocks: blocks.contiguous().view(dtype).float()


f32, f16, bf16, f8_e4m3 = map(_plain, (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn))


def _e2m1(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.long()]


def mxfp4(blocks: Tensor) -> Tensor:
    """Decode with doubled values and halved scales, as ggml does, so that every scale is finite."""
    halved = torch.exp2(blocks[:, :1].double() - (E8M0_BIAS + 1)).float()
    return halved * (2 * _e2m1(runs(blocks[:, 1:], 16, 4)))


def nvfp4(blocks: Tensor) -> Tensor:
    """Decode ggml's NVFP4, whose scales are unsigned E4M3. The NaN code means zero, and 0xff means 480."""
    codes = blocks[:, :4]
    scales = (codes & E4M3_NAN).view(torch.float8_e4m3fn).float().nan_to_num(480.0) * (codes != E4M3_NAN)
    return scaled(_e2m1(runs(blocks[:, 4:], 8, 4)), scales)


def scaled_nvfp4(blocks: Tensor) -> Tensor:
    """Decode blocks that hold the tensor's float32 global scale, followed by ggml's NVFP4 blocks."""
    return single(blocks, 0) * nvfp4(blocks[:, 4:].reshape(-1, NVFP4_BYTES)).view(len(blocks), -1)


def fp8(blocks: Tensor) -> Tensor:
    """Decode blocks that hold a float32 scale, followed by E4M3 values."""
    return single(blocks, 0) * typed(blocks[:, 4:], torch.float8_e4m3fn).float()


def q8_0(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * blocks[:, 2:].view(torch.int8)


def q1_0(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * (2 * in_order(blocks[:, 2:], 1).float() - 1)


def q2_0(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * (in_order(blocks[:, 2:], 2).float() - 1)


def q4_0(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * (runs(blocks[:, 2:], 16, 4).float() - 8)


def q4_1(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * runs(blocks[:, 4:], 16, 4) + half(blocks, 2)


def _five_bit_codes(packed: Tensor) -> Tensor:
    return (runs(packed[:, 4:], 16, 4) | in_order(packed[:, :4], 1) << 4).float()


def q5_0(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * (_five_bit_codes(blocks[:, 2:]) - 16)


def q5_1(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * _five_bit_codes(blocks[:, 4:]) + half(blocks, 2)


def int4(blocks: Tensor) -> Tensor:
    """Decode a float16 scale and zero point, then two runs of 32 bytes: code j low, code j + 32 high."""
    return half(blocks, 0) * (runs(blocks[:, 4:], 32, 4) - half(blocks, 2))


def _trits(packed: Tensor, count: int) -> Tensor:
    """Unpack ternary codes. Each byte is a fraction of 256, whose leading base-3 digits are the codes."""
    powers = 3 ** torch.arange(count, device=packed.device)
    return (packed[:, None] * powers[:, None] % 256 * 3 >> 8).flatten(1)


def tq1_0(blocks: Tensor) -> Tensor:
    codes = torch.cat(
        [_trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)], 1
    )
    return half(blocks, 52) * (codes - 1)


def tq2_0(blocks: Tensor) -> Tensor:
    return half(blocks, 64) * (runs(blocks[:, :64], 32, 2).float() - 1)


def _shifted(codes: Tensor, scales: Tensor, minimums: Tensor) -> Tensor:
    return scaled(codes, scales) - minimums.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def q2_k(blocks: Tensor) -> Tensor:
    scales, minimums = half(blocks, 80) * (blocks[:, :16] & 15), half(blocks, 82) * (blocks[:, :16] >> 4)
    return _shifted(runs(blocks[:, 16:80], 32, 2), scales, minimums)


def q3_k(blocks: Tensor) -> Tensor:
    codes = runs(blocks[:, 32:96], 32, 2) | runs(blocks[:, :32], 32, 1) << 2
    scales = runs(blocks[:, 96:104], 8, 4) | runs(blocks[:, 104:108], 4, 2) << 4
    return scaled(codes.float() - 4, half(blocks, 108) * (scales.float() - 32))


def _six_bit_scaled(blocks: Tensor, codes: Tensor) -> Tensor:
    """Apply the eight 6-bit scales and minimums at the start of a Q4_K or Q5_K block."""
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([first & 63, (third & 15) | (first >> 6 << 4)], 1) * half(blocks, 0)
    minimums = torch.cat([second & 63, (third >> 4) | (second >> 6 << 4)], 1) * half(blocks, 2)
    return _shifted(codes, scales, minimums)


def q4_k(blocks: Tensor) -> Tensor:
    return _six_bit_scaled(blocks, runs(blocks[:, 16:], 32, 4))


def q5_k(blocks: Tensor) -> Tensor:
    return _six_bit_scaled(blocks, runs(blocks[:, 48:], 32, 4) | runs(blocks[:, 16:48], 32, 1) << 4)


def q6_k(blocks: Tensor) -> Tensor:
    codes = runs(blocks[:, :128], 64, 4) | runs(blocks[:, 128:192], 32, 2) << 4
    return scaled(codes.float() - 32, half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


def _looked_up(book: Tensor, indices: Tensor) -> Tensor:
    return book.to(indices.device)[indices.long()].flatten(1).float()


def _with_parity(seven: Tensor) -> Tensor:
    """Expand each seven sign bits to eight. The eighth makes the number of set bits even."""
    bits = in_order(seven, 1, 7).unflatten(1, (-1, 7))
    return torch.cat([bits, bits.sum(-1, keepdim=True) % 2], -1).flatten(1)


def _signed(name: str, indices: Tensor, signs: Tensor, scales: Tensor) -> Tensor:
    return scaled(_looked_up(grid(name), indices) * (1 - 2 * signs.float()), scales)


def _odd(unit: Tensor, steps: Tensor) -> Tensor:
    return unit * (2 * steps + 1)


def iq2_xxs(blocks: Tensor) -> Tensor:
    indices, rest = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    words = unsigned(rest.flatten(1), 4)
    signs = _with_parity(in_order(words, 7, 4))
    return _signed("IQ2_XXS", indices, signs, _odd(half(blocks, 0) / 8, words >> 28))


def iq2_xs(blocks: Tensor) -> Tensor:
    codes, scales = unsigned(blocks[:, 2:66], 2), _odd(half(blocks, 0) / 8, in_order(blocks[:, 66:], 4))
    return _signed("IQ2_XS", codes & 511, _with_parity(codes >> 9), scales)


def iq2_s(blocks: Tensor) -> Tensor:
    indices = blocks[:, 2:34] | in_order(blocks[:, 66:74], 2).long() << 8
    scales = _odd(half(blocks, 0) / 8, in_order(blocks[:, 74:], 4))
    return _signed("IQ2_S", indices, in_order(blocks[:, 34:66], 1), scales)


def iq3_xxs(blocks: Tensor) -> Tensor:
    words = unsigned(blocks[:, 66:], 4)
    signs = _with_parity(in_order(words, 7, 4))
    return _signed("IQ3_XXS", blocks[:, 2:66], signs, _odd(half(blocks, 0) / 4, words >> 28))


def iq3_s(blocks: Tensor) -> Tensor:
    indices = blocks[:, 2:66] | in_order(blocks[:, 66:74], 1).long() << 8
    scales = _odd(half(blocks, 0), in_order(blocks[:, 106:], 4))
    return _signed("IQ3_S", indices, in_order(blocks[:, 74:106], 1), scales)


def _ternary(indices: Tensor, lowered: Tensor, scales: Tensor) -> Tensor:
    """Look up the IQ1 grid, and shift each run of values up by IQ1_SHIFT, or down where `lowered`."""
    values = _looked_up(grid("IQ1_S"), indices).view(*lowered.shape, -1)
    return scaled(values + IQ1_SHIFT * (1 - 2 * lowered.float())[..., None], scales)


def iq1_s(blocks: Tensor) -> Tensor:
    high = unsigned(blocks[:, 34:], 2)
    indices = blocks[:, 2:34] | in_order(high, 3, 4) << 8
    return _ternary(indices, high >> 15, _odd(half(blocks, 0), high >> 12 & 7))


def iq1_m(blocks: Tensor) -> Tensor:
    """Decode IQ1_M, whose float16 unit is stored in the top nibbles of its four 16-bit scale fields."""
    high, packed = in_order(blocks[:, 32:48], 4).long(), blocks[:, 48:]
    unit = half(packed[:, 1::4] >> 4 | packed[:, 3::4] & 0xF0, 0)
    scales = _odd(unit, in_order(unsigned(packed, 2), 3, 4))
    return _ternary(blocks[:, :32] | (high & 7) << 8, high >> 3, scales)


def iq4_nl(blocks: Tensor) -> Tensor:
    return half(blocks, 0) * _looked_up(nonlinear_levels(), runs(blocks[:, 2:], 16, 4))


def iq4_xs(blocks: Tensor) -> Tensor:
    steps = in_order(blocks[:, 4:8], 4) | in_order(blocks[:, 2:4], 2) << 4
    values = _looked_up(nonlinear_levels(), runs(blocks[:, 8:], 16, 4))
    return scaled(values, half(blocks, 0) * (steps.float() - 32))
