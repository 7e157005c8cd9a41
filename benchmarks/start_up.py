"""Time what a user waits for before the first token: a start, a swap of models, and the small commands.

    python benchmarks/start_up.py cuda --vocabulary ggml-vocab-llama-bpe.gguf

The model is Llama 3.1 8B's shape with random weights, in the page cache. It is served under two names, with a
memory limit that holds only one of them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path

from model_files import add_model_flags, random_file
from serving_client import API_KEY, HOST, serving, stream_together

from sluice.errors import SluiceError

SHAPE = "llama-3.1-8b"
SLUICE = (sys.executable, "-m", "sluice")
BARE_IMPORT = (sys.executable, "-c", "import torch; print(flush=True)")
GREEDY = ("--max-tokens", "4", "--temperature", "0")
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
HEADER = "| Wait | Seconds | Floor | Holds |\n" + "|---" * 4 + "|"


def first_output(command: Sequence[str], **variables: str) -> float:
    """Return the seconds from starting the command to its first byte on standard output."""
    started = time.perf_counter()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, **streams) as process:  # type: ignore[call-overload]
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        _, errors = process.communicate()
    if process.returncode:
        raise SluiceError(f"{' '.join(command)} failed: {errors.decode()}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add_model_flags(parser, SHAPE)
    add("--limit", default="8G", metavar="SIZE", help="the server's memory (%(default)s)")
    add("--repeats", type=int, default=5, help="default %(default)s")
    arguments = parser.parse_args()
    model = (arguments.model or random_file(SHAPE, arguments.models, arguments.vocabulary)).resolve()
    print(f"{model.name} on {arguments.device}; median of {arguments.repeats}.\n\n{HEADER}")

    def row(wait: str, floor: float, measure: Callable[[], float], *, loads: bool = False) -> None:
        """The floor of a row that `loads` the model is a card's."""
        seconds = statistics.median([measure() for _ in range(1 + arguments.repeats)][1:])
        verdict = f"{floor} | {'yes' if seconds <= floor else '**no**'}"
        print(
            f"| {wait} | {seconds:.2f} | {'|' if loads and arguments.device == 'cpu' else verdict} |",
            flush=True,
        )

    generate = (
        *SLUICE,
        "generate",
        "-m",
        str(model),
        "--device",
        arguments.device,
        "--raw",
        "Hello",
        *GREEDY,
    )
    row(
        "First token, beyond `import torch`",
        1.2,
        lambda: first_output(generate) - first_output(BARE_IMPORT),
        loads=True,
    )
    row("`sluice list`", 0.5, lambda: first_output((*SLUICE, "list", "--json")))
    row("`sluice show`", 0.5, lambda: first_output((*SLUICE, "show", str(model))))

    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE)
        (config := Path(folder, "models.toml")).write_text(
            "".join(f"[models.{name}]\nmodel = '{model}'\n" for name in "ab")
        )
        limit = "--vram" if arguments.device == "cuda" else "--ram"
        flags = ["--config", str(config), "--device", arguments.device, limit, arguments.limit]
        with serving([*flags, "--chat-template", str(template)]) as port:
            names = cycle("ab")

            def swap() -> float:
                body = {"model": next(names), "prompt": "Hello", "max_tokens": 1}
                (answer,) = stream_together(port, "/v1/completions", [body])
                return answer.ended - answer.sent

            row("A swap, to the first token", 1.5, swap, loads=True)
            server = {"SLUICE_HOST": f"{HOST}:{port}", "SLUICE_API_KEY": API_KEY}
            run = (*SLUICE, "run", "a", "Hello", *GREEDY)
            row("`sluice run` with a server, to the first token", 0.6, lambda: first_output(run, **server))
            row("`sluice ps`", 0.5, lambda: first_output((*SLUICE, "ps"), **server))


if __name__ == "__main__":
    try:
        main()
    except SluiceError as error:
        sys.exit(f"error: {error}")
