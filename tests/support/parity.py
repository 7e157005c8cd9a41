"""Compares an engine's logits with those of transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from engines import paused, random_tokens, watch_steps

from sluice.engine import loaded
from sluice.specs.blocks import Attention

PROMPT = random_tokens(200)  # It exceeds three pages, Mistral's window and Llama 3's original context.
LARGEST_ERROR = 0.06  # Float16 activations give about 0.01, and a mean of 0.0015.
MEAN_ERROR = 0.006
SANDWICH_SLACK = 1.5  # Norms of the blocks' outputs make a tiny model's errors about five times as large.


def agrees(logits, expected, engine=None):
    blocks = engine._loaded.loop._runner._model.config.blocks(Attention) if engine else ()
    error = (logits - expected).abs() / (SANDWICH_SLACK if any(block.post_norm for block in blocks) else 1)
    return bool(error.max() < LARGEST_ERROR and error.mean() < MEAN_ERROR)


def assert_agrees(engine, expected, manner):
    logits = engine.logits(PROMPT[: len(expected)])
    error = (logits - expected).abs()
    assert (logits.dtype, logits.shape) == (torch.float32, expected.shape)
    errors = f"largest error {error.max():.4f}, mean {error.mean():.4f}"
    assert agrees(logits, expected, engine), f"{manner}: {errors}"


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def logits_in_one_batch(engine, prompts):
    loop, submitted = engine._loaded.loop, threading.Semaphore(0)
    steps, submit = watch_steps(engine), loop.submit

    def counted(*requests):
        submit(*requests)
        submitted.release()

    with ThreadPoolExecutor(len(prompts)) as pool, mock.patch.object(loop, "submit", counted), paused(engine):
        results = [pool.submit(engine.logits, prompt) for prompt in prompts]
        assert all(submitted.acquire(timeout=60) for _ in prompts)
    assert max(len(step.spans) for step in steps) == len(prompts)
    return [result.result() for result in results]


def alter_checkpoints(monkeypatch, change):
    """From now on, engines load `change(checkpoint)`."""
    opened = loaded.open_model
    monkeypatch.setattr(loaded, "open_model", lambda model, settings: change(opened(model, settings)))
