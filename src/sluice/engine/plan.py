"""One plan for all the memory a model will use, made before any of it is allocated."""

import math
import os
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from sluice.checkpoint import Checkpoint, open_checkpoint
from sluice.engine.hardware import available_ram, resident_ram
from sluice.engine.runner import runner_bytes
from sluice.engine.settings import MIB, Settings, check_settings, create_backend
from sluice.errors import CapacityError, InputError
from sluice.kernels.backend import Backend
from sluice.kernels.operands import Limits
from sluice.kernels.step import PAGE_TOKENS
from sluice.layers.parameters import FLOAT_BYTES, Parameters
from sluice.models import build_model
from sluice.sampling.slots import sampler_bytes
from sluice.state.kv import pages_for

DEFAULT_CONTEXT = 8192
DEFAULT_MAX_BATCH = 32
MIN_SNAPSHOTS = 3  # for one conversation: after its system prompt, its question and its last tool result
MIN_CHUNK_TOKENS = 64
MIN_OUTPUTS = 32  # rows of logits, so that `Engine.logits` is quick at any max_batch
KV_ELEMENT_BYTES = 2
DRIFT_BYTES = 16 * MIB  # how much the process's own size may differ on the next run

# Full contexts in a cache of "auto" size, if they fit half of the spare memory.
MAX_AUTO_CONTEXTS = {"cpu": 4, "cuda": 32}

# What the process grows by after planning, besides the parts: the tokenizer, staging buffers and Python.
HOST_GROWTH_BYTES = {"cpu": 200 * MIB, "cuda": 900 * MIB}

# Activations and scratch. A wide model gets shorter prompt chunks rather than more than this.
MAX_WORKING_BYTES = {"cpu": 128 * MIB, "cuda": 544 * MIB}


@dataclass(frozen=True)
class MemoryPlan:
    """`parts` and `budget` are bytes of the device's memory: VRAM on cuda, RAM on cpu."""

    model: str
    device: str
    context: int
    cache_tokens: int
    cache_pages: int
    max_batch: int
    state_slots: int  # of recurrent state, running and snapshots; 0 if the model has none
    parts: dict[str, int]
    budget: int
    limits: Limits

    @property
    def chunk_tokens(self) -> int:
        return self.limits.rows

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def plan_model(model: str | os.PathLike[str], **choices: Any) -> MemoryPlan:
    """The plan that `Engine(model, **choices)` would follow. No weights are read."""
    settings = check_settings(choices)
    with (
        closing(open_checkpoint(model, quant=settings.quant)) as checkpoint,
        closing(create_backend(settings)) as backend,
    ):
        return make_plan(checkpoint, backend, settings)


def make_plan(checkpoint: Checkpoint, backend: Backend, settings: Settings) -> MemoryPlan:
    """The plan with the longest prompt chunk that fits, and then as many recurrent states as do."""
    config = checkpoint.config
    context, cache_tokens = _choose_context(checkpoint, settings)
    survey = Parameters(checkpoint, backend)
    build_model(survey, config, context)
    needs = survey.needs

    host_bytes = resident_ram() + HOST_GROWTH_BYTES[settings.device]
    host_capacity = resident_ram() + available_ram()
    device_capacity = backend.device_capacity()
    if device_capacity is None:
        memory, runtime = _Memory("RAM", host_capacity, settings.ram), host_bytes
    else:
        _Memory("RAM", host_capacity, settings.ram).check(checkpoint, host_bytes, "")
        memory, runtime = _Memory("VRAM", device_capacity, settings.vram), backend.runtime_bytes()

    outputs = backend.bucket(max(MIN_OUTPUTS, settings.max_batch or DEFAULT_MAX_BATCH))
    fewest_rows = backend.bucket(max(MIN_CHUNK_TOKENS, outputs))
    limits = Limits(
        rows=backend.bucket(max(fewest_rows, min(backend.preferred_rows, cache_tokens))),
        outputs=outputs,
        context=context,
        width=needs.widest,
        matrix_elements=needs.largest_product,
        heads=config.heads,
        head_size=config.head_size,
        vocabulary=config.vocabulary,
        hidden_size=config.hidden_size,
        weight_bytes=needs.matrix_bytes,
        delta=config.delta,
        experts=config.experts,
        latent=config.latent,
    )
    token_bytes = needs.cache_layers * math.prod(needs.cache_cell) * KV_ELEMENT_BYTES
    state_bytes = needs.recurrent_layers * needs.state_floats * FLOAT_BYTES
    # A snapshot shares its conversation's pages but for the last, which is only partly filled.
    pages = pages_for(cache_tokens) + (MIN_SNAPSHOTS if state_bytes else 0)

    def sizes(limits: Limits, max_batch: int, slots: int) -> dict[str, int]:
        return {
            "weights": needs.matrix_bytes + needs.float_bytes,
            "KV cache": pages * PAGE_TOKENS * token_bytes,
            **({"recurrent state": slots * state_bytes} if slots else {}),
            "activations": runner_bytes(limits, needs.activation_bytes),
            "scratch": backend.scratch_bytes(limits),
            "sampler": sampler_bytes(max_batch, config.vocabulary),
            "runtime": runtime,
        }

    seatings = _seatings(settings.max_batch, recurrent=state_bytes > 0)
    while True:
        parts = sizes(limits, *seatings[-1])
        modest = parts["activations"] + parts["scratch"] <= MAX_WORKING_BYTES[settings.device]
        if (modest and sum(parts.values()) <= memory.budget) or limits.rows == fewest_rows:
            break
        limits = replace(limits, rows=backend.bucket(max(fewest_rows, limits.rows // 2)))

    least, remedy = sum(parts.values()), f", lower --context from {context} ({_mib(parts['KV cache'])} MiB)"
    if state_bytes and (settings.max_batch or 1) > 1:
        remedy += f", lower max_batch or --batch from {settings.max_batch} ({_mib(state_bytes)} MiB each)"
    memory.check(checkpoint, least, f"{remedy}, or use a smaller quantization")
    # States beyond the fewest are a convenience, so they leave half of what is spare to other programs.
    allowance = (least + memory.budget) // 2
    max_batch, slots = next(each for each in seatings if sum(sizes(limits, *each).values()) <= allowance)
    if settings.roomy_cache and token_bytes:
        spare = (memory.budget - sum(sizes(limits, max_batch, slots).values())) // 2
        wanted = (min(max_batch, MAX_AUTO_CONTEXTS[settings.device]) - 1) * pages_for(context)
        extra = min(wanted, spare // (PAGE_TOKENS * token_bytes))
        pages, cache_tokens = pages + extra, cache_tokens + extra * PAGE_TOKENS
    return MemoryPlan(
        checkpoint.name,
        settings.device,
        context,
        cache_tokens,
        pages,
        max_batch,
        slots,
        sizes(limits, max_batch, slots),
        memory.budget,
        limits,
    )


def _seatings(max_batch: int | None, *, recurrent: bool) -> list[tuple[int, int]]:
    """Choices of the sequences that run at once and the slots of recurrent state, from best to smallest.

    At best each sequence has a slot to run in and one for a snapshot.
    """
    if not recurrent:
        return [(max_batch or DEFAULT_MAX_BATCH, 0)]
    if max_batch is None:
        return [(batch, batch + max(batch, MIN_SNAPSHOTS)) for batch in range(DEFAULT_MAX_BATCH, 0, -1)]
    snapshots = range(max(max_batch, MIN_SNAPSHOTS), MIN_SNAPSHOTS - 1, -1)
    return [(max_batch, max_batch + count) for count in snapshots]


def _choose_context(checkpoint: Checkpoint, settings: Settings) -> tuple[int, int]:
    """The longest sequence, and the tokens in the KV pool that all sequences share."""
    longest = checkpoint.config.max_context
    context = settings.context or min(DEFAULT_CONTEXT, longest, settings.cache_tokens or longest)
    if context > longest:
        raise InputError(f"context is {context}, but {checkpoint.name} allows {longest}; give that or less")
    cache_tokens = settings.cache_tokens or context
    if cache_tokens < context:
        raise InputError(f"cache_tokens is {cache_tokens}; give at least the context, {context}")
    return context, pages_for(cache_tokens) * PAGE_TOKENS


def _mib(size: int) -> int:
    return -(-size // MIB)


@dataclass(frozen=True)
class _Memory:
    name: str
    capacity: int
    limit: int | None

    @property
    def budget(self) -> int:
        return min(self.capacity, self.limit or self.capacity)

    def check(self, checkpoint: Checkpoint, needed: int, other_remedies: str) -> None:
        if needed <= self.budget:
            return
        flag = f"--{self.name.lower()}"
        if needed > self.capacity:
            shortage = f"only {self.capacity // MIB} MiB are free; close other programs"
        else:
            shortage = f"{flag} allows {self.budget // MIB}; raise {flag} to {_mib(needed + DRIFT_BYTES)}"
        raise CapacityError(
            f"{checkpoint.name} needs {_mib(needed)} MiB of {self.name}, but {shortage}{other_remedies}"
        )
