"""What the machine has, and how much of it this process may use. Nothing here imports torch."""

from sluice.engine.hardware.inventory import Hardware, detect
from sluice.engine.hardware.memory import available_ram, forget_peak_ram, peak_ram, resident_ram
from sluice.engine.hardware.processors import default_threads

__all__ = [
    "Hardware",
    "available_ram",
    "default_threads",
    "detect",
    "forget_peak_ram",
    "peak_ram",
    "resident_ram",
]
