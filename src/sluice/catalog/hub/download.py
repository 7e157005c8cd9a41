"""Finds hub models in the Hugging Face cache, or else downloads them into it."""

import functools
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sluice.catalog import side_files
from sluice.catalog.architectures import check_config, check_metadata
from sluice.catalog.companions import stored_beside
from sluice.catalog.drafts import drafts_for
from sluice.catalog.files import PICKLE_REMEDY, READ_THREADS, read_json
from sluice.catalog.gguf_header import GgufHeader
from sluice.catalog.hub import cache, quants
from sluice.catalog.hub.names import HubName, parse_hub_name
from sluice.catalog.hub.remote_gguf import NoRangesError, fetch_header
from sluice.catalog.hub.tags import label, tagged_file
from sluice.catalog.hub.transfer import RemoteFile, fetch_blobs, remote_file
from sluice.catalog.projectors import projectors_for
from sluice.catalog.readout import MODULES
from sluice.catalog.roles import states_dflash
from sluice.catalog.shards import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    HADAMARD_MANIFEST,
    IMAGE_SETTINGS,
    INDEX,
    MANIFEST,
    PICKLE_SUFFIXES,
    QUANTIZER_FILES,
    TOKENIZER_SETTINGS,
    all_shards,
    named_template_files,
    safetensors_shards,
    with_suffix,
)
from sluice.errors import ModelError, SluiceError
from sluice.util.fields import Fields
from sluice.util.units import readable_size

SETTINGS = (
    INDEX,
    GENERATION_CONFIG,
    MODULES,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    *TOKENIZER_SETTINGS,
    *IMAGE_SETTINGS,
)
COMPANIONS = (("draft", drafts_for, "--draft auto"), ("vision tower", projectors_for, "images"))
LISTING_TIMEOUT_S = 20


def _check_family(path: Path) -> None:
    if path.name == CONFIG and not states_dflash(str(path), stated := read_json(path)):
        check_config(stated)


@dataclass(frozen=True)
class Purpose:
    """The checks can refuse a model before its gigabytes arrive."""

    planning: bool = False  # A plan needs only a config, a manifest or a GGUF's header.
    draft: bool = False
    check_settings: Callable[[Path], object] = _check_family  # This sees a config.json or a manifest.
    check_metadata: Callable[[Fields], object] = check_metadata


def find(model: HubName, purpose: Purpose) -> Path | list[GgufHeader]:
    """Return the model's folder or first GGUF file. A model that is wholly cached causes no request.

    For planning, a GGUF that is not cached stays on the hub, and the headers of its shards are returned.
    """
    if cached := _cached(model, purpose):
        return cached
    try:
        return _download(model, purpose)
    except SluiceError:
        raise
    except Exception as error:  # The client's transport, and so its errors, differ between releases.
        raise _explained(model, error) from error


def fetch_companions(name: str, first: Path) -> None:
    """Download the best draft and mmproj that a cached GGUF model's repository has, unless such are here."""
    from huggingface_hub import constants

    model = parse_hub_name(name)
    if model is None or constants.HF_HUB_OFFLINE or not with_suffix([first.name], ".gguf"):
        return
    missing = [
        (kind, choose, use) for kind, choose, use in COMPANIONS if not any(stored_beside(first, choose))
    ]
    listed = functools.cache(lambda: _Listing(replace(model, folder="")))
    try:
        while missing:
            (kind, choose, use), listing = missing[0], listed()
            choices = map(all_shards, choose(first.name, listing.names))
            if shards := next(filter(listing.names.issuperset, choices), None):
                listing.download_weights(f"{shards[0]} from {model.repo}", shards)
                print(f"Its {kind} {shards[0]} is here too, for {use}.", file=sys.stderr, flush=True)
            del missing[0]
    except Exception as error:  # As in `find`, these are the client's. The model runs without its companions.
        kinds = " or ".join(kind for kind, *_ in missing)
        message = f"no {kinds} could be fetched from {model.repo} ({_first_line(error)}); pull again to retry"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _cached(model: HubName, purpose: Purpose) -> Path | None:
    repo, quant, root = model.repo, model.quant, cache.repository(model.repo)
    try:
        reference = root / "refs" / model.revision
        commit = reference.read_text().strip() if reference.exists() else model.revision
    except OSError:
        return None
    names = cache.file_names(folder := root / "snapshots" / commit / model.folder)
    if quant is None and MANIFEST in names:
        return folder if purpose.planning or names.issuperset(_listed(folder / MANIFEST)) else None
    if purpose.planning and quant is None and CONFIG in names and not side_files.gguf_files(names):
        return folder
    if quant is None and (shards := safetensors_shards(folder, names)):
        if not names >= {CONFIG, *shards}:
            return None
        is_whole = cache.vocabulary_files(names) or states_dflash(repo, read_json(folder / CONFIG))
        return folder if is_whole else None
    first = tagged_file(names, quant, side_files.holds_model_in(folder), draft=purpose.draft)
    if first is None or not names.issuperset(all_shards(first)):
        return None
    exact = (first, label(first)) if side_files.is_ordinary(first) else (first,)
    if quant is None or all_shards(quant)[0].lower() not in map(str.lower, exact):
        # The hub may hold a closer match than the cache does, so say which file this is.
        print(f"Using the cached {first} from {repo}.", file=sys.stderr, flush=True)
    return folder / first


def _listed(manifest: Path) -> list[str]:
    return list(read_json(manifest).section("files").values)


class _Listing:
    """The files of a model's folder on the hub, by their names within that folder."""

    def __init__(self, model: HubName) -> None:
        from huggingface_hub import HfApi

        self.model, self._api = model, HfApi()
        stated = self._api.model_info(
            model.repo, revision=model.revision, timeout=LISTING_TIMEOUT_S, files_metadata=True
        )
        self._commit = stated.sha or model.revision
        self._sizes = {
            file.rfilename.removeprefix(model.folder): file.size
            for file in stated.siblings or ()
            if file.rfilename.startswith(model.folder)
        }
        self.names = set(self._sizes)
        self.header = functools.cache(
            lambda name: fetch_header(model.repo, model.folder + name, self._commit)
        )

    def holds_model(self, name: str) -> bool:
        return side_files.shows_model(self.header(name))

    def size(self, first: str) -> int:
        """Return the bytes of all a GGUF's shards. A mirror's listing may lack them."""
        return sum(self._sizes[name] or self._remote(name).size for name in all_shards(first))

    def download(self, names: list[str]) -> list[Path]:
        model, fetch = self.model, self._api.hf_hub_download
        return [Path(fetch(model.repo, model.folder + name, revision=model.revision)) for name in names]

    def download_weights(self, title: str, names: list[str]) -> list[Path]:
        snapshot = cache.repository(self.model.repo) / "snapshots" / self._commit / self.model.folder
        with ThreadPoolExecutor(READ_THREADS, "sluice-hub") as pool:
            files = list(pool.map(self._remote, set(names) - cache.file_names(snapshot)))
        fetch_blobs(title, sorted(files, key=lambda file: file.name))
        return self.download(names)

    def _remote(self, name: str) -> RemoteFile:
        return remote_file(self.model.repo, self.model.folder + name, self._commit)


def _download(model: HubName, purpose: Purpose) -> Path | list[GgufHeader]:
    listing = _Listing(model)
    repo, names = model.repo, listing.names
    if model.quant is None and MANIFEST in names:
        [manifest] = listing.download([MANIFEST])
        if not purpose.planning:
            purpose.check_settings(manifest)
            if missing := set(_listed(manifest)) - names:
                raise ModelError(
                    f"{repo} lacks {min(missing)}, which its {MANIFEST} lists; name another model"
                )
            listing.download_weights(repo, _listed(manifest))
        return manifest.parent
    if model.quant is None and CONFIG in names and with_suffix(names, ".safetensors"):
        beside = [name for name in (*QUANTIZER_FILES, HADAMARD_MANIFEST) if name in names]
        *_, config = listing.download([*beside, CONFIG])
        if not purpose.planning:
            purpose.check_settings(config)
            settings = [name for name in SETTINGS if name in names]
            listing.download(settings + named_template_files(names) + cache.vocabulary_files(names))
            # These come last, to mark the folder complete.
            listing.download_weights(repo, safetensors_shards(config.parent, names))
        return config.parent
    first = tagged_file(names, model.quant, listing.holds_model, draft=purpose.draft) or _best_file(listing)
    if missing := set(all_shards(first)) - names:
        raise ModelError(f"{repo} lacks the shard {min(missing)}; choose another of its files")
    if purpose.planning:
        with ThreadPoolExecutor(READ_THREADS, "sluice-hub") as pool:
            return list(pool.map(listing.header, all_shards(first)))
    if side_files.is_ordinary(first) and not purpose.draft:
        with suppress(NoRangesError):  # Opening the file checks it again.
            if side_files.shows_model(header := listing.header(first)):
                purpose.check_metadata(header.metadata)
    return listing.download_weights(f"{first} from {repo}", all_shards(first))[0]


def _best_file(listing: _Listing) -> str:
    """Choose a quantization for a name that has no tag, and say why."""
    model, names = listing.model, listing.names
    files = side_files.offered_models(side_files.gguf_files(names), listing.holds_model)
    files = [file for file in quants.candidates(files) if names.issuperset(all_shards(file))]
    files = list(filter(side_files.is_ordinary, files)) or files
    if model.quant or not quants.are_one_model(files):
        raise _nothing_to_download(model, names, listing.holds_model)
    with ThreadPoolExecutor(READ_THREADS, "sluice-hub") as pool:
        sizes = dict(zip(files, pool.map(listing.size, files), strict=True))
    begun = {*cache.partial_files(cache.repository(model.repo)).values()}
    if resumed := [
        file for file in files if any(model.folder + shard in begun for shard in all_shards(file))
    ]:
        file, reason = resumed[0], "its download has begun"
    else:
        file, reason = quants.best_quantization(sizes)
    chosen = f"{model.repo}:{label(file)} ({readable_size(sizes[file])})"
    print(f"Choosing {chosen}: {reason}. A tag after the name picks another.", file=sys.stderr, flush=True)
    return file


def _nothing_to_download(model: HubName, names: set[str], holds_model: side_files.HoldsModel) -> ModelError:
    repo, quant, files = model.repo, model.quant, side_files.gguf_files(names)
    place = f"{repo}/{model.folder}".rstrip("/")
    if model.folder and not names:
        return ModelError(f"{repo} has no folder {model.folder!r:.120}; check the address")
    if models := side_files.offered_models(files, holds_model):
        labels = sorted(set(map(label, models)))
        problem = f"has no {quant} model" if quant else "has several GGUF files"
        return ModelError(f"{place} {problem}; name one as {repo}:QUANT, with one of {', '.join(labels)}")
    if drafts := side_files.drafts_among(files):
        return ModelError(
            f"{place} has drafts but no whole model; pass the model with -m, and one of these with --draft, "
            f"as in {repo}:{drafts[0].rpartition('/')[2]}"
        )
    if quant and with_suffix(names, ".safetensors", *PICKLE_SUFFIXES):
        return ModelError(
            f"{place} has no GGUF models; leave out :{quant}, and use -q to quantize it as it loads"
        )
    if with_suffix(names, *PICKLE_SUFFIXES):
        return ModelError(f"{place} has only pickled weights. {PICKLE_REMEDY}")
    return ModelError(f"{place} has neither a GGUF model nor safetensors with a {CONFIG}; name another model")


def _explained(model: HubName, error: Exception) -> ModelError:
    from huggingface_hub import constants, errors

    repo = model.repo
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The wrapper blames the connection, whatever went wrong.
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated; accept its terms on its hub page, then run `hf auth login`")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repo} has no branch, tag or commit {model.revision!r:.120}; check the address")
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
    return ModelError(
        f"{repo} is neither a path here nor fully cached, and downloading it failed ({_first_line(error)}); "
        "check the network and try again"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
