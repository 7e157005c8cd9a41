"""A digest of all that cached state depends on besides its tokens and salts, which keys the prompt cache.

Whatever only changes rounding from one step to the next is left out, such as the batch, the threads and
where the weights lie. So is compression, since a compressed prompt is read as the tokens that are left.
"""

import hashlib
import sys
from functools import cache
from pathlib import Path

from sluice import calibrate
from sluice.cache.disk_folder import FORMAT
from sluice.checkpoint import Checkpoint
from sluice.kernels.backend import Backend
from sluice.settings import Settings
from sluice.speculate.choice import Draft

NATIVE_MODULE = "sluice.kernels.cpu._native"  # An editable install keeps it outside the package's folder.


def state_identity(
    checkpoint: Checkpoint, draft: Draft | None, backend: Backend, settings: Settings, context: int
) -> bytes:
    """Call it before the weights are read, so that a file replaced meanwhile does not pass for them."""
    models = [checkpoint, *([draft.checkpoint] if draft and draft.checkpoint else [])]
    facts = (
        FORMAT,
        _code_digest(),
        [_model_facts(each, context) for each in models],
        (settings.quant, settings.draft_quant, settings.sparsity or None, settings.kv_quant),
        settings.calib_data and calibrate.read_calibration(settings.calib_data),
        (
            type(backend).__name__,
            getattr(backend, "isa", backend.description),
            getattr(backend, "prefill", ""),
        ),
    )
    return hashlib.sha256(repr(facts).encode()).digest()


def _model_facts(checkpoint: Checkpoint, context: int) -> object:
    """Hashing the weights would double the time to load. No write or replacement keeps a file's ctime."""
    groups = (sorted(path.glob("*config*.json")) if path.is_dir() else [path] for path in checkpoint.paths)
    files = (file.stat() for group in groups for file in group if file.exists())
    return (
        sorted({(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in files}),
        checkpoint.config.with_rope(lambda rope: rope.for_context(context)),
        sorted((name, weight.format.name, weight.shape) for name, weight in checkpoint.weights.items()),
    )


@cache
def _code_digest() -> bytes:
    """Any change to Sluice starts the cache afresh, so none to its arithmetic can be overlooked."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    files = sorted(path for path in package.rglob("*.*") if path.suffix in (".py", ".cu", ".cuh"))
    if native := getattr(sys.modules.get(NATIVE_MODULE), "__file__", None):
        files.append(Path(native))
    for file in files:
        digest.update(file.read_bytes())
    return digest.digest()
