"""Quantized checkpoints from the packages that define their layouts. A test skips if its package is absent.

A maker reads the model in `source` and writes `folder`. It returns each quantized matrix by its name,
as float32 from the package's own dequantizer. docs/internals/contributing.md says how to install them.
"""

import contextlib
import copy
import importlib
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from quantized_files import LINEAR, mxfp4, save
from safetensors.torch import load_file

WEIGHTS = "model.safetensors"
TEXT = Path(__file__).parents[1] / "data" / "sample.txt"


def make(maker, source, folder):
    """Write `folder`/quantized, and `folder`/twin with the maker's values for it as float32."""
    with contextlib.chdir(folder):  # GPTQModel writes its logs there.
        values = maker(source, quantized := folder / "quantized")
    modules, plain = {name.rpartition(".")[0] for name in values}, load_file(source / WEIGHTS)
    others = {
        name: tensor.float()
        for name, tensor in load_file(quantized / WEIGHTS).items()
        if name.rpartition(".")[0] not in modules or (name.endswith(".bias") and name in plain)
    }
    assert len(values) >= 7
    return quantized, _write(source, folder / "twin", others | values)


def _write(source, folder, tensors, **settings):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
    save(tensors, folder / WEIGHTS)
    stated = json.loads((source / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(stated))
    return folder


def _model(source, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).requires_grad_(False)


def _add_tokenizer(source, folder):
    for path in source.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)


def samples(source):
    """Return token ids as `[samples, 1, tokens]`."""
    tokens = (
        tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT.read_text("utf-8")).ids
    )
    return torch.tensor(tokens[:1024]).view(4, 1, -1)


def _each_matrix(source, folder, pack, settings, within="layers"):
    """Quantize matrix by matrix, for packages whose packers run here though their model loaders do not."""
    tensors, values = load_file(source / WEIGHTS), {}
    for name in [name for name in tensors if LINEAR.fullmatch(name) and within in name]:
        own, values[name] = pack(tensors.pop(name).float())
        tensors |= {name.removesuffix("weight") + last: each for last, each in own.items()}
    _write(source, folder, tensors, quantization_config=settings)
    return values


def _inner_module(name):
    """Import a module without running its packages' `__init__`, which need a transformers of 2024."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.util.find_spec(package) or pytest.skip(f"needs the package {package}")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def _linear(matrix):
    linear = torch.nn.Linear(*matrix.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(matrix)
    return linear


def compressed_tensors(source, folder, preset, **changes):
    """Quantize as llm-compressor does with its min-max observer. `changes` alter the preset's weights."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model, scheme = _model(source), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for module in modules.values():
        _observe(module, quantization.utils)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    _add_tokenizer(source, folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.float() for name, module in modules.items()}


def _observe(module, utils):
    weight, stated = module.weight, module.quantization_scheme.weights
    whole_rows = len(weight) if stated.strategy == "tensor" else 1
    tile = stated.block_structure or (whole_rows, stated.group_size or weight.shape[1])
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0]
        for sign in (1, -1)
    )
    if (second := getattr(module, "weight_global_scale", None)) is not None:
        second.copy_(utils.generate_gparam(low.min(), high.max()))
    scales, zeros = utils.calculate_qparams(low, high, stated, second)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))


def modelopt(source, folder, preset):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    def calibrate(model):
        for sample in samples(source):
            model(sample)

    model = _model(source, torch.bfloat16)
    quantization.quantize(model, copy.deepcopy(getattr(quantization, f"{preset}_CFG")), calibrate)
    export_hf_checkpoint(model, export_dir=folder)
    _add_tokenizer(source, folder)
    tensors = load_file(folder / WEIGHTS)
    names = [name for name in tensors if f"{name}_scale" in tensors]
    return {
        name: _modelopt_values(*(tensors.get(name + end) for end in ("", "_scale", "_scale_2")))
        for name in names
    }


def _modelopt_values(codes, scale, second):
    from modelopt.torch.quantization import qtensor

    if codes.dtype == torch.uint8:
        kind, columns = qtensor.MXFP4QTensor if second is None else qtensor.NVFP4QTensor, 2 * codes.shape[1]
        packed, group = (
            kind(torch.Size((len(codes), columns)), torch.float32, codes),
            columns // scale.shape[1],
        )
        scale = scale.view(-1, 1) if second is None else scale
        return packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: group})
    if scale.dtype == torch.uint8:
        return qtensor.MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    packed = qtensor.FP8QTensor(codes.shape, torch.float32, codes)
    if scale.ndim == 4:
        return packed.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return packed.dequantize(scale=scale.view(-1, 1))


@torch.compiler.set_stance("force_eager")
def gptqmodel(source, folder, **settings):
    """Run the whole of GPTQ, with calibration."""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default fails with fewer than three cores.
    os.environ.setdefault("GPTQMODEL_DISABLE_PACK_EXT", "1")  # It would compile that extension.
    package = pytest.importorskip("gptqmodel")
    config = package.QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    model = package.GPTQModel.load(str(source), config, dtype=torch.float16)
    model.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in samples(source)])
    model.save(str(folder))
    is_awq = settings.get("method") == "awq"
    backend = package.BACKEND.AWQ_TORCH if is_awq else package.BACKEND.GPTQ_TORCH
    model = package.GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    return {
        f"{name}.weight": (
            each(torch.eye(each.in_features)) if is_awq else each.dequantize_weight()
        ).T.float()
        for name, each in model.named_modules()
        if hasattr(each, "qweight")
    }


def _rounded(matrix, bits, group, symmetric):
    """Round to the nearest of a group's levels. No zero point is 0, which AutoGPTQ's packer garbles."""
    groups, top = matrix.view(len(matrix), -1, group), 2**bits - 1
    high, low = groups.amax(-1), groups.amin(-1)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(1, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return ((codes - zeros[..., None]) * scales[..., None]).view_as(matrix), scales, zeros


def auto_gptq(source, folder, bits, group, symmetric, reordered=False):
    module = _inner_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def pack(matrix):
        rows, columns = matrix.shape
        order = torch.randperm(columns) if reordered else torch.arange(columns)
        values, scales, zeros = _rounded(matrix[:, order], bits, group, symmetric)
        layer = module.QuantLinear(bits, group, columns, rows, bias=True)
        layer.pack(
            _linear(values[:, order.argsort()]).half(), scales, zeros, (order.argsort() // group).int()
        )
        tensors, layer.autogptq_cuda_available = layer.state_dict(), False
        return tensors, layer.float()(torch.eye(columns)).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    return _each_matrix(source, folder, pack, settings | {"desc_act": reordered})


def autoawq(source, folder, group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "accelerate", ModuleType("accelerate"))  # The packer does not use it.
        module = _inner_module("awq.modules.linear.gemm")

    def pack(matrix):
        values, scales, zeros = _rounded(matrix, 4, group, symmetric=False)
        layer = module.WQLinear_GEMM.from_linear(_linear(values), 4, group, False, scales.T, zeros.T)
        values = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return layer.state_dict(), values.T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return _each_matrix(source, folder, pack, settings)


def transformers_fp8(source, folder, **settings):
    from transformers.integrations import finegrained_fp8

    owner = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))

    def pack(matrix):
        tensors = finegrained_fp8.Fp8Quantize(owner).convert({"x.weight": matrix})
        codes, scales = tensors["x.weight"], tensors["x.weight_scale_inv"]
        values = finegrained_fp8.Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return _each_matrix(source, folder, pack, owner.quantization_config.to_dict())


def transformers_mxfp4(source, folder):
    """Its packer needs a GPU, so only the values are its own."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(matrix):
        tensors, _ = mxfp4(matrix, blocks=True)
        stacks = (tensors[name][None] for name in ("weight_blocks", "weight_scales"))
        return tensors, convert_moe_packed_tensors(*stacks, dtype=torch.float32)[0].T

    return _each_matrix(source, folder, pack, transformers.Mxfp4Config().to_dict(), "experts")
