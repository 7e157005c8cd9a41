import math

import numpy as np
import pytest

import sluice
from sluice.sampling.masks import pack_mask
from sluice.sampling.options import resolve_sampling


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", math.inf),
        ("temperature", "0.7"),
        ("temperature", 10**400),
        ("top_k", -1),
        ("top_k", 2.5),
        ("top_p", 1.01),
        ("min_p", math.nan),
        ("repetition_penalty", 0),
        ("presence_penalty", True),
        ("frequency_penalty", 1e30),
        ("seed", 2**64),
        ("seed", 1.5),
        ("logit_bias", [1]),
        ("logit_bias", {100: 1}),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {1: math.inf}),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(sluice.InputError, match=name):
        resolve_sampling({name: value}, {}, 100)


def test_numpy_numbers_are_numbers_and_a_vanishing_temperature_is_greedy():
    sampling = resolve_sampling({"temperature": np.float32(1e-30), "top_k": np.int64(3)}, {}, 100)
    assert (sampling.temperature, sampling.top_k, sampling.adjusts_logits) == (0, 3, False)


def test_a_mask_has_one_bit_a_token():
    assert pack_mask({0, 31, 33, 69}, 70).view(np.uint32).tolist() == [0x8000_0001, 0b10, 0b10_0000]
