"""A progress bar on standard error for work that makes a user wait."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: "ContextVar[Progress | None]" = ContextVar("display", default=None)
_listener: ContextVar[Callable[[str, float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def progress_reported(listener: Callable[[str, float], None]) -> Iterator[None]:
    """Within the block, pass each bar's label and finished share to `listener` instead of drawing it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(label: str, total: int, *, announce: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. A bar begun within another appears below it.

    Only a terminal gets the bar. Elsewhere, `announce` prints the label once instead.
    """
    if listener := _listener.get():
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            listener(label, min(1.0, done / max(1, total)))

        yield advance
        return

    display = _display.get()
    if display is None and not sys.stderr.isatty():
        if announce:
            print(f"{label}...", file=sys.stderr, flush=True)
        yield lambda amount: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with ExitStack() as cleanup:
        bars = display or cleanup.enter_context(
            Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        )
        cleanup.callback(_display.reset, _display.set(bars))
        task = bars.add_task(escape(label), total=total)
        cleanup.callback(bars.remove_task, task)
        yield lambda amount: bars.advance(task, amount)
