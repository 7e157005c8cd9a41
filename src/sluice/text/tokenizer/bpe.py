"""Builds a `tokenizers` pipeline from a bare table of tokens: byte-level BPE, or SentencePiece's BPE."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import pairwise

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from sluice.catalog.gguf_header import Undecoded
from sluice.text.tokenizer.merge_cache import FindMerges, Pair, bpe_model, spelled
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
    # A folder's merges stay complete, since `convert` copies them from the result.
    stated = _stated(tokens, merges, prune=isinstance(merges, Undecoded))
    model = bpe_model(tokens, _unused(kinds), *stated, ignore_merges=pre_tokenizer.whole_words)
    backend = tokenizers.Tokenizer(model)
    if pre_tokenizer.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    add_literals(backend, tokens, kinds)
    return backend


def _stated(tokens: Sequence[str], merges: Merges, *, prune: bool = False) -> tuple[FindMerges, bytes]:
    """Return a function that lists the possible merges, and bytes that identify it."""

    def find(ids: Mapping[str, int]) -> list[Pair]:
        pairs = []
        for merge in merges.decode() if isinstance(merges, Undecoded) else merges:
            left, _, right = merge.partition(" ")
            if left in ids and right in ids and left + right in ids:
                pairs.append((tokens[ids[left]], tokens[ids[right]]))  # Copies would take 40 MB.
        return _reachable(pairs) if prune else pairs

    source = merges.digest if isinstance(merges, Undecoded) else spelled(merges)
    return find, bytes([prune]) + source


def _reachable(pairs: list[Pair]) -> list[Pair]:
    """Drop the merges that never happen, which are over half of Llama 3's. Symbols must start as characters.

    Nothing outside a token takes part in making it, so it is always made as when its spelling stands alone.
    """
    rank, never = {pair: number for number, pair in enumerate(pairs)}.get, len(pairs)

    def last_merge(token: str) -> tuple[str, ...]:
        parts = list(token)
        ranks = [rank(pair, never) for pair in pairwise(parts)]
        while len(parts) > 2 and (best := min(ranks)) < never:
            at = ranks.index(best)
            parts[at] += parts.pop(at + 1)
            del ranks[at]
            if at:
                ranks[at - 1] = rank((parts[at - 1], parts[at]), never)
            if at < len(ranks):
                ranks[at] = rank((parts[at], parts[at + 1]), never)
        return tuple(parts)

    made = list(map("".join, pairs))
    chosen = {token: last_merge(token) for token, ways in Counter(made).items() if ways > 1}
    return [pair for pair, token in zip(pairs, made, strict=True) if chosen.get(token, pair) == pair]


def merges_by_rank(tokens: Sequence[str]) -> list[str]:
    """Derive the merges of tiktoken, which lists none and joins the pair that makes the earliest token."""
    return list(map(" ".join, _cuts({token: -rank for rank, token in enumerate(tokens)})))


def sentencepiece(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], *, space_prefix: bool
) -> tokenizers.Tokenizer:
    tokens = tokens if space_prefix else with_plain_spaces(tokens, kinds)
    source = repr(kinds).encode() + array("d", scores).tobytes()
    return _with_byte_fallback(
        tokens, kinds, lambda _: _merges_by_score(tokens, kinds, scores), source, space_prefix
    )


def character_level(tokens: Sequence[str], kinds: Sequence[int], merges: Merges) -> tokenizers.Tokenizer:
    """Build BPE that spells text as SentencePiece does, but has `merges` by rank in place of scores."""
    return _with_byte_fallback(tokens, kinds, *_stated(tokens, merges), space_prefix=False)


def with_plain_spaces(tokens: Sequence[str], kinds: Sequence[int]) -> list[str]:
    """Respell user-defined runs of spaces, as Gemma 3 has, since added tokens are looked for in raw text."""
    return [
        " " * len(token) if kind == Kind.USER_DEFINED and len(token) > 1 and not token.strip(SPACE) else token
        for token, kind in zip(tokens, kinds, strict=True)
    ]


def _with_byte_fallback(
    tokens: Sequence[str],
    kinds: Sequence[int],
    find_merges: FindMerges,
    source: bytes,
    space_prefix: bool,
) -> tokenizers.Tokenizer:
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == Kind.UNKNOWN), None)
    model = bpe_model(
        tokens, _unused(kinds), find_merges, source, unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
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


def _unused(kinds: Sequence[int]) -> list[int]:
    unused = int(Kind.UNUSED)
    return [index for index, kind in enumerate(kinds) if kind == unused]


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
