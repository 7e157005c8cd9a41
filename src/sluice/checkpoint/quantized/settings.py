"""Reads what a model's JSON files say about its quantization.

The tensors decide each layout. The settings refuse a method before its weights are downloaded, tell what
shapes cannot, and stand in for the tensors of a meta checkpoint.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sluice.catalog.files import read_json
from sluice.catalog.shards import QUANTIZER_FILES
from sluice.checkpoint.quantized.schemes import FP8_SCHEME, MXFP4_SCHEME, NVFP4_SCHEME, Kind, Scheme
from sluice.checkpoint.safetensors.header import OTHER_RELEASE
from sluice.util.fields import Fields

KEYS = ("quantization_config", "compression_config")

GPTQ_BITS = (4, 8, 2, 3)
EVERYTHING, HEAD = "*", "lm_head"
MODELOPT_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PC_PT"), FP8_SCHEME),
    **dict.fromkeys(("FP8_PB", "FP8_PB_WO", "FP8_PB_REAL"), replace(FP8_SCHEME, group=128)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4_SCHEME),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4_SCHEME),
    "MXFP8": replace(FP8_SCHEME, group=32),
    "W8A16": Scheme(Kind.INTEGER, 8),
}
COMPRESSED_FORMATS = (
    *(f"{name}-quantized" for name in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)

# A rule lists modules (names, parts of names, globs or `re:` patterns) and their scheme, or None for floats.
Rule = tuple[Sequence[str], Scheme | None]


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...] = ()  # The first that matches a module counts.
    tile_rows: tuple[int, ...] = ()  # the numbers of rows that share a block scale
    lowered_zeros: bool = True  # whether zero points are stored less 1, as in GPTQ before version 2
    transposed: bool = False  # whether tensors have a line for each input, as in GPTQ and AWQ

    @property
    def _schemes(self) -> list[Scheme]:
        return [scheme for _, scheme in self.rules if scheme]

    @property
    def extents(self) -> list[int]:
        """The numbers of rows or columns that are said to share a scale."""
        return [*(scheme.group for scheme in self._schemes), *self.tile_rows]

    @property
    def symmetric(self) -> bool:
        return bool(self._schemes) and all(scheme.symmetric for scheme in self._schemes)

    @property
    def nibbles(self) -> bool:
        """Whether all integers are said to have 4 bits."""
        return {scheme.bits for scheme in self._schemes if scheme.kind is Kind.INTEGER} == {4}

    @property
    def reordered(self) -> bool:
        return any(scheme.scattered for scheme in self._schemes)


def read_quantization(stated: Fields, folder: Path | None = None) -> Quantization:
    """Read config.json and, for the keys that it lacks, the side files in `folder`."""
    nested = stated, stated.section("text_config")
    found = [settings.section(key) for settings in nested for key in KEYS if key in settings][:1]
    for name, method in QUANTIZER_FILES.items():
        if folder and (folder / name).exists():
            side = read_json(folder / name)
            side = side.section("quantization") if "quantization" in side else side
            found.append(side if "quant_method" in side else side.updated({"quant_method": method}))
    values = {key: value for each in found[::-1] for key, value in each.values.items() if value is not None}
    if not values:
        return Quantization()
    settings = Fields(found[0].source, values)
    method = settings.text("quant_method", "modelopt" if "quant_algo" in settings else "").lower()
    if method not in METHODS:
        raise settings.unsupported("quant_method", f"it reads {', '.join(METHODS)}, so {OTHER_RELEASE}")
    return METHODS[method](settings)


def _choice(settings: Fields, key: str, default: str, choices: Sequence[str]) -> str:
    """Return the stated choice, in the letter case that it has in `choices`."""
    for choice in choices:
        if choice.lower() == settings.text(key, default).lower():
            return choice
    raise settings.unsupported(key, f"it reads {', '.join(choices)}, so {OTHER_RELEASE}")


def _left_out(settings: Fields, *keys: str) -> Rule:
    return [name for key in keys for name in settings.array(key, str, [])], None


def _group(settings: Fields, key: str = "group_size", default: int = 0) -> int:
    return max(0, settings.integer(key, default, low=-1))


def _tile(settings: Fields, key: str) -> tuple[int, int]:
    sizes = settings.array(key, int, [0, 0])
    if len(sizes) != 2 or min(sizes) < 0:
        raise settings.invalid(key, "the rows and columns of a block")
    return sizes[0], sizes[1]


def _all_but_the_head(settings: Fields, scheme: Scheme, *first: Rule) -> tuple[Rule, ...]:
    left_out = _left_out(settings, "modules_to_not_convert", "ignored_layers")
    head = scheme if settings.flag("lm_head", False) else None
    return left_out, ([HEAD], head), *first, ([EVERYTHING], scheme)


def _fp8(settings: Fields) -> Quantization:
    _choice(settings, "fmt", "e4m3", ["e4m3"])
    rows, columns = _tile(settings, "weight_block_size")
    return Quantization(_all_but_the_head(settings, replace(FP8_SCHEME, group=columns)), (rows,))


def _mxfp4(settings: Fields) -> Quantization:
    return Quantization((_left_out(settings, "modules_to_not_convert"), (["experts"], MXFP4_SCHEME)))


def _gptq_scheme(settings: Fields) -> Scheme:
    settings.only("bits", *sorted(GPTQ_BITS))
    group = _group(settings, default=128)
    scattered = bool(group) and settings.flag("desc_act", False) and not settings.flag("static_groups", False)
    return Scheme(Kind.INTEGER, settings.integer("bits", 4), group, settings.flag("sym", True), scattered)


def _gptq(settings: Fields) -> Quantization:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    version = _choice(settings, key, "gptq", ["gptq", "gptq_v2"])
    settings.only("is_marlin_format", False)
    if "rotation" in settings:
        raise settings.unsupported("rotation", OTHER_RELEASE)
    dynamic = settings.section("dynamic")

    def exception(pattern: str) -> Rule:
        if pattern.startswith("-:"):
            return [f"re:{pattern[2:]}"], None
        own = settings.updated(dynamic.section(pattern).values)
        return [f"re:{pattern.removeprefix('+:')}"], _gptq_scheme(own)

    exceptions = list(map(exception, dynamic.values))
    rules = _all_but_the_head(settings, _gptq_scheme(settings), *exceptions)
    return Quantization(rules, lowered_zeros=version == "gptq", transposed=True)


def _awq(settings: Fields) -> Quantization:
    _choice(settings, "version" if "version" in settings else "format", "gemm", ["gemm"])
    _choice(settings, "backend", "autoawq", ["autoawq", "auto"])
    settings.only("bits", 4)
    settings.only("w_bit", 4)
    group = _group(settings, default=_group(settings, "q_group_size", 128))
    scheme = Scheme(Kind.INTEGER, 4, group, symmetric=not settings.flag("zero_point", True))
    return Quantization(_all_but_the_head(settings, scheme), transposed=True)


def _modelopt(settings: Fields) -> Quantization:
    def algorithm(settings: Fields, *others: str) -> str:
        return _choice(settings, "quant_algo", "", [*MODELOPT_ALGORITHMS, *others])

    left_out = _left_out(settings, "ignore", "exclude_modules")
    if "quant_algo" not in settings:  # This happens when only the KV cache is quantized.
        return Quantization((left_out, *_config_groups(settings)))
    if scheme := MODELOPT_ALGORITHMS.get(algorithm(settings, "MIXED_PRECISION")):
        return Quantization((left_out, ([EVERYTHING], scheme)))
    layers, modules = settings.section("quantized_layers"), defaultdict(list)
    for module in layers.values:
        modules[MODELOPT_ALGORITHMS[algorithm(layers.section(module))]].append(module)
    rules = [(names, scheme) for scheme, names in modules.items()]
    return Quantization((left_out, *(rules or _config_groups(settings))))


def _sections(settings: Fields, key: str) -> Iterator[Fields]:
    return map(settings.section(key).section, settings.section(key).values)


def _config_groups(settings: Fields) -> list[Rule]:
    """Rules that name modules come before those that cover every linear module."""
    rules: list[Rule] = []
    for group in _sections(settings, "config_groups"):
        if "weights" in group:
            targets = [
                EVERYTHING if each == "Linear" else each for each in group.array("targets", str, ["Linear"])
            ]
            rules.append((targets, _compressed_scheme(group.section("weights"))))
    return sorted(rules, key=lambda rule: EVERYTHING in rule[0])


def _compressed_scheme(weights: Fields) -> Scheme:
    group = _tile(weights, "block_structure")[1] or _group(weights)
    if _choice(weights, "type", "int", ["int", "float"]) == "int":
        weights.only("num_bits", *range(2, 9))
        scattered = weights.get("actorder") in (True, "group", "dynamic")
        return Scheme(
            Kind.INTEGER, weights.integer("num_bits", 8), group, weights.flag("symmetric", True), scattered
        )
    weights.only("num_bits", 4, 8)
    if weights.integer("num_bits", 8) == 8:
        return replace(FP8_SCHEME, group=group)
    return MXFP4_SCHEME if group == MXFP4_SCHEME.group else NVFP4_SCHEME


def _compressed_tensors(settings: Fields) -> Quantization:
    _choice(settings.section("sparsity_config"), "format", "dense", ["dense"])
    for transform in _sections(settings.section("transform_config"), "config_groups"):
        for place in transform.array("apply", dict, []):  # Only weight transforms are already applied.
            _choice(Fields(settings.source, place), "location", "", ["weight_input", "weight_output"])
    if _choice(settings, "format", "mixed-precision", [*COMPRESSED_FORMATS, "dense"]) == "dense":
        return Quantization()
    groups = _sections(settings, "config_groups")
    tile_rows = tuple(_tile(group.section("weights"), "block_structure")[0] for group in groups)
    return Quantization((_left_out(settings, "ignore"), *_config_groups(settings)), tile_rows)


METHODS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
