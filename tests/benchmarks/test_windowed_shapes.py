"""The benchmarks' files, rows and limits for the models that have sliding and global layers by turns."""

import math
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

import compare
import engines
import limits
import llama_tools
import pytest
import random_model
import torch
from geforce import rows as projected
from geforce.prompts import cut
from model_files import QUANTS, hollow_file
from model_shapes import SHAPES, WINDOWED
from model_tensors import tensors

from sluice.checkpoint import open_checkpoint
from sluice.commands.bench.llama_cpp import PROGRAMS
from sluice.commands.bench.throughput import Workload
from sluice.kernels.reference import ops
from sluice.planner.cards import CARDS
from sluice.specs.blocks import Attention

# Stands in for llama.cpp's programs. Its expert cache is the faster of its modes.
FAKE_LLAMA_CPP = """#!/bin/sh
echo "$@" >> "$0.calls"
line='{"n_prompt": 0, "n_gen": 128, "n_depth": 0, "samples_ts": [100], "speed_tg": 150}'
printf '%s\\n%s\\n' "$line" "$line"
"""


def narrow(name, **changes):
    """Return two periods of the model's layers, with small matrices."""
    shape = SHAPES[name]
    sliding = replace(shape.sliding, kv_heads=shape.sliding.kv_heads and 2)
    sizes = {"hidden": 256, "feed_forward": 288, "heads": 2, "kv_heads": 1, "vocabulary": 320}
    experts = shape.experts and replace(shape.experts, count=16, width=64)
    layers = 2 * shape.attention_interval
    return replace(shape, **{"layers": layers, "sliding": sliding, "experts": experts, **sizes, **changes})


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """Return a function that gives the file of a whole model, with holes for its weights."""
    folder = tmp_path_factory.mktemp("hollow")
    return lambda name: hollow_file(name, folder)


@pytest.mark.parametrize(
    ("name", "billions", "kinds"),
    [
        ("gemma-3-27b", 27.01, {"F32": 373, "Q4_K": 374, "Q6_K": 61}),
        ("gemma-4-e4b", 7.46, {"BF16": 1, "F32": 321, "Q4_K": 309, "Q6_K": 35}),
        ("gemma-4-12b", 11.91, {"F32": 338, "Q4_K": 284, "Q6_K": 45}),
        ("gemma-4-26b-a4b", 25.23, {"F32": 392, "Q4_K": 192, "Q5_0": 32, "Q6_K": 14, "Q8_0": 28}),
        ("gemma-4-31b", 30.7, {"F32": 422, "Q4_K": 355, "Q6_K": 56}),
        ("gpt-oss-20b", 20.91, {"F32": 289, "MXFP4": 72, "Q8_0": 98}),
        ("gpt-oss-120b", 116.83, {"F32": 433, "MXFP4": 108, "Q8_0": 146}),
        ("muse-glimmer-30b", 27.85, {"F32": 313, "Q4_K": 365, "Q6_K": 53}),
    ],
)
def test_a_shape_has_its_published_weights_in_llama_quantizes_types(name, billions, kinds):
    """`llama-quantize --dry-run` gave the types."""
    stored = list(tensors(SHAPES[name], QUANTS[name]))
    assert round(sum(math.prod(dimensions) for _, dimensions, _ in stored) / 1e9, 2) == billions
    assert Counter(kind.name for _, _, kind in stored) == kinds


@pytest.mark.parametrize("name", WINDOWED)
def test_llama_cpp_reads_a_random_file_as_sluice_does(tmp_path, name):
    llama_tools.program("llama-debug")
    random_model.write_model(narrow(name), path := tmp_path / "model.gguf", quant="F32")
    tokens, expected = llama_tools.last_logits(path, "The gate of the weir is open.")
    with engines.load(path, "cpu-reference") as engine:
        assert (engine.logits(tokens)[-1] - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["gemma-4-26b-a4b", "gpt-oss-20b"])
def test_tokens_spread_over_the_experts_and_do_not_predict_themselves(tmp_path, monkeypatch, name):
    shape, choices, route = narrow(name), [], ops.route
    random_model.write_model(shape, tmp_path / "model.gguf")

    def watched(x, router, step, routes, matmul):
        route(x, router, step, routes, matmul)
        choices.append(routes.choices[routes.choices >= 0])

    monkeypatch.setattr(ops, "route", watched)
    with engines.load(tmp_path / "model.gguf", "cpu-reference") as engine:
        logits = engine.logits(range(128))
    assert (logits.argmax(1) == torch.arange(128)).sum() < 8
    counts = choices[-1].flatten().bincount(minlength=16).float()
    assert counts.sum() >= 128 * shape.experts.used and counts.min() > counts.mean() / 3


def test_a_cut_keeps_whole_periods_and_some_shared_kv(tmp_path, monkeypatch, capsys):
    layers = {name: cut(SHAPES[name]).layers for name in ("gemma-4-31b", "gpt-oss-20b", "qwen3.5-9b")}
    assert layers == {"gemma-4-31b": 12, "gpt-oss-20b": 4, "qwen3.5-9b": 4}
    monkeypatch.setitem(SHAPES, "gemma-4-e4b", narrow("gemma-4-e4b", layers=42))
    command = ["random_model.py", "gemma-4-e4b", str(tmp_path / "model.gguf"), "--layers"]
    monkeypatch.setattr(sys, "argv", [*command, "8"])
    with pytest.raises(SystemExit):
        random_model.main()
    assert "a multiple of 6" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", [*command, "12"])
    random_model.main()
    with closing(open_checkpoint(tmp_path / "model.gguf")) as checkpoint:
        sources = [block.kv_source for block in checkpoint.config.blocks(Attention)]
    assert sources == [None] * 6 + [4] * 5 + [5]


def test_the_limits_follow_windows_and_shared_kv_and_leave_out_the_per_layer_table(hollow):
    """E4B has 35 layers with a window of 512 and 7 global ones. A prompt passes through 20 and 4 of them."""
    with closing(open_checkpoint(hollow("gemma-4-e4b"))) as model:
        table = model.weights["per_layer_token_embd.weight"].nbytes
        assert limits.weight_bytes(model) == sum(each.nbytes for each in model.weights.values()) - table
        cached = limits.step_bytes(model, Workload(new_tokens=2, depth=9999)) - limits.weight_bytes(model)
        assert cached == (35 * 512 * 256 + 7 * 10000 * 512) * 2 * 2 * 2
        scores = 4 * 8 * (20 * 256 * 384 + 4 * 512 * 512)  # A quarter of the window is unfilled, on average.
        attending = limits.token_flops(model, Workload(1024)) - limits.token_flops(model, Workload(1))
        assert attending == pytest.approx(scores, rel=2e-3)
        attention = 2560 * (2 * 8 + 2 * 2) * (20 * 256 + 4 * 512)
        feed_forward, per_layer = 24 * 3 * 2560 * 10240, (2 * 24 + 42) * 2560 * 256
        weights = attention + feed_forward + per_layer
        assert limits.token_flops(model, Workload(1)) == pytest.approx(2 * weights, rel=2e-3)


def test_the_limits_count_the_dense_block_whole_beside_the_chosen_experts(hollow):
    attention = 2816 * (25 * (2 * 4096 + 2 * 2048) + 5 * (2 * 8192 + 1024))
    feed_forward = 30 * 2816 * (3 * 2112 + 8 * 3 * 704 + 128)
    with closing(open_checkpoint(hollow("gemma-4-26b-a4b"))) as model:
        flops = limits.token_flops(model, Workload(1))
    assert flops == pytest.approx(2 * (attention + feed_forward), rel=1e-3)


@pytest.mark.parametrize("name", ["gemma-4-e4b", "gemma-4-31b", "gpt-oss-20b"])
def test_a_projected_row_fits_the_card_and_has_a_share_of_int8_for_its_floor(hollow, name):
    (row,) = projected.select(["rtx-3090"], [name])
    assert projected.planned(row, hollow(name)).speed.prefill_tok_s > 0
    assert row.int8_share == (0.18 if SHAPES[name].experts else 0.45)
    active = {"gemma-4-e4b": 2.31e9, "gemma-4-31b": 29.3e9, "gpt-oss-20b": 3.03e9}[name]
    whole_rate = projected.int8_speed(CARDS["rtx-3090"], hollow(name), row.workload)
    assert 0.85 < whole_rate / (285e12 / 2 / active) < 1  # Attention takes the rest.
    assert projected.table_line(replace(row, floor=900), 899, 1).endswith("% of INT8) | **no** |")


def test_these_rows_run_only_when_a_phrase_names_no_other():
    assert not [row for row in compare.select("cuda", ["prefill", "decode 128"]) if row.on_request]
    floors = {(row.shape, row.work): row.floor for row in compare.select("cuda", ["31b", "gpt-oss"])}
    assert list(floors.values()) == [1.7, 2.5, 2.2, 2.5, 2.0]
    assert [(row.layers, row.floor) for row in compare.select("cpu", ["e4b"])] == [(12, 1.0), (12, 2.0)]


def test_an_offloaded_row_compares_with_the_better_of_llama_cpps_modes(tmp_path, monkeypatch, capsys):
    """The CPU stands in for the card, and `RESERVED_BYTES` leaves room for the experts of one layer."""
    shape, limits_given = narrow("gpt-oss-20b"), []
    (row,) = compare.select("cuda", ["20b offloaded"])
    monkeypatch.setitem(SHAPES, "gpt-oss-20b", replace(shape, experts=replace(shape.experts, width=256)))
    monkeypatch.setattr(compare, "ROWS", [replace(row, device="cpu")])
    monkeypatch.setattr("llama_offload.RESERVED_BYTES", (8 << 30) - (3 << 20))
    engine = compare.sluice.Engine

    def limited(model, vram, **settings):
        limits_given.append(vram)
        return engine(model, **settings)

    monkeypatch.setattr(compare.sluice, "Engine", limited)
    for name in PROGRAMS:
        (tmp_path / name).write_text(FAKE_LLAMA_CPP)
        (tmp_path / name).chmod(0o755)
    arguments = "cpu", "--repeats", 1, "--models", tmp_path, "--llama-cpp", tmp_path, "--discard"
    monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, arguments), "--rows", "offloaded"])
    compare.main()
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert (cells[3], cells[7], limits_given) == ("150.0", "2.00x", ["8G"])
    plain, cached = ((tmp_path / f"{name}.calls").read_text() for name in PROGRAMS)
    assert plain.endswith("-lm none -ncmoe 3\n") and cached.endswith("-lm none -cmoe --moe-cache-mib 2\n")
    assert not list(tmp_path.glob("*.gguf"))
