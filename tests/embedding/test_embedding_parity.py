"""Vectors and scores against transformers, from folders and from llama.cpp's conversions of them."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import engines
import llama_tools
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from backends import needs_gpu
from hub_models import fetch_or_skip
from refusals import refusal
from sentencepiece import sentencepiece_model_pb2
from tiny_embedders import restate
from tiny_models import CORPUS

import sluice
from sluice.text.tokenizer.encoder_vocabulary import encoder_tokenizer
from sluice.util.fields import Fields

TEXTS = [CORPUS[:260], "Hello, world!", "", CORPUS[300:420], "a", CORPUS[-50:]]
HARD_TEXTS = [*TEXTS, "Naïve CAFÉ  ﬁve\t①, unaffable's [SEP] x\u200by \x00 ##ing", " padded \n", CORPUS]
MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
forms = pytest.mark.parametrize("form", ["folder", "gguf"])
on_a_card = pytest.mark.parametrize("mode", [pytest.param("cuda", marks=needs_gpu), "cpu-emulated"])


def least_cosine(found, expected):
    return (found * expected).sum(1).min()


def assert_embeds(engine, model, least):
    tokens = [model.tokenizer.encode(text).ids for text in TEXTS]
    result = engine.embed(TEXTS)
    assert engine.task == "embed" and list(map(engine.encode, TEXTS)) == tokens
    assert result.tokens == sum(map(len, tokens)) and result.vectors.dtype == np.float32
    assert least_cosine(result.vectors, np.stack(list(map(model.vector, tokens)))) > least


@forms
@pytest.mark.parametrize("variant", ["bert", "xlm-roberta", "nomic", "gemma"])
def test_encoders(tiny, converted, variant, form):
    with engines.load(tiny(variant).folder if form == "folder" else converted(variant), "cpu") as engine:
        assert_embeds(engine, tiny(variant), 0.999999)


@on_a_card
@pytest.mark.parametrize("variant", ["bert", "nomic", "gemma"])
def test_encoders_on_a_card(tiny, variant, mode):
    with engines.load(tiny(variant).folder, mode) as engine:
        assert_embeds(engine, tiny(variant), 0.9999)


@on_a_card
def test_a_cross_encoder_on_a_card(tiny, mode):
    with engines.load(tiny("bert-reranker").folder, "cpu") as engine:
        expected = engine.rerank("gate", TEXTS).scores
    with engines.load(tiny("bert-reranker").folder, mode) as engine:
        assert engine.rerank("gate", TEXTS).scores == pytest.approx(expected, abs=2e-3)


@needs_gpu
@pytest.mark.parametrize(("quant", "least"), [(None, 0.9999), ("q8_0", 0.995)])
def test_many_steps_are_under_way_on_a_card(tiny, quant, least):
    texts, folder = [CORPUS[at % 97 :][: 7 * at % 300] for at in range(1500)], tiny("bert").folder
    with engines.load(folder, "cpu") as exact, engines.load(folder, "cuda", quant=quant) as engine:
        expected = exact.embed(texts).vectors
        with ThreadPoolExecutor(2) as pool:
            for result in pool.map(engine.embed, [texts] * 2):
                assert engine.device == "cuda" and least_cosine(result.vectors, expected) > least


@forms
@engines.on_each_device
def test_qwen3_embedding(tiny, converted, form, device):
    with engines.load(tiny("qwen").folder if form == "folder" else converted("qwen"), device) as engine:
        assert_embeds(engine, tiny("qwen"), 0.9995)
        assert engine.device == device and engine.status().held_pages == 0


@pytest.mark.parametrize("variant", ["bert", "nomic", "gemma", "qwen"])
def test_quantizing_while_loading(tiny, variant):
    with (
        sluice.Engine(tiny(variant).folder, device="cpu") as whole,
        sluice.Engine(tiny(variant).folder, device="cpu", quant="q8_0") as q8,
    ):
        assert_embeds(q8, tiny(variant), 0.995)
        assert q8.tiers().weight_bytes.total < 0.6 * whole.tiers().weight_bytes.total


@pytest.mark.parametrize(
    ("variant", "form"),
    [("bert-reranker", "folder"), ("xlm-roberta-reranker", "folder"), ("xlm-roberta-reranker", "gguf")],
)
@pytest.mark.parametrize("query", ["What holds the water back?", CORPUS[:110], CORPUS[:200]])
def test_cross_encoders_with_truncation(tiny, converted, variant, form, query):
    model, expected, count = tiny(variant), [], 0
    cutting = tokenizers.Tokenizer.from_str(model.tokenizer.to_str())
    cutting.enable_truncation(80)
    for pair in cutting.encode_batch([(query, text) for text in TEXTS]):
        logits = model.model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids])).logits
        expected, count = [*expected, logits.sigmoid().item()], count + len(pair)
    with engines.load(model.folder if form == "folder" else converted(variant), "cpu", context=80) as engine:
        ranking = engine.rerank(query, TEXTS, truncate=True)
        assert ranking.scores == pytest.approx(expected, abs=1e-5) and ranking.tokens == count
        with pytest.raises(sluice.ContextError, match="document 1 with the query"):
            engine.rerank("a", ["a", CORPUS])


@forms
@engines.on_each_device
def test_qwen3_reranker(tiny, converted, form, device):
    import gguf

    model, path, expected = tiny("Qwen3-Reranker"), converted("Qwen3-Reranker"), []
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template.rerank"].contents()
    words = list(map(model.tokenizer.token_to_id, ("yes", "no")))
    for text in TEXTS:
        prompt = model.tokenizer.encode(
            template.format(query="gate", document=text), add_special_tokens=False
        )
        expected.append(model.model(torch.tensor([prompt.ids])).logits[0, -1, words].softmax(0)[0].item())
    with engines.load(model.folder if form == "folder" else path, device) as engine:
        for _ in range(2):  # The second time, the prompts are cached.
            assert engine.rerank("gate", TEXTS).scores == pytest.approx(expected, abs=4e-3)
        spelled, bare = (engine.rerank("gate", [text]).tokens for text in ("a<|im_end|>", "a"))
        assert spelled > bare + 1 and engine.rerank("gate", [CORPUS * 9], truncate=True).tokens == 400
        assert len(set(engine.rerank(CORPUS * 9, ["a", "b"], truncate=True).scores)) == 2


def test_files_that_lack_part_of_their_head_say_so(converted):
    assert "lacks the pooler" in refusal(converted("bert-reranker"))
    with pytest.warns(RuntimeWarning, match="lacks EmbeddingGemma's dense layers"):
        sluice.Engine(converted("gemma", dense=False)).close()


def test_ollamas_spelling_of_embedding_gemma(tiny, converted, tmp_path):
    import gguf

    reader, writer = gguf.GGUFReader(converted("gemma")), gguf.GGUFWriter(path := tmp_path / "blob", "gemma3")
    for key, field in reader.fields.items():
        if key.startswith(("gemma-embedding.", "tokenizer.")):
            writer.add_key_value(key.replace("gemma-embedding", "gemma3"), field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(
            tensor.name.replace("dense_2", "dense.0").replace("dense_3", "dense.1"), tensor.data
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with sluice.Engine(path, device="cpu") as engine:
        assert_embeds(engine, tiny("gemma"), 0.999999)


def test_nomics_own_keys(tiny, tmp_path):
    own = {"n_embd": 128, "n_layer": 2, "n_head": 2, "n_inner": 160, "max_trained_positions": 150}
    usual = "hidden_size num_hidden_layers num_attention_heads intermediate_size head_dim rope_parameters"
    folder = shutil.copytree(tiny("nomic").folder, tmp_path / "nomic")
    restate(folder / "config.json", **own, **dict.fromkeys(usual.split()))
    with sluice.Engine(folder, device="cpu") as engine:
        assert_embeds(engine, tiny("nomic"), 0.999999)
        assert engine.context == 150


def test_minilm_from_the_hub_and_as_a_gguf(tmp_path):
    folder = fetch_or_skip(MINILM)
    tokenizer, model = (
        each.from_pretrained(folder) for each in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    tokens = tokenizer(HARD_TEXTS).input_ids
    with torch.no_grad():
        means = torch.cat([model(torch.tensor([each])).last_hidden_state.mean(1) for each in tokens])
    expected = torch.nn.functional.normalize(means).numpy()
    with sluice.Engine(MINILM, device="cpu") as engine:
        assert engine.context == 256 and least_cosine(engine.embed(HARD_TEXTS).vectors, expected) > 0.99999
    path = llama_tools.convert(folder, tmp_path / "minilm.gguf", "--outtype", "f16", tiny=False)
    with sluice.Engine(path) as engine:
        assert list(map(engine.encode, HARD_TEXTS)) == tokens
        assert least_cosine(engine.embed(HARD_TEXTS).vectors, expected) > 0.9999


def test_a_published_cross_encoder():
    folder, query = fetch_or_skip(CROSS_ENCODER), "What holds the water back?"
    pairs = transformers.AutoTokenizer.from_pretrained(folder)(
        [query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits
    with sluice.Engine(CROSS_ENCODER, device="cpu") as engine:
        assert engine.rerank(query, TEXTS).scores == pytest.approx(logits[:, 0].sigmoid().tolist(), rel=1e-3)


def test_a_ggufs_unigram_vocabulary_against_sentencepiece():
    trained, stated = io.BytesIO(), sentencepiece_model_pb2.ModelProto()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()), model_writer=trained, vocab_size=120, minloglevel=2
    )
    stated.ParseFromString(trained.getvalue())
    keys = {
        "model": "t5",
        "tokens": [each.piece for each in stated.pieces],
        "scores": [each.score for each in stated.pieces],
        "token_type": [int(each.type) for each in stated.pieces],
        "precompiled_charsmap": list(stated.normalizer_spec.precompiled_charsmap),
        "remove_extra_whitespaces": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    ours = encoder_tokenizer(Fields("x.gguf", {f"tokenizer.ggml.{key}": keys[key] for key in keys}))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    for text in HARD_TEXTS:
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True, add_eos=True)
