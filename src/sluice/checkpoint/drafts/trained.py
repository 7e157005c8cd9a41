"""Remembers where `train-draft` has put the draft of each model, so that --draft auto finds it."""

import hashlib
import json
import warnings
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import torch

from sluice.catalog.shards import CONFIG
from sluice.checkpoint.loader import open_checkpoint
from sluice.checkpoint.record import Checkpoint
from sluice.util.cache_folder import cache_folder, write_whole

FORMAT = 1
RUN = Path("training/run.json")  # In a draft's folder, this has the fingerprint of its model.


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes every tensor's shape and first row, which tells a model from its fine-tunes at any path."""
    digest = hashlib.sha256()
    for name, weight in sorted(checkpoint.weights.items()):
        row = torch.empty(1, weight.row_bytes, dtype=torch.uint8)
        weight.fill(0, row)
        digest.update(f"{name} {weight.shape}".encode() + row.numpy().tobytes())
    return digest.hexdigest()


def remember(model: Checkpoint, folder: Path) -> None:
    record = {"format": FORMAT, "folder": str(folder.resolve())}
    try:
        write_whole(_records() / f"{fingerprint(model)}.json", json.dumps(record).encode())
    except OSError as error:
        message = (
            f"{_records()} cannot be written to ({error.strerror}), so --draft auto will not find {folder}"
        )
        warnings.warn(f"{message}; name it with --draft", RuntimeWarning, stacklevel=1)


def trained_draft(target: Checkpoint, *, as_stored: bool = False) -> Path | None:
    """Return the folder of the model's latest draft, unless that is gone or now holds another model's.

    Unless the target's weights are `as_stored`, its files are opened again.
    """
    if target.is_meta or not any(_records().glob("*.json")):
        return None
    with nullcontext(target) if as_stored else closing(open_checkpoint(target.name)) as stored:
        wanted = fingerprint(stored)
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((_records() / f"{wanted}.json").read_bytes())
        folder = Path(record["folder"])
        run = json.loads((folder / RUN).read_bytes()) if (folder / RUN).exists() else {"fingerprint": wanted}
        if record["format"] == FORMAT and run["fingerprint"] == wanted and (folder / CONFIG).exists():
            return folder
    return None


def _records() -> Path:
    return cache_folder("trained-drafts")
