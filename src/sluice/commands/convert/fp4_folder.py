"""Writes a Hugging Face folder again, with its layers' matrices in FP4.

It goes by the source's own tensors, so their names stay, and so do a vision tower and an MTP head.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from sluice.calibrate import InputStatistics
from sluice.catalog.files import read_bytes, read_json
from sluice.catalog.shards import CONFIG
from sluice.checkpoint import Checkpoint
from sluice.checkpoint.hyperparameters import describe_json
from sluice.checkpoint.quantized.settings import HEAD, KEYS
from sluice.checkpoint.safetensors.header import Entry, Stored, read_entries
from sluice.checkpoint.safetensors.model import repacker_for
from sluice.checkpoint.tensor_names import gguf_name, is_text_tensor
from sluice.checkpoint.weight_files import WeightFiles
from sluice.commands.convert.destination import GENERATION_CONFIG, PROCESSOR_FILES, QUANTIZATION
from sluice.commands.convert.fp4_layouts import Fp4Layout, module_tensors, settings
from sluice.commands.convert.safetensors_files import Described, Group, Shards, json_bytes
from sluice.commands.convert.sink import Sink, row_pieces
from sluice.commands.convert.stream import tokenizer_files
from sluice.errors import InputError
from sluice.models import FAMILIES
from sluice.quant.encode import reencoded
from sluice.quant.formats import BF16
from sluice.quant.views import decoded, flattened, joined, split, with_columns
from sluice.quant.weight import FILL_BYTES, Weight
from sluice.specs.blocks import Mamba, Moe, ShortConvolution
from sluice.util.rounding import round_up

# Engines multiply by each of these sets as one matrix, so its members share NVFP4's second scale.
FUSED = (
    ("attn_q", "attn_k", "attn_v", "attn_q_a", "attn_kv_a_mqa", "attn_qkv", "attn_gate", "ssm_in"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_shexp", "ffn_up_shexp"),
)
ALONE = ("attn_q_b", "attn_output", "ssm_out", "ffn_down", "ffn_down_shexp")
# This maps the GGUF name of each matrix that is quantized to the first of its set.
LEADERS = {name: names[0] for names in FUSED for name in names} | {name: name for name in ALONE}

_MATRIX = re.compile(r"blk\.(?P<layer>\d+)\.(?P<matrix>\w+)(\.(?P<expert>\d+))?\.weight")
STACKS = {"ffn_gate_up_exps": ("gate", "up"), "ffn_down_exps": ("down",)}  # each expert's matrices there
# Dense Granite 4 calls its plain matrices `input_linear` and `output_linear` too, but under `shared_mlp`.
_STACK = re.compile(r"(?P<block>.*)\.(experts\.(gate_up|down)_proj|(?<=_moe\.)(in|out)put_linear\.weight)")


@dataclass(frozen=True)
class Source:
    """A folder's tensors. A quantized module is one entry, of its values."""

    checkpoint: Checkpoint
    folder: Path
    own_names: Mapping[str, str]
    plain: list[Entry]
    repacked: list[Entry]


@contextmanager
def opened_source(checkpoint: Checkpoint) -> Iterator[Source]:
    paths = [path for path in checkpoint.paths if path.suffix.lower() == ".safetensors" and path.is_file()]
    if not paths:
        raise InputError(
            f"FP4 safetensors keep the config and tensor names of their source, which {checkpoint.name} no "
            "longer has; name the model's own safetensors with -m, or use -q fp4 in another format"
        )
    folder = paths[0].parent
    stated = read_json(folder / CONFIG)
    family = describe_json(stated).family
    if any(moe.biased for moe in checkpoint.config.blocks(Moe)):
        raise InputError(
            f"these FP4 layouts have no place for the biases of {family.name}'s experts; write GGUF or the "
            "streaming format, which keep MXFP4 experts as they are and make them with -q mxfp4"
        )
    if checkpoint.config.first(Mamba) or checkpoint.config.first(ShortConvolution):
        raise InputError(
            f"Sluice writes no FP4 safetensors for {family.name}'s recurrent layers; write GGUF or the "
            "streaming format"
        )
    with closing(WeightFiles()) as files:
        entries, repacker = read_entries(paths, files), repacker_for(family, stated, folder, files)
        found, stored = repacker.entries(checkpoint.name, entries), set(map(id, entries))
        plain, repacked = ([each for each in found if (id(each) in stored) == same] for same in (True, False))
        yield Source(checkpoint, folder, family.tensor_names, plain, repacked)


@dataclass(frozen=True)
class _Module:
    name: str
    weight: Weight
    inputs: InputStatistics | None


class Fp4Writer:
    def __init__(self, source: Source, layout: Fp4Layout, statistics: Mapping[str, InputStatistics]) -> None:
        self._source, self._layout, model = source, layout, source.checkpoint.config
        self._statistics = FAMILIES[model.architecture].layout.by_stored_name(statistics, model)
        self._sets: dict[tuple[str, str, int | None], list[_Module]] = defaultdict(list)
        groups = [_copied(entry.stored()) for entry in source.plain if not self._take(entry)]
        groups += [_widened(entry) for entry in source.repacked if not self._take(entry)]
        kept = [tensor for group in groups for tensor in group.tensors]
        quantized = [group for modules in self._sets.values() for group in self._quantized(modules)]
        self._shards = Shards([*groups, *quantized])
        self.type_bytes = Counter({layout.name: sum(group.nbytes for group in quantized)})
        for tensor in kept:
            self.type_bytes[tensor.dtype] += tensor.nbytes

        ignored = {HEAD, *(_module_of(tensor.name) for tensor in kept if len(tensor.shape) > 1)}
        quantization, others = settings(layout, sorted(ignored), calibrated=bool(statistics))
        config = _unquantized(read_json(source.folder / CONFIG).values) | {QUANTIZATION: quantization}
        self._texts = tokenizer_files(source.folder)
        self._texts |= {name: json_bytes(value) for name, value in {CONFIG: config, **others}.items()}
        for name in (GENERATION_CONFIG, *PROCESSOR_FILES):
            if (source.folder / name).exists():
                self._texts[name] = read_bytes(source.folder / name)
        self.size = self._shards.size + sum(map(len, self._texts.values()))

    def write(self, draft: Path, advance: Callable[[int], None]) -> None:
        self._shards.write(draft, advance)
        for name, data in self._texts.items():
            advance((draft / name).write_bytes(data))

    def _take(self, entry: Entry) -> bool:
        """Tell whether the entry is to be quantized, and if so add its modules to their sets."""
        match = _MATRIX.fullmatch(gguf_name(entry.name, self._source.own_names))
        if not (match and is_text_tensor(entry.name)):
            return False
        layer, matrix, expert = match["layer"], match["matrix"], match["expert"]
        if int(layer) >= len(self._source.checkpoint.config.layers):  # an MTP head
            return False
        if matrix in STACKS:
            for number, part, weight in self._experts(layer, STACKS[matrix]):
                module = f"{_module_of(entry.name)}.{number}.{part}_proj"
                self._add(module, weight, layer, f"ffn_{part}", number)
        elif matrix in LEADERS:
            self._add(_module_of(entry.name), entry.weight(), layer, matrix, int(expert) if expert else None)
        return matrix in STACKS or matrix in LEADERS

    def _experts(self, layer: str, parts: Sequence[str]) -> Iterator[tuple[int, str, Weight]]:
        """Quantized releases have a module for each expert's gate, up and down, which is never transposed."""
        stacks = (self._source.checkpoint.weights[f"blk.{layer}.ffn_{part}_exps.weight"] for part in parts)
        matrices = (split(flattened(stack), [stack.shape[1]] * stack.shape[0]) for stack in stacks)
        for number, expert in enumerate(zip(*matrices, strict=True)):
            yield from ((number, part, weight) for part, weight in zip(parts, expert, strict=True))

    def _add(self, module: str, weight: Weight, layer: str, matrix: str, expert: int | None) -> None:
        seen = self._statistics.get(f"blk.{layer}.{matrix}{'' if expert is None else '_exps'}.weight")
        if seen and expert is not None:
            seen = InputStatistics(seen.mean_squares[expert], seen.largest[expert], seen.tokens[expert])
        self._sets[layer, LEADERS[matrix], expert].append(_Module(module, weight, seen))

    def _quantized(self, modules: Sequence[_Module]) -> Iterator[Group]:
        """Encode a set as one matrix. Columns of zeros fill the last block, and are not written."""
        # A layer that shares another's KV cache may keep its own keys and values, which see no input.
        first, format = next((module for module in modules if module.inputs), modules[0]), self._layout.format
        whole = joined([module.weight for module in modules])
        padding = round_up(whole.columns, format.block_size) - whole.columns
        importance = pad(first.inputs.mean_squares, (0, padding)) if first.inputs else None
        blocks = reencoded(with_columns(whole, padding), format, importance, name=first.name)
        largest = first.inputs.largest if first.inputs else None
        for module, own in zip(modules, split(blocks, [each.weight.rows for each in modules]), strict=True):
            yield module_tensors(self._layout, module.name, own, whole.columns, largest)


def _module_of(tensor: str) -> str:
    stack = _STACK.fullmatch(tensor)
    return f"{stack['block']}.experts" if stack else tensor.removesuffix(".weight")


def _copied(stored: Stored) -> Group:
    def write(sink: Sink) -> None:
        for at in range(0, stored.nbytes, FILL_BYTES):
            sink.write(bytes(stored.file.read(stored.offset + at, min(FILL_BYTES, stored.nbytes - at))))

    return Group([Described(stored.name, stored.dtype, stored.shape)], write)


def _widened(entry: Entry) -> Group:
    """Write as BF16 a module that the source quantizes and this layout does not."""
    values = decoded(entry.weight())

    def write(sink: Sink) -> None:
        for piece in row_pieces(values):
            sink.write(piece.view(torch.float32).bfloat16())

    return Group([Described(entry.name, BF16.name, values.shape)], write)


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantized(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in KEYS
    }
