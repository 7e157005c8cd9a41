"""Writes a tiny model's tower under the names, shapes and keys that Ollama's converter gives it."""

import re

import seeing
import torch
from tiny_vision import SPECS, reference_model

ARCHITECTURES = {"qwen3_5": "qwen35", "qwen3_vl": "qwen3vl"}
PROJECTIONS = [
    (r"(self_attn|attention)\.([qkv])_proj", r"attn_\2"),
    (r"(mlp|feed_forward)\.(\w+)_proj", r"ffn_\2"),
]
QWEN = [
    *[("visual", "v"), ("patch_embed.proj", "patch_embed"), ("blocks", "blk"), ("attn.qkv", "attn_qkv")],
    *[("attn.proj", "attn_out"), ("merger_list", "merger")],
]
NAMES = {
    "qwen3_5": QWEN,
    "qwen3_vl": QWEN,
    "gemma3": [
        *[(r"vision_tower(\.vision_model)?(\.embeddings)?", "v"), ("encoder.layers", "blk"), *PROJECTIONS],
        *[("self_attn.out_proj", "attn_output"), ("_weight", ".weight"), ("multi_modal_projector", "mm")],
    ],
    "gemma4": [
        *[(r"\.linear\.", "."), ("vision_tower.encoder.layers", "v.blk"), ("self_attn.o_proj", "attn_out")],
        *[*PROJECTIONS, (r"self_attn\.", "attn_"), ("input_layernorm", "ln1"), ("vision_tower.std", "v.std")],
        *[("pre_feedforward_layernorm", "ln2"), ("post_attention_layernorm", "attn_post_norm")],
        *[("post_feedforward_layernorm", "ffn_post_norm"), (".*input_proj", "v.patch_embd")],
        *[(".*embedding_table", "v.position_embd.weight"), (".*embedding_projection", "mm.input_projection")],
    ],
    "mistral3": [
        *[("vision_tower", "v"), ("transformer.layers", "blk"), ("ln_pre", "encoder_norm"), *PROJECTIONS],
        *[
            ("attention.o_proj", "attn_output"),
            ("attention_norm", "attn_norm"),
            ("multi_modal_projector", "mm"),
        ],
    ],
}


def tower(kind):
    """Return the keys and the tensors."""
    spec, tensors = SPECS[kind], {}
    for name, tensor in reference_model(kind).model.state_dict().items():
        if not name.startswith("language_model"):
            for pattern, replacement in NAMES[spec.model_type]:
                name = re.sub(pattern, replacement, name)
            tensors |= _arranged(name, tensor)
    own, size = spec.tower, spec.preprocessing.get("size", {})
    keys = {
        "vision.block_count": own.get("depth") or own["num_hidden_layers"],
        "vision.attention.head_count": 2,
        "vision.patch_size": own["patch_size"],
        "vision.image_size": own.get("image_size"),
        "vision.deepstack_visual_indexes": own.get("deepstack_visual_indexes"),
        "mm.tokens_per_image": spec.outer.get("mm_tokens_per_image"),
    }
    keys |= {f"vision.{key}": size[key] for key in size if spec.processor == "Qwen2VL"}
    architecture = ARCHITECTURES.get(kind, spec.model_type)
    return {"general.architecture": architecture} | {
        f"{architecture}.{key}": keys[key] for key in keys
    }, tensors


def write(kind, path):
    return seeing.write_gguf(path, *tower(kind))


def _arranged(name, tensor):
    if "attn_qkv" in name:
        return {name.replace("qkv", part): each for part, each in zip("qkv", tensor.chunk(3), strict=True)}
    if name == "v.patch_embed.weight":
        tensor = tensor.flatten(0, 1)
    elif name == "v.patch_embd.weight":
        tensor = tensor.view(-1, 4, 4, 3).permute(0, 3, 1, 2)
    elif name == "mm.mm_soft_emb_norm.weight":
        tensor = tensor + 1
    return {name: torch.atleast_1d(tensor)}
