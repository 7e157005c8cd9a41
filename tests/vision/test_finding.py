"""A model's tower is found wherever it was published, and one that does not fit is refused."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import llama_tools
import mock_hub
import numpy as np
import ollama_towers
import pytest
from mock_hub import REPO
from model_stores import Stores
from seeing import assert_sees_as_transformers, contents, features_of, rewritten, vision_of, write_gguf
from tiny_vision import drawing, tiny_vlm

from sluice import ModelError
from sluice.catalog.details import describe
from sluice.catalog.names import local_path
from sluice.catalog.projectors import projectors_for
from sluice.checkpoint import open_checkpoint
from sluice.cli import main
from sluice.vision import open_vision, why_blind

IMAGE = drawing(56, 40)


@pytest.fixture
def stores(tmp_path, monkeypatch):
    return Stores(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def text_gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "x-F32.gguf"
    return llama_tools.convert(tiny_vlm("qwen3_vl"), path, "--outtype", "f32")


def assert_sees(model):
    assert describe(local_path(str(model))).sees_images
    vision = vision_of(model)
    assert vision.mrope_axes == vision_of(tiny_vlm("qwen3_vl")).mrope_axes
    assert_sees_as_transformers(vision, "qwen3_vl", IMAGE)


def reason(model):
    with closing(open_checkpoint(model)) as checkpoint:
        assert open_vision(checkpoint) is None
        return why_blind(checkpoint)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "a-Q8_0.gguf"], ["mmproj-F16.gguf", "mmproj-F32.gguf"]),
        (["mmproj-model-f16.gguf", "mtp-a.gguf"], ["mmproj-model-f16.gguf"]),
        (["b-Q4_0.gguf", "mmproj-F16.gguf", "mmproj-b-F16.gguf"], []),
        (
            ["b-Q4_0.gguf", "A.MMPROJ-Q8_0.GGUF", "mmproj-a-bf16.gguf"],
            ["mmproj-a-bf16.gguf", "A.MMPROJ-Q8_0.GGUF"],
        ),
    ],
)
def test_a_projector_must_be_the_models_own(names, expected):
    assert projectors_for("a-Q4_K_M.gguf", ["a-Q4_K_M.gguf", *names]) == expected


def test_a_projector_beside_the_model(text_gguf, mmproj, tmp_path):
    model = shutil.copy(text_gguf, tmp_path)
    assert not describe(model).sees_images and "--mmproj" in reason(model)
    assert_sees_as_transformers(vision_of(model, tiny_vlm("qwen3_vl")), "qwen3_vl", IMAGE)
    shutil.copy(mmproj("qwen3_vl"), tmp_path)
    assert_sees(model)
    assert_sees(tmp_path)


def test_pull_fetches_the_projector_and_rm_removes_it(text_gguf, mmproj, stores, monkeypatch, capsys):
    with mock_hub.serving(monkeypatch) as hub:
        hub.files = {"x-F32.gguf": text_gguf.read_bytes(), "mmproj-F32.gguf": b"a larger one"}
        hub.files["mmproj-F16.gguf"] = mmproj("qwen3_vl").read_bytes()
        name = f"{REPO}:F32"
        assert "sluice pull" in reason(name)
        assert main(["pull", name]) == 0 and "mmproj-F16.gguf is here too" in capsys.readouterr().err
        assert "mmproj-F32.gguf" not in hub.fetched
        assert_sees(name)
        assert main(["rm", name]) == 0 and not list(stores.cache.glob("models--*"))


def test_a_hub_folder_comes_with_its_preprocessing(stores, monkeypatch):
    with mock_hub.serving(monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in tiny_vlm("qwen3_vl").iterdir()}
        assert_sees_as_transformers(vision_of(REPO), "qwen3_vl", drawing(300, 200))
        assert_sees(REPO)
        assert main(["rm", REPO]) == 0 and not list(stores.cache.glob("models--*"))


def test_ollamas_projector_layer_and_embedded_tensors(text_gguf, mmproj, stores, tmp_path):
    stores.ollama("layered/latest", text_gguf.read_bytes(), projector=mmproj("qwen3_vl").read_bytes())
    assert_sees("layered")
    (keys, tensors), (tower_keys, tower) = contents(text_gguf), ollama_towers.tower("qwen3_vl")
    stores.ollama(
        "whole/latest", write_gguf(tmp_path / "blob", keys | tower_keys, tensors | tower).read_bytes()
    )
    assert_sees("whole")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"keys": {"clip.projector_type": "llava"}}, "'llava', which Sluice does not run"),
        ({"keys": {"clip.vision.block_count": None}}, "holds no vision tower"),
        ({"keys": {"clip.vision.attention.head_count": 5}}, "head_count is 5"),
        ({"keys": {"clip.vision.image_std": [0.0, 0.0, 0.0]}}, "image_std"),
        ({"tensors": {"v.blk.2.ln2.bias": None}}, "v.blk.2.ln2.bias is missing"),
        ({"tensors": {"v.blk.0.ls1.weight": np.ones(8, "f4")}}, "ls1.weight', which Sluice does not use"),
        ({"tensors": {"mm.0.bias": np.ones(8, "f4")}}, "mm.0.bias has the shape"),
    ],
)
def test_a_faulty_tower_costs_only_the_images(text_gguf, mmproj, tmp_path, changes, words):
    faulty = rewritten(mmproj("qwen3_vl"), tmp_path / "mmproj.gguf", **changes)
    assert words in reason(shutil.copy(text_gguf, tmp_path))
    with pytest.raises(ModelError, match=words):
        vision_of(text_gguf, faulty)


def test_a_named_file_must_be_the_models_tower(text_gguf, mmproj, tmp_path):
    wrong = {mmproj("qwen3_5"): "not made for", mmproj("gemma4_unified"): "not made for"}
    for path, words in (
        wrong | {text_gguf: "holds no vision tower", tmp_path / "no": "does not exist"}
    ).items():
        with pytest.raises(ModelError, match=words):
            vision_of(text_gguf, path)


def test_a_file_that_changes_or_holds_no_numbers_gives_no_embeddings(text_gguf, mmproj, tmp_path):
    vision = vision_of(text_gguf, path := rewritten(mmproj("qwen3_vl"), tmp_path / "mmproj.gguf"))
    rewritten(mmproj("qwen3_vl"), path, tensors={"v.post_ln.bias": np.full(64, np.nan, "f4")})
    with pytest.raises(ModelError, match="has changed"):
        features_of(vision, IMAGE)
    with pytest.raises(ModelError, match="not finite"):
        features_of(vision_of(text_gguf, path), IMAGE)


def test_a_config_with_a_tower_that_was_left_out(tiny_model, tmp_path):
    shutil.copytree(tiny_model("gemma3"), tmp_path, dirs_exist_ok=True)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": text, "vision_config": {}})
    )
    assert not describe(tmp_path).sees_images and "reads only text" in reason(tmp_path)


def test_the_catalog_needs_no_torch_and_text_needs_no_pillow():
    program = f"""import sys
from sluice.catalog.details import describe
assert describe(folder := {str(tiny_vlm("smolvlm"))!r}).sees_images and "torch" not in sys.modules
from sluice.checkpoint import open_checkpoint
from sluice.vision import open_vision
assert open_vision(open_checkpoint(folder)) and "PIL" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
