"""Profiles the neurons of dense feed-forward blocks, and fits the predictors that pick them."""

from sluice.sparsity.fits import Fits, load_or_fit
from sluice.sparsity.profile import LayerProfile, SparsityProfile

__all__ = ["Fits", "LayerProfile", "SparsityProfile", "load_or_fit"]
