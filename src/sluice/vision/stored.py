"""Reads a tower's settings and lists its tensors: from a model's folder, an mmproj or a GGUF of Ollama's."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from sluice.catalog import projectors
from sluice.catalog.files import read_json
from sluice.catalog.gguf_header import read_header
from sluice.catalog.shards import CONFIG, IMAGE_SETTINGS
from sluice.checkpoint.gguf.model import gguf_weights
from sluice.checkpoint.quantized.modules import Repacker
from sluice.checkpoint.quantized.settings import read_quantization
from sluice.checkpoint.safetensors.header import read_entries
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError
from sluice.specs.transforms import Weights
from sluice.util.fields import REDOWNLOAD, Fields
from sluice.vision.names import is_used, usual_name

# These map transformers' keys to those under `clip.vision`, or in Ollama's files under `ARCHITECTURE.vision`.
GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
    "scale_factor": "projector.scale_factor",
    "pooling_kernel_size": "projector.scale_factor",
    "spatial_merge_size": "spatial_merge_size",
    "deepstack_visual_indexes": "deepstack_visual_indexes",
    "is_deepstack_layers": "is_deepstack_layers",
}
GGUF_PROCESSOR_KEYS = {
    "image_mean": "image_mean",
    "image_std": "image_std",
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
    "shortest_edge": "shortest_edge",
    "longest_edge": "longest_edge",
}
OLLAMA_KEYS = {"spatial_merge_size": "spatial_merge_size", "mm_tokens_per_image": "mm.tokens_per_image"}
OWN_KEYS = {
    **{"depth": "num_hidden_layers", "num_heads": "num_attention_heads"},
    **{"rms_norm_eps": "layer_norm_eps", "hidden_activation": "hidden_act"},
}
OUTER_KEYS = (
    *("scale_factor", "spatial_merge_size", "mm_tokens_per_image"),
    *("projector_hidden_act", "vision_feature_layer"),
)


class Maker(Enum):
    """The program that wrote the file, which decides the order of some rows and columns."""

    TRANSFORMERS = auto()
    LLAMA_CPP = auto()
    OLLAMA = auto()


@dataclass(frozen=True)
class Stored:
    kind: str  # llama.cpp's projector type
    maker: Maker
    stated: Fields  # the tower's settings, under transformers' keys
    processor: Fields  # the same for the preprocessing, with the keys of `size` at the top
    weights: Weights

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.weights:
            raise ModelError(f"{self.stated.source}: the tower's tensor {tensor} is missing; {REDOWNLOAD}")
        return self.weights[tensor].shape


def read_stored(path: Path, files: WeightFiles) -> Stored:
    return _from_folder(path, files) if path.is_dir() else _from_gguf(path, files)


def _from_folder(folder: Path, files: WeightFiles) -> Stored:
    outer = read_json(folder / CONFIG)
    kind, own = projectors.config_kind(outer), outer.section("vision_config")
    stated = own.updated({usual: own.get(key) for key, usual in OWN_KEYS.items() if key in own})
    stated = stated.updated({key: outer.get(key) for key in OUTER_KEYS if key in outer})
    stated = stated.updated(own.section("rope_parameters").values)
    alone, nested = (read_json(folder / name, optional=True) for name in IMAGE_SETTINGS)
    processor = nested.section("image_processor") if "image_processor" in nested else alone
    processor = processor.updated((processor if "size" in processor else own).section("size").values)
    entries = read_entries(projectors.tower_shards(folder), files)
    entries = [each for each in entries if projectors.is_tower_tensor(each.name) and is_used(each.name)]
    repacker = Repacker(read_quantization(outer, folder), files, lambda bias: True)
    weights = {usual_name(each.name): each.weight() for each in repacker.entries(str(folder), entries)}
    return Stored(kind, Maker.TRANSFORMERS, stated, processor, weights)


def _from_gguf(path: Path, files: WeightFiles) -> Stored:
    header = read_header(files.open(path), skim=True)
    kind, architecture = projectors.gguf_kind(header.metadata), header.metadata.text("general.architecture")
    outer = header.metadata.under(architecture)
    own = outer.under("vision")
    stated, processor = own.translated(GGUF_KEYS), own.translated(GGUF_PROCESSOR_KEYS)
    stated = stated.updated({usual: outer.get(key) for usual, key in OLLAMA_KEYS.items() if key in outer})
    stated = stated.updated({"use_gelu": outer.get("use_gelu")})
    if "preproc_image_size" in own:
        processor = processor.updated({"longest_edge": own.get("preproc_image_size")})
    weights = {
        usual_name(name): weight
        for name, weight in gguf_weights([header], files).items()
        if projectors.is_tower_tensor(name) and is_used(name)
    }
    maker = Maker.LLAMA_CPP if architecture == projectors.MMPROJ else Maker.OLLAMA
    return Stored(kind, maker, stated, processor, weights)
