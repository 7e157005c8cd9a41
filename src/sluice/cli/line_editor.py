"""Reads the lines of a chat at a terminal, and keeps them between runs. Importing it is slow."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from sluice.cli import terminal
from sluice.cli.text_input import typed_text

HISTORY_VARIABLE = "SLUICE_HISTORY"
_OFF = ("off", "0", "no", "false")


def typed_lines() -> Iterator[str]:
    """The editor draws on standard error, so answers can be redirected."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        "> ", key_bindings=keys, history=line_history(), output=create_output(sys.stderr)
    )
    while True:
        try:
            yield typed_text(editor.prompt())
        except KeyboardInterrupt:
            terminal.note("Type /bye or press Ctrl-D to leave.")
        except EOFError:
            return


def line_history() -> History:
    if os.environ.get(HISTORY_VARIABLE, "on").strip().lower() in _OFF:
        return InMemoryHistory()
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "sluice" / "history"
    try:
        _make_private(path)
    except OSError as error:
        _warn(path, error)
        return InMemoryHistory()
    return _PrivateHistory(path)


class _PrivateHistory(FileHistory):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    def store_string(self, string: str) -> None:
        try:
            _make_private(self._path)  # The user may have deleted it meanwhile.
            super().store_string(typed_text(string))
        except OSError as error:
            _warn(self._path, error)


def _make_private(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(0o600)


def _warn(path: Path, error: OSError) -> None:
    terminal.warning(f"cannot keep lines in {path} ({error.strerror}); {HISTORY_VARIABLE}=off stops trying")
