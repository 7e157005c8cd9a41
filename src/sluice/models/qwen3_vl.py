"""The text models of Qwen3-VL, dense or with experts. On text they are Qwen3 without sliding windows."""

from dataclasses import replace

from sluice.models import qwen
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.transforms import TransposedExperts
from sluice.util.fields import Fields

DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}
NO_IMAGES = {"n_deepstack_layers": 0}
TINY_ROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}


def _dense(stated: Fields) -> ModelConfig:
    stated.only("use_sliding_window", False)
    return qwen.QWEN3.configure(stated)


def _moe(stated: Fields) -> ModelConfig:
    stated.only("use_sliding_window", False)
    stated.only("norm_topk_prob", True)
    return qwen.QWEN3_MOE.configure(stated.updated({"norm_topk_prob": True}))


DENSE = Family(
    model_types=("qwen3_vl_text", "qwen3_vl"),
    configure=_dense,
    defaults=DEFAULTS | {"head_dim": 128},
    gguf=Gguf(names={"qwen3vl": None}, written=lambda config: qwen.rope_sections(config) | NO_IMAGES),
    tiny=tiny(128, 4, 2, 64, intermediate_size=192, rope_parameters=TINY_ROPE),
)

MOE = Family(
    model_types=("qwen3_vl_moe_text", "qwen3_vl_moe"),
    configure=_moe,
    defaults=DEFAULTS,
    layout=TransposedExperts(),
    gguf=replace(DENSE.gguf, names={"qwen3vlmoe": None}),
    tiny=tiny(
        128, 4, 2, 64, intermediate_size=64, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=64,
        rope_parameters=TINY_ROPE,
    ),
)  # fmt: skip
