"""Gets the predictors that a model's sparse blocks need."""

import os
from contextlib import closing, nullcontext

from sluice.checkpoint import Checkpoint, open_checkpoint
from sluice.engine.plan import MemoryPlan
from sluice.engine.settings import Settings
from sluice.layers.sparse_shapes import Sparsity
from sluice.sparsity import SparsityProfile, load_or_fit


def fitted_sparsity(
    model: str | os.PathLike[str], checkpoint: Checkpoint, plan: MemoryPlan, settings: Settings
) -> tuple[Sparsity, SparsityProfile]:
    """The fit reads the model's own weights, which spares quantizing them for it."""
    kept, ranks = settings.kept_neurons, plan.survey.target.predictor_ranks
    assert kept and settings.calib_data
    with closing(open_checkpoint(model)) if settings.quant else nullcontext(checkpoint) as source:
        fits = load_or_fit(source, settings.calib_data, ranks, settings.device, settings.threads)
    return Sparsity(kept, fits.predictors), fits.profile(kept)
