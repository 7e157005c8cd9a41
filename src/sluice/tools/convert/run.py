"""A conversion from end to end: every check that can fail comes before the slow work."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from sluice import calibrate
from sluice.checkpoint import Checkpoint, mtp_head, open_checkpoint
from sluice.checkpoint.recipes import Recipe, find_recipe
from sluice.engine.settings import Settings, check_settings
from sluice.errors import InputError
from sluice.kernels.reference.backend import ReferenceBackend
from sluice.layers.parameters import Parameters
from sluice.models import build_model
from sluice.progress import progress
from sluice.quant.weight import Weight
from sluice.text import load_text
from sluice.tools.convert.destination import Destination
from sluice.tools.convert.gguf_file import GgufWriter
from sluice.tools.convert.sink import Writer
from sluice.tools.convert.stream import StreamWriter

STREAM, GGUF = "stream", "gguf"
FORMATS = (STREAM, GGUF)


@dataclass(frozen=True)
class Summary:
    output: str
    format: str
    bytes: int
    bits_per_weight: float
    weight_bytes: dict[str, int]  # by weight format, most first


def convert(
    model: str,
    output: str,
    *,
    format: str | None = None,
    quant: str | None = None,
    calib_data: str | None = None,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
) -> Summary:
    settings = check_settings(
        {"quant": quant, "calib_data": calib_data, "device": device, "threads": threads}
    )
    recipe = None if settings.quant is None else find_recipe(settings.quant)
    format = _choose_format(format, output)
    if calib_data is not None and recipe is None:
        raise InputError("--calib-data guides quantization; give -q, or leave --calib-data out")
    text = None if calib_data is None else calibrate.read_calibration(calib_data)
    named = [Path(os.path.expanduser(name)) for name in (model, calib_data) if name]  # noqa: PTH111

    def destination(inputs: Iterable[Path]) -> Destination:
        return Destination(output, inputs, force=force, folder=format != GGUF)

    destination(filter(os.path.exists, named))  # before a download
    with closing(open_checkpoint(model)) as source, _threads(settings.threads):
        place = destination([*source.paths, *filter(os.path.exists, named)])
        _check_whole(source)
        windows = None if text is None else calibrate.cut_windows(source, text, str(calib_data))
        # Laid out once without calibration, so that a refusal or a small drive shows at once.
        writer = _writer(format, source, recipe, None, settings)
        with place.draft(writer.size) as draft:
            if source.verify:
                source.verify()
            if windows is not None:
                writer = _writer(format, source, recipe, windows, settings)
            with progress("Writing", writer.size, announce=True) as advance:
                writer.write(draft, advance)
            size = sum(path.stat().st_size for path in (draft.iterdir() if draft.is_dir() else [draft]))
    return _summary(output, format, size, writer.weights.values())


def _choose_format(given: str | None, output: str) -> str:
    suffix = Path(output).suffix.lower()
    format = (GGUF if suffix == ".gguf" else STREAM) if given is None else given.strip().lower()
    if format not in FORMATS:
        raise InputError(f"--format is {given!r}; choose one of {', '.join(FORMATS)}")
    if suffix == ".gguf" and format != GGUF:
        raise InputError(f"--format {format} writes a folder, not a GGUF; give -o a name without {suffix}")
    return format


def _writer(
    format: str, source: Checkpoint, recipe: Recipe | None, windows: Tensor | None, settings: Settings
) -> Writer:
    def importance(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        if windows is None:
            return {}
        return calibrate.importance(checkpoint, windows, device=settings.device, threads=settings.threads)

    if format == GGUF:
        return GgufWriter(source, recipe, importance)
    if recipe is None:
        return StreamWriter(source)
    weights, head = recipe.apply(source.weights, importance(source)), recipe.apply(source.mtp_weights())
    return StreamWriter(replace(source, weights=weights, mtp_weights=lambda: head))


def _check_whole(source: Checkpoint) -> None:
    """What would keep the output from loading."""
    build_model(Parameters(source, ReferenceBackend()), source.config, context=2)
    load_text(source)
    if source.mtp_weights():
        mtp_head(source)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _summary(output: str, format: str, size: int, weights: Iterable[Weight]) -> Summary:
    sizes: Counter[str] = Counter()
    count = 0
    for weight in weights:
        sizes[weight.format.name] += weight.nbytes
        count += weight.rows * weight.columns
    return Summary(output, format, size, 8 * sizes.total() / count, dict(sizes.most_common()))
