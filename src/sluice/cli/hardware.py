"""`sluice hardware`: what this machine offers."""

from dataclasses import asdict

import sluice
from sluice.cli import terminal
from sluice.cli.options import Json, Verbose


def hardware(as_json: Json = False, verbose: Verbose = False) -> None:
    """Show the GPUs, CPU, RAM, drives and RAID, within a container's limits."""
    machine = sluice.hardware()
    if as_json:
        terminal.print_json(asdict(machine) | {"default_threads": machine.cpu.threads})
    else:
        print(machine)
