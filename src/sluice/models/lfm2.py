"""LFM2 and LFM2.5, dense or with experts. Most layers have a short convolution, and the rest attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sluice.models.deepseek import GGUF_SIGMOID
from sluice.specs import readers
from sluice.specs.blocks import Block, Mlp, Moe, ShortConvolution
from sluice.specs.config import OUTPUT_NORM, ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.readers import FULL_ATTENTION
from sluice.specs.transforms import FUSED_QKV, Accepted, Flattened, Layout, Renamed
from sluice.util.fields import Fields
from sluice.util.rounding import round_up

CONVOLUTION, TAPS = "conv", "shortconv.l_cache"


def convolution(stated: Fields) -> ShortConvolution:
    stated.only("conv_bias", False)
    return ShortConvolution(stated.integer("hidden_size"), stated.integer("conv_L_cache"))


def _hybrid(stated: Fields, feed_forward: Callable[[int], Block]) -> ModelConfig:
    attending = stated.array("full_attn_idxs", int, list(range(readers.layer_count(stated))))
    convolves = readers.layers_of_type(stated, CONVOLUTION, lambda layer: layer not in attending)
    attention = replace(readers.attention(stated), head_norms=True)
    return readers.decoder(
        stated, lambda layer: (convolution(stated) if convolves[layer] else attention, feed_forward(layer))
    )


def _dense(stated: Fields) -> ModelConfig:
    """Unless told otherwise, it derives its width from the stated one, as the first Llama did."""
    width = stated.integer("intermediate_size")
    if stated.flag("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if "block_ffn_dim_multiplier" in stated:
            width = int(stated.number("block_ffn_dim_multiplier", high=1024) * width)
            width = round_up(width, stated.integer("block_multiple_of", 256))
    mlp = Mlp(stated.updated({"intermediate_size": width}).integer("intermediate_size"))
    return _hybrid(stated, lambda layer: mlp)


def _moe(stated: Fields) -> ModelConfig:
    shape = replace(
        readers.experts(stated, "num_experts", "moe_intermediate_size"),
        sigmoid=True,
        normalize=stated.flag("norm_topk_prob", True),
        scale=stated.number("routed_scaling_factor", 1),
    )
    dense = stated.integer("num_dense_layers", 0, low=0)
    return _hybrid(stated, lambda layer: readers.mlp(stated) if layer < dense else Moe(shape))


def _implied(stated: Fields) -> dict[str, Any]:
    stated.only("attention.sliding_window", 0)
    stated.only("decision.block_count", 0)
    convolves = (not attends for attends in readers.gguf_layers_with(stated, readers.KV_HEADS))
    return {"layer_types": readers.layer_types(CONVOLUTION, convolves), "block_auto_adjust_ff_dim": False}


def _implied_of_moe(stated: Fields) -> dict[str, Any]:
    stated.only("expert_gating_func", GGUF_SIGMOID)
    return _implied(stated)


def written(config: ModelConfig) -> dict[str, Any]:
    block = config.first(ShortConvolution)
    return readers.written_kv_heads(config) | {TAPS: block.taps if block else DENSE.defaults["conv_L_cache"]}


def _written_of_moe(config: ModelConfig) -> dict[str, Any]:
    dense = len(config.blocks(Mlp))
    return written(config) | {"leading_dense_block_count": dense, "expert_gating_func": GGUF_SIGMOID}


DENSE = Family(
    model_types=("lfm2",),
    configure=_dense,
    defaults={
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 128_000, "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1, "tie_word_embeddings": True,
    },
    own_keys={"rms_norm_eps": "norm_eps", "intermediate_size": "block_ff_dim"},
    tensor_names={
        "embedding_norm": "output_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    },
    layout=Layout(Flattened("shortconv.conv.weight")),
    gguf=Gguf(
        names={"lfm2": None},
        keys={"conv_L_cache": TAPS},
        implied=_implied,
        written=written,
        layout=Layout(Accepted(FUSED_QKV), Renamed("token_embd_norm.weight", OUTPUT_NORM)),
    ),
    tiny=tiny(
        320, 5, 1, 64, num_hidden_layers=3, layer_types=[CONVOLUTION, FULL_ATTENTION, CONVOLUTION],
        intermediate_size=200, block_ffn_dim_multiplier=1.1, block_multiple_of=32, tie_word_embeddings=True,
        pad_token_id=None,
    ),
)  # fmt: skip

MOE = replace(
    DENSE,
    model_types=("lfm2_moe",),
    configure=_moe,
    defaults={**DENSE.defaults, "num_dense_layers": 2},
    own_keys={"rms_norm_eps": "norm_eps"},
    tensor_names={
        **DENSE.tensor_names,
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        "feed_forward.experts.w1": "ffn_gate",
        "feed_forward.experts.w3": "ffn_up",
        "feed_forward.experts.w2": "ffn_down",
        # transformers holds them under these names in memory, and can be asked to save them so.
        "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "feed_forward.experts.down_proj": "ffn_down_exps.weight",
    },
    gguf=replace(
        DENSE.gguf,
        names={"lfm2moe": None},
        keys={**DENSE.gguf.keys, "num_dense_layers": "leading_dense_block_count"},
        implied=_implied_of_moe,
        written=_written_of_moe,
        implemented=("expert_gating_func",),
    ),
    tiny=tiny(
        128, 4, 2, 32, num_hidden_layers=3, layer_types=[CONVOLUTION, FULL_ATTENTION, CONVOLUTION],
        intermediate_size=160, num_dense_layers=1, num_experts=6, num_experts_per_tok=2,
        moe_intermediate_size=64, tie_word_embeddings=True, pad_token_id=None,
    ),
)  # fmt: skip
