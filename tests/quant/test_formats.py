"""Every reference decoder, against those of the gguf package in llama.cpp's source."""

import newest_gguf
import numpy as np
import pytest
import torch

from sluice.quant.formats import FORMATS, GGML_TYPES

GGML = {format.name: format for format in GGML_TYPES.values()}


def test_every_type_that_gguf_decodes_is_here():
    assert {kind.name for kind in newest_gguf.module("quants")._type_traits} | {"F32", "F16"} == set(GGML)


@pytest.mark.parametrize(
    ("name", "opening", "expected"),
    [
        ("Q1_0", [0x00, 0x38, 0b0110], [-0.5, 0.5, 0.5, -0.5]),
        ("Q2_0", [0x00, 0x38, 0b11_10_01_00], [-0.5, 0, 0.5, 1]),
        ("F8_E4M3", [0x01, 0x38, 0xC4, 0x7E], [2**-9, 1, -3, 448]),
    ],
)
def test_the_first_weights_of_a_known_row(name, opening, expected):
    row = torch.tensor([opening + [0] * (18 - len(opening))], dtype=torch.uint8)
    assert GGML[name].decode(row)[0, :4].tolist() == expected


@pytest.mark.parametrize("name", FORMATS)
def test_zero_bytes_decode_to_zero(name):
    format = FORMATS[name]
    assert format.decode(torch.zeros(1, format.block_bytes, dtype=torch.uint8)).eq(0).all()


@pytest.mark.parametrize("name", GGML)
def test_geometry_is_ggmls(name):
    format, kind = GGML[name], newest_gguf.kind(name)
    assert format.ggml_type == kind.value
    assert (format.block_size, format.block_bytes) == newest_gguf.module("constants").GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("name", GGML)
def test_random_bytes_decode_as_ggufs_do(name):
    format = GGML[name]
    rows = np.random.default_rng(0).integers(0, 256, (37, format.row_bytes(1024)), dtype=np.uint8)
    with np.errstate(all="ignore"):  # random scales include infinities and NaNs
        expected = newest_gguf.module("quants").dequantize(rows, newest_gguf.kind(name))
    assert np.isfinite(expected).mean() > 0.8
    np.testing.assert_array_equal(format.decode(torch.from_numpy(rows)).numpy(), expected)
