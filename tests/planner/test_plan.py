"""The memory plan, and the limits that it enforces."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import engines
import pytest
from drafting import dflash_for, with_mtp
from engines import on_each_device
from model_shapes import SHAPES
from plans import plan_model
from random_model import write_model
from tiny_models import CONTEXT

import sluice
from sluice.kernels.reference.backend import ReferenceBackend
from sluice.planner import plan as planning
from sluice.quant.weight import Weight
from sluice.settings import parse_size
from sluice.util.units import MIB

LIMIT = {"cpu": "ram", "cuda": "vram"}


class Card(ReferenceBackend):
    """Plans as a card of 1 GiB would, whose scratch memory is 1 MiB a row."""

    def device_capacity(self):
        return 1024 * MIB

    def runtime_bytes(self):
        return 100 * MIB

    def scratch_bytes(self, limits):
        return limits.rows * MIB

    def state_floats(self, shape):
        return 2 * MIB  # A slot for the tiny Qwen3.5's two recurrent layers is then 16 MiB.

    def bucket(self, rows):
        return rows and 1 << (rows - 1).bit_length()


def activation_bytes(runner):
    buffers = [
        runner._step,
        runner._space.hidden,
        runner._picked,
        runner._logits,
        runner._tokens,
        runner._scores,
    ]
    return sum(tensor.nbytes for tensor in [*buffers, *runner._space.buffers.values()])


@pytest.fixture
def plan_on_card(tiny_model, monkeypatch):
    monkeypatch.setattr("plans.create_backend", lambda settings: Card())
    monkeypatch.setitem(planning.MAX_WORKING_BYTES, "cpu", planning.MAX_WORKING_BYTES["cuda"])
    return lambda variant="llama3", **settings: plan_model(tiny_model(variant), **settings)


@pytest.mark.parametrize(
    ("size", "mebibytes"),
    [
        (8000, 8000),
        ("8000", 8000),
        ("8G", 8192),
        (" 1.5 gb ", 1536),
        ("8GiB", 8192),
        ("512m", 512),
        (0.5, 0.5),
    ],
)
def test_sizes(size, mebibytes):
    assert parse_size("vram", size) == mebibytes * MIB


@pytest.mark.parametrize("size", ["", "0", "-1G", "8,5G", "G", "8Q", "nan", True, "9" * 400])
def test_what_is_no_size(size):
    with pytest.raises(sluice.InputError, match=r"vram is .* 8G"):
        parse_size("vram", size)


@on_each_device
@pytest.mark.parametrize("variant", ["llama3", "qwen3_5_moe", "deepseek_v3"])
def test_the_plan_counts_what_is_then_allocated(load, device, variant):
    engine = load(device, variant, context=200, cache_tokens=500, max_batch=5)
    plan, runner = engine._loaded.plan, engine._loaded.loop._runner
    assert (plan.context, plan.cache_tokens) == (200, 512)
    assert plan.parts["KV cache"] == sum(cache.data.nbytes for cache in runner._space.caches.values())
    assert plan.parts.get("recurrent state") == (runner._space.states.nbytes or None)
    assert plan.parts["activations"] == activation_bytes(runner)
    assert plan.parts["sampler"] == sum(tensor.nbytes for tensor in vars(runner._sampler).values())


@on_each_device
@pytest.mark.parametrize("kind", ["lookup", "self", "model", "dflash2", "mtp"])
def test_the_plan_counts_what_a_draft_allocates(tiny_pair, device, kind):
    folder = with_mtp(tiny_pair, "qwen3_5")[0]
    files = {"model": folder, "dflash2": dflash_for(tiny_pair, "qwen3_5", version=2)[0]}
    with engines.load(folder, device, draft=files.get(kind, kind), context=200, max_batch=5) as engine:
        parts, runner = engine._loaded.plan.parts, engine._loaded.loop._runner
        assert parts["KV cache"] == sum(
            each.data.nbytes for space in runner._spaces for each in space.caches.values()
        )
        tensors = [*runner.workspace._words.values(), *(space.hidden for space in runner._spaces[1:])]
        tensors += [tensor for space in runner._spaces for tensor in (space.states, space.traces)]
        planned = parts["activations"] + parts["recurrent state"] + parts["speculation"]
        assert planned == activation_bytes(runner) + sum(tensor.nbytes for tensor in tensors)


@on_each_device
def test_planning_and_refusing_read_no_weights(tiny_model, monkeypatch, device):
    for reader in ("read", "pieces"):
        monkeypatch.setattr(Weight, reader, lambda *arguments: pytest.fail("a weight was read"))
    folder = tiny_model("llama3")
    whole, quantized = (plan_model(folder, device=device, quant=quant) for quant in (None, "q4_k"))
    assert whole.context == CONTEXT and quantized.parts["weights"] < whole.parts["weights"] / 2
    flag = f"--{LIMIT[device]}"
    with pytest.raises(sluice.CapacityError, match=rf"needs \d+ MiB .* {flag} allows 2; raise {flag} to \d+"):
        engines.load(folder, device, **{LIMIT[device]: 2})


def test_a_tight_limit_shortens_the_prompt_chunk_before_it_refuses(plan_on_card):
    plans = [plan_on_card(vram=vram) for vram in (None, 400, 200)]
    assert [plan.chunk_tokens for plan in plans] == [512, 256, 64]
    assert all(plan.total <= plan.budget for plan in plans) and plans[1].budget == 400 * MIB
    with pytest.raises(sluice.CapacityError, match="--vram allows 150") as refusal:
        plan_on_card(vram=150)
    assert plan_on_card(vram=re.search(r"--vram to (\d+)", str(refusal.value))[1]).chunk_tokens == 64


def test_recurrent_states_shrink_to_one_conversation_before_the_chunk_does(plan_on_card, monkeypatch):
    monkeypatch.setattr(Card, "device_capacity", lambda self: 4096 * MIB)
    plans = [plan_on_card("qwen3_5", vram=vram) for vram in (None, 1000, 700, 320)]
    assert [(plan.max_batch, plan.state_slots, plan.chunk_tokens) for plan in plans] == [
        (32, 64, 512),
        (6, 12, 512),
        (1, 4, 512),
        (1, 4, 128),
    ]
    assert all(plan.total <= plan.budget for plan in plans)


def test_a_stated_batch_is_kept_or_refused(plan_on_card):
    plan = plan_on_card("qwen3_5", max_batch=16, vram=500)
    assert (plan.max_batch, plan.state_slots) == (16, 19)
    with pytest.raises(sluice.CapacityError, match=r"raise --vram .* lower max_batch or --batch from 16"):
        plan_on_card("qwen3_5", max_batch=16, vram=400)


def test_working_memory_stays_modest_where_there_is_room_for_more(plan_on_card, monkeypatch):
    monkeypatch.setattr(Card, "scratch_bytes", lambda self, limits: limits.rows * MIB * 3 // 2)
    plan = plan_on_card()
    assert plan.chunk_tokens == 256 and plan.total + plan.parts["scratch"] < plan.budget


def test_the_chunk_is_a_size_that_the_back_end_records(plan_on_card):
    assert plan_on_card(context=300).chunk_tokens == 512


def test_a_limit_cannot_add_memory_that_is_not_there(plan_on_card):
    with pytest.raises(sluice.CapacityError, match="only 1024 MiB are free"):
        plan_on_card(cache_tokens=4_000_000, vram="80G")


def test_the_ram_limit_holds_beside_a_card(plan_on_card):
    with pytest.raises(sluice.CapacityError, match="--ram allows 50"):
        plan_on_card(ram=50)


@on_each_device
def test_a_process_stays_within_the_smallest_limit_that_is_accepted(tmp_path, device):
    """The run has a full context, a quantization at load, and the vocabulary of a large model."""
    model, limit = tmp_path / "model.gguf", LIMIT[device]
    write_model(replace(SHAPES["qwen3-0.6b"], layers=2, hidden=256), model, quant="F16")
    command = [
        sys.executable,
        "-m",
        "sluice",
        "bench",
        "-m",
        model,
        "-q",
        "q8_0",
        "--device",
        device,
        "--json",
    ]
    command += ["--threads", "2", "-p", "600", "-n", "4", "-r", "1", f"--{limit}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    refused = subprocess.run([*command, "1"], env=environment, capture_output=True, text=True)
    assert refused.returncode == 1, refused.stderr
    advised = re.search(rf"raise --{limit} to (\d+)", refused.stderr)[1]
    done = subprocess.run([*command, advised], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[f"peak_{limit}_mb"] <= int(advised)
