"""Reads a model's files, and says what is wrong with one that is not what its name claims."""

import json
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from sluice.errors import ModelError, unreadable
from sluice.portability.files import forget_pages
from sluice.util.fields import REDOWNLOAD, Fields

MAX_HEADER_BYTES = 256 << 20
READ_THREADS = 8
PICKLE_REMEDY = (
    "Sluice never opens pickles, as they can run code; use the model's safetensors or GGUF release"
)


class ModelFile:
    """An open file that any thread may read at any offset. Nothing is mapped, so nothing stays resident."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seeking = threading.Lock()
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelError(f"{path} is not a regular file; name a .gguf file or a model's folder")
            self._file = path.open("rb", buffering=0)
        except FileNotFoundError:
            raise ModelError(f"{path} is missing; {REDOWNLOAD}") from None
        except OSError as error:
            raise unreadable(path, error) from error
        status = os.fstat(self._file.fileno())
        self.absolute_path, self.size, self.modified_ns = path.absolute(), status.st_size, status.st_mtime_ns
        self.device = status.st_dev

    def close(self) -> None:
        self._file.close()

    def forget_pages(self) -> None:
        if not self._file.closed:
            with suppress(OSError):
                forget_pages(self._file.fileno())

    def read(self, offset: int, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into(offset, memoryview(data))
        return data

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            try:
                count = self._read_some(offset, out)
            except OSError as error:
                raise unreadable(self.path, error) from error
            if count == 0:
                raise self.truncated(offset + len(out))
            offset, out = offset + count, out[count:]

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(out)

    def opening(self) -> bytes:
        """Return the first bytes, or raise if they show one of the usual failed downloads."""
        start = bytes(self.read(0, min(self.size, 256)))
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if not start:
            raise ModelError(f"{self.path} is empty; {REDOWNLOAD}")
        if text.startswith(b"version https://git-lfs"):
            raise ModelError(f"{self.path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        if text.startswith((b"<!doctype", b"<html", b"<?xml")):
            raise ModelError(
                f"{self.path} is an HTML page, not a model file; download it again from its direct link "
                "(on Hugging Face, /resolve/ in place of /blob/)"
            )
        return start

    def truncated(self, needed: int) -> ModelError:
        size = os.fstat(self._file.fileno()).st_size
        return ModelError(
            f"{self.path} is truncated: it has {size:,} bytes and needs at least {needed:,}; {REDOWNLOAD}"
        )

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {problem}; {REDOWNLOAD}")


def read_bytes(path: Path) -> bytes:
    with closing(ModelFile(path)) as file:
        file.opening()
        if file.size > MAX_HEADER_BYTES:
            raise file.damaged(f"{file.size:,} bytes are too many for a file of its kind")
        return bytes(file.read(0, file.size))


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; {REDOWNLOAD}") from None


def read_json_value(path: Path) -> object:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); correct it, or {REDOWNLOAD}") from None


def read_json(path: Path, *, optional: bool = False) -> Fields:
    if optional and not path.exists():
        return Fields(str(path), {})
    values = read_json_value(path)
    if not isinstance(values, dict):
        raise ModelError(f"{path} does not hold a JSON object; {REDOWNLOAD}")
    return Fields(str(path), values)


def paths_under(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the files, and any broken links, down to `depth`. Hidden and unreadable ones are passed over."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except (OSError, ValueError):
        return
    for path in (folder / name for name in names if not name.startswith(".")):
        if not os.path.isdir(path):  # noqa: PTH112 (pathlib's raises where permission is denied)
            yield path
        elif depth > 1:
            yield from paths_under(path, depth - 1)
