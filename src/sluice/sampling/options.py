"""Resolves and validates the sampling options of one request."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sluice.errors import InputError
from sluice.util.arguments import real, real_number, whole, whole_number
from sluice.util.options import Option, option, options_of

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
MAX_ADJUSTMENT = 1_000_000
MAX_ID_DIGITS = 18
LARGEST_VOCABULARY = 2**31  # This stands in for the size of a model that is not loaded yet.
PANEL = "Sampling"
MAX_TOKENS = Option(PANEL, "N", "New tokens an answer may have ({default}).", whole(1), int, 2048)
_adjustment = real(-MAX_ADJUSTMENT, MAX_ADJUSTMENT)


def _temperature(name: str, given: object) -> float:
    temperature = min(real_number(name, given, 0), MAX_ADJUSTMENT)
    return temperature if temperature >= GREEDY_BELOW else 0.0


@dataclass(frozen=True)
class Sampling:
    temperature: float = option(
        PANEL, "X", "0 is greedy (the model's, or {default}).", _temperature, float, 0.7, alias="--temp"
    )
    top_p: float = option(
        PANEL, "X", "Probability to keep (the model's, or {default}).", real(0, 1), float, 0.9
    )
    top_k: int = option(
        PANEL, "N", "Tokens to keep; 0 is all (the model's, or {default}).", whole(0), int, 40
    )
    min_p: float = option(PANEL, "X", "Drop tokens under this share of the likeliest.", real(0, 1), float, 0)
    repetition_penalty: float = option(
        PANEL, "X", "Divide the logits of seen tokens; 1 is off.", real(0.01, 100), float, 1
    )
    presence_penalty: float = option(
        PANEL, "X", "Subtract once from tokens already written.", _adjustment, float, 0
    )
    frequency_penalty: float = option(
        PANEL, "X", "Subtract for each time a token was written.", _adjustment, float, 0
    )
    logit_bias: Mapping[int, float] = option(
        PANEL, "ID=X", "Add X to a token's logit. May be repeated.", flag_type=list[str], default=dict
    )
    seed: int = option(
        PANEL,
        "N",
        "Make sampling repeatable.",
        whole(-(2**63), 2**64 - 1),
        int,
        partial(secrets.randbits, 63),
    )

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalties or self.logit_bias)


SAMPLING_OPTIONS = options_of(Sampling)


def resolve_sampling(
    given: Mapping[str, Any], model_defaults: Mapping[str, float], vocabulary: int
) -> Sampling:
    """Validates the options `given`. A missing or None one takes the model's default, or else Sluice's."""
    values = {
        name: each.resolve(name, model_defaults.get(name) if given.get(name) is None else given[name])
        for name, each in SAMPLING_OPTIONS.items()
    }
    values["top_k"] = min(values["top_k"], vocabulary)
    values["logit_bias"] = _check_bias(values["logit_bias"], vocabulary)
    return Sampling(**values)


def _check_bias(bias: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias is {bias!r}; give a mapping from token ids to numbers")
    checked = {}
    for key, value in bias.items():
        spelled = isinstance(key, str) and key.isdecimal() and len(key) <= MAX_ID_DIGITS  # as in JSON keys
        token = int(key) if spelled else key
        token = whole_number("a token id in logit_bias", token, 0, vocabulary - 1)
        checked[token] = -math.inf if value == -math.inf else _adjustment(f"logit_bias[{token}]", value)
    return checked
