"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention without RoPE, an MLP or experts.

Feed-forward blocks have no gate. From Super up, the routed experts work in a narrower, latent space.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from sluice.kernels.shapes import Glu
from sluice.models import deepseek
from sluice.specs import mamba, readers
from sluice.specs.blocks import Block, LatentMoe, Mamba, Mlp, Moe
from sluice.specs.config import ModelConfig
from sluice.specs.family import Family, Gguf, tiny
from sluice.specs.transforms import FUSED_QKV, Accepted, InterleavedRope, Layout, Renamed
from sluice.util.fields import Fields

PATTERN, KINDS_KEY = "hybrid_override_pattern", "layers_block_type"
# A pattern has one of these letters for each layer. Newer configs list the words instead.
KINDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
WIDTHS = "feed_forward_length"


def _pattern(stated: Fields) -> str:
    if KINDS_KEY in stated:
        counted = stated.updated({"num_hidden_layers": len(stated.array(KINDS_KEY, str))})
        return "".join(KINDS[kind] for kind in readers.layer_kinds(counted, KINDS_KEY, KINDS))
    if not set(pattern := stated.text(PATTERN)) <= set(KINDS.values()):
        raise stated.unsupported(PATTERN, "choose a model whose layers are M, *, - or E")
    return pattern


def _mamba(stated: Fields) -> Mamba:
    stated.only("mamba_hidden_act", "silu", "swish")
    for key, value in {"use_bias": False, "mamba_proj_bias": False, "use_conv_bias": True}.items():
        stated.only(key, value)
    return mamba.read(
        stated, "mamba_num_heads", "n_groups", "mamba_head_dim", "ssm_state_size", "conv_kernel"
    )


def _moe(stated: Fields) -> Moe:
    shared = stated.integer("moe_shared_expert_intermediate_size")
    shape = replace(deepseek.sigmoid_moe(stated).shape, shared_width=shared)
    if latent := stated.integer("moe_latent_size", 0, low=0):
        return LatentMoe(shape, glu=Glu.RELU2, latent=latent)
    return Moe(shape, glu=Glu.RELU2)


def _configure(stated: Fields) -> ModelConfig:
    stated.only("mlp_hidden_act", "relu2")
    stated.only("sliding_window", 0)
    stated.only("block_configs", [])  # Puzzle's layers differ in size.
    pattern = _pattern(stated)

    @cache
    def block(letter: str) -> Block:
        if letter == "-":
            return replace(readers.mlp(stated), glu=Glu.RELU2)
        return {"M": _mamba, "*": readers.attention_without_rope, "E": _moe}[letter](stated)

    counted = stated.updated({"num_hidden_layers": len(pattern)})
    return readers.decoder(counted, lambda layer: (block(pattern[layer]),))


def _implied(stated: Fields) -> dict[str, Any]:
    """A layer with a width is a feed-forward block. Any other attends if it has KV heads."""
    wide, attends = (readers.gguf_layers_with(stated, key) for key in (WIDTHS, readers.KV_HEADS))
    feed_forward = "E" if stated.get("expert_count") else "-"
    letters = (feed_forward if w else "*" if a else "M" for w, a in zip(wide, attends, strict=True))
    epsilon = "attention.layer_norm_rms_epsilon"
    return {
        PATTERN: "".join(letters),
        "mamba_head_dim": mamba.gguf_head_size(stated),
        "rms_norm_eps": stated.number(epsilon if epsilon in stated else "attention.layer_norm_epsilon"),
    }


def _written(config: ModelConfig) -> dict[str, Any]:
    widths = {layer: block.width for layer, block in config.numbered(Mlp)}
    widths |= {layer: block.shape.width for layer, block in config.numbered(Moe)}
    stated = mamba.written(config) | readers.written_kv_heads(config)
    stated[WIDTHS] = [widths.get(layer, 0) for layer in range(len(config.layers))]
    stated |= {"attention.layer_norm_epsilon": config.norm_epsilon, "rope.scaling.finetuned": False}
    if moe := config.first(Moe):
        stated["expert_shared_feed_forward_length"] = moe.shape.shared_width
    return stated | ({"moe_latent_size": moe.latent} if isinstance(moe, LatentMoe) else {})


# Files give every layer's one norm the name of attention's.
ONE_NORM = Layout(*(Renamed("attn_norm.weight", "ffn_norm.weight", kind) for kind in (Mlp, Moe)))

NEMOTRON_H = Family(
    model_types=("nemotron_h",),
    configure=_configure,
    defaults={
        "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "head_dim": 128, "n_groups": 8,
        "conv_kernel": 4, "norm_topk_prob": True,
    },
    own_keys={
        "rms_norm_eps": "layer_norm_epsilon", "n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
    },
    respelled=lambda name: name.replace("backbone.", "model.", 1),
    tensor_names={
        "embeddings": "token_embd",
        "norm_f": "output_norm",
        "norm": "attn_norm",
        **mamba.tensor_names("mixer"),
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        "mixer.o_proj": "attn_output",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"mixer.{of}{part}_proj": f"ffn_{part}" for of in ("", "experts.") for part in ("up", "down")},
        **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    },
    layout=Layout(
        # transformers can be asked to save the experts as it holds them, in stacks.
        Accepted(*(Renamed(f"ffn_{part}", f"ffn_{part}_exps.weight") for part in ("up", "down"))),
        ONE_NORM, mamba.SAFETENSORS,
    ),
    gguf=Gguf(
        names={"nemotron_h": None, "nemotron_h_moe": None},
        keys={
            "mamba_num_heads": mamba.HEADS, "n_groups": mamba.GROUPS, "ssm_state_size": mamba.STATE_SIZE,
            "conv_kernel": mamba.TAPS, "n_routed_experts": "expert_count", "n_group": "expert_group_count",
            "topk_group": "expert_group_used_count", "norm_topk_prob": "expert_weights_norm",
            "routed_scaling_factor": "expert_weights_scale", "moe_latent_size": "moe_latent_size",
            "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        },
        implied=_implied,
        written=_written,
        layout=Layout(Accepted(FUSED_QKV), InterleavedRope(), ONE_NORM, mamba.GGUF),
        optional_tensors=("attn_output.bias",),
    ),
    tiny=tiny(
        96, 4, 2, 32, num_hidden_layers=5, hybrid_override_pattern="ME*ME", mamba_num_heads=4,
        mamba_head_dim=80, n_groups=2, ssm_state_size=32, chunk_size=32, n_routed_experts=6,
        num_experts_per_tok=2, intermediate_size=96, moe_intermediate_size=96,
        moe_shared_expert_intermediate_size=160, routed_scaling_factor=1.5,
    ),
)  # fmt: skip
