"""The op interface. `reference/` states what each op computes; `cuda/` and `cpu/` do it fast.

Ops allocate nothing and return nothing. They are called only while `record` runs, on contiguous tensors
that outlive the recording, and read all that changes between steps from those tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sluice.kernels.operands import AttentionSpec, Limits, Matrix, Norm, SamplerState
from sluice.kernels.step import PAGE_TOKENS, StepBuffers
from sluice.quant.weight import Weight

Recording = Callable[[], None]

COLUMN_MULTIPLE = 8  # of every matrix's columns
HEAD_MULTIPLE = 16  # of every head size
MAX_HEAD_SIZE = 256
NO_TOKEN = -1  # what `sample` gives when a row has a NaN, or its best logit is not finite


class Backend(ABC):
    """Creating a back end and asking it for sizes allocates nothing, so a plan can come first."""

    device: torch.device
    description: str
    activation_dtype: torch.dtype = torch.float32
    asynchronous = False  # whether a recording returns before its work is done
    preferred_rows = 512  # the prompt chunk beyond which prefill gets no faster
    warm_rows: tuple[int, ...] = (1,)  # step sizes that between them use every kernel

    # Memory

    def matrix_bytes(self, weight: Weight) -> int:
        """The memory that `load_matrix` keeps."""
        return weight.nbytes

    def scratch_bytes(self, limits: Limits) -> int:
        """The memory that `reserve` keeps."""
        return 0

    def runtime_bytes(self) -> int:
        """Device memory that the driver and libraries take. Host memory is not counted here."""
        return 0

    def device_capacity(self) -> int | None:
        """The device memory this process could hold in all, or None if the device is the host."""
        return None

    def device_usage(self) -> int | None:
        """The device memory this process holds, as the driver sees it, or None if the device is the host."""
        return None

    @abstractmethod
    def reserve(self, limits: Limits) -> None:
        """Allocate scratch memory. Called once, before any matrix is loaded or op recorded."""

    @abstractmethod
    def load_matrix(self, weight: Weight) -> Matrix: ...

    def allocate_cache(self, layers: int, pages: int, kv_heads: int, head_size: int) -> Tensor:
        """float16 `[layers, pages, 2, kv_heads, PAGE_TOKENS, head_size]`, keys then values.

        Cells that no token has been written to may hold anything, NaN included.
        """
        shape = (layers, pages, 2, kv_heads, PAGE_TOKENS, head_size)
        return torch.empty(shape, dtype=torch.float16, device=self.device)

    def allocate_shared(self, *shape: int) -> Tensor:
        """Zeroed int32 host memory that kernels can read and write while the host does."""
        return torch.zeros(shape, dtype=torch.int32)

    @abstractmethod
    def close(self) -> None:
        """Free scratch memory and threads."""

    # Execution

    def bucket(self, rows: int) -> int:
        """The row count of the recording that serves a step of `rows` tokens."""
        return rows

    @abstractmethod
    def record(self, ops: Callable[[], None]) -> Recording:
        """Call `ops`, which calls the ops below, and return a function that performs them. None runs yet."""

    def fence(self) -> Callable[[], None]:
        """A function that blocks until all the work started so far is done."""
        return lambda: None

    # Ops

    @abstractmethod
    def embed(self, table: Matrix, step: StepBuffers, last: Tensor, out: Tensor) -> None:
        """float32 `out[r]` = the table row of row r's token. Token -1 - s stands for `last[s]`."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """`out` = (or +=) `norm(x) @ concatenate(matrices).T + bias`. The matrices' formats may differ.

        `x` is float32 with a norm and `activation_dtype` without. `out` may be either, and is float32
        when accumulating.
        """

    @abstractmethod
    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, out: Tensor, *, norm: Norm) -> None:
        """`out` = `silu(norm(x) @ gate.T) * (norm(x) @ up.T)`, from float32 to `activation_dtype`."""

    @abstractmethod
    def attention(
        self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, step: StepBuffers, out: Tensor
    ) -> None:
        """Norm and rotate, store the new keys and values in one layer's `cache`, and attend causally.

        A row of `qkv` holds all query heads, then key heads, then value heads; it may be overwritten.
        `out` is `[rows, heads * head_size]`. Its padding rows are unspecified.
        """

    @abstractmethod
    def gather(self, x: Tensor, step: StepBuffers, out: Tensor) -> None:
        """float32 `out[o]` = the row of `x` that output o names."""

    @abstractmethod
    def sample(
        self, logits: Tensor, step: StepBuffers, state: SamplerState, masks: Tensor | None, out: Tensor
    ) -> None:
        """Pick a token for each used output into int32 `out`, and note it in the output's slot.

        `logits`, float32 `[outputs, vocabulary]`, may be overwritten. Token t of output o is allowed when
        bit t % 32 of `masks[o, t // 32]` is set. `masks` comes from `allocate_shared`.
        """

    @abstractmethod
    def signal(self, flags: Tensor) -> None:
        """Add one to `Flag.REQUESTED`, once all earlier work is visible to the host."""

    @abstractmethod
    def wait(self, flags: Tensor, timeout_s: float) -> None:
        """Hold later ops until `Flag.ANSWERED` reaches `Flag.REQUESTED`, or else set `Flag.TIMED_OUT`."""
