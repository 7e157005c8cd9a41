"""Builds an encoder's tokenizer, which also puts the model's special tokens around one text or a pair."""

from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from sluice.text.tokenizer.bpe import SPACE, Kind, add_literals
from sluice.text.tokenizer.folder_vocabulary import read_tokenizer
from sluice.text.tokenizer.gguf_vocabulary import per_token, vocabulary_from_gguf
from sluice.util.fields import Fields

CONTINUATION = "##"


def encoder_tokenizer(source: Path | Fields) -> tokenizers.Tokenizer:
    """`source` is the model's folder, or a GGUF's metadata."""
    if isinstance(source, Path):
        return read_tokenizer(source / "tokenizer.json")
    stated = source.under("tokenizer.ggml")
    kind, tokens = stated.text("model"), stated.array("tokens", str)
    if not tokens:
        raise stated.invalid("tokens", "the model's vocabulary")
    kinds = per_token(stated, "token_type", int, 1, len(tokens))

    def special(key: str, default: int) -> tuple[str, int]:
        index = stated.integer(f"{key}_token_id", min(default, len(tokens) - 1), low=0, high=len(tokens) - 1)
        return key, index

    if kind == "bert":
        first = special("cls" if "cls_token_id" in stated else "bos", 101)
        backend = _word_pieces(stated, tokens, kinds, special("unknown", 100)[1])
        backend.post_processor = processors.BertProcessing(special("seperator", 102), first)
    else:
        is_unigram = kind == "t5"
        backend = _unigram(stated, tokens, kinds) if is_unigram else vocabulary_from_gguf(source).backend
        backend.post_processor = processors.RobertaProcessing(special("eos", 2), special("bos", 0))
    return backend


def _word_pieces(stated: Fields, tokens: list[str], kinds: list[int], unknown: int) -> tokenizers.Tokenizer:
    """A GGUF marks the pieces that start a word, where WordPiece marks the others."""

    def respelled(token: str, kind: int) -> str:
        is_whole = kind != Kind.NORMAL or (token.startswith("[") and token.endswith("]"))
        return token[1:] if token.startswith(SPACE) else token if is_whole else CONTINUATION + token

    tokens = list(map(respelled, tokens, kinds))
    ids = {token: index for index, token in enumerate(tokens)}
    backend, lowercase = (
        tokenizers.Tokenizer(models.WordPiece(ids, unk_token=tokens[unknown])),
        stated.flag("normalizer.lowercase", True),
    )
    strip_accents = stated.flag("normalizer.strip_accents", lowercase)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    add_literals(backend, tokens, kinds)
    return backend


def _unigram(stated: Fields, tokens: list[str], kinds: list[int]) -> tokenizers.Tokenizer:
    scores = per_token(stated, "scores", float, 0.0, len(tokens))
    if Kind.UNKNOWN not in kinds:
        raise stated.invalid("token_type", "a list with an unknown token")
    pieces = list(zip(tokens, scores, strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(pieces, kinds.index(Kind.UNKNOWN)))
    steps: list[normalizers.Normalizer] = []
    if table := bytes(each % 256 for each in stated.array("precompiled_charsmap", int, [])):
        try:
            steps.append(normalizers.Precompiled(table))
        except Exception:  # The library raises nothing more specific.
            raise stated.invalid("precompiled_charsmap", "SentencePiece's table of characters") from None
    if stated.flag("remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if stated.flag("add_space_prefix", True) else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    backend.decoder = decoders.Metaspace(SPACE, scheme)
    add_literals(backend, tokens, kinds)
    return backend
