"""DeltaNet over trees on every back end against the reference. A state is judged by what later steps give."""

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
from recurrent_steps import STEPS, accepted, tree_step

from sluice.kernels.operands import DeltaSpec
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import PADDING, Span

LAYERS, SLOTS = 2, 5
SHAPES = {
    "full heads": DeltaShape(1, 2, 128, 128, 4),
    "uneven": DeltaShape(2, 6, 32, 48, 4),
    "tiled": DeltaShape(2, 6, 48, 16, 3, tiled=True),
}
NAMES = [name for name in backends.ALL if name != "emulated-turing"]  # Turing's launches would be the same
CASES = [
    *(("uneven", step) for step in STEPS),
    ("tiled", "short paths"),
    ("full heads", "64 rows"),
]


def outputs(ops, shape, trees, rates=(-3, 0), shift=lambda x: x):
    """Return the outputs of the trees, and of two more tokens from every state."""
    taps = torch.randn(LAYERS, shape.taps, shape.channels).to(ops.device) / 2
    decays = (-torch.logspace(*rates, shape.value_heads), torch.randn(shape.value_heads))
    rest = *(part.to(ops.device) for part in decays), random_norm(ops, shape.value_size)
    specs = [DeltaSpec(shape, own, *rest) for own in taps]
    states = ops.allocate_states(LAYERS, SLOTS, ops.state_floats(shape)).fill_(torch.nan)
    width = -(-(shape.channels + shape.values + 2 * shape.value_heads) // 8) * 8

    def each_layer(step, rows, call):
        xs = [padded(shift(activations(ops, rows, width)), step) for _ in specs]
        out = poisoned(ops, LAYERS, len(step.rows), shape.values)
        run(ops, lambda: [call(layer, xs[layer], out[layer]) for layer in range(LAYERS)])
        return out[:, :rows]

    def chains(count, slots):
        step = upload(ops, *(Span([0] * count, 0, [0], None, None, *pair) for pair in slots))
        return each_layer(
            step, count * len(slots), lambda at, x, out: ops.delta_net(x, specs[at], states[at], step, out)
        )

    chains(4, [(PADDING, slot) for slot in range(3)])
    before, step, used = states.clone(), tree_step(ops, trees), [tree for tree in trees if tree]
    traces = poisoned(ops, LAYERS, len(step.rows) + 1, ops.drafting.trace_floats(shape), dtype=torch.float32)
    verified = each_layer(
        step,
        sum(len(tree[0]) for tree in used),
        lambda at, x, out: ops.drafting.delta_trees(x, specs[at], states[at], step, traces[at], out),
    )
    assert torch.equal(states.view(torch.int32), before.view(torch.int32))

    paths, targets = accepted(ops, trees[: len(step.spans)]), {tree[3] for tree in used}
    run(ops, lambda: ops.drafting.keep_states(traces, shape, states, step, paths))
    others = [slot for slot in range(SLOTS) if slot not in targets]
    assert torch.equal(states[:, others].view(torch.int32), before[:, others].view(torch.int32))
    return verified, chains(2, [(slot, slot) for slot in sorted(targets | {0})])


@pytest.mark.parametrize(("shape", "step"), CASES)
@pytest.mark.parametrize("name", NAMES)
def test_trees_and_their_paths(name, shape, step):
    with reserved(name, delta=SHAPES[shape]) as backend:
        got, want = on_both(backend, lambda ops: outputs(ops, SHAPES[shape], STEPS[step]))
    if any(STEPS[step]):
        assert_rows_close(got[0], want[0], 0.004)
    assert_rows_close(got[1], want[1], 0.001)


@pytest.mark.parametrize("name", NAMES)
def test_alike_keys_and_extreme_decays(name):
    """Alike keys make the triangular system hard, and decays between branches overflow."""
    shape = SHAPES["uneven"]
    keys, alphas = slice(64, 128), shape.channels + shape.values + shape.value_heads

    def shift(x):
        x[:, keys] = (x[:, keys].half() / 8 + 2).half()
        x[::7, alphas:] = 120
        return x

    with reserved(name, delta=shape) as backend:
        got, want = on_both(backend, lambda ops: outputs(ops, shape, STEPS["64 rows"], (-6, 1.5), shift))
    assert_rows_close(got[0], want[0], 0.02)
    assert_rows_close(got[1], want[1], 0.001)
