"""What the recurrent ops share: the causal convolution, and the walks along chains and trees."""

from collections.abc import Callable

import torch
from torch import Tensor

from sluice.kernels.step import PADDING, StepBuffers, parents_of

Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from rows and a state to outputs and a state


def convolve(x: Tensor, weights: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Return one span's convolution, and the flat history after it."""
    inputs = torch.cat([history.view(-1, x.shape[1]), x])
    return (inputs.unfold(0, len(weights), 1) * weights.T).sum(-1), inputs[len(x) :].flatten()


def along_chains(advance: Advance, x: Tensor, states: Tensor, step: StepBuffers, out: Tensor) -> None:
    """Spans of one length advance together, which is several times faster for calibration's windows."""
    for count in set(step.spans[:, 1].tolist()) - {0}:
        first_rows, _, _, _, sources, targets = step.spans[step.spans[:, 1] == count].long().unbind(1)
        rows = first_rows[:, None] + torch.arange(count, device=x.device)
        starts = states[sources].masked_fill_(sources[:, None] == PADDING, 0)
        out[rows], states[targets] = torch.vmap(advance)(x[rows], starts)


def along_trees(
    advance: Advance, x: Tensor, states: Tensor, step: StepBuffers, traces: Tensor, out: Tensor
) -> None:
    """Run trees of drafts, and save the whole state after each row as its trace."""
    for first_row, count, _, _, source, _ in step.spans.tolist():
        for row, parent in enumerate(parents_of(step.rows[first_row : first_row + count]), first_row):
            state = states[source] if parent < 0 else traces[first_row + parent]
            out[row : row + 1], traces[row] = advance(x[row : row + 1], state)
