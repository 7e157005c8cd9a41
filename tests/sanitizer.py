"""What the tests do differently under `make sanitize`."""

import os

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


def keep_weights_apart():
    """In one arena, a read past a matrix would land in the next one, unnoticed."""
    from sluice.kernels.cpu.arena import Arena

    start = Arena.__init__
    Arena.__init__ = lambda arena, expected_bytes: start(arena, 0)
