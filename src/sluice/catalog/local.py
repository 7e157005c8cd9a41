"""Lists the models that the hub's cache, Ollama and LM Studio hold on this machine, and finds one by name."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from sluice.catalog import lmstudio, ollama
from sluice.catalog.details import Details, describe
from sluice.catalog.hub import cache, quants
from sluice.catalog.hub.names import OLLAMAS_DEFAULT_TAG
from sluice.catalog.readout import Task
from sluice.errors import ModelError

Source = Literal["hub", "ollama", "lmstudio"]

# Where several stores have a model of the same name, the name means the first.
STORES: dict[Source, Callable[[], Iterable[tuple[str, Path]]]] = {
    "hub": cache.stored,
    "ollama": ollama.stored,
    "lmstudio": lmstudio.stored,
}
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")


@dataclass(frozen=True)
class LocalModel:
    name: str
    source: Source
    location: str  # a path that `Engine` opens in place, with what is stored beside it
    size: int
    modified: float
    task: Task = "generate"


class Entry(NamedTuple):
    """Something that a store holds under a name. It may be unfinished, damaged or no language model."""

    name: str
    source: Source
    path: Path

    def examine(self) -> Details | ModelError:
        try:
            return describe(self.path)
        except ModelError as error:
            if self.source == "hub" and cache.partials_of(self.path):
                return ModelError(f"its download is unfinished; `sluice pull {self.name}` resumes it")
            return error

    def model(self, details: Details) -> LocalModel:
        return LocalModel(
            self.name, self.source, str(self.path), details.size, details.modified, details.task
        )


def entries() -> list[Entry]:
    return [Entry(name, source, path) for source, stored in STORES.items() for name, path in stored()]


def survey(among: Iterable[Entry]) -> list[tuple[Entry, Details | ModelError]]:
    """Examine the entries, and keep for each name the first that runs, or else the first."""
    found: dict[str, tuple[Entry, Details | ModelError]] = {}
    for entry in among:
        earlier = found.get(key := entry.name.lower())
        if earlier is None or (isinstance(earlier[1], ModelError) and earlier[0].source != "ollama"):
            verdict = entry.examine()
            if earlier is None or isinstance(verdict, Details):
                found[key] = entry, verdict
    return [found[key] for key in sorted(found)]


def local_models() -> list[LocalModel]:
    """List the whole language models, in order of name."""
    return _models(entries())


def find_local(name: str) -> LocalModel | None:
    """Find a listed model. Letter case is ignored, and NAME stands for NAME:latest."""
    return next(iter(_models(named(name, entries()))), None)


def named(name: str, among: Iterable[Entry]) -> list[Entry]:
    """Return the entries that have this very name."""
    return [entry for entry in among if _key(entry.name) == _key(name)]


def locate(name: str) -> Path | None:
    """Return the path of the local model that a name stands for, so that it need not be downloaded.

    Any program's copy of a hub model serves. For a repository without a tag, the best one here is chosen.
    """
    known = entries()
    for entry, verdict in survey(named(name, known)):
        # Opening Ollama's model says what is wrong with it. Any other can be completed from the hub.
        if entry.source == "ollama" or isinstance(verdict, Details):
            return entry.path
    copies = _models(copies_of(name, known))
    by_file = {f"{model.name.rpartition(':')[2]}.gguf": model for model in reversed(copies)}
    if len(by_file) > 1:
        if not (files := quants.candidates(list(by_file))):
            return None
        file, reason = quants.best_quantization({file: by_file[file].size for file in files})
        model, why = by_file[file], f": of those on this machine, {reason}"
    elif copies:
        model, why = copies[0], ", which is already on this machine"
    else:
        return None
    print(f"Using {model.name}{why}.", file=sys.stderr, flush=True)
    return Path(model.location)


def copies_of(name: str, among: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries that came from the hub as `name`, or as one of its tags if it has none."""
    wanted = _HUB_HOST.sub("", _key(name))
    for entry in among:
        own = _HUB_HOST.sub("", _key(entry.name))
        is_from_hub = entry.source != "ollama" or _HUB_HOST.match(entry.name.lower())
        if is_from_hub and wanted in (own, own.partition(":")[0]):
            yield entry


def _key(name: str) -> str:
    return name.strip().lower().rstrip("/").removesuffix(f":{OLLAMAS_DEFAULT_TAG}")


def _models(among: Iterable[Entry]) -> list[LocalModel]:
    return [entry.model(verdict) for entry, verdict in survey(among) if isinstance(verdict, Details)]
