"""A model's hyperparameters, whichever file format stated them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeConfig:
    """Rotary embedding with any scaling already applied: pair i turns by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies cosines and sines


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # "llama", "mistral", "qwen2" or "qwen3"
    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int  # rows of the embedding, which may be more than the tokenizer has tokens
    max_context: int
    norm_epsilon: float
    rope: RopeConfig
    windows: tuple[int, ...]  # each layer's sliding window; 0 for none
