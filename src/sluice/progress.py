"""A progress bar on standard error for work that makes a user wait."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, total: int, *, announce: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar.

    Only a terminal gets the bar. Elsewhere, `announce` prints the label once instead.
    """
    if not sys.stderr.isatty():
        if announce:
            print(f"{label}...", file=sys.stderr, flush=True)
        yield lambda amount: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda amount: bar.advance(task, amount)
