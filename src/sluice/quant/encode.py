"""Encoders, the inverses of the decoders in `formats.py`.

An encoder takes float32 blocks `[n, block_size]` and returns uint8 `[n, block_bytes]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sluice.quant.formats import F16, Q4_K, Q5_0, Q6_K, Q8_0, Format
from sluice.quant.weight import Weight

# A piece should stay in the cores' caches through an encoder's many passes.
VALUES_PER_THREAD = 1 << 17
MAX_PIECE_VALUES = 1 << 21

# Trial grids for a group of values. For Q4_K: how many steps its least value lies below code 0, and its
# greatest above code 15. For Q6_K: the code at which its largest magnitude lies.
Q4_K_OVERHANGS = ((0.0, 0.0), (0.3, 0.3), (-0.3, 0.3), (0.3, -0.3), (-0.3, -0.3))
Q6_K_PEAKS = (32.0, 31.5, 31.0, 30.5, 30.0)


def encode(format: Format, rows: Tensor) -> Tensor:
    """float32 `[n, columns]` to uint8 `[n, row_bytes]`."""
    return ENCODERS[format](rows.reshape(-1, format.block_size)).view(len(rows), -1)


def reencoded(weight: Weight, format: Format) -> Weight:
    """`weight` in another format, converted a piece at a time whenever it is read."""

    def fill(first_row: int, out: Tensor) -> None:
        stride = max(1, min(VALUES_PER_THREAD * torch.get_num_threads(), MAX_PIECE_VALUES) // weight.columns)
        staging = torch.empty(min(stride, len(out)), weight.row_bytes, dtype=torch.uint8)
        for at in range(0, len(out), stride):
            piece = staging[: len(out) - at]
            weight.fill(first_row + at, piece)
            out[at : at + stride] = encode(format, weight.format.decode(piece))

    return Weight(format, weight.shape, fill)


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def _inverse(scales: Tensor) -> Tensor:
    """Zero where the scale is, so that an all-zero group gets finite codes."""
    return scales.float().reciprocal().nan_to_num_(posinf=0, neginf=0)


def _peak(values: Tensor) -> Tensor:
    """Each row's value of largest magnitude, with its sign."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


def _pack(fields: Tensor, bits: int) -> Tensor:
    """Join bit fields `[..., 8 // bits, n]`, lowest first, into bytes `[..., n]`."""
    packed, *higher = fields.unbind(-2)
    for index, field in enumerate(higher, 1):
        packed = packed.add(field, alpha=1 << bits * index)
    return packed


def _q8_0(blocks: Tensor) -> Tensor:
    scale = (blocks.abs().amax(1, keepdim=True) / 127).half()
    codes = (blocks * _inverse(scale)).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([_bytes(scale), _bytes(codes)], 1)


def _q5_0(blocks: Tensor) -> Tensor:
    scale = (_peak(blocks) / -16).half()
    codes = (blocks * _inverse(scale)).add_(16.5).clamp_(0, 31).to(torch.uint8)
    high = _pack((codes >> 4).view(-1, 4, 8).transpose(1, 2), 1)
    return torch.cat([_bytes(scale), high, _pack((codes & 15).view(-1, 2, 16), 4)], 1)


def _fit_steps_and_minimums(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The best `step * code - minimum` for each row: round on each trial grid, then fit by least squares."""
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    span = groups.amax(-1, keepdim=True) - low
    unit = (groups - low).mul_(_inverse(span))
    size, mean = groups.shape[-1], unit.mean(-1, keepdim=True)
    centred = unit - mean
    step, code_mean, best = torch.full_like(mean, 1 / 15), mean * 15, torch.zeros_like(mean)
    codes, product = torch.empty_like(unit), torch.empty_like(unit)
    for below, above in Q4_K_OVERHANGS:
        torch.mul(unit, 15 + below + above, out=codes).sub_(below).round_()
        total = codes.sum(-1, keepdim=True)
        variance = torch.mul(codes, codes, out=product).sum(-1, keepdim=True) - total * total / size
        covariance = torch.mul(codes, centred, out=product).sum(-1, keepdim=True)
        slope = covariance / variance
        explained = slope * covariance
        better = explained > best
        best = torch.where(better, explained, best)
        step, code_mean = torch.where(better, slope, step), torch.where(better, total / size, code_mean)
    return step * span, ((step * code_mean - mean) * span - low).clamp_(min=0)


def _six_bit(values: Tensor) -> tuple[Tensor, Tensor]:
    """`[n, 8, 1]` as a float16 unit and multiples of it."""
    unit = (values.amax(1, keepdim=True) / 63).half()
    return unit, (values * _inverse(unit)).round_().clamp_(0, 63)


def _q4_k(blocks: Tensor) -> Tensor:
    groups = blocks.view(-1, 8, 32)
    (step_unit, steps), (minimum_unit, minimums) = map(_six_bit, _fit_steps_and_minimums(groups))
    codes = (groups + minimums * minimum_unit).mul_(_inverse(steps * step_unit))
    codes = codes.round_().clamp_(0, 15).to(torch.uint8)
    first, last = torch.stack([steps, minimums], 1).to(torch.uint8).view(-1, 2, 2, 4).unbind(2)
    parts = [_bytes(step_unit), _bytes(minimum_unit), first | last >> 4 << 6, _pack(last & 15, 4)]
    return torch.cat([part.flatten(1) for part in (*parts, _pack(codes.view(-1, 4, 2, 32), 4))], 1)


def _fit_steps(groups: Tensor) -> Tensor:
    """The best `step * code` for each row, with codes from -32 to 31."""
    peak = _peak(groups)
    unit = groups * _inverse(-peak)
    step, best = torch.zeros_like(peak), torch.zeros_like(peak)
    codes, product = torch.empty_like(unit), torch.empty_like(unit)
    for reach in Q6_K_PEAKS:
        torch.mul(unit, reach, out=codes).round_().clamp_(max=31)
        overlap = torch.mul(codes, unit, out=product).sum(-1, keepdim=True)
        slope = overlap / codes.square_().sum(-1, keepdim=True)
        explained = slope * overlap
        better = explained > best
        best, step = torch.where(better, explained, best), torch.where(better, slope, step)
    return step * -peak


def _q6_k(blocks: Tensor) -> Tensor:
    groups = blocks.view(-1, 16, 16)
    fitted = _fit_steps(groups).flatten(1)
    unit = (_peak(fitted) / -128).half()
    steps = (fitted * _inverse(unit)).round_().clamp_(-128, 127)
    codes = (groups * _inverse(steps * unit)[..., None]).add_(32.5).clamp_(0, 63).to(torch.uint8)
    low, high = _pack((codes & 15).view(-1, 2, 2, 64), 4), _pack((codes >> 4).view(-1, 2, 4, 32), 2)
    return torch.cat([low.flatten(1), high.flatten(1), _bytes(steps.to(torch.int8)), _bytes(unit)], 1)


ENCODERS: dict[Format, Callable[[Tensor], Tensor]] = {
    F16: lambda blocks: _bytes(blocks.half()),
    Q5_0: _q5_0,
    Q8_0: _q8_0,
    Q4_K: _q4_k,
    Q6_K: _q6_k,
}
