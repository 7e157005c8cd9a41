"""Each call does the same on every system. `make test-windows` runs these under Wine."""

import _thread
import errno
import os
import subprocess
import sys
import threading
from datetime import date
from queue import SimpleQueue

import pytest
from filelock import lock_descriptor

from sluice import SluiceError, system
from sluice.portability import console, locks, process
from sluice.server.http.listener import listen
from sluice.util.atomic import publish

only_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.mark.parametrize("earlier", [None, [], ["old"]])
def test_a_folder_is_published_over_whatever_was_there(tmp_path, earlier):
    draft, path = tmp_path / "draft", tmp_path / "模型 é"
    draft.mkdir()
    (draft / "new").write_bytes(b"a\r\nb\n")
    if earlier is not None:
        path.mkdir()
        for name in earlier:
            (path / name).touch()
    publish(draft, path)
    assert {file.name: file.read_bytes() for file in path.iterdir()} == {"new": b"a\r\nb\n"}


def test_a_folder_has_one_lock_under_any_of_its_names(tmp_path):
    (tmp_path / "other").mkdir()
    first, second, other = map(
        locks.open_for_locking, (tmp_path, tmp_path / "other" / "..", tmp_path / "other")
    )
    assert [lock_descriptor(each, blocking=False) for each in (first, second, other)] == [True, False, True]
    os.close(first)
    assert lock_descriptor(second, blocking=False)
    os.close(second)
    os.close(other)
    assert [path.name for path in tmp_path.rglob("*")] == ["other"]


def test_a_held_file_can_be_read_and_asking_does_not_hold_it(tmp_path):
    (path := tmp_path / "record").write_bytes(b"text")
    with path.open("rb") as first, path.open("rb") as second:
        with path.open("r+b") as holder:
            locks.hold(holder.fileno())
            assert locks.is_held(first.fileno()) and first.read() == b"text"
        assert not locks.is_held(first.fileno()) and not locks.is_held(second.fileno())


def test_a_pipe_is_ready_with_data_or_at_its_end():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe:
        assert not console.is_ready(pipe)
        os.write(writing, b"a")
        assert console.is_ready(pipe) and pipe.read(1) == b"a" and not console.is_ready(pipe)
        os.close(writing)
        assert console.is_ready(pipe)


def test_the_null_device_is_no_terminal():
    with open(os.devnull, "rb") as null:  # noqa: PTH123
        assert console.is_ready(null) and not console.is_terminal(null) and not console.takes_styles(null)


def test_a_closed_pipe_is_told_from_other_errors(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with pytest.raises(OSError) as closed, os.fdopen(writing, "wb", buffering=0) as pipe:
        pipe.write(b"a")
    with pytest.raises(OSError) as missing:
        (tmp_path / "what?").read_bytes()
    assert console.is_closed_pipe(closed.value) and not console.is_closed_pipe(missing.value)


def test_pipes_get_utf8_and_the_line_endings_that_were_written():
    script = (
        "from sluice.cli import terminal; terminal.tolerate_any_output();"
        r"terminal.write('\u6a21\r\nb'); terminal.note('\u6a21')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert (done.stdout.decode(), done.stderr.decode()) == ("模\r\nb\n", "模\n")


def test_a_template_may_ask_for_a_number_without_padding():
    before, text, after = date.today(), process.strftime_now("%-m/%-d %%-"), date.today()
    assert text in [f"{day.month}/{day.day} %-" for day in (before, after)]


def test_the_largest_stack_is_one_that_python_allows():
    usual = threading.stack_size(process.MAX_STACK)
    assert threading.stack_size(usual) == process.MAX_STACK


def test_a_taken_port_is_reported():
    with listen("127.0.0.1", 0) as first, pytest.raises(SluiceError, match="is taken"):
        listen("127.0.0.1", first.getsockname()[1])
    assert "addr" in process.socket_error_text(errno.EADDRNOTAVAIL).lower()


@only_windows
@pytest.mark.parametrize(
    "wait", [lambda: process.await_event(threading.Event()), lambda: process.await_wakeup(SimpleQueue())]
)
def test_ctrl_c_ends_a_wait(interruptible, wait):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        wait()


@only_windows
def test_the_machine_is_described():
    import psutil

    found, ballast = system.detect(), b"a" * (64 << 20)
    assert found.cpu.model and found.cpu.logical_cores == os.cpu_count()
    assert found.cpu.cores == psutil.cpu_count(logical=False)
    assert 0 < found.available_ram < found.ram and "C:" in [drive.name for drive in found.drives]
    assert len(ballast) < system.resident_ram() <= system.peak_ram()
