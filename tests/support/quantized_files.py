"""Quantized safetensors in the published layouts, packed a bit at a time with none of Sluice's code.

A packer takes a float32 matrix. It gives the module's tensors by their last names, and the values they mean.
"""

import json
import re
import shutil
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from sluice.checkpoint.quantized.modules import Repacker
from sluice.checkpoint.quantized.settings import read_quantization
from sluice.checkpoint.safetensors.header import read_entries
from sluice.checkpoint.weight_files import WeightFiles
from sluice.util.fields import Fields

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn
LINEAR = re.compile(
    r".*(_proj|_proj_with_mqa|in_proj_(qkv|z|qkvz)|\.w[123]|put_linear|mtp\.fc|lm_head)(\.weight)?"
)


def bit_stream(codes, bits, dtype=np.int32):
    """Pack each row's codes end to end, lowest bit first."""
    stream = np.unpackbits(codes.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % (8 * np.dtype(dtype).itemsize))))
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").copy().view(dtype))


def _peaks(matrix, rows, columns):
    return torch.nn.functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0].clamp(
        min=1e-4
    )


def _tiled(scales, rows, columns, matrix):
    full = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return full[: len(matrix), : matrix.shape[1]]


def fp8(matrix, tile=(None, None), name="weight_scale", shape=None, dtype=torch.float32):
    rows, columns = (size or whole for size, whole in zip(tile, matrix.shape, strict=True))
    scales = (_peaks(matrix, rows, columns) / 440).to(dtype)
    codes = (matrix / _tiled(scales, rows, columns, matrix)).to(E4M3)
    tensors = {"weight": codes, name: scales if shape is None else scales.view(shape(*scales.shape))}
    return tensors | {"input_scale": torch.ones(())}, codes.float() * _tiled(scales, rows, columns, matrix)


def _fp4(matrix, scales, group):
    steps = _tiled(scales, 1, group, matrix)
    codes = torch.bucketize((matrix / steps).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    return bit_stream(codes + 8 * (matrix < 0), 4, np.uint8), E2M1[codes] * matrix.sign() * steps


def nvfp4(matrix, divided=False, group=16):
    second = matrix.abs().max() / (6 * 440)
    scales = (_peaks(matrix, 1, group) / 6 / second).to(E4M3)
    codes, values = _fp4(matrix, scales.float() * second, group)
    if divided:
        tensors = {
            "weight_packed": codes,
            "weight_global_scale": 1 / second[None],
            "input_global_scale": second,
        }
    else:
        tensors = {"weight": codes, "weight_scale_2": second, "input_scale": second.clone()}
    return tensors | {"weight_scale": scales}, values


def mxfp4(matrix, blocks=False):
    exponents = (_peaks(matrix, 1, 32) / 6).log2().ceil()
    codes, values = _fp4(matrix, exponents.exp2(), 32)
    scales = (exponents + 127).to(torch.uint8)
    if blocks:
        return {"weight_blocks": codes.view(len(codes), -1, 16), "weight_scales": scales}, values
    return {"weight_packed": codes, "weight_scale": scales}, values


def integers(matrix, bits, group, symmetric, reordered=False, dtype=torch.float16):
    """Return unsigned codes, scales, zero points, each column's group, and the values."""
    columns, generator = matrix.shape[1], torch.Generator().manual_seed(len(matrix))
    group, middle = group or columns, 1 << bits - 1
    order = torch.randperm(columns, generator=generator) if reordered else torch.arange(columns)
    index = order.argsort() // group
    scales = (_peaks(matrix[:, order], 1, group) / (middle - 0.5)).to(dtype)
    zeros = middle + torch.randint(-1, 2, scales.shape, generator=generator) * (not symmetric)
    steps = scales.float()[:, index]
    codes = ((matrix / steps).round() + zeros[:, index]).clamp(0, 2 * middle - 1).long()
    return codes, scales, zeros, index.int(), (codes - zeros[:, index]) * steps


def compressed(matrix, bits=4, group=128, symmetric=True, reordered=False, packed=True):
    codes, scales, zeros, index, values = integers(matrix, bits, group, symmetric, reordered, torch.bfloat16)
    if packed:
        tensors = {"weight_packed": bit_stream(codes, bits), "weight_shape": torch.tensor(matrix.shape)}
        zeros = bit_stream(zeros.T, bits).T
    else:
        middle = 1 << bits - 1
        tensors, zeros = {"weight": (codes - middle).to(torch.int8)}, (zeros - middle).to(torch.int8)
    tensors |= {} if symmetric else {"weight_zero_point": zeros}
    return tensors | {"weight_scale": scales} | ({"weight_g_idx": index} if reordered else {}), values


def gptq(matrix, bits=4, group=128, symmetric=True, reordered=False, version=1):
    codes, scales, zeros, index, values = integers(matrix, bits, group, symmetric, reordered)
    zeros = bit_stream(zeros.T - int(version == 1), bits)
    return {"qweight": bit_stream(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": index}, values


def awq(matrix, group=128):
    def words(lines):
        return bit_stream(lines.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    codes, scales, zeros, _, values = integers(matrix, 4, group, symmetric=False)
    return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}, values


def compressed_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def _compressed(bits=4, group=128, symmetric=True, reordered=False, packed=True):
    stated = {"num_bits": bits, "type": "int", "group_size": group, "symmetric": symmetric}
    stated["actorder"] = "group" if reordered else None
    config = compressed_config("pack-quantized" if packed else "int-quantized", **stated)
    options = {"bits": bits, "group": group, "symmetric": symmetric, "reordered": reordered, "packed": packed}
    return partial(compressed, **options), config


def _gptq(bits=4, group=128, symmetric=True, reordered=False, version=1):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric}
    config |= {"desc_act": reordered, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    options = {"bits": bits, "group": group, "symmetric": symmetric, "reordered": reordered}
    return partial(gptq, **options, version=version), config


def _awq(group):
    return partial(awq, group=group), {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "version": "GEMM",
    }


def _fp8(config, **options):
    return partial(fp8, **options), config


_BLOCK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
_FLOATS = partial(compressed_config, "float-quantized", num_bits=8, type="float")
_FP4 = partial(compressed_config, num_bits=4, type="float")

# Each has a packer, its `quantization_config`, and the format of a matrix whose rows are a multiple of 256.
LAYOUTS = {
    "fp8-block": (*_fp8(_BLOCK, tile=(128, 128), name="weight_scale_inv"), "FP8"),
    "fp8-block-bf16": (*_fp8(_BLOCK, tile=(128, 128), name="weight_scale_inv", dtype=torch.bfloat16), "FP8"),
    "fp8-tensor": (*_fp8({"quant_method": "fp8"}, shape=lambda *_: ()), "FP8"),
    "fbgemm": (*_fp8({"quant_method": "fbgemm_fp8"}, tile=(1, None)), "FP8"),
    "modelopt-fp8-channel": (
        *_fp8({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, tile=(1, None), shape=lambda rows, _: (rows,)),
        "FP8",
    ),
    "modelopt-fp8-block": (
        *_fp8(
            {"quant_algo": "fp8_pb_wo"}, tile=(128, 128), shape=lambda rows, columns: (rows, 1, columns, 1)
        ),
        "FP8",
    ),
    "compressed-fp8-block": (*_fp8(_FLOATS(block_structure=[96, 64]), tile=(96, 64)), "FP8"),
    "compressed-fp8-group": (*_fp8(_FLOATS(group_size=32), tile=(1, 32)), "Q8_0"),
    "modelopt-nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4_256"),
    "modelopt-nvfp4-32": (partial(nvfp4, group=32), {"quant_algo": "W4A8_NVFP4_FP8"}, "NVFP4_256"),
    "compressed-nvfp4": (
        partial(nvfp4, divided=True),
        _FP4("nvfp4-pack-quantized", group_size=16),
        "NVFP4_256",
    ),
    "compressed-mxfp4": (mxfp4, _FP4("mxfp4-pack-quantized", group_size=32), "MXFP4"),
    "mxfp4": (partial(mxfp4, blocks=True), {"quant_method": "mxfp4"}, "MXFP4"),
    "int4": (*_compressed(), "INT4"),
    "int4-channel": (*_compressed(group=None, symmetric=False), "INT4"),
    "int4-32": (*_compressed(group=32), "Q4_0"),
    "int4-asymmetric": (*_compressed(symmetric=False), "INT4"),
    "int4-64-asymmetric": (*_compressed(group=64, symmetric=False), "Q4_1"),
    "int4-16": (*_compressed(group=16), "Q8_0"),
    "int4-reordered": (*_compressed(symmetric=False, reordered=True), "Q8_0"),
    "int4-bytes": (*_compressed(symmetric=False, packed=False), "INT4"),
    "int3-asymmetric": (*_compressed(3, symmetric=False), "INT4"),
    "int6-asymmetric": (*_compressed(6, 64, symmetric=False), "Q8_0"),
    "int8-packed": (*_compressed(8), "Q8_0"),
    "int8": (*_compressed(8, None, packed=False), "Q8_0"),
    "int8-asymmetric": (*_compressed(8, None, symmetric=False, packed=False), "F16"),
    "gptq": (*_gptq(), "INT4"),
    "gptq-channel": (*_gptq(group=None, symmetric=False), "INT4"),
    "gptq-32": (*_gptq(group=32), "Q4_0"),
    "gptq-v2-64": (*_gptq(group=64, symmetric=False, version=2), "Q4_1"),
    "gptq-reordered": (*_gptq(symmetric=False, reordered=True), "Q8_0"),
    "gptq-8": (*_gptq(8), "Q8_0"),
    "gptq-8-reordered": (*_gptq(8, reordered=True), "F16"),
    "gptq-3": (*_gptq(3, symmetric=False), "INT4"),
    "gptq-3-32": (*_gptq(3, 32), "Q4_0"),
    "gptq-2": (*_gptq(2, 64, symmetric=False), "Q4_1"),
    "awq": (*_awq(128), "INT4"),
    "awq-32": (*_awq(32), "Q4_1"),
}


def save(tensors, path):
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path, {"format": "pt"})


@contextmanager
def opened_module(folder, tensors, config):
    """Return the weight of one module, from its tensors by their last names."""
    save({f"module.{name}": tensor for name, tensor in tensors.items()}, folder / "module.safetensors")
    files, stated = WeightFiles(), read_quantization(Fields("config.json", {"quantization_config": config}))
    try:
        entries = read_entries([folder / "module.safetensors"], files)
        [entry] = Repacker(stated, files, lambda bias: False).entries("the model", entries)
        yield entry.weight()
    finally:
        files.close()


def _packed_stack(packer, stack, alternating):
    half = stack.shape[1] // 2
    order = torch.arange(2 * half).view(2, half).T.flatten() if alternating else torch.arange(stack.shape[1])
    each, values = zip(*(packer(matrix[order]) for matrix in stack), strict=True)
    tensors = {name: torch.stack([one[name] for one in each]) for name in each[0]}
    tensors |= {"weight_shape": torch.tensor(stack.shape)} if "weight_shape" in tensors else {}
    return tensors, torch.stack(values)[:, order.argsort()]


def write_quantized(source, folder, layout, *, state=None, choose=None, **settings):
    """Write `folder`/quantized, and `folder`/twin with the same values as float32.

    `choose(name)` gives a linear module's layout, or None. By default all but the head have `layout`.
    """
    state = state or load_file(source / "model.safetensors")
    choose = choose or (lambda name: None if "lm_head" in name else layout)
    tensors, twin = {}, dict(state)
    for name, tensor in state.items():
        if not (LINEAR.fullmatch(name) and choose(name)):
            tensors[name] = tensor
            continue
        packer = LAYOUTS[choose(name)][0]
        if tensor.ndim == 2:
            own, twin[name] = packer(tensor)
        else:
            own, twin[name] = _packed_stack(
                packer, tensor, layout == "mxfp4" and name.endswith("gate_up_proj")
            )
        for last, each in own.items():
            if name.endswith(".weight"):
                tensors[name.removesuffix("weight") + last] = each
            else:
                tensors[name + (last.removeprefix("weight") if "weight" in last else f"_{last}")] = each
    for name, contents in {"quantized": tensors, "twin": twin}.items():
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        save(contents, folder / name / "model.safetensors")
    stated = json.loads((source / "config.json").read_text())
    stated["quantization_config"] = (
        LAYOUTS[layout][1] | {"ignore": ["lm_head", "re:.*in_proj_[ab]$"]} | settings
    )
    (folder / "quantized" / "config.json").write_text(json.dumps(stated))
    return folder / "quantized", folder / "twin"


def assert_holds(weight, values, *, rounded=False):
    """Moving codes loses nothing, but for Q4_1's float16 minimums and the order of float32 products.

    Q8_0's encoder fits by least squares, so one value may be off by up to a step.
    """
    bound = {"Q8_0": 1 / 127, "F16": 5e-4, "BF16": 4e-3}[weight.format.name] if rounded else 3e-7
    bound = 1.5e-3 if weight.format.name == "Q4_1" else bound
    assert weight.shape == values.shape
    assert ((weight.decode() - values).abs() <= bound * values.abs().amax(-1, keepdim=True)).all()
