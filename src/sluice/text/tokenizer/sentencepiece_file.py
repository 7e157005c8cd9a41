"""Reads a BPE vocabulary from SentencePiece's tokenizer.model, which is a protocol buffer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sluice.catalog.files import read_bytes
from sluice.errors import ModelError
from sluice.text.tokenizer.bpe import Kind
from sluice.util.fields import REDOWNLOAD

# These lines number the fields of the model, a piece, the trainer's settings and the normalizer's settings.
PIECE, TRAINER, NORMALIZER = 1, 2, 3
SPELLING, SCORE, KIND = 1, 2, 3
ALGORITHM, BPE = 3, 2
CHARACTER_MAP, SPACE_PREFIX = 2, 3

VARINT, SIZED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Pieces:
    tokens: list[str]
    kinds: list[int]
    scores: list[float]
    space_prefix: bool


def read_pieces(path: Path) -> Pieces:
    try:
        model = list(_fields(read_bytes(path)))
        pieces = [dict(_fields(value)) for number, value in model if number == PIECE]
        trainer, normalizer = (dict(_fields(dict(model)[number])) for number in (TRAINER, NORMALIZER))
        tokens = [piece[SPELLING].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece.get(SCORE, bytes(4)))[0] for piece in pieces]
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is not a SentencePiece model; {REDOWNLOAD}") from None
    if trainer.get(ALGORITHM) != BPE or normalizer.get(CHARACTER_MAP):
        raise ModelError(f"{path} is not plain SentencePiece BPE; put the model's tokenizer.json beside it")
    kinds = [piece.get(KIND, Kind.NORMAL) for piece in pieces]
    return Pieces(tokens, kinds, scores, bool(normalizer.get(SPACE_PREFIX, True)))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire = divmod(tag, 8)
        value, at = _varint(message, at) if wire in (VARINT, SIZED) else (FIXED_BYTES[wire], at)
        if wire == VARINT:
            yield number, value
            continue
        if at + value > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[at : at + value]
        at += value


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")
