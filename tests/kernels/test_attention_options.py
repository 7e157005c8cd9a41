"""Attention with wide heads, sinks, normed values, other rotations and shared caches, on every back end."""

from dataclasses import replace

import backends
import pytest
import torch
from attention_checks import cases, check, spec_of
from kernel_operands import (
    TREE,
    activations,
    attention_tolerance,
    filled_cache,
    padded,
    poisoned,
    random_norm,
    reserved,
    run,
)

from sluice.kernels.cache import KV_FORMATS

LARGE_TREE = [-1, *(node // 2 for node in range(63))]
GEMMA_4 = {"normed": True, "normed_values": True}
GLOBAL = GEMMA_4 | {"rotary_stride": 256}
SINKS, SHARED = {"sinks": True}, {"shared": True}
CASES = {
    # (heads, kv heads, head size, rotary pairs), options, spans as (past, count or parents)
    "wide decode": ((8, 1, 512, 64), GLOBAL, [(270, 1), (0, 1), (31, 2)]),
    "wide deep decode": ((2, 1, 512, 64), GLOBAL | SINKS, [(1250, 1)]),
    "wide tree": ((16, 1, 512, 64), GLOBAL, [(60, TREE)]),
    "wide prefill": ((8, 2, 512, 64), GLOBAL, [(30, 66), (9, 1)]),
    "wide window": ((2, 1, 512, 256), SINKS | {"window": 40, "gated": True}, [(150, 3)]),
    "wide shared decode": ((8, 1, 512, 64), GLOBAL | SHARED, [(140, 1), (31, 2)]),
    "one kv head decode": ((4, 1, 256, 128), {"normed": True, "window": 512}, [(900, 1)]),
    "one kv head pair": ((4, 1, 80, 16), SINKS, [(700, 1), (3, 1)]),
    "two kv heads decode": ((32, 2, 128, 0), {"normed": True, "gated": True}, [(1300, 1)]),
    "sinks decode": ((4, 2, 64, 32), SINKS, [(700, 1), (0, 1), (5, 3)]),
    "sinks tree": ((4, 2, 64, 32), SINKS | {"window": 20}, [(60, TREE), (3, 2)]),
    "sinks prefill": ((4, 2, 64, 32), SINKS, [(500, 70), (0, 3)]),
    "sinks window prefill": ((4, 2, 64, 32), SINKS | {"window": 128}, [(200, 150)]),
    "normed values decode": ((4, 2, 64, 32), {"normed_values": True}, [(70, 1), (0, 5)]),
    "normed values prefill": ((4, 2, 64, 32), GEMMA_4, [(30, 70)]),
    "stride decode": ((4, 2, 64, 8), GEMMA_4 | {"rotary_stride": 32}, [(70, 1), (0, 5)]),
    "stride prefill": ((4, 2, 64, 16), {"rotary_stride": 24}, [(30, 70)]),
    "no pairs decode": ((4, 2, 64, 0), {"normed": True}, [(70, 1), (0, 5)]),
    "no pairs prefill": ((4, 2, 64, 0), {}, [(30, 70)]),
    "shared decode": ((4, 2, 64, 32), GEMMA_4 | SHARED, [(700, 1), (63, 1), (64, 1), (0, 5)]),
    "shared tree": ((4, 2, 64, 32), SHARED | {"window": 20}, [(60, TREE), (3, 2)]),
    "shared gated": ((4, 2, 64, 32), SHARED | {"gated": True}, [(130, 2)]),
    "shared prefill": ((4, 2, 64, 32), GEMMA_4 | SHARED, [(40, 70), (100, 1)]),
}
EMULATED = [
    *((case, "f16") for case in CASES if case not in ("wide tree", "shared gated")),
    ("wide decode", "q8"),
    ("wide prefill", "q4"),
    ("shared decode", "q8"),
    ("one kv head decode", "q4"),
    ("one kv head pair", "q4"),
    ("two kv heads decode", "q8"),
]

LAYERS = {
    "gpt-oss": ((64, 8, 64, 32), SINKS),
    "gpt-oss sliding": ((64, 8, 64, 32), SINKS | {"window": 128}),
    "glimmer": ((32, 2, 128, 0), {"normed": True, "gated": True}),
    "glimmer sliding": ((32, 2, 128, 64), {"normed": True, "gated": True, "window": 2048}),
    "gemma-3-1b": ((4, 1, 256, 128), {"normed": True, "window": 512}),
    "gemma-3-27b": ((32, 16, 128, 64), {"normed": True, "window": 1024}),
    "gemma-4-e2b shared": ((8, 1, 512, 64), GLOBAL | SHARED),
    "gemma-4-e4b": ((8, 2, 512, 64), GLOBAL),
    "gemma-4-e4b shared sliding": ((8, 2, 256, 128), GEMMA_4 | SHARED | {"window": 512}),
    "gemma-4-12b": ((16, 1, 512, 64), GLOBAL),
    "gemma-4-26b sliding": ((16, 8, 256, 128), GEMMA_4 | {"window": 1024}),
    "gemma-4-31b": ((32, 4, 512, 64), GLOBAL),
}
STEPS = {
    "decode": [(2500, 1)],
    "batch": [(63, 1), (64, 1), (1100, 1), (0, 5), (600, 1)],
    "tree": [(1100, LARGE_TREE)],
    "prefill": [(2200, 200), (0, 40), (17, 1)],
}


def layer_spec(ops, sizes, *, normed_values=False, sinks=False, shared=False, **options):
    spec = spec_of(ops, *sizes, **options)
    return replace(
        spec,
        value_norm=random_norm(ops, spec.head_size) if normed_values else None,
        sinks=torch.linspace(0, 8, spec.heads).to(ops.device) if sinks else None,
        shares_kv=shared,
    )


def compare(name, format, sizes, options, spans):
    """A layer that shares its cache runs straight after the layer that fills it."""

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (2, *sizes[1:3]), spans, format)
        spec = layer_spec(ops, sizes, **options)
        specs = [replace(spec, shares_kv=False), spec] if spec.shares_kv else [spec]
        inputs = [padded(activations(ops, rows, each.row_heads * spec.head_size), step) for each in specs]
        outs = poisoned(ops, len(specs), len(step.rows), spec.heads * spec.head_size)

        def attend():
            for qkv, each, out in zip(inputs, specs, outs, strict=True):
                ops.attention(qkv, each, cache, step, out)

        def act():
            run(ops, attend)
            # A sink can leave a head too little to be exact in float16, so it is measured with the others.
            return outs[:, :rows].unflatten(2, (spec.heads if spec.sinks is None else 1, -1))

        return cache, act

    with reserved(name, heads=sizes[0], head_size=max(sizes[2], 256)) as backend:
        check(backend, scenario, attention_tolerance(backend))


@cases(CASES, EMULATED, KV_FORMATS)
def test_each_option(name, case, format):
    compare(name, format, *CASES[case])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", backends.GPU)
def test_published_layers(name, layer, step):
    compare(name, KV_FORMATS["f16"], *LAYERS[layer], STEPS[step])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("format", ["q8", "q4"])
@pytest.mark.parametrize("name", backends.GPU)
def test_published_wide_heads_over_a_quantized_cache(name, format, step):
    compare(name, KV_FORMATS[format], *LAYERS["gemma-4-e2b shared"], STEPS[step])
