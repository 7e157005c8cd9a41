"""The pre-tokenizers that a GGUF can name, against llama.cpp's vectors, its source and its own tokenizer."""

import functools
import json
import random
import re
import shutil
import unicodedata
from contextlib import closing
from dataclasses import replace

import gguf
import llama_tools
import pytest
import tokenizers
from conversions import converted

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.checkpoint import open_checkpoint
from sluice.commands.convert.gguf_tokenizer import PROBE, tokenizer_metadata
from sluice.errors import ModelError
from sluice.text import Tokenizer
from sluice.text.tokenizer import bpe
from sluice.text.tokenizer.gguf_vocabulary import vocabulary_from_gguf
from sluice.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS, recognized_family
from sluice.util.fields import Fields

PRE = "tokenizer.ggml.pre"
VECTORS = (
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
    *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
# These belong to encoders, to speech models and to architectures that Sluice does not run.
FOREIGN = {
    *("gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small", "whitespace"),
    *("nemotron-3.5-embed", "soprano"),
}
CASED = ("Lu", "Ll", "Lt")
FRAGMENTS = [
    *("the", " The", "camelCase", "HTTP", "'s", "'LL", "'Re", "a b", "Grüße", "Мир", "ſ", "𝐀", "ა", "ǅ"),
    *("1", "23", "456", "1234567", "²", "١٢", "Ⅷ", "你好", "カナ", "ー", "한글", "ㄅ", "เก", "नमस्ते"),
    *(" ", "  ", " " * 5, " " * 37, "\t", "\n", "\n\n", "\r\n", "\u00a0", "🙂", "\u0301", "€", "‘", "—"),
    *(".", ",", "...", "!?", "(", ")", "/", "//", "=", "+", "`", "|", "~", "_", "$", "，", "。", "…", "।"),
    *("\u200c", "<sentinel:12>", "IMGIMGABZ"),
]


@functools.lru_cache(maxsize=1)
def published(name):
    with closing(ModelFile(llama_tools.source() / "models" / f"ggml-vocab-{name}.gguf")) as file:
        return read_header(file).metadata


def tokenizer_of(metadata):
    return Tokenizer(vocabulary_from_gguf(metadata), len(metadata.get("tokenizer.ggml.tokens")), frozenset())


def assert_gives_the_vectors(tokenizer, name):
    stem = llama_tools.source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, special=False) == list(map(int, line.split())), repr(text)


@pytest.mark.parametrize("name", VECTORS)
def test_published_vocabularies_give_llama_cpps_vectors(name):
    # Qwen3.5's own tokenizer composes accents, which llama.cpp does not do for the vectors that it made.
    metadata = published(name).updated({"tokenizer.ggml.normalizer.nfc": False} if name == "qwen35" else {})
    assert_gives_the_vectors(tokenizer_of(metadata), name)
    family = recognized_family(metadata.get("tokenizer.ggml.tokens"))
    borrowed = {"starcoder": "refact", "qwen35": "qwen2"}  # These files hold those families' tokens.
    assert family == (name if name in ("llama-bpe", "qwen2", "refact") else borrowed.get(name))


@pytest.mark.parametrize("pre", [None, "default"])
def test_ollamas_llama_3_needs_no_name(pre):
    tokenizer = tokenizer_of(published("llama-bpe").updated({PRE: pre}))
    assert_gives_the_vectors(tokenizer, "llama-bpe")
    assert tokenizer.encode("") == [128000] and tokenizer.stop_ids >= {128001, 128009}


def test_ollamas_gemma_4_is_not_taken_for_sentencepiece():
    stated = published("gemma-4").updated({"tokenizer.ggml.model": "llama", PRE: "gemma4"})
    assert tokenizer_of(stated).encode(shuffled_text()) == tokenizer_of(published("gemma-4")).encode(
        shuffled_text()
    )


def test_ollamas_gpt_oss_is_known_by_its_end_token():
    assert recognized_family(["a"] * 200002 + ["<|return|>"]) == "gpt-4o"


def test_every_name_that_llama_cpp_knows_is_known():
    source = (llama_tools.source() / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    assert set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) == {*PRE_TOKENIZERS, *FOREIGN, "default"}


@functools.cache
def shuffled_text():
    return unicodedata.normalize("NFC", "".join(random.Random(0).choices(FRAGMENTS, k=4000)))


@functools.cache
def crossing_vocabulary():
    """Its merges cross words, so a wrong cut gives other tokens. No merge makes `Grüße` in one piece."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    trained.train_from_iterator([left + right for left in FRAGMENTS for right in FRAGMENTS], trainer)
    merges = [" ".join(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    return {
        "model": "gpt2",
        "tokens": [trained.id_to_token(index) for index in range(trained.get_vocab_size())],
        "merges": [merge for merge in merges if merge.replace(" ", "") != "GrÃ¼ÃŁe"],
        "bos_token_id": 11,
    }


def stated(pre, **keys):
    values = crossing_vocabulary() | {"pre": pre} | keys
    return Fields("model.gguf", {f"tokenizer.ggml.{key}": value for key, value in values.items()})


@pytest.mark.filterwarnings("ignore:.*splits text")
@pytest.mark.parametrize("pre", [*PRE_TOKENIZERS, "default"])
def test_text_is_split_as_llama_cpp_does(tmp_path, pre):
    llama_tools.program("llama-tokenize")
    # llama.cpp adds DeepSeek-V3's BOS only if the file asks for it.
    metadata, text = stated(pre, **{"add_bos_token": True} if pre == "deepseek-v3" else {}), shuffled_text()
    if pre == "kimi-k2":  # Sluice follows tiktoken, which keeps marks in a word and skips its merges.
        text = "".join(each for each in text.replace("Grüße", "") if unicodedata.category(each)[0] != "M")
    if pre != "default" and r"\p{Lu}\p{Lt}" in "".join(PRE_TOKENIZERS[pre].patterns):
        # llama.cpp knows the case of ASCII letters at most. Sluice follows the models' own patterns.
        text = "".join(each for each in text if each.isascii() or unicodedata.category(each) not in CASED)
        text = text.lower() if pre in ("youtu", "flint", "tiny_aya", "cohere2moe", "kimi-k2") else text
    text = text.replace("'ſ", "")  # only Unicode's case folding makes that a contraction
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    for key, value in metadata.values.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tokenizer = tokenizer_of(metadata)
    found, expected = tokenizer.encode(text), llama_tools.tokenize(path, text)
    assert list(map(tokenizer.token_bytes, found)) == list(map(tokenizer.token_bytes, expected))


def test_cased_words_are_cut_as_by_tiktokens_pattern(monkeypatch):
    encodings = pytest.importorskip("tiktoken_ext.openai_public")
    monkeypatch.setattr(encodings, "load_tiktoken_bpe", lambda *arguments, **options: {})
    expected = pytest.importorskip("regex").findall(encodings.o200k_base()["pat_str"], shuffled_text())
    cuts = bpe.byte_level([], [], [], PRE_TOKENIZERS["gpt-4o"]).pre_tokenizer.pre_tokenize_str(
        shuffled_text()
    )
    assert [shuffled_text()[start:end] for _, (start, end) in cuts] == expected


def test_the_file_decides_whether_accents_are_composed():
    for pre, keys, composed in [
        ("qwen2", {}, True),
        ("qwen2", {"normalizer.nfc": False}, False),
        ("olmo", {"normalizer.nfc": True}, True),
    ]:
        tokenizer = tokenizer_of(stated(pre, **keys))
        assert (tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")) == composed
    with pytest.raises(ModelError, match=r"normalizer\.lowercase is True"):
        tokenizer_of(stated("gpt-2", **{"normalizer.lowercase": True}))


def test_an_unknown_vocabulary_that_says_default_is_split_with_a_warning():
    with pytest.warns(RuntimeWarning, match="does not say how its model splits text"):
        tokenizer = tokenizer_of(stated("default"))
    assert tokenizer.encode("1234") == tokenizer.encode("123") + tokenizer.encode("4")


def test_converts_probe_tells_all_patterns_apart():
    cuts = {}
    for name, pre_tokenizer in PRE_TOKENIZERS.items():
        words = tuple(bpe.byte_level([], [], [], pre_tokenizer).pre_tokenizer.pre_tokenize_str(PROBE))
        assert PRE_TOKENIZERS[cuts.setdefault(words, name)].patterns == pre_tokenizer.patterns, (
            cuts[words],
            name,
        )


@pytest.mark.parametrize("pre", ["deepseek-coder", "deepseek-llm", "gpt-4o", "viking", "seed-coder", "qwen2"])
@pytest.mark.parametrize("nfc", [False, True])
def test_convert_names_the_family_and_its_normalizer(tiny_model, tmp_path, pre, nfc):
    source = vocabulary_from_gguf(stated(pre, **{"normalizer.nfc": nfc}))
    source.backend.save(str(tmp_path / "tokenizer.json"))
    with closing(open_checkpoint(tiny_model("llama"))) as checkpoint:
        config = replace(checkpoint.config, vocabulary=len(crossing_vocabulary()["tokens"]))
        metadata = tokenizer_metadata(replace(checkpoint, text=tmp_path, config=config))
    assert (metadata[PRE], metadata["tokenizer.ggml.normalizer.nfc"]) == (pre, nfc)


def test_convert_writes_the_name_that_it_recognized(tiny_model):
    tokens = list(crossing_vocabulary()["tokens"])
    tokens[3] = "[INST]"
    with closing(open_checkpoint(tiny_model("llama"))) as checkpoint:
        assert tokenizer_metadata(replace(checkpoint, text=stated("default", tokens=tokens)))[PRE] == "tekken"


def test_convert_keeps_further_chat_templates(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    fields = gguf.GGUFReader(converted(folder, tmp_path / "model.gguf")).fields
    found = [fields[f"tokenizer.chat_template{ending}"].contents() for ending in ("", "s", ".tool_use")]
    assert found == ["{{ messages }}", ["tool_use"], "{{ tools }}"]
