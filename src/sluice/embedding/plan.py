"""Plans an encoder's memory. It has no cache, and all its weights are on its device."""

from typing import cast

from sluice.checkpoint import Checkpoint
from sluice.embedding.layers import Encoder
from sluice.embedding.runner import TABLE_FIELDS
from sluice.kernels.backend import Backend
from sluice.kernels.encoding import Pooling
from sluice.kernels.offload.usage import ByTier
from sluice.kernels.operands import Limits
from sluice.layers.parameters import FLOAT_BYTES, Parameters
from sluice.planner.budget import Budget, CrowdedError, Held, Host
from sluice.planner.dry_run import CacheSizes, DryRun
from sluice.planner.plan import DEFAULT_MAX_BATCH, HOST_GROWTH_BYTES, TOKEN_MARGIN_BYTES, MemoryPlan
from sluice.settings import Settings
from sluice.specs.config import block_limits

MAX_SHARES = 8
REMEDY = ", lower --context or use a smaller quantization"


def step_rows(backend: Backend, threads: int) -> int:
    """Return the tokens that a step is filled to. Each thread of a CPU can then keep to its own share."""
    assert backend.encoding
    return backend.encoding.step_rows or backend.preferred_rows * min(threads, MAX_SHARES)


def plan_encoder(checkpoint: Checkpoint, backend: Backend, settings: Settings, host: Host) -> MemoryPlan:
    """Raise `CrowdedError` if the model would fit alone, but not beside the process's others."""
    config, capacity = checkpoint.config, backend.device_capacity()
    context = settings.context or config.max_context
    parameters = Parameters(checkpoint, backend, context)
    Encoder(parameters, Pooling.MEAN)
    needs, rows = parameters.requirements, backend.bucket(max(context, step_rows(backend, settings.threads)))
    limits = Limits(
        rows=rows,
        outputs=rows if capacity is None else 1,  # A card would set scratch aside for so many rows of logits.
        context=context,
        width=needs.widest,
        matrix_elements=needs.largest_matmul,
        weight_bytes=needs.matrix_bytes,
        vocabulary=config.vocabulary,
        hidden_size=config.hidden_size,
        **block_limits([config]),
    )
    row_bytes = (config.hidden_size + sum(TABLE_FIELDS)) * FLOAT_BYTES + sum(needs.activation_bytes.values())
    parts = {
        "weights": needs.matrix_bytes + needs.float_bytes,
        "activations": rows * row_bytes,
        "scratch": backend.scratch_bytes(limits),
    }
    host_parts = {
        "tokenizer": config.vocabulary * TOKEN_MARGIN_BYTES,
        "runtime": host.resident + HOST_GROWTH_BYTES[settings.device],
    }
    others, ram = host.others or Held(0, 0), Budget("RAM", host.capacity, settings.ram, margin=0)
    if capacity is None:
        parts, host_parts, device = parts | host_parts, {}, ram
        demands = [(ram, sum(parts.values()), others.ram)]
    else:
        parts["runtime"] = backend.runtime_bytes()
        shared = parts["runtime"] if others.vram else 0  # The capacity and the others' plans both count it.
        device = Budget("VRAM", capacity + others.vram - shared, settings.vram, margin=0)
        demands = [
            (device, sum(parts.values()) + others.vram, others.vram),
            (ram, sum(host_parts.values()), others.ram),
        ]
    for budget, total, held in demands:
        budget.check(checkpoint.name, total - held, REMEDY)
    if any(held and not budget.spare(total) for budget, total, held in demands):
        raise CrowdedError(f"{checkpoint.name} does not fit beside the models that are loaded")
    return MemoryPlan(
        model=checkpoint.name,
        device=settings.device,
        context=context,
        cache_tokens=0,
        cache=CacheSizes(pages=0, slots=0),
        max_batch=settings.max_batch or DEFAULT_MAX_BATCH,
        parts=parts,
        budget=device.total,
        limits=limits,
        dense=ByTier(ram=parts["weights"]) if capacity is None else ByTier(vram=parts["weights"]),
        experts=ByTier(),
        host_parts=host_parts,
        host_budget=ram.total if host_parts else 0,
        tree_rows=0,
        scorer=None,
        dry_run=cast(DryRun, None),  # Only a decoder's loading and its forecast read this.
    )
