"""GGUF output, held to the gguf package's reader, to llama.cpp where that is at hand, and to a round trip."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import engines
import gguf
import llama_tools
import numpy as np
import pytest
import tiny_conversion
import tiny_drafts
import tiny_models
import torch
from conversions import assert_same_text, streamed
from draft_files import rounded
from parity import PROMPT, assert_agrees, logits_of

from sluice.checkpoint import open_checkpoint
from sluice.tools.convert.run import convert


def read(path):
    """The file's metadata, and its tensors as float32, by the gguf package alone."""
    reader = gguf.GGUFReader(path)
    tensors = {
        tensor.name: torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in reader.tensors
    }
    return reader, tensors


def converted(source, path, **options):
    convert(str(source), str(path), threads=1, device="cpu", **options)
    return path


def typed_keys(reader):
    return {key: (field.types, field.contents()) for key, field in reader.fields.items() if key.islower()}


@pytest.mark.filterwarnings("ignore:llama.cpp ignores the sliding window")
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_it_holds_what_llama_cpps_converter_writes(tiny_pair, tmp_path, variant):
    folder, model = tiny_pair(variant)
    reader, tensors = read(path := converted(folder, tmp_path / "model.gguf"))
    twin, expected = read(tiny_models.write_gguf(model, tmp_path / "twin.gguf", "F32"))
    torch.testing.assert_close(tensors, expected)
    keys = typed_keys(reader)
    for key, (types, value) in typed_keys(twin).items():
        if not (key.endswith(".feed_forward_length") and variant == "qwen3_moe"):  # which has no dense layer
            assert keys[key] == (types, pytest.approx(value) if isinstance(value, float) else value), key
    with closing(open_checkpoint(folder)) as source, closing(open_checkpoint(path)) as found:
        tiled = source.config.delta and replace(source.config.delta, tiled=True)
        assert rounded(found.config) == rounded(replace(source.config, delta=tiled))
        assert_same_text(found, source)


def distance_from_llama_cpp(path):
    tokens, expected = llama_tools.last_logits(path, tiny_models.CORPUS[:90])
    with engines.load(path, "cpu-reference") as engine:
        assert engine.encode(tiny_models.CORPUS[:90]) == tokens
        return float((engine.logits(tokens)[-1] - expected).norm() / expected.norm())


@pytest.mark.filterwarnings("ignore:llama.cpp ignores the sliding window", "ignore:the MTP head")
@pytest.mark.parametrize("quant", [None, "q4_k", "int4", "fp4", "mxfp4"])
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_llama_cpp_gives_the_same_logits(tiny_pair, tmp_path, variant, quant):
    llama_tools.program("llama-debug")
    folder, model = tiny_pair(variant)
    if variant.startswith(("qwen3_5", "deepseek")):
        tiny_drafts.add_mtp(folder, model, folder := tmp_path / "with head")
    distance = distance_from_llama_cpp(converted(folder, tmp_path / "model.gguf", quant=quant))
    print(variant, quant, f"{distance:.2e}")
    assert distance < (0.003 if quant is None else 0.06)
