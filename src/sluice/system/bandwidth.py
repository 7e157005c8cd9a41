"""Bandwidths in bytes per second. Each is measured once per hardware and cached, unless `fresh` is set."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path

from sluice.errors import CapacityError, InputError
from sluice.system import disk_probe
from sluice.system.memory import total_ram
from sluice.system.processors import detect_cpu
from sluice.util.cache_folder import cache_folder, write_whole

VERSION = 2  # increase this when a probe changes what it measures
RAM_PROBE_BYTES = 64 << 20
RAM_PROBE_SECONDS = 0.2


def ram_bandwidth(threads: int, *, fresh: bool = False) -> float:
    """Return the speed at which `threads` threads read RAM."""
    import sluice.kernels.cpu._native as native

    if threads < 1:
        raise InputError(f"threads is {threads} but must be at least 1")
    subject = ("ram", str(detect_cpu()), round(total_ram() / 2**30), threads)
    try:
        return _cached(
            subject, lambda: native.measure_ram(threads, RAM_PROBE_BYTES, RAM_PROBE_SECONDS), fresh
        )
    except (MemoryError, RuntimeError) as error:
        raise CapacityError(
            f"the system refuses {threads} threads or {RAM_PROBE_BYTES >> 20} MiB to measure its memory; "
            "lower --threads, or free some memory"
        ) from error


def disk_bandwidth(path: Path, *, fresh: bool = False) -> float:
    """Return the speed at which Sluice's reader reads from the drive that holds this file.

    A file that is small, mostly holes or just written gets the drive's cached figure, or else a rough one
    that is not cached.
    """
    subject = ("disk", *disk_probe.identify_drive(path), os.environ.get("SLUICE_READER", "").lower())
    if not fresh and (known := _recall(subject)):
        return known
    speed, telling = disk_probe.measure(path)
    return _remember(subject, speed) if telling else _recall(subject) or speed


def pcie_bandwidth(*, fresh: bool = False) -> float:
    """Return the speed of copies from pinned memory to the current CUDA card."""
    from sluice.system import card_probe

    return _cached(("pcie", detect_cpu().model, *card_probe.identify_card()), card_probe.measure_pcie, fresh)


def vram_bandwidth(*, fresh: bool = False) -> float:
    """Return the speed at which the current CUDA card reads its own memory."""
    from sluice.system import card_probe

    return _cached(("vram", *card_probe.identify_card()), card_probe.measure_vram, fresh)


def _cached(subject: tuple[object, ...], measure: Callable[[], float], fresh: bool) -> float:
    return (not fresh and _recall(subject)) or _remember(subject, measure())


def _recall(subject: tuple[object, ...]) -> float | None:
    """Return the cached figure for `subject`, or None if its file is missing or damaged."""
    try:
        record = json.loads(_path(subject).read_bytes())
        value = record["value"]
        sound = record == _record(subject, value) and isinstance(value, float) and 0 < value < math.inf
    except (OSError, RuntimeError, ValueError, KeyError, TypeError):
        return None
    return value if sound else None


def _remember(subject: tuple[object, ...], value: float) -> float:
    with contextlib.suppress(OSError, RuntimeError):  # without a cache folder, the next start measures again
        write_whole(_path(subject), json.dumps(_record(subject, value)).encode())
    return value


def _record(subject: tuple[object, ...], value: float) -> dict[str, object]:
    return {"subject": ascii(subject), "value": value, "checksum": _digest((subject, value))}


def _digest(content: object) -> str:
    return hashlib.sha256(ascii((VERSION, content)).encode()).hexdigest()


def _path(subject: tuple[object, ...]) -> Path:
    return cache_folder("bandwidth") / f"{_digest(subject)}.json"
