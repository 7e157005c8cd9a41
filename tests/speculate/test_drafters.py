"""A faulty draft only lowers acceptance, so each drafter's logits are compared with an oracle's.

They are read in mid-answer, after its memory has been through prompt chunks, plain steps and accepted paths.
"""

from itertools import product

import engines
import llama_head
import llama_tools
import pytest
import tiny_drafts
import tiny_models
import torch
from backends import needs_gpu
from drafting import answer, dflash_for, drafts_of, of_size, with_mtp
from engines import GREEDY, on_each_device, random_tokens

from sluice.engine.teacher import Teacher
from sluice.kernels.step import parents_of

TOLERANCE = 0.08  # The logits deviate by 2.5.


def authors_block(draft, target, text, block):
    """Return the rows after the anchor, once they have passed the final norm."""
    import dflash.model as authors

    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    tokens = torch.tensor([[text[-1]] + [draft.mask_token_id] * (block - 1)])
    scale = draft.config.dflash_config.get("input_embedding_scale", 1.0)
    return draft(
        target_hidden=authors.extract_context_feature(states, draft.target_layer_ids),
        noise_embedding=authors._raw_input_embeddings(target, tokens, scale),
        position_ids=torch.arange(len(text) - 1 + block)[None],
    )[:, 1:]


@pytest.mark.parametrize(
    "mode",
    ["cpu", pytest.param("cuda", marks=needs_gpu), pytest.param("cuda-turing", marks=needs_gpu)],
)
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3_5", {}),
        ("qwen3", {"version": 2}),
        ("granitemoe", {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "is_causal": True}),
    ],
    ids=["hybrid", "second version", "scaled"],
)
def test_dflash_equals_the_authors(load, tiny_pair, mode, variant, options):
    (folder, draft), target = dflash_for(tiny_pair, variant, **options), tiny_pair(variant)[1]
    seen, generation = drafts_of(load(mode, variant, draft=[folder, "lookup"]), [24, 24, 1, 1, 1, 24])
    assert generation.tokens_per_step > 1.1
    for text, logits, _ in seen:
        wanted = draft.compute_logits(authors_block(draft, target, text, 8), target.lm_head)[0]
        assert (logits[:7] - wanted).abs().max() < TOLERANCE * wanted.std() / tiny_models.LOGIT_DEVIATION


@on_each_device
def test_the_selector_gives_the_authors_first_choices(load, tiny_pair, device):
    (folder, draft), target = dflash_for(tiny_pair, "qwen3", version=2), tiny_pair("qwen3")[1]
    agreed = []
    for text, _, tree in drafts_of(load(device, "qwen3", draft=folder), [64], tokens=12)[0]:
        hidden = authors_block(draft, target, text, 8)
        wanted = draft.propose(hidden, torch.tensor(text[-1:]), target.lm_head, 0.0)[0][0].tolist()
        parents, path = parents_of(tree), [0]
        while path[-1] in parents:
            path.append(parents.index(path[-1]))
        if len(path) > 2:
            agreed.append(tree[path[1:], 0].tolist() == wanted[: len(path) - 1])
    assert len(agreed) > 5 and agreed.count(False) <= 1  # two candidates may nearly tie


def test_a_quantized_gguf_draft_stays_close(load, tiny_pair, tmp_path):
    (_, draft), target = dflash_for(tiny_pair, "qwen3", version=2), tiny_pair("qwen3")[1]
    path = tiny_drafts.write_dflash_gguf(draft, tmp_path / "draft.gguf")
    engine = load("cpu", "qwen3", draft=path, draft_quant="q8_0")
    assert engine._loaded.plan.parts["draft"] < path.stat().st_size / 2.5
    for text, logits, _ in drafts_of(engine, [4], tokens=6)[0]:
        wanted = draft.compute_logits(authors_block(draft, target, text, 4), target.lm_head)[0]
        assert (logits[:3] - wanted).norm() < 0.08 * wanted.norm()


@on_each_device
@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe", "deepseek_v3"])
def test_an_mtp_head_equals_a_transformers_layer(tiny_pair, device, variant):
    (folder, head), target = with_mtp(tiny_pair, variant), tiny_pair(variant)[1]
    with engines.load(folder, device, draft=["mtp", "lookup"]) as engine:
        sizes = [16, 3, 16, 1, 1, 3]
        seen, generation = drafts_of(engine, sizes)
    assert generation.tokens_per_step > 1.1
    for text, logits in of_size(seen, 3):  # Their chains are two deep.
        states = target.model(torch.tensor([text[:-1]])).last_hidden_state[0]
        first = head(states, text[1:])[-1:]
        states = torch.cat([states, head.norm(first)])
        guesses = head.logits(first)[0].topk(2).indices.tolist()  # These may nearly tie.
        wanted = [head.logits(head(states, [*text[1:], guess])[-1]) for guess in guesses]
        assert min((logits[0] - each).abs().max() for each in wanted) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "apart"),
    [
        *product(("qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe_lite"), (False, True)),
        ("deepseek_v3", False),
    ],
)
def test_an_mtp_head_drafts_as_in_llama_cpp(tiny_pair, tmp_path, variant, apart):
    llama_tools.program("llama-debug")
    (folder, oracle), model = with_mtp(tiny_pair, variant), tmp_path / "x.gguf"
    if variant == "deepseek_v3":  # llama.cpp runs this head, but its converter leaves it out.
        tiny_drafts.write_mtp_gguf(oracle, model)
    else:
        llama_tools.convert(folder, model, "--outtype", "f32", *["--no-mtp"] * apart)
    head = apart and llama_tools.convert(folder, tmp_path / "mtp-x.gguf", "--outtype", "f32", "--mtp")
    with engines.load(model if apart else folder, "cpu", draft=[head or "mtp", "lookup"]) as engine:
        seen = drafts_of(engine, [16, 4, 16, 1, 1, 4])[0]
    llama_head.assert_same_drafts(model, head, of_size(seen, 4), 3, TOLERANCE)


@on_each_device
@pytest.mark.parametrize(("variant", "other"), [("qwen3", "qwen3_5"), ("qwen3_5_moe", "llama")])
def test_a_smaller_model_drafts_as_it_would_answer(load, tiny_pair, device, variant, other):
    folder, model = tiny_pair(other)
    seen, _ = drafts_of(load(device, variant, draft=[folder, "lookup"]), [16, 2, 16, 1, 1, 1, 2])
    for text, logits in of_size(seen, 2):
        assert (logits[0] - model(torch.tensor([text])).logits[0, -1]).abs().max() < TOLERANCE


@on_each_device
def test_skipping_layers_that_add_nothing_always_guesses_right(tmp_path, device):
    model = tiny_models.build("qwen3_5", tmp_path)
    for name, parameter in model.model.layers[1].named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.zero_()
    model.save_pretrained(tmp_path)
    with engines.load(tmp_path, device, draft="self", tree_budget=1) as engine:
        assert answer(engine, 20, max_tokens=41, **GREEDY).tokens_per_step > 1.85
        # The draft adds the sampler's own noise, so it guesses draws too.
        drawn = answer(engine, 20, max_tokens=41, temperature=0.8, top_k=8, top_p=1, seed=1, ignore_eos=True)
        assert drawn.tokens_per_step > 1.7


@on_each_device
def test_a_teachers_features_are_the_hidden_states(tiny_pair, device):
    folder, model = tiny_pair("granitemoe")
    texts = [random_tokens(count) for count in (70, 5, 300)]
    with Teacher(folder, [0], device=device, threads=2) as teacher:
        features = teacher.features(texts).float().cpu()
    wanted = torch.cat(
        [model(torch.tensor([text]), output_hidden_states=True).hidden_states[1][0] for text in texts]
    )
    assert (features - wanted).norm() < 0.01 * wanted.norm()
