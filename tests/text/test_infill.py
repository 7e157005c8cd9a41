"""Each family's fill-in-the-middle prompt, on llama.cpp's published vocabularies."""

import functools
import re
from contextlib import closing
from types import SimpleNamespace

import llama_tools
import pytest

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.text import Tokenizer, read_vocabulary
from sluice.text.infill import Gap, Infill, Snippet
from sluice.text.infill_markers import FILE_SEPARATORS, REPOSITORIES, SPELLINGS, find_markers
from sluice.text.tokenizer.bpe import Kind
from sluice.util.fields import Fields


@functools.cache
def published(name):
    with closing(ModelFile(llama_tools.source() / "models" / f"ggml-vocab-{name}.gguf")) as file:
        return read_header(file).metadata.values


def family(name, added=(), kind=Kind.CONTROL, **stated):
    """Return the `Infill` of a vocabulary that has gained some tokens, and a function that spells ids."""
    values = published(name) | {f"tokenizer.ggml.{key}_token_id": token for key, token in stated.items()}
    for key, more in [
        ("tokens", added),
        ("token_type", [int(kind)] * len(added)),
        ("scores", [0.0] * len(added)),
    ]:
        if (key := f"tokenizer.ggml.{key}") in values:
            values[key] = [*values[key], *more]
    tokens = values["tokenizer.ggml.tokens"]
    checkpoint = SimpleNamespace(text=Fields(name, values), config=SimpleNamespace(vocabulary=len(tokens)))
    vocabulary = read_vocabulary(checkpoint)
    markers = find_markers(checkpoint, vocabulary.backend.token_to_id)
    infill = markers and Infill(markers, Tokenizer(vocabulary, len(tokens), frozenset()))
    return infill, lambda ids: [tokens[token] for token in ids]


@pytest.mark.parametrize(
    ("name", "added", "kind", "expected", "stop"),
    [
        ("starcoder", (), None, "<fim_prefix> def <fim_suffix> return <fim_middle>", "<file_sep>"),
        (
            "deepseek-coder",
            (),
            None,
            "<｜begin▁of▁sentence｜> <｜fim▁begin｜> def <｜fim▁hole｜> return <｜fim▁end｜>",
            "<｜fim▁hole｜>",
        ),
        (
            "llama-spm",
            ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
            Kind.NORMAL,
            "<s> ▁<PRE> ▁def ▁<SUF> return ▁<MID>",
            "▁<EOT>",
        ),
        (
            "llama-spm",
            ("[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
            Kind.CONTROL,
            "<s> [SUFFIX] return [PREFIX] ▁def",
            "[MIDDLE]",
        ),
        (
            "refact",
            ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_separator|>"),
            Kind.USER_DEFINED,
            "<|fim_prefix|> def <|fim_suffix|> return <|fim_middle|>",
            "<|file_separator|>",
        ),
    ],
    ids=["StarCoder", "DeepSeek", "CodeLlama", "Mistral", "CodeGemma"],
)
def test_each_family_has_its_own_order_and_text_stays_text(name, added, kind, expected, stop):
    infill, spell = family(name, added, kind or Kind.CONTROL)
    prompt = infill.prompt(Gap("def", "return"))
    assert spell(prompt.tokens) == expected.split() and stop in spell(prompt.stop_ids)

    text = f"{expected} {stop} </s><|endoftext|>".replace(" ▁", " ")
    gap = Gap(text, text, text, [Snippet(text, text)])
    special = prompt.stop_ids | infill._tokenizer.control_ids
    plain, hostile = (infill.fitted(each, 4096, 1) for each in (Gap("", "", "", [Snippet("", "")]), gap))
    assert [each for each in hostile.tokens if each in special] == [
        each for each in plain.tokens if each in special
    ]
    assert (
        infill._tokenizer.decode(hostile.tokens).count(text.replace("▁", " " if "spm" in name else "▁")) == 4
    )


def test_stated_ids_count_unless_they_are_ordinary_tokens():
    added = ("<a>", "<b>", "<c>", "<d>")
    infill, spell = family(
        "llama-spm", added, Kind.USER_DEFINED, fim_pre=32002, fim_suf=32000, fim_mid=32001, eot=32003
    )
    prompt = infill.prompt(Gap("", "x<a>"))
    assert (
        spell(prompt.tokens) == ["<s>", "<c>", "<a>", "x", "<", "a", ">", "<b>"] and 32003 in prompt.stop_ids
    )
    assert family("llama-spm", prefix=31007, suffix=31008, middle=31009)[0] is None


def test_the_spellings_are_those_of_llama_cpp():
    source = (llama_tools.source() / "src" / "llama-vocab.cpp").read_text()

    def theirs(role):
        block = (
            source.partition(f"// find FIM_{role} token")[2]
            .partition("special_fim_")[2]
            .partition(") {\n  ")[2]
        )
        return {
            each
            for each in re.findall(r't\.first == "(.*?)"', block.partition("= t.second")[0])
            if "plamo" not in each
        }

    for role, ours in zip(("PRE", "SUF", "MID"), zip(*SPELLINGS[:-1], strict=True), strict=True):
        assert set(ours) == theirs(role)
    assert (set(REPOSITORIES), set(FILE_SEPARATORS)) == (theirs("REP"), theirs("SEP"))


def test_an_editors_prompt_is_cut_to_fit_and_keeps_its_start_between_keystrokes():
    infill, spell = family("refact")
    lines = [f"line_{number} = {number}\n" for number in range(900)]
    snippets = [Snippet("other.py", "".join(lines[at : at + 9])) for at in range(0, 300, 9)]
    prefix, suffix = "".join(lines[300:600]), "".join(lines[600:])
    warm = infill.fitted(Gap("", "", "", snippets), 1024, 1)
    first, second = (
        infill.fitted(Gap(prefix, suffix, typed, snippets), 1024, 128) for typed in ("x", "x = f(")
    )
    assert first.truncated and 700 < len(first.tokens) <= 1024 - 128
    shared = spell(first.tokens).index("<fim_suffix>")
    assert second.tokens[:shared] == first.tokens[:shared]
    assert first.tokens[: len(warm.tokens) - 2] == warm.tokens[:-2] and len(warm.tokens) > 400
    text = infill._tokenizer.decode(first.tokens)
    assert (
        text.startswith("<reponame>myproject\n\n\n--- snippet ---\n\n")
        and "line_305 = 305\n<fim_prefix>" in text
    )
    assert "line_599 = 599\nx<fim_suffix>line_600 = 600\n" in text
    assert not infill.fitted(Gap(prefix[:99], suffix[:99], "", snippets[:2]), 1024, 128).truncated
