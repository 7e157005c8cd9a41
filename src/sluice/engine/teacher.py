"""An engine that returns the hidden states of target layers instead of logits, to train a draft on."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sluice.engine.engine import Engine
from sluice.engine.loaded import LoadedModel
from sluice.layers.batch import Batch
from sluice.runtime.runner import Runner
from sluice.settings import Settings


class Teacher(Engine):
    def __init__(self, model: str | os.PathLike[str], target_layers: Sequence[int], **settings: Any) -> None:
        self._target_layers = tuple(target_layers)
        super().__init__(model, draft="none", **settings)

    def features(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return each token's residual stream after each target layer, as bfloat16 on the device."""
        return torch.cat(self._hidden_states(self._loaded, sequences))

    def _open(self, model: str | os.PathLike[str], settings: Settings) -> LoadedModel:
        return LoadedModel(model, settings, partial(_FeatureRunner, self._target_layers))


class _FeatureRunner(Runner):
    def __init__(self, target_layers: tuple[int, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        rows, width = self._space.hidden.shape
        self._target_layers, self._features = (
            target_layers,
            self._space.hidden.new_empty(rows, len(target_layers) * width),
        )

    def read_hidden(self, first_row: int, count: int) -> Tensor:
        return self._features[first_row : first_row + count].bfloat16()

    def _after_layer(self, index: int, batch: Batch) -> None:
        if index in self._target_layers:
            column, scale = (
                self._target_layers.index(index) * batch.hidden.shape[1],
                self._model.config.residual_scale,
            )
            self._backend.drafting.place(batch.hidden, self._features, column, scale=scale)
