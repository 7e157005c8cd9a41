"""Launches of `sample.cu` and `score.cu`, which turn logits into tokens and log-probabilities."""

import torch
from torch import Tensor

from sluice.kernels.cuda.runtime.driver import Card
from sluice.kernels.cuda.runtime.launch import Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights.strips import WARP
from sluice.kernels.operands import SamplerState
from sluice.kernels.scores import MAX_TOP
from sluice.kernels.step import StepBuffers
from sluice.util.arena import Layout, layout_bytes
from sluice.util.rounding import ceil_div

ADJUST_THREADS, ROW_THREADS = 256, 512
SEGMENT = 128  # the logits that share a peak
HISTOGRAM_BYTES = 2048 * 12
SURVEY_BLOCKS_PER_MULTIPROCESSOR = 2
RESERVED_ROWS = 16  # More rows are sampled at once only if other ops' scratch leaves room for them.

SUMMARY_THREADS, SCORE_THREADS = 256, 1024
SUMMARY_LOGITS, SUMMARY_BYTES = 256, 16  # a `Segment` of segments.cuh


def op_layouts(outputs: int, vocabulary: int) -> list[Layout]:
    return [_sample_layout(min(outputs, RESERVED_ROWS), vocabulary), summaries_layout(outputs, vocabulary)]


def _sample_layout(outputs: int, vocabulary: int) -> Layout:
    segments = outputs, ceil_div(vocabulary, SEGMENT)
    return [
        (torch.float32, (outputs, vocabulary)),
        (torch.float32, segments),
        (torch.int64, segments),
        (torch.uint8, (outputs, HISTOGRAM_BYTES)),
    ]


def summaries_layout(rows: int, vocabulary: int) -> Layout:
    return [(torch.uint8, (rows, ceil_div(vocabulary, SUMMARY_LOGITS), SUMMARY_BYTES))]


def sample(
    card: Card,
    scratch: Scratch,
    logits: Tensor,
    step: StepBuffers,
    state: SamplerState,
    masks: Tensor | None,
    out: Tensor,
) -> list[Launch]:
    group, vocabulary = logits.shape
    while group > 1 and layout_bytes(_sample_layout(group, vocabulary)) > len(scratch.temporaries):
        group = ceil_div(group, 2)
    module, borrowed = Module.of("sample.cu", TREES=step.trees), _sample_layout(group, vocabulary)
    slots = state.settings, state.seeds, state.bias, state.counts, state.last
    threads, launches = ceil_div(vocabulary, SEGMENT) * WARP, list[Launch]()
    for first in range(0, len(logits), group):
        rows, allowed = min(group, len(logits) - first), None if masks is None else masks[first:]
        inputs = logits[first:], *scratch.borrow(borrowed), step.rows, step.spans, step.outputs[first:]
        arguments = *inputs, *slots, allowed, out[first:], vocabulary
        shares = max(1, SURVEY_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors // rows)
        adjusting, surveying = ceil_div(threads, ADJUST_THREADS), min(ceil_div(threads, ROW_THREADS), shares)
        launches += (
            Launch(module, "adjust_logits", (adjusting, rows, 1), ADJUST_THREADS, arguments),
            Launch(module, "survey_logits", (surveying, rows, 1), ROW_THREADS, arguments),
            Launch(module, "draw_token", (rows, 1, 1), ROW_THREADS, arguments),
        )
    return launches


def score(scratch: Scratch, logits: Tensor, tokens: Tensor, out: Tensor) -> list[Launch]:
    rows, vocabulary = logits.shape
    (summaries,) = scratch.borrow(summaries_layout(rows, vocabulary))
    segments, arguments = summaries.shape[1], (logits, summaries, tokens, out, vocabulary)
    module = Module.of("score.cu", MAX_TOP=MAX_TOP, THREAD_SEGMENTS=ceil_div(segments, SCORE_THREADS))
    grid = ceil_div(segments * WARP, SUMMARY_THREADS), rows, 1
    return [
        Launch(module, "summarize_rows", grid, SUMMARY_THREADS, arguments),
        Launch(module, "score_tokens", (rows, 1, 1), SCORE_THREADS, arguments),
    ]
