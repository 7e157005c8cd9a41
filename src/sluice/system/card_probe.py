"""Measures the current CUDA card's PCIe and VRAM bandwidth. Importing this loads torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sluice.errors import CapacityError, DeviceError, one_line

PINNED_BYTES = 32 << 20
VRAM_BYTES = 240 << 20  # more than twice the largest L2 cache of any consumer card
ROW_FLOATS = 4096
ROUNDS = 5  # the first round warms up the clocks and the PCIe link
RUNS_A_ROUND = 8


def identify_card() -> tuple[object, ...]:
    if not torch.cuda.is_available():
        raise DeviceError("there is no CUDA card to measure; use --device cpu")
    card: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return card.name, card.total_memory, str(card.uuid), card.pci_bus_id


@contextmanager
def _measuring() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CapacityError(
            f"measuring the card takes {VRAM_BYTES >> 20} MiB of VRAM, which is not free; close other "
            "programs that use it, or use --device cpu"
        ) from error
    except RuntimeError as error:
        raise DeviceError(f"cannot measure the card ({one_line(error)}); use --device cpu") from error
    finally:
        torch.cuda.empty_cache()


@_measuring()
def measure_pcie() -> float:
    from sluice.kernels.cuda.runtime.driver import Driver

    host = Driver().pinned_bytes(PINNED_BYTES).fill_(1)
    device = torch.empty_like(host, device="cuda")
    return PINNED_BYTES / _seconds(lambda: device.copy_(host, non_blocking=True))


@_measuring()
def measure_vram() -> float:
    rows = torch.ones(VRAM_BYTES // 4, dtype=torch.float32, device="cuda").view(-1, ROW_FLOATS)
    return VRAM_BYTES / _seconds(lambda: rows.sum(dim=1))


def _seconds(run: Callable[[], object]) -> float:
    """Return the seconds that one call of `run` takes in the fastest round."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        for _ in range(RUNS_A_ROUND):
            run()
        mark.record()
    marks[-1].synchronize()
    return min(marks[n].elapsed_time(marks[n + 1]) for n in range(ROUNDS)) / 1000 / RUNS_A_ROUND
