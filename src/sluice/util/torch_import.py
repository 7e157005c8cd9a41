"""Imports torch for a command that only runs a model."""

import sys
from importlib import import_module
from types import ModuleType

# These Python kernels for tensors without memory serve torch's compiler, and take a fifth of its import.
META_KERNELS = "torch._meta_registrations"


def postpone_meta_kernels() -> None:
    """Let torch's import pass over them. They are imported when something asks for one by name."""

    def attribute(name: str) -> object:
        if name.startswith("__"):  # `inspect` asks every module for its file.
            raise AttributeError(name)
        if sys.modules.get(META_KERNELS) is stand_in:
            del sys.modules[META_KERNELS]
        return getattr(import_module(META_KERNELS), name)

    if "torch" not in sys.modules:
        stand_in = sys.modules[META_KERNELS] = ModuleType(META_KERNELS)
        vars(stand_in)["__getattr__"] = attribute
