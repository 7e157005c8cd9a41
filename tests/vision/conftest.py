import functools

import llama_tools
import pytest
from tiny_vision import tiny_vlm


@pytest.fixture(scope="session")
def mmproj(tmp_path_factory):
    """From a kind of tiny model to the mmproj file that llama.cpp's converter writes for it."""

    @functools.cache
    def convert(kind, type="f32"):
        path = tmp_path_factory.mktemp("mmproj") / f"mmproj-{type}.gguf"
        return llama_tools.convert(tiny_vlm(kind), path, "--mmproj", "--outtype", type)

    return convert


@pytest.fixture(autouse=True)
def tiny_defaults(monkeypatch):
    """A GGUF does not state these, and the tiny models' processors have smaller ones."""
    monkeypatch.setattr("sluice.vision.towers.gemma4.USUAL_BUDGET", 70)
    monkeypatch.setattr("sluice.vision.towers.qwen.MIN_PIXELS", 1024)
