"""Logits against transformers: tiny seeded models of every architecture, and a trained one."""

import copy
import functools
import shutil
from dataclasses import replace

import engines
import llama_tools
import pytest
import tiny_models
import torch
import transformers
from backends import needs_gpu
from engines import GREEDY, assert_follows, finished, limit_chunks, on_each_device, random_tokens
from hub_models import fetch_or_skip
from parity import PROMPT, agrees, alter_checkpoints, assert_agrees, logits_in_one_batch, logits_of

from sluice.quant import views
from sluice.specs.blocks import DeltaNet, Moe

CHUNKS = (7, 24, 70)
BATCH = [PROMPT[:70], PROMPT[5:8], PROMPT[9:30], PROMPT[40:41]]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE_GRANITE = "ibm-granite/granite-4.0-350m"
SYSTEM = "You are a helpful assistant."  # since Granite's own has the date in it
QUESTION = "How does a canal lock raise a boat? Then write a Python function that counts the locks."
ANSWER = """A lock is a chamber with a gate at each end. The boat enters at the lower level, and the gate is
closed behind it. The keeper then opens the sluices in the upper gate, so that water flows in from above
and lifts the boat. When the levels are equal, the upper gate swings open and the boat goes on its way.
No pump is needed, because gravity does all the work.

```python
def count_locks(features):
    return sum(1 for feature in features if feature.kind == "lock")
```

For example, a canal that climbs 30 metres in steps of 2.5 metres needs 12 locks."""


def assert_answers_follow(engine, model, prompts, tokens):
    for prompt, answer in zip(
        prompts, engine.stream_batch(prompts, max_tokens=tokens, **GREEDY), strict=True
    ):
        assert_follows(model, prompt, finished(answer).token_ids)


@pytest.mark.parametrize("mode", [*engines.DEVICES, pytest.param("cuda-turing", marks=needs_gpu)])
@pytest.mark.parametrize("container", ["safetensors", "gguf"])
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_tiny_models(tiny_pair, tmp_path, variant, container, mode):
    path, model = tiny_pair(variant)
    if container == "gguf":
        path = tiny_models.write_gguf(model, tmp_path / "model.gguf")
    expected = logits_of(model, PROMPT)
    assert expected.std() >= 2
    with engines.load(path, mode) as engine:
        assert_agrees(engine, expected, "whole")
        for prompt, logits in zip(BATCH, logits_in_one_batch(engine, BATCH), strict=True):
            assert agrees(logits, logits_of(model, prompt), engine), f"{len(prompt)} tokens in a batch"
        assert_answers_follow(engine, model, [PROMPT[:100]], 40)
        assert_answers_follow(engine, model, BATCH, 12)
        for chunk in CHUNKS:
            limit_chunks(engine, chunk)
            assert_agrees(engine, expected, f"in chunks of {chunk}")
        limit_chunks(engine, 1)
        assert_agrees(engine, expected[:140], "token by token")


@pytest.mark.parametrize(
    ("variant", "tokens"),
    [("llama3", 100), ("qwen3_5_moe", 70), ("deepseek_v3", 100), ("ministral3", 100), ("phi3", 70)],
)
def test_the_cuda_back_end_runs_a_model_without_a_card(load, tiny_pair, variant, tokens):
    engine, model = load("cpu-emulated", variant), tiny_pair(variant)[1]
    assert_agrees(engine, logits_of(model, PROMPT[:tokens]), "whole")
    assert_answers_follow(engine, model, [PROMPT[: tokens - 30], *BATCH[1:3]], 4)


@on_each_device
def test_a_prompt_that_fills_the_context(load, oracle, device):
    prompt = random_tokens(tiny_models.CONTEXT)
    assert agrees(load(device).logits(prompt), logits_of(oracle, prompt))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sharded_half_precision_safetensors(tmp_path, device, dtype):
    model = tiny_models.build("qwen2", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    copy.deepcopy(model).to(dtype).save_pretrained(tmp_path, max_shard_size="500KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    with engines.load(tmp_path, device) as engine:
        assert_agrees(engine, logits_of(model, PROMPT), "whole")


@on_each_device
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_the_comparison_notices_a_missing_rope(load, tiny_pair, monkeypatch, variant, device):
    def still(checkpoint):
        config = checkpoint.config.with_rope(
            lambda rope: replace(rope, frequencies=(0.0,) * len(rope.frequencies))
        )
        return replace(checkpoint, config=config)

    alter_checkpoints(monkeypatch, still)
    assert not agrees(load(device, variant).logits(PROMPT), logits_of(tiny_pair(variant)[1], PROMPT))


def unweighted(norm):
    return torch.ones_like(norm)


def evened(norm):
    return norm.mean().expand_as(norm)


def without_offset(norm):
    return norm - 1


@on_each_device
@pytest.mark.parametrize(
    ("variant", "tensor", "fault"),
    [
        *(("qwen3", f"blk.2.{norm}_norm.weight", unweighted) for norm in ("attn", "attn_q", "attn_k", "ffn")),
        ("qwen3", "output_norm.weight", unweighted),
        ("qwen3_5", "blk.1.attn_k_norm.weight", without_offset),
        ("qwen3_5", "blk.2.ffn_norm.weight", without_offset),
        ("qwen3_5", "blk.2.ssm_norm.weight", unweighted),
        ("qwen3_5", "blk.1.attn_gate.weight", torch.zeros_like),
        ("qwen3_5", "blk.2.attn_gate.weight", torch.zeros_like),
        ("qwen3_5", "blk.2.ssm_alpha.weight", torch.zeros_like),
        ("qwen3_5", "blk.2.ssm_beta.weight", torch.zeros_like),
        ("qwen3_5", "blk.2.ssm_dt.bias", torch.zeros_like),
        ("qwen3_5_moe", "blk.2.ffn_gate_inp_shexp.weight", torch.zeros_like),
        ("mixtral", "blk.1.ffn_norm.weight", unweighted),
        ("deepseek_v3", "blk.2.attn_q_a_norm.weight", unweighted),
        ("deepseek_v3", "blk.2.attn_kv_a_norm.weight", unweighted),
        ("deepseek_v3", "blk.2.exp_probs_b.bias", torch.zeros_like),
        ("gemma3", "blk.5.post_ffw_norm.weight", evened),
        ("gemma4", "blk.3.layer_output_scale.weight", unweighted),
        ("gemma4", "blk.4.post_norm.weight", evened),
        ("gemma4", "per_layer_proj_norm.weight", unweighted),
        ("gemma4_moe", "blk.1.ffn_gate_inp.scale", evened),
        ("gemma4_moe", "blk.1.ffn_down_exps.scale", unweighted),
        ("gemma4_moe", "blk.1.post_ffw_norm_2.weight", unweighted),
        ("gpt_oss", "blk.1.attn_sinks.weight", torch.zeros_like),
        ("gpt_oss", "blk.1.ffn_gate_inp.bias", torch.zeros_like),
        *(("gpt_oss", f"blk.1.ffn_{part}_exps.bias", torch.zeros_like) for part in ("gate", "up", "down")),
        ("muse_glimmer", "blk.2.attn_q_norm.weight", unweighted),
    ],
)
def test_the_comparison_notices_a_missing_norm_or_gate(
    load, tiny_pair, monkeypatch, variant, tensor, fault, device
):
    """Even the mildest fault shows: one tensor, in the last layer that has it, at its neutral value."""

    def faulty(checkpoint):
        weights = checkpoint.weights
        return replace(checkpoint, weights={**weights, tensor: views.mapped(weights[tensor], fault)})

    alter_checkpoints(monkeypatch, faulty)
    assert not agrees(load(device, variant).logits(PROMPT), logits_of(tiny_pair(variant)[1], PROMPT))


@pytest.mark.parametrize(
    ("variant", "kind", "fault"),
    [
        ("qwen3_5", DeltaNet, {"tiled": True}),
        ("qwen3_moe", Moe, {"normalize": False}),
        ("deepseek_v3", Moe, {"used_groups": 3}),
        ("deepseek_v3", Moe, {"scale": 1.0}),
    ],
    ids=str,
)
def test_the_comparison_notices_a_wrong_rule(load, tiny_pair, monkeypatch, variant, kind, fault):
    def faulty(checkpoint):
        config = checkpoint.config.mapped(
            kind, lambda block: replace(block, shape=replace(block.shape, **fault))
        )
        return replace(checkpoint, config=config)

    alter_checkpoints(monkeypatch, faulty)
    assert not agrees(load("cpu", variant).logits(PROMPT), logits_of(tiny_pair(variant)[1], PROMPT))


@functools.cache
def trained(repo):
    """Return the folder, a conversation's tokens, and transformers' float32 log-probabilities for them."""
    folder = fetch_or_skip(repo)
    turns = ({"system": SYSTEM} if repo != SMOLLM else {}) | {"user": QUESTION, "assistant": ANSWER}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, tokens, logits_of(model, tokens).log_softmax(-1)


def divergence(expected, logits):
    return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())


def assert_chats(engine):
    messages = [("system", SYSTEM), ("user", "What is the capital of France?")]
    assert "Paris" in engine.chat(messages, temperature=0, max_tokens=24)


def assert_close_to_trained(engine, repo, limit):
    _, tokens, expected = trained(repo)
    for chunk in (len(tokens), 13):
        limit_chunks(engine, chunk)
        found = divergence(expected, engine.logits(tokens))
        print(f"mean KL over {len(tokens)} tokens, in chunks of {chunk}: {found:.2e}")
        assert found < limit
    assert_chats(engine)


@on_each_device
@pytest.mark.parametrize(
    ("repo", "quant", "limit"),
    [(SMOLLM, None, 0.002), (SMOLLM, "q8_0", 0.02), (GRANITE, None, 0.002), (DENSE_GRANITE, None, 0.002)],
)
def test_a_trained_model(device, repo, quant, limit):
    with engines.load(trained(repo)[0], device, quant=quant, context=512) as engine:
        assert_close_to_trained(engine, repo, limit)


@on_each_device
def test_a_trained_dense_granite_as_llama_cpp_converts_it(tmp_path, device):
    path = llama_tools.convert(
        trained(DENSE_GRANITE)[0], tmp_path / "model.gguf", "--outtype", "f16", tiny=False
    )
    with engines.load(path, device, context=512) as engine:
        assert_close_to_trained(engine, DENSE_GRANITE, 0.002)
    path.unlink()


@on_each_device
def test_granite_as_llama_cpp_converts_and_quantizes_it(tmp_path, device):
    llama_tools.program("llama-quantize")  # skips before the download
    path = llama_tools.convert(trained(GRANITE)[0], tmp_path / "granite.gguf", "--outtype", "f16", tiny=False)
    with engines.load(path, device, context=512) as engine:
        assert_close_to_trained(engine, GRANITE, 0.002)

    quantized = llama_tools.quantize(path, "Q4_K_M")
    prompts, theirs = zip(
        *(llama_tools.last_logits(quantized, ANSWER[:end]) for end in range(60, 500, 80)), strict=True
    )
    with engines.load(quantized, device, context=512) as engine:
        ours = [engine.logits(prompt)[-1] for prompt in prompts]
        assert_chats(engine)
    found = divergence(torch.stack(theirs).log_softmax(-1), torch.stack(ours))
    print(f"mean KL from llama.cpp for Q4_K_M: {found:.2e}")
    assert found < 0.05
    shutil.rmtree(tmp_path)
