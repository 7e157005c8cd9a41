"""Reads the weights in a checkpoint's files."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from sluice.catalog.files import READ_THREADS, ModelFile
from sluice.quant.formats import Format
from sluice.quant.weight import Location, SourceFile, Weight
from sluice.util.rounding import ceil_div

MIN_THREAD_BYTES = 2 << 20


def source_file(file: ModelFile) -> SourceFile:
    return SourceFile(file.absolute_path, file.size, file.modified_ns, file.device)


class WeightFiles:
    """One checkpoint's open files, and the threads that share its large reads."""

    def __init__(self) -> None:
        self._files: list[ModelFile] = []
        self._threads = min(READ_THREADS, os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._threads, "sluice-read")

    def open(self, path: Path) -> ModelFile:
        self._files.append(ModelFile(path))
        return self._files[-1]

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self._files]

    def close(self) -> None:
        self._pool.shutdown()
        for file in self._files:
            file.close()

    def forget_pages(self) -> None:
        for file in self._files:
            file.forget_pages()

    def weight(self, file: ModelFile, offset: int, format: Format, shape: tuple[int, ...]) -> Weight:
        row_bytes = format.row_bytes(shape[-1])
        source = source_file(file)

        def fill(first_row: int, out: Tensor) -> None:
            self._read(file, offset + first_row * row_bytes, out.view(-1).numpy().data)

        weight = Weight(format, shape, fill, lambda row: Location(source, offset + row * row_bytes))
        if offset + weight.nbytes > file.size:
            raise file.truncated(offset + weight.nbytes)
        return weight

    def share(self, work: Callable[[int], None], items: Sequence[int]) -> None:
        """Do `work` for each item on the reading threads. It may read a `ModelFile`, but no `Weight`."""
        futures = [self._pool.submit(work, item) for item in items[1:]]
        try:
            for item in items[:1]:
                work(item)
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def _read(self, file: ModelFile, offset: int, out: memoryview) -> None:
        """One core copies from the page cache at a fraction of the memory's speed, so use several."""
        share = max(MIN_THREAD_BYTES, ceil_div(len(out), self._threads))
        self.share(lambda at: file.read_into(offset + at, out[at : at + share]), range(0, len(out), share))
