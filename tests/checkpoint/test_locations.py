"""Where weights say that they lie in their files, against what reading them gives; and the page cache."""

import os
import shutil
from contextlib import closing

import pytest
import tiny_models
import torch
from safetensors.torch import save_file

from sluice.checkpoint import open_checkpoint
from sluice.specs.blocks import Attention, Mla

pytest.importorskip("gguf")


def shards(folder, model, target):
    model.save_pretrained(target, max_shard_size="300KB")
    return target


def fused(folder, model, target):
    shutil.copy(folder / "config.json", target)
    save_file(
        {name: tensor.clone() for name, tensor in model.state_dict().items()}, target / "model.safetensors"
    )
    return target


LAYOUTS = {
    "safetensors": lambda folder, model, target: folder,
    "shards": shards,
    "fused": fused,
    "gguf": lambda folder, model, target: tiny_models.write_gguf(model, target / "tiny.gguf"),
    "split": lambda folder, model, target: tiny_models.write_gguf(
        model, target / "tiny.gguf", "Q8_0", shard_tensors=5
    ),
}
CASES = [
    (variant, layout)
    for variant in tiny_models.VARIANTS
    for layout in LAYOUTS
    if layout != "fused" or variant in tiny_models.WITH_EXPERTS
]
TRANSPOSED_EXPERTS = {
    *((variant, layout) for variant in ("gpt_oss", "qwen3_vl_moe") for layout in ("safetensors", "shards")),
    ("gpt_oss", "fused"),
}


def located(weight, first_row, rows):
    location = weight.locate(first_row)
    status = location.file.path.stat()
    assert (location.file.size, location.file.modified_ns) == (status.st_size, status.st_mtime_ns)
    with location.file.path.open("rb") as file:
        file.seek(location.offset)
        stored = torch.frombuffer(bytearray(file.read(rows * weight.row_bytes)), dtype=torch.uint8)
    if location.paired_rows:
        stored = stored.view(-1, location.paired_rows // 2, 2, weight.row_bytes).transpose(1, 2)
    return stored.reshape(rows, -1)


def rearranged(config, layout):
    """The matrices whose rows are not one run of a file."""
    # Gated queries are stored head by head, in turn with their gates. MLA's keys are stored transposed.
    gated = [layer for layer, block in config.numbered(Attention) if block.gated]
    names = {f"blk.{layer}.attn_{part}.weight" for layer in gated for part in ("q", "gate")}
    if layout not in ("gguf", "split"):
        names |= {f"blk.{layer}.attn_k_b.weight" for layer, _ in config.numbered(Mla)}
    return names


@pytest.mark.parametrize(("variant", "layout"), CASES)
def test_a_matrix_lies_where_it_says(tiny_pair, tmp_path, variant, layout):
    with closing(open_checkpoint(LAYOUTS[layout](*tiny_pair(variant), tmp_path))) as checkpoint:
        unlocated, files = set(), set()
        for name, weight in checkpoint.weights.items():
            if len(weight.shape) == 1 or name.endswith(("ssm_conv1d.weight", "ffn_gate_inp_shexp.weight")):
                continue
            if weight.locate is None:
                unlocated.add(name)
                continue
            filled, rows = weight.read(), weight.shape[-2]
            for start in range(0, weight.rows, rows):
                files.add(weight.locate(start).file)
                for skipped in {0, (weight.locate(start).paired_rows or 1) % rows}:
                    expected = filled[start + skipped : start + rows]
                    assert torch.equal(located(weight, start + skipped, len(expected)), expected), name
        transposed = (variant, layout) in TRANSPOSED_EXPERTS
        assert any(name.endswith("_exps.weight") for name in unlocated) == transposed
        if variant in tiny_models.SEEDS:
            assert unlocated == rearranged(checkpoint.config, layout)
        assert (len(files) > 1) == (layout in ("shards", "split"))


def test_a_weight_that_is_quantized_as_it_is_read_lies_nowhere(tiny_model):
    with closing(open_checkpoint(tiny_model("mixtral"), quant="q8_0")) as checkpoint:
        assert checkpoint.weights["blk.0.ffn_up_exps.weight"].locate is None
        assert checkpoint.weights["blk.0.ffn_gate_inp.weight"].locate


def test_a_location_outlasts_the_working_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_model("llama3"))
    with closing(open_checkpoint(".")) as checkpoint:
        monkeypatch.chdir(tmp_path)
        weight = checkpoint.weights["output.weight"]
        assert torch.equal(located(weight, 0, weight.rows), weight.read())


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice on its page cache")
@pytest.mark.parametrize("layout", ["shards", "split"])
def test_forgetting_pages_covers_every_file_and_leaves_it_readable(tiny_pair, tmp_path, monkeypatch, layout):
    advised, advise = set(), os.posix_fadvise

    def record(descriptor, *advice):
        advised.add((os.fstat(descriptor).st_ino, *advice))
        advise(descriptor, *advice)

    monkeypatch.setattr(os, "posix_fadvise", record)
    with closing(
        open_checkpoint(LAYOUTS[layout](*tiny_pair("llama3"), tmp_path), quant="q8_0")
    ) as checkpoint:
        before = checkpoint.weights["output.weight"].read()
        checkpoint.forget_pages()
        assert torch.equal(checkpoint.weights["output.weight"].read(), before)
    checkpoint.forget_pages()
    files = [*tmp_path.glob("*.safetensors"), *tmp_path.glob("*.gguf")]
    assert advised == {(path.stat().st_ino, 0, 0, os.POSIX_FADV_DONTNEED) for path in files}
