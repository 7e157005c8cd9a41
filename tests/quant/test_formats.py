"""Every reference decoder, against the gguf package's."""

import numpy as np
import pytest
import torch

from sluice.quant.formats import FORMATS

gguf = pytest.importorskip("gguf")
GGML = [name for name, format in FORMATS.items() if format.ggml_type is not None]


def test_every_type_that_gguf_decodes_is_here():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"} == set(GGML)


@pytest.mark.parametrize("name", FORMATS)
def test_zero_bytes_decode_to_zero(name):
    format = FORMATS[name]
    assert format.decode(torch.zeros(1, format.block_bytes, dtype=torch.uint8)).eq(0).all()


@pytest.mark.parametrize("name", GGML)
def test_geometry_is_ggmls(name):
    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name]
    assert format.ggml_type == kind.value
    assert (format.block_size, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("name", GGML)
def test_random_bytes_decode_as_ggufs_do(name):
    format = FORMATS[name]
    rows = np.random.default_rng(0).integers(0, 256, (37, format.row_bytes(1024)), dtype=np.uint8)
    with np.errstate(all="ignore"):  # random scales include infinities and NaNs
        expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    assert np.isfinite(expected).mean() > 0.8
    np.testing.assert_array_equal(format.decode(torch.from_numpy(rows)).numpy(), expected)
