"""The experts that a model chooses most are in RAM again after a restart."""

import shutil
import time

import pytest
import torch
from backends import needs_gpu
from safetensors.torch import load_file, save_file
from squeezing import squeezed

from sluice.offload import hot_experts

TEXT = [7] * 140  # The tiny routers choose by the token alone.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hot_experts, "BATCH_BYTES", 1)
    monkeypatch.setattr("sluice.engine.loop.QUIET_SECONDS", 0.001)
    return tmp_path / "cache" / "experts"


def started(model, mode="cpu"):
    return squeezed(model, mode, vram=(1, 0), ram=0.6, context=256, remember=True)


def first_misses(engine, token=7):
    """Let the engine idle, and return the logits of one token and how many of its experts were on disk."""
    while engine._loaded.loop._hot_experts._unread:
        time.sleep(0.002)
    return engine.logits([token]), engine.tiers().traffic.choices.disk


@pytest.mark.parametrize("mode", ["cpu", "cpu-emulated", pytest.param("cuda", marks=needs_gpu)])
def test_the_first_token_after_a_restart_reads_nothing(tiny_model, tmp_path, mode):
    with started(tiny_model("deepseek_v3")) as engine:
        expected, misses = first_misses(engine)
        assert misses > 0
        engine.logits(TEXT)
    with started(shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "moved"), mode) as engine:
        logits, misses = first_misses(engine)
    assert misses == 0
    torch.testing.assert_close(logits, expected, rtol=0, atol=0 if mode == "cpu" else 0.1)


def test_it_is_saved_while_idle_and_says_nothing_of_the_order_of_tokens(tiny_model, folder):
    contents = []
    for text in (list(range(5, 145)), list(range(144, 4, -1))):
        with started(tiny_model("deepseek_v3")) as engine:
            engine.logits(text)
            while not (files := [path for path in folder.glob("*") if path.is_file()]):
                time.sleep(0.002)
        contents.append(files[0].read_bytes())
        shutil.rmtree(folder)
    assert contents[0] == contents[1] and len(contents[0]) < 100


def test_a_few_tokens_are_not_saved_and_a_short_run_does_not_undo_earlier_ones(tiny_model, folder):
    with started(tiny_model("deepseek_v3")) as engine:
        engine.logits(TEXT[:100])
    assert not folder.exists()
    for text in (TEXT, list(range(8, 148))):
        with started(tiny_model("deepseek_v3")) as engine:
            engine.logits(text)
    with started(tiny_model("deepseek_v3")) as engine:
        assert first_misses(engine)[1] == 0


def test_a_damaged_or_foreign_file_is_ignored_and_replaced(tiny_model, tmp_path, folder):
    other = shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({name: -each for name, each in weights.items()}, other / "model.safetensors")
    with started(other) as engine:
        engine.logits(TEXT)
    (foreign,) = folder.iterdir()
    with started(tiny_model("deepseek_v3")) as engine:
        hot, good = engine._loaded.loop._hot_experts, None
        assert hot._remembered is None
        engine.logits(TEXT)
    good = hot._path.read_bytes()
    assert hot._read() is not None
    newer = hot_experts._with_checksum(good[:-4].replace(b" 1\n", b" 2\n", 1))
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for content in (b"", good[:-1], good + b"\0", newer, *flipped, foreign.read_bytes()):
        hot._path.write_bytes(content)
        assert hot._read() is None
    with started(tiny_model("deepseek_v3")) as engine:
        assert first_misses(engine)[1] > 0
        engine.logits(TEXT)
    assert hot._read() is not None


def test_a_cache_folder_that_cannot_be_written_costs_one_warning(tiny_model, folder, caplog):
    folder.parent.write_text("a file where the folder should be")
    with started(tiny_model("deepseek_v3")) as engine:
        assert torch.equal(engine.logits(TEXT), engine.logits(TEXT))
    assert [record.message.count("SLUICE_CACHE") for record in caplog.records] == [1]
