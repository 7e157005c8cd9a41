"""What every loaded embedding model and reranker does, whichever layers it runs on."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sluice.catalog.readout import Readout
from sluice.embedding.inputs import Framer, Input, in_steps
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
    overlaps = False  # whether the host is free to tokenize while a step runs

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
        framed = self._inputs(given, flag("truncate", truncate), cancelled)
        vectors = np.empty((len(given), width), np.float32)
        return Embeddings(vectors, self._fill(vectors, framed, cancelled, normalize=normalize))

    def rerank(
        self, query: str, texts: list[str], truncate: bool, cancelled: threading.Event | None
    ) -> Ranking:
        for text in (query, *texts):
            if not isinstance(text, str):
                raise InputError(f"{text!r:.80} is not text; give the query and each document as a string")
        framed = self._pairs(query, texts, flag("truncate", truncate), cancelled)
        tokens = self._fill(logits := np.empty((len(texts), 1)), framed, cancelled, normalize=False)
        return Ranking(np.exp(-np.logaddexp(0, -logits[:, 0])).tolist(), tokens)

    @abstractmethod
    def _step(self, inputs: Sequence[Input]) -> Callable[[], np.ndarray]:
        """Start a step after those that other threads asked for. The function returned awaits its results."""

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

    def _fill(
        self, out: np.ndarray, inputs: Iterator[Input], cancelled: threading.Event | None, *, normalize: bool
    ) -> int:
        """Return the inputs' tokens. A step is started before the last one's results are awaited."""

        def collect(numbers: list[int], finish: Callable[[], np.ndarray]) -> None:
            results = finish()[:, : out.shape[1]]
            if not np.isfinite(results).all():
                raise ModelError(
                    "the model's results are not finite, so its weights are damaged; use other files"
                )
            if normalize:
                results /= np.linalg.norm(results, axis=1, keepdims=True).clip(LEAST_NORM)
            out[numbers] = results

        tokens, earlier = 0, None
        for step in in_steps(inputs, self.step_rows, TEXTS_AT_ONCE if self.overlaps else None):
            _check(cancelled)
            started = list(step), self._step(list(step.values()))
            if earlier:
                collect(*earlier)
            tokens, earlier = tokens + sum(len(each.tokens) for each in step.values()), started
        if earlier:
            collect(*earlier)
        return tokens


def _check(cancelled: threading.Event | None) -> None:
    if cancelled is not None and cancelled.is_set():
        raise SluiceError("the call was cancelled")
