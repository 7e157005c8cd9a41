"""Writes a converted model whole or not at all, and never over its input.

The model is built in a hidden folder beside its path. A run that is killed outright leaves that folder, and
the next run to the same path clears it.
"""

import os
import re
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from filelock import lock_descriptor

from sluice.catalog.files import read_json
from sluice.catalog.gguf_header import MAGIC
from sluice.catalog.shards import CONFIG, GGUF_TOKENIZER, INDEX, MANIFEST, TOKENIZER_FILES
from sluice.checkpoint.stream.manifest import WEIGHTS_SUFFIX
from sluice.errors import CapacityError, InputError, ModelError, SluiceError
from sluice.portability.locks import open_for_locking
from sluice.portability.process import ENDING_SIGNALS
from sluice.util.atomic import publish
from sluice.util.units import MIB

ANOTHER = "give -o another path"
SPARE_BYTES = MIB  # room for the file system's overhead
MAX_STEM = 200  # the most bytes of the output's name that go into the hidden folder's name
SIGNALLED = 128  # The exit code after a signal is this plus the signal's number.
QUANTIZATION = "quantization_config"
MODELOPT_CONFIG, GENERATION_CONFIG = "hf_quant_config.json", "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

_OWN_NAMES = {
    *(MANIFEST, GGUF_TOKENIZER, CONFIG, INDEX, MODELOPT_CONFIG, GENERATION_CONFIG),
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
}
_OWN_WEIGHTS = re.compile(rf"weights-\d+\{WEIGHTS_SUFFIX}|model(-\d+-of-\d+)?\.safetensors")


class Destination:
    def __init__(
        self, output: str | os.PathLike[str], inputs: Iterable[Path], *, force: bool, folder: bool = True
    ) -> None:
        """Refuse a path that must not be written, following links. Nothing is written yet."""
        self.name = os.fspath(output)
        if not self.name.strip() or "\0" in self.name:
            raise InputError(f"{self.name!r} is not a path; give -o the name of a new file or folder")
        self.path = Path(os.path.realpath(os.path.expanduser(self.name)))  # noqa: PTH111
        stem = os.fsencode(self.path.name)[:MAX_STEM].decode(errors="ignore")
        self._hidden = self.path.parent / f".{stem}.sluice-partial"
        self._inputs, self._force, self._folder = list(inputs), force, folder
        with self._explaining():
            self._check()

    @contextmanager
    def draft(self, size: int) -> Iterator[Path]:
        """Yield an empty folder, or a file's path, for `size` bytes. Publish it if all goes well."""
        with self._explaining(), _handling(_exit, *ENDING_SIGNALS), self._claimed():
            if (free := shutil.disk_usage(self._hidden).free) < size + SPARE_BYTES:
                raise CapacityError(
                    f"{self.name} needs {(size + SPARE_BYTES) / MIB:,.0f} MiB, and its drive has "
                    f"{free / MIB:,.0f} MiB free; make room, use a smaller -q, or {ANOTHER}"
                )
            draft = self._hidden / "draft"
            if self._folder:
                draft.mkdir()
            yield draft
            self._check()  # Hours may have passed since the first check.
            publish(draft, self.path)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SluiceError(
                f"cannot write {self.name}: {error.strerror}; check its drive and folder, or {ANOTHER}"
            ) from error

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        self._hidden.mkdir(parents=True, exist_ok=True)
        descriptor = open_for_locking(self._hidden, follow_link=False)
        try:
            with suppress(OSError):  # Some network drives have no locks.
                if not lock_descriptor(descriptor, blocking=False):
                    raise InputError(f"another run is writing {self.name}; wait, or {ANOTHER}")
            try:
                for left in self._hidden.iterdir():
                    shutil.rmtree(left) if left.is_dir() else left.unlink()
                yield
            finally:
                with _handling(signal.SIG_IGN, signal.SIGINT, *ENDING_SIGNALS):
                    shutil.rmtree(self._hidden, ignore_errors=True)
        finally:
            os.close(descriptor)

    def _check(self) -> None:
        for source in self._inputs:
            self._check_apart(source)
        if not self.path.exists():
            return
        if not (self.path.is_dir() if self._folder else self.path.is_file()):
            raise InputError(
                f"{self.name} exists and is not a {'folder' if self._folder else 'file'}; {ANOTHER}"
            )
        if self._folder:
            if os.path.ismount(self.path) or self.path.samefile(Path()):
                raise InputError(
                    f"{self.name} is in use, so it cannot be replaced; give -o a new folder in it"
                )
            if not any(self.path.iterdir()):
                return
            self._check_replaceable()
        elif not _is_gguf(self.path):
            raise InputError(f"{self.name} is not a GGUF, so even --force does not replace it; {ANOTHER}")
        if not self._force:
            raise InputError(f"{self.name} exists; pass --force to replace it, or {ANOTHER}")

    def _check_apart(self, source: Path) -> None:
        """The input must survive, and so must each link and folder on the way to it."""
        for step in _way_to(source):
            if any(_same(step, place) for place in (self.path, self._hidden)):
                relation = "is" if _same(source, self.path) else "holds"
                raise InputError(
                    f"{self.name} {relation} the input {source}, which is never changed; {ANOTHER}"
                )
        if source.is_dir() and any(_same(source, parent) for parent in self.path.parents):
            raise InputError(f"{self.name} is inside the input {source}, which is never changed; {ANOTHER}")

    def _check_replaceable(self) -> None:
        """--force deletes a converted model, and nothing else."""
        for path in sorted(self.path.iterdir()):
            if path.is_dir() or not (path.name in _OWN_NAMES or _OWN_WEIGHTS.fullmatch(path.name)):
                raise InputError(
                    f"{self.name} holds {path.name}, which is no part of a converted model, so even --force "
                    f"does not replace it; {ANOTHER}"
                )
        if (self.path / MANIFEST).exists() or any(self.path.glob(f"*{WEIGHTS_SUFFIX}")):
            return
        with suppress(ModelError):
            if QUANTIZATION in read_json(self.path / CONFIG):
                return
        raise InputError(
            f"{self.name} is not a converted model, so even --force does not replace it; {ANOTHER}"
        )


def existing_paths(*names: str | None) -> list[Path]:
    """Return the inputs that a user named and that are paths, as opposed to hub names."""
    return [Path(path) for path in map(os.path.expanduser, filter(None, names)) if os.path.exists(path)]  # noqa: PTH110


def _way_to(path: Path, links_left: int = 40) -> Iterator[Path]:
    """Yield `path` and the folders above it, and the same for the target of each link among them."""
    for step in (path.absolute(), *path.absolute().parents):
        yield step
        if links_left and step.is_symlink():
            yield from _way_to(step.parent / step.readlink(), links_left - 1)


def _is_gguf(path: Path) -> bool:
    """Tell whether the file is a GGUF or is empty, as one that `mktemp` makes is."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")


def _same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _exit(number: int, frame: FrameType | None) -> None:
    raise SystemExit(SIGNALLED + number)


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None] | int, *numbers: int) -> Iterator[None]:
    """Handle the signals inside the block, except those that are ignored, as under nohup, or handled."""
    usual = (signal.SIG_DFL, signal.default_int_handler, _exit)
    ours = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in ours if signal.getsignal(number) in usual}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
