"""Measures the speed of Sluice's reader on a file, and identifies the drive that holds the file."""

import os
import random
import shutil
import stat
import sys
import time
from collections import deque
from io import FileIO
from pathlib import Path

from sluice.errors import ModelError, unreadable
from sluice.portability.files import forget_pages, next_hole
from sluice.system.processors import default_threads
from sluice.system.sysfs import ROOT, read

EXTENT_BYTES = 2 << 20
IN_FLIGHT = 24
FIRST_IN_FLIGHT = 2  # each completed read adds one, so that a slow drive is not given seconds of work
SECONDS = 0.5
MAX_PLACES = 8192
MIN_TELLING_BYTES = 256 << 20  # a smaller read ends too soon, and fits in the drive's own cache
SETTLING_SECONDS = 60  # a direct read of a newer file may have to wait for it to be written out


def identify_drive(path: Path, root: Path = ROOT) -> tuple[object, ...]:
    """Return a key for the drive that survives device renumbering, and changes when the drive is replaced."""
    device = _status(path).st_dev
    if sys.platform != "linux":
        return (device,)
    number = f"{os.major(device)}:{os.minor(device)}"
    if drives := _drives_under(root / "sys/dev/block" / number):
        return drives
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if mount[2:3] == [number] and len(filesystem) > 1:
            kind, source = filesystem[:2]
            if kind in ("tmpfs", "ramfs"):  # their speed depends on the cores
                return kind, default_threads(root)
            return kind, source, mount[4], _capacity(path) if kind == "overlay" else None
    return (number,)


def measure(path: Path) -> tuple[float, bool]:
    """Return the read speed in bytes per second, and whether the file was a fair sample of its drive."""
    status = _status(path)
    if not status.st_size:
        raise ModelError(f"{path} is empty, so its drive cannot be measured; name a model's file")
    extent = min(EXTENT_BYTES, status.st_size)
    try:
        with path.open("rb", buffering=0) as file:
            places = _places_with_data(file, status.st_size, extent)
            speed = _read_speed(file, status, places or [0], extent)
    except OSError as error:
        raise unreadable(path, error) from error
    except RuntimeError as error:
        raise ModelError(str(error)) from None
    settled = abs(time.time() - status.st_mtime) > SETTLING_SECONDS
    return speed, settled and len(places) * extent >= MIN_TELLING_BYTES


def _read_speed(file: FileIO, status: os.stat_result, places: list[int], extent: int) -> float:
    import sluice.kernels.cpu._native as native

    slots = min(IN_FLIGHT, len(places))
    reader = native.SlotReader(slots, extent)
    number = reader.open(os.fsencode(file.name), status.st_size, status.st_mtime_ns)
    deadline = time.monotonic() + SECONDS
    flying: deque[int] = deque()
    for index, place in enumerate(places):
        if len(flying) == min(slots, FIRST_IN_FLIGHT + index // 2):
            reader.wait(flying.popleft())
            if time.monotonic() > deadline:
                break
        if "buffered" in reader.method():
            forget_pages(file.fileno(), place, extent)
        flying.append(index % slots)
        reader.start(number, place, extent, slot=flying[-1], arrival=flying[-1])
    for slot in flying:
        reader.wait(slot)
    delivered, seconds = reader.totals()
    return float(delivered / seconds)


def _places_with_data(file: FileIO, size: int, extent: int) -> list[int]:
    """Return offsets of distinct extents in random order, skipping holes, which never reach the drive."""
    candidates = range(0, size - extent + 1, extent)
    places = random.Random().sample(candidates, min(len(candidates), MAX_PLACES))
    solid, hole = set(), 0
    for place in sorted(places):
        if place >= hole:
            hole = next_hole(file, place, size)
        if place + extent <= hole:
            solid.add(place)
    return [place for place in places if place in solid]


def _drives_under(device: Path) -> tuple[str, ...]:
    """Describe a block device and the drives under it, through partitions, RAID and the device mapper."""
    device = device.resolve()
    if (device / "partition").exists():
        device = device.parent
    if not (size := read(device / "size")):
        return ()
    names = ("dm/uuid", "md/level", "wwid", "serial", "device/model", "device/serial", "device/wwid")
    own = " ".join(filter(None, (size, *(read(device / name) for name in names))))
    return own, *sorted(drive for member in device.glob("slaves/*") for drive in _drives_under(member))


def _capacity(path: Path) -> int:
    """Return the file system's size, which is all that a container can see of the drive under its overlay."""
    return shutil.disk_usage(path).total


def _status(path: Path) -> os.stat_result:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(
            f"{path} is not a regular file, so its drive cannot be measured; name a model's file"
        )
    return status
