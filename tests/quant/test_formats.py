"""Every reference decoder, against the gguf package's."""

import numpy as np
import pytest
import torch

from sluice.quant.formats import FORMATS

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("name", FORMATS)
def test_geometry_is_ggmls(name):
    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name]
    assert format.ggml_type == kind.value
    assert (format.block_size, format.block_bytes) == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("name", FORMATS)
def test_random_bytes_decode_as_ggufs_do(name):
    format = FORMATS[name]
    rows = np.random.default_rng(0).integers(0, 256, (37, format.row_bytes(1024)), dtype=np.uint8)
    with np.errstate(all="ignore"):  # random scales include infinities and NaNs
        expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_array_equal(format.decode(torch.from_numpy(rows)).numpy(), expected)
