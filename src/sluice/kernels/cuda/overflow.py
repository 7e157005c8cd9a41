"""The launch of `source/overflow.cu`."""

from torch import Tensor

from sluice.kernels.cache import Cache
from sluice.kernels.cuda.launch import Launch, Module
from sluice.kernels.step import StepBuffers

MODULE = Module.of("overflow.cu")
THREADS, SLICES, STRIPES = 256, 4, 16
WORD_BYTES = 16


def staging_of(cache: Cache) -> Tensor | None:
    return cache.overflow.staging if cache.overflow and len(cache.overflow.staging) else None


def launches(cache: Cache, step: StepBuffers, window: int) -> list[Launch]:
    """What has to come before attention over one layer's `cache`."""
    if cache.overflow is None or (staging := staging_of(cache)) is None:
        return []
    if step.head_stride:
        raise ValueError("block-sparse attention cannot read pages in RAM; give it a cache without overflow")
    ram = cache.overflow.pages
    words = cache.shape.page_bytes // WORD_BYTES, ram.stride(0) // WORD_BYTES
    arguments = (step.spans, step.pages, ram, staging, len(step.spans), len(staging), window, *words)
    return [Launch(MODULE, "stage_pages", (SLICES, STRIPES, 1), THREADS, arguments)]
