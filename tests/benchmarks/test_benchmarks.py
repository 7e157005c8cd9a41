"""The scripts in benchmarks/."""

import json
import math
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import chart
import compare
import format_speed
import formats
import gguf
import limits
import numpy as np
import pytest
import random_model
import torch
from model_shapes import SHAPES
from model_tensors import MIX, tensors
from random_blocks import random_blocks
from random_model import QUANTS, write_model
from random_weights import TYPES

import sluice
from sluice.checkpoint import open_checkpoint
from sluice.commands.bench.llama_cpp import PROGRAMS
from sluice.commands.bench.regression import Baseline
from sluice.commands.bench.throughput import Workload
from sluice.quant.formats import FORMATS
from sluice.specs.blocks import Moe

# Stands in for both of llama.cpp's programs: 100 tokens a second, and each command line logged.
FAKE_LLAMA_CPP = """
import json, pathlib, sys
with open(pathlib.Path(__file__).with_name("calls"), "a") as log:
    print(json.dumps(sys.argv), file=log)
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "-npl" in flags:
    for run, _ in enumerate(flags["-npl"].split(",")):
        print(json.dumps({"speed_tg": 100 if run else 1}))
else:
    tests = [(int(p), 0) for p in flags["-p"].split(",")] + [(0, int(n)) for n in flags["-n"].split(",")]
    for p, n in filter(any, tests):
        samples = [100] * int(flags["-r"])
        print(json.dumps({"n_prompt": p, "n_gen": n, "n_depth": int(flags["-d"]), "samples_ts": samples}))
"""


def shrunk(name):
    shape = replace(SHAPES[name], hidden=256, feed_forward=288, heads=4, kv_heads=2, vocabulary=320)
    experts = shape.experts and replace(shape.experts, count=16, width=min(shape.experts.width, 1024))
    sliding = shape.sliding and replace(shape.sliding, kv_heads=shape.sliding.kv_heads and 4)
    delta = shape.delta and replace(shape.delta, key_heads=2, value_heads=4)
    shape = replace(shape, layers=shape.attention_interval, experts=experts, delta=delta, sliding=sliding)
    if shape.latent:
        experts = replace(experts, width=256, shared_width=256)
        latent = replace(shape.latent, heads=4, query_rank=256)
        return replace(shape, layers=2, kv_heads=1, experts=experts, latent=latent)
    return shape


@pytest.fixture
def programs(tmp_path):
    for name in PROGRAMS:
        (tmp_path / name).write_text(f"#!/usr/bin/env python3\n{FAKE_LLAMA_CPP}")
        (tmp_path / name).chmod(0o755)
    return tmp_path


def calls(programs):
    return [" ".join(json.loads(line)) for line in (programs / "calls").read_text().splitlines()]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_a_model_is_written_in_every_type_of_ggmls(tmp_path, kind):
    write_model(shrunk("llama-3.1-8b"), tmp_path / "model.gguf", quant=kind.name)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    whole, narrow = stored["blk.0.ffn_up.weight"], stored["blk.0.ffn_down.weight"]
    assert kind.name in QUANTS and whole.tensor_type == kind
    for tensor in (whole, narrow):
        weights = FORMATS[tensor.tensor_type.name].decode(torch.tensor(tensor.data).view(torch.uint8))
        assert weights.std().item() == pytest.approx(weights.shape[1] ** -0.5, rel=0.2)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.block_size > 1])
def test_random_blocks_have_the_deviation_asked_for(name):
    torch.manual_seed(0)
    weights = FORMATS[name].decode_blocks(random_blocks(name, 4096, 0.01)) * 100
    assert weights.std().item() == pytest.approx(1, abs=0.05)
    assert weights.mean(1).std() < 0.3
    assert 0.02 < FORMATS[name].decode_blocks(random_blocks(name, 256)).std() < 1


def test_the_table_of_formats_has_recipes_and_files(tmp_path, monkeypatch, capsys):
    base, other, text = tmp_path / "base.gguf", tmp_path / "other.gguf", tmp_path / "text"
    write_model(shrunk("llama-3.1-8b"), base, quant="F16")
    write_model(shrunk("llama-3.1-8b"), other, quant="F16", seed=1)
    text.write_text("The river runs through the gate.")
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["formats.py", *map(str, (base, text, other)), "-q", "q8_0", "q4_k"])
    formats.main()
    rows = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[0] for row in rows] == ["Base", "`q8_0`", "`q4_k`", "other.gguf"]
    bits, losses = [float(row[2]) for row in rows], [float(row[3].split()[0]) for row in rows[1:]]
    assert bits[0] == bits[3] == pytest.approx(16, abs=0.1) and bits[1] == pytest.approx(8.5, abs=0.1)
    assert 0 < losses[0] < losses[1] < losses[2]


def test_the_table_of_speeds_counts_each_formats_bytes():
    """It runs in a process of its own, since it forks."""
    script = (
        "import dataclasses, format_speed; shapes = format_speed.SHAPES;"
        "sizes = dict(layers=1, hidden=256, feed_forward=256, heads=2, kv_heads=2, vocabulary=320);"
        "shapes['tiny'] = dataclasses.replace(shapes['llama-3.1-8b'], **sizes); format_speed.main()"
    )
    command = [sys.executable, "-c", script, "tiny", "q8_0", "--device=cpu", "--together=2", "-p8", "-n4"]
    table = subprocess.check_output(command, cwd=Path(compare.__file__).parent, text=True)
    base, other = (line[2:-2].replace("%", "").split(" | ") for line in table.splitlines()[2:])
    assert (base[:2], base[4:6], other[:2]) == (["Q4_K", "4.50"], ["100", "100"], ["Q8_0", "8.50"])
    assert int(other[5]) == pytest.approx(int(other[4]) * 8.5 / 4.5, rel=0.02, abs=2)


def test_the_mix_is_that_of_llama_3_8b_q4_k_m():
    kinds = Counter(kind.name for _, _, kind in tensors(SHAPES["llama-3.1-8b"], MIX))
    assert kinds == {"F32": 65, "Q4_K": 193, "Q6_K": 33}


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-2-7b", 6.74),
        ("qwen3.5-9b", 8.95),
        ("qwen3.8-27b", 26.9),
        ("qwen3.6-35b-a3b", 34.66),
        ("qwen3.5-397b-a17b", 396.35),
        ("llama-3.3-70b", 70.55),
        ("deepseek-v3", 671.03),
        ("kimi-k2.5", 1026.41),
    ],
)
def test_a_shape_has_the_weights_of_its_published_text_model(name, billions):
    count = sum(math.prod(dimensions) for _, dimensions, _ in tensors(SHAPES[name], MIX))
    assert round(count / 1e9, 2) == billions


@pytest.mark.parametrize("name", SHAPES)
def test_sluice_runs_a_random_model(tmp_path, name):
    write_model(shrunk(name), tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]
    with sluice.Engine(tmp_path / "model.gguf", context=128) as engine:
        assert engine.decode(engine.encode("Grüße, world")) == "Grüße, world"
        divisor = SHAPES[name].scales.logits if SHAPES[name].scales else 1 / (SHAPES[name].logit_scale or 1)
        # Granite's loud, tied embedding gives each token one large logit, for itself.
        assert engine.logits(range(16)).std().item() * divisor == pytest.approx(1, abs=0.4)


@pytest.mark.parametrize("name", ["kimi-k2.5", "qwen3.5-397b-a17b"])
def test_a_sparse_file_differs_only_in_its_routed_experts(tmp_path, monkeypatch, name):
    monkeypatch.setitem(SHAPES, name, shrunk(name))
    monkeypatch.setattr(random_model, "MAX_PIECE", 3 * 256 * SHAPES[name].experts.width)
    whole, sparse = tmp_path / "whole.gguf", tmp_path / "sparse.gguf"
    for arguments in ([whole], [sparse, "--sparse"]):
        monkeypatch.setattr(sys, "argv", ["random_model.py", name, "--layers", "1", *map(str, arguments)])
        random_model.main()
    holes = 0
    for full, other in zip(gguf.GGUFReader(whole).tensors, gguf.GGUFReader(sparse).tensors, strict=True):
        if "_exps" in full.name:
            holes += other.n_bytes
            assert not gguf.dequantize(other.data, other.tensor_type).any()
            experts = gguf.dequantize(full.data, full.tensor_type).reshape(16, -1)
            assert experts.std(1) == pytest.approx(int(full.shape[0]) ** -0.5, rel=0.1)
            assert len(np.unique(experts[:, :64], axis=0)) == 16
        else:
            assert np.array_equal(full.data, other.data)
    assert holes and sparse.stat().st_blocks * 512 < sparse.stat().st_size - holes / 2
    with sluice.Engine(sparse, context=128) as engine:
        assert engine.logits(range(16)).std().item() == pytest.approx(1, abs=0.3)


def test_a_sparse_models_router_favours_no_expert(tmp_path):
    shape = shrunk("kimi-k2.5")
    shape = replace(shape, experts=replace(shape.experts, count=384))
    write_model(shape, tmp_path / "model.gguf", sparse=True)
    with closing(open_checkpoint(tmp_path / "model.gguf")) as checkpoint:
        assert [(layer, moe.shape.sigmoid) for layer, moe in checkpoint.config.numbered(Moe)] == [(1, True)]
        embedding, attended = (
            checkpoint.weights[name].decode() for name in ("token_embd.weight", "blk.1.attn_output.weight")
        )
        assert embedding.norm(dim=1).mean() > 4 * attended.norm()  # so that a token, not its context, chooses
        router, bias = (
            checkpoint.weights[f"blk.1.{name}"].decode()
            for name in ("ffn_gate_inp.weight", "exp_probs_b.bias")
        )
    hidden = torch.randn(4800, shape.hidden, generator=torch.Generator().manual_seed(0))
    counts = ((hidden @ router.T).sigmoid() + bias).topk(8).indices.flatten().bincount(minlength=384)
    assert counts.min() > 30 and counts.max() < 200  # of 100 on average


def test_the_cpu_table_alternates_the_engines(programs, monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "smollm2-135m", shrunk("smollm2-135m"))
    arguments = ["cpu", "--rows", "smollm2", "--models", programs / "models", "--llama-cpp", programs]
    monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, arguments)])
    compare.main()
    out, err = capsys.readouterr()
    decode, prefill = (line.split(" | ") for line in out.splitlines()[-2:])
    assert (decode[1], decode[3], decode[7]) == ("decode 64", "100.0", "1.20x")
    assert (prefill[1], prefill[3], prefill[7]) == ("prefill 256", "100.0", "1.80x")
    turns = [line.partition(",")[0] for line in err.splitlines() if "decode" in line]
    assert turns == ["Sluice", "llama.cpp"] * 3


def test_the_gpu_rows_load_llama_cpp_three_times(programs):
    workloads = [row.workload for row in compare.select("cuda", ["llama"])]
    readings = compare.LlamaCpp(programs, programs / "model.gguf", "cuda", 4).measure(workloads, 3)
    assert readings == {workload: [100] * 3 for workload in workloads}
    shallow, deep, batched = calls(programs)
    assert "-fa 1 -p 0,512,4096 -n 0,128 -d 0" in shallow and "-ub 2048" in shallow
    assert "-d 16384" in deep
    assert "-npl 16,16,16,16" in batched and "-ub" not in batched.split()


def test_a_cut_model_runs_only_when_asked_for_and_has_a_ratio_for_its_floor():
    (row,) = compare.select("cuda", ["deepseek"])
    assert row not in compare.select("cuda", [])
    assert compare.table_line(row, "m", 2100, 1000).endswith("| 2.20x | **no** |")


def test_only_the_dense_qwen_has_the_converters_merged_tensors():
    dense, mixture = (
        {name.removeprefix("blk.0."): size for name, size, _ in tensors(SHAPES[shape], MIX)}
        for shape in ("qwen3.8-27b", "qwen3.6-35b-a3b")
    )
    merged = {"attn_qkv_gate.weight": (10240 + 6144, 5120), "ssm_beta_alpha.weight": (96, 5120)}
    parts = {f"{name}.weight" for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")}
    assert merged.items() <= dense.items() and not parts & dense.keys()
    assert parts <= mixture.keys() and not merged.keys() & mixture.keys()


def test_a_floor_is_a_speed_on_the_gpu_and_a_ratio_on_the_cpu():
    (gpu,), (cpu,) = compare.select("cuda", ["8b decode 128"]), compare.select("cpu", ["135m prefill"])
    assert compare.table_line(gpu, "m", 459, 100, 918).endswith("| 4.59x | 918 | 50% | 460 | **no** |")
    assert compare.table_line(gpu, "m", 461, None).endswith("| 460 | yes |")
    assert compare.table_line(cpu, "m", 190, 100).endswith("| 1.90x |  |  | 1.80x | yes |")
    assert compare.table_line(cpu, "m", 130, None).endswith("| 1.80x |  |")


def test_the_limits_count_what_the_8b_file_holds(tmp_path):
    """Its blocks are 4.617 GB without the embedding, and its layers have 6.98 billion weights."""
    format_speed.write_skeleton("llama-3.1-8b", tmp_path / "model.gguf")
    model = open_checkpoint(tmp_path / "model.gguf")
    assert limits.weight_bytes(model) == pytest.approx(4.617e9, rel=1e-3)
    deep = Workload(new_tokens=2, depth=16383, batch=2)
    assert limits.step_bytes(model, deep) - limits.weight_bytes(model) == 4 << 30
    assert limits.token_flops(model, Workload(4096)) == pytest.approx(2 * 6.98e9 + 2**30, rel=1e-3)


def test_the_chart_is_that_of_the_documented_table():
    page = (chart.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    assert [row["Work"] for row in chart.read_rows(page)] == [row.work for row in compare.select("cuda", [])]
    assert chart.draw(page) == (chart.DOCS / "speed.svg").read_text()


def test_the_h100_baseline_names_the_model_that_compare_writes():
    file = Path(compare.__file__).parent / "baselines/h100-llama-3.1-8b.json"
    (run,) = Baseline(file.name, file.read_text()).runs
    assert run["model"] == f"build/models/llama-3.1-8b-{compare.QUANTS['llama-3.1-8b'].lower()}.gguf"
