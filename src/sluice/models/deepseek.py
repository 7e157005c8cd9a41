"""DeepSeek-V3, and Kimi K2 and K2.5, which differ from it only in size. They have MLA and sigmoid routing."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sluice.kernels.shapes import MlaShape
from sluice.quant import views
from sluice.specs import readers
from sluice.specs.blocks import Mla, Moe
from sluice.specs.config import ModelConfig, MtpConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.rope import read_rope, rope_parameters, yarn_score_gain
from sluice.specs.transforms import Accepted, Layout, Transform, Weights
from sluice.util.fields import Fields
from sluice.util.rounding import ceil_div

GGUF_SOFTMAX, GGUF_SIGMOID = 1, 2
V3_EXPERTS, KIMI_EXPERTS = 256, 384
K2_YARN_FACTOR = 32


def configure(stated: Fields, is_dense: Callable[[int], bool] | None = None) -> ModelConfig:
    """Unless `is_dense` picks them, the layers without experts are the first few."""
    mla, moe, first = _mla(stated), sigmoid_moe(stated), stated.integer("first_k_dense_replace", 0, low=0)
    dense = is_dense or (lambda layer: layer < first)
    return readers.decoder(stated, lambda layer: (mla, readers.mlp(stated) if dense(layer) else moe))


def _mla(stated: Fields) -> Mla:
    stated.only("rope_interleave", True)
    stated.only("attention_bias", False)
    shape = MlaShape(
        heads=stated.integer("num_attention_heads"),
        query_rank=stated.integer("q_lora_rank", 0, low=0),
        rank=stated.integer("kv_lora_rank"),
        nope_size=stated.integer("qk_nope_head_dim"),
        rotary_size=readers.even_size(stated, "qk_rope_head_dim"),
        value_size=stated.integer("v_head_dim"),
    )
    rope = rope_parameters(stated)
    scale = yarn_score_gain(rope) * shape.query_size**-0.5
    return Mla(shape=shape, rope=read_rope(rope, shape.rotary_size), scale=scale)


def sigmoid_moe(stated: Fields) -> Moe:
    stated.only("moe_layer_freq", 1)
    stated.only("scoring_func", "sigmoid")
    stated.only("topk_method", "noaux_tc")
    shape = readers.experts(stated, "n_routed_experts", "moe_intermediate_size")
    groups = readers.divisor(stated, "n_group", 1, shape.count, "experts")
    size = shape.count // groups
    if groups > 1 and size < 2:
        raise stated.invalid("n_group", f"at most half of the {shape.count} experts")
    shape = replace(
        shape,
        shared_width=shape.width * stated.integer("n_shared_experts", 0, low=0),
        sigmoid=True,
        normalize=stated.flag("norm_topk_prob", False),
        scale=stated.number("routed_scaling_factor", 1),
        groups=groups,
        used_groups=stated.integer("topk_group", groups, low=ceil_div(shape.used, size), high=groups),
    )
    return Moe(shape)


def implied(stated: Fields) -> dict[str, Any]:
    """Older files leave out the groups and YaRN's betas, which the published models' sizes then give away."""
    gating = stated.updated({"expert_gating_func": stated.get("expert_gating_func") or GGUF_SOFTMAX})
    gating.only("expert_gating_func", GGUF_SIGMOID)
    suffix = "_mla" if "attention.key_length_mla" in stated else ""
    values: dict[str, Any] = {
        "qk_nope_head_dim": stated.integer(f"attention.key_length{suffix}")
        - stated.integer("rope.dimension_count"),
        "v_head_dim": stated.integer(f"attention.value_length{suffix}"),
    }
    experts, scaling = stated.get("expert_count"), stated.under("rope.scaling")
    if "expert_group_count" not in stated and experts == V3_EXPERTS:
        values |= {"n_group": 8, "topk_group": 4}
    gain = 10 * scaling.number("yarn_log_multiplier") if scaling.get("yarn_log_multiplier") else None
    values["rope_parameters"] = {"mscale": gain, "mscale_all_dim": gain}
    if "yarn_beta_fast" not in scaling and (experts, scaling.get("factor")) == (KIMI_EXPERTS, K2_YARN_FACTOR):
        values["rope_parameters"]["beta_fast"] = 1
    return values


def _written(config: ModelConfig) -> dict[str, Any]:
    mla = config.blocks(Mla)[0]
    stated: dict[str, Any] = {
        "attention.key_length_mla": mla.shape.query_size,
        "attention.value_length_mla": mla.shape.value_size,
        "expert_gating_func": GGUF_SIGMOID,
    }
    rule, gain = mla.rope.rule, math.sqrt(mla.scale * mla.shape.query_size**0.5)
    if rule and rule.kind == "yarn" and rule.factor > 1 and not math.isclose(gain, 1, rel_tol=1e-5):
        stated["rope.scaling.yarn_log_multiplier"] = (gain - 1) / math.log(rule.factor)
    return stated


class _KeysWithValues(Transform):
    """`attn_kv_b` holds each head's key matrix, transposed, and then its value matrix."""

    def read(self, weights: Weights, config: ModelConfig) -> None:
        """Any halves that a file has beside `attn_kv_b` are ik_llama.cpp's, in another shape."""
        for layer, block in config.numbered(Mla):
            shape, both = block.shape, weights.get(name := f"blk.{layer}.attn_kv_b.weight")
            if both and both.shape == (shape.heads * (shape.nope_size + shape.value_size), shape.rank):
                keys, values = views.dealt(weights.pop(name), shape.nope_size, shape.value_size)
                weights[f"blk.{layer}.attn_k_b.weight"] = views.transposed(keys)
                weights[f"blk.{layer}.attn_v_b.weight"] = values

    def write(self, weights: Weights, config: ModelConfig) -> None:
        for layer, block in config.numbered(Mla):
            keys, values = (weights.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
            parts = [views.flattened(views.transposed(keys)), views.flattened(values)]
            both = views.interleaved(views.joined(parts), [part.rows for part in parts], block.shape.heads)
            weights[f"blk.{layer}.attn_kv_b.weight"] = both


DEEPSEEK_V3 = Family(
    model_types=("deepseek_v3", "kimi_k2"),
    configure=configure,
    defaults={
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
    mtp=MtpConfig(),
    tensor_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    },
    layout=Layout(_KeysWithValues()),
    gguf=Gguf(
        names={"deepseek2": None},
        keys={
            "q_lora_rank": "attention.q_lora_rank",
            "kv_lora_rank": "attention.kv_lora_rank",
            "qk_rope_head_dim": "rope.dimension_count",
            "first_k_dense_replace": "leading_dense_block_count",
            "n_routed_experts": "expert_count",
            "n_shared_experts": "expert_shared_count",
            "n_group": "expert_group_count",
            "topk_group": "expert_group_used_count",
            "norm_topk_prob": "expert_weights_norm",
            "routed_scaling_factor": "expert_weights_scale",
        },
        implied=implied,
        written=_written,
        implemented=("expert_gating_func",),
        layout=Accepted(_KeysWithValues()),
    ),
    tiny=tiny(
        224, 3, 3, 32, num_hidden_layers=3, intermediate_size=288, first_k_dense_replace=1, q_lora_rank=96,
        kv_lora_rank=160, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=96, n_routed_experts=12,
        num_experts_per_tok=3, moe_intermediate_size=64, n_shared_experts=2, n_group=3, topk_group=2,
        routed_scaling_factor=1.5, scoring_func="sigmoid",
        rope_parameters={
            "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    ),
)  # fmt: skip
