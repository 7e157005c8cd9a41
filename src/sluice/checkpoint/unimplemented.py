"""Refuses the settings that would change a model's arithmetic and that Sluice does not implement.

Published files are full of keys that change nothing, such as those of training, vision towers and tools, so
an unknown key is no reason to refuse. These tables list the keys that llama.cpp, transformers or vLLM act on.
Each has the values at which it has no effect.
"""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sluice.catalog.shards import HADAMARD_MANIFEST
from sluice.errors import ModelError
from sluice.specs.blocks import Attending, Attention
from sluice.specs.config import ModelConfig
from sluice.util.fields import Fields

Neutral = Mapping[str, tuple[Any, ...]]

OTHER_MODEL = "choose a model without that setting"
OFF, UNSCALED = (0,), (0, 1)  # llama.cpp writes 0 for a factor that a model does not have.

# These follow the architecture's name. A key is not refused for a family that implements it.
GGUF_NEUTRAL: Neutral = {
    "attention.causal": (True,),
    "attention.clamp_kqv": OFF,
    "attention.indexer.top_k": OFF,
    "attention.max_alibi_bias": OFF,
    "attention.output_scale": UNSCALED,
    "attention.rope_pattern": (True,),
    "attention.shared_kv_layers": OFF,
    "attention.sliding_window_pattern": OFF,
    "attention.temperature_scale": OFF,
    "attention.value_scale": UNSCALED,
    "attn_logit_softcapping": OFF,
    "classifier_free_guidance": OFF,
    "embedding_scale": UNSCALED,
    "expert_gating_func": (0, 1),  # The number 1 stands for softmax.
    "expert_group_count": (0, 1),
    "expert_weights_scale": UNSCALED,
    "final_logit_softcapping": OFF,
    "hidden_activation": ("silu", "swish", "swiglu"),
    "hyper_connection.count": OFF,
    "logit_scale": UNSCALED,
    "norm_top_k_prob": (True,),  # This key is Ollama's.
    "num_loops": (0, 1),
    "realtime_delay_tokens": OFF,
    "residual_scale": UNSCALED,
    "rope.scaling.alpha": OFF,
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling_beta": OFF,  # This is Ollama's name for `attention.temperature_scale`.
    "router_logit_softcapping": OFF,
    "swiglu_clamp": OFF,
    "swiglu_clamp_exp": OFF,
    "swiglu_clamp_shexp": OFF,
    "use_parallel_residual": OFF,
}
JSON_NEUTRAL: Neutral = {
    "attn_logit_softcapping": OFF,
    "is_causal": (True,),
    "llama_4_scaling": ({},),
    "per_layer_config": ({},),
    "use_bidirectional_attention": OFF,
}


def refuse_unimplemented(stated: Fields, neutral: Neutral, implemented: Collection[str] = ()) -> None:
    """A setting may be one value, or a list with a value for each layer."""
    for key, harmless in neutral.items():
        if key in stated and key not in implemented:
            values = stated.get(key) if type(stated.get(key)) is list else [stated.get(key)]
            if any(value not in harmless for value in values):
                raise stated.unsupported(key, OTHER_MODEL)


def refuse_other_attention(stated: Fields, config: ModelConfig) -> None:
    """A GGUF may spell out the scale of scores and the size of values, even where its family fixes them."""
    key = "attention.scale"
    for block in config.blocks(Attending):
        if stated.get(key) and not math.isclose(stated.number(key), block.scale, rel_tol=1e-5):
            raise stated.unsupported(key, OTHER_MODEL)
        if isinstance(block, Attention):
            own = "_swa" if block.window and "attention.value_length_swa" in stated else ""
            stated.only(f"attention.value_length{own}", block.head_size)


def refuse_folded_gguf(metadata: Fields) -> None:
    for key in metadata.values:
        if key.startswith("prism.hadamard."):
            raise _folded(metadata.source, "its prism.hadamard keys")


def refuse_folded_folder(folder: Path) -> None:
    if (folder / HADAMARD_MANIFEST).exists():
        raise _folded(str(folder), f"its {HADAMARD_MANIFEST}")


def _folded(source: str, evidence: str) -> ModelError:
    return ModelError(
        f"{source} has a Hadamard rotation folded into its weights (see {evidence}), and Sluice does not "
        "rotate their inputs to match; choose a version of the model that is not folded"
    )
