"""Models that exceed their budgets: where the plan puts them, and that the whole process stays inside."""

import gc
import itertools
import json
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from backends import needs_gpu
from hub_models import fetch_or_skip
from model_shapes import SHAPES
from random_model import write_model
from squeezing import squeezed

import sluice
from sluice.checkpoint import open_checkpoint
from sluice.kernels.cpu.backend import CpuBackend
from sluice.kernels.cuda.backend import CudaBackend
from sluice.planner.budget import CrowdedError, Held, Host
from sluice.planner.cards import CARDS, DescribedDriver
from sluice.planner.plan import make_plan
from sluice.settings import check_settings
from sluice.system import resident_ram
from sluice.util.units import GIB, MIB

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL = {"layers": 4, "vocabulary": 2048}
MODELS = {
    "experts": replace(SHAPES["qwen3.6-35b-a3b"], **SMALL),
    "dense": replace(SHAPES["qwen3-0.6b"], layers=28, vocabulary=2048),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The experts are 2 GB of holes."""
    folder = tmp_path_factory.mktemp("budgets")
    for name, shape in MODELS.items():
        write_model(shape, folder / f"{name}.gguf", sparse=name == "experts")
    yield {name: folder / f"{name}.gguf" for name in MODELS}
    for name in MODELS:
        (folder / f"{name}.gguf").unlink()


@pytest.fixture(scope="module")
def planner(files):
    checkpoints = {name: open_checkpoint(path) for name, path in files.items()}

    def plan(name, device, others=None, **limits):
        settings = replace(check_settings({"context": 2048, "threads": 2, **limits}), device=device)
        card = DescribedDriver(CARDS["rtx-3060"].card, 12 * GIB - (others.vram if others else 0))
        backend = CudaBackend(card, 2) if device == "cuda" else CpuBackend(2)
        host = Host(300 * MIB + (others.ram if others else 0), 64 * GIB, others)
        return make_plan(checkpoints[name], backend, settings, host)

    yield plan
    for checkpoint in checkpoints.values():
        checkpoint.close()


@pytest.mark.parametrize(("device", "cap"), [("cuda", {}), ("cuda", {"vram": 9000}), ("cpu", {"ram": 9000})])
def test_beside_others_a_model_runs_as_it_would_alone_or_not_at_all(planner, device, cap):
    settings, outcomes = {"context": None, "cache_tokens": "auto", **cap}, []
    alone = planner("dense", device, Held(0, 0), **settings)
    for held in range(GIB // 2, 9 * GIB, GIB):
        try:
            plan = planner("dense", device, Held(held * (device == "cuda"), held), **settings)
        except CrowdedError:
            outcomes.append(False)
            continue
        outcomes.append(True)
        assert (plan.context, plan.placement, plan.cache.staged) == (alone.context, None, 0)
        assert plan.chunk_tokens >= min(alone.chunk_tokens, 512)
        assert plan.total + held * (device == "cuda") <= alone.budget
    assert outcomes[0] and not outcomes[-1] and outcomes == sorted(outcomes, reverse=True)


def test_a_model_that_cannot_run_alone_does_not_ask_for_room(planner):
    with pytest.raises(sluice.CapacityError, match="raise --ram") as refusal:
        planner("dense", "cpu", Held(0, 100 * MIB), ram="500M")
    assert not isinstance(refusal.value, CrowdedError)


def advice(error):
    flag, size = re.search(r"raise --(\w+) to (\d+)", str(error)).groups()
    return {flag: int(size)}


def assert_sound(plan):
    assert plan.total <= plan.budget and sum(plan.host_parts.values()) <= plan.host_budget
    if plan.placement is None:
        return
    layout = plan.placement.layout
    chunks = zip(layout.overflow.chunks, layout.chunk_offsets, strict=True)
    ram = [(offset, offset + chunk.size) for chunk, offset in chunks if offset is not None]
    for layer, offsets in zip(layout.overflow.layers, layout.stack_offsets, strict=False):
        ram += [(offset, offset + stack.nbytes) for stack, offset in zip(layer, offsets, strict=True)]
    ram += [(slots.first, slots.end) for slots in (layout.ring, *(one.ram for one in layout.caches.values()))]
    vram = [
        (slots.first, slots.end)
        for slots in (layout.staging_buffers, *(one.vram for one in layout.caches.values()))
    ]
    for runs, size in ((ram, layout.ram_bytes), (vram, layout.vram_bytes)):
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*sorted(runs), (size, size)]))
    if plan.device == "cuda":
        assert all(cache.load_experts > 0 for cache in layout.caches.values())
        assert all(chunk.size <= layout.staging_buffers.size for chunk in layout.overflow.chunks)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_any_budget_is_kept_or_refused_with_one_that_is(planner, name, device):
    rng, whole, outcomes = random.Random(0), planner(name, device), set()
    span = (whole.dense + whole.experts).total // MIB
    for _ in range(25):
        limits = {
            "vram": whole.total // MIB - rng.randrange(span + 250),
            "ram": (1200 if device == "cuda" else 500) + rng.randrange(span // 2),
        }
        for refusals in itertools.count():
            try:
                plan = planner(name, device, **limits)
                break
            except sluice.CapacityError as error:
                assert refusals < 2
                limits |= advice(error)
        assert_sound(plan)
        assert plan.experts.total == whole.experts.total
        outcomes.add((plan.dense + plan.experts).disk > 0)
    assert True in outcomes


@pytest.mark.parametrize(("device", "flag"), [("cpu", "ram"), ("cuda", "vram")])
@pytest.mark.parametrize("name", MODELS)
def test_the_advice_is_the_smallest_budget(planner, name, device, flag):
    with pytest.raises(sluice.CapacityError) as refusal:
        planner(name, device, **{flag: 1})
    needed = int(re.search(r"needs (\d+) MiB", str(refusal.value))[1])
    assert_sound(planner(name, device, **{flag: needed}))
    with pytest.raises(sluice.CapacityError):
        planner(name, device, **{flag: needed - 1})


def test_experts_leave_a_card_before_dense_weights_do(planner):
    plan = planner("experts", "cuda", vram=1800)
    assert plan.host_matmuls == plan.dense.ram == plan.experts.disk == 0
    assert 0 < plan.experts.vram < plan.experts.ram


def test_what_is_quantized_at_load_cannot_stay_on_disk(files):
    with pytest.raises(sluice.CapacityError, match="a file that is already quantized"):
        sluice.Engine(files["dense"], device="cpu", quant="q4_k", ram=1)


def run(*arguments):
    command = [sys.executable, "-m", "sluice", *map(str, arguments), "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_a_process_that_streams_stays_within_its_budgets(files, name, device):
    """The budgets are a little above the least, so that there are caches to fill."""
    command = ["bench", "-m", files[name], "--device", device, "--threads", 2, "-p", 100, "-n", 3, "-r", 1]
    limits = {"vram": 1, "ram": 1}
    while (done := run(*command, "--vram", limits["vram"], "--ram", limits["ram"])).returncode:
        assert "raise --" in done.stderr, done.stderr
        limits |= {flag: size + 60 for flag, size in advice(done.stderr).items()}
    figures = json.loads(done.stdout)
    assert figures["peak_ram_mb"] <= limits["ram"] and (figures["peak_vram_mb"] or 0) <= limits["vram"]
    assert figures["weight_bytes"]["disk"] > 0 and "on disk" in done.stderr
    assert figures["decode_traffic"]["read_over_needed"] < 1.2


def test_a_trained_model_gives_the_same_tokens_at_every_budget():
    folder = fetch_or_skip(GRANITE)
    prompts = ["The capital of France is", "def fibonacci(n):", "A canal lock raises a boat by"]

    def answers(**limits):
        with sluice.Engine(folder, device="cpu", context=128, **limits) as engine:
            streams = engine.stream_batch(prompts, max_tokens=8, temperature=0)
            return ["".join(stream) for stream in streams], engine._loaded.plan

    expected, whole = answers()
    assert "Paris" in expected[0]
    with pytest.raises(sluice.CapacityError) as refusal:
        answers(ram=1)
    found, plan = answers(ram=advice(refusal.value)["ram"])
    assert found == expected and plan.dense.disk > 0 and plan.experts.ram < plan.experts.total / 24
    found, plan = answers(ram=plan.total / MIB + whole.experts.total / MIB / 2)
    assert found == expected and plan.dense.disk == 0 and 0 < plan.experts.disk < plan.experts.total


def test_closing_frees_the_store_without_a_collection(files):
    def threads():
        return len(list(Path("/proc/self/task").iterdir()))

    gc.disable()
    try:
        with squeezed(files["experts"], "cpu", ram=0.2, context=256) as engine:
            engine.logits(list(range(200)))
            ram, started = resident_ram(), threads()
            cache_bytes = engine._loaded.plan.parts["expert cache"]
        assert resident_ram() < ram - cache_bytes and threads() < started
    finally:
        gc.enable()
