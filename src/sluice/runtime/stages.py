"""A step's ops in stages, between which PyTorch may do what no op does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from sluice.kernels.backend import Backend, Ops, Recording


@dataclass(frozen=True)
class Unrecorded:
    """A stage that calls no op. It runs on each replay, in order with the device's work."""

    run: Callable[[], None]

    def __call__(self) -> None:
        self.run()


@dataclass(frozen=True)
class Stages:
    """Calling it calls all the ops. `listing` runs only then, or for a recording."""

    listing: Callable[[], Iterable[Ops]]

    def __call__(self) -> None:
        _call_all(stage for stage in self.listing() if not isinstance(stage, Unrecorded))

    def record(self, backend: Backend) -> Recording:
        """Make one recording of each run of stages that call ops."""
        parts: list[Recording] = []
        for unrecorded, run in groupby(self.listing(), lambda stage: isinstance(stage, Unrecorded)):
            call = partial(_call_all, list(run))
            parts.append(call if unrecorded else backend.record(call))
        return parts[0] if len(parts) == 1 else partial(_call_all, parts)


def _call_all(stages: Iterable[Ops]) -> None:
    for stage in stages:
        stage()
