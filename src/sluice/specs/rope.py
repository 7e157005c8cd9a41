"""Rotary position embeddings (RoPE). Each scaling rule is folded into plain frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from sluice.util.fields import Fields

MAX_CONTEXT = 1 << 31
DEFAULT_THETA = 10_000.0
# A GGUF may have these tensors, by which the plain frequencies are divided to give a field of `Rope`.
ROPE_DIVISORS = {
    "rope_freqs.weight": "frequencies",
    "rope_factors_long.weight": "frequencies",
    "rope_factors_short.weight": "short_frequencies",
}
UNTURNED = 1e30  # This divisor stands for a pair that does not turn.

Scaled = tuple[np.ndarray, float]  # the frequencies and their magnitude


@dataclass(frozen=True)
class RopeRule:
    """What a RoPE's frequencies came from, as far as GGUF has keys for it. Only conversion reads it."""

    kind: str  # Hugging Face's `rope_type`
    theta: float
    factor: float = 1.0

    # Only YaRN has these.
    trained_context: int = 0
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class Rope:
    """Pair i of a head's dimensions turns by the angle `position * frequencies[i]`. There may be none."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # the factor on cosines and sines
    rule: RopeRule | None = field(default=None, compare=False, repr=False)
    stride: int = field(default=0, kw_only=True)  # the distance within a pair, if not the number of pairs

    trained_context: int = 0  # This is the context before any scaling. It is set only for the two below.
    short_frequencies: tuple[float, ...] = ()  # LongRoPE uses these if the context is no longer than that.
    query_gain: float = 0.0  # Queries grow by `1 + query_gain * ln(1 + position // trained_context)`.

    def for_context(self, context: int) -> "Rope":
        """Choose LongRoPE's frequencies. Cached keys cannot change, so all sequences share one set."""
        short = self.short_frequencies if context <= self.trained_context else ()
        return replace(self, frequencies=short or self.frequencies, short_frequencies=())

    def first_pairs(self, count: int) -> "Rope":
        """Leave the later pairs unturned, as proportional RoPE does."""
        pairs = len(self.frequencies)
        return replace(self, frequencies=self.frequencies[:count], stride=pairs) if count < pairs else self

    @property
    def theta(self) -> float:
        if self.rule:
            return self.rule.theta
        first, second = (self.frequencies * 2)[:2]
        return (first / second) ** (self.stride or len(self.frequencies))


def rope_parameters(stated: Fields) -> Fields:
    """Newer configs have `rope_parameters`; older ones have `rope_scaling` beside top-level keys."""
    nested = stated.section("rope_scaling" if stated.get("rope_scaling") else "rope_parameters")
    if "full_attention" in nested or "sliding_attention" in nested:
        raise stated.unsupported("rope_parameters", "choose a model whose layers share one RoPE")
    context = stated.integer("max_position_embeddings", high=MAX_CONTEXT)
    defaults = {key: stated.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    defaults |= {"rope_type": nested.get("type"), "original_max_position_embeddings": context}
    values = defaults | {key: nested.get(key) for key in nested.values if key in nested}
    if "original_max_position_embeddings" in stated:  # transformers prefers this one to the nested one.
        values["original_max_position_embeddings"] = stated.get("original_max_position_embeddings")
    if "long_factor" in nested:  # Early Phi-3 configs call it su or yarn.
        values["rope_type"] = "longrope"
    return Fields(stated.source, values | {"max_position_embeddings": context})


def read_rope(parameters: Fields, rotary_size: int, *, query_gain: bool = False) -> Rope:
    """Only a family that asks for the `query_gain` may state one."""
    parameters.only("extrapolation_factor", 1)
    if not query_gain:
        parameters.only("llama_4_scaling_beta", 0)
    kind = parameters.text("rope_type", "default")
    if kind not in SCALINGS:
        raise parameters.unsupported("rope_type", f"choose a model whose RoPE is {', '.join(SCALINGS)}")
    plain = _theta(parameters) ** -(np.arange(0, rotary_size, 2) / rotary_size)
    frequencies, magnitude = SCALINGS[kind](plain, parameters)
    rope = Rope(tuple(frequencies.tolist()), magnitude, _rule(kind, parameters))
    if kind == "longrope":
        short = tuple((plain / _divisors(parameters, "short_factor", len(plain))).tolist())
        rope = replace(rope, trained_context=_trained_context(parameters), short_frequencies=short)
    if parameters.get("llama_4_scaling_beta"):
        gain = parameters.number("llama_4_scaling_beta")
        rope = replace(rope, trained_context=_trained_context(parameters), query_gain=gain)
    return rope


def scaled_context(parameters: Fields, stated: int) -> int:
    """Qwen's instructions for switching YaRN on leave the stated context at its unscaled value."""
    if parameters.get("rope_type") != "yarn":
        return stated
    return max(stated, min(int(parameters.number("factor") * _trained_context(parameters)), MAX_CONTEXT))


def yarn_score_gain(parameters: Fields) -> float:
    """Return the factor that DeepSeek puts on whole attention scores, and not just their rotated part."""
    if parameters.text("rope_type", "default") == "default" or not parameters.get("mscale_all_dim"):
        return 1.0
    return _gain(parameters, parameters.number("mscale_all_dim")) ** 2


def _rule(kind: str, parameters: Fields) -> RopeRule:
    theta = _theta(parameters)
    factor = 1.0 if kind in ("default", "longrope") else parameters.number("factor")
    if kind != "yarn":
        return RopeRule(kind, theta, factor)
    return RopeRule(kind, theta, factor, _trained_context(parameters), *_betas(parameters))


def _betas(parameters: Fields) -> tuple[float, float]:
    fast, slow = RopeRule.beta_fast, RopeRule.beta_slow
    return parameters.number("beta_fast", fast), parameters.number("beta_slow", slow)


def _gain(parameters: Fields, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(parameters.number("factor"), 1))


def _theta(parameters: Fields) -> float:
    return parameters.number("rope_theta", DEFAULT_THETA, above=1)


def _trained_context(parameters: Fields) -> int:
    return parameters.integer("original_max_position_embeddings", high=MAX_CONTEXT)


def _slowed(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Blend from the frequencies as they are, where `share` is 0 or less, to `factor` times slower at 1."""
    return frequencies * (1 + share.clip(0, 1) * (1 / factor - 1))


def _llama3(frequencies: np.ndarray, parameters: Fields) -> Scaled:
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = frequencies * _trained_context(parameters) / math.tau
    return _slowed(frequencies, parameters.number("factor"), (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(frequencies: np.ndarray, parameters: Fields) -> Scaled:
    factor, pairs = parameters.number("factor"), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(_trained_context(parameters) / (times * math.tau), _theta(parameters))

    first, last = map(pair_that_turns, _betas(parameters))
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    magnitude = _gain(parameters, 1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = _gain(parameters, parameters.number("mscale"))
        magnitude /= _gain(parameters, parameters.number("mscale_all_dim"))
    share = (np.arange(pairs) - first) / (last - first or 1e-3)
    return _slowed(frequencies, factor, share), parameters.number("attention_factor", magnitude)


def _divisors(parameters: Fields, key: str, pairs: int) -> np.ndarray:
    values = parameters.get(key) if type(parameters.get(key)) is list else []
    if len(values) != pairs or not all(type(value) in (int, float) and 0 < value < 1e30 for value in values):
        raise parameters.invalid(key, f"a list of {pairs} positive numbers")
    return np.array(values, dtype=float)


def _long_rope(frequencies: np.ndarray, parameters: Fields) -> Scaled:
    trained = _trained_context(parameters)
    factor = parameters.number("factor", parameters.get("max_position_embeddings") / trained)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    divisors = _divisors(parameters, "long_factor", len(frequencies))
    return frequencies / divisors, parameters.number("attention_factor", magnitude)


SCALINGS: dict[str, Callable[[np.ndarray, Fields], Scaled]] = {
    "default": lambda frequencies, parameters: (frequencies, 1.0),
    "linear": lambda frequencies, parameters: (frequencies / parameters.number("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long_rope,
}
