"""The CPU back end's guarantees about stacks, routing and experts, beyond agreeing with the reference."""

import ctypes
import dataclasses
import mmap
import sys
from contextlib import closing

import backends
import pytest
import torch
from kernel_operands import (
    LIMITS,
    PLAIN,
    assert_rows_close,
    on_both,
    random_norm,
    random_stack,
    random_weight,
    reserved,
    run,
    upload,
)
from sanitizer import SANITIZED

from sluice.kernels.cpu import backend as cpu
from sluice.kernels.operands import Experts, Router, Routes
from sluice.kernels.shapes import ExpertShape
from sluice.kernels.step import PADDING, Span
from sluice.quant.formats import F32, FORMATS
from sluice.quant.weight import Weight

SHAPE = ExpertShape(5, 2, 64, shared_width=96)
HIDDEN = 128
NO_ACCESS = 0


def random_experts(ops, name, count, width, hidden):
    sizes = (width, hidden), (width, hidden), (hidden, width)
    return Experts(*(random_stack(ops, name, count, *size) for size in sizes))


def stacks_of(experts):
    return experts.gate, experts.up, experts.down


def random_routes(tokens, hidden, count, used):
    choices = torch.rand(tokens, count).topk(used).indices.int()
    return Routes(torch.randn(tokens, hidden) / 4, choices, torch.rand(tokens, used + 1))


def mix(ops, routes, routed, shared=None):
    out = torch.zeros_like(routes.inputs)
    run(ops, lambda: ops.experts(routes, routed, shared, out))
    return out


def against_a_wall(stack, gap):
    """Return a copy of the stack that ends `gap` bytes before an unreadable page."""
    readable = -(-(stack.data.nbytes + gap) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, readable + mmap.PAGESIZE), dtype=torch.uint8)
    wall = ctypes.c_void_p(memory.data_ptr() + readable)
    assert ctypes.CDLL(None).mprotect(wall, ctypes.c_size_t(mmap.PAGESIZE), NO_ACCESS) == 0
    data = memory[readable - gap - stack.data.nbytes : readable - gap].view(stack.data.shape)
    return dataclasses.replace(stack, data=data.copy_(stack.data))


@pytest.mark.skipif(SANITIZED, reason="each weight then has an allocation of its own")
def test_a_stack_keeps_its_files_bytes_and_leaves_the_next_weight_aligned(monkeypatch):
    monkeypatch.setattr("sluice.quant.weight.FILL_BYTES", 100)  # two rows are filled at a time
    weight = dataclasses.replace(random_weight("Q8_0", 9, 32), shape=(3, 3, 32))
    with reserved("cpu-portable") as ops:
        first, second = ops.load_stack(weight), ops.load_stack(weight)
        assert torch.equal(first.data, weight.read())
        assert second.data.data_ptr() - first.data.data_ptr() == ops.stack_bytes(weight) == 320


@pytest.mark.skipif(sys.platform == "win32", reason="calls mprotect")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", backends.CPU)
def test_a_stack_may_lie_anywhere_and_nothing_after_it_is_read(name, format):
    size = 40 if format in PLAIN else FORMATS[format].block_size
    with reserved(name, experts=ExpertShape(1, 1, size)) as ops:
        experts = random_experts(ops, format, 1, size, size)
        for tokens, gap in [(1, 0), (7, 0), (1, 3), (7, 3)]:
            routes = random_routes(tokens, size, 1, 1)
            moved = Experts(*(against_a_wall(stack, gap) for stack in stacks_of(experts)))
            assert torch.equal(mix(ops, routes, moved), mix(ops, routes, experts))


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in PLAIN])
@pytest.mark.parametrize("name", backends.CPU)
def test_an_expert_gives_the_bits_of_the_same_dense_block(name, format):
    with reserved(name, experts=ExpertShape(1, 1, 256)) as ops:
        experts = random_experts(ops, format, 1, 256, 768)
        gate, up, down = (
            ops.load_matrix(Weight.from_blocks(stack.format, stack.data)) for stack in stacks_of(experts)
        )
        x, inner, want = torch.randn(9, 768), torch.empty(9, 256), torch.empty(9, 768)
        run(ops, lambda: (ops.gated_linear(x, gate, up, inner, norm=None), ops.linear(inner, [down], want)))
        for tokens in (1, 2, 3, 4, 9):
            routes = Routes(x[:tokens], torch.zeros(tokens, 1, dtype=torch.int32), torch.ones(tokens, 2))
            assert torch.equal(mix(ops, routes, experts), want[:tokens])


@pytest.mark.parametrize("size", [8, 24, 120, 248])
@pytest.mark.parametrize("name", backends.CPU)
def test_rows_that_end_inside_a_strip(name, size):
    def scenario(ops):
        return mix(ops, random_routes(3, size, 30, 30), random_experts(ops, "BF16", 30, size, size))

    with reserved(name, experts=ExpertShape(30, 30, size)) as backend:
        assert_rows_close(*on_both(backend, scenario), 1e-5)


@pytest.mark.parametrize("format", ["Q8_0", "F16"])
def test_threads_and_neighbours_do_not_change_a_tokens_sum(format):
    """The limits are exactly these sizes, and each expert has more tokens than one pass takes."""
    torch.manual_seed(0)
    reference, routes = backends.create("reference"), random_routes(800, HIDDEN, SHAPE.count, SHAPE.used)
    routed = random_experts(reference, format, SHAPE.count, SHAPE.width, HIDDEN)
    shared = random_experts(reference, format, 1, SHAPE.shared_width, HIDDEN)
    last = Routes(*(part[-1:] for part in vars(routes).values()))
    results = []
    for threads in (1, 2, 40):
        with closing(cpu.CpuBackend(threads)) as ops:
            ops.reserve(
                dataclasses.replace(LIMITS, rows=800, width=HIDDEN, hidden_size=HIDDEN, experts=SHAPE)
            )
            results.append(mix(ops, routes, routed, shared))
            alone = mix(ops, last, routed, shared)
        torch.testing.assert_close(alone, results[0][-1:], rtol=0, atol=1e-6 if format in PLAIN else 0)
        assert torch.equal(results[-1], results[0])
    assert_rows_close(results[0], mix(reference, routes, routed, shared), 0.03)


def test_a_padding_row_is_left_alone_and_a_missing_expert_is_refused():
    with reserved("cpu-portable", experts=SHAPE) as ops:
        experts, routes = random_experts(ops, "F32", 5, 64, HIDDEN), random_routes(2, HIDDEN, 5, 2)
        routes.choices[1] = PADDING
        assert mix(ops, routes, experts).any(1).tolist() == [True, False]
        routes.choices[0] = PADDING
        assert not mix(ops, routes, experts).any()
        routes.choices[0, 1] = 5
        with pytest.raises(IndexError, match="expert 5 is not among the 5"):
            mix(ops, routes, experts)


def test_unfit_experts_are_refused():
    with reserved("cpu-portable", rows=1, outputs=1, experts=SHAPE) as ops:
        experts, routes = random_experts(ops, "F32", 5, 64, HIDDEN), random_routes(1, HIDDEN, 5, 2)
        with pytest.raises(ValueError, match=r"stack of \[5, 128, 64\].*not \[5, 64, 128\]"):
            mix(ops, routes, dataclasses.replace(experts, down=experts.up))
        with pytest.raises(ValueError, match=r"stack of \[1, 64, 128\]"):
            mix(ops, routes, experts, experts)
        with pytest.raises(ValueError, match="multiple of 8"):
            mix(ops, routes, random_experts(ops, "F32", 5, 60, HIDDEN))
        with pytest.raises(ValueError, match="no kernel serves 1025 experts"):
            mix(ops, routes, random_experts(ops, "F32", 1025, 8, HIDDEN))
        with pytest.raises(ValueError, match="exceeds the scratch memory"):
            mix(ops, random_routes(2000, HIDDEN, 5, 2), experts)


def route(ops, shape, matrix, bias=None):
    x, routes = torch.randn(1, matrix.shape[1]), random_routes(1, matrix.shape[1], shape.used, shape.used)
    loaded = ops.load_matrix(Weight.from_blocks(F32, matrix.view(torch.uint8)))
    router = Router(shape, random_norm(ops, matrix.shape[1]), (loaded,), bias)
    run(ops, lambda: ops.route(x, router, upload(ops, Span([0], 0, [0])), routes))
    return routes.choices[0].tolist()


@pytest.mark.parametrize("name", backends.CPU)
def test_ties_go_to_the_lower_expert_and_group(name):
    shape = ExpertShape(1024, 5, 8, sigmoid=True, groups=256, used_groups=2)
    bias = torch.zeros(1024)
    bias[[1023, 9, 501]] = 1
    with reserved(name, experts=shape) as ops:
        assert route(ops, shape, torch.zeros(1024, 8), bias) == [9, 501, 8, 10, 11]


@pytest.mark.parametrize(
    ("shape", "logits", "message"),
    [
        (ExpertShape(8, 2, 8), 10, "10 logits for 8 experts"),
        (ExpertShape(8, 9, 8), 8, "no kernel serves"),
        (ExpertShape(8, 2, 8, groups=3), 8, "no kernel serves"),
        (ExpertShape(8, 1, 8, groups=8), 8, "no kernel serves"),
    ],
)
def test_unfit_routers_are_refused(shape, logits, message):
    with reserved("cpu-portable", experts=SHAPE) as ops, pytest.raises(ValueError, match=message):
        route(ops, shape, torch.zeros(logits, 8))
