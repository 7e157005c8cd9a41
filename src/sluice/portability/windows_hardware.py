"""What Windows says of the machine, in place of Linux's /proc and /sys. Import it only on Windows."""

import ctypes
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

assert sys.platform == "win32"

import winreg  # noqa: E402

import psutil  # noqa: E402

_CPU_SET = struct.Struct("<I4xIHxBxxB")  # the start of SYSTEM_CPU_SET_INFORMATION


class CpuSet(NamedTuple):
    """A logical processor."""

    id: int
    core: tuple[int, int]  # the processor group, and the core within it
    efficiency_class: int  # The fastest cores have the highest.


def cpu_sets() -> list[CpuSet]:
    """Return the logical processors that this process may run on."""
    describe, size = ctypes.windll.kernel32.GetSystemCpuSetInformation, ctypes.c_uint32()
    describe(None, 0, ctypes.byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    if not describe(records, size, ctypes.byref(size), ctypes.c_void_p(-1), 0):
        raise ctypes.WinError()
    found, at = [], 0
    while at < size.value:
        length, id, group, core, efficiency_class = _CPU_SET.unpack_from(records, at)
        found.append(CpuSet(id, (group, core), efficiency_class))
        at += length
    if any(each.core[0] for each in found):  # An affinity mask covers only one group.
        return found
    return [found[index] for index in psutil.Process().cpu_affinity()]


def processor_name() -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
        return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()


def machine_ram() -> tuple[int, int]:
    """Return the total and the available bytes."""
    ram = psutil.virtual_memory()
    return ram.total, ram.available


def process_ram() -> tuple[int, int]:
    """Return the bytes of the working set, and its peak."""
    ram = psutil.Process().memory_info()
    return ram.rss, ram.peak_wset


def volumes() -> list[tuple[str, int, str]]:
    """Return the letter, size and file system of each volume that can be read."""
    found = []
    for volume in psutil.disk_partitions():
        with suppress(OSError):
            found.append(
                (volume.device.rstrip("\\"), psutil.disk_usage(volume.mountpoint).total, volume.fstype)
            )
    return found
