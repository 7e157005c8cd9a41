"""How a block's output joins the residual stream: directly, or through a sandwich norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sluice.kernels.operands import Matrix, Norm, Parallel
from sluice.kernels.shapes import GEGLU_DIVISOR, Glu
from sluice.layers.batch import Batch
from sluice.layers.parameters import Parameters


def output_norm(parameters: Parameters, name: str, epsilon: float, glu: Glu = Glu.SWIGLU) -> Norm:
    """Load the norm of a block's output. GeGLU's results are divided, and so must the epsilon be."""
    return parameters.norm(name, epsilon / GEGLU_DIVISOR**2 if glu is Glu.GEGLU else epsilon)


class Residual:
    def __init__(
        self,
        parameters: Parameters,
        layer: int,
        norm: str,
        epsilon: float,
        *,
        glu: Glu = Glu.SWIGLU,
        scaled: bool = False,
    ) -> None:
        """With an `epsilon`, the layer's tensor `norm` norms the output, which came through `glu`."""
        if not epsilon and (scaled or glu is Glu.GEGLU):
            raise parameters.refuse(f"layer {layer} needs a {norm} and has none; use another model")
        self._norm = output_norm(parameters, f"blk.{layer}.{norm}.weight", epsilon, glu) if epsilon else None
        self._scale = parameters.floats(f"blk.{layer}.layer_output_scale.weight") if scaled else None
        self.branch = parameters.activation(
            "qkv", parameters.config.hidden_size * bool(epsilon), torch.float32
        )

    def add_product(
        self, batch: Batch, x: Tensor, matrices: Sequence[Matrix], bias: Tensor | None = None
    ) -> None:
        """Record a block's last matmul, and add its result to the stream."""
        if self._norm is None:
            batch.ops.linear(x, matrices, batch.hidden, bias=bias, accumulate=True)
        else:
            batch.ops.linear(x, matrices, batch.view(self.branch), bias=bias, precise=False)
            self.add_normed(batch, batch.view(self.branch))

    def add_normed(self, batch: Batch, output: Tensor | Parallel) -> None:
        assert self._norm is not None
        batch.ops.rms_norm(output, self._norm, batch.hidden, accumulate=True, scale=self._scale)
