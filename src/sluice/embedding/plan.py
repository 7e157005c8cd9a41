"""Plans an encoder's memory. It has no cache, and all its weights are in RAM."""

from typing import cast

from sluice.checkpoint import Checkpoint
from sluice.embedding.layers import Encoder
from sluice.kernels.backend import Backend
from sluice.kernels.encoding import Pooling
from sluice.kernels.offload.usage import ByTier
from sluice.kernels.operands import Limits
from sluice.kernels.step import ROW_FIELDS, SPAN_FIELDS
from sluice.layers.parameters import FLOAT_BYTES, Parameters
from sluice.planner.budget import Budget, CrowdedError, Host
from sluice.planner.dry_run import CacheSizes, DryRun
from sluice.planner.plan import DEFAULT_MAX_BATCH, HOST_GROWTH_BYTES, TOKEN_MARGIN_BYTES, MemoryPlan
from sluice.settings import Settings
from sluice.specs.config import block_limits

MAX_SHARES = 8
TABLE_WORDS = ROW_FIELDS + SPAN_FIELDS + 2  # A row also has a position and a token type.


def step_rows(backend: Backend, threads: int) -> int:
    """Return the tokens that a step is filled to. Each thread can then keep to its own share of them."""
    return backend.preferred_rows * min(threads, MAX_SHARES)


def plan_encoder(checkpoint: Checkpoint, backend: Backend, settings: Settings, host: Host) -> MemoryPlan:
    """Raise `CrowdedError` if the model would fit alone, but not beside the process's others."""
    config = checkpoint.config
    context = settings.context or config.max_context
    parameters = Parameters(checkpoint, backend, context)
    Encoder(parameters, Pooling.MEAN)
    needs, rows = parameters.requirements, max(context, step_rows(backend, settings.threads))
    limits = Limits(
        rows=rows,
        outputs=rows,
        context=context,
        width=needs.widest,
        matrix_elements=needs.largest_matmul,
        weight_bytes=needs.matrix_bytes,
        vocabulary=config.vocabulary,
        hidden_size=config.hidden_size,
        **block_limits([config]),
    )
    row_bytes = (config.hidden_size + TABLE_WORDS) * FLOAT_BYTES + sum(needs.activation_bytes.values())
    parts = {
        "weights": needs.matrix_bytes + needs.float_bytes,
        "activations": rows * row_bytes,
        "scratch": backend.scratch_bytes(limits),
        "tokenizer": config.vocabulary * TOKEN_MARGIN_BYTES,
        "runtime": host.resident + HOST_GROWTH_BYTES["cpu"],
    }
    budget, total = Budget("RAM", host.capacity, settings.ram, margin=0), sum(parts.values())
    others = host.others.ram if host.others else 0
    budget.check(checkpoint.name, total - others, ", lower --context or use a smaller quantization")
    if others and not budget.spare(total):
        raise CrowdedError(f"{checkpoint.name} does not fit beside the models that are loaded")
    return MemoryPlan(
        model=checkpoint.name,
        device="cpu",
        context=context,
        cache_tokens=0,
        cache=CacheSizes(pages=0, slots=0),
        max_batch=settings.max_batch or DEFAULT_MAX_BATCH,
        parts=parts,
        budget=budget.total,
        limits=limits,
        dense=ByTier(ram=parts["weights"]),
        experts=ByTier(),
        host_parts={},
        host_budget=0,
        tree_rows=0,
        scorer=None,
        dry_run=cast(DryRun, None),  # Only a decoder's loading and its forecast read this.
    )
