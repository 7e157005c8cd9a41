"""What the commands and the metrics say about the tiers."""

import io
import json
import re
import sys
from dataclasses import asdict, replace

import pytest
import torch
from model_shapes import SHAPES
from prometheus_client.parser import text_string_to_metric_families
from random_model import write_model
from servers import pool_of

import sluice
from sluice.cli import main, tiers
from sluice.kernels.offload.usage import ByTier, Traffic
from sluice.server.metrics import as_text
from sluice.server.service import Service
from sluice.system import bandwidth

MIB, GIB = 1 << 20, 1 << 30
LAYERS, USED, CONTEXT = 4, 8, 64
without_a_card = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a card")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))

    def run(*arguments, stdin="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode()))))
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == code, err
        return err if code else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """About 120 MB, nearly all of it experts."""
    path = tmp_path_factory.mktemp("moe") / "model.gguf"
    write_model(replace(SHAPES["granite-3.1-1b-a400m"], layers=LAYERS, vocabulary=320), path)
    yield path
    path.unlink()


@pytest.fixture
def config(tiny_model, tmp_path):
    (tmp_path / "shape.json").write_bytes((tiny_model("granitemoe") / "config.json").read_bytes())
    return tmp_path / "shape.json"


@pytest.fixture
def tight(run, model):
    """Gives the flags for the least RAM that will do now."""

    def tight():
        flags = "-m", model, "-c", CONTEXT, "--device", "cpu", "--ram"
        return *flags, re.search(r"raise --ram to (\d+)", run("plan", *flags, 1, code=1))[1]

    return tight


def test_every_kind_of_traffic_is_shown():
    traffic = Traffic(ByTier(6, 3, 1), 5 * MIB, 7 * MIB, 1000 * MIB, 1100 * MIB, 0.5, 40, 30)
    assert [" ".join(line.split()) for line in tiers.traffic_section("So far", traffic).splitlines()[2:]] == [
        "So far",
        "Experts found 60.0% in VRAM, 30.0% in RAM, 10.0% on disk, of 10 choices",
        "Moved over PCIe 5.0 MiB",
        "Left to the CPU 7.0 MiB",
        "Read from disk 1,100.0 MiB at 2.31 GB/s, 1.10 times the 1,000.0 MiB needed",
        "Prefetches 40 made, 30 used",
    ]
    assert tiers.hit_rate_field(traffic.choices, "cuda") == {"expert_hit_rate": 0.6}
    assert tiers.hit_rate_field(traffic.choices, "cpu") == {"expert_hit_rate": 0.3}


def test_a_resident_model_has_no_traffic_to_show(run, tiny_model):
    flags = "-m", tiny_model("granitemoe"), "--device", "cpu", "--no-prefetch"
    assert "expert_hit_rate" not in run("generate", "Hi", *flags, "--max-tokens", 2, "--json")
    last = run("bench", *flags, "-p", 4, "-n", 2, "-r", 1).splitlines()[-1]
    assert re.fullmatch(r"Weights +[\d.]+ MiB in RAM", last)


def test_bench_counts_the_timed_runs_of_each_phase(run, tight):
    result = run("bench", *tight(), "-p", 10, "-n", 3, "-r", 2, "--no-prefetch", "--json")
    prefill, decode = result["prefill_traffic"], result["decode_traffic"]
    assert sum(prefill["choices"].values()) == 2 * 10 * LAYERS * USED
    assert sum(decode["choices"].values()) == 2 * (1 + 3) * LAYERS * USED
    assert result["expert_hit_rate"] == decode["hit_rates"]["ram"] < 1
    assert decode["read_bytes"] >= decode["needed_bytes"] > 0 == decode["prefetches"]
    assert decode["read_bytes_per_s"] == decode["read_bytes"] / decode["read_seconds"]
    assert result["weight_bytes"]["disk"] > 0 and result["reader"]


def test_the_commands_show_a_tiered_model(run, tight):
    assert 0 <= run("generate", "Hi", *tight(), "--raw", "--max-tokens", 3, "--json")["expert_hit_rate"] < 1
    bench = run("bench", *tight(), "-p", 0, "-n", 2, "-r", 1)
    assert "timed decodes" in bench and "timed prefills" not in bench
    stats = run("chat", *tight(), "--max-tokens", 2, stdin="Hi\n/stats\n")
    assert all(words in text for text in (bench, stats) for words in ("MiB on disk", "Reader", "GB/s"))


def test_the_metrics_are_the_engines_figures(tight, model):
    with sluice.Engine(model, context=CONTEXT, device="cpu", ram=tight()[-1], prefetch=False) as engine:
        engine.generate("Hi", max_tokens=3)
        text, usage = as_text(Service(pool_of(engine), 0).metrics.collect()).decode(), engine.tiers()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {
        (sample.name.removeprefix("sluice_"), *sample.labels.values()): sample.value for sample in samples
    }
    for name, figures in {
        "weight_bytes": usage.weight_bytes,
        "expert_choices_total": usage.traffic.choices,
    }.items():
        assert {tier: found[name, tier] for tier in ("vram", "ram", "disk")} == asdict(figures)
    assert found["disk_read_bytes_total",] == usage.traffic.read_bytes > 0
    assert found["disk_needed_bytes_total",] == usage.traffic.needed_bytes > 0
    assert found["disk_reader_info", usage.reader] == 1


# plan and hardware


def test_a_plan_for_this_machine_rests_on_measurements_unless_given_others(run, tight):
    plan = run("plan", *tight(), "--json")
    assert plan["experts"]["disk"] > 0 and not plan["described"] and plan["assumed_format"] is None
    sources = {name: rate["source"] for name, rate in plan["estimate"]["rates"].items()}
    assert sources == {"ram": "measured", "disk": "measured", "cpu_flops": "assumed"}
    text = run("plan", *tight(), "--disk-bandwidth", 2.5)
    assert all(words in text for words in ("Estimated speed", "2.5 GB/s, given", "measured", "choose evenly"))


def test_sizes_are_limits_unless_the_machine_is_described(run, config):
    flags = "plan", "-m", config, "--device", "cpu", "--ram", "64T", "--json"
    assert run(*flags)["budget"] <= sluice.hardware().ram + GIB
    assert run(*flags, "--gpu", "None")["budget"] == 64 << 40
    assert run(*flags, "--ram-bandwidth", 200)["budget"] == 64 << 40


def test_a_plan_for_a_named_card_shows_both_memories(run, config):
    flags = "plan", "-m", config, "-q", "q8_0", "--gpu", "RTX 5090", "--ram", "128G"
    plan = run(*flags, "--json")
    assert (plan["device"], plan["budget"], plan["host_budget"]) == ("cuda", 32 * GIB, 128 * GIB)
    assert plan["dense"]["vram"] + plan["experts"]["vram"] == plan["parts"]["weights"]
    text = run(*flags)
    assert all(words in text for words in ("Q8_0 assumed", "\nVRAM\n", "\nRAM\n", "published 1,792"))


@without_a_card
def test_a_size_is_enough_to_describe_a_card(run, config):
    plan = run("plan", "-m", config, "--device", "CUDA", "--vram", "24G", "--json")
    assert (plan["device"], plan["budget"], plan["described"]) == ("cuda", 24 * GIB, True)
    assert run("plan", "-m", config, "--vram", "24G", "--json")["device"] == "cpu"
    assert "--gpu NAME" in run("plan", "-m", config, "--device", "cuda", code=1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu 9090", ["9090", "rtx-5090", "none"]),
        ("--gpu h100 --device cpu", ["--gpu h100", "--device cpu"]),
        ("--gpu none --pcie-bandwidth 20", ["--gpu none", "--pcie-bandwidth"]),
        ("--gpu h100 --device tpu", ["tpu"]),
        ("--disk-bandwidth 0", ["--disk-bandwidth"]),
        ("--ram-bandwidth nan", ["--ram-bandwidth"]),
        ("--ram-bandwidth fast", ["--ram-bandwidth", "fast"]),
    ],
)
def test_a_bad_description_is_refused_in_one_line(run, config, flags, words):
    error = run("plan", "-m", config, *flags.split(), code=2)
    assert error.count("\n") == 1 and all(word in error for word in words)


def test_measuring_replaces_the_cached_figure(run, model, config):
    cached = bandwidth.ram_bandwidth(1)
    speeds = run("hardware", "--measure", "--threads", 1, "-m", model, "--json")["bandwidths"]
    assert cached != speeds["ram"] == bandwidth.ram_bandwidth(1) and speeds["disk"] > 0
    assert "no weights" in run("hardware", "--measure", "-m", config, code=2)
    assert "--measure" in run("hardware", "-m", model, code=2)
