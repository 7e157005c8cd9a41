"""An embedding table in pinned RAM: its pieces, a driver that refuses to pin, and its release."""

import weakref

import pytest
import torch
from kernel_operands import assert_rows_close, poisoned, random_weight, reserved, run, upload

from sluice.errors import CapacityError
from sluice.kernels.cuda.weights import host_table
from sluice.kernels.step import Span

TOKENS = [44, 0, 6, 7, 8, 29]


@pytest.fixture(params=["cuda", "emulated"])
def backend(request, monkeypatch):
    """A back end whose tables have 7 rows in a piece."""
    with reserved(request.param, weight_bytes=0) as created:
        monkeypatch.setattr(host_table, "PIECE_BYTES", 7 * table_weight().row_bytes + 5)
        yield created


def table_weight():
    return random_weight("Q6_K", 45, 768)


def pin_at_most(backend, monkeypatch, count):
    """Make the driver refuse after so many allocations, and return weak references to their memory."""
    pinned, allocate = [], backend._driver.pinned_bytes

    def pinned_bytes(size):
        if len(pinned) == count:
            raise CapacityError("refused")
        memory = allocate(size)
        pinned.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(backend._driver, "pinned_bytes", pinned_bytes)
    return pinned


def assert_embeds(backend, table, weight):
    step, last = (
        upload(backend, Span(TOKENS, 0, [0])),
        torch.zeros(1, dtype=torch.int32, device=backend.device),
    )
    out = poisoned(backend, len(step.rows), weight.columns, dtype=torch.float32)
    run(backend, lambda: backend.embed(table, step, last, out))
    assert_rows_close(out[: len(TOKENS)], weight.decode()[TOKENS], 0.002)


def test_a_table_lies_in_pinned_pieces_until_the_back_end_is_closed(backend, monkeypatch):
    pinned, weight = pin_at_most(backend, monkeypatch, 100), table_weight()
    table = backend.load_table(weight)
    assert_embeds(backend, table, weight)
    assert sum(each() is not None for each in pinned) == 7
    backend.close()
    assert all(each() is None for each in pinned)


@pytest.mark.parametrize("pieces", [3, 7], ids=["some pieces", "no headroom"])
def test_a_table_that_cannot_be_pinned_goes_to_vram(backend, monkeypatch, pieces):
    pinned, weight = pin_at_most(backend, monkeypatch, pieces), table_weight()
    with pytest.warns(RuntimeWarning, match="VRAM beyond the plan"):
        table = backend.load_table(weight)
    assert all(each() is None for each in pinned)
    assert_embeds(backend, table, weight)


def test_a_table_that_fits_nowhere_is_refused(backend, monkeypatch):
    def no_room(*shape, **options):
        raise torch.OutOfMemoryError

    weight = table_weight()
    pin_at_most(backend, monkeypatch, 0)
    with monkeypatch.context() as patch, pytest.raises(CapacityError, match="the card has no room for it"):
        patch.setattr(torch, "empty", no_room)
        backend.load_table(weight)
