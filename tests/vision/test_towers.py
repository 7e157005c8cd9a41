"""Each tower, with its preprocessing, gives what transformers gives, from every kind of file."""

import io

import hub_models
import ollama_towers
import pytest
import tiny_vision
import torch
import transformers
from backends import needs_gpu
from PIL import Image
from seeing import CPU, assert_sees_as_transformers, error_of, features_of, finished, rewritten, vision_of
from tiny_vision import KINDS, drawing, tiny_vlm

from sluice import InputError
from sluice.vision import blocks, weights

SIZES = [(100, 70), (37, 211), (64, 64), (9, 13), (640, 12), (12, 900)]
GGUF_SIZE = 56, 40


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_tower_agrees_with_transformers(kind, size):
    assert_sees_as_transformers(vision_of(tiny_vlm(kind)), kind, drawing(*size))


@pytest.mark.parametrize("kind", KINDS)
def test_slices_change_nothing_and_give_other_work_its_turn(kind, monkeypatch):
    vision, image = vision_of(tiny_vlm(kind)), drawing(90, 60)
    monkeypatch.setitem(blocks.SLICE_ROWS, "cpu", 50)
    assert_sees_as_transformers(vision, kind, image)
    turns = sum(1 for _ in vision.encode(vision.prepare(image), CPU))
    assert turns >= (1 if kind == "gemma4_unified" else 16)


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_card_gives_the_same(kind):
    vision = vision_of(tiny_vlm(kind))
    assert_sees_as_transformers(vision, kind, drawing(100, 70), 1e-3, torch.device("cuda"))


@pytest.mark.parametrize("card", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_that_visit_a_card_give_the_same(kind, card, monkeypatch):
    monkeypatch.setattr(blocks, "VISITING_ROWS", 50)
    vision, image = vision_of(tiny_vlm(kind)), drawing(90, 60)
    found = finished(vision.encode(vision.prepare(image), CPU, card=torch.device(card)))
    assert error_of(found.embeddings, features_of(vision, image)[0]) < 1e-3
    assert list(vision._loaded) == [CPU]


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpps_mmproj_gives_the_same(kind, mmproj):
    vision = vision_of(tiny_vlm(kind), mmproj(kind))
    assert_sees_as_transformers(vision, kind, drawing(*GGUF_SIZE), 1e-3 if kind == "gemma3" else 1e-5)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "gemma4_small", "mistral3"])
def test_the_tensors_in_a_file_of_ollamas_give_the_same(kind, tmp_path):
    vision = vision_of(tiny_vlm(kind), ollama_towers.write(kind, tmp_path / "blob"))
    assert_sees_as_transformers(vision, kind, drawing(*GGUF_SIZE))


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(
    ("kind", "type"), [("qwen3_vl", "f16"), ("mistral3", "q8_0"), ("gemma4_small", "bf16")]
)
def test_narrow_weights_stay_narrow_and_close(kind, type, bfloat16, mmproj, monkeypatch):
    monkeypatch.setattr(weights, "_has_bfloat16", lambda device: bfloat16)
    vision = vision_of(tiny_vlm(kind), mmproj(kind, type))
    assert_sees_as_transformers(vision, kind, drawing(*GGUF_SIZE), 0.02)
    held = vision._loaded[CPU].tensors
    assert sum(each.nbytes for each in held.values()) == vision.weight_bytes(CPU)
    assert held["v.blk.0.ffn_down.weight"].itemsize == 2


def test_early_mmproj_files_swap_up_and_down(mmproj, tmp_path):
    def swapped(name):
        return name.replace("ffn_up", "?").replace("ffn_down", "ffn_up").replace("?", "ffn_down")

    vision = vision_of(
        tiny_vlm("smolvlm"), rewritten(mmproj("smolvlm"), tmp_path / "old.gguf", rename=swapped)
    )
    assert_sees_as_transformers(vision, "smolvlm", drawing(50, 40))


@pytest.mark.parametrize(
    ("kind", "two_way", "deepstack"),
    [("gemma3", "all", 0), ("gemma4", "sliding", 0), ("gemma4_small", None, 0),
     ("gemma4_unified", "sliding", 0), ("qwen3_vl", None, 2), ("qwen3_5", None, 0), ("smolvlm", None, 0)],
)  # fmt: skip
def test_a_tower_tells_the_decoder_how_to_read_it(kind, two_way, deepstack):
    vision = vision_of(tiny_vlm(kind))
    assert (vision.two_way, vision.deepstack, vision.mrope) == (two_way, deepstack, kind.startswith("qwen"))
    if vision.mrope:
        rotary = tiny_vision.reference_model(kind).model.language_model.rotary_emb
        axes = torch.arange(3.0).view(3, 1, 1, 1).repeat(1, 1, 1, 32)
        assert list(vision.mrope_axes) == rotary.recomposition_frequencies(axes)[0, 0, :32].tolist()


def test_a_large_image_is_scaled_to_a_bounded_number_of_rows(mmproj):
    vision = vision_of(tiny_vlm("qwen3_5"), mmproj("qwen3_5"))
    assert vision.max_rows == 4096 and vision.prepare(drawing(1600, 1200)).grid == (55, 73)
    with pytest.raises(InputError, match="too thin"):
        vision.prepare(drawing(2000, 5))


def test_weights_load_on_first_use_and_encodings_may_interleave():
    vision, images = vision_of(tiny_vlm("smolvlm")), [drawing(50, 40, seed) for seed in range(2)]
    pictures = list(map(vision.prepare, images))
    assert not vision.loaded and pictures[0].digest != pictures[1].digest
    assert vision.prepare(bytes(images[0])) == pictures[0]
    assert vision_of(tiny_vlm("gemma3")).prepare(images[0]).digest != pictures[0].digest
    dropped, first, second = (vision.encode(pictures[number], CPU) for number in (0, 0, 1))
    for pieces in (dropped, first, second) * 3:
        next(pieces)
    dropped.close()
    results = [finished(second).embeddings, finished(first).embeddings]
    vision.unload()
    assert not vision.loaded
    for result, image in zip(results, images[::-1], strict=True):
        assert torch.equal(result, features_of(vision, image)[0])


def test_smolvlm_agrees_with_transformers(monkeypatch):
    """One tile of a wide image is compared, as each takes a second."""
    folder = hub_models.fetch_or_skip("HuggingFaceTB/SmolVLM-256M-Instruct")
    vision, image = vision_of(folder), drawing(900, 200)
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    pixels = processor(Image.open(io.BytesIO(image)), return_tensors="pt")["pixel_values"]
    assert vision.prepare(image).rows == 64 * pixels.shape[1] == 320
    views = vision._tower.views
    monkeypatch.setattr(vision._tower, "views", lambda image: views(image)[-1:])
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).model
    with torch.no_grad():
        expected = model.get_image_features(pixels[:, -1:], return_dict=True).pooler_output
    assert error_of(features_of(vision, image), expected[0].view(1, 64, -1)) < 0.03
