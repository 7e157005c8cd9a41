"""Uploads the weights that a file holds as plain rows, on native threads that need no GIL."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.weights import strips
from sluice.kernels.operands import Matrix
from sluice.quant.weight import Location, SourceFile, Weight

THREADS = 6
POLL_SECONDS = 0.002


class BulkUpload:
    """Nothing else may use `on_host` or `on_device` while it runs."""

    def __init__(self, driver: Driver, on_host: Tensor, on_device: Tensor) -> None:
        import sluice.kernels.cpu._native as native

        self._start, self._driver, self._on_device = native.Upload, driver, on_device
        self._buffers = on_host[: len(on_host) // THREADS // 64 * 64 * THREADS].view(THREADS, -1)
        self._piece_bytes = min(self._buffers.shape[1], len(on_device))
        self._files: dict[SourceFile, int] = {}
        self._pieces: list[tuple[Any, ...]] = []

    def add(self, weight: Weight, target: Matrix | Tensor) -> bool:
        """List a matrix, or the rows of a stack. Return False if the weight cannot be read in this way."""
        if (start := _plain_start(weight)) is None:
            return False
        multiple, row_bytes = math.lcm(strips.STRIP_ROWS, start.paired_rows or 1), weight.row_bytes
        if not (stride := self._piece_bytes // row_bytes // multiple * multiple):
            return False
        file = self._files.setdefault(start.file, len(self._files))
        for first in range(0, weight.rows, stride):
            rows = min(stride, weight.rows - first)
            if isinstance(target, Matrix):
                staged = self._on_device.as_strided((rows, row_bytes), (row_bytes, 1))
                pack = strips.pack(weight.format, staged, target, first)
                kernel = self._driver.address(pack), pack.grid[0], pack.threads, pack.packed_arguments()
            else:
                staged, kernel = target[first:], (0, 0, 0, b"")
            source = file, start.offset + first * row_bytes, rows, row_bytes, start.paired_rows
            self._pieces.append((*source, staged.data_ptr(), *kernel))
        return True

    def run(self, meanwhile: Callable[[], None], report: Callable[[float], None]) -> bool:
        """Upload all that is listed, and `report` the share that has arrived. Return False if that failed."""
        files = [(os.fsencode(file.path), file.size, file.modified_ns) for file in self._files]
        buffers = [buffer.data_ptr() for buffer in self._buffers]
        self._driver.fence()()  # The upload has a stream of its own.
        upload = self._start(self._driver.upload_calls(), files, self._pieces, buffers)
        try:
            meanwhile()
            while upload.arrived < len(self._pieces) and not upload.failed:
                report(upload.arrived / len(self._pieces))
                time.sleep(POLL_SECONDS)
        finally:
            upload.stop()
        return not upload.failed


def _plain_start(weight: Weight) -> Location | None:
    """Return where the weight starts, if all of its rows lie end to end in one file."""
    if weight.locate is None:
        return None
    start, each = weight.locate(0), weight.shape[-2]
    if start.factor or start.packed or each % (start.paired_rows or 1):
        return None
    for row in range(each, weight.rows, each):
        if weight.locate(row) != Location(
            start.file, start.offset + row * weight.row_bytes, start.paired_rows
        ):
            return None
    return start
