"""The dimensions of published models."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Shape:
    """`architecture` is GGUF's name for it; `tied` models use their embedding as the output matrix."""

    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope_base: float
    norm_epsilon: float = 1e-5
    tied: bool = False


SHAPES = {
    "llama-3.1-8b": Shape(
        architecture="llama",
        layers=32,
        hidden=4096,
        feed_forward=14336,
        heads=32,
        kv_heads=8,
        head_size=128,
        vocabulary=128256,
        context=131072,
        rope_base=5e5,
    ),
    "qwen3-0.6b": Shape(
        architecture="qwen3",
        layers=28,
        hidden=1024,
        feed_forward=3072,
        heads=16,
        kv_heads=8,
        head_size=128,
        vocabulary=151936,
        context=40960,
        rope_base=1e6,
        norm_epsilon=1e-6,
        tied=True,
    ),
    "smollm2-135m": Shape(
        architecture="llama",
        layers=30,
        hidden=576,
        feed_forward=1536,
        heads=9,
        kv_heads=3,
        head_size=64,
        vocabulary=49152,
        context=8192,
        rope_base=1e5,
        tied=True,
    ),
}
