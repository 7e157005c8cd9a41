"""Logits against transformers: tiny seeded models of every architecture, and a trained one."""

import copy
from dataclasses import replace

import engines
import pytest
import tiny_models
import torch
import transformers
from backends import needs_gpu
from engines import GREEDY, assert_follows, finished, limit_chunks, on_each_device, random_tokens

import sluice
from sluice.checkpoint import hub
from sluice.layers import attention, parameters

PROMPT = random_tokens(200)  # beyond three pages, Mistral's window and Llama 3's original context
CHUNKS = (7, 24, 70)
LARGEST_ERROR = 0.06  # float16 activations give about 0.01, and a mean of 0.0015
MEAN_ERROR = 0.006

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def agrees(logits, expected):
    error = (logits - expected).abs()
    return bool(error.max() < LARGEST_ERROR and error.mean() < MEAN_ERROR)


def assert_agrees(engine, expected, manner):
    logits = engine.logits(PROMPT[: len(expected)])
    error = (logits - expected).abs()
    assert (logits.dtype, logits.shape) == (torch.float32, expected.shape)
    assert agrees(logits, expected), f"{manner}: largest error {error.max():.4f}, mean {error.mean():.4f}"


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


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
        answer = finished(engine.stream(PROMPT[:100], max_tokens=40, **GREEDY))
        assert_follows(model, PROMPT[:100], answer.token_ids)
        for chunk in CHUNKS:
            limit_chunks(engine, chunk)
            assert_agrees(engine, expected, f"in chunks of {chunk}")
        limit_chunks(engine, 1)
        assert_agrees(engine, expected[:140], "token by token")


def test_the_cuda_back_end_runs_a_model_without_a_card(load, oracle):
    engine = load("cpu-emulated")
    assert_agrees(engine, logits_of(oracle, PROMPT[:100]), "whole")
    prompts = [PROMPT[:70], PROMPT[5:8], PROMPT[9:30]]
    for prompt, answer in zip(prompts, engine.stream_batch(prompts, max_tokens=4, **GREEDY), strict=True):
        assert_follows(oracle, prompt, finished(answer).token_ids)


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
    table = attention.rotary_table

    def still(parameters, rope, positions):
        return table(parameters, replace(rope, frequencies=(0.0,) * len(rope.frequencies)), positions)

    monkeypatch.setattr("sluice.models.llama.rotary_table", still)
    assert not agrees(load(device, variant).logits(PROMPT), logits_of(tiny_pair(variant)[1], PROMPT))


@on_each_device
@pytest.mark.parametrize(
    "dropped", ["2.attn_norm", "2.attn_q_norm", "2.attn_k_norm", "2.ffn_norm", "output_norm"]
)
def test_the_comparison_notices_a_missing_norm(load, tiny_pair, monkeypatch, dropped, device):
    """Even the mildest fault shows: one norm of the last layer that normalizes but lacks its weights."""
    norm = parameters.Parameters.norm

    def unweighted(self, name, size):
        loaded = norm(self, name, size)
        if name.endswith(f"{dropped}.weight"):
            loaded.weight.fill_(1)
        return loaded

    monkeypatch.setattr(parameters.Parameters, "norm", unweighted)
    assert not agrees(load(device, "qwen3").logits(PROMPT), logits_of(tiny_pair("qwen3")[1], PROMPT))


@pytest.fixture(scope="module")
def trained():
    """The folder, a conversation's tokens, and transformers' float32 log-probabilities for them."""
    try:
        folder = hub.fetch(TRAINED, None)
    except sluice.ModelError as error:
        pytest.skip(str(error))
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, tokens, logits_of(model, tokens).log_softmax(-1)


@on_each_device
@pytest.mark.parametrize(("quant", "limit"), [(None, 0.002), ("q8_0", 0.02)])
def test_a_trained_model(trained, device, quant, limit):
    folder, tokens, expected = trained
    with engines.load(folder, device, quant=quant, context=512) as engine:
        for chunk in (len(tokens), 13):
            limit_chunks(engine, chunk)
            divergence = (expected.exp() * (expected - engine.logits(tokens).log_softmax(-1))).sum(-1).mean()
            print(f"mean KL on {device}, {quant or 'unquantized'}, chunks of {chunk}: {divergence:.6f}")
            assert divergence < limit
        answer = engine.chat([("user", "What is the capital of France?")], temperature=0, max_tokens=24)
    assert "Paris" in answer
