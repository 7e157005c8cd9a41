"""Each kind of vocabulary, against the library that defines it, and the text that comes back."""

import base64
import io
import json
import random
import shutil
import unicodedata
from contextlib import closing

import huggingface_hub
import llama_tools
import pytest
import tiny_models
import tokenizers
import transformers
from refusals import refusal

from sluice.checkpoint import open_checkpoint
from sluice.errors import InputError
from sluice.text import load_text
from sluice.text.tokenizer import bpe, turn_cache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
KIMI_LETTERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        *(
            r"[^\r\n\p{L}\p{N}]?" + letters.format(*KIMI_LETTERS) + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for letters in ("{}*{}+", "{}+{}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
SAMPLES = [
    "",
    " ",
    "Hello, world! It's 12345.678 o'clock; THEY'LL say we'd've won.",
    "  two before, three   between, two after  ",
    "tabs\t\tand\r\nline ends\n\n\n \n\u00a0\u2003\u3000end\n",
    "def f(x):\n    if x <= 0x1F:\n        return {'a': [1, 22, 333]}  # ...\n\n\tprint(f'{x!r}')//\n",
    "Grüße, привет, γειά, שלום, مرحبا ١٢٣, नमस्ते, สวัสดี, 你好世界, こんにちは, 안녕",
    "🙂 👩‍👩‍👧‍👦🇯🇵 ❤️‍🔥 👍🏽!",
    "cafe\u0301 café ﬁ ½ Ⅷ x² ſ İ \u200b\ufeff\ufffd",
    "camelCase HTTPServer's DON'T .method(@user) `tick` a漢b字C 々〇ー・カナ第12345章 e\u0301\u0301 !\u0301",
    " " * 41 + "=" * 41 + "a" * 41,
    tiny_models.CORPUS,
]


def shuffled_fragments(count=300):
    generator, text = random.Random(0), "".join(SAMPLES)
    for _ in range(count):
        starts = generator.choices(range(len(text)), k=generator.randint(1, 8))
        yield "".join(text[start : start + generator.randint(1, 12)] for start in starts)


TEXTS = [*SAMPLES, *shuffled_fragments()]


def tokenizer_of(model):
    with closing(open_checkpoint(model)) as checkpoint:
        return load_text(checkpoint)[0]


def bare_model(folder, size):
    """A folder with weights for `size` tokens and no tokenizer, and the model in it."""
    model = tiny_models.build("llama", folder, vocab_size=size, hidden_size=48, num_hidden_layers=1)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return model


def gguf_with(model, path, /, **stated):
    """`stated` replaces the keys under tokenizer.ggml."""
    gguf = pytest.importorskip("gguf")

    def edit(writer):
        for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.ggml.")]:
            del writer.kv_data[0][key]
        for key, value in stated.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

    return tiny_models.write_gguf(model, path, edit=edit)


def byte_level_keys(backend):
    described = json.loads(backend.to_str())
    kinds = {token["id"]: 3 if token["special"] else 4 for token in described["added_tokens"]}
    ids = range(backend.get_vocab_size())
    return {
        "model": "gpt2",
        "tokens": [backend.id_to_token(index) for index in ids],
        "token_type": [kinds.get(index, 1) for index in ids],
        "merges": [" ".join(pair) for pair in described["model"]["merges"]],
    }


def assert_encodes_as(tokenizer, encode, texts=TEXTS):
    for text in texts:
        assert tokenizer.encode(text) == encode(text), repr(text)
    ends = [tokenizer.token_bytes(end).decode() for end in tokenizer.stop_ids & tokenizer.control_ids]
    conversation = "".join(text + end for text in texts for end in ends * 2 or [""])
    for long in (conversation * 4, conversation * 4 + " more"):  # the second has cached turns
        assert tokenizer._turns.encode(long) == tokenizer.backend.encode(long, add_special_tokens=False).ids


def unsplit_bpe():
    """1,500 tokens whose merges cross words, so that any wrong split gives other tokens."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trained.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    trained.train_from_iterator(TEXTS, trainer)
    return trained


@pytest.fixture(scope="module")
def smollm_files():
    cached = [huggingface_hub.try_to_load_from_cache(SMOLLM, name) for name in SMOLLM_FILES]
    if all(isinstance(path, str) for path in cached):
        return cached
    try:
        huggingface_hub.model_info(SMOLLM, timeout=10)  # fails at once where a download would retry
        return [huggingface_hub.hf_hub_download(SMOLLM, name) for name in SMOLLM_FILES]
    except Exception as error:
        pytest.skip(f"the tokenizer of {SMOLLM} cannot be downloaded ({type(error).__name__})")


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_smollm2_encodes_as_its_published_tokenizer(smollm_files, tmp_path, source):
    published = tokenizers.Tokenizer.from_file(smollm_files[0])
    model, path = bare_model(tmp_path, published.get_vocab_size()), tmp_path
    for file in smollm_files:
        shutil.copy(file, tmp_path)
    if source == "gguf":
        path = gguf_with(model, tmp_path / "model.gguf", pre="smollm", **byte_level_keys(published))
    tokenizer = tokenizer_of(path)
    texts = [*TEXTS, "<|im_start|>user\n <repo_name> a<|im_end|>\n"]
    assert_encodes_as(tokenizer, lambda text: published.encode(text).ids, texts)
    for ids in map(tokenizer.encode, texts):
        assert tokenizer.decode(ids) == published.decode(ids, skip_special_tokens=False)


def test_vocab_and_merges_encode_as_transformers_does(smollm_files, tmp_path):
    bare_model(tmp_path, 49152)
    for file in smollm_files[1:]:
        shutil.copy(file, tmp_path)
    assert_encodes_as(tokenizer_of(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path).encode)


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_qwen2_encodes_as_transformers_does(tiny_pair, tmp_path, source):
    path, model = tiny_pair("qwen2")
    expected = transformers.AutoTokenizer.from_pretrained(path)
    if source == "gguf":
        pytest.importorskip("gguf")
        path = tiny_models.write_gguf(model, tmp_path / "model.gguf")
    assert_encodes_as(tokenizer_of(path), expected.encode, [*TEXTS, "<think>\n</think> a<|im_end|>[PAD510]"])


def test_llama3_splits_as_transformers_does_and_opens_with_its_bos(tmp_path):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    split, trained = tokenizers.pre_tokenizers, unsplit_bpe()
    trained.model.ignore_merges = True
    words = split.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    trained.pre_tokenizer = split.Sequence([words, trained.pre_tokenizer])
    trained.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>"])
    trained.post_processor = tokenizers.processors.TemplateProcessing(
        "<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 1500)]
    )
    model = bare_model(tmp_path, 1502)
    trained.save(str(tmp_path / "tokenizer.json"))
    keys = byte_level_keys(trained)
    path = gguf_with(model, tmp_path / "model.gguf", pre="llama-bpe", bos_token_id=1500, **keys)
    for tokenizer in map(tokenizer_of, (tmp_path, path)):
        assert_encodes_as(tokenizer, lambda text: trained.encode(text).ids)
        assert tokenizer.encode("", special=False) == []
        assert 1501 in tokenizer.stop_ids
        assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_qwen3_5_splits_as_transformers_does(tmp_path):
    trained, model = unsplit_bpe(), bare_model(tmp_path, 1501)
    files = trained.model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen3_5Tokenizer"}')
    vocabulary, merges = tokenizers.models.BPE.read_file(*files)
    expected = transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=merges)
    path = gguf_with(model, tmp_path / "model.gguf", pre="qwen35", **byte_level_keys(trained))
    for tokenizer in map(tokenizer_of, (tmp_path, path)):
        assert_encodes_as(tokenizer, expected.encode)


@pytest.mark.parametrize("pre", ["deepseek-v3", "qwen35", "refact"])
def test_text_is_split_as_llama_cpp_does(tmp_path, pre):
    keys = byte_level_keys(unsplit_bpe())
    path = gguf_with(bare_model(tmp_path, 1500), tmp_path / "m.gguf", pre=pre, add_bos_token=False, **keys)
    text = unicodedata.normalize("NFC", "".join(TEXTS))  # which llama.cpp leaves to its caller
    assert tokenizer_of(path).encode(text) == llama_tools.tokenize(path, text)


@pytest.mark.parametrize("shuffled", [False, True], ids=["as trained", "with ranks in any order"])
def test_kimi_encodes_as_tiktoken_does(tmp_path, shuffled):
    tiktoken = pytest.importorskip("tiktoken")
    keys = byte_level_keys(unsplit_bpe())
    tokens = [bytes(map(bpe.BYTE_OF.get, token)) for token in keys["tokens"]]
    if shuffled:
        random.Random(0).shuffle(tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    special = {"[BOS]": 1500, "[EOS]": 1501, "<|im_end|>": 1502, "<think>": 1506}
    expected = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)

    model, paths = bare_model(tmp_path, 1510), [tmp_path]
    lines = [b"%s %d\r\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {index: {"content": token, "special": token != "<think>"} for token, index in special.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if not shuffled:
        keys["tokens"] += ["[BOS]", "[EOS]", "<|im_end|>", "[PAD3]", "[PAD4]", "[PAD5]", "<think>"]
        keys["token_type"] += [3, 3, 3, 5, 5, 5, 3]
        paths.append(gguf_with(model, tmp_path / "model.gguf", pre="kimi-k2", bos_token_id=1500, **keys))
    texts = [*TEXTS, "[BOS] a<think>b <|im_end|>\n"]
    for tokenizer in map(tokenizer_of, paths):
        assert_encodes_as(tokenizer, lambda text: expected.encode(text, allowed_special="all"), texts)
        assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
        assert tokenizer.stop_ids >= {1501, 1502}


@pytest.fixture(scope="module", params=[True, False], ids=["prefixed", "unprefixed"])
def pieces(request, tmp_path_factory):
    """A SentencePiece model trained with Llama 2's settings, a folder that has it, and its GGUF keys."""
    sentencepiece = pytest.importorskip("sentencepiece")
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*tiny_models.CORPUS.splitlines(), *TEXTS[-40:]]),
        model_writer=written,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=request.param,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    folder, ids = tmp_path_factory.mktemp("pieces"), range(len(processor))
    model = bare_model(folder, len(processor))
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    keys = {
        "model": "llama",
        "tokens": [processor.id_to_piece(index) for index in ids],
        "scores": [processor.get_score(index) for index in ids],
        "token_type": [2, 3, 3] + [6 if processor.is_byte(index) else 1 for index in ids[3:]],
        "add_space_prefix": request.param,
    }
    return processor, folder, lambda: gguf_with(model, folder / "model.gguf", **keys)


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_pieces_encode_as_sentencepiece_does(pieces, source):
    processor, folder, write_gguf = pieces
    tokenizer = tokenizer_of(folder if source == "folder" else write_gguf())
    assert_encodes_as(tokenizer, lambda text: processor.encode(text, add_bos=True))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS
    assert processor.eos_id() in tokenizer.stop_ids


@pytest.mark.parametrize("pieces", [True], indirect=True)
def test_pieces_around_control_tokens_and_in_json_are_as_in_transformers(pieces, tmp_path):
    pytest.importorskip("google.protobuf")
    folder = shutil.copytree(pieces[1], tmp_path / "model")
    expected = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    turns = ["<s>the gate</s> the river</s>\nthe <s>", "water</s><s> is"]
    assert_encodes_as(tokenizer_of(folder), expected.encode, turns)
    expected.save_pretrained(folder)
    assert (folder / "tokenizer.json").exists()
    tokenizer = tokenizer_of(folder)
    assert_encodes_as(tokenizer, expected.encode, [*TEXTS, *turns])
    assert tokenizer.decode(tokenizer.encode(SAMPLES[6])) == SAMPLES[6]


def assert_streams_whole_characters(tokenizer):
    text = "a 🙂 👩‍👩‍👧 你好 नमस्ते the gate"
    ids, waits = tokenizer.encode(text), 0
    for cut in range(len(tokenizer.encode("")), len(ids)):
        head, tail = tokenizer.stream(), tokenizer.stream(ids[:cut])
        parts = [*map(head.push, ids[:cut]), *map(tail.push, ids[cut:]), tail.flush()]
        assert "".join(parts) == text
        waits += bool(head.flush())
    assert waits > 10  # cuts that fell inside a character


def test_byte_level_streams_never_split_a_character(tiny_model):
    assert_streams_whole_characters(tokenizer_of(tiny_model("llama")))


def test_sentencepiece_streams_never_split_a_character(pieces):
    assert_streams_whole_characters(tokenizer_of(pieces[1]))


def test_any_tokens_stream_as_transformers_decodes_them(tiny_model):
    folder, generator = tiny_model("llama"), random.Random(0)
    tokenizer, expected = tokenizer_of(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for _ in range(200):
        ids, stream = generator.choices(range(tiny_models.VOCABULARY), k=20), tokenizer.stream()
        text = "".join(map(stream.push, ids)) + stream.flush()
        assert text == expected.decode(ids, skip_special_tokens=True)


def test_turn_markers_that_a_gguf_left_normal_are_still_control_tokens(tiny_pair, tmp_path):
    folder, model = tiny_pair("qwen2")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    keys = byte_level_keys(backend)
    del keys["token_type"]
    tokenizer = tokenizer_of(gguf_with(model, tmp_path / "model.gguf", pre="qwen2", **keys))
    text = "<|im_start|>user<|im_end|>"
    assert tokenizer.encode(text) == backend.encode(text).ids
    assert tokenizer.stop_ids == {backend.token_to_id("<|endoftext|>"), tiny_models.EOS_ID}


def test_bad_text_and_ids_are_refused(tiny_model, tmp_path):
    tokenizer = tokenizer_of(tiny_model("llama"))
    with pytest.raises(InputError, match=r"U\+DC80"):
        tokenizer.encode("a\udc80")
    for token in (-1, tiny_models.VOCABULARY):
        with pytest.raises(InputError, match=f"{token} is not a token"):
            tokenizer.decode([token])
    tiny_models.build("llama", tmp_path, vocab_size=tiny_models.EOS_ID + 1)
    with pytest.raises(InputError, match="no embedding for its token '<think>'"):
        tokenizer_of(tmp_path).encode("<think>")


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("tokenizer.json", None, "is missing"),
        ("tokenizer.json", b"", "is empty"),
        ("tokenizer.json", b'{"version": "1.0", "mod', "not a valid tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", b"\x0a\x50cut short", "not a SentencePiece model"),
        ("tiktoken.model", b"IQ== 0\nIg== 1\nIw", "not a whole tiktoken vocabulary"),
        ("tiktoken.model", b"IQ== 0\nIg== 2\n", "not a whole tiktoken vocabulary"),
        ("tiktoken.model", b"IQ== 0\n", "not a whole tiktoken vocabulary"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"99999999999": {}}}', "keyed by token ids"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, problem):
    bare_model(tmp_path, tiny_models.VOCABULARY)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path, tokenizer_of)
    assert str(tmp_path / name) in message and problem in message


@pytest.mark.parametrize(
    ("stated", "problem"),
    [
        ({}, "does not state tokenizer.ggml.model"),
        ({"model": "bert"}, "model is 'bert'"),
        ({"model": "gpt2", "tokens": ["a"]}, "does not state tokenizer.ggml.pre"),
        ({"model": "gpt2", "tokens": ["a"], "pre": "novel"}, "pre is 'novel'"),
        ({"model": "llama", "tokens": ["a"], "token_type": [1, 1]}, "one value for each"),
    ],
)
def test_an_unusable_gguf_vocabulary_is_named(tiny_pair, tmp_path, stated, problem):
    path = gguf_with(tiny_pair("llama")[1], tmp_path / "model.gguf", **stated)
    message = refusal(path, tokenizer_of)
    assert str(path) in message and problem in message


def test_the_turn_cache_is_bounded_and_cuts_only_where_that_is_safe(monkeypatch):
    backend = unsplit_bpe()
    backend.add_special_tokens(["<end>", "<stop>", "x<st", tokenizers.AddedToken("</s>", lstrip=True)])
    monkeypatch.setattr(turn_cache, "MAX_CHARACTERS", 1000)
    cache = turn_cache.TurnCache(backend, [backend.token_to_id(end) for end in ("<end>", "<stop>", "</s>")])
    for number in range(50):
        text = f"{number} x<stop> a </s> b<end>c"
        assert cache.encode(text) == backend.encode(text).ids
    assert "<end>c" in cache._known and len(cache._known) < 10
