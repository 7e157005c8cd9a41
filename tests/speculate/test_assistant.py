"""Gemma 4's assistants, against transformers and llama.cpp on seeded weights."""

import copy
import functools
import shutil
from contextlib import closing

import engines
import llama_head
import llama_tools
import pytest
import tiny_models
import torch
import transformers
from draft_files import restate, retensor
from drafting import FEW_TOKENS, PROMPT, answer, drafts_of, of_size, watch_drafts
from engines import on_each_device
from plans import plan_model
from refusals import refusal

from sluice.catalog.side_files import folder_models
from sluice.checkpoint import meta_checkpoint, open_checkpoint, open_draft

TOLERANCE = 0.08
VARIANTS = [
    "gemma4",
    "gemma4_unified",
]  # The first shares KV among its own layers, and the second has wide heads.
SIZES = [16, 4, 16, 1, 1, 4]  # Trees of 4 rows have chains of 3.


@pytest.fixture(scope="module")
def assistant(tiny_pair, tmp_path_factory):
    """From a variant's name to its assistant's folder and transformers model."""

    @functools.cache
    def build(variant):
        target_folder, target = tiny_pair(variant)
        kinds = ["sliding_attention", "sliding_attention", "full_attention"]
        kept = ("model_type", "vocab_size", "max_position_embeddings", "rms_norm_eps", "sliding_window")
        text = copy.deepcopy(tiny_models.VARIANTS[variant]) | {
            key: getattr(target.config, key) for key in kept
        }
        text |= {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "layer_types": kinds}
        text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "use_double_wide_mlp": False}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        own = {"backbone_hidden_size": target.config.hidden_size}
        config = transformers.AutoConfig.for_model(f"{variant}_assistant", text_config=text, **own)
        with torch.random.fork_rng(devices=[]):
            model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(tiny_models._seeded(name, noise, config.text_config))
        for layer in model.model.layers:
            layer.layer_scalar.copy_(0.7 + torch.rand(1, generator=generator) / 4)
        # Normed states are large in these models, and would drown the tokens and the layers' outputs.
        model.pre_projection.weight[:, target.config.hidden_size :] *= 0.25 / target.model.norm.weight.std()
        model.save_pretrained(folder := tmp_path_factory.mktemp("assistant"))
        for path in target_folder.glob("tokenizer*"):
            shutil.copy(path, folder)
        return folder, model

    return build


def transformers_logits(target, model, text, depth):
    """Draft as its candidate generator does, but with the keys that llama.cpp leaves in a sliding window."""
    body = target.model(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
    shared, seen = dict(body.shared_kv_states), target.config.sliding_window - 1
    shared["sliding_attention"] = [each[:, :, -seen:] for each in shared["sliding_attention"]]
    state, token = body.last_hidden_state[:, -1:], torch.tensor([text[-1:]])
    for _ in range(depth):
        inputs = torch.cat([target.get_input_embeddings()(token), state], -1)
        out = model(
            inputs_embeds=inputs, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared
        )
        state, token = out.last_hidden_state, out.logits.argmax(-1)
    return out.logits[0, 0]


@on_each_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_drafts_as_in_transformers_and_changes_no_answer(load, tiny_pair, assistant, device, variant):
    (folder, model), target = assistant(variant), tiny_pair(variant)[1]
    seen, generation = drafts_of(load(device, variant, draft=[folder, "lookup"]), SIZES)
    errors = [
        float((logits[0] - transformers_logits(target, model, text, 3)).abs().max())
        for text, logits in of_size(seen, 4)
    ]
    assert sorted(errors)[-2] < TOLERANCE, errors  # One chain may part at a near tie.
    assert generation.tokens_per_step > 1.1
    if device == "cpu":
        plain = answer(load(device, variant), PROMPT, max_tokens=70, **FEW_TOKENS)
        assert generation.token_ids == plain.token_ids


@pytest.mark.parametrize("variant", VARIANTS)
def test_its_gguf_drafts_as_its_folder_and_llama_cpp_do(tiny_model, assistant, tmp_path, variant):
    model = llama_tools.convert(tiny_model(variant), tmp_path / "x.gguf", "--outtype", "f32")
    head = llama_tools.convert(assistant(variant)[0], tmp_path / "mtp-x.gguf", "--outtype", "f32")
    drafts = []
    for draft in ([assistant(variant)[0], "lookup"], "auto"):
        with engines.load(model, "cpu", draft=draft) as engine:
            drafts.append(of_size(drafts_of(engine, SIZES)[0], 4))
            name = engine.draft
    assert name == f"{head} and lookup"
    torch.testing.assert_close(*([logits[0] for _, logits in each] for each in drafts), atol=0.01, rtol=0)
    head = head.rename(tmp_path / "x-MTP-F32.gguf")
    assert "cannot run alone" in refusal(head)
    assert folder_models(tmp_path, [model.name, head.name]) == [model.name]
    if llama_tools.has_programs():
        llama_head.assert_same_drafts(model, head, drafts[1], 3, TOLERANCE)


def test_sequences_draft_together_as_they_do_alone(load, assistant):
    engine = load(
        "cpu", "gemma4", draft=assistant("gemma4")[0], tree_budget=3, context=320, cache_tokens=1024
    )
    prompts = [PROMPT[:1], PROMPT[:40], PROMPT * 3]
    seen = watch_drafts(engine)
    for each in engine.stream_batch(prompts, max_tokens=64, **FEW_TOKENS):
        engines.finished(each)
    texts, logits, _ = [each for each in seen if len(each[0]) == 3][1]
    for text, row in zip(texts, logits, strict=False):
        seen.clear()
        answer(engine, text[:-1], max_tokens=3, **FEW_TOKENS)
        assert seen[0][0] == [text] and (seen[0][1][0] - row).abs().max() < 1e-3


def test_it_needs_no_cache_and_is_planned_from_its_config(tiny_model, assistant, tmp_path):
    folder = shutil.copytree(assistant("gemma4")[0], tmp_path / "draft")
    clusters = {
        "masked_embedding.token_ordering": torch.arange(4),
        "masked_embedding.centroids.weight": torch.ones(2, 64),
    }
    with_it, without = (
        plan_model(tiny_model("gemma4"), device="cpu", draft=draft)
        for draft in (retensor(folder, clusters), "lookup")
    )
    assert with_it.parts["KV cache"] == without.parts["KV cache"] and not with_it.dry_run.draft.position_bytes
    with (
        closing(meta_checkpoint(tiny_model("gemma4"))) as target,
        closing(open_draft(folder, target)) as whole,
    ):
        implied = open_draft(shutil.copy(folder / "config.json", tmp_path), target, meta=True)
        assert (
            implied.is_meta
            and implied.config == whole.config
            and implied.weights.keys() == whole.weights.keys()
        )


def test_another_models_assistant_is_refused(tiny_model, assistant, tmp_path):
    folder = shutil.copytree(assistant("gemma4")[0], tmp_path / "draft")
    assert "is a Gemma 4 assistant, a draft that cannot run alone" in refusal(folder)
    with closing(open_checkpoint(tiny_model("gemma4_unified"))) as target:
        opener = functools.partial(open_draft, target=target)
        assert "with another hidden size than" in refusal(folder, opener)
        assert "another shape of KV" in refusal(restate(folder, backbone_hidden_size=128), opener)
