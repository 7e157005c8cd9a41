"""Detects drives and Linux software RAID arrays."""

import sys
from dataclasses import dataclass
from pathlib import Path

from sluice.system.sysfs import ROOT, read, read_number

_SECTOR_BYTES = 512
_NOT_DRIVES = ("loop", "ram", "zram", "dm-", "md", "sr", "fd", "nbd")


@dataclass(frozen=True)
class Drive:
    """`kind` is "NVMe", "SSD", "HDD" or "virtual", and on Windows "volume"."""

    name: str
    kind: str
    size: int
    model: str

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.name, self.kind, f"{self.size / 1e9:,.1f} GB", self.model)))


@dataclass(frozen=True)
class Raid:
    name: str
    level: str
    size: int
    members: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}, {self.level}, {self.size / 1e9:,.1f} GB, over {' '.join(self.members)}"


def detect_drives(root: Path = ROOT) -> tuple[Drive, ...]:
    if sys.platform == "win32" and root == ROOT:
        from sluice.portability.windows_hardware import volumes

        return tuple(Drive(name, "volume", size, file_system) for name, size, file_system in volumes())
    return tuple(
        Drive(device.name, _kind(device), _size(device), read(device / "device/model"))
        for device in sorted(root.glob("sys/block/*"))
        if _size(device) and not device.name.startswith(_NOT_DRIVES) and not read_number(device / "hidden")
    )


def detect_raids(root: Path = ROOT) -> tuple[Raid, ...]:
    return tuple(
        Raid(device.name, level, _size(device), tuple(sorted(path.name for path in device.glob("slaves/*"))))
        for device in sorted(root.glob("sys/block/md*"))
        if (level := read(device / "md/level"))
    )


def _size(device: Path) -> int:
    return (read_number(device / "size") or 0) * _SECTOR_BYTES


def _kind(device: Path) -> str:
    if device.name.startswith("nvme"):
        return "NVMe"
    if device.name.startswith(("vd", "xvd")):  # virtual disks claim to rotate, whatever backs them
        return "virtual"
    return "HDD" if read_number(device / "queue/rotational") else "SSD"
