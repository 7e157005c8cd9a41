"""Carries weights to the card through a ring of pinned buffers, several of which are filled at once."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sluice.kernels.cuda.runtime.driver import Driver
from sluice.quant.weight import Weight

PIECE_BYTES = 8 << 20
MAX_READS = 10  # the pieces that are being read at once
COPYING = 2  # The card may still be copying from this many buffers.
LOADED_PER_PINNED = 16  # Pinning is slow, so a small model gets fewer buffers.

Send = Callable[[int, Tensor], None]  # It gets a piece's first row and its rows, and starts their copy.


class _Piece(NamedTuple):
    send: Send
    first_row: int
    rows: Tensor
    buffer: Tensor
    reading: Future[None] | None


class Conveyor:
    """Pieces are sent in order, on the caller's thread. A buffer is refilled only once its copy has ended."""

    def __init__(self, driver: Driver, total_bytes: int) -> None:
        self._driver = driver
        self._reads = min(MAX_READS, total_bytes // (LOADED_PER_PINNED * PIECE_BYTES))
        with torch.inference_mode(False):  # Other threads could not write to inference tensors.
            buffers = [driver.pinned((PIECE_BYTES,), torch.uint8) for _ in range(self._reads + COPYING)]
        self._sent: deque[tuple[Tensor, Callable[[], None]]] = deque((each, lambda: None) for each in buffers)
        self._unsent: deque[_Piece] = deque()
        self._readers: ThreadPoolExecutor | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """What is carried inside this block has arrived when the outermost such block ends."""
        if self._readers:
            yield
            return
        try:
            with ThreadPoolExecutor(max(1, self._reads), "sluice-upload") as self._readers:
                yield
                self.flush()
        finally:
            self._readers = None
            self._sent += ((piece.buffer, lambda: None) for piece in self._unsent)
            self._unsent.clear()
            self._driver.fence()()

    def carry(self, weight: Weight, piece_rows: int, send: Send) -> None:
        """Read the weight in pieces of `piece_rows` rows, which must fit PIECE_BYTES."""
        # A weight that is computed or repacked as it is read has its own threads, and its own state.
        readers = self._readers if self._reads and weight.locate and not weight.packing else None
        rows, row_bytes = weight.rows, weight.row_bytes
        for first_row in range(0, rows, piece_rows):
            buffer, await_copy = self._sent[0]
            await_copy()
            piece = buffer[: min(piece_rows, rows - first_row) * row_bytes].view(-1, row_bytes)
            reading = readers.submit(weight.fill, first_row, piece) if readers else None
            if not readers:
                weight.fill(first_row, piece)
            self._unsent.append(_Piece(send, first_row, piece, self._sent.popleft()[0], reading))
            self.flush(self._reads)

    def flush(self, keep: int = 0) -> None:
        """Send all but the last `keep` pieces."""
        while len(self._unsent) > keep:
            piece = self._unsent[0]
            if piece.reading:
                piece.reading.result()
            piece.send(piece.first_row, piece.rows)
            self._sent.append((self._unsent.popleft().buffer, self._driver.fence()))
