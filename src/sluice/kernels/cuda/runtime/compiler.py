"""Compiles modules with NVRTC, and caches the results on disk under a hash of all their inputs."""

import functools
import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from sluice.errors import DeviceError
from sluice.kernels.cuda.runtime.launch import Module
from sluice.kernels.cuda.weights.codebooks import codebook_macros
from sluice.util.cache_folder import cache_folder, read_checked, write_checked
from sluice.util.progress import progress

SOURCE = Path(__file__).parents[1]
MAX_WORKERS = 8


class Compiler:
    def __init__(self, target: str) -> None:
        """`target` is `sm_NN` for machine code, or `compute_NN` for PTX that the driver compiles."""
        self.target = target
        self._announced = False

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """The text of each kernel file and header, by its name. No two folders may use the same name."""
        return _sources()

    @functools.cached_property
    def digest(self) -> str:
        """A hash that changes with the sources, the target and the version of NVRTC."""
        identity = self.sources, self.target, _nvrtc().nvrtcVersion()[1:]
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def build(self, modules: Collection[Module]) -> dict[Module, bytes]:
        """Return each module's image. If one fails to compile, the others are cached before it raises."""
        images = {module: image for module in modules if (image := read_checked(self._path(module)))}
        if missing := [module for module in modules if module not in images]:
            label = "Compiling GPU kernels (first use only)"
            with (
                progress(label, len(missing), announce=not self._announced) as advance,
                ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool,
            ):
                self._announced = True
                jobs = {pool.submit(self.compile, module): module for module in missing}
                for job in as_completed(jobs):
                    if not job.exception():
                        write_checked(self._path(jobs[job]), job.result())
                    advance(1)
            images |= {module: job.result() for job, module in jobs.items()}
        return images

    def compile(self, module: Module) -> bytes:
        nvrtc, sources = _nvrtc(), self.sources
        headers = [name for name in sources if name.endswith(".cuh")]
        program = _checked(
            nvrtc.nvrtcCreateProgram(
                (definitions(module) + sources[module.file]).encode(),
                module.file.encode(),
                len(headers),
                [sources[name].encode() for name in headers],
                [name.encode() for name in headers],
            )
        )
        try:
            options = [option.encode() for option in self._options(module)]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                error = DeviceError(
                    f"{module.file} does not compile for {self.target}; use --device cpu, and report "
                    "this with the output of -v"
                )
                error.add_note(log.rstrip(b"\0").decode(errors="replace"))
                raise error
            if self.target.startswith("sm_"):
                return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _options(self, module: Module) -> list[str]:
        return [f"-arch={self.target}{'a' * module.specific}", "-std=c++17", "-default-device"]

    def _path(self, module: Module) -> Path:
        identity = repr((module, codebook_macros(module), self._options(module), self.digest))
        return cache_folder("cuda") / hashlib.sha256(identity.encode()).hexdigest()


def definitions(module: Module) -> str:
    values = dict(module.macros) | codebook_macros(module)
    macros = "".join(f"#define {name} {value}\n" for name, value in values.items())
    return f"{macros}#line 1\n"


def known_capabilities() -> list[int]:
    """Return the compute capabilities that this NVRTC compiles for, such as 75 and 120."""
    return list(_checked(_nvrtc().nvrtcGetSupportedArchs()))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            "NVRTC, which comes with CUDA builds of PyTorch, cannot be loaded; reinstall torch or use "
            "--device cpu"
        ) from error
    return nvrtc


@functools.cache
def _sources() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCE.rglob("*.cu*"))}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC failed with {result[0].name}; reinstall torch or use --device cpu")
    return result[-1]


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytes(_checked(get_size(program)) + 1)
    _checked(get_bytes(program, buffer))
    return buffer
