"""The errors Sluice raises on purpose. Each message is one line: what is wrong, and the remedy."""

from pathlib import Path


class SluiceError(Exception):
    """Base of every error that a user can act on."""


class ModelError(SluiceError):
    """A model is missing, damaged, or of a kind that Sluice does not run."""


class InputError(SluiceError, ValueError):
    """An argument or a prompt is not acceptable."""


class ContextError(InputError):
    """A prompt leaves no room for an answer in the context."""


class CapacityError(SluiceError):
    """The work does not fit the memory there is, or the budget that was given."""


class DeviceError(SluiceError):
    """A processor is unavailable or failed."""


def unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}; check its permissions and its drive")


def one_line(message: object) -> str:
    """Another library's message, fit to quote in one of ours."""
    return " ".join(str(message).split())
