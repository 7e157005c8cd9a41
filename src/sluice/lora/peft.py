"""Reads an adapter that `peft` has saved: a folder with its settings and its safetensors."""

import math
import re
from dataclasses import replace
from pathlib import Path

from sluice.catalog.files import PICKLE_REMEDY, read_json
from sluice.catalog.shards import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from sluice.checkpoint.safetensors.header import read_entries
from sluice.checkpoint.tensor_names import gguf_name
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.lora.stored import MERGE, Pair, StoredAdapter, paired
from sluice.specs.family import Family
from sluice.util.fields import Fields

PREFIX = "base_model.model."
ENDINGS = (".lora_A.weight", ".lora_B.weight")

# Each of these settings changes the arithmetic unless it is empty or off. `peft` adds variants of LoRA as
# `use_NAME` or `NAME_config`, so those are refused unseen.
UNIMPLEMENTED = re.compile(
    r"use_.*|.*_config|modules_to_save|lora_bias|layer_replication|trainable_token_indices|target_parameters"
    r"|alora_invocation_tokens|invocation_string"
)
# These are followed, or act only in training, or only where `init_lora_weights` says so.
HARMLESS = re.compile(r"use_rslora|(runtime|megatron|loftq|eva|corda|lora_ga)_config")
# Other ways to start an adapter also change the base's weights, and it fits only those.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_peft(folder: Path, files: WeightFiles, family: Family) -> StoredAdapter:
    stated, weights = read_json(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    _refuse_variants(stated)
    if not weights.exists() and weights.with_suffix(".bin").exists():
        raise ModelError(f"{folder} has only a pickled adapter. {PICKLE_REMEDY}")
    tensors = ((entry.name.removeprefix(PREFIX), entry.weight()) for entry in read_entries([weights], files))
    pairs: dict[str, Pair] = {}
    for pair in paired(str(folder), tensors, ENDINGS):
        name = gguf_name(f"{pair.module}.weight", family.tensor_names)
        if name in pairs:
            raise ModelError(f"{folder} adapts {pair.module!r:.120} twice; save one adapter in each folder")
        pairs[name] = replace(pair, scale=_scale(stated, pair))
    return StoredAdapter(pairs, family.layout)


def _refuse_variants(stated: Fields) -> None:
    if stated.text("peft_type").upper() != "LORA":
        raise stated.unsupported("peft_type", MERGE)
    for key, value in stated.values.items():
        if value and UNIMPLEMENTED.fullmatch(key) and not HARMLESS.fullmatch(key):
            raise stated.unsupported(key, MERGE)
    if stated.text("bias", "none") != "none":
        raise stated.unsupported("bias", MERGE)
    if (key := "init_lora_weights") in stated and stated.get(key) not in PLAIN_STARTS:
        raise stated.unsupported(key, f"have peft convert it to a plain LoRA as it saves, or {MERGE}")


def _scale(stated: Fields, pair: Pair) -> float:
    ranks, key = _setting_of(pair.module, stated, "rank_pattern", "r")
    if (rank := ranks.integer(key, 8)) != pair.rank:
        raise ModelError(
            f"{stated.source} gives {pair.module!r:.120} a rank of {rank}, but its tensors have {pair.rank}; "
            "use the settings that were saved with them"
        )
    alphas, key = _setting_of(pair.module, stated, "alpha_pattern", "lora_alpha")
    alpha = alphas.number(key, 8, above=-math.inf)
    return alpha / (math.sqrt(rank) if stated.flag("use_rslora", False) else rank)


def _setting_of(module: str, stated: Fields, patterns: str, usual: str) -> tuple[Fields, str]:
    """Find a module's setting. It is under the first pattern that matches the last parts of its name."""
    section = stated.section(patterns)
    try:
        key = next((each for each in section.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except (re.error, RecursionError, OverflowError):
        raise stated.invalid(patterns, "keyed by regular expressions") from None
    return (stated, usual) if key is None else (section, key)
