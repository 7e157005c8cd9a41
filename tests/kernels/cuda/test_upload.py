"""Weights that native threads upload arrive as those that are uploaded one by one."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from backends import create
from kernel_operands import LIMITS, random_weight

from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.kernels.cuda.weights import upload
from sluice.quant import views


@pytest.fixture(params=["emulated", "cuda"])
def backend(request, monkeypatch):
    monkeypatch.setattr(upload, "PIECE_BYTES", 64 << 10)
    with closing(create(request.param)) as backend:
        backend.reserve(LIMITS)
        yield backend


@pytest.fixture
def stored(tmp_path):
    weight = random_weight("Q8_0", 404, 512)
    (path := tmp_path / "weight").write_bytes(b"header" + weight.read().numpy().tobytes())
    with closing(WeightFiles()) as files:
        yield files.weight(files.open(path), 6, weight.format, weight.shape)


def unread(weight):
    return replace(weight, fill=lambda *_: pytest.fail("Python read the weight"))


def test_a_bulk_upload_keeps_every_row(backend, stored):
    paired, stack = views.halves_first(stored, 4), replace(stored, shape=(4, 101, 512))
    computed, apart = random_weight("Q8_0", 100, 512), views.dealt(stored, 2, 2)[1]
    events = []

    def build(on_load):
        loaded = [backend.load_matrix(each) for each in (unread(stored), computed, unread(paired))]
        loaded += [backend.load_stack(each) for each in (unread(stack), apart)]
        on_load(sum(each.data.nbytes for each in loaded))
        return loaded

    *matrices, whole, dealt = loaded = backend.load_beside(
        build, lambda: events.append("between"), events.append
    )
    for matrix, weight in zip(matrices, (stored, computed, paired), strict=True):
        assert torch.equal(matrix.data, backend.load_matrix(weight).data)
    for each, weight in (whole, stack), (dealt, apart):
        assert torch.equal(each.data.cpu().flatten(), weight.read().flatten())
    before, between, *after = events
    assert (before, between) == (matrices[1].data.nbytes + dealt.data.nbytes, "between")
    assert before + sum(after) == sum(each.data.nbytes for each in loaded)


def load(backend, weight):
    return backend.load_beside(lambda _: backend.load_matrix(weight), lambda: None, lambda _: None)


def test_a_file_that_was_replaced_is_read_as_it_was_opened(backend, stored):
    path = stored.locate(0).file.path
    size = path.stat().st_size
    path.unlink()
    path.write_bytes(bytes(size + 1))
    late, early = load(backend, stored), backend.load_matrix(stored)
    assert torch.equal(late.data, early.data)
    samples = backend._uploader.samples
    assert torch.equal(samples[late.data]().rows, samples[early.data]().rows)


def test_a_failed_read_is_explained(backend, stored):
    with pytest.raises(ModelError, match="truncated"):
        load(backend, replace(stored, shape=(stored.rows + 8, stored.columns)))
