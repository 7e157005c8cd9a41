"""Engines with a quantized KV cache. tests/kernels/test_cache_formats.py has the ops."""

from pydoc_data.topics import topics

import engines
import pytest
from drafting import FEW_TOKENS, answer, dflash_for, foretell
from engines import GREEDY, MARGIN, limit_chunks, on_each_device, random_tokens
from hub_models import fetch_or_skip
from parity import PROMPT, logits_of
from plans import plan_model

import sluice
from sluice.commands.evaluate.perplexity import perplexity
from sluice.errors import InputError

# Logits deviate by 2.5. This is twice what rounding the KV entries costs the worst of these models.
MEAN_ERROR = {"q8": 0.015, "q4": 0.22}
KINDS = [("llama3", "q8"), ("qwen3_5", "q4"), ("deepseek_v3", "q4"), ("gemma4", "q8")]


def mean_error(logits, expected):
    return (logits - expected).abs().mean()


@on_each_device
@pytest.mark.parametrize("kv_format", MEAN_ERROR)
@pytest.mark.parametrize(
    "variant", ["mistral", "qwen3_5", "deepseek_v3", "gemma4", "gemma4_unified", "gpt_oss"]
)
def test_logits(load, tiny_pair, device, variant, kv_format):
    engine, limit = load(device, variant, kv_quant=kv_format), MEAN_ERROR[kv_format]
    limit *= 3.5 if variant.startswith("gemma") else 1  # Its norms magnify a block's error.
    exact = logits_of(tiny_pair(variant)[1], PROMPT)
    rounded = load("cpu-reference", variant, kv_quant=kv_format).logits(PROMPT)
    for chunk, tokens in [(len(PROMPT), len(PROMPT)), (1, 70)]:
        limit_chunks(engine, chunk)
        logits = engine.logits(PROMPT[:tokens])
        assert limit / 10 < mean_error(logits, exact[:tokens]) < limit
        assert (logits - exact[:tokens]).abs().max() < 10 * limit
        # A card's 16-bit activations put more elements on the other side of a rounding.
        assert mean_error(logits, rounded[:tokens]) < limit / (20 if device == "cpu" else 2)


def test_the_gpus_kernels_on_the_host(load, oracle):
    logits = load("cpu-emulated", kv_quant="q8", context=128).logits(PROMPT[:12])
    assert mean_error(logits, logits_of(oracle, PROMPT[:12])) < MEAN_ERROR["q8"]


def assert_plain(plain, device, kv_format, prompt, generation, **options):
    """On a card, steps of other sizes round differently, so a token may differ in a near-tie."""
    tokens = generation.token_ids
    if device == "cpu":
        assert tokens == answer(plain, prompt, **options).token_ids
    scores = plain.logits(prompt + tokens[:-1])[len(prompt) - 1 :].clone()
    for token, bias in options.get("logit_bias", {}).items():
        scores[:, token] += bias
    assert len(tokens) == options["max_tokens"]
    assert (scores.amax(1) - scores[range(len(tokens)), tokens]).max() < MARGIN + 2 * MEAN_ERROR[kv_format]


@on_each_device
@pytest.mark.parametrize(("variant", "kv_format"), KINDS)
def test_a_reused_prefix_gives_the_plain_answer(load, device, variant, kv_format):
    engine, plain = (load(device, variant, kv_quant=kv_format) for _ in range(2))
    options = {"max_tokens": 12, **GREEDY}
    prompt = PROMPT[:150] + answer(engine, PROMPT[:150], **options).token_ids + random_tokens(9)
    generation = answer(engine, prompt, **options)
    assert generation.cached_tokens >= 128
    assert_plain(plain, device, kv_format, prompt, generation, **options)


@on_each_device
@pytest.mark.parametrize(("variant", "kv_format"), KINDS)
def test_paths_through_later_branches_give_the_plain_answer(load, device, variant, kv_format):
    plain, prompt = load(device, variant, kv_quant=kv_format), PROMPT[:50]
    options = {"max_tokens": 30, "logprobs": 2, **GREEDY}
    expected = answer(plain, prompt, **options)
    engine = load(device, variant, kv_quant=kv_format, draft="lookup", tree_budget=31)
    ranks = foretell(engine, [prompt + expected.token_ids])
    generation = answer(engine, prompt, **options)
    assert_plain(plain, device, kv_format, prompt, generation, **options)
    if device == "cpu":
        assert generation.logprobs == expected.logprobs
        assert any(any(path[:-1]) for path in ranks)


@on_each_device
@pytest.mark.parametrize(("variant", "kv_format"), [("qwen3", "q4"), ("qwen3_5", "q8")])
def test_dflash_and_lookup_give_the_plain_answer(load, tiny_pair, device, variant, kv_format):
    draft, prompt = [dflash_for(tiny_pair, variant)[0], "lookup"], PROMPT[:50]
    options = {"max_tokens": 30, **FEW_TOKENS}
    generation = answer(
        load(device, variant, kv_quant=kv_format, draft=draft, tree_budget=7), prompt, **options
    )
    assert generation.tokens_per_step > 1
    assert_plain(load(device, variant, kv_quant=kv_format), device, kv_format, prompt, generation, **options)


@pytest.mark.parametrize(
    ("name", "bytes_for_32"), [(None, 64), ("f16", 64), ("q8", 34), ("Q8_0", 34), ("q4", 18), ("q4_0", 18)]
)
@pytest.mark.parametrize(("variant", "elements"), [("llama3", 2 * 2 * 64), ("deepseek_v3", 3 * (160 + 32))])
def test_the_plan_counts_codes_and_scales(tiny_model, variant, elements, name, bytes_for_32):
    plan = plan_model(tiny_model(variant), device="cpu", kv_quant=name)
    assert plan.parts["KV cache"] == plan.cache_tokens * elements // 32 * bytes_for_32


@pytest.mark.parametrize("name", ["q5", "bf16", "q4_k", "8"])
def test_an_unknown_format_is_refused(tiny_model, name):
    with pytest.raises(InputError, match=f"kv_quant is {name!r}"):
        sluice.Engine(tiny_model("llama3"), kv_quant=name)


@on_each_device
def test_q8_moves_a_trained_models_perplexity_by_under_half_a_percent(device):
    folder = fetch_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")
    text, found = " ".join(topics["objects"].split()[:400]), []
    for kv_format in ("f16", "q8"):
        with engines.load(folder, device, kv_quant=kv_format, context=1024) as engine:
            found.append(perplexity(engine, text).perplexity)
    assert 0 < abs(found[1] / found[0] - 1) < 0.005
