"""Finds a model's vision tower: among its own tensors, in an mmproj file beside it, or in Ollama's store."""

import re
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from sluice.catalog import companions, ollama, side_files
from sluice.catalog.files import ModelFile, read_json
from sluice.catalog.gguf_summary import summary_of
from sluice.catalog.hub.tags import label
from sluice.catalog.safetensors_header import read_table
from sluice.catalog.shards import CONFIG, INDEX, MANIFEST, SINGLE, safetensors_shards
from sluice.errors import ModelError, unreadable
from sluice.util.fields import Fields

MMPROJ = "clip"  # the `general.architecture` of an mmproj file
# The keys are llama.cpp's projector types. Each has transformers' model types and Ollama's architectures.
KINDS = {
    "idefics3": ("idefics3", "smolvlm"),
    "qwen3vl_merger": (
        *("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        *("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
    ),
    "gemma3": ("gemma3",),
    "gemma4v": ("gemma4",),
    "gemma4uv": ("gemma4_unified",),
    "pixtral": ("mistral3",),
}
OTHER_TOWER = "for images, choose Qwen3.5 or later, Qwen3-VL, Gemma 3 or 4, Mistral Small 3 or SmolVLM"
PRECISIONS = ("BF16", "F16", "Q8_0", "F32")  # in the order of preference
_KIND_OF = {name: kind for kind, names in KINDS.items() for name in names}
_WORD = re.compile("mmproj", re.IGNORECASE)
_TENSOR = re.compile(
    r"(v|mm)\.|(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|connector|multi_modal_projector)\."
)


def is_tower_tensor(name: str) -> bool:
    return bool(_TENSOR.match(name))


def is_projector(file: str) -> bool:
    return bool(_WORD.search(file.rpartition("/")[2]))


def config_kind(stated: Fields) -> str:
    if stated.text("model_type") not in _KIND_OF:
        raise stated.unsupported("model_type", OTHER_TOWER)
    return _KIND_OF[stated.text("model_type")]


def gguf_kind(metadata: Fields) -> str:
    architecture = metadata.text("general.architecture")
    if f"{architecture}.vision.block_count" not in metadata:
        raise ModelError(f"{metadata.source} holds no vision tower; name the model's mmproj file")
    if architecture != MMPROJ:
        if architecture not in _KIND_OF:
            raise metadata.unsupported("general.architecture", OTHER_TOWER)
        return _KIND_OF[architecture]
    key = "clip.vision.projector_type" if "clip.vision.projector_type" in metadata else "clip.projector_type"
    if metadata.text(key) not in KINDS:
        raise metadata.unsupported(key, OTHER_TOWER)
    return metadata.text(key)


def projectors_for(model: str, names: Collection[str]) -> list[str]:
    """List the mmproj files among `names` that belong to that model, with the best first."""

    def rank(file: str) -> tuple[bool, int]:
        precision = label(file).upper()
        named = companions.series(_bare_name(file)) == companions.series(model)
        return not named, PRECISIONS.index(precision) if precision in PRECISIONS else len(PRECISIONS)

    return sorted(companions.made_for(model, names, _bare_name), key=rank)


def tower_shards(folder: Path) -> list[Path]:
    """List the safetensors files that may hold a part of the tower."""
    names = [path.name for path in folder.iterdir()]
    shards = safetensors_shards(folder, names)
    if INDEX in names and SINGLE not in names:
        index = read_json(folder / INDEX).section("weight_map")
        shards = sorted({index.text(tensor) for tensor in index.values if is_tower_tensor(tensor)})
    return [folder / shard for shard in shards]


def find_tower(model: Path) -> Path | None:
    """Return the folder or the GGUF with the tower of a model, given as its folder, file or manifest."""
    try:
        if ollama.is_manifest(model := side_files.model_path(model)):
            blobs = ollama.projector_blobs(model)
            return blobs[0] if blobs else _if_embedded(ollama.read_model(model).shards[0])
        if not model.is_dir():
            return _if_embedded(model) or next(companions.stored_beside(model, projectors_for), None)
        names = [path.name for path in model.iterdir()]
        if MANIFEST in names or not safetensors_shards(model, names):
            return None
        states_tower = "vision_config" in read_json(model / CONFIG)
        return model if states_tower and any(map(_holds_tower, tower_shards(model))) else None
    except OSError as error:
        raise unreadable(model, error) from error


def sees_images(model: Path) -> bool:
    """Tell whether a model has a tower of a kind that runs. Only loading checks that the two match."""
    try:
        if tower := find_tower(model):
            return bool(
                config_kind(read_json(tower / CONFIG))
                if tower.is_dir()
                else gguf_kind(summary_of(tower).metadata)
            )
    except ModelError:
        pass
    return False


def _bare_name(file: str) -> str:
    return _WORD.sub("", file) if is_projector(file) else ""


def _if_embedded(model: Path) -> Path | None:
    return model if any(map(is_tower_tensor, summary_of(model).tensors)) else None


def _holds_tower(shard: Path) -> bool:
    with closing(ModelFile(shard)) as file:
        return any(map(is_tower_tensor, read_table(file)[0]))
