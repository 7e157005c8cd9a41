"""Detects the CPU and the NVIDIA GPUs."""

import math
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sluice.system.core_kinds import core_of, detect_core_kinds
from sluice.system.sysfs import ROOT, control_groups, read

# The flags of /proc/cpuinfo that matter to inference: x86, then Arm.
_FEATURES = (
    *("avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512bw", "avx512_vnni", "avx512_bf16", "amx_int8"),
    *("asimd", "asimddp", "i8mm", "sve"),
)
_FEATURES_OF_SETS = {
    "avx2": ("avx2", "fma", "f16c"),
    "avxvnni": ("avx_vnni",),
    "avx512": ("avx512f", "avx512bw", "avx512_vnni"),
}


@dataclass(frozen=True)
class Cpu:
    """The core counts are those this process may run on. `quota` is a container's CPU limit, in cores."""

    model: str
    cores: int
    logical_cores: int
    quota: float | None
    features: tuple[str, ...]
    efficiency_cores: int = 0  # These are among `cores`.

    @property
    def threads(self) -> int:
        """The number of threads that the kernels use by default."""
        # SMT threads add little to a busy core, but a virtual machine with two CPUs gains from its second.
        threads = 2 if self.logical_cores == 2 else self.cores
        return threads if self.quota is None else max(1, min(threads, math.floor(self.quota)))

    def __str__(self) -> str:
        quota = "" if self.quota is None else f", limited to {self.quota:g}"
        kinds = f" ({self.efficiency_cores} efficiency cores)" if self.efficiency_cores else ""
        return f"{self.model}, {self.cores} physical and {self.logical_cores} logical cores{kinds}{quota}"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    free_memory: int
    compute_capability: tuple[int, int]
    driver: str

    def __str__(self) -> str:
        major, minor = self.compute_capability
        return (
            f"{self.name}, {self.memory / 2**30:.1f} GiB ({self.free_memory / 2**30:.1f} free), "
            f"compute capability {major}.{minor}, driver {self.driver}"
        )


def default_threads(root: Path = ROOT) -> int:
    """Return one thread per physical core, within this process's affinity and CPU quota."""
    return detect_cpu(root).threads


def detect_cpu(root: Path = ROOT) -> Cpu:
    if sys.platform == "win32" and root == ROOT:
        return _windows_cpu()
    first: dict[str, str] = {}
    for line in read(root / "proc/cpuinfo").partition("\n\n")[0].splitlines():
        key, _, value = line.partition(":")
        first[key.strip()] = value.strip()
    flags = first.get("flags", first.get("Features", "")).split()

    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {core_of(index, root) for index in allowed}
    return Cpu(
        model=first.get("model name") or platform.processor() or platform.machine(),
        cores=len(cores),
        logical_cores=len(allowed),
        quota=_quota(root),
        features=tuple(name for name in _FEATURES if name in flags),
        efficiency_cores=len(detect_core_kinds(root).efficiency),
    )


if sys.platform == "win32":

    def _windows_cpu() -> Cpu:
        """Windows reports few features, so they are those that the kernels have found."""
        import sluice.kernels.cpu._native as native
        from sluice.portability import windows_hardware

        allowed = windows_hardware.cpu_sets()
        flags = {flag for isa in native.supported_isas() for flag in _FEATURES_OF_SETS.get(isa, ())}
        return Cpu(
            model=windows_hardware.processor_name(),
            cores=len({each.core for each in allowed}),
            logical_cores=len(allowed),
            quota=None,
            features=tuple(name for name in _FEATURES if name in flags),
            efficiency_cores=len(detect_core_kinds().efficiency),
        )


def _quota(root: Path) -> float | None:
    quotas = []
    for folder in control_groups("cpu", root):
        version_1 = [read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us")]
        time, period = read(folder / "cpu.max").split() or version_1
        if time.isdecimal() and period.isdecimal():
            quotas.append(int(time) / int(period))
    return min(quotas, default=None)


def detect_gpus() -> tuple[Gpu, ...]:
    """Return the cards that the NVIDIA driver reports, or none if there is no driver."""
    try:
        import pynvml
    except ImportError:
        return ()

    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            driver = pynvml.nvmlSystemGetDriverVersion()
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):  # a lost or inaccessible card must not hide the others
                    card = pynvml.nvmlDeviceGetHandleByIndex(index)
                    memory = pynvml.nvmlDeviceGetMemoryInfo(card)
                    capability = pynvml.nvmlDeviceGetCudaComputeCapability(card)
                    name = pynvml.nvmlDeviceGetName(card)
                    gpus.append(Gpu(name, memory.total, memory.free, capability, driver))
        finally:
            pynvml.nvmlShutdown()
    return tuple(gpus)
