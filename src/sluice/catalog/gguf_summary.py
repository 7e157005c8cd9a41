"""What a listing needs from a GGUF's header. It is cached where a large vocabulary makes the header long."""

import hashlib
import json
import math
import os
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import GgufHeader, read_header
from sluice.errors import ModelError
from sluice.quant.formats import GGML_TYPES
from sluice.util.cache_folder import cache_folder, write_whole
from sluice.util.fields import Fields
from sluice.util.units import MIB

VERSION = 1
CACHED_ABOVE = 1 * MIB


class Summary(NamedTuple):
    metadata: Fields  # Long arrays are None here.
    tensors: list[str]
    counts: Counter[str]  # the weights of each type


def summary_of(path: Path) -> Summary:
    """Refuse a file that is cut short, or that has a type of weights that does not run."""
    with closing(ModelFile(path)) as file:
        stamp = [VERSION, file.size, file.modified_ns]
        entry = cache_folder("headers") / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}.json"
        with suppress(OSError, ValueError, TypeError):
            stored_stamp, values, tensors, counts = json.loads(entry.read_bytes())
            if stored_stamp == stamp:
                return Summary(Fields(str(path), dict(values)), list(tensors), Counter(counts))
        header = read_header(file, skim=True)
        summary = Summary(header.metadata, [tensor.name for tensor in header.tensors], _counts(header))
    if header.data_offset > CACHED_ABOVE:
        with suppress(OSError):
            write_whole(entry, json.dumps([stamp, header.metadata.values, *summary[1:]]).encode())
    return summary


def _counts(header: GgufHeader) -> Counter[str]:
    counts, file = Counter[str](), header.file
    for tensor in header.tensors:
        if (format := GGML_TYPES.get(tensor.ggml_type)) is None:
            raise ModelError(
                f"{file.path} has weights of type {tensor.ggml_type}, which Sluice does not run; "
                "choose another of the model's files"
            )
        count = math.prod(tensor.shape)
        counts[format.name] += count
        if (end := header.data_offset + tensor.offset + format.row_bytes(count)) > file.size:
            raise file.truncated(end)
    return counts
