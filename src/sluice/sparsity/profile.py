"""How concentrated a block's activations are, and how well its predictor finds them, at every sparsity."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.kernels.sparse import GROUP_NEURONS


@dataclass(frozen=True)
class LayerProfile:
    """Means over held-out tokens. A neuron's energy is the squared length of what it adds to the output."""

    layer: int
    concentration: float  # the share of a token's energy that the best choice of neurons would keep
    captured: float  # the share that the predictor's choice keeps
    recall: float  # the share of the best choice that is in the predictor's


@dataclass(frozen=True)
class SparsityProfile:
    skipped: float  # the share of neurons, after rounding to whole ones
    layers: tuple[LayerProfile, ...]


def curves(sizes: Tensor, scores: Tensor) -> Tensor:
    """`[3, GROUP_NEURONS]`: the figures of `LayerProfile` when 1, 2 and so on of each group are kept.

    `sizes`, the lengths of neurons' outputs, and the predictor's `scores` are `[tokens, width]`.
    """
    best, picked = _places(sizes), _places(scores)
    energies = sizes.double().square_()
    shares = (energies / energies.sum(1, keepdim=True)).nan_to_num_(1 / sizes.shape[1]) / len(sizes)

    def kept(places: Tensor, weights: Tensor | None = None) -> Tensor:
        return places.flatten().bincount(weights, GROUP_NEURONS).cumsum(0)

    recall = kept(best.maximum(picked)) / kept(best)
    return torch.stack([kept(best, shares.flatten()), kept(picked, shares.flatten()), recall]).float()


def _places(scores: Tensor) -> Tensor:
    """A neuron is used when more than so many of each group are kept."""
    groups = scores.split(GROUP_NEURONS, 1)
    orders = [group.argsort(dim=1, descending=True, stable=True).argsort(1) for group in groups]
    return torch.cat([order * GROUP_NEURONS // order.shape[1] for order in orders], 1)
