"""One module in each quantized layout, against the values that it was packed from."""

import re
import tracemalloc
import warnings

import pytest
import quantized_files
import torch
from quantized_files import LAYOUTS, assert_holds, opened_module
from refusals import refusal

from sluice.catalog.files import ModelFile
from sluice.checkpoint.quantized import modules, transposed
from sluice.checkpoint.quantized.settings import read_quantization
from sluice.errors import ModelError
from sluice.util.fields import Fields

ROUNDED = {
    "compressed-fp8-group",
    "int4-16",
    "int8-asymmetric",
    *(name for name in LAYOUTS if "reord" in name),
}
WIDER_CODES = {"int3-asymmetric", "int6-asymmetric", "gptq-3", "gptq-3-32", "gptq-2"}


def matrix(rows=160, columns=512):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, columns, generator=generator) * (0.1 + torch.rand(rows, 1, generator=generator))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_run_of_rows_holds_the_packed_values(tmp_path, monkeypatch, recwarn, layout):
    monkeypatch.setattr(modules, "PIECE_BYTES", 1)
    monkeypatch.setattr(transposed, "CHUNK_BYTES", 20_000)
    packer, config, format = LAYOUTS[layout]
    tensors, values = packer(matrix())
    with opened_module(tmp_path, tensors, config) as weight:
        assert weight.format.name == format
        assert_holds(weight, values, rounded=layout in ROUNDED)
        whole = weight.read()
        monkeypatch.setattr(transposed, "LONGEST_SKIP_BYTES", 0)
        for first, count in [(159, 1), (0, 1), (3, 70), (73, 5), (60, 100), (31, 2)]:
            weight.fill(first, out := torch.empty(count, weight.row_bytes, dtype=torch.uint8))
            assert torch.equal(out, whole[first : first + count])
    assert len(recwarn) == (layout in ROUNDED | WIDER_CODES)
    assert all(("rounded" in str(each.message)) == (layout in ROUNDED) for each in recwarn)


@pytest.mark.parametrize(
    ("layout", "shape", "format", "rounded"),
    [
        ("modelopt-nvfp4", (5, 192), "NVFP4_64", False),
        ("modelopt-nvfp4", (5, 96), "Q8_0", True),
        ("compressed-nvfp4", (5, 48), "F16", True),
        ("fp8-block", (130, 192), "FP8", False),
        ("fp8-block", (130, 160), "Q8_0", True),
        ("int4-asymmetric", (13, 192), "Q4_1", False),
        ("int3-asymmetric", (13, 136), "F16", True),
        ("int4-channel", (1, 96), "Q4_1", False),
        ("gptq", (40, 160), "Q4_0", False),
        ("awq", (40, 200), "F16", True),
    ],
)
def test_rows_and_groups_need_not_be_whole_blocks(tmp_path, recwarn, layout, shape, format, rounded):
    packer, config, _ = LAYOUTS[layout]
    tensors, values = packer(matrix(*shape))
    with opened_module(tmp_path, tensors, config) as weight:
        assert (weight.format.name, len(recwarn)) == (format, rounded)
        assert_holds(weight, values, rounded=rounded)


@pytest.mark.parametrize("layout", ["fp8-block", "compressed-nvfp4", "int4-asymmetric", "gptq-32", "awq"])
def test_the_tensors_are_enough_without_a_config(tmp_path, layout):
    tensors, values = LAYOUTS[layout][0](matrix(192))
    with opened_module(tmp_path, tensors, None) as weight:
        assert_holds(weight, values)


def test_a_version_1_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    tensors, _ = quantized_files.gptq(matrix(), version=2)
    tensors["qzeros"][:] = 0x70F00A05
    with opened_module(tmp_path, tensors, {"quant_method": "gptq", "format": "gptq_v2"}) as weight:
        values = weight.decode()
    tensors["qzeros"] -= 0x11111111
    with opened_module(tmp_path, tensors, {"quant_method": "gptq"}) as weight:
        assert_holds(weight, values)


@pytest.mark.parametrize("factor", [2.0**-24, 2.0**24])
def test_scales_outside_float16s_range_are_widened(tmp_path, factor):
    packer, config, _ = LAYOUTS["int4-32"]
    tensors, values = packer(matrix())
    tensors["weight_scale"] *= factor
    warned = pytest.warns(RuntimeWarning, match=r"BF16, because their scales .* 0\.2 MiB in place of 0\.0")
    with warned, opened_module(tmp_path, tensors, config) as weight:
        assert_holds(weight, values * factor, rounded=True)


def test_dead_rows_do_not_widen_a_matrix(tmp_path):
    packer, config, format = LAYOUTS["int4-32"]
    tensors, values = packer(matrix())
    tensors["weight_scale"][:100] = 1e-9
    with opened_module(tmp_path, tensors, config) as weight:
        assert weight.format.name == format
        assert torch.equal(weight.decode(), values * (torch.arange(160)[:, None] >= 100))


@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_small_reads_of_a_transposed_matrix_share_bounded_passes(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(transposed, "CHUNK_BYTES", 70_000)
    monkeypatch.setattr(transposed, "READ_BYTES", 1 << 14)
    monkeypatch.setattr(transposed, "LONGEST_SKIP_BYTES", 0)
    packer, config, _ = LAYOUTS[layout]
    counts, read_into = [0], ModelFile.read_into

    def counted(file, offset, out):
        counts[0] += len(out)
        read_into(file, offset, out)

    with opened_module(tmp_path, packer(matrix(8192, 256))[0], config) as weight:
        monkeypatch.setattr(ModelFile, "read_into", counted)
        tracemalloc.start()
        rows = sum(len(piece) for _, piece in weight.pieces(torch.empty(4000, dtype=torch.uint8)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert rows == 8192 and counts[0] < 1.1 * weight.nbytes and peak < weight.nbytes / 2


def last(value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("layout", "name", "change", "problem"),
    [
        ("fp8-block", "weight_scale_inv", lambda _: None, "no scales beside it"),
        ("fp8-block", "weight", lambda _: None, "has no weight beside it"),
        ("fp8-block", "weight", lambda each: each.to(torch.float8_e5m2), "'F8_E5M2'"),
        ("fp8-block", "weight", lambda each: each.flatten(), "not a matrix's"),
        ("fp8-block", "weight_scale_inv", lambda _: torch.ones(90, 4), r"fits no matrix of \[160, 512\]"),
        ("fp8-block", "weight_scale_inv", last(torch.nan), "not a finite number"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: None, "has no weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale", lambda each: each.T, "fits no matrix"),
        ("modelopt-nvfp4", "weight_scale", last(-1.0), "negative scale"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(512), "does not scale a matrix's inputs"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros_like, "not a finite number"),
        ("compressed-mxfp4", "weight_scale", lambda _: None, "has no weight_scale"),
        ("int4", "weight_shape", last(5), "not 5 codes"),
        ("int4-bytes", "weight", last(8), "more than the 4 bits"),
        ("int4-32", "weight_scale", last(1e6), "beyond float16's range"),
        ("int4-asymmetric", "weight_zero_point", lambda each: each[1:], "fits no matrix"),
        ("gptq", "qzeros", lambda _: None, "has no qzeros"),
        ("gptq", "g_idx", last(4), "outside the 4"),
        ("gptq", "weight", lambda _: torch.ones(2, 2), "belongs to no layout"),
        ("gptq-32", "qzeros", last(0), "says that it is symmetric"),
        ("awq", "qweight", lambda each: each.T, "unlike GPTQ or AWQ's GEMM"),
    ],
)
def test_a_faulty_module_is_named(tmp_path, layout, name, change, problem):
    def read(tensors):
        with opened_module(tmp_path, tensors, config) as weight:
            weight.read()

    packer, config, _ = LAYOUTS[layout]
    tensors = {name: each.contiguous() for name, each in packer(matrix())[0].items()}
    tensors[name] = change(tensors.get(name))
    with warnings.catch_warnings(action="error"):
        message = refusal({name: each for name, each in tensors.items() if each is not None}, read)
    assert re.search(r"module\.safetensors.*'module\.\w+'.*", message) and re.search(problem, message)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'.*awq, compressed-tensors"),
        ({"group_size": 64, "bits": 4}, "quant_method is None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "rows and columns"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "gptq", "bits": 5}, "bits is 5"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "W4A8_AWQ"}}},
            "W4A8_AWQ",
        ),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24'"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
        (
            {
                "quant_method": "compressed-tensors",
                "transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}},
            },
            "location is 'input'",
        ),
    ],
)
def test_a_method_that_does_not_run_is_refused(settings, problem):
    with pytest.raises(ModelError, match=rf"\Aconfig\.json: .*{problem}.*\Z"):
        read_quantization(Fields("config.json", {"quantization_config": settings}))
