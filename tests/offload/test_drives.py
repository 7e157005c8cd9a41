"""A model's shards may lie on several drives. A RAM disk stands in for the second one."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny_models
import torch
from backends import needs_gpu
from engines import load
from parity import PROMPT
from squeezing import squeezed


@pytest.fixture
def other_drive(tmp_path):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_shards_behind_links_give_the_same_logits(
    tiny_pair, tmp_path, other_drive, monkeypatch, container, device
):
    folder, oracle = tiny_pair("mixtral")
    if container == "gguf":
        model = tiny_models.write_gguf(oracle, tmp_path / "tiny.gguf", "Q8_0", shard_tensors=2)
    else:
        model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        oracle.save_pretrained(model, max_shard_size="300KB")
    with load(model, device) as engine:
        expected = engine.logits(PROMPT)
    for shard in sorted(tmp_path.rglob(f"*.{container}"))[::2]:
        shard.symlink_to(shutil.move(shard, other_drive / shard.name))
    monkeypatch.setenv("SLUICE_READER", "pread")  # Both file systems then share one queue, as drives do.
    with squeezed(model, device, ram=0.2) as engine:
        assert len(engine._loaded.backend.store._drives) == 2
        errors = (engine.logits(PROMPT) - expected).norm(dim=1) / expected.norm(dim=1)
    assert torch.all(errors == 0) if device == "cpu" else errors.median() < 0.05
