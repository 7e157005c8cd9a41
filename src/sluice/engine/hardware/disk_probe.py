"""Times Sluice's reader on a file, and names the drive under it."""

import errno
import os
import random
import stat
import sys
import time
from pathlib import Path

from sluice.engine.hardware.processors import default_threads
from sluice.engine.hardware.system import ROOT, read
from sluice.errors import ModelError

EXTENT_BYTES = 2 << 20
IN_FLIGHT = 24
FIRST_IN_FLIGHT = 2  # one more joins with each that lands, so that a slow drive is not given seconds of work
SECONDS = 0.5
MAX_PLACES = 8192
MIN_TELLING_BYTES = 256 << 20  # less is over too soon, and fits in a drive's own cache


def identify_drive(path: Path, root: Path = ROOT) -> tuple[object, ...]:
    """What stays the same when devices are numbered anew, and differs when a drive is replaced."""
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
            if kind in ("tmpfs", "ramfs"):  # the cores do the work
                return kind, default_threads(root)
            return kind, source, mount[4], _capacity(path) if kind == "overlay" else None
    return (number,)


def measure(path: Path) -> tuple[float, bool]:
    """Bytes a second, and whether the file held enough data for that to describe its drive."""
    import sluice.kernels.cpu._native as native

    status = _status(path)
    if not status.st_size:
        raise ModelError(f"{path} is empty, so its drive cannot be measured; name a model's file")
    extent = min(EXTENT_BYTES, status.st_size)
    try:
        places = _places_with_data(path, status.st_size, extent)
        telling = len(places) * extent >= MIN_TELLING_BYTES
        places = places or [0]
        slots = min(IN_FLIGHT, len(places))
        reader = native.SlotReader(slots, extent)
        file = reader.open(os.fsencode(path), status.st_size, status.st_mtime_ns)
        deadline = time.monotonic() + SECONDS
        started = landed = 0
        while True:
            window = min(slots, FIRST_IN_FLIGHT + landed)
            while started < min(len(places), landed + window) and (
                not started or time.monotonic() < deadline
            ):
                reader.start(file, places[started], extent, started % slots, started % slots)
                started += 1
            if landed == started:
                break
            reader.wait(landed % slots)
            landed += 1
    except OSError as error:
        raise _unreadable(path, error) from error
    except RuntimeError as error:
        raise ModelError(str(error)) from None
    delivered, seconds = reader.totals()
    return delivered / seconds, telling


def _places_with_data(path: Path, size: int, extent: int) -> list[int]:
    """Offsets of distinct extents in random order. A hole is read without the drive, so none has one."""
    count = size // extent
    places = [index * extent for index in random.Random().sample(range(count), min(count, MAX_PLACES))]
    if not hasattr(os, "SEEK_HOLE"):
        return places
    with path.open("rb", buffering=0) as file:
        solid, hole = [], 0
        for place in sorted(places):
            try:
                hole = hole if place < hole else file.seek(place, os.SEEK_HOLE)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
                return places
            if place + extent <= hole:
                solid.append(place)
    return random.Random().sample(solid, len(solid))


def _drives_under(device: Path) -> tuple[str, ...]:
    """Through partitions, RAID and the device mapper."""
    device = device.resolve()
    if (device / "partition").exists():
        device = device.parent
    if not (size := read(device / "size")):
        return ()
    names = ("dm/uuid", "md/level", "wwid", "serial", "device/model", "device/serial", "device/wwid")
    own = " ".join(filter(None, (size, *(read(device / name) for name in names))))
    return own, *sorted(drive for member in device.glob("slaves/*") for drive in _drives_under(member))


def _capacity(path: Path) -> int:
    """All that a container can see of the drive under its layers."""
    usage = os.statvfs(path)
    return usage.f_blocks * usage.f_frsize


def _status(path: Path) -> os.stat_result:
    try:
        status = path.stat()
    except OSError as error:
        raise _unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(
            f"{path} is not a regular file, so its drive cannot be measured; name a model's file"
        )
    return status


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}; check its permissions and its drive")
