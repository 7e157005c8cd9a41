"""The `sluice` command. Commands import the engine only when they run, so `--help` never loads torch."""

from sluice.cli.app import main

__all__ = ["main"]
