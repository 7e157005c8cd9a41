"""Engines that quantize as they load."""

from contextlib import contextmanager

import engines
import pytest
import tiny_models
from engines import GREEDY, finished, on_each_device
from parity import PROMPT, logits_of

from sluice.checkpoint.recipes import RECIPES
from sluice.engine import loaded
from sluice.quant import _encoders

TOKENS = PROMPT[:40]
# Of the logits from the unquantized model's, in relative norm. Unrelated logits are 1.4 apart.
DISTANCES = {
    "fp16": 0.005, "fp8": 0.15, "fp4": 0.4, "mxfp4": 0.5, "int8": 0.08, "int4": 0.4, "int2": 0.8,
    "q8_0": 0.08, "q6_k": 0.12, "q5_k": 0.2, "q4_k": 0.3, "q3_k": 0.5, "q2_k": 0.8,
}  # fmt: skip


def distance(logits, expected):
    return float((logits - expected).norm() / expected.norm())


@on_each_device
@pytest.mark.parametrize("variant", ["llama3", "mixtral"])
@pytest.mark.parametrize("quant", RECIPES)
def test_every_recipe_loads_and_generates(load, tiny_pair, quant, variant, device):
    engine = load(device, variant, quant=quant, context=64)
    found = distance(engine.logits(TOKENS), logits_of(tiny_pair(variant)[1], TOKENS))
    assert DISTANCES[quant] / 20 < found < DISTANCES[quant]

    answer = finished(engine.stream(TOKENS, max_tokens=4, **GREEDY)).token_ids
    scores = engine.logits(TOKENS + answer)[len(TOKENS) - 1 : -1]
    assert (scores[range(4), answer] >= scores.amax(1) - 3 * engines.MARGIN).all()


@on_each_device
@pytest.mark.parametrize("variant", ["llama3", "mixtral"])
def test_calibration_brings_its_text_closer(load, tiny_pair, tmp_path, variant, device):
    (tmp_path / "calib.txt").write_text(tiny_models.CORPUS, encoding="utf-8")
    plain, guided = (
        load(device, variant, quant="q3_k", context=512, calib_data=text)
        for text in (None, tmp_path / "calib.txt")
    )
    tokens = plain.encode(tiny_models.CORPUS)
    expected = logits_of(tiny_pair(variant)[1], tokens)
    assert distance(guided.logits(tokens), expected) < distance(plain.logits(tokens), expected)


@pytest.mark.parametrize("variant", ["llama3", "mixtral"])
def test_the_bar_advances_as_matrices_are_quantized(load, monkeypatch, variant):
    events, totals, encode = [], [], _encoders.encode

    @contextmanager
    def progress(label, total):
        totals.append(total)
        yield events.append

    def encode_noted(*arguments, **keywords):
        events.append(None)
        return encode(*arguments, **keywords)

    monkeypatch.setattr(loaded, "progress", progress)
    monkeypatch.setattr(_encoders, "encode", encode_noted)
    load("cpu", variant, quant="q4_k", context=64)
    assert totals == [sum(filter(None, events))]
    before_the_last = events[: len(events) - events[::-1].index(None)]
    assert 0.8 * totals[0] < sum(filter(None, before_the_last)) < totals[0]
