"""How busy an engine is, and what it holds."""

from dataclasses import dataclass

from sluice.errors import SluiceError


@dataclass(frozen=True)
class Status:
    """The figures are read while the loop runs, so they may be a step apart.

    Pages and states are `held` when the prefix cache does not account for them. An idle engine holds none.
    """

    failure: SluiceError | None = None  # the error that stopped the engine or ended its last step
    running: int = 0
    waiting: int = 0
    max_batch: int = 0
    total_pages: int = 0
    used_pages: int = 0
    held_pages: int = 0
    held_states: int = 0
    preemptions: int = 0
    ram_pages: int = 0  # KV pages that have moved from VRAM to RAM; `used_pages` leaves them out
    ram_states: int = 0
    spilled_pages: int = 0  # KV pages moved to RAM since loading
    restored_pages: int = 0
    prefill_tokens: int = 0  # prompt tokens computed since loading, which leaves out cached ones
    decode_tokens: int = 0  # tokens generated since loading
