"""The vocabularies of Gemma 3 and 4, and the tokens that end a turn there, in gpt-oss and in Muse Glimmer."""

import json
from contextlib import closing
from dataclasses import replace

import llama_tools
import pytest
import sentencepiece
from templates import table_of

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.checkpoint import open_checkpoint
from sluice.commands.convert.gguf_tokenizer import PROBE, tokenizer_metadata
from sluice.text import Tokenizer
from sluice.text.tokenizer.bpe import Kind
from sluice.text.tokenizer.folder_vocabulary import vocabulary_from_folder
from sluice.text.tokenizer.gguf_vocabulary import vocabulary_from_gguf
from sluice.text.tokenizer.vocabulary import PRINTED_CONTROLS
from sluice.util.fields import Fields


def stops_of(tokenizer):
    return {tokenizer.token_bytes(token).decode() for token in tokenizer.stop_ids}


def converted(tiny_model, folder, size):
    with closing(open_checkpoint(tiny_model("llama"))) as checkpoint:
        config = replace(checkpoint.config, vocabulary=size)
        checkpoint = replace(checkpoint, text=folder, config=config, stop_ids=frozenset())
        return Fields("converted", tokenizer_metadata(checkpoint))


def test_gemma_4_gives_llama_cpps_tokens_and_keeps_its_markers_out_of_messages():
    path = llama_tools.source() / "models/ggml-vocab-gemma-4.gguf"
    with closing(ModelFile(path)) as file:
        tokenizer = Tokenizer(vocabulary_from_gguf(read_header(file).metadata), 262144, frozenset())
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == [2, *map(int, line.split())]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert stops_of(tokenizer) == {"<eos>", "<turn|>", "<|tool_response>"}
    markers = "".join(PRINTED_CONTROLS) + "<|turn><turn|>"
    assert len(tokenizer.encode(markers, special=False)) == len(PRINTED_CONTROLS) + 2
    escaped = tokenizer.encode(tokenizer.escape(markers), special=False)
    assert tokenizer.decode(escaped) == markers and not tokenizer.control_ids & set(escaped)


def test_convert_states_gemma_4s_merges_and_token_types(tiny_model, tmp_path):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", *PRINTED_CONTROLS]
    kinds = [Kind.BYTE] * 256 + [Kind.NORMAL] * 5 + [Kind.CONTROL] * len(PRINTED_CONTROLS)
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [*map(int, kinds)], "merges": ["a b", "▁ a"]}
    stated = Fields("model.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    vocabulary_from_gguf(stated).backend.save(str(tmp_path / "tokenizer.json"))
    written = converted(tiny_model, tmp_path, len(tokens))
    assert [written.get(f"tokenizer.ggml.{key}") for key in ("model", "merges")] == ["gemma4", keys["merges"]]
    assert set(written.get("tokenizer.ggml.token_type")[261:]) == {Kind.USER_DEFINED}
    assert vocabulary_from_gguf(written).backend.encode("a ab a").tokens == ["a", "▁", "ab", "▁a"]


def test_gemma_4_gets_one_bos_and_its_turn_markers_whatever_its_files_say(tmp_path):
    """Its instruct models ask for no BOS, and a fine-tuned model's GGUF may not flag the markers."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "<bos>", "<|turn>", "<turn|>", "▁", "a"]
    kinds = [Kind.BYTE] * 256 + [Kind.CONTROL] + [Kind.NORMAL] * 4
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [*map(int, kinds)], "merges": []}
    keys |= {"bos_token_id": 256, "add_bos_token": False}
    from_gguf = vocabulary_from_gguf(Fields("it", {f"tokenizer.ggml.{key}": keys[key] for key in keys}))
    from_gguf.backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>"}))
    for vocabulary in (from_gguf, vocabulary_from_folder(tmp_path)):
        tokenizer = Tokenizer(vocabulary, len(tokens), frozenset())
        assert tokenizer.encode("<|turn>a") == tokenizer.encode("<bos><|turn>a") == [256, 257, 260]
        assert tokenizer.encode("<bos>a", special=False) == [256, 260]
        assert stops_of(tokenizer) == {"<turn|>"}


def test_a_sentencepiece_model_like_gemma_3s_encodes_as_the_library_does(tiny_model, tmp_path):
    """It adds no space, and its runs of white space and its HTML tags are user-defined pieces."""
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROBE.split("\n") * 5),
            model_writer=file,
            model_type="bpe",
            vocab_size=420,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            bos_piece="<bos>",
            eos_piece="<eos>",
            user_defined_symbols=["<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<s>", "</s>"],
            minloglevel=2,
        )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    written = converted(tiny_model, tmp_path, 420)
    for vocabulary in (vocabulary_from_folder(tmp_path), vocabulary_from_gguf(written)):
        tokenizer = Tokenizer(vocabulary, 420, frozenset())
        for text in (PROBE, " a", "if x:\n\n\n         <s>no</s>  ", "a<end_of_turn> b"):
            assert tokenizer.encode(text) == expected.encode(text, add_bos=True)
            assert tokenizer.decode(tokenizer.encode(text)) == text
        assert stops_of(tokenizer) == {"<eos>", "<end_of_turn>"}
        assert tokenizer.stream().push(expected.piece_to_id("</s>")) == "</s>"


@pytest.mark.parametrize(
    ("others", "stops"),
    [
        (["<|end|>", "<|start|>", "<|message|>", "<|channel|>"], ["<|return|>", "<|call|>", "<|endoftext|>"]),
        (["<|eom|>", "<|start|>", "<|message|>"], ["<|eot|>", "<|end_of_text|>"]),
        ([], ["<|end|>", "<|endoftext|>"]),
    ],
    ids=["gpt-oss", "glimmer", "phi"],
)
def test_the_end_of_a_message_is_no_stop_where_a_turn_has_several(others, stops):
    vocabulary = vocabulary_from_gguf(table_of([*others, *stops]))
    for stated in (frozenset(), frozenset([256])):
        assert stops_of(Tokenizer(vocabulary, 300, stated)) == set(stops)
