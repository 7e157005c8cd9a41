"""Finds the formats that a config's quantization implies, for a meta checkpoint."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sluice.checkpoint.quantized.schemes import holding, streams
from sluice.checkpoint.quantized.settings import HEAD, Quantization
from sluice.checkpoint.tensor_names import LAYER_MODULES
from sluice.errors import ModelError
from sluice.specs.config import OUTPUT
from sluice.specs.transforms import Weights

PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
NOT_LINEAR = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")  # Routers are never quantized.

_PREFIX = re.compile(r"^(model\.|language_model\.)*")
_MATRIX = re.compile(r"blk\.(?P<layer>\d+)\.(?P<matrix>\w+)\.weight")


class _Modules:
    """The modules that a rule covers. Plain names are looked up, as lists run to tens of thousands."""

    def __init__(self, patterns: Sequence[str], source: str) -> None:
        self._names, self._expressions = set(), []
        for pattern in patterns:
            if not pattern.startswith("re:") and "*" not in pattern:
                self._names.add(_PREFIX.sub("", pattern).strip("."))
                continue
            try:
                expression = pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern)
                self._expressions.append(re.compile(expression))
            except re.error as error:
                raise ModelError(
                    f"{source}: {pattern!r:.120} is not a valid pattern ({error}); correct it"
                ) from None

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        spellings = [prefix + module for prefix in PREFIXES]
        return not self._names.isdisjoint(runs) or any(
            expression.match(spelling) for expression in self._expressions for spelling in spellings
        )


def implied_formats(
    weights: Weights, stated: Quantization, own_names: Mapping[str, str], source: str
) -> Weights:
    """Give `weights`, which are never read, the formats that they would be repacked into.

    Those that could not be read from disk in place lose their location.
    """
    rules = [(_Modules(patterns, source), scheme) for patterns, scheme in stated.rules]
    implied = dict(weights)
    for tensor, weight in weights.items():
        names = _module_names(tensor, own_names) if rules and len(weight.shape) > 1 else []
        matching = (scheme for modules, scheme in rules if any(name in modules for name in names))
        if scheme := next(matching, None):
            in_place = streams(scheme, weight.columns) and (len(weight.shape) == 3 or not stated.transposed)
            format = holding(scheme, weight.columns).format
            implied[tensor] = replace(weight, format=format, locate=weight.locate if in_place else None)
    return implied


def _module_names(tensor: str, own_names: Mapping[str, str]) -> list[str]:
    """List the names that Hugging Face may have for a linear module, or for a stack's first expert."""
    match = _MATRIX.fullmatch(tensor)
    if not match or match["matrix"] in NOT_LINEAR:
        return [HEAD] if tensor == OUTPUT else []
    matrix, routed = match["matrix"].removesuffix("_exps"), match["matrix"].endswith("_exps")
    own, common = (
        [
            f".{each}"
            for each, name in table.items()
            if name == matrix and (".experts." in f".{each}") == routed
        ]
        for table in (own_names, LAYER_MODULES)
    )
    return [f"layers.{match['layer']}{each.replace('.experts.', '.experts.0.')}" for each in own or common]
