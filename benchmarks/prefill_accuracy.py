#!/usr/bin/env python3
"""Measures what INT8 prefill costs in accuracy, beside llama.cpp's rounding, and prints a Markdown table.

    python benchmarks/prefill_accuracy.py MODEL calib.txt code.txt -q q4_k
    python benchmarks/prefill_accuracy.py MODEL calib.txt code.txt -q q4_k --kernels compute_75 compute_86

Each row is the KL divergence from exact matmuls on the same quantized weights. Both roundings are simulated
in the reference back end, and --kernels adds the real kernels of some cards, run on this one. The exit code
is 1 if Sluice's divergence is more than 1.5 times llama.cpp's on any text.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from int8_rounding import TINY, channel_factors, rotated_and_rounded
from torch import Tensor
from torch.nn.functional import pad

from sluice import Engine, InputError, SluiceError
from sluice.cli.text_input import read_text
from sluice.engine import loaded
from sluice.kernels.cuda.int8.int8_gemm import takes_formats
from sluice.kernels.operands import Experts, Matrix, Norm, Routes
from sluice.kernels.reference.backend import ReferenceBackend
from sluice.kernels.reference.ops import activate, normalize, stacked
from sluice.kernels.shapes import Glu
from sluice.kernels.step import PADDING
from sluice.quant.formats import Format

BOUND = 1.5
LLAMA_CPP, SLUICE = "llama.cpp's rounding", "Sluice's rounding"
LLAMA_CPP_GROUP = 32
MAX_EXACT_ROWS = 64  # Neither rounding applies to so few rows, which keeps the logits' matmul exact.
TITLES = ("Text", "Tokens", "Matmuls", "KL divergence", "Ratio to llama.cpp's", "Same top token")

# This is a rounded `x @ weights.T`. The third argument holds the tokens to equalize the channels by, if any.
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def exact_matmul(x: Tensor, weights: Tensor, step: Tensor | None) -> Tensor:
    return x @ weights.T


def llama_cpp_matmul(x: Tensor, weights: Tensor, step: Tensor | None) -> Tensor:
    """llama.cpp rounds the inputs to INT8 with a scale for each 32, and leaves the weights as they are."""
    groups = pad(x, (0, -x.shape[1] % LLAMA_CPP_GROUP)).unflatten(1, (-1, LLAMA_CPP_GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(TINY) / 127
    return ((groups / scales).round() * scales).flatten(1)[:, : x.shape[1]] @ weights.T


def sluice_matmul(x: Tensor, weights: Tensor, step: Tensor | None) -> Tensor:
    factors = 1 if step is None else channel_factors(step)
    return rotated_and_rounded(x / factors) @ rotated_and_rounded(weights * factors).T


class RoundingBackend(ReferenceBackend):
    """The reference back end, with another matmul for quantized weights. Routers stay exact."""

    preferred_rows = 2048  # This is the chunk of a card.

    def __init__(self, matmul: Matmul) -> None:
        super().__init__()
        self._matmul = matmul

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        accumulate: bool = False,
        precise: bool = True,
    ) -> None:
        store = out.add_ if accumulate else out.copy_
        self._calls.append(lambda: store(torch.cat(self._dense(x, matrices, norm), 1) + _or_zero(bias)))

    def gated_linear(
        self, x: Tensor, gate: Matrix, up: Matrix, out: Tensor, *, norm: Norm | None, glu: Glu = Glu.SWIGLU
    ) -> None:
        self._calls.append(lambda: out.copy_(activate(glu, *self._dense(x, (gate, up), norm))))

    def experts(self, routes: Routes, routed: Experts, shared: Experts | None, out: Tensor) -> None:
        def add() -> None:
            for number in routes.choices[routes.choices != PADDING].unique().tolist():
                rows, ranks = torch.where(routes.choices == number)
                result = self._expert(routes.inputs[rows], routes.inputs, routed, number)
                out[rows] += result * routes.weights[rows, ranks, None]
            if shared is not None:
                out.add_(self._expert(routes.inputs, routes.inputs, shared, 0) * routes.weights[:, -1:])

        self._calls.append(add)

    def _chosen(self, format: Format, rows: int) -> Matmul:
        return self._matmul if rows > MAX_EXACT_ROWS and takes_formats([format]) else exact_matmul

    def _dense(self, x: Tensor, matrices: Sequence[Matrix], norm: Norm | None) -> list[Tensor]:
        x = normalize(x, norm)
        return [self._chosen(each.format, len(x))(x, each.format.decode(each.data), x) for each in matrices]

    def _expert(self, x: Tensor, step: Tensor, experts: Experts, number: int) -> Tensor:
        """Gate and up are equalized by all of the step's tokens, and down is not equalized."""
        gates, ups = (
            self._chosen(stack.format, len(step))(x, stacked(stack, number), step)
            for stack in (experts.gate, experts.up)
        )
        down = self._chosen(experts.down.format, len(step))
        if biases := experts.biases:
            gates, ups = gates + biases.gate[number], ups + biases.up[number]
        result = down(activate(experts.glu, gates, ups), stacked(experts.down, number), None)
        return result + biases.down[number] if biases else result


def _or_zero(bias: Tensor | None) -> Tensor | int:
    return 0 if bias is None else bias


def simulated_engine(model: str | Path, matmul: Matmul, **settings: Any) -> Engine:
    with mock.patch.object(loaded, "create_backend", lambda settings: RoundingBackend(matmul)):
        return Engine(model, device="cpu", **settings)


def card_engine(model: str | Path, target: str, prefill: str, **settings: Any) -> Engine:
    with mock.patch.dict(os.environ, SLUICE_CUDA_ARCH=target, SLUICE_CUDA_PREFILL=prefill):
        return Engine(model, device="cuda", **settings)


@dataclass(frozen=True)
class Result:
    """`divergences` has each token's value with these matmuls, and `baseline` with llama.cpp's rounding."""

    text: str
    matmuls: str
    divergences: Tensor
    baseline: Tensor
    top_token_agreement: float

    @property
    def ratio(self) -> float:
        return (self.divergences.mean() / self.baseline.mean()).item()

    @property
    def ratio_error(self) -> float:
        """The ratio's standard error, if the tokens are taken to be independent."""
        residuals = self.divergences - self.ratio * self.baseline
        return (residuals.std() / len(residuals) ** 0.5 / self.baseline.mean()).item()

    def cells(self) -> list[str]:
        ratio = "" if self.matmuls == LLAMA_CPP else f"{self.ratio:.2f} ± {self.ratio_error:.2f}"
        figures = f"{self.divergences.mean():.5f}", ratio, f"{self.top_token_agreement:.1%}"
        return [self.text, f"{len(self.divergences):,}", self.matmuls, *figures]


def measure(
    model: str | Path,
    texts: Mapping[str, str],
    window: int,
    tokens: int,
    targets: Sequence[str] = (),
    **settings: Any,
) -> Iterator[Result]:
    """Reads the first `tokens` of each text in windows. One engine is loaded at a time."""
    settings |= {"context": window, "max_batch": 1, "draft": "none"}
    with simulated_engine(model, exact_matmul, **settings) as engine:
        windows = {name: _windows(engine, name, text, window, tokens) for name, text in texts.items()}
        exact = {name: [engine.logits(each).log_softmax(1) for each in windows[name]] for name in texts}
    loaders = {
        LLAMA_CPP: partial(simulated_engine, model, llama_cpp_matmul),
        SLUICE: partial(simulated_engine, model, sluice_matmul),
        **{f"INT8 kernels, {target}": partial(card_engine, model, target, "int8") for target in targets},
        **{
            f"Float16 kernels, {target}": partial(card_engine, model, target, "f16")
            for target in targets[-1:]
        },
    }
    baselines: dict[str, Tensor] = {}
    for matmuls, load in loaders.items():
        with load(**settings) as engine:
            for name in texts:
                compared = map(compare, exact[name], map(engine.logits, windows[name]))
                divergences, agreements = map(torch.cat, zip(*compared, strict=True))
                baseline = baselines.setdefault(name, divergences)
                yield Result(name, matmuls, divergences, baseline, agreements.float().mean().item())


def _windows(engine: Engine, name: str, text: str, window: int, tokens: int) -> list[list[int]]:
    ids = engine.encode(text)
    if len(ids) < tokens:
        raise InputError(f"{name} has {len(ids):,} tokens; lower --tokens from {tokens:,}")
    return [ids[start : start + window] for start in range(0, tokens, window)]


def compare(exact: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's KL divergence from `exact` log-probabilities, and whether the top tokens agree."""
    divergences = (exact - logits.log_softmax(1)).mul_(exact.exp()).sum(1)
    return divergences.double(), logits.argmax(1) == exact.argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model")
    add("texts", nargs="+", metavar="text")
    add("-q", "--quant", help="quantize the model while loading")
    add("-c", "--context", type=int, default=1024, help="tokens in a window (%(default)s)")
    add("--tokens", type=int, default=4096, help="tokens of each text (%(default)s)")
    add(
        "--kernels",
        nargs="+",
        default=[],
        metavar="TARGET",
        help="also run these cards' kernels on this card",
    )
    add("--threads", type=int)
    arguments = parser.parse_args()
    if arguments.context <= MAX_EXACT_ROWS or arguments.tokens < 1 or arguments.tokens % arguments.context:
        parser.error(f"-c must be more than {MAX_EXACT_ROWS}, and --tokens a multiple of it")

    texts = {name: read_text(name) for name in arguments.texts}
    sizes, settings = (
        (arguments.context, arguments.tokens),
        {"quant": arguments.quant, "threads": arguments.threads},
    )
    print(f"| {' | '.join(TITLES)} |", "|---" * len(TITLES) + "|", sep="\n")
    ratios = []
    for result in measure(arguments.model, texts, *sizes, arguments.kernels, **settings):
        print(f"| {' | '.join(result.cells())} |", flush=True)
        ratios.append(result.ratio)
    if not all(ratio <= BOUND for ratio in ratios):
        raise SluiceError(f"a KL divergence is not within {BOUND} times that of llama.cpp's rounding")


if __name__ == "__main__":
    try:
        main()
    except SluiceError as error:
        sys.exit(f"error: {error}")
