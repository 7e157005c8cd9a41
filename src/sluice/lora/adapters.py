"""Opens the adapters that the settings name for a model, and any that come with the model."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sluice.catalog.shards import ADAPTER_CONFIG
from sluice.checkpoint import Checkpoint
from sluice.checkpoint.weight_files import WeightFiles
from sluice.errors import ModelError, unreadable
from sluice.lora.choice import NAMING, AdapterChoice, AdapterChoices, AdapterFile
from sluice.lora.fitting import fitted
from sluice.lora.gguf import read_gguf
from sluice.lora.peft import read_peft
from sluice.lora.stored import Pair
from sluice.models import FAMILIES


@dataclass(frozen=True)
class Adapter:
    """All that acts on a request: the pairs of some files, by their matrices' names. There may be none."""

    name: str | None  # what requests call it
    description: str
    pairs: Mapping[str, Sequence[Pair]]

    def digest(self) -> bytes:
        """Hash what it computes, so that a file that has been trained further has another digest."""
        digest = hashlib.sha256()
        for name, pairs in sorted(self.pairs.items()):
            for pair in pairs:
                digest.update(repr((name, pair.rank, pair.scale)).encode())
                for weight in (pair.a, pair.b):
                    digest.update(weight.decode().numpy().data)
        return digest.digest()


@contextmanager
def opened_adapters(choices: AdapterChoices | None, base: Checkpoint) -> Iterator[list[Adapter]]:
    """Yield an adapter for each choice, the default first. Their weights can be read until the block ends."""
    with closing(WeightFiles()) as files:
        adapters = []
        for name, choice in (choices or {None: AdapterChoice()}).items():
            chosen, pairs = [*_own_files(choice, base), *choice.files], dict[str, list[Pair]]()
            for file in chosen:
                for matrix, pair in _read(file.path, files, base).items():
                    pairs.setdefault(matrix, []).append(replace(pair, scale=pair.scale * file.scale))
            adapters.append(Adapter(name, " and ".join(map(str, chosen)), pairs))
        yield adapters


def _own_files(choice: AdapterChoice, base: Checkpoint) -> list[AdapterFile]:
    """Ollama's adapters always apply. One that lies beside the weights may have been merged into them."""
    unnamed = [path for path in base.adapters if not choice.bare and not _names(choice, path)]
    if folder := next(filter(Path.is_dir, unnamed), None):
        raise ModelError(
            f"{base.name} has a LoRA adapter beside its weights; give --lora {folder} to apply it, or "
            "--lora none if the weights already include it"
        )
    return [AdapterFile(str(path)) for path in unnamed]


def _names(choice: AdapterChoice, path: Path) -> bool:
    with suppress(OSError):
        return any(path.samefile(_place(file.path)) for file in choice.files)
    return False


def _place(name: str) -> Path:
    """Return the GGUF file or the PEFT folder. As with a model, a folder's files stand for the folder."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown ~user)
    try:
        if not path.exists():
            raise ModelError(f"the adapter {name} does not exist; {NAMING}")
        if path.is_file() and path.suffix.lower() in (".safetensors", ".json", ".bin"):
            path = path.parent
        if path.is_dir() and not (path / ADAPTER_CONFIG).exists():
            raise ModelError(f"{path} has no {ADAPTER_CONFIG}; {NAMING}")
    except OSError as error:
        raise unreadable(path, error) from error
    return path


def _read(name: str, files: WeightFiles, base: Checkpoint) -> dict[str, Pair]:
    path = _place(name)
    read = read_peft if path.is_dir() else read_gguf
    return fitted(name, read(path, files, FAMILIES[base.config.architecture]), base)
