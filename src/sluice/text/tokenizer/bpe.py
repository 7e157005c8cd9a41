"""Builds a `tokenizers` pipeline from a bare table of tokens: byte-level BPE, or SentencePiece's BPE."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from sluice.catalog.gguf_header import Undecoded
from sluice.text.tokenizer.merge_cache import Pair, cached_merges, spelled
from sluice.text.tokenizer.pre_tokenizers import PreTokenizer, holds

Merges = list[str] | Undecoded

SPACE = "▁"  # SentencePiece's spelling of a space

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}

# The added tokens of Phi's vocabularies swallow the white space beside them, which a GGUF cannot state.
# Each vocabulary is known by a token and its id. The values are `lstrip`, `rstrip` and its exceptions.
PHI3, PHI4, PHI4_MINI = ("<|placeholder6|>", 32009), ("<|dummy_3|>", 100263), ("<|/tool|>", 200024)
_STRIPPING = {
    PHI3: (False, True, ("<unk>", "<s>", "<|endoftext|>")),
    PHI4: (True, True, ()),
    PHI4_MINI: (False, True, ("<|endoftext|>", "<|endofprompt|>")),
}


class Kind(IntEnum):
    """The types of token, which GGUF and SentencePiece number alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_level(
    tokens: Sequence[str], kinds: Sequence[int], merges: Merges, pre_tokenizer: PreTokenizer
) -> tokenizers.Tokenizer:
    """Build byte-level BPE. `merges` are space-separated pairs by rank, and impossible ones are left out."""
    ids = _ids(tokens, kinds)
    pairs = _pairs(tokens, kinds, ids, merges)
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=pre_tokenizer.whole_words))
    if pre_tokenizer.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    add_literals(backend, tokens, kinds)
    return backend


def _pairs(tokens: Sequence[str], kinds: Sequence[int], ids: Mapping[str, int], merges: Merges) -> list[Pair]:
    def possible() -> Iterator[Pair]:
        for merge in merges.decode() if isinstance(merges, Undecoded) else merges:
            left, _, right = merge.partition(" ")
            if left in ids and right in ids and left + right in ids:
                yield left, right

    source = merges.digest if isinstance(merges, Undecoded) else spelled(merges)
    return cached_merges(possible, tokens, kinds, ids, source)


def merges_by_rank(tokens: Sequence[str]) -> list[str]:
    """Derive the merges of tiktoken, which lists none and joins the pair that makes the earliest token."""
    return list(map(" ".join, _cuts({token: -rank for rank, token in enumerate(tokens)})))


def sentencepiece(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], *, space_prefix: bool
) -> tokenizers.Tokenizer:
    tokens = tokens if space_prefix else with_plain_spaces(tokens, kinds)
    ids, derive = _ids(tokens, kinds), partial(_merges_by_score, tokens, kinds, scores)
    merges = cached_merges(derive, tokens, kinds, ids, array("d", scores).tobytes())
    return _with_byte_fallback(tokens, kinds, ids, merges, space_prefix)


def character_level(tokens: Sequence[str], kinds: Sequence[int], merges: Merges) -> tokenizers.Tokenizer:
    """Build BPE that spells text as SentencePiece does, but has `merges` by rank in place of scores."""
    ids = _ids(tokens, kinds)
    return _with_byte_fallback(tokens, kinds, ids, _pairs(tokens, kinds, ids, merges), space_prefix=False)


def with_plain_spaces(tokens: Sequence[str], kinds: Sequence[int]) -> list[str]:
    """Respell user-defined runs of spaces, as Gemma 3 has, since added tokens are looked for in raw text."""
    return [
        " " * len(token) if kind == Kind.USER_DEFINED and len(token) > 1 and not token.strip(SPACE) else token
        for token, kind in zip(tokens, kinds, strict=True)
    ]


def _with_byte_fallback(
    tokens: Sequence[str],
    kinds: Sequence[int],
    ids: dict[str, int],
    merges: list[Pair],
    space_prefix: bool,
) -> tokenizers.Tokenizer:
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == Kind.UNKNOWN), None)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if space_prefix and holds(tokens, *PHI3):  # Phi-3 also puts the space after every added token.
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
    else:
        scheme = "first" if space_prefix else "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    backend.decoder = decoders.Replace(SPACE, " ")
    add_literals(backend, tokens, kinds)
    return backend


def _merges_by_score(tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float]) -> list[Pair]:
    """Derive the merges of SentencePiece, which joins the best-scoring pair, and of equals the leftmost."""
    pieces = {
        token: score for token, kind, score in zip(tokens, kinds, scores, strict=True) if kind == Kind.NORMAL
    }
    if len(set(pieces.values())) == 1:  # The file has no scores, but pieces are stored best first.
        pieces = {piece: -rank for rank, piece in enumerate(pieces)}
    return _cuts(pieces)


def _cuts(pieces: Mapping[str, float]) -> list[Pair]:
    """Return every pair of pieces that makes another piece, with the best score first.

    Runs of spaces have equal scores. Among equals, preferring the longer left part joins the leftmost pair.
    """
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    return sorted(merges, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _ids(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
    unused = int(Kind.UNUSED)
    return {token: index for index, token in enumerate(tokens) if token and kinds[index] != unused}


def add_literals(backend: tokenizers.Tokenizer, tokens: Sequence[str], kinds: Sequence[int]) -> None:
    """Register the added tokens, which are found by their spelling before the pre-tokenizer runs."""
    literal = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
    rules = (rule for sign, rule in _STRIPPING.items() if holds(tokens, *sign))
    lstrip, rstrip, exceptions = next(rules, (False, False, ()))
    added = []
    for token, kind in zip(tokens, kinds, strict=True):
        if kind in literal:
            sides = {"lstrip": lstrip, "rstrip": rstrip and token not in exceptions}
            added.append(AddedToken(token, normalized=False, special=kind != Kind.USER_DEFINED, **sides))
    backend.add_tokens(added)
