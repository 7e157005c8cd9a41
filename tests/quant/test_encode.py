"""The encoders, judged by what the gguf package decodes from their bytes."""

import dataclasses

import pytest
import torch

from sluice.quant import encode as encoding
from sluice.quant.encode import encode, reencoded
from sluice.quant.formats import F16, F32, Q4_K, Q5_0, Q6_K, Q8_0
from sluice.quant.weight import Weight

gguf = pytest.importorskip("gguf")

each_encoder = pytest.mark.parametrize(
    "format", [F16, Q8_0, Q6_K, Q5_0, Q4_K], ids=lambda format: format.name
)

# Root mean square error on normal values, as a share of their deviation.
ERROR_BOUNDS = {F16: 0.0003, Q8_0: 0.0056, Q6_K: 0.019, Q5_0: 0.044, Q4_K: 0.074}


def normal(rows=64, columns=1024):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def round_trip(format, values):
    kind = gguf.GGMLQuantizationType[format.name]
    return torch.from_numpy(gguf.dequantize(encode(format, values).numpy(), kind))


def error(restored, values):
    return float((restored - values).norm() / values.norm())


@each_encoder
@pytest.mark.parametrize("scale", [0.02, 1, 300])
def test_error_is_what_the_bits_allow(format, scale):
    values = normal() * scale
    assert error(round_trip(format, values), values) < ERROR_BOUNDS[format]


@pytest.mark.parametrize("format", [F16, Q8_0, Q5_0], ids=lambda format: format.name)
def test_as_exact_as_ggufs_encoder(format):
    values, kind = normal() ** 3, gguf.GGMLQuantizationType[format.name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
    assert error(round_trip(format, values), values) <= error(theirs, values) * 1.001


AWKWARD_ROWS = {
    "positive": normal().abs() + 1,
    "negative": -normal().abs() - 1,
    "constant": torch.full((2, 256), 0.37),
    "negative constant": torch.full((2, 256), -0.37),
    "one outlier": normal().index_fill(1, torch.tensor([77]), 30),
    "some groups zero": normal() * (torch.arange(1024) // 32 % 2),
}


@each_encoder
@pytest.mark.parametrize("case", AWKWARD_ROWS)
def test_awkward_rows_stay_close(format, case):
    values = AWKWARD_ROWS[case]
    assert error(round_trip(format, values), values) < ERROR_BOUNDS[format] * 2


@each_encoder
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-42])
def test_vanishing_values_become_zero(format, scale):
    assert not round_trip(format, normal() * scale).any()


@each_encoder
def test_reencoding_reads_small_pieces_from_any_row(format, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_PIECE_VALUES", 7 * 256)
    values, reads = normal(50, 256), []
    source = Weight.from_blocks(F32, values.view(torch.uint8))

    def fill(first_row, out):
        reads.append(len(out))
        source.fill(first_row, out)

    out = torch.empty(40, format.row_bytes(256), dtype=torch.uint8)
    reencoded(dataclasses.replace(source, fill=fill), format).fill(3, out)
    assert torch.equal(out, encode(format, values[3:43]))
    assert reads == [7, 7, 7, 7, 7, 5]
