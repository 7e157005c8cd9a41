"""The ARM64 sources compile. `make test-arm` runs them, which takes too long for CI."""

import shutil
import subprocess
from pathlib import Path

import pytest

COMPILER = "aarch64-linux-gnu-g++"
NATIVE = Path(__file__).parents[3] / "csrc/cpu"
I8MM = ["-DSLUICE_ISA=i8mm", '-DSLUICE_SIMD_HEADER="simd/i8mm.h"', "-DSLUICE_I8MM", "-DSLUICE_ARM"]


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"needs {COMPILER}")
def test_the_sources_that_differ_on_arm_compile_without_a_warning():
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-march=armv8.2-a+dotprod+i8mm", *I8MM]
    sources = ["kernels/table.cpp", "machine.cpp", "processor.cpp", "ram_probe.cpp"]
    done = subprocess.run([COMPILER, *flags, "-I.", *sources], cwd=NATIVE, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
