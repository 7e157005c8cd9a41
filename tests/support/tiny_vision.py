"""Tiny seeded models that see images, made by transformers, with its processors as the oracle.

Each is a text model of `tiny_models` in its family's wrapper, and has the family's image tokens.
"""

import atexit
import functools
import io
import json
import random
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import tiny_models
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load, save_file

VOCABULARY = 531
LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "patch_size": 4}
QWEN |= {"num_position_embeddings": 36}
QWEN_PROCESSOR = HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 6400}}
QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
GEMMA4 = LAYERS | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 840}
GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70}
GEMMA4_TOKENS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
TWO_WAY = {"use_bidirectional_attention": "vision"}


class Kind(NamedTuple):
    text: str  # a variant of `tiny_models`
    model_type: str
    marker: str
    tokens: dict  # The keys that end in `_id` or `_index` are the config's.
    tower: dict
    processor: str
    preprocessing: dict
    outer: dict = {}  # noqa: RUF012
    text_settings: dict = {}  # noqa: RUF012


SPECS = {
    "smolvlm": Kind(
        "llama", "idefics3", "<image>",
        {"image_token_id": "<image>", "around": "<fake_token_around_image>", "overview": "<global-img>"}
        | {f"tile {r}{c}": f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3)},
        LAYERS | {"image_size": 32, "patch_size": 4},
        "Idefics3", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        {"scale_factor": 4},
    ),
    "qwen3_5": Kind(
        "qwen3_5", "qwen3_5", "<|vision_start|><|image_pad|><|vision_end|>", QWEN_TOKENS,
        QWEN | {"out_hidden_size": 160}, "Qwen2VL", QWEN_PROCESSOR,
    ),
    "qwen3_vl": Kind(
        "qwen3_vl", "qwen3_vl", "<|vision_start|><|image_pad|><|vision_end|>", QWEN_TOKENS,
        QWEN | {"out_hidden_size": 128, "deepstack_visual_indexes": [1, 2]}, "Qwen2VL", QWEN_PROCESSOR,
        text_settings={"num_hidden_layers": 3},
    ),
    "gemma3": Kind(
        "gemma3", "gemma3", "<start_of_image>",
        {"boi_token_index": "<start_of_image>", "image_token_index": "<image_soft_token>",
         "eoi_token_index": "<end_of_image>"},
        LAYERS | {"image_size": 72, "patch_size": 2, "vision_use_head": False},
        "Gemma3", {"size": {"height": 72, "width": 72}, "image_seq_length": 81}, {"mm_tokens_per_image": 81},
    ),
    # This is like 26B-A4B and 31B, and the next like E2B and E4B.
    "gemma4": Kind(
        "gemma4_moe", "gemma4", "<|image|>", GEMMA4_TOKENS, GEMMA4 | {"standardize": True},
        "Gemma4", GEMMA4_PROCESSOR, text_settings=TWO_WAY,
    ),
    "gemma4_small": Kind(
        "gemma4", "gemma4", "<|image|>", GEMMA4_TOKENS, GEMMA4 | {"use_clipped_linears": True},
        "Gemma4", GEMMA4_PROCESSOR,
    ),
    "gemma4_unified": Kind(
        "gemma4_unified", "gemma4_unified", "<|image|>", GEMMA4_TOKENS,
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 280},
        "Gemma4", GEMMA4_PROCESSOR, {"audio_config": {}}, TWO_WAY,
    ),
    "mistral3": Kind(
        "mistral", "mistral3", "[IMG]",
        {"image_token_index": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
        LAYERS | {"model_type": "pixtral", "image_size": 80, "patch_size": 4, "hidden_act": "silu"}
        | {"num_hidden_layers": 3},  # llama.cpp's converter numbers the projector's matrices as layers.
        "Pixtral", {"size": {"longest_edge": 80}, "patch_size": 4}, text_settings={"sliding_window": None},
    ),
}  # fmt: skip
KINDS = tuple(SPECS)
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def drawing(width, height, seed=0):
    """Return a PNG of overlapping shapes, which has no symmetry."""
    chance, image = random.Random(seed), Image.new("RGB", (width, height), (200, 220, 240))
    pen = ImageDraw.Draw(image)
    for shape in (pen.ellipse, pen.rectangle) * 12:
        xs, ys = (sorted(chance.randrange(side) for _ in range(2)) for side in (width, height))
        shape((xs[0], ys[0], xs[1], ys[1]), fill=tuple(chance.randrange(256) for _ in range(3)))
    return encoded(image)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiny_vlm(kind):
    """Return the model's folder, which no test may change."""
    return _built(kind)[0]


def reference_model(kind):
    return _built(kind)[1]


def reference_inputs(kind, images):
    """Return what transformers' model takes beside `input_ids`, for these encoded images."""
    return _processed(kind, images)[0]


def reference_texts(kind, images):
    """Return the text that transformers' processor puts in place of each image's marker."""
    return _processed(kind, images)[1]


def reference_features(kind, image):
    """Return an image's embeddings and any DeepStack features, as `[layers, rows, hidden]`."""
    model = reference_model(kind)
    with torch.no_grad():
        outputs = model.model.get_image_features(**reference_inputs(kind, [image]), return_dict=True)
    layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
    width = model.config.text_config.hidden_size
    return torch.stack([torch.cat([part.reshape(-1, width) for part in layer]) for layer in layers])


@contextmanager
def _unless_torchvision_is_needed():
    """Earlier releases of transformers need it for more of their processors."""
    try:
        yield
    except ImportError:
        pytest.importorskip("torchvision")
        raise


@_unless_torchvision_is_needed()
def _processor(kind):
    spec = SPECS[kind]
    return getattr(transformers, f"{spec.processor}ImageProcessorPil")(**spec.preprocessing)


def _processed(kind, images):
    spec, pictures = SPECS[kind], [Image.open(io.BytesIO(each)) for each in images]
    options = {"smolvlm": {"return_row_col_info": True}, "mistral3": {"patch_size": 8}}.get(kind, {})
    processor = _processor(kind)
    inputs = dict(processor([pictures] if kind == "smolvlm" else pictures, return_tensors="pt", **options))
    texts = [_text(spec, processor, inputs, number) for number in range(len(images))]
    for key in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(key, None)
    if kind == "mistral3":
        inputs["image_sizes"] = torch.as_tensor(inputs["image_sizes"])
    return _large_patches(inputs) if kind == "gemma4_unified" else inputs, texts


@_unless_torchvision_is_needed()
def _text(spec, processor, inputs, number):
    """The whole processors need torchvision for video, so only their method for an image's text is called."""
    tokens = {key.rpartition("_")[0] or key: token for key, token in spec.tokens.items()}
    if spec.processor == "Gemma3":
        rows = tokens["image_token"] * processor.image_seq_length
        return f"\n\n{tokens['boi_token']}{rows}{tokens['eoi_token']}\n\n"
    if spec.processor == "Pixtral":  # This one cannot even be imported.
        rows, columns = (side // 8 for side in inputs["image_sizes"][number])
        return (("[IMG]" * columns + "[IMG_BREAK]") * rows).removesuffix("[IMG_BREAK]") + "[IMG_END]"
    own = SimpleNamespace(
        **tokens, image_processor=processor, image_seq_len=4, fake_image_token=tokens.get("around"),
        global_image_tag=tokens.get("overview"),
    )  # fmt: skip
    whole = getattr(transformers, f"{spec.processor.replace('Qwen2', 'Qwen3')}Processor")
    text = whole.replace_image_token(own, inputs, number)
    return spec.marker.replace(tokens["image_token"], text)


def _large_patches(inputs):
    """Join each three by three of Gemma 4's patches. The processor of 12B does so, but needs torchvision."""
    pixels, places = inputs["pixel_values"], inputs["image_position_ids"]
    values, positions = torch.zeros(len(pixels), 70, 12, 12, 3), torch.full((len(pixels), 70, 2), -1)
    for image, (patches, spots) in enumerate(zip(pixels, places.tolist(), strict=True)):
        columns = (max(x for x, _ in spots) + 1) // 3
        for patch, (x, y) in zip(patches, spots, strict=True):
            if x >= 0:
                row, top, left = y // 3 * columns + x // 3, y % 3 * 4, x % 3 * 4
                values[image, row, top : top + 4, left : left + 4] = patch.view(4, 4, 3)
                positions[image, row] = torch.tensor([x // 3, y // 3])
    return {"pixel_values": values.flatten(2), "image_position_ids": positions}


@functools.cache
def _built(kind):
    spec, folder = SPECS[kind], Path(tempfile.mkdtemp(prefix="sluice-vision-"), kind)
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    tiny_models.require(spec.model_type)
    text = tiny_models.build(spec.text, folder, vocab_size=VOCABULARY, **spec.text_settings)
    ids = _add_tokens(spec, folder)
    config = transformers.AutoConfig.for_model(
        spec.model_type,
        text_config=text.config.to_dict() | {"pad_token_id": 0},
        vision_config=dict(spec.tower),
        tie_word_embeddings=text.config.tie_word_embeddings,
        **{key: ids[token] for key, token in spec.tokens.items() if key.endswith(("_id", "_index"))},
        **spec.outer,
    )
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(KINDS.index(kind))
    for name, tensor in model.state_dict().items():
        tensor.copy_(_seeded(name, torch.randn(tensor.shape, generator=generator)))
    (model.model.text_model if kind == "smolvlm" else model.model.language_model).load_state_dict(
        text.model.state_dict()
    )
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    if kind == "gemma3":  # Google published it with these names, and llama.cpp's converter needs them.
        saved = load((file := folder / "model.safetensors").read_bytes())
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): saved[name] for name in saved}
        save_file(renamed, file, {"format": "pt"})
    _processor(kind).save_pretrained(folder)
    return folder, model


def _add_tokens(spec, folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(spec.tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"chat_template": TEMPLATE.replace("MARKER", spec.marker)}))
    return tokenizer.get_vocab()


def _seeded(name, noise):
    """No tensor keeps its neutral value, and the bounds are tight enough to cut some values."""
    if name.endswith(("_min", "_max")):
        return (1.5 + noise.abs()) * (1 if name.endswith("_max") else -1)
    if noise.ndim <= 1:
        return (
            noise * 0.3
            if name.endswith("bias")
            else (1 + noise / 4) / (2 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1)
        )
    if "pos" in name:
        return noise / 2
    last = (
        "merger.linear_fc2",
        "merger_list.0.linear_fc2",
        "merger_list.1.linear_fc2",
        "projection",
        "linear_2",
    )
    return noise * noise[0].numel() ** -0.5 * (0.3 if any(part in name for part in last) else 1)
