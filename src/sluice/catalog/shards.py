"""Finds the files of a folder or a repository that make up one model. Names use forward slashes."""

import re
from collections.abc import Container, Iterable
from pathlib import Path

from sluice.catalog.files import read_json
from sluice.errors import ModelError
from sluice.util.fields import REDOWNLOAD

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MANIFEST = "sluice.json"  # This marks a folder in the streaming format.
GGUF_TOKENIZER = "tokenizer.gguf.json"  # the `tokenizer.*` keys of a GGUF's metadata
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # as `peft` saves them
GENERATION_CONFIG = "generation_config.json"
HADAMARD_MANIFEST = "hadamard_packing.json"
# Tools that leave config.json alone put their settings in these files, each of which implies a method.
QUANTIZER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *PICKLE_SUFFIXES)
# These sets of files each hold a vocabulary, and the best comes first.
VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",), ("tiktoken.model",))
TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
TOKENIZER_FILES = (*(name for names in VOCABULARIES for name in names), *TOKENIZER_SETTINGS)
IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")
SETTINGS_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    GGUF_TOKENIZER,
    HADAMARD_MANIFEST,
    *QUANTIZER_FILES,
    *TOKENIZER_FILES,
    *IMAGE_SETTINGS,
)

_SHARD = re.compile(r"(?P<stem>.*)-\d{5}(?P<tail>-of-(?P<count>\d{5})\.\w+)", re.IGNORECASE)


def with_suffix(names: Iterable[str], *suffixes: str) -> list[str]:
    """List the matching names, without the hidden `._NAME` twins that macOS writes on foreign drives."""
    return sorted(name for name in names if name.lower().endswith(suffixes) and not name.startswith("._"))


def all_shards(name: str) -> list[str]:
    """List every file in the `-00001-of-0000N` series that `name` is part of, or `name` alone."""
    match = _SHARD.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    return [f"{match['stem']}-{number:05}{match['tail']}" for number in range(1, int(match["count"]) + 1)]


def safetensors_series(name: str, present: Container[str]) -> list[str]:
    """Like `all_shards`, but with any shard number 0. gpt-oss has one, which its names do not count."""
    match = _SHARD.fullmatch(name)
    zeroth = [f"{match['stem']}-00000{match['tail']}"] if match else []
    return sorted({*(each for each in zeroth if each in present), *all_shards(name)})


def unsharded_stem(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return match["stem"] if match else name.rpartition(".")[0]


def named_template_files(names: Iterable[str]) -> list[str]:
    """List the files of a model's further chat templates, such as the one for tools."""
    return sorted(name for name in names if re.fullmatch(r"additional_chat_templates/[^/]+\.jinja", name))


def safetensors_shards(folder: Path, names: Iterable[str]) -> list[str]:
    """List the weight files that are, or should be, among `names`. Any index is read from `folder`."""
    names = [name for name in names if "/" not in name and name != ADAPTER_WEIGHTS]
    if SINGLE in names:
        return [SINGLE]
    if INDEX in names:
        index = read_json(folder / INDEX).section("weight_map")
        shards = sorted({index.text(tensor) for tensor in index.values})
        if not shards or not all(re.fullmatch(r"[^/\\\0]+\.safetensors", name, re.I) for name in shards):
            raise ModelError(f"{folder / INDEX} must list .safetensors files in its own folder; {REDOWNLOAD}")
        return shards
    series = (safetensors_series(name, names) for name in with_suffix(names, ".safetensors"))
    return sorted({shard for shards in series for shard in shards})


def require_shards(paths: list[Path]) -> None:
    for number, path in enumerate(paths, 1):
        if len(paths) > 1 and not path.exists():
            raise ModelError(
                f"{path} is missing (shard {number} of {len(paths)}); download it to that folder"
            )
