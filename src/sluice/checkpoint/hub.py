"""Models named OWNER/REPO or OWNER/REPO:QUANT, from the Hugging Face cache or else into it."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from sluice.checkpoint.fields import Fields
from sluice.checkpoint.files import PICKLE_REMEDY, read_json
from sluice.checkpoint.hyperparameters import describe_json
from sluice.checkpoint.quantized.settings import SIDE_FILES, read_quantization
from sluice.checkpoint.roles import states_dflash
from sluice.checkpoint.shards import (
    CONFIG,
    INDEX,
    PICKLE_SUFFIXES,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    all_shards,
    gguf_models,
    safetensors_shards,
    unsharded_stem,
    with_suffix,
)
from sluice.checkpoint.stream_manifest import MANIFEST, read_manifest
from sluice.checkpoint.stream_model import lacks_files
from sluice.errors import ModelError, SluiceError

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?", re.ASCII)
SETTINGS = (INDEX, "generation_config.json", *TOKENIZER_SETTINGS)
LISTING_TIMEOUT_S = 20

Check = Callable[[Fields], object]


def fetch(repo: str, quant: str | None, *, config_only: bool = False, check: Check = describe_json) -> Path:
    """The model's folder or first GGUF file. A model that is wholly cached causes no request.

    With `config_only`, a folder need hold no more than its config.json or manifest. `check` sees the
    config first, so that it can refuse a model before its gigabytes arrive.
    """
    if cached := _cached(repo, quant, config_only):
        return cached
    try:
        return _download(repo, quant, config_only, check)
    except SluiceError:
        raise
    except Exception as error:  # the client's transport, and so its errors, differ between releases
        raise _explained(repo, error) from error


def _cached(repo: str, quant: str | None, config_only: bool) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        folder = root / "snapshots" / (root / "refs" / "main").read_text().strip()
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    except OSError:
        return None
    if quant is None and MANIFEST in names:
        return folder if config_only or not lacks_files(folder, names) else None
    if config_only and quant is None and CONFIG in names and not gguf_models(names):
        return folder
    if quant is None and (shards := safetensors_shards(folder, names)):
        if not names >= {CONFIG, *shards}:
            return None
        return folder if _vocabulary(names) or states_dflash(repo, read_json(folder / CONFIG)) else None
    first = _choose_gguf(gguf_models(names), quant)
    if first is None or not names.issuperset(all_shards(first)):
        return None
    if quant is None or quant.lower() not in (_label(first).lower(), first.lower()):
        # The hub may hold a closer match than the cache does, so say which file this is.
        print(f"Using the cached {first} from {repo}.", file=sys.stderr, flush=True)
    return folder / first


def _download(repo: str, quant: str | None, config_only: bool, check: Check) -> Path:
    from huggingface_hub import HfApi

    api = HfApi()
    names = {file.rfilename for file in api.model_info(repo, timeout=LISTING_TIMEOUT_S).siblings or ()}

    def download(files: list[str]) -> list[Path]:
        return [Path(api.hf_hub_download(repo, name)) for name in files]

    if quant is None and MANIFEST in names:
        [manifest] = download([MANIFEST])
        if not config_only:
            listed = list(read_manifest(manifest.parent).files)
            if missing := set(listed) - names:
                raise ModelError(
                    f"{repo} lacks {min(missing)}, which its {MANIFEST} lists; name another model"
                )
            print(f"Downloading {repo}...", file=sys.stderr, flush=True)
            download(listed)
        return manifest.parent
    if quant is None and CONFIG in names and with_suffix(names, ".safetensors"):
        *_, config = download([*(name for name in SIDE_FILES if name in names), CONFIG])
        if config_only:
            return config.parent
        check(read_json(config))
        read_quantization(read_json(config), config.parent)
        print(f"Downloading {repo}...", file=sys.stderr, flush=True)
        download([name for name in SETTINGS if name in names] + _vocabulary(names))
        download(safetensors_shards(config.parent, names))  # last, so that their presence means "complete"
        return config.parent
    first = _choose_gguf(gguf_models(names), quant)
    if first is None:
        raise _nothing_to_download(repo, quant, names)
    print(f"Downloading {first} from {repo}...", file=sys.stderr, flush=True)
    return download(all_shards(first))[0]


def _vocabulary(names: set[str]) -> list[str]:
    return next((list(files) for files in VOCABULARIES if names.issuperset(files)), [])


def _label(name: str) -> str:
    """The quantization that ends a GGUF's name, such as Q4_K_M or UD-Q4_K_XL."""
    *before, last = re.split(r"[-./]", unsharded_stem(name))
    return f"UD-{last}" if before[-1:] == ["UD"] else last


def _choose_gguf(models: list[str], quant: str | None) -> str | None:
    """Of several matches the shortest name wins, so Q4_K_M means that and not UD-Q4_K_M."""
    if quant is None:
        return models[0] if len(models) == 1 else None
    label = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", re.IGNORECASE)
    matches = [name for name in models if label.search(name)]
    return min(matches, key=lambda name: (len(unsharded_stem(name)), len(name)), default=None)


def _nothing_to_download(repo: str, quant: str | None, names: set[str]) -> ModelError:
    if models := gguf_models(names):
        labels = sorted(set(map(_label, models)))
        problem = f"has no {quant} file" if quant else "has several GGUF files"
        return ModelError(f"{repo} {problem}; name one as {repo}:QUANT, with one of {', '.join(labels)}")
    if quant:
        return ModelError(
            f"{repo} has no GGUF files; leave out :{quant}, and use -q to quantize it as it loads"
        )
    if with_suffix(names, *PICKLE_SUFFIXES):
        return ModelError(f"{repo} has only pickled weights. {PICKLE_REMEDY}")
    return ModelError(f"{repo} has neither GGUF files nor safetensors with a {CONFIG}; name another model")


def _explained(repo: str, error: Exception) -> ModelError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the wrapper blames the connection, whatever went wrong
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated; accept its terms on its hub page, then run `hf auth login`")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return ModelError(
            f"{repo} is neither a path here nor a model that the Hugging Face hub offers; "
            "check the spelling, or run `hf auth login` if it is private"
        )
    if constants.HF_HUB_OFFLINE:
        return ModelError(
            f"{repo} is neither a path here nor fully cached; unset HF_HUB_OFFLINE to download it"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return ModelError(
            f"cannot save {repo} in {constants.HF_HUB_CACHE}: {error.strerror}; "
            "make room there, or set HF_HOME to another folder"
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return ModelError(
        f"{repo} is neither a path here nor fully cached, and downloading it failed ({reason}); "
        "check the network and try again"
    )
