"""Gated DeltaNet on every back end against the reference. A state is judged by what later steps give."""

import backends
import pytest
import torch
from kernel_operands import (
    activations,
    assert_rows_close,
    on_both,
    padded,
    poisoned,
    random_norm,
    reserved,
    run,
    upload,
)
from recurrent_steps import HISTORIES

from sluice.kernels.operands import DeltaSpec
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import PADDING, Span

SLOTS = 6
SHAPES = {
    "full heads": DeltaShape(1, 2, 128, 128, 4),
    "uneven": DeltaShape(2, 6, 32, 48, 4),
    "tiled": DeltaShape(2, 6, 48, 16, 3, tiled=True),
}


def random_spec(ops, shape, rates):
    parts = (
        torch.randn(shape.taps, shape.channels) / 2,
        -torch.logspace(*rates, shape.value_heads),
        torch.randn(shape.value_heads),
    )
    return DeltaSpec(shape, *(part.to(ops.device) for part in parts), random_norm(ops, shape.value_size))


def outputs(ops, shape, history, rates=(-3, 0), shift=lambda x: x):
    spec, results = random_spec(ops, shape, rates), []
    states = ops.allocate_states(2, SLOTS, ops.state_floats(shape))[1].fill_(torch.nan)
    width = -(-(shape.channels + shape.values + 2 * shape.value_heads) // 8) * 8
    for spans in history:
        step = upload(ops, *(Span([0] * count, 0, [0] * 4, None, None, *slots) for count, *slots in spans))
        rows = sum(count for count, _, _ in spans)
        x = padded(shift(activations(ops, rows, width)), step)
        out = poisoned(ops, len(step.rows), shape.values)
        run(ops, lambda x=x, step=step, out=out: ops.delta_net(x, spec, states, step, out))
        results.append(out[:rows])
    return torch.cat(results)


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", backends.ALL)
def test_delta_net(name, shape, history):
    with reserved(name, delta=SHAPES[shape]) as backend:
        assert_rows_close(
            *on_both(backend, lambda ops: outputs(ops, SHAPES[shape], HISTORIES[history])), 0.008
        )


@pytest.mark.parametrize("name", backends.GPU)
def test_more_heads_than_a_card_can_divide(name):
    """Each block then has a whole head, whose outputs it norms itself. Five heads share each key head."""
    shape = DeltaShape(20, 100, 128, 128, 4)
    with reserved(name, delta=shape) as backend:
        assert_rows_close(*on_both(backend, lambda ops: outputs(ops, shape, HISTORIES["long spans"])), 0.008)


@pytest.mark.parametrize("name", backends.ALL)
def test_alike_keys_and_extreme_decays(name):
    """Alike keys make a chunk's triangular system hard, and steep decays overflow if inverted."""
    shape, history = SHAPES["uneven"], [[(100, PADDING, 0)], [(3, 0, 0)]]
    keys, alphas = slice(64, 128), shape.channels + shape.values + shape.value_heads

    def shift(x):
        x[:, keys] = (x[:, keys].half() / 8 + 2).half()
        x[::7, alphas:] = 120
        return x

    with reserved(name, delta=shape) as backend:
        assert_rows_close(*on_both(backend, lambda ops: outputs(ops, shape, history, (-6, 1.5), shift)), 0.02)
