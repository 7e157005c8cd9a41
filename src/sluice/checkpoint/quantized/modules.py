"""Makes one weight of each module's tensors. The tensors that are present decide the module's layout."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from sluice.checkpoint.quantized import row_major, transposed
from sluice.checkpoint.quantized.blocks import BadValuesError, pack
from sluice.checkpoint.quantized.layout import Layout, Parts
from sluice.checkpoint.quantized.schemes import Holding, Widening, holding, streams
from sluice.checkpoint.quantized.settings import Quantization
from sluice.checkpoint.safetensors.header import Entry, Stored
from sluice.checkpoint.tensor_names import EXPERT_NUMBER
from sluice.checkpoint.weight_files import WeightFiles, source_file
from sluice.quant import views
from sluice.quant.weight import Location, Packed, Weight

PIECE_BYTES = 1 << 20  # the size of one thread's task, which should stay in its core's cache
FLOAT_BYTES = 4

PLAIN, BLOCKS, INPUT_FACTORS = "weight", "weight_blocks", "pre_quant_scale"
# These map the last part of a tensor's name to the role that layouts know it by.
ROLES = {
    **{role: role for role in (*row_major.ROLES, *transposed.ROLES, INPUT_FACTORS)},
    "weight_packed": row_major.CODES,
    "weight_scale_inv": row_major.SCALES,  # This is a multiplier too, despite its name.
    BLOCKS: row_major.CODES,
    "weight_scales": row_major.SCALES,
}
# These scales serve activations and the KV cache, which Sluice does not quantize in that way.
_UNUSED = re.compile(
    r"(weight_)?((input|output|activation|q|k|v|kv|prob)_(global_scale|scale|scale_ub|zero_point)|[kv]_bias)"
)
_STACK = re.compile(
    r"(?P<module>.*\.experts\.(?:gate_up|down)_proj)(?:[._]weight)?(?:[._](?P<rest>\w+))?", re.S
)


def _module_and_leaf(name: str) -> tuple[str, str]:
    """Stacked experts are not modules, so the names of their tensors only grow suffixes."""
    if ("experts.gate_up_proj" in name or "experts.down_proj" in name) and (match := _STACK.fullmatch(name)):
        rest, leaf = match["rest"], "_".join(filter(None, (PLAIN, match["rest"])))
        return match["module"], rest if rest in ROLES and leaf not in ROLES else leaf
    module, _, leaf = name.rpartition(".")
    return module, leaf


class Repacker:
    """Repacks the quantized modules of one checkpoint."""

    def __init__(
        self,
        stated: Quantization,
        files: WeightFiles,
        biased: Callable[[str], bool],
        alternating: bool = False,
    ) -> None:
        """`biased` says whether the model has the bias of that name.

        Gate rows and up rows alternate in a stack of `_blocks`. They are left so if `alternating` is set.
        """
        self._stated, self._files, self._biased, self._alternating = stated, files, biased, alternating
        self._chunks = transposed.RowChunks()

    def entries(self, name: str, entries: Iterable[Entry]) -> list[Entry]:
        """Replace each quantized module's tensors by one `weight`. `name` is the model's name."""
        others, modules = _by_module(entries)
        alike: dict[object, list[tuple[str, dict[str, Entry], Parts]]] = defaultdict(list)
        for module, own in modules.items():
            if own.keys() == {PLAIN} and not own[PLAIN].name.endswith(("_packed", "_blocks")):
                others.append(own[PLAIN])
                continue
            parts = {role: entry.stored() for role, entry in own.items()}
            signature = frozenset((role, each.dtype, each.shape) for role, each in parts.items())
            alike[EXPERT_NUMBER.sub("", module), signature].append((module, own, parts))

        widening = Widening()
        for group in alike.values():
            weights = self._weights([parts for *_, parts in group], widening)
            for (module, own, _), weight in zip(group, weights, strict=True):
                tensor = module if _STACK.fullmatch(module) else f"{module}.{PLAIN}"
                others.append(replace(next(iter(own.values())), name=tensor, weight=partial(_same, weight)))
        widening.warn(name)
        # AutoGPTQ gives every module a bias, of zeros where the model has none.
        spare = {f"{module}.bias" for module, own in modules.items() if transposed.CODES in own}
        return [entry for entry in others if entry.name not in spare or self._biased(entry.name)]

    def _weights(self, modules: Sequence[Parts], widening: Widening) -> list[Weight]:
        first = modules[0]
        if INPUT_FACTORS in first:
            raise first[INPUT_FACTORS].unsupported("Sluice does not scale a matrix's inputs")
        is_transposed = not first.keys().isdisjoint(transposed.ROLES)
        known = transposed.ROLES if is_transposed else row_major.ROLES
        if stray := first.keys() - known:
            raise first[min(stray)].unsupported("it belongs to no layout with the tensors beside it")
        stacks = [[parts] if is_transposed else _matrices(parts) for parts in modules]
        matrices = [parts for stack in stacks for parts in stack]
        describe = transposed.transposed_layout if is_transposed else row_major.row_major_layout
        layout = describe(matrices, self._stated)
        held = holding(layout.scheme, layout.columns)

        weights = []
        for parts, stack in zip(modules, stacks, strict=True):
            own = [self._matrix(each, layout, held) for each in stack]
            codes = parts[known[0]]
            weight = views.stacked(own) if len(_as_rows(codes).shape) == 3 else own[0]
            if codes.name.endswith("gate_up_proj_blocks") and not self._alternating:
                weight = views.halves_first(weight, layout.rows)
            widening.note(held, weight, sum(each.nbytes for each in parts.values()))
            weights.append(weight)
        return weights

    def _matrix(self, parts: Parts, layout: Layout, held: Holding) -> Weight:
        fill = partial(_fill, self._files, parts, layout, held)
        weight = Weight(held.format, (layout.rows, layout.columns), fill, _locator(parts, layout))
        return self._chunks.through(weight) if layout.transposed else weight


def _locator(parts: Parts, layout: Layout) -> Callable[[int], Location] | None:
    """A transposed matrix can only be read whole, as an expert is. A dense matrix is read in runs of rows."""
    packing, codes = layout.packing, parts[layout.roles[0]]
    if packing is None or not streams(layout.scheme, layout.columns):
        return None
    if layout.transposed and not EXPERT_NUMBER.search(codes.name):
        return None

    def locate(first_row: int) -> Location:
        stored = map(parts.get, layout.roles)
        starts = tuple((source_file(each.file), each.offset) if each else None for each in stored)
        return Location(source_file(codes.file), codes.offset, packed=Packed(packing, starts, first_row))

    return locate


def _same(weight: Weight) -> Weight:
    return weight


def _by_module(entries: Iterable[Entry]) -> tuple[list[Entry], dict[str, dict[str, Entry]]]:
    """Return the entries that have no role, and the rest by module and role."""
    others: list[Entry] = []
    modules: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        module, leaf = _module_and_leaf(entry.name)
        if role := ROLES.get(leaf):
            if modules[module].setdefault(role, entry) is not entry:
                raise entry.repeated()
        elif not _UNUSED.fullmatch(leaf):
            others.append(entry)
    return others, modules


def _as_rows(codes: Stored) -> Stored:
    """MXFP4's `_blocks` have a further dimension, for the bytes of a block."""
    if codes.name.endswith("_blocks") and len(codes.shape) > 2:
        return replace(codes, shape=(*codes.shape[:-2], codes.shape[-2] * codes.shape[-1]))
    return codes


def _matrices(parts: Parts) -> list[Parts]:
    """List the tensors of each matrix in a stack. All share a tensor whose first size is not their count."""
    if row_major.CODES not in parts:
        return [parts]
    codes = _as_rows(parts[row_major.CODES])
    parts = {**parts, row_major.CODES: codes}
    if len(codes.shape) != 3:
        return [parts]
    count = codes.shape[0]
    own = [role for role, each in parts.items() if each.shape[:1] == (count,) and role != row_major.SHAPE]
    return [{**parts, **{role: parts[role].item(index) for role in own}} for index in range(count)]


def _fill(
    files: WeightFiles, parts: Parts, layout: Layout, held: Holding, first_row: int, out: Tensor
) -> None:
    blocks, rows = out.numpy(), range(first_row, first_row + len(out))
    read = layout.reader(parts, rows)
    row_bytes = FLOAT_BYTES * layout.columns if held.rounded else blocks.shape[1]
    stride = max(1, PIECE_BYTES // row_bytes // transposed.ROW_MULTIPLE) * transposed.ROW_MULTIPLE

    def repack(at: int) -> None:
        pack(read(rows[at : at + stride]), layout.scheme, held, blocks[at : at + stride])

    try:
        files.share(repack, range(0, len(rows), stride))
    except BadValuesError as error:
        codes = parts[transposed.CODES if layout.transposed else row_major.CODES]
        raise codes.damaged(str(error)) from None
