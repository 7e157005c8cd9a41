"""Tells the performance cores of a hybrid processor from its efficiency cores."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from sluice.errors import InputError
from sluice.system.sysfs import ROOT, read

VARIABLE = "SLUICE_CPU_HYBRID"


class CoreKinds(NamedTuple):
    """The logical processors that this process may run on. None are listed unless there are both kinds."""

    performance: tuple[int, ...] = ()
    efficiency: tuple[int, ...] = ()
    performance_cores: int = 0


def detect_core_kinds(root: Path = ROOT) -> CoreKinds:
    cores: dict[int, object]  # the core of each logical processor of the performance kind
    if sys.platform == "win32":
        from sluice.portability.windows_hardware import cpu_sets

        allowed = cpu_sets()
        best = max(each.efficiency_class for each in allowed)
        cores = {each.id: each.core for each in allowed if each.efficiency_class == best}
        efficiency = {each.id for each in allowed} - cores.keys()
    else:
        cores = {number: core_of(number, root) for number in _of_kind("cpu_core", root)}
        efficiency = _of_kind("cpu_atom", root) | _of_kind("cpu_lowpower", root)
    if not (cores and efficiency):
        return CoreKinds()
    return CoreKinds(tuple(sorted(cores)), tuple(sorted(efficiency)), len(set(cores.values())))


def place_threads() -> None:
    """Tell the CPU kernels which cores are which, unless SLUICE_CPU_HYBRID leaves that to the system."""
    given = os.environ.get(VARIABLE, "")
    if (choice := given.strip().lower()) not in ("", "on", "off"):
        raise InputError(f"{VARIABLE} is {given!r:.80}; set it to on or off, or unset it")
    import sluice.kernels.cpu._native as native

    native.set_core_kinds(*(CoreKinds() if choice == "off" else detect_core_kinds()))


def core_of(number: int, root: Path) -> str | int:
    """Return something that only the logical processors of one core have in common."""
    return read(root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list") or number


def _of_kind(kind: str, root: Path) -> set[int]:
    """Linux lists the processors of each kind of Intel core under its performance counters, as "0-3,8"."""
    runs = [run.split("-") for run in read(root / "sys/devices" / kind / "cpus").split(",") if run]
    listed = {number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)}
    return listed.intersection(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else listed
