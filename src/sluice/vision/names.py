"""Gives a tower's tensors the names of llama.cpp's mmproj files, in place of transformers' or Ollama's."""

import re


def _inverted(spellings: dict[str, tuple[str, ...]]) -> dict[str, str]:
    return {other: usual for usual, others in spellings.items() for other in others}


LAYER_MODULES = _inverted(
    {
        "ln1": ("layer_norm1", "norm1", "input_layernorm", "attention_norm", "attn_norm"),
        "ln2": ("layer_norm2", "norm2", "pre_feedforward_layernorm", "ffn_norm"),
        "attn_qkv": ("qkv",),
        "attn_q": ("q_proj",),
        "attn_k": ("k_proj",),
        "attn_v": ("v_proj",),
        "attn_q_norm": ("q_norm",),
        "attn_k_norm": ("k_norm",),
        "attn_out": ("out_proj", "o_proj", "proj", "attn_output"),
        "attn_post_norm": ("post_attention_layernorm",),
        "ffn_gate": ("gate_proj",),
        "ffn_up": ("fc1", "linear_fc1", "up_proj"),
        "ffn_down": ("fc2", "linear_fc2", "down_proj"),
        "ffn_post_norm": ("post_feedforward_layernorm",),
    }
)
OTHER_MODULES = _inverted(
    {
        "v.patch_embd": (
            *("patch_embedding", "patch_embed.proj", "patch_embed"),
            *("patch_conv", "input_proj", "patch_dense"),
        ),
        "v.position_embd": ("position_embedding", "pos_embed"),
        "v.position_embd.weight": ("position_embedding_table", "pos_embedding"),
        "v.patch_norm.1": ("patch_ln1",),
        "v.patch_norm.2": ("patch_ln2",),
        "v.patch_norm.3": ("pos_norm",),
        "v.pre_ln": ("ln_pre", "encoder_norm"),
        "v.post_ln": ("post_layernorm", "merger.norm"),
        "v.std_bias": ("std_bias",),
        "v.std_scale": ("std_scale",),
        "mm.model.fc": ("modality_projection.proj",),
        "mm.0": ("merger.linear_fc1",),
        "mm.1": ("linear_1",),
        "mm.2": ("merger.linear_fc2", "linear_2"),
        "mm.input_norm": ("norm",),
        "mm.patch_merger": ("patch_merger.merging_layer",),
        "mm.soft_emb_norm": ("mm_soft_emb_norm",),
        "mm.input_projection": ("embedding_projection", "mm_input_projection"),
        "mm.input_projection.weight": ("mm_input_projection_weight",),
    }
)

_LAYER = re.compile(
    r".*\.(?:layers|blocks|blk)\.(?P<number>\d+)\.(?:(?:self_attn|attention|attn|mlp|feed_forward)\.)?"
    r"(?P<module>\w+)(?:\.linear)?(?P<kind>\.\w+)"
)
_OTHER = re.compile(
    r"(?:(?:model|v|mm|visual|vision_\w+|embeddings|patch_embedder|embed_vision|multimodal_embedder|connector"
    r"|multi_modal_projector)\.)*(?P<module>.*?)(?P<kind>\.weight|\.bias|)",
    re.DOTALL,
)
_DEEPSTACK = re.compile(r"deepstack_merger(?:_list)?\.(\d+)\.(?:linear_)?(\w+)")
# These serve sound, SigLIP's own training, and llama.cpp's way of ending a row of Pixtral's.
_UNUSED = re.compile(r"mm\.a\.|v\.token_embd\.img_break|(v|.*vision_(model|tower))\.head\.|.*\.inv_freq$")


def is_used(name: str) -> bool:
    return not _UNUSED.match(name)


def usual_name(name: str) -> str:
    """Unknown names stay, for the tower to refuse."""
    if layer := _LAYER.fullmatch(name):
        return f"v.blk.{layer['number']}.{LAYER_MODULES.get(layer['module'], layer['module'])}{layer['kind']}"
    other = _OTHER.fullmatch(name)
    assert other is not None
    if merger := _DEEPSTACK.fullmatch(other["module"]):
        return f"v.deepstack_merger.{merger[1]}.{merger[2]}{other['kind']}"
    return OTHER_MODULES[other["module"]] + other["kind"] if other["module"] in OTHER_MODULES else name
