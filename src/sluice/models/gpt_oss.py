"""gpt-oss. Every other layer slides, heads have sinks, and the experts have biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from sluice.kernels.shapes import CLAMP_LIMIT, CLAMP_SLOPE, Glu
from sluice.specs import readers
from sluice.specs.blocks import Moe
from sluice.specs.config import OUTPUT, ModelConfig
from sluice.specs.family import Family, Gguf, stated_biases, tiny
from sluice.specs.transforms import (
    FUSED_QKV,
    Accepted,
    AlternatingExperts,
    Layout,
    Renamed,
    TransposedExperts,
)
from sluice.util.fields import Fields

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
OLLAMA_NAMES = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
}


def _configure(stated: Fields) -> ModelConfig:
    stated.only("swiglu_limit", CLAMP_LIMIT)
    stated.only("swiglu_alpha", CLAMP_SLOPE)
    stated = stated.updated({"rope_parameters": stated.get("rope_parameters") or YARN})
    full = replace(readers.attention(stated), sinks=True)
    moe = Moe(readers.experts(stated, "num_local_experts", "intermediate_size"), glu=Glu.CLAMPED, biased=True)
    slides = readers.layers_of_type(stated, readers.SLIDING_ATTENTION, lambda layer: layer % 2 == 0)
    return readers.decoder(stated, lambda n: (readers.sliding(stated, full) if slides[n] else full, moe))


def _implied(stated: Fields) -> dict[str, Any]:
    """Older files do not say that YaRN's range is not truncated, and Ollama's do not even name YaRN."""
    rope = stated.under("rope")
    rope.only("freq_base_swa", rope.get("freq_base"))
    yarn: dict[str, Any] = {"truncate": rope.flag("scaling.yarn_truncate", False)}
    if "scaling.factor" in rope and "scaling.type" not in rope:
        yarn["rope_type"] = "yarn"
    width = stated.get("expert_feed_forward_length") or stated.get("feed_forward_length")
    return readers.gguf_windows(stated, 2) | {"rope_parameters": yarn, "intermediate_size": width}


GPT_OSS = Family(
    model_types=("gpt_oss",),
    configure=_configure,
    defaults={
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 128,
        "num_experts_per_tok": 4, "sliding_window": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000.0,
    },
    tensor_names={
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    },
    layout=Layout(TransposedExperts(), AlternatingExperts()),
    biased=lambda stated: stated_biases(stated, default=True),
    alternating=True,
    gguf=Gguf(
        names={"gpt-oss": None, "gptoss": None},  # The second is Ollama's.
        implied=_implied,
        written=lambda config: readers.written_windows(config) | {"rope.scaling.yarn_truncate": False},
        implemented=(readers.WINDOW_PATTERN,),
        layout=Layout(
            Accepted(FUSED_QKV, *(Renamed(*names) for names in OLLAMA_NAMES.items())),
            Renamed("post_attention_norm.weight", "ffn_norm.weight"),
        ),
        optional_tensors=("attn_output.bias",),
        required_tensors=(OUTPUT, "blk.0.attn_output.bias"),
    ),
    # With this base YaRN's range is whole numbers, so llama.cpp, which always truncates it, can be compared.
    tiny=tiny(
        160, 8, 1, 64, intermediate_size=160, num_local_experts=6, num_experts_per_tok=3, sliding_window=48,
        rope_parameters=YARN | {"factor": 8.0, "original_max_position_embeddings": 128, "rope_theta": 6430.0},
    ),
)  # fmt: skip
