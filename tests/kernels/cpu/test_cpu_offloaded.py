"""Offloaded weights give the bits of loaded ones, on the CPU back end and in the offload worker."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import sluice.kernels.cpu._native as native
import torch
from kernel_operands import LIMITS, random_weight, reserved, run

from sluice.kernels.cpu.operands import NULL, Operands, meta, meta_experts
from sluice.kernels.cuda.offload.host_queue import FLAG_WORDS, MAILBOX_WORDS
from sluice.kernels.offload.layout import Overflow
from sluice.kernels.offload.store import OffloadStore
from sluice.kernels.operands import ExpertBiases, Experts, Routes
from sluice.kernels.shapes import ExpertShape, Glu
from sluice.quant.weight import Location, SourceFile

SHAPE, HIDDEN, TOKENS = ExpertShape(5, 2, 160), 96, 7
POSTED, TAKEN = FLAG_WORDS // 2, FLAG_WORDS // 2 + 1  # the card's counters in the mailbox
HALF_MAX = 65504

pytestmark = [
    pytest.mark.parametrize("glu", [Glu.GEGLU, Glu.CLAMPED], ids=lambda glu: glu.name),
    pytest.mark.parametrize("tier", ["ram", "disk"]),
]


@pytest.fixture
def ops():
    with reserved("cpu-portable", experts=SHAPE) as created:
        yield created


def in_file(path, *shape):
    weight = replace(random_weight("Q8_0", torch.Size(shape[:-1]).numel(), shape[-1]), shape=shape)
    path.write_bytes(weight.read().numpy().tobytes())
    file = SourceFile(path, path.stat().st_size, path.stat().st_mtime_ns)
    return replace(weight, locate=lambda row: Location(file, row * weight.row_bytes))


def attach(ops, tier, matmuls=(), layers=()):
    overflow = Overflow(matmuls, layers, SHAPE.used, transfer_bytes=4096)
    layout = overflow.lay_out(overflow.least_ram if tier == "disk" else 1 << 24, None)
    assert layout.reads_disk == (tier == "disk")
    ops.attach(OffloadStore(layout, lambda _: None, move_cost=1.0), LIMITS)


def inputs(glu):
    return torch.randn(TOKENS, HIDDEN) * (1e5 if glu is Glu.GEGLU else 20)


@contextmanager
def worker(ops, commands):
    """Yield a script, and then run it for a card that has posted once and takes `commands` commands."""
    mailbox = torch.zeros(MAILBOX_WORDS, dtype=torch.int32)
    mailbox[POSTED], mailbox[TAKEN] = 1, commands
    store, reservation = ops.store, ops.reservation(replace(LIMITS, experts=SHAPE))
    pinned = store.layout.ram_bytes, NULL, 0, 1
    server = native.Server(
        store.native, ops.isa, reservation, mailbox.data_ptr(), pinned, store.layout.staging_buffers, 1.0
    )
    with closing(server):
        yield (script := native.Script(server, ops.isa))
        server.submit(script)
        server.rest()
        assert not server.failure()


def test_a_gated_matmul(ops, tmp_path, tier, glu):
    weights = [in_file(tmp_path / name, SHAPE.width, HIDDEN) for name in ("gate", "up")]
    attach(ops, tier, matmuls=[weights])
    loaded, (offloaded,) = list(map(ops.load_matrix, weights)), ops.store.matmuls
    x, (want, got, answered) = inputs(glu), torch.zeros(3, TOKENS, SHAPE.width)
    run(ops, lambda: ops.gated_linear(x, *loaded, want, norm=None, glu=glu))
    run(ops, lambda: ops.gated_linear(x, *offloaded, got, norm=None, glu=glu))
    with worker(ops, commands=0) as script:
        script.multiply(0, x.data_ptr(), TOKENS, list(map(meta, offloaded)), True, answered.data_ptr(), glu)
    assert torch.equal(got, want) and torch.equal(answered, want)
    assert want.isfinite().all() and (want.abs().max() > HALF_MAX) == (glu is Glu.GEGLU)


def test_experts_with_biases(ops, tmp_path, tier, glu):
    sizes = {"gate": (SHAPE.width, HIDDEN), "up": (SHAPE.width, HIDDEN), "down": (HIDDEN, SHAPE.width)}
    weights = [in_file(tmp_path / name, SHAPE.count, *size) for name, size in sizes.items()]
    attach(ops, tier, layers=[weights])
    biases = ExpertBiases(*(torch.randn(SHAPE.count, rows) for rows, _ in sizes.values()))
    loaded = Experts(*map(ops.load_stack, weights), glu=glu, biases=biases)
    offloaded = replace(ops.store.experts(0), glu=glu, biases=biases)
    choices = torch.rand(TOKENS, SHAPE.count).topk(SHAPE.used).indices.int()
    routes, of = Routes(inputs(glu), choices, torch.rand(TOKENS, SHAPE.used + 1)), Operands()
    want, got, answered = torch.zeros(3, TOKENS, HIDDEN)
    run(ops, lambda: ops.experts(routes, loaded, None, want))
    run(ops, lambda: ops.offloaded_experts(routes, offloaded, None, got, None))
    with worker(ops, commands=1) as script:
        posted = of.routes(routes, TOKENS, HIDDEN, SHAPE.used), TOKENS, SHAPE.used
        script.mix(
            0,
            *posted,
            meta_experts(offloaded),
            NULL,
            answered.data_ptr(),
            0,
            glu,
            of.expert_biases(offloaded),
        )
    assert torch.equal(got, want) and torch.equal(answered, want)
    assert want.isfinite().all() and (want.abs().max() > HALF_MAX) == (glu is Glu.GEGLU)
