"""The images in one request's prompt: where they lie, and the features of those that it is about to read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sluice.text.template.chat_prompt import ImageRun
from sluice.vision import Features, Picture, Vision

AXES = 3  # M-RoPE's time, row and column
SALT_PREFIX = b"\xff"  # No UTF-8 text has this byte, so no `cache_salt` passes for an image.


@dataclass(eq=False)
class Encoding:
    """An image on its way through the tower. Its request may cancel it, and the encoder writes the rest."""

    picture: Picture
    cancelled: bool = False
    features: Features | None = None  # on the host
    error: Exception | None = None


class PromptImages:
    def __init__(
        self, vision: Vision, runs: Sequence[ImageRun], encode: Callable[[Picture], Encoding]
    ) -> None:
        self.vision, self._runs, self._encode = vision, runs, encode
        self.end = runs[-1].end
        self._encodings: dict[bytes, Encoding] = {}

    def salted(self, salts: dict[int, bytes]) -> dict[int, bytes]:
        """Add a salt at the start of each image, since all images have the same tokens."""
        starts = (run for run in self._runs if not run.first)
        return salts | {
            run.position: salts.get(run.position, b"") + SALT_PREFIX + run.picture.digest for run in starts
        }

    def prepare(self, start: int, end: int) -> bool:
        """Have the images in this range encoded, and drop others. Return True once all are ready."""
        wanted = {run.picture.digest: run.picture for run in self.between(start, end)}
        for digest in self._encodings.keys() - wanted.keys():
            self._encodings.pop(digest).cancelled = True
        for digest, picture in wanted.items():
            if digest not in self._encodings:
                self._encodings[digest] = self._encode(picture)
        return all(each.features is not None for each in self._encodings.values())

    def release(self) -> None:
        self.prepare(0, 0)

    @property
    def error(self) -> Exception | None:
        return next((each.error for each in self._encodings.values() if each.error), None)

    def features(self, picture: Picture) -> Features:
        features = self._encodings[picture.digest].features
        assert features is not None
        return features

    def between(self, start: int, end: int) -> Iterator[ImageRun]:
        """Yield the parts of runs that lie from `start` up to `end`."""
        for run in self._runs if start < self.end else ():
            if (first := max(start, run.position)) < (last := min(end, run.end)):
                yield ImageRun(first, last - first, run.picture, run.first + first - run.position)

    def two_way_rows(self, position: int) -> int:
        """Count the rows from `position` on that see each other, and so must be one span. It may be 0."""
        runs = self._runs if self.vision.two_way else ()
        return next((run.end - position for run in runs if run.position <= position < run.end), 0)

    def causal_end(self, position: int) -> int | None:
        """Return where a causal span from `position` must end, if a two-way image follows."""
        runs = self._runs if self.vision.two_way else ()
        return next((run.position for run in runs if run.position > position), None)

    def lags(self, start: int, count: int) -> np.ndarray:
        """Return how far each token's M-RoPE positions are behind its place in the sequence, `[count, AXES]`.

        An image takes only as many positions as its longer side has tokens.
        """
        lags = np.zeros((count, AXES), np.int64)
        for run in self._runs:
            lags[max(0, run.end - start) :] += run.count - max(run.picture.grid)
        for run in self.between(start, start + count):
            index = np.arange(run.first, run.first + run.count)
            row, column = np.divmod(index, run.picture.grid[1])
            lags[run.position - start : run.end - start] += np.stack([index, index - row, index - column], 1)
        return lags
