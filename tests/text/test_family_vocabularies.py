"""The added tokens, stop tokens and pre-tokenizers of Phi, Granite and GLM."""

import ast
import hashlib
import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import llama_tools
import pytest
import tokenizers
import transformers
from templates import from_llama_cpp
from tokenizers import AddedToken, decoders, normalizers
from transformers.tokenization_utils_base import generate_merges

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.checkpoint import open_checkpoint
from sluice.commands.convert.gguf_tokenizer import PROBE, tokenizer_metadata
from sluice.text import load_text
from sluice.text.tokenizer.bpe import Kind
from sluice.util.fields import Fields

GRANITE = "ibm-granite/granite-4.0-350m"
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "\n  Is 1 < 2 & é 🙂?\n"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "And? " * 300},
]


@pytest.fixture
def checkpoint_with(tiny_model):
    """Return a function from a folder or a GGUF's metadata to a checkpoint with that tokenizer."""
    with closing(open_checkpoint(tiny_model("llama"))) as checkpoint:
        yield lambda text, size: replace(
            checkpoint, text=text, config=replace(checkpoint.config, vocabulary=size), stop_ids=frozenset()
        )


def stops_of(tokenizer):
    return {tokenizer.token_bytes(token).decode() for token in tokenizer.stop_ids}


def byte_level_metadata(added, pre):
    """Return a GGUF's vocabulary of single bytes and of the added tokens, which are given by id."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    kinds = [Kind.NORMAL] * len(tokens)
    for index in range(len(tokens), max(added) + 1):
        tokens.append(added.get(index, f"[PAD{index}]"))
        kinds.append(Kind.CONTROL if index in added else Kind.UNUSED)
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": list(map(int, kinds)), "merges": []}
    return Fields("model.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def write_phi_3(folder, metadata):
    """Write a folder whose tokenizer is set up as the published one is, with the tokens of a GGUF."""
    tokens, scores = (metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "scores"))
    ids = {token: index for index, token in enumerate(tokens[:32000])}
    merges = generate_merges(ids, dict(zip(ids, scores, strict=False)))
    model = tokenizers.models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    for token in [*tokens[:3], *tokens[32000:32011]]:
        rstrip = token not in ("<unk>", "<s>", "<|endoftext|>")
        backend.add_tokens([AddedToken(token, rstrip=rstrip, normalized=False, special=token != "</s>")])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": False}
    settings |= {"bos_token": "<s>", "eos_token": "<|endoftext|>", "chat_template": from_llama_cpp("phi-3.5")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    transformers.Phi3Config().save_pretrained(folder)


def test_phi_3_encodes_as_transformers_does_from_a_folder_and_from_a_gguf(checkpoint_with, tmp_path):
    with closing(ModelFile(llama_tools.source() / "models/ggml-vocab-phi-3.gguf")) as file:
        metadata = read_header(file).metadata.updated({"tokenizer.chat_template": from_llama_cpp("phi-3.5")})
    write_phi_3(tmp_path, metadata)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    converted = Fields("converted", tokenizer_metadata(checkpoint_with(tmp_path, 32064)))
    for source in (tmp_path, metadata, converted):
        tokenizer, template = load_text(checkpoint_with(source, 32064))
        assert tokenizer.encode("<|user|>\nHello<|end|>\n", special=False) == [32010, 15043, 32007]
        for text in (PROBE, " a", "<s> a</s> \n b <|endoftext|>\nc<|endoftext|> d <|end|> <|user|>"):
            assert tokenizer.encode(text, special=False) == expected.encode(text, add_special_tokens=False)
        assert template.prepare(CONVERSATION, {}).tokens == expected.apply_chat_template(
            CONVERSATION, add_generation_prompt=True, return_dict=False
        )
        assert stops_of(tokenizer) == {"<|end|>", "<|endoftext|>", "</s>"}
        assert not tokenizer.stop_ids & set(tokenizer.encode(tokenizer.escape("<s>a</s> <|end|>")))


@pytest.mark.parametrize(
    ("pre", "added", "kept", "stops"),
    [
        (
            "dbrx",
            {100257: "<|endoftext|>", 100263: "<|dummy_3|>", 100265: "<|im_end|>"},
            "a<|endoftext|>b<|im_end|>c",
            {"<|endoftext|>", "<|im_end|>"},
        ),
        (
            "gpt-4o",
            {199999: "<|endoftext|>", 200020: "<|end|>", 200021: "<|user|>", 200024: "<|/tool|>"},
            "a <|endoftext|>\nb <|end|>c",
            {"<|endoftext|>", "<|end|>"},
        ),
        (
            "glm4",
            {300: "<|endoftext|>", 301: "<|user|>", 302: "<|observation|>", 303: "<|assistant|>"},
            "a <|endoftext|>\nb <|user|>\nc",
            {"<|endoftext|>", "<|user|>", "<|observation|>"},
        ),
    ],
    ids=["phi-4", "phi-4-mini", "glm"],
)
def test_a_gguf_strips_and_stops_as_the_models_own_tokenizer(checkpoint_with, pre, added, kept, stops):
    tokenizer, _ = load_text(checkpoint_with(byte_level_metadata(added, pre), max(added) + 1))
    assert tokenizer.decode(tokenizer.encode(re.sub(r" ?(<.*?>)\n?", r" \1\n", kept))) == kept
    assert stops_of(tokenizer) == stops


def test_glms_argument_tags_reach_the_parser_even_if_a_file_calls_them_control_tokens(checkpoint_with):
    tags = ("<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    tokenizer, _ = load_text(checkpoint_with(byte_level_metadata(dict(enumerate(tags, 256)), "glm4"), 261))
    assert tuple(map(tokenizer.stream().push, range(256, 261))) == tags


@pytest.fixture
def granite():
    try:
        huggingface_hub.model_info(GRANITE, timeout=10)  # This fails at once where a download would retry.
        names = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
        return Path([huggingface_hub.hf_hub_download(GRANITE, name) for name in names].pop()).parent
    except Exception as error:
        pytest.skip(f"the tokenizer of {GRANITE} cannot be downloaded ({type(error).__name__})")


def test_granite_4_encodes_as_transformers_does_under_the_name_that_llama_cpp_gives(checkpoint_with, granite):
    expected = transformers.AutoTokenizer.from_pretrained(granite)
    converter = (llama_tools.source() / "conversion/base.py").read_text(encoding="utf-8")
    sample = ast.literal_eval(re.search(r"chktxt = (.*)", converter)[1])
    digest = hashlib.sha256(str(expected.encode(sample)).encode()).hexdigest()
    pre = re.search(rf'"{digest}":.*?res = "(.*?)"', converter, re.DOTALL)[1]
    metadata = tokenizer_metadata(checkpoint_with(granite, len(expected))) | {"tokenizer.ggml.pre": pre}
    for source in (granite, Fields("converted", metadata)):
        tokenizer, template = load_text(checkpoint_with(source, len(expected)))
        assert tokenizer.encode(sample + PROBE) == expected.encode(sample + PROBE)
        assert template.prepare(CONVERSATION, {}).tokens == expected.apply_chat_template(
            CONVERSATION, add_generation_prompt=True, return_dict=False
        )
        assert stops_of(tokenizer) == {"<|end_of_text|>"}
