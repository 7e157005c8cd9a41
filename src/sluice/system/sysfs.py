"""Helpers that read /proc and /sys, where any file may be absent. `root` lets tests supply their own tree."""

import os
import sys
from pathlib import Path, PurePosixPath

ROOT = Path(os.devnull if sys.platform == "win32" else "/")  # On Windows, a folder named proc means nothing.


def read(path: Path) -> str:
    """Return the file's text, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """Return the file's integer, or None for anything else, such as a limit of "max" or -1."""
    text = read(path)
    return int(text) if text.isdecimal() else None


def read_table(path: Path) -> dict[str, int]:
    """Parse lines such as `MemTotal: 16 kB` or `inactive_file 4096`, converting sizes to bytes."""
    table = {}
    for words in map(str.split, read(path).splitlines()):
        if len(words) > 1 and words[1].isdecimal():
            table[words[0].rstrip(":")] = int(words[1]) * (1024 if words[-1] == "kB" else 1)
    return table


def control_groups(controller: str, root: Path) -> list[Path]:
    """Return the folders of this process's control group and its ancestors, any of which may set a limit."""
    memberships = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        memberships.update(dict.fromkeys(controllers.split(","), PurePosixPath(group)))

    folders = []
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[:1] == ["cgroup2"]:
            own = memberships.get("")
        elif filesystem[:1] == ["cgroup"] and controller in filesystem[-1].split(","):
            own = memberships.get(controller)
        else:
            continue
        # A container often sees only its own branch, mounted as if it were the whole tree.
        inner = own.relative_to(mount[3]) if own and own.is_relative_to(mount[3]) else PurePosixPath()
        folders += [root / mount[4].lstrip("/") / branch for branch in (inner, *inner.parents)]
    return folders
