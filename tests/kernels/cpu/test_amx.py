"""AMX has the bits of AVX-512, and i8mm those of NEON. Without AMX, tests/support/amx/ emulates it."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from kernel_operands import activations, poisoned, random_weight, reserved, run, whole_blocks

from sluice.kernels.cpu.backend import supported_isas
from sluice.quant.formats import FORMATS

ROOT = Path(__file__).parents[3]
TESTS, NATIVE = ROOT / "tests/support", ROOT / "csrc/cpu"


@pytest.mark.parametrize("isas", [("amx", "avx512"), ("i8mm", "neon")], ids="-".join)
@pytest.mark.parametrize("name", FORMATS)
def test_matrix_instructions_change_no_bit_of_a_matmul(name, isas):
    columns, outs = whole_blocks(name, 864), []
    for isa in isas:
        with reserved(f"cpu-{isa}") as ops:
            torch.manual_seed(0)
            matrix = ops.load_matrix(random_weight(name, 83, columns))
            x, out = activations(ops, 79, columns), poisoned(ops, 79, 83, dtype=torch.float32)
            run(ops, lambda x=x, matrix=matrix, out=out: ops.linear(x, [matrix], out))
            outs.append(out)
    assert torch.equal(*outs)


@pytest.mark.skipif(
    "avx512" not in supported_isas() or not shutil.which("g++"), reason="needs AVX-512 and g++"
)
def test_the_kernel_on_emulated_tiles(tmp_path):
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-march=cascadelake", f"-I{NATIVE}", f"-I{TESTS}"]
    macros = [
        "-DSLUICE_ISA=avx512",
        '-DSLUICE_SIMD_HEADER="simd/avx512.h"',
        '-DSLUICE_AMX_HEADER="amx/tiles.h"',
    ]
    sources = [TESTS / "amx/compare.cpp", NATIVE / "stream_order.cpp", NATIVE / "processor.cpp"]
    subprocess.run(["g++", *flags, *macros, *sources, "-o", tmp_path / "compare"], check=True)
    assert subprocess.check_output(tmp_path / "compare", text=True).splitlines() == [
        "Q4_K 48: AMX, equal",
        *["Q8_0 43: AMX, equal"] * 3,
        "Q8_0 35: no AMX, equal",
    ]
