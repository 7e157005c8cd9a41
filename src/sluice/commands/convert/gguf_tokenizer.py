"""States a model's tokenizer, chat template and stop tokens as a GGUF's metadata."""

import json
import warnings
from pathlib import Path
from typing import Any

from tokenizers import models

from sluice.catalog.templates import DEFAULT, GGUF_KEY, named_templates
from sluice.checkpoint import Checkpoint
from sluice.commands.convert.gguf_settings import USE_STREAM, Metadata
from sluice.errors import ModelError
from sluice.text.tokenizer import bpe
from sluice.text.tokenizer.bpe import SPACE, Kind
from sluice.text.tokenizer.folder_vocabulary import vocabulary_from_folder
from sluice.text.tokenizer.gguf_vocabulary import ROLE_KEYS, pre_tokenizer_name, vocabulary_from_gguf
from sluice.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from sluice.text.tokenizer.sentencepiece_file import read_pieces
from sluice.text.tokenizer.tokenizer import BYTE_TOKEN
from sluice.text.tokenizer.vocabulary import END_OF_TURN, PRINTED_CONTROLS, Vocabulary, control_tokens
from sluice.util.fields import Fields

STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Every family of PRE_TOKENIZERS cuts this in its own way.
PROBE = (
    "Hello, World! It's 1234567 o'clock; WE'LL see camelCase and HTTPServer.\r\n\n  x = a/b;\n/c "
    "(12 + 3.5)  \n\tGrüße, привет, हिन्दी, 你好world こんにちは 🙂 ...and   more "
    "x       2024 O'Reilly a=`b` เก한글ㄅ， a\u200cb cafe\u0301 \n \nend\n"
)


def tokenizer_metadata(checkpoint: Checkpoint) -> Metadata:
    source = checkpoint.text
    if isinstance(source, Fields):
        vocabulary_from_gguf(source)  # This refuses one that is damaged.
        copied = {key: value for key, value in source.values.items() if key.startswith("tokenizer.")}
        if copied["tokenizer.ggml.model"] == "gpt2":
            copied["tokenizer.ggml.pre"] = pre_tokenizer_name(source.under("tokenizer.ggml"))
        return copied
    vocabulary, size = vocabulary_from_folder(source), checkpoint.config.vocabulary
    backend, model = vocabulary.backend, json.loads(vocabulary.backend.to_str())["model"]
    if model["type"] != "BPE":
        raise _unknown_tokenizer(checkpoint)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    byte_level = backend.decoder.decode(["Ġ"]) == " "
    tokens, kinds = _table(vocabulary, size, model.get("unk_token"), byte_level)

    stated: Metadata = {"model": "gpt2" if byte_level else "llama", "tokens": tokens, "token_type": kinds}
    known = set(tokens)
    ranked = [" ".join(pair) for pair in merges if "".join(pair) in known]
    if byte_level:
        stated["pre"] = _pre_tokenizer(checkpoint, vocabulary, model, merges)
        stated["normalizer.nfc"] = _composes(vocabulary)
        stated["merges"] = ranked
    elif known >= PRINTED_CONTROLS:  # GGUF has a tokenizer model for the vocabulary with these tokens.
        stated |= {"model": "gemma4", "merges": ranked, "add_space_prefix": False}
    else:
        prefixed = "".join(backend.encode("a", add_special_tokens=False).tokens).startswith(SPACE)
        stated |= {"pre": "default", "scores": _scores(source, tokens, merges), "add_space_prefix": prefixed}
        stated["tokens"] = tokens if prefixed else bpe.with_plain_spaces(tokens, kinds)
    stated |= _special_ids(checkpoint, vocabulary, tokens) | {"add_bos_token": bool(vocabulary.bos_ids)}
    if checkpoint.suppressed_ids:
        stated["suppress_tokens"] = sorted(checkpoint.suppressed_ids)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    metadata |= _templates(source)

    written = vocabulary_from_gguf(Fields(checkpoint.name, metadata))
    if _behaviour(written) != _behaviour(vocabulary):
        raise _unknown_tokenizer(checkpoint)
    return metadata


def _templates(folder: Path) -> Metadata:
    """The default chat template has a key of its own. Any others, such as the one for tools, are listed."""
    further = named_templates(folder)
    metadata: Metadata = {GGUF_KEY: further.pop(DEFAULT)} if DEFAULT in further else {}
    if further:
        metadata["tokenizer.chat_templates"] = list(further)
    return metadata | {f"{GGUF_KEY}.{name}": template for name, template in further.items()}


def _behaviour(vocabulary: Vocabulary) -> tuple[object, ...]:
    return vocabulary.bos_ids, vocabulary.backend.encode(PROBE, add_special_tokens=False).ids


def _composes(vocabulary: Vocabulary) -> bool:
    normalizer = vocabulary.backend.normalizer
    return normalizer is not None and normalizer.normalize_str("e\u0301") == "\u00e9"


def _unknown_tokenizer(checkpoint: Checkpoint) -> ModelError:
    return ModelError(f"GGUF has no name for the way in which {checkpoint.name} tokenizes; {USE_STREAM}")


def _table(
    vocabulary: Vocabulary, size: int, unknown: str | None, byte_level: bool
) -> tuple[list[str], list[int]]:
    """Return a spelling and a token type for each row of the embedding."""
    backend, added = vocabulary.backend, vocabulary.backend.get_added_tokens_decoder()
    controls = control_tokens(added)

    def entry(index: int) -> tuple[str, Kind]:
        token = backend.id_to_token(index)
        if not token:
            return f"[PAD{index}]", Kind.UNUSED
        if not byte_level and token == unknown:
            return token, Kind.UNKNOWN
        if index in added:
            is_hidden = index in controls and added[index].content not in PRINTED_CONTROLS
            return added[index].content, Kind.CONTROL if is_hidden else Kind.USER_DEFINED
        return token, Kind.BYTE if not byte_level and BYTE_TOKEN.fullmatch(token) else Kind.NORMAL

    entries = list(map(entry, range(size)))
    return [token for token, _ in entries], [int(kind) for _, kind in entries]


def _pre_tokenizer(
    checkpoint: Checkpoint, vocabulary: Vocabulary, model: dict[str, Any], merges: list[list[str]]
) -> str:
    """Find the pre-tokenizer that cuts text as the model does, since GGUF has a name in place of patterns."""

    def words(backend: Any) -> object:
        return backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(PROBE)

    expected = words(vocabulary.backend)
    cuts = {each: words(bpe.byte_level([], [], [], each)) for each in set(PRE_TOKENIZERS.values())}
    alike = [name for name, each in PRE_TOKENIZERS.items() if cuts[each] == expected]
    if not alike:
        raise _unknown_tokenizer(checkpoint)
    whole_words = model.get("ignore_merges", False)
    if (
        whole_words
        and not PRE_TOKENIZERS[alike[0]].whole_words
        and _merges_reach_all(vocabulary, model, merges)
    ):
        return alike[0]  # More versions of llama.cpp know the first name, such as gpt-4o.
    return min(alike, key=lambda name: PRE_TOKENIZERS[name].whole_words != whole_words)


def _merges_reach_all(vocabulary: Vocabulary, model: dict[str, Any], merges: list[list[str]]) -> bool:
    """Tell whether merging makes every token of its spelling, so that `ignore_merges` changes nothing."""
    merging = models.BPE(model["vocab"], [(left, right) for left, right in merges], cache_capacity=0)
    added = vocabulary.backend.get_added_tokens_decoder()
    return all(index in added or len(merging.tokenize(token)) == 1 for token, index in model["vocab"].items())


def _scores(folder: Path, tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return SentencePiece's own scores if the folder has them, or else rank pieces by their first merge."""
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
    if (folder / "tokenizer.model").exists():
        pieces = read_pieces(folder / "tokenizer.model")
        scores = dict(zip(pieces.tokens, pieces.scores, strict=True))
    return [scores.get(token, -float(len(merges))) for token in tokens]


def _special_ids(checkpoint: Checkpoint, vocabulary: Vocabulary, tokens: list[str]) -> dict[str, int]:
    roles = {ROLE_KEYS[role]: vocabulary.backend.token_to_id(name) for role, name in vocabulary.roles.items()}
    ids = {key: index for key, index in roles.items() if index is not None and index < len(tokens)}
    if vocabulary.bos_ids:
        ids["bos_token_id"] = vocabulary.bos_ids[0]
    stops = sorted(checkpoint.stop_ids & set(range(len(tokens))) - {ids.get("eos_token_id")})
    if stops and "eos_token_id" not in ids:
        ids["eos_token_id"] = stops.pop()
    unspelled = [index for index in stops if tokens[index] not in END_OF_TURN]
    ids |= zip(STOP_KEYS[1:], unspelled, strict=False)
    if lost := unspelled[len(STOP_KEYS) - 1 :]:
        message = f"GGUF has room for {len(STOP_KEYS)} stop tokens, so {lost} will not end an answer"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return ids
