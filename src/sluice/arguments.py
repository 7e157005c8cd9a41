"""Checks of the numbers that users pass, with errors that name the argument and its range."""

import math
from numbers import Integral, Real

from sluice.errors import InputError


def _span(low: float, high: float) -> str:
    return f"of {low} or more" if high == math.inf else f"from {low} to {high}"


def whole_number(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r}; give a whole number {_span(low, high)}")
    return int(value)


def real_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and low <= number <= high):
        raise InputError(f"{name} is {value!r}; give a number {_span(low, high)}")
    return number
