"""`sluice convert` and `sluice verify`: write a model in another format, and check its files."""

from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Annotated

from sluice.cli import terminal
from sluice.cli.options import Json, Model, OutputQuant, Threads, Verbose, panel, setting_flag
from sluice.errors import InputError
from sluice.util.options import option
from sluice.util.units import MIB

OUTPUT = "Output"


@dataclass(frozen=True)
class ConvertOptions:
    """The fields are named as the keywords of `run.convert` are."""

    format: str | None = option(OUTPUT, "NAME", "stream, gguf, nvfp4 or mxfp4 (gguf for .gguf, or stream).")
    quant: OutputQuant = None
    calib_data: str | None = option(OUTPUT, "FILE", "Text for -q's importance matrix and NVFP4's inputs.")
    force: bool = option(OUTPUT, None, "Replace a converted model that is there.", default=False)
    device: Annotated[
        str | None, setting_flag("device", help="For --calib-data: cpu or cuda (cuda if present).")
    ] = None
    threads: Threads = None


def convert(
    model: Model,
    output: Annotated[
        str,
        panel(OUTPUT)("-o", "--output", metavar="PATH", help="A new folder, or a file that ends in .gguf."),
    ],
    options: ConvertOptions,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write a model in Sluice's streaming format, as a GGUF or as FP4 safetensors."""
    from sluice.commands.convert import run

    summary = run.convert(model, output, **asdict(options))
    rows = {
        "Output": f"{summary.output} ({summary.format})",
        "Size": f"{summary.bytes / MIB:,.1f} MiB",
        "Types": ", ".join(f"{name} {size / MIB:,.1f} MiB" for name, size in summary.type_bytes.items()),
    }
    terminal.print_result(asdict(summary), rows, as_json)


def verify(model: Model, as_json: Json = False, verbose: Verbose = False) -> None:
    """Compare the files of a model in the streaming format with their checksums."""
    from sluice.checkpoint import open_checkpoint

    with closing(open_checkpoint(model)) as checkpoint:
        if checkpoint.verify is None:
            raise InputError(
                f"{model} has no checksums; name a folder that `sluice convert` wrote by default"
            )
        checkpoint.verify()
    if as_json:
        terminal.print_json({"model": model, "intact": True})
    else:
        print(f"{model} is intact")
