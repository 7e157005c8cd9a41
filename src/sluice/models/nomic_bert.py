"""nomic-embed-text 1 and 1.5. They are BERT with RoPE and SwiGLU, and without biases."""

from dataclasses import replace

from sluice.models import bert
from sluice.specs import readers
from sluice.specs.encoders import (
    ATTENTION_NORM,
    EMBEDDING_NORM,
    MLP_NORM,
    EncoderConfig,
    EncoderFamily,
    post_norm_encoder,
)
from sluice.specs.transforms import FUSED_QKV, Accepted
from sluice.util.fields import Fields

# Its makers' configs have these keys for transformers'. Any scaling of RoPE starts beyond the trained length.
OWN_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",
}
OFF = ("prenorm", "parallel_block", "causal", "use_rms_norm", "moe_every_n_layers")


def _configure(stated: Fields) -> EncoderConfig:
    for key in (*OFF, "rotary_emb_interleaved", "rotary_emb_scale_base"):
        stated.only(key, False)
    stated.only("activation_function", "swiglu")
    stated.only("hidden_act", "silu", "swiglu")
    stated.only("rotary_emb_fraction", 1)
    return post_norm_encoder(stated, readers.attention(stated), gated=True)


NOMIC_BERT = EncoderFamily(
    model_types=("nomic_bert",),
    configure=_configure,
    defaults={"max_position_embeddings": 2048, "layer_norm_eps": 1e-12, "rope_theta": 1000.0},
    own_keys=OWN_KEYS,
    respelled=bert.respelled,
    tensor_names={
        **bert.EMBEDDINGS,
        "emb_ln": EMBEDDING_NORM,
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        **dict.fromkeys(("norm1", "post_attention_layernorm"), ATTENTION_NORM),
        **dict.fromkeys(("norm2", "post_mlp_layernorm"), MLP_NORM),
    },
    layout=Accepted(FUSED_QKV),
    gguf=replace(bert.BERT.gguf, names={"nomic-bert": None}),
    tiny={**bert.BERT.tiny, "hidden_size": 128, "num_attention_heads": 2},
)
