"""What the kernel tests need to make weights and steps."""

import torch

from sluice.kernels.step import PAGE_TOKENS, Step, StepLayout

PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
HALF_FIELDS = {"Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}  # offsets; else just 0


def step_tables(ops, limits, *spans):
    """A step on the back end's device, padded as the runner would pad it."""
    step, layout = Step(spans), StepLayout(limits.rows, limits.outputs, limits.context // PAGE_TOKENS)
    flat, rows = layout.allocate(torch.device("cpu")), ops.bucket(step.rows)
    layout.write(step, flat.numpy(), rows)
    return layout.views(flat.to(ops.device), rows, ops.bucket(step.outputs))
