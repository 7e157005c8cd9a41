"""Reports RAM in bytes: the machine's, within a container's limits, and this process's."""

import ctypes
import os
import sys
from pathlib import Path

from sluice.system.sysfs import ROOT, control_groups, read_number, read_table

if sys.platform == "win32":
    from sluice.portability import windows_hardware

# Each cgroup version's limit file, usage file, and prefix of the hierarchical counts in memory.stat.
_CGROUP_VERSIONS = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_RESET_PEAK = "5"


def total_ram(root: Path = ROOT) -> int:
    return min([_machine_ram(root)[0], *(limit for limit, _ in _group_limits(root))])


def available_ram(root: Path = ROOT) -> int:
    """Return the bytes that could be allocated now without swapping. The page cache counts as free."""
    return min([_machine_ram(root)[1], *(free for _, free in _group_limits(root))])


def resident_ram(root: Path = ROOT) -> int:
    """Return this process's resident set size, or its peak on macOS."""
    return read_table(root / "proc/self/status").get("VmRSS") or _without_proc()[0]


def peak_ram(root: Path = ROOT) -> int:
    """Return this process's peak resident set size."""
    return read_table(root / "proc/self/status").get("VmHWM") or _without_proc()[1]


def forget_peak_ram(root: Path = ROOT) -> bool:
    """Reset `peak_ram` to the current resident size. Return False if the system does not allow it."""
    try:
        (root / "proc/self/clear_refs").write_text(_RESET_PEAK)
    except OSError:
        return False
    return True


def release_free_ram() -> None:
    """Hand freed memory back to the system. Only glibc keeps it, and only glibc has this function."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _group_limits(root: Path) -> list[tuple[int, int]]:
    """Return each memory limit that a control group sets, and how many of its bytes are free."""
    limits = []
    for folder in control_groups("memory", root):
        for limit_file, usage_file, prefix in _CGROUP_VERSIONS:
            if (limit := read_number(folder / limit_file)) is None:
                continue
            counts = read_table(folder / "memory.stat")
            cached = sum(counts.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
            held = max(0, (read_number(folder / usage_file) or 0) - cached)
            limits.append((limit, max(0, limit - held)))
    return limits


def _machine_ram(root: Path) -> tuple[int, int]:
    """Return the total and the available RAM. If only the total is known, all of it counts as available."""
    table = read_table(root / "proc/meminfo")
    if "MemTotal" in table:
        return table["MemTotal"], table.get("MemAvailable", table["MemTotal"])
    if sys.platform == "win32":
        return windows_hardware.machine_ram()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total, total


def _without_proc() -> tuple[int, int]:
    if sys.platform == "win32":
        return windows_hardware.process_ram()
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, peak
