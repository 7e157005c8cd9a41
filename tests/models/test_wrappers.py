"""Multimodal checkpoints, as transformers builds and saves them, run as their text models."""

import shutil

import engines
import pytest
import transformers
from parity import PROMPT, assert_agrees, logits_of

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
QWEN = {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}}
TOWERS = {
    "gemma3": {"vision_config": TOWER | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        "audio_config": TOWER | {"output_proj_dims": 32},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 16},
        "audio_config": {},
    },
    "muse_glimmer": {"vision_config": TOWER, "out_hidden_size": 128, "projector_hidden_size": 32},
    "qwen3_vl": QWEN,
    "qwen3_vl_moe": QWEN,
}


@pytest.mark.parametrize("variant", TOWERS)
def test_a_multimodal_model_runs_as_its_text_model(tiny_pair, tmp_path, variant):
    folder, text_model = tiny_pair(variant)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    text = text_model.config
    stated = text.to_dict() | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        variant, text_config=stated, tie_word_embeddings=text.tie_word_embeddings, **TOWERS[variant]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    with engines.load(tmp_path, "cpu") as engine:
        assert_agrees(engine, logits_of(model, PROMPT), "whole")
