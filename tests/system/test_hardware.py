import os
from types import SimpleNamespace

import pynvml
import pytest

from sluice import system
from sluice.system.core_kinds import detect_core_kinds
from sluice.system.processors import Gpu, detect_gpus
from sluice.system.storage import Drive, Raid

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemFree: 1 kB\nMemAvailable: {48 * 2**20} kB"}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job",
    "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
}
# As Docker mounts it: the container's own group is the top of each tree.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "proc/self/mountinfo": (
        "31 30 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "32 30 0:28 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Write a /proc and /sys tree, for `cores` cores of two threads each."""

    def build(files, cores=8, allowed=None):
        siblings = {
            f"sys/devices/system/cpu/cpu{index}/topology/thread_siblings_list": (
                f"{index % cores},{index % cores + cores}"
            )
            for index in range(2 * cores)
        }
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed or range(2 * cores), raising=False)
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("cores", "allowed", "threads"), [(8, None, 8), (8, {0, 1, 2, 8, 9}, 3), (1, None, 2), (8, {3}, 1)]
)
def test_threads_are_the_physical_cores_within_the_affinity(machine, cores, allowed, threads):
    assert system.default_threads(machine({}, cores, allowed)) == threads


@pytest.mark.parametrize(
    ("own", "parent", "threads"),
    [("max", "max", 8), ("350000", "max", 3), ("600000", "200000", 2), ("50000", "max", 1)],
)
def test_threads_respect_a_version_2_quota(machine, own, parent, threads):
    files = {
        "sys/fs/cgroup/pod/job/cpu.max": f"{own} 100000",
        "sys/fs/cgroup/pod/cpu.max": f"{parent} 100000",
    }
    assert system.default_threads(machine(VERSION_2 | files)) == threads


@pytest.mark.parametrize(("quota", "threads"), [(-1, 8), (400000, 4)])
def test_threads_respect_a_version_1_quota(machine, quota, threads):
    files = {
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    assert system.default_threads(machine(VERSION_1 | files)) == threads


@pytest.mark.parametrize(
    ("allowed", "kinds"),
    [
        (range(10), ((0, 1, 2, 3), (4, 5, 6, 7, 8, 9), 2)),
        ({0, 1, 5}, ((0, 1), (5,), 1)),
        ({0, 1, 2}, ((), (), 0)),
        ({4, 5}, ((), (), 0)),
    ],
)
def test_the_kinds_of_a_hybrid_processors_cores(machine, allowed, kinds):
    siblings = ["0-1", "0-1", "2-3", "2-3", *range(4, 10)]
    files = {
        f"sys/devices/system/cpu/cpu{index}/topology/thread_siblings_list": listed
        for index, listed in enumerate(siblings)
    }
    files |= {"sys/devices/cpu_core/cpus": "0-3", "sys/devices/cpu_atom/cpus": "4,5-7"}
    root = machine(files | {"sys/devices/cpu_lowpower/cpus": "8-9"}, 0, allowed)
    assert detect_core_kinds(root) == kinds
    assert (f"({len(kinds[1])} efficiency cores)" in str(system.detect(root))) == bool(kinds[1])


def test_ram_without_a_limit_is_the_machines(machine):
    found = system.detect(machine(MEMINFO | VERSION_2 | {"sys/fs/cgroup/pod/job/memory.max": "max"}))
    assert (found.ram, found.available_ram) == (64 * GIB, 48 * GIB)


def test_an_ancestors_limit_binds_and_cached_files_count_as_free(machine):
    files = {
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": 16 * GIB,
        "sys/fs/cgroup/pod/memory.current": 15 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"shmem {GIB}\nactive_file {4 * GIB}\ninactive_file {6 * GIB}",
    }
    found = system.detect(machine(MEMINFO | VERSION_2 | files))
    assert (found.ram, found.available_ram) == (16 * GIB, 11 * GIB)


@pytest.mark.parametrize(("limit", "available"), [(8 * GIB, 5 * GIB), (2**63 - 4096, 48 * GIB)])
def test_ram_respects_a_version_1_limit(machine, limit, available):
    files = {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {2 * GIB}",
    }
    assert system.available_ram(machine(MEMINFO | VERSION_1 | files)) == available


def test_the_memory_of_this_process(machine):
    root = machine({"proc/self/status": "Name:\tpython\nVmHWM:\t  2048 kB\nVmRSS:\t  1024 kB"})
    assert (system.resident_ram(root), system.peak_ram(root)) == (2**20, 2**21)


def test_cpu_drives_and_raid(machine):
    files = {
        "proc/cpuinfo": "model name\t: Example 9\nflags\t: sse avx512_vnni avx2\n\nprocessor\t: 1",
        "sys/block/nvme0n1/size": 4000,
        "sys/block/nvme0n1/device/model": "Quick 2TB   ",
        "sys/block/sda/size": 2000,
        "sys/block/sda/queue/rotational": 1,
        "sys/block/sdb/size": 2000,
        "sys/block/sdb/queue/rotational": 0,
        "sys/block/sdc/size": 0,
        "sys/block/loop0/size": 10,
        "sys/block/md0/size": 4000,
        "sys/block/md0/md/level": "raid0",
        "sys/block/md0/slaves/sdb1": "",
        "sys/block/md0/slaves/sda1": "",
    }
    found = system.detect(machine(MEMINFO | files))
    assert (found.cpu.model, found.cpu.features) == ("Example 9", ("avx2", "avx512_vnni"))
    assert found.drives == (
        Drive("nvme0n1", "NVMe", 2048000, "Quick 2TB"),
        Drive("sda", "HDD", 1024000, ""),
        Drive("sdb", "SSD", 1024000, ""),
    )
    assert found.raids == (Raid("md0", "raid0", 2048000, ("sda1", "sdb1")),)
    assert all(words in str(found) for words in ("Example 9", "64.0 GiB", "Quick 2TB", "over sda1 sdb1"))


def test_a_system_without_proc_or_sys_is_still_described(tmp_path):
    found = system.detect(tmp_path)
    assert found.cpu.threads >= 1 and found.available_ram > 0 and found.drives == ()
    assert system.peak_ram(tmp_path) > 0 and not system.forget_peak_ram(tmp_path)


def test_no_driver_means_no_gpus(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert detect_gpus() == ()


def test_a_lost_gpu_does_not_hide_the_others(monkeypatch):
    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetName": lambda _: "RTX 2080",
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=8 * GIB, free=7 * GIB),
        "nvmlDeviceGetCudaComputeCapability": lambda _: (7, 5),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    (gpu,) = detect_gpus()
    assert gpu == Gpu("RTX 2080", 8 * GIB, 7 * GIB, (7, 5), "580.1")
    assert str(gpu) == "RTX 2080, 8.0 GiB (7.0 free), compute capability 7.5, driver 580.1"
