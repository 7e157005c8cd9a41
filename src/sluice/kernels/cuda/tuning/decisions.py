"""The tuner's results for a card, and the file that caches them."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field

from sluice.kernels.cuda.runtime.driver import Card
from sluice.util.cache_folder import cache_folder, write_whole

LOCK_SECONDS = 120  # Another process that holds the lock for longer has been stopped, or hangs.


@dataclass(frozen=True)
class Trial:
    """One candidate's result. `failure` is empty if it passed its check. It is timed only if another passed.

    `error` is its L2 distance from the reference, relative to the reference's norm. `seconds` is per op.
    """

    name: str
    error: float | None = None
    seconds: float | None = None
    failure: str = ""


@dataclass(frozen=True)
class Decision:
    """The trials of one shape at one token count, starting with the first guess, and the winner."""

    shape: str
    tokens: int
    trials: tuple[Trial, ...]
    winner: str


@dataclass
class Findings:
    """The decisions, keyed by `Contest.key`, and the candidates that have crashed the card."""

    decisions: dict[str, Decision] = field(default_factory=dict)
    crashed: list[str] = field(default_factory=list)


class DecisionFile:
    """The findings for one kind of card under one version of the driver and of the kernels."""

    def __init__(self, card: Card, version: str) -> None:
        name = hashlib.sha256(repr((card, version)).encode()).hexdigest()
        self._path = cache_folder("tuning") / f"{name}.json"

    def read(self) -> Findings:
        """Read the findings. A file that is missing or damaged counts as empty."""
        try:
            stored = json.loads(self._path.read_bytes())
            decisions = {
                key: Decision(**each | {"trials": tuple(Trial(**trial) for trial in each["trials"])})
                for key, each in stored["decisions"].items()
            }
            return Findings(decisions, list(stored["crashed"]))
        except (OSError, ValueError, TypeError, LookupError, AttributeError):
            return Findings()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make processes tune in turn, so that none disturbs another's timing and all choose alike."""
        from filelock import FileLock  # A warm start does not pay for this import.

        with ExitStack() as cleanup:
            with suppress(OSError):  # `write` reports a folder that cannot be written.
                cleanup.enter_context(FileLock(self._path.with_suffix(".lock"), timeout=LOCK_SECONDS))
            yield

    def write(self, findings: Findings) -> None:
        try:
            write_whole(self._path, json.dumps(asdict(findings), indent=1).encode())
        except OSError as error:
            warnings.warn(
                f"the choice of GPU kernels cannot be saved in {self._path.parent} ({error.strerror}), so "
                "every start repeats it and may choose differently; set SLUICE_CACHE to another folder",
                RuntimeWarning,
                stacklevel=1,
            )
