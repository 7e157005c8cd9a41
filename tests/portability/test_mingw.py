"""The Windows sources compile. `make test-windows` runs them, which takes too long for CI."""

import shutil
import subprocess
from pathlib import Path

import pytest

COMPILER = "x86_64-w64-mingw32-g++-posix"
NATIVE = Path(__file__).parents[2] / "csrc"


@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"needs {COMPILER}")
def test_the_sources_that_differ_on_windows_compile_without_a_warning():
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-I.", "-Icpu"]
    macros = ["-DNOMINMAX", "-DWIN32_LEAN_AND_MEAN", "-DSLUICE_X86"]
    sources = ["cpu/system.cpp", "cpu/processor.cpp", "disk/handle.cpp", "disk/workers.cpp"]
    done = subprocess.run([COMPILER, *flags, *macros, *sources], cwd=NATIVE, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
