"""Finds the LoRA adapters that come with a model, so that it is never run without them unnoticed."""

from pathlib import Path

from sluice.catalog import ollama, side_files
from sluice.catalog.files import read_json
from sluice.catalog.shards import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MANIFEST, safetensors_shards
from sluice.errors import ModelError


def own_adapters(model: Path) -> tuple[Path, ...]:
    """Return the GGUF adapters of Ollama's model, or the model's own folder if that holds a PEFT adapter.

    An adapter that was named in place of a model is refused.
    """
    if ollama.is_manifest(model):
        return tuple(ollama.read_model(model).adapters)
    if not (folder := side_files.whole_path(model)).is_dir():
        return ()
    if not ((folder / ADAPTER_CONFIG).exists() or (folder / ADAPTER_WEIGHTS).exists()):
        return ()
    if model.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) or not _holds_model(folder):
        base = read_json(folder / ADAPTER_CONFIG, optional=True).get("base_model_name_or_path")
        named = f" ({base!r:.120})" if base else ""
        raise ModelError(
            f"{folder} holds a LoRA adapter, which cannot run alone; pass it with --lora, and its base "
            f"model{named} with -m"
        )
    return (folder,)


def _holds_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    if MANIFEST in names or safetensors_shards(folder, names):
        return True
    return any(map(side_files.holds_model_in(folder), side_files.gguf_files(names)))
