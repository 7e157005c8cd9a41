"""Tables of options. A table is a frozen dataclass, each of whose fields is declared with `option`.

The command line's flags and help, the Python keywords and the checks all come from that one declaration.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

Check = Callable[[str, Any], Any]  # takes an option's name and value; returns the parsed value or raises


@dataclass(frozen=True)
class Option:
    """One option. Its flag is its name with hyphens, so `tree_budget` is `--tree-budget`."""

    panel: str  # the title of its section of `--help`
    metavar: str | None  # None for a switch, which also gets a `--no-` form unless it is off by default
    help: str  # "{default}" in it stands for `default`
    check: Check = lambda name, value: value
    flag_type: Any = str  # the type that the command line reads, before `check` parses it
    default: Any = None  # a value as a user would give it, or a function that returns the parsed value
    alias: str | None = None  # a shorter spelling of the flag
    needs: str | None = None  # another option, without which this one is refused
    refusal: str = ""  # the reason and the remedy that the Python API gives in that case

    def resolve(self, name: str, value: object) -> Any:
        """Return the checked `value`, or the default if it is None."""
        if value is None and callable(self.default):
            return self.default()
        value = self.default if value is None else value
        return None if value is None else self.check(name, value)


def option(*arguments: Any, **keywords: Any) -> Any:
    """Declare a field of a table. The arguments are those of `Option`."""
    return field(kw_only=True, metadata={Option: Option(*arguments, **keywords)})


def spelling(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def options_of(table: type) -> dict[str, Option]:
    return {entry.name: entry.metadata[Option] for entry in fields(table) if entry.metadata}
