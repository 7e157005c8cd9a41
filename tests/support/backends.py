"""Every fast back end by name, each skipped with a reason where it cannot run."""

import platform

import pytest
import torch

from sluice.kernels.cpu.backend import CpuBackend, supported_isas
from sluice.kernels.cuda.backend import CudaBackend

# AMX is AVX-512 with one more kernel, and test_amx.py compares the two.
X86 = ["amx" if "amx" in supported_isas() else "avx512", "avxvnni", "avx2"]
ISAS = [*(["i8mm", "neon"] if platform.machine() in ("aarch64", "arm64") else X86), "portable"]
CPU = [f"cpu-{isa}" for isa in ISAS]
GPU = ["cuda", "cuda-turing"]
EMULATED = ["emulated", "emulated-turing"]
EMULATED_CAPABILITIES = {"emulated": 90, "emulated-turing": 75, "emulated-blackwell": 120}
ALL = CPU + GPU + EMULATED

PREFILL = "f16"  # Tolerances assume it. SLUICE_CUDA_PREFILL or `backend.matmuls.forced` picks another kernel.

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def create(name):
    backend = _create(name)
    backend.small_step_work = 0  # Tests' matrices are small, and long steps must still leave skinny_gemm.cu.
    if isinstance(backend, CudaBackend):
        backend.prefill = backend.prefill or PREFILL
    return backend


def _create(name):
    if name == "reference":
        from sluice.kernels.reference.backend import ReferenceBackend

        return ReferenceBackend()
    if name.startswith("cpu-"):
        isa = name.removeprefix("cpu-")
        if isa not in supported_isas():
            pytest.skip(f"this processor lacks {isa}")
        return CpuBackend(3, isa)

    if name in EMULATED_CAPABILITIES:
        from cuda_emulator import EmulatedDriver

        return CudaBackend(EmulatedDriver(EMULATED_CAPABILITIES[name]))
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    from sluice.kernels.cuda.runtime.driver import Driver

    return CudaBackend(Driver("compute_75" if name.endswith("turing") else None))
