"""What every loaded embedding model and reranker does, whichever layers it runs on."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sluice.catalog.readout import Readout
from sluice.embedding.inputs import Framer, Input, packed
from sluice.errors import InputError, ModelError, SluiceError
from sluice.util.arguments import flag, whole_number

TEXTS_AT_ONCE = 256  # The tokenizer's own records of this many texts exist at one time.
LEAST_NORM = 1e-12


@dataclass(frozen=True, eq=False)
class Embeddings:
    vectors: np.ndarray  # float32 [inputs, dimensions]
    tokens: int  # the tokens of all the inputs, after any truncation


@dataclass(frozen=True)
class Ranking:
    scores: list[float]  # from 0 to 1, in the order of the documents
    tokens: int


class Embedder(ABC):
    """Any number of threads may call it. Their steps take turns."""

    readout: Readout
    framer: Framer
    width: int  # the numbers in an input's result
    step_rows: int

    def embed(
        self,
        given: list[str | list[int]],
        dimensions: int | None,
        truncate: bool,
        normalize: bool | None,
        cancelled: threading.Event | None,
    ) -> Embeddings:
        width = self.width if dimensions is None else whole_number("dimensions", dimensions, 1, self.width)
        normalize = self.readout.normalize if normalize is None else flag("normalize", normalize)
        framed = list(self._inputs(given, flag("truncate", truncate), cancelled))
        vectors = self._results(framed, width, cancelled)
        if normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(LEAST_NORM)
        return Embeddings(vectors, sum(len(each.tokens) for each in framed))

    def rerank(
        self, query: str, texts: list[str], truncate: bool, cancelled: threading.Event | None
    ) -> Ranking:
        for text in (query, *texts):
            if not isinstance(text, str):
                raise InputError(f"{text!r:.80} is not text; give the query and each document as a string")
        framed = list(self._pairs(query, texts, flag("truncate", truncate), cancelled))
        logits = self._results(framed, 1, cancelled)[:, 0].astype(float)
        return Ranking(np.exp(-np.logaddexp(0, -logits)).tolist(), sum(len(each.tokens) for each in framed))

    @abstractmethod
    def _step(self, inputs: Sequence[Input]) -> np.ndarray:
        """Return the inputs' results, once the steps that other threads asked for earlier have run."""

    @abstractmethod
    def _pairs(
        self, query: str, documents: list[str], truncate: bool, cancelled: threading.Event | None
    ) -> Iterator[Input]:
        """Yield the input from which each document's logit comes."""

    def _starts(self, texts: Sequence[str], cancelled: threading.Event | None) -> Iterator[list[int]]:
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            _check(cancelled)
            yield from self.framer.starts(texts[first : first + TEXTS_AT_ONCE])

    def _inputs(self, given: list[Any], truncate: bool, cancelled: threading.Event | None) -> Iterator[Input]:
        texts = self._starts([each for each in given if isinstance(each, str)], cancelled)
        for number, each in enumerate(given):
            if isinstance(each, str):
                yield self.framer.single(f"input {number}", next(texts), truncate)
            else:
                yield self.framer.given(f"input {number}", each, truncate)

    def _results(self, inputs: list[Input], width: int, cancelled: threading.Event | None) -> np.ndarray:
        results = np.empty((len(inputs), width), np.float32)
        for indices in packed([len(each.tokens) for each in inputs], self.step_rows):
            _check(cancelled)
            results[indices] = self._step([inputs[index] for index in indices])[:, :width]
        if not np.isfinite(results).all():
            raise ModelError(
                "the model's results are not finite, so its weights are damaged; use other files"
            )
        return results


def _check(cancelled: threading.Event | None) -> None:
    if cancelled is not None and cancelled.is_set():
        raise SluiceError("the call was cancelled")
