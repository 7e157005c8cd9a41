"""The disk reader, checked against the bytes that Python wrote. A preloaded library injects the faults."""

import ctypes
import json
import mmap
import os
import random
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import read_speed
import sluice.kernels.cpu._native as native

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's files and calls")

MIB, SECTOR = 1 << 20, 4096
SIZE = 9 * MIB + 1234
DATA = random.Random(0).randbytes(SIZE)


def opened(path, slots=1, slot_bytes=SIZE):
    reader, status = native.SlotReader(slots, slot_bytes), path.stat()
    return reader, reader.open(os.fsencode(path), status.st_size, status.st_mtime_ns)


def read(reader, file, offset, count):
    reader.start(file, offset, count, 0, 0)
    reader.wait(0)
    return reader.contents(0)


def failure(call, *arguments):
    with pytest.raises(RuntimeError) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def needs_io_uring():
    if "io_uring" not in native.SlotReader(1, 1).method():
        pytest.skip("this system has no io_uring")


def needs_drive(path):
    if "direct" not in opened(path)[0].method():
        pytest.skip("temporary files are not on a drive that takes direct reads")


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.setenv("SLUICE_READER", "")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.gguf").write_bytes(DATA)
    return tmp_path / "model.gguf"


@pytest.fixture(params=["io_uring", "pread", "buffered", "memory"])
def any_path(request, monkeypatch):
    """Provide a file that holds `DATA`, once for each read method."""
    if request.param == "memory":
        if sys.platform != "linux" or not os.access("/dev/shm", os.W_OK):
            pytest.skip("this system has no /dev/shm")
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            (Path(folder) / "model.gguf").write_bytes(DATA)
            assert opened(Path(folder) / "model.gguf")[0].method() == "pread, from memory"
            yield Path(folder) / "model.gguf"
        return
    if request.param == "io_uring":
        needs_io_uring()
    monkeypatch.setenv("SLUICE_READER", request.param)
    yield request.getfixturevalue("path")


def test_extents_of_any_alignment_arrive_intact(any_path):
    reader, file = opened(any_path)
    edges = [0, 1, SECTOR - 1, SECTOR, SECTOR + 1, MIB, 3 * MIB + 7, SIZE - 1235, SIZE - 1234, SIZE - 1, SIZE]
    for begin in edges:
        for end in edges[edges.index(begin) :]:
            assert read(reader, file, begin, end - begin) == DATA[begin:end], (begin, end)


def test_thousands_of_extents_share_arrivals_and_spare_their_neighbours(any_path):
    count, most, arrivals = 2000, 3 * SECTOR, 7
    reader, file = opened(any_path, count, most)
    chance = random.Random(1)
    for _ in range(2):
        extents = [(chance.randrange(SIZE - most), chance.choice((1, 5000, most))) for _ in range(count)]
        for slot in reversed(range(count)):
            reader.start(file, *extents[slot], slot, slot % arrivals)
        for arrival in range(arrivals):
            reader.wait(arrival)
            for slot in range(arrival, count, arrivals):
                offset, size = extents[slot]
                assert reader.contents(slot) == DATA[offset : offset + size]


def test_reads_go_on_without_a_wait_and_are_counted(any_path):
    reader, file = opened(any_path)
    assert reader.totals() == (0, 0)
    began = time.monotonic()
    reader.start(file, 100, 5 * MIB, 0, 0)
    while not reader.landed(0):
        time.sleep(0.001)
    delivered, seconds = reader.totals()
    assert reader.contents(0) == DATA[100 : 100 + 5 * MIB]
    assert delivered == 5 * MIB + SECTOR
    assert 0 < seconds <= time.monotonic() - began
    assert reader.totals() == (delivered, seconds)


def test_holes_and_offsets_beyond_4_gib(any_path):
    far = (5 << 30) + 3
    with any_path.open("r+b") as file:
        file.seek(far)
        file.write(DATA[:MIB])
    reader, file = opened(any_path)
    assert read(reader, file, far - 2 * MIB, 3 * MIB) == bytes(2 * MIB) + DATA[:MIB]


@pytest.mark.parametrize("left", [0, 2 * MIB + 5, SIZE - 1])
def test_a_truncated_file_is_reported(any_path, left):
    reader, file = opened(any_path)
    os.truncate(any_path, left)
    assert failure(read, reader, file, MIB, 4 * MIB) == (
        f"{any_path} is truncated: it has {left:,} bytes and needs at least {SIZE:,}; download or convert "
        "the model again"
    )


def test_a_rewritten_file_is_reported_and_others_still_read(any_path):
    other = Path(shutil.copy(any_path, any_path.with_name("other.gguf")))
    os.utime(any_path, ns=(0, 0))
    reader, file = opened(any_path)
    other_file = reader.open(os.fsencode(other), SIZE, other.stat().st_mtime_ns)
    with any_path.open("r+b") as writer:
        writer.write(b"new")
    assert failure(read, reader, file, 0, MIB).startswith(f"{any_path} has changed")
    assert read(reader, other_file, 0, MIB) == DATA[:MIB]


def test_renaming_replacing_and_deleting_are_harmless(any_path):
    reader, file = opened(any_path)
    moved = any_path.rename(any_path.with_name("moved"))
    any_path.write_bytes(b"another")
    moved.unlink()
    assert read(reader, file, 0, SIZE) == DATA


@only_linux
def test_a_reader_may_be_dropped_with_reads_under_way(any_path):
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    for _ in range(5):
        reader, file = opened(any_path)
        for _ in range(500):
            reader.start(file, 0, SIZE, 0, 0)
        del reader
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


@only_linux
def test_an_idle_reader_sleeps(any_path):
    def turns():
        threads = [task for task in tasks if (task / "comm").read_text() == "sluice-disk\n"]
        return [(task / "stat").read_text().split()[2] for task in threads], [
            (task / "status").read_text().partition("voluntary_ctxt_switches")[2] for task in threads
        ]

    others = set(Path("/proc/self/task").iterdir())
    reader, file = opened(any_path)
    read(reader, file, 0, SIZE)
    tasks = set(Path("/proc/self/task").iterdir()) - others
    tasks = {task for task in tasks if not (task / "comm").read_text().startswith("iou-")}
    for _ in range(100):
        before = turns()
        time.sleep(0.05)
        if set(before[0]) == {"S"} and turns() == before:
            return
    pytest.fail("the reader's threads keep running")


def cached_pages(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        flags = ctypes.create_string_buffer(-(-SIZE // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(SIZE), flags) == 0
    return sum(flag & 1 for flag in flags.raw)


@pytest.mark.parametrize("method", ["", "pread", "buffered"])
@only_linux
def test_nothing_stays_in_the_page_cache(path, method, monkeypatch):
    needs_drive(path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path):
        pytest.skip("this file system keeps its pages")
    monkeypatch.setenv("SLUICE_READER", method)
    reader, file = opened(path)
    for offset in (0, MIB + 17, SIZE - 3 * MIB):
        read(reader, file, offset, 3 * MIB)
    # Now and then the kernel holds on to a page that is being dropped.
    assert cached_pages(path) <= SIZE // mmap.PAGESIZE // 20
    path.read_bytes()
    assert cached_pages(path) > SIZE // mmap.PAGESIZE // 2


@pytest.mark.parametrize(
    ("value", "method"),
    [("IO_Uring", "io_uring, direct"), ("PREAD", "pread, direct"), ("Buffered", "pread, buffered")],
)
def test_a_method_is_forced_in_any_letter_case(path, value, method, monkeypatch):
    needs_drive(path)
    if "io_uring" in method:
        needs_io_uring()
    monkeypatch.setenv("SLUICE_READER", value)
    reader, file = opened(path)
    read(reader, file, 5, SIZE - 5)
    assert reader.method() == method


def test_a_missing_file_is_named(path):
    gone = path.with_name("modèle 模型 🦙")
    assert failure(opened(path)[0].open, os.fsencode(gone), 1, 1).startswith(f"{gone} is missing; ")


def test_an_unknown_method_is_refused(monkeypatch):
    monkeypatch.setenv("SLUICE_READER", "mmap")
    assert failure(native.SlotReader, 1, 1) == (
        "SLUICE_READER is 'mmap'; set it to io_uring, pread or buffered, or unset it"
    )


@only_linux
def test_files_that_cannot_be_opened_or_are_too_short(path):
    reader, file = opened(path)
    name, modified = os.fsencode(path), path.stat().st_mtime_ns
    os.mkfifo(f"{path}.pipe")
    assert failure(reader.open, name + b".gone", SIZE, modified).startswith(f"{path}.gone is missing; ")
    assert failure(reader.open, name + b"/inner", SIZE, modified).startswith(f"cannot read {path}/inner: ")
    assert "is truncated" in failure(reader.open, name + b".pipe", SIZE, modified)
    assert "is truncated" in failure(reader.open, name, SIZE + 1, modified)
    assert "has changed" in failure(reader.open, name, SIZE - 1, modified)
    assert "has changed" in failure(reader.open, name, SIZE, modified + 1)
    assert f"needs at least {SIZE + 1:,}" in failure(read, reader, file, SIZE - 9, 10)


@pytest.mark.parametrize(
    "name",
    ["modèle 模型 🦙".encode(), b"mod\xe8le", b"\xed\xa0\x80 \xc0\xaf \xf4\x90\x80\x80 \xe6\xa8", b"a\nb"],
)
@only_linux
def test_any_name_is_read_and_shown(path, name):
    path = path.rename(path.with_name(os.fsdecode(name)))
    reader, file = opened(path)
    assert read(reader, file, 0, 100) == DATA[:100]
    os.truncate(path, 0)
    shown = name.decode(errors="backslashreplace").replace("\n", "\\x0a")
    assert failure(read, reader, file, 0, 100).startswith(f"{path.parent}/{shown} is truncated")


FAULTS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FAIL(code) return errno = code, -1

volatile long error, error_at, most, interrupted, stalled, refuse_flag, refuse_read, no_setup, no_enter;
volatile long stalled_below, passes;
static _Atomic long calls;

ssize_t pread(int file, void* buffer, size_t bytes, off_t offset) {
  while (stalled) usleep(1000);
  while (offset < stalled_below && (passes == 0 || __sync_lock_test_and_set(&passes, 0) == 0)) usleep(1000);
  if (interrupted && ++calls % 3) FAIL(calls % 2 ? EINTR : EAGAIN);
  if (refuse_read && REAL(fcntl)(file, F_GETFL) & O_DIRECT) FAIL(EINVAL);
  if (error && offset <= error_at && error_at < offset + (long)bytes) {
    if (error > 0) FAIL(error);
    return 0;
  }
  if (most && bytes > most + 4096) bytes = (most + 4095) / 4096 * 4096;
  const ssize_t count = REAL(pread)(file, buffer, bytes, offset);
  if (!most || count <= most) return count;
  for (long at = most; at < count; ++at) ((char*)buffer)[at] = 0;
  return most;
}

int fcntl(int file, int command, ...) {
  va_list rest;
  va_start(rest, command);
  const long value = va_arg(rest, long);
  if (refuse_flag && command == F_SETFL && value & O_DIRECT) FAIL(EINVAL);
  return REAL(fcntl)(file, command, value);
}

long syscall(long number, ...) {
  va_list rest;
  va_start(rest, number);
  long x[6];
  for (int index = 0; index < 6; ++index) x[index] = va_arg(rest, long);
  if (number == SYS_io_uring_setup && no_setup) FAIL(EPERM);
  if (number == SYS_io_uring_enter && no_enter) FAIL(EPERM);
  if (number == SYS_io_uring_enter && interrupted && ++calls % 3) FAIL(calls % 2 ? EINTR : EAGAIN);
  return REAL(syscall)(number, x[0], x[1], x[2], x[3], x[4], x[5]);
}

extern __typeof__(pread64) pread64 __attribute__((alias("pread")));
extern __typeof__(fcntl64) fcntl64 __attribute__((alias("fcntl")));
"""

PRELUDE = """
import ctypes, errno, os, sys
import sluice.kernels.cpu._native as native

path = sys.argv[1]
data = open(path, "rb").read()

def fault(**values):
    for name, value in values.items():
        ctypes.c_long.in_dll(ctypes.CDLL(None), name).value = value

def begin(method, patience=60):
    global reader
    os.environ["SLUICE_READER"] = method
    reader = native.SlotReader(2, len(data), patience)
    reader.open(os.fsencode(path), len(data), os.stat(path).st_mtime_ns)

def read(slot=0, times=1):
    for _ in range(times):
        reader.start(0, 3, len(data) - 3, slot, slot)
    try:
        reader.wait(slot)
    except RuntimeError as error:
        return print(error)
    print(reader.method() if reader.contents(slot) == data[3:] else "wrong bytes")
"""


@pytest.fixture(scope="module")
def fault_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    command = ["cc", "-shared", "-fPIC", "-w", "-x", "c", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=FAULTS, text=True, check=True)
    return library


@pytest.fixture
def with_faults(fault_library, path):
    """Runs a script after `PRELUDE`, and gives the lines it printed."""
    needs_drive(path)

    def run(script):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), path]
        environment = os.environ | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {fault_library}"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


def test_an_io_error_and_an_early_end_are_reported_and_the_reader_goes_on(with_faults, path):
    assert with_faults("""
        begin("pread")
        for error in errno.EIO, -1, 0:
            fault(error=error, error_at=5_000_000)
            read()
    """) == [
        f"cannot read {path}: Input/output error; check its permissions and its drive",
        f"cannot read {path}: a read ended before the end of the file; check its permissions and its drive",
        "pread, direct",
    ]


def test_partial_and_interrupted_reads_are_continued(with_faults):
    assert with_faults("""
        for method, most in ("pread", 65536), ("pread", 100_001), ("buffered", 100_001), ("buffered", 3000):
            begin(method)
            fault(most=most, interrupted=most > 3000)
            read()
    """) == ["pread, direct", "pread, direct", "pread, buffered", "pread, buffered"]


def test_a_file_system_that_refuses_direct_reads_gets_buffered_ones(with_faults):
    lines = with_faults("""
        fault(refuse_flag=1)
        begin("")
        read()
        fault(refuse_flag=0, refuse_read=1)
        begin("pread")
        print(reader.method())
        read()
        fault(error=errno.EINVAL)
        read()
    """)
    assert lines[:3] == ["pread, buffered", "pread, direct", "pread, buffered"]
    assert "Invalid argument" in lines[3]


def test_threads_stand_in_for_io_uring_unless_it_was_demanded(with_faults):
    needs_io_uring()
    assert with_faults("""
        begin("")
        fault(interrupted=1)
        read()
        fault(interrupted=0, no_enter=1)
        read()
        begin("")
        read()
        fault(no_enter=0, no_setup=1)
        begin("")
        read()
        try:
            begin("io_uring")
        except RuntimeError as error:
            print(error)
    """) == [
        "io_uring, direct",
        *["pread, direct"] * 3,
        "SLUICE_READER asks for io_uring, which this system does not offer (Operation not permitted); set it "
        "to pread, or unset it",
    ]


def test_a_drive_is_not_kept_waiting_behind_another(with_faults):
    """The first drive has more reads than there are threads, and answers one. That frees one thread."""
    script = """
        os.environ["SLUICE_READER"] = "pread"
        reader = native.SlotReader(101, 4096, 5)
        for drive in (0, 1):
            reader.open(os.fsencode(path), len(data), os.stat(path).st_mtime_ns, drive)
        fault(stalled_below=4096)
        for slot in range(100):
            reader.start(0, 0, 4096, slot, 0)
        reader.start(1, 4096, 4096, 100, 1)
        fault(passes=1)
        try:
            reader.wait(1)
            print(reader.contents(100) == data[4096:8192], reader.landed(0))
        finally:
            fault(stalled_below=0)
    """
    assert with_faults(script) == ["True False"]


def test_a_silent_drive_is_given_up_on_and_may_come_back(with_faults, path):
    silence = f"cannot read {path}: its drive has not answered for 1 s; check the drive and its connection"
    assert with_faults("""
        import time
        begin("pread", patience=0.6)
        fault(stalled=1)
        read(times=10)
        print(reader.landed(0))
        read(slot=1)
        fault(stalled=0)
        while not (reader.landed(0) and reader.landed(1)):
            time.sleep(0.01)
        read(times=0)
        read()
    """) == [silence, "False", silence, silence, "pread, direct"]


@pytest.mark.parametrize("mode", [[], ["--decode"]])
def test_the_benchmark_reports_what_it_was_asked(path, mode, monkeypatch, capsys):
    flags = ["--extent", "0.6", "--in-flight", "3", "--method", "buffered", "--seconds", "0.02", "--json"]
    monkeypatch.setattr(sys, "argv", ["read_speed.py", str(path), *flags, *mode])
    read_speed.main()
    result = json.loads(capsys.readouterr().out)
    assert (result["method"], result["extent_bytes"], result["in_flight"]) == ("pread, buffered", 600_000, 3)
    assert result["mode"] == ("decode" if mode else "stream")
    assert result["gb_s"] > 0
