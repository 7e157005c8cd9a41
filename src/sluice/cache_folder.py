"""Where Sluice keeps what it can make again: compiled kernels and measured bandwidths."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    if chosen := os.environ.get("SLUICE_CACHE"):
        return Path(chosen).expanduser() / kind
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sluice" / kind
