"""A vocabulary whose merges come from the cache is the one that its file states."""

import json
import random
from contextlib import closing
from itertools import product

import gguf
import pytest
from tokenizers import models

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.text.tokenizer import bpe, merge_cache
from sluice.text.tokenizer.gguf_vocabulary import vocabulary_from_gguf

TOKENS = ["a", "b", "é", "ab", "bé", "abé"]


@pytest.fixture
def merges_of(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))
    monkeypatch.setattr(merge_cache, "MIN_TOKENS", 0)
    merge_cache._latest.clear()

    def merges_of(model, tokens=TOKENS, **arrays):
        writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre("gpt-2")
        for key, values in {"tokens": tokens, **arrays}.items():
            writer.add_array(f"tokenizer.ggml.{key}", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        with closing(ModelFile(path)) as file:
            backend = vocabulary_from_gguf(read_header(file).metadata).backend
        return list(map(" ".join, json.loads(backend.to_str())["model"]["merges"]))

    return merges_of


def test_cached_merges_follow_everything_that_they_depend_on(merges_of):
    stated, unused = ["a b", "b b", "b é", "ab é"], [1, 1, 1, 1, int(bpe.Kind.UNUSED), 1]
    for _ in range(2):
        assert merges_of("gpt2", merges=stated) == ["a b", "b é", "ab é"]
        assert merges_of("gpt2", merges=stated[::-1]) == ["ab é", "b é", "a b"]
        assert merges_of("gpt2", TOKENS[::-1], merges=stated) == ["a b", "b é", "ab é"]
        assert merges_of("gpt2", merges=stated, token_type=unused) == ["a b", "ab é"]
        assert merges_of("llama", scores=[0.0, 0.0, 0.0, -1.0, -2.0, -3.0]) == ["a b", "b é", "ab é", "a bé"]
        assert merges_of("llama", scores=[0.0, 0.0, 0.0, -2.0, -1.0, -3.0]) == ["b é", "a b", "ab é", "a bé"]


def test_merges_are_found_once_unless_their_file_is_damaged(merges_of, tmp_path, monkeypatch):
    expected = merges_of("llama")
    (path,) = (tmp_path / "merges").iterdir()
    path.write_bytes(path.read_bytes()[:-8])
    merge_cache._latest.clear()
    assert merges_of("llama") == expected
    monkeypatch.setattr(bpe, "_merges_by_score", lambda *_: [])
    merge_cache._latest.clear()
    assert merges_of("llama") == expected
    path.unlink()
    assert merges_of("llama") == expected != []


@pytest.mark.parametrize("seed", range(8))
def test_dropping_unreachable_merges_changes_no_text(seed):
    choose = random.Random(seed)
    words = ["".join(each) for length in range(2, 7) for each in product("ab", repeat=length)]
    ids = {token: index for index, token in enumerate(["a", "b", *choose.sample(words, 100)])}
    pairs = [(each[:at], each[at:]) for each in ids for at in range(len(each))]
    pairs = [pair for pair in pairs if ids.keys() >= set(pair)]
    choose.shuffle(pairs)
    kept = bpe._reachable(pairs)
    assert 0 < len(kept) < len(pairs) / 2
    whole, pruned = models.BPE(ids, pairs), models.BPE(ids, kept)
    for _ in range(300):
        text = "".join(choose.choices("ab", k=choose.randint(1, 30)))
        assert [each.id for each in pruned.tokenize(text)] == [each.id for each in whole.tokenize(text)]
