"""Reads a GGUF adapter, as llama.cpp's convert_lora_to_gguf.py and Ollama write them."""

import math
from dataclasses import replace
from pathlib import Path

from sluice.checkpoint.gguf.model import gguf_headers, gguf_weights
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.lora.stored import MERGE, StoredAdapter, paired
from sluice.specs.family import Family

ENDINGS = (".lora_a", ".lora_b")
INVOCATION = "adapter.alora.invocation_tokens"


def read_gguf(path: Path, files: WeightFiles, family: Family) -> StoredAdapter:
    headers = gguf_headers(path, files)
    metadata = headers[0].metadata
    if metadata.get("general.type") != "adapter":
        raise ModelError(f"{path} is not an adapter; name a file that convert_lora_to_gguf.py wrote")
    if metadata.text("adapter.type") != "lora":
        raise metadata.unsupported("adapter.type", MERGE)
    if INVOCATION in metadata:
        raise metadata.unsupported(INVOCATION, "use an adapter that acts on every token")
    if (architecture := metadata.text("general.architecture")) not in family.gguf.names:
        raise ModelError(
            f"{path} is an adapter for {architecture!r:.80} models, and this is a {family.gguf_name} model; "
            "use the model that it was trained on"
        )
    alpha = metadata.number("adapter.lora.alpha", 0, above=-math.inf)  # llama.cpp takes 0 for unscaled.
    pairs = paired(str(path), gguf_weights(headers, files).items(), ENDINGS)
    scaled = {pair.module: replace(pair, scale=alpha / pair.rank if alpha else 1.0) for pair in pairs}
    return StoredAdapter(scaled, family.gguf.layout, family.gguf.tiled_heads)
