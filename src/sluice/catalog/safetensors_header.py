"""Parses the safetensors container, which has a length, a JSON table of tensors, then their bytes."""

import json
from typing import Any

from sluice.catalog.files import MAX_HEADER_BYTES, ModelFile

LENGTH_BYTES = 8


def read_table(file: ModelFile) -> tuple[dict[str, Any], int]:
    """Return each tensor's unchecked entry by its name, and the offset at which the tensors' bytes start."""
    file.opening()
    length = int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise file.damaged(f"it is not safetensors, as its header claims a length of {length:,} bytes")
    if LENGTH_BYTES + length > file.size:
        raise file.truncated(LENGTH_BYTES + length)
    try:
        table = json.loads(file.read(LENGTH_BYTES, length))
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise file.damaged("its header is not a JSON table of tensors")
    table.pop("__metadata__", None)
    return table, LENGTH_BYTES + length
