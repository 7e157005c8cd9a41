"""A damaged vision tower gives embeddings or an error of one line, and never stops its model from opening."""

import json
import random
import shutil
from contextlib import closing

import numpy as np
import pytest
from mutations import damaged_document
from safetensors.numpy import load, save_file
from seeds import blaming, seeds
from seeing import features_of
from tiny_vision import KINDS, drawing, tiny_vlm

from sluice import SluiceError
from sluice.catalog.projectors import is_tower_tensor
from sluice.checkpoint import open_checkpoint
from sluice.vision import open_vision, why_blind

IMAGE = drawing(40, 24)
MAX_PATCHES = 4096  # Some changes ask for a huge image, which is sound but slow.


def damage(choose, source, folder):
    if choose.random() < 0.3:
        tensors = load((source / "model.safetensors").read_bytes())
        name = choose.choice(
            [name for name in sorted(tensors) if is_tower_tensor(name) and ".1." not in name]
        )
        old = tensors[name]
        tensors[name] = np.array(
            choose.choice([old.T, old.ravel(), old[None], old.ravel()[:1], old.sum()]), order="C"
        )
        save_file(tensors, folder / "model.safetensors")
        return "model.safetensors", name, tensors[name].shape
    file = choose.choice(["config.json", "preprocessor_config.json"])
    stated = json.loads((source / file).read_text())
    document, changes = damaged_document(choose, {key: stated[key] for key in stated if key != "text_config"})
    (folder / file).write_text(json.dumps(document | {"text_config": stated.get("text_config")}))
    return file, changes


@pytest.mark.parametrize("kind", KINDS)
def test_settings_and_shapes(kind, tmp_path):
    source = tiny_vlm(kind)
    folder = shutil.copytree(source, tmp_path / "model")
    with closing(open_checkpoint(folder)) as checkpoint:
        for seed in seeds(12):
            case = damage(random.Random(seed), source, folder)
            with blaming(seed, case):
                vision = open_vision(checkpoint)
                try:
                    if vision and vision.prepare(IMAGE).rows * 16 <= MAX_PATCHES:
                        assert features_of(vision, IMAGE).shape[1] == vision.prepare(IMAGE).rows
                    assert vision or "\n" not in why_blind(checkpoint)
                except SluiceError as error:
                    assert "\n" not in str(error) and "; " in str(error)
            shutil.copy(source / case[0], folder)
