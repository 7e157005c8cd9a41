"""Which products take a narrow path. A format gets one only after it has agreed with the portable kernel."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

import torch
from torch import Tensor

from sluice.errors import DeviceError
from sluice.kernels.cuda import product
from sluice.kernels.cuda.driver import Driver
from sluice.kernels.cuda.launch import Call
from sluice.kernels.cuda.matrices import Product
from sluice.kernels.cuda.narrow import fp4, fp8
from sluice.kernels.cuda.narrow.path import ROW_MULTIPLE, STORE, Path, Target
from sluice.kernels.cuda.replay import Replay
from sluice.kernels.operands import Matrix
from sluice.quant.formats import FP8, Format
from sluice.quant.weight import Weight

SWITCH = "SLUICE_CUDA_PREFILL"
HALF_SETTINGS = ("f16", "fp16")
CHECK_TOKENS, CHECK_ROWS = 16, 64
OUT_MULTIPLE = 8  # results are written in chunks


class NarrowProducts:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._paths: dict[Format, Path] = {}
        self._checked: dict[Format, Path] = {}
        self._admitted: WeakSet[Matrix] = WeakSet()
        setting = os.environ.get(SWITCH, "").strip().lower()
        if setting not in ("", "fp8", *HALF_SETTINGS):
            raise DeviceError(f"{SWITCH} is {setting!r}; unset it, or give f16 or fp8")
        self._may_round = setting == "fp8"
        if setting in HALF_SETTINGS:
            return
        if driver.card.capability >= fp8.CAPABILITY:
            self._paths[FP8] = fp8.Fp8Path(driver)
        if driver.card.capability in fp4.CAPABILITIES:
            self._paths |= dict.fromkeys(fp4.FORMATS, fp4.Fp4Path(driver))

    def admit(self, weight: Weight, matrix: Matrix) -> None:
        """Note whether a matrix that has just been loaded may take its format's path."""
        path = self._paths.get(matrix.format)
        if path and _suits(path, matrix) and (self._may_round or not path.rounds_again(weight)):
            self._admitted.add(matrix)
            if matrix.format not in self._checked:
                self._check(path, matrix)

    def wants(self, matrix: Matrix, tokens: int) -> bool:
        path = self._checked.get(matrix.format)
        work = tokens * matrix.rows * matrix.columns
        return path is not None and matrix in self._admitted and work >= path.min_multiplications

    def takes(self, target: Target, room: Tensor) -> bool:
        matrix, out = target.matrix, target.out
        return (
            self.wants(matrix, len(out))
            and self._checked[matrix.format].least_room(len(out), matrix) <= len(room)
            and (target.kind != STORE or out.dtype == torch.float16)  # logits and latents stay precise
            and out.stride(0) % OUT_MULTIPLE == out.storage_offset() % OUT_MULTIPLE == 0
        )

    def calls(self, x: Tensor, targets: Sequence[Target], room: Tensor) -> list[Call]:
        """For targets that it `takes`, in order within each format."""
        calls = []
        for format in dict.fromkeys(target.matrix.format for target in targets):
            alike = [target for target in targets if target.matrix.format == format]
            calls += self._checked[format].calls(x, alike, room)
        return calls

    def _check(self, path: Path, matrix: Matrix) -> None:
        try:
            error, length = self._compare(path, replace(matrix, rows=min(matrix.rows, CHECK_ROWS)))
        except (DeviceError, RuntimeError) as failure:
            problem = str(failure).partition("\n")[0]
        else:
            if length == 0:  # shows nothing, so the next matrix is tried
                return
            problem = "" if error <= path.tolerance * length else f"they are off by {error / length:.0%}"
        if problem:
            del self._paths[matrix.format]
            warnings.warn(
                f"{path.name} tensor cores failed their self-check ({problem}), so prompts use float16, "
                "which is slower; please report this",
                RuntimeWarning,
                stacklevel=1,
            )
        else:
            self._checked[matrix.format] = path

    def _compare(self, path: Path, matrix: Matrix) -> tuple[float, float]:
        """The length of the difference between the two kernels' results, and that of the portable one's."""
        driver = self._driver
        x = torch.randn(CHECK_TOKENS, matrix.columns, generator=torch.Generator().manual_seed(0))
        x = x.half().to(driver.device)
        got, wanted = (x.new_empty(CHECK_TOKENS, matrix.rows) for _ in range(2))
        room = x.new_empty(path.least_room(CHECK_TOKENS, matrix), dtype=torch.uint8)
        calls = [
            *path.calls(x, [Target(matrix, got, STORE)], room),
            product.launch(driver.card, Product([matrix], wanted), x),
        ]
        replay = Replay(driver, calls)
        replay()
        got, wanted = got.cpu().float(), wanted.cpu().float()
        return float((got - wanted).norm()), float(wanted.norm())


def _suits(path: Path, matrix: Matrix) -> bool:
    return matrix.rows * matrix.columns >= path.min_elements and matrix.rows % ROW_MULTIPLE == 0
