"""Weights reach the card intact, however late it makes the copies that were started."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
from backends import create
from cuda_emulator import EmulatedDriver
from kernel_operands import LIMITS, random_weight

from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.kernels.cuda.backend import CudaBackend
from sluice.kernels.cuda.weights import conveyor, strips, upload
from sluice.quant import views


class LateDriver(EmulatedDriver):
    """Runs nothing until the host waits for it."""

    def __init__(self):
        super().__init__(90)
        self.started, self.done = [], 0

    def start_upload(self, pinned, out):
        self.started.append(partial(super().start_upload, pinned, out))

    def bind(self, launch):
        return partial(self.started.append, super().bind(launch))

    def fence(self):
        return partial(self._run, len(self.started))

    def _run(self, count):
        while self.done < count:
            self.started[self.done]()
            self.done += 1


@pytest.fixture(params=["late", "cuda"])
def backend(request, monkeypatch):
    for module in (conveyor, upload):
        monkeypatch.setattr(module, "PIECE_BYTES", 8 << 10)
    backend = CudaBackend(LateDriver()) if request.param == "late" else create("cuda")
    backend.reserve(LIMITS)
    with closing(backend):
        yield backend


@pytest.fixture
def stored(tmp_path):
    weight = random_weight("Q8_0", 404, 512)
    (path := tmp_path / "weight").write_bytes(weight.read().numpy())
    with closing(WeightFiles()) as files:
        yield files.weight(files.open(path), 0, weight.format, weight.shape)


def unpacked(backend, matrix):
    out = torch.empty(matrix.rows, matrix.columns, dtype=torch.float16, device=backend.device)
    backend._driver.bind(strips.unpack(matrix, 0, out))()
    backend.fence()()
    return out.float().cpu()


def test_overlapping_loads_keep_every_row(backend, stored):
    weights = [stored, random_weight("Q8_0", 100, 512), views.halves_first(stored, 4)]
    with backend.loading():
        matrices = list(map(backend.load_matrix, weights))
        if backend.device.type == "cuda":
            torch.cuda._sleep(100_000_000)  # The host now gets as far ahead as it lets itself.
        stack = backend.load_stack(replace(stored, shape=(4, 101, 512)))
        matrices += map(backend.load_matrix, weights)
    assert torch.equal(stack.data.cpu().flatten(), stored.read().flatten())
    for weight, matrix in zip(weights * 2, matrices, strict=True):
        torch.testing.assert_close(unpacked(backend, matrix), weight.decode(), rtol=2e-3, atol=1e-6)
        sampled = weight.read()[upload.spread(weight.rows, upload.SAMPLE_ROWS)]
        assert torch.equal(backend._uploader.samples[matrix.data].rows, sampled)


def test_a_failed_read_is_raised_and_later_loads_work(backend, stored):
    too_long = replace(stored, shape=(stored.rows + 8, stored.columns))
    with pytest.raises(ModelError, match="truncated"), backend.loading():
        backend.load_matrix(too_long)
    matrix = backend.load_matrix(stored)
    torch.testing.assert_close(unpacked(backend, matrix), stored.decode(), rtol=2e-3, atol=1e-6)
