"""The context that a command creates while it imports torch."""

import subprocess
import sys

from backends import needs_gpu
from servers import ENVIRONMENT

SCRIPT = """
from sluice.kernels.cuda.runtime import context

with context.early_context():
    import torch
    from cuda.bindings import driver

    assert list(context._used_before) == [f"GPU-{torch.cuda.get_device_properties(0).uuid}"]
    assert driver.cuDevicePrimaryCtxGetState(0)[-1]
    ones = torch.ones(4, device="cuda")
assert ones.sum().item() == 4
"""


@needs_gpu
def test_cuda_torch_takes_over_the_early_context():
    ran = subprocess.run([sys.executable, "-c", SCRIPT], env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
