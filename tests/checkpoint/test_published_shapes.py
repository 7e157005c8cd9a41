"""Published configs open and plan at full size, from sparse files with the tensors of transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from refusals import refusal

from sluice.checkpoint.files import WeightFiles
from sluice.engine.plan import plan_model
from sluice.errors import CapacityError

ROOT = Path(__file__).parents[2]
SHAPES = [shapes for folder in (ROOT, ROOT.parent) for shapes in folder.glob("shared/shapes")]
pytestmark = pytest.mark.skipif(not SHAPES, reason="there is no shared/shapes folder")


def tensor_shapes(text):
    """With a tensor for each expert, which is the most that a folder can have."""
    stated = text | {"model_type": text["model_type"].replace("kimi_k2", "deepseek_v3")}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stated))
    for name, tensor in model.state_dict().items():
        experts, _, matrix = name.rpartition(".")
        if not experts.endswith(".experts"):
            yield name, list(tensor.shape)
            continue
        parts = matrix.split("_")[:-1]
        for number in range(len(tensor)):
            for part in parts:
                yield (
                    f"{experts}.{number}.{part}_proj.weight",
                    [tensor.shape[1] // len(parts), tensor.shape[2]],
                )


def write_sparse(path, shapes):
    table, size = {}, 0
    for name, shape in shapes:
        table[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [size, size := size + 2 * math.prod(shape)],
        }
    header = json.dumps(table).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        try:
            file.truncate(file.tell() + size)
        except OSError:
            pytest.skip("this file system has no sparse files of that size")
    return size


@pytest.mark.parametrize(
    ("name", "billions"),
    [("qwen3.5-9b", 9), ("qwen3.6-35b-a3b", 35), ("deepseek-v3", 671), ("kimi-k2.5", 1026)],
)
def test_every_tensor_has_its_place_and_none_is_read(tmp_path, monkeypatch, name, billions):
    config, path = json.loads((SHAPES[0] / f"{name}.json").read_text()), tmp_path / "model.safetensors"
    text = config.get("text_config", config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    if scheme := text.pop("quantization_config", None):
        path.touch()
        assert scheme["quant_method"] in refusal(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
    try:
        assert round(write_sparse(path, tensor_shapes(text)) / 2e9) == billions
        monkeypatch.setattr(WeightFiles, "_read", lambda *_: pytest.fail("a weight was read"))
        with pytest.raises(CapacityError, match=r"needs \d+ MiB of RAM"):
            plan_model(tmp_path, device="cpu", quant="q4_k", ram="1G")
    finally:
        path.unlink()
