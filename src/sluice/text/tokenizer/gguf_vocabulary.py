"""Reads the vocabulary in a GGUF's metadata."""

import warnings
from dataclasses import replace
from typing import TypeVar

from sluice.catalog.gguf_header import MERGES, Metadata, Undecoded
from sluice.text.tokenizer import bpe
from sluice.text.tokenizer.bpe import Kind
from sluice.text.tokenizer.pre_tokenizers import (
    DEFAULT_PRE_TOKENIZER,
    PRE_TOKENIZERS,
    PreTokenizer,
    recognized_family,
)
from sluice.text.tokenizer.vocabulary import TURN_MARKER, Vocabulary, needs_bos
from sluice.util.fields import Fields

T = TypeVar("T")

ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
SENTENCEPIECE_ROLES = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
USE_SAFETENSORS = "use the model's safetensors"


def vocabulary_from_gguf(metadata: Fields) -> Vocabulary:
    stated = metadata.under("tokenizer.ggml")
    if stated.text("model") not in ("gpt2", "llama", "gemma4"):
        raise stated.unsupported("model", f"{USE_SAFETENSORS}, or a GGUF with gpt2, llama or gemma4 there")
    tokens = stated.array("tokens", str)
    kinds = [  # Older converters left turn markers as normal tokens.
        Kind.CONTROL if token[-1:] == ">" and kind == Kind.NORMAL and TURN_MARKER.fullmatch(token) else kind
        for token, kind in zip(tokens, per_token(stated, "token_type", int, 1, len(tokens)), strict=True)
    ]
    role_ids, space_prefix = {}, False
    if "gemma4" in (stated.text("model"), stated.text("pre", "")):  # Ollama may call the model llama.
        # Its scores are placeholders.
        backend, bos = bpe.character_level(tokens, kinds, _merges(stated)), True
    elif stated.text("model") == "llama":
        scores = per_token(stated, "scores", float, 0.0, len(tokens))
        space_prefix = stated.flag("add_space_prefix", True)
        backend = bpe.sentencepiece(tokens, kinds, scores, space_prefix=space_prefix)
        role_ids, bos = dict(SENTENCEPIECE_ROLES), True
    else:
        pre_tokenizer = _pre_tokenizer(stated)
        backend, bos = bpe.byte_level(tokens, kinds, _merges(stated), pre_tokenizer), pre_tokenizer.bos

    role_ids |= {
        role: stated.integer(key, low=0, high=1 << 32) for role, key in ROLE_KEYS.items() if key in stated
    }
    # An id of -1 means none.
    role_ids = {role: index for role, index in role_ids.items() if index < len(tokens)}
    wants_bos = (stated.flag("add_bos_token", bos) or needs_bos(backend)) and "bos_token" in role_ids
    return Vocabulary(
        backend,
        bos_ids=(role_ids["bos_token"],) if wants_bos else (),
        roles={role: tokens[index] for role, index in role_ids.items()},
        always_prefixed=space_prefix,
    )


def _merges(stated: Fields) -> bpe.Merges:
    stored = stated.values.data.get(MERGES) if isinstance(stated.values, Metadata) else None
    return stored if isinstance(stored, Undecoded) else stated.array("merges", str)


def pre_tokenizer_name(stated: Fields) -> str:
    """Return the name of a byte-level vocabulary's pre-tokenizer. Old files and Ollama's may not state it."""
    if stated.text("pre", "") in ("", "default"):
        return recognized_family(stated.array("tokens", str)) or stated.text("pre")
    return stated.text("pre")


def _pre_tokenizer(stated: Fields) -> PreTokenizer:
    name = pre_tokenizer_name(stated)
    if name == "default":
        message = (
            f"{stated.source} does not say how its model splits text, so it is split as llama.cpp does by "
            "default, which may lower the quality of answers; convert the model again to avoid that"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    elif name not in PRE_TOKENIZERS:
        raise stated.unsupported("pre", USE_SAFETENSORS)
    for change in ("normalizer.lowercase", "normalizer.strip_accents"):
        if stated.flag(change, False):
            raise stated.unsupported(change, USE_SAFETENSORS)
    pre_tokenizer = PRE_TOKENIZERS.get(name, DEFAULT_PRE_TOKENIZER)
    return replace(pre_tokenizer, nfc=stated.flag("normalizer.nfc", pre_tokenizer.nfc))


def per_token(stated: Fields, key: str, kind: type[T], default: T, count: int) -> list[T]:
    values = stated.array(key, kind, [default] * count)
    if len(values) != count:
        raise stated.invalid(key, f"one value for each of {count:,} tokens")
    return values
