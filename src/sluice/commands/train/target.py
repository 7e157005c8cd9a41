"""Reads what training needs from the target's checkpoint: its embedding and LM head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.checkpoint import Checkpoint
from sluice.quant.weight import Weight
from sluice.specs.config import EMBEDDING, OUTPUT

STAGING_BYTES = 16 << 20
ORDINARY_NORM = 1.5  # A row within this factor of the median norm is neither padding nor an outlier.


@dataclass(frozen=True)
class Tables:
    """The embedding, and the LM head minus its mean row, which keeps softmax and fits 16 bits better."""

    embedding: Tensor
    head: Tensor


def read_tables(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Tables:
    embedding = _read(checkpoint.weights[EMBEDDING], device, dtype)
    tied = OUTPUT not in checkpoint.weights
    head = embedding.clone() if tied else _read(checkpoint.weights[OUTPUT], device, dtype)
    return Tables(embedding, head.sub_(head.mean(0)))


def typical_norm(table: Tensor) -> float:
    return float(_row_norms(table).median())


def choose_mask_token(embedding: Tensor, counts: Tensor) -> int:
    """Returns the last of the least used tokens, preferring one whose embedding has an ordinary norm."""
    ratios = _row_norms(embedding) / typical_norm(embedding)
    cost = 2 * counts + ((ratios > ORDINARY_NORM) | (ratios < 1 / ORDINARY_NORM))
    return int((cost == cost.min()).nonzero()[-1])


def _row_norms(table: Tensor) -> Tensor:
    return torch.linalg.vector_norm(table, dim=1).float()


def _read(weight: Weight, device: torch.device, dtype: torch.dtype) -> Tensor:
    table = torch.empty(weight.rows, weight.columns, device=device, dtype=dtype)
    for first, piece in weight.pieces(torch.empty(STAGING_BYTES, dtype=torch.uint8)):
        table[first : first + len(piece)] = weight.format.decode(piece).reshape(len(piece), -1)
    return table
