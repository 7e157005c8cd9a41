"""The output folder holds the published draft, and a subfolder with the state that a run resumes from.

Every file is JSON or safetensors, and takes its name only when it is complete.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import lock_descriptor
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sluice.catalog.shards import CONFIG, SINGLE
from sluice.commands.train.answers import Answers
from sluice.commands.train.network import Network, published_config, published_tensors
from sluice.commands.train.shape import DraftShape
from sluice.errors import InputError, SluiceError, one_line
from sluice.portability.locks import open_for_locking
from sluice.util.atomic import publish

FORMAT = 1
RESUME = "training"
RUN, ANSWERS, STATE, PARTIAL = "run.json", "answers.safetensors", "state.safetensors", "partial"
PHASES_OF = {ANSWERS: ("loading", "answering"), STATE: ("loading", "features", "training")}
FLAGS = {"layers": "--layers", "block": "--block-size", "window": "--context"}
ANOTHER = "give -o a new or empty folder"


@dataclass
class Record:
    """The progress of training, which is saved with the weights."""

    steps: int = 0
    trained_tokens: int = 0
    loss: float = 0.0
    held_out_loss: float | None = None
    accuracy_by_depth: list[float] = field(default_factory=list)
    finished_minutes: float = 0.0  # the largest time budget that a run has completed


class Folder:
    def __init__(self, path: Path, model: str, fingerprint: str, shape: DraftShape) -> None:
        """Refuse a folder that belongs to anything else. Nothing is written yet."""
        self.path, self._resume, self._shape = path, path / RESUME, shape
        self._run = {"format": FORMAT, "model": model, "fingerprint": fingerprint, "shape": asdict(shape)}
        self._check()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other runs. Until something is saved, any model and shape may use it."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = open_for_locking(self.path)
        try:
            if not lock_descriptor(descriptor, blocking=False):
                raise InputError(f"another run is training in {self.path}; wait, or {ANOTHER}")
            self._check()
            if not os.access(self.path, os.W_OK):
                raise InputError(f"{self.path} cannot be written to; {ANOTHER}")
            yield
        finally:
            os.close(descriptor)

    def read_seconds(self) -> dict[str, float]:
        """Return the seconds that earlier runs spent on each phase, except those whose file is gone."""
        seconds: dict[str, float] = {}
        for name in filter(self._has, PHASES_OF):
            with self._reading(name) as (_, facts):
                for phase in PHASES_OF[name]:
                    seconds[phase] = max(seconds.get(phase, 0.0), float(facts["seconds"][phase]))
        return seconds

    def read_answers(self) -> Answers:
        if not self._has(ANSWERS):
            return Answers()
        with self._reading(ANSWERS) as (file, facts):
            tokens, lengths, prompts = (
                file.get_tensor(n).numpy().copy() for n in ("tokens", "lengths", "prompts")
            )
            in_range = tokens.min() >= 0 and tokens.max() < self._shape.vocabulary
            fitting = (prompts > 0) & (prompts + 1 < lengths) & (lengths <= self._shape.window)
            if not (in_range and fitting.all() and lengths.sum() == len(tokens)):
                raise ValueError("its tokens and lengths do not agree")
            asked = {source: int(count) for source, count in facts["asked"].items()}
            return Answers(np.split(tokens, lengths.cumsum()[:-1]), prompts.tolist(), asked)

    def save_answers(self, answers: Answers, seconds: Mapping[str, float]) -> None:
        tensors = {
            "tokens": torch.from_numpy(np.concatenate(answers.sequences)),
            "lengths": torch.from_numpy(answers.lengths),
            "prompts": torch.tensor(answers.prompt_lengths),
        }
        self._save(ANSWERS, tensors, {"asked": answers.asked, "seconds": seconds})

    def read_record(self) -> Record:
        if not self._has(STATE):
            return Record()
        with self._reading(STATE) as (_, facts):
            return Record(**facts["record"])

    def read_state(self, into: Mapping[str, Tensor]) -> None:
        with self._reading(STATE) as (file, _):
            for name, tensor in into.items():
                saved = file.get_tensor(name)
                if saved.shape != tensor.shape:
                    raise ValueError(f"{name} has another shape")
                tensor.copy_(saved)

    def save_state(self, tensors: Mapping[str, Tensor], record: Record, seconds: Mapping[str, float]) -> None:
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        self._save(STATE, on_host, {"record": asdict(record), "seconds": seconds})

    def is_published(self) -> bool:
        return (self.path / CONFIG).exists() and (self.path / SINGLE).exists()

    def publish(self, network: Network) -> None:
        """Write the draft model. Its config never changes, so the two files agree at every moment."""
        tensors = published_tensors(network)
        self._write(self.path / SINGLE, lambda path: save_file(tensors, path, {"format": "pt"}))
        self._write_json(self.path / CONFIG, published_config(network))

    def _has(self, name: str) -> bool:
        return (self._resume / name).exists()

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file; {ANOTHER}")
        if not self._has(RUN):
            leftovers = {self._resume, self._resume / PARTIAL} if self._resume.is_dir() else set()
            if any(path not in leftovers for path in self.path.rglob("*")):
                what = "a model" if (self.path / CONFIG).exists() else "files"
                raise InputError(f"{self.path} holds {what} that train-draft cannot resume; {ANOTHER}")
            return
        try:
            run = json.loads((self._resume / RUN).read_bytes())
            if run["format"] != FORMAT:
                raise InputError(
                    f"{self.path} was saved in format {run['format']!r:.20}, and this release reads "
                    f"{FORMAT}; use the release that made it, or {ANOTHER}"
                )
            if run["fingerprint"] != self._run["fingerprint"]:
                raise InputError(f"{self.path} was made for another model, {run['model']}; {ANOTHER}")
            shape = DraftShape(**run["shape"] | {"taps": tuple(run["shape"]["taps"])})
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._resume / RUN} is damaged; {ANOTHER}") from error
        if shape != self._shape:
            flags = " ".join(f"{flag} {getattr(shape, name)}" for name, flag in FLAGS.items())
            raise InputError(f"{self.path} holds a draft of another shape; give {flags}, or {ANOTHER}")

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[Any, Any]]:
        try:
            with safe_open(self._resume / name, "pt") as file:
                yield file, json.loads(file.metadata()["facts"])
        except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._resume / name} is damaged ({one_line(error)}); delete it to redo that part"
            ) from error

    def _save(self, name: str, tensors: dict[str, Tensor], facts: Mapping[str, Any]) -> None:
        if not self._has(RUN):
            self._resume.mkdir(exist_ok=True)
            self._write_json(self._resume / RUN, self._run)
        self._write(self._resume / name, lambda path: save_file(tensors, path, {"facts": json.dumps(facts)}))

    def _write_json(self, path: Path, fields: Mapping[str, Any]) -> None:
        self._write(path, lambda partial: partial.write_text(json.dumps(fields, indent=2) + "\n"))

    def _write(self, path: Path, write: Callable[[Path], object]) -> None:
        partial = self._resume / PARTIAL
        try:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would let only the owner read the file.
            write(partial)
            partial.chmod(mode)
            publish(partial, path)
        except (OSError, SafetensorError) as error:
            raise SluiceError(
                f"{path} could not be written ({one_line(error)}); make room, and run again to resume"
            ) from error
        finally:
            partial.unlink(missing_ok=True)
