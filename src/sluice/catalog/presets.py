"""What is stored with a model to shape its answers: generation options, a system prompt and messages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sluice.util.fields import Fields

SAMPLING_KEYS = {  # from our names, which are generation_config.json's, to GGUF's
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True)
class Preset:
    """What Ollama keeps beside a model's weights."""

    options: Mapping[str, Any] = field(default_factory=dict)  # under the names that `Engine.chat` takes
    ignored: Mapping[str, Any] = field(default_factory=dict)  # the other parameters, under Ollama's names
    system: str = ""
    messages: tuple[Mapping[str, str], ...] = ()  # These open every conversation.
    go_template: str = ""  # the chat template for weights that have none in Jinja


def sampling_from_json(generation: Fields) -> dict[str, float]:
    return {name: sampling_value(generation, name) for name in SAMPLING_KEYS if name in generation}


def sampling_from_gguf(metadata: Fields) -> dict[str, float]:
    stated = metadata.under("general.sampling")
    return {name: sampling_value(stated, key) for name, key in SAMPLING_KEYS.items() if key in stated}


def sampling_value(stated: Fields, key: str) -> float:
    """Some models switch a setting off with -1, and GGUF's float32 turns 0.6 into 0.60000002."""
    value = max(round(stated.number(key, above=-math.inf), 6), 0.0)
    return int(value) if key == "top_k" else value
