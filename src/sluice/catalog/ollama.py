"""Reads Ollama's store, in which a manifest for each name lists the blobs that make up the model."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sluice.catalog.files import paths_under, read_bytes, read_json
from sluice.catalog.presets import Preset, sampling_value
from sluice.errors import ModelError, unreadable
from sluice.util.fields import Fields

SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
TREES = ("manifests-v2", "manifests")  # Where both have a name, Ollama reads the first.
OWN_HOSTS, OWN_NAMESPACE = ("ollama.com", "registry.ollama.ai"), "library"
LAYER = "application/vnd.ollama.image."
SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")} | {
    "repeat_penalty": "repetition_penalty"
}
PENALTIES = ("presence_penalty", "frequency_penalty")
MAX_SEED = 2**63 - 1
_NO_TEMPLATE = re.compile(
    r"\s*\{\{[-\s]*\.Prompt[-\s]*\}\}\s*"
)  # This stands in where Ollama has code for it.
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


@dataclass(frozen=True)
class OllamaModel:
    shards: list[Path]
    preset: Preset
    license: str
    digest: str  # the manifest's, which `ollama list` shows
    adapters: list[Path]


def stored() -> Iterator[tuple[str, Path]]:
    """Yield each manifest, with its model's name."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    for store in filter(None, (chosen, "~/.ollama/models", *SERVICE_STORES)):
        for tree in TREES:
            for path in paths_under(Path(os.path.expanduser(store), tree).absolute(), 4):  # noqa: PTH111
                if is_manifest(path):
                    yield _name(path), path


def is_manifest(path: Path) -> bool:
    """A manifest is at STORE/manifests/HOST/NAMESPACE/MODEL/TAG."""
    parents = path.absolute().parents
    return len(parents) > 4 and parents[3].name in TREES and os.path.isdir(parents[4] / "blobs")  # noqa: PTH112


def _name(manifest: Path) -> str:
    *place, tag = manifest.absolute().parts[-4:]
    if place[0] in OWN_HOSTS:
        place = place[2:] if place[1] == OWN_NAMESPACE else place[1:]
    return f"{'/'.join(place)}:{tag}"


def read_model(manifest: Path) -> OllamaModel:
    """Refuse a model that is incomplete."""
    name, blobs = _name(manifest), manifest.absolute().parents[4] / "blobs"
    layers = _layers(manifest, blobs)
    if "model" not in layers:
        raise ModelError(f"{name} has no GGUF weights here, as it is a cloud or MLX model; pull a GGUF tag")

    def files(kind: str) -> list[Path]:
        return [_whole_blob(name, blobs, layer) for layer in layers.get(kind, ())]

    def text(*kinds: str) -> str:
        try:
            return "\n".join(path.read_text("utf-8-sig", "replace") for kind in kinds for path in files(kind))
        except OSError as error:
            raise unreadable(Path(error.filename or blobs), error) from error

    parameters = read_json(files("params")[-1]) if "params" in layers else Fields(name, {})
    options, ignored = _options(parameters)
    template = "" if _NO_TEMPLATE.fullmatch(template := text("template")) else template
    preset = Preset(options, ignored, text("system"), _messages(name, text("messages")), template)
    digest = hashlib.sha256(read_bytes(manifest)).hexdigest()
    return OllamaModel(files("model"), preset, text("license"), digest, files("adapter"))


def draft_blobs(manifest: Path) -> list[Path]:
    """Return the files of the model's DRAFT, unchecked, since the model runs without them."""
    return _unchecked_blobs(manifest, "draft")


def projector_blobs(manifest: Path) -> list[Path]:
    return _unchecked_blobs(manifest, "projector")


def _unchecked_blobs(manifest: Path, kind: str) -> list[Path]:
    blobs = manifest.absolute().parents[4] / "blobs"
    return [_blob(blobs, layer) for layer in _layers(manifest, blobs).get(kind, ())]


def _layers(manifest: Path, blobs: Path) -> dict[str, list[Fields]]:
    layers: dict[str, list[Fields]] = {}
    for entry in _gguf_build(read_json(manifest), blobs).array("layers", dict, []):
        layer = Fields(str(manifest), entry)
        layers.setdefault(layer.text("mediaType").removeprefix(LAYER), []).append(layer)
    return layers


def _gguf_build(manifest: Fields, blobs: Path) -> Fields:
    """A manifest may list one build for each of Ollama's runners, of which only some were pulled."""
    builds = [Fields(manifest.source, each) for each in manifest.array("manifests", dict, [])]
    for build in sorted(builds, key=lambda build: build.get("runner") != "llamacpp"):
        if build.text("format", "gguf") == "gguf":
            with suppress(ModelError):
                return build if "layers" in build else read_json(_blob(blobs, build))
    return manifest


def _blob(blobs: Path, layer: Fields) -> Path:
    if not (digest := _DIGEST.fullmatch(layer.text("digest"))):
        raise layer.invalid("digest", "a SHA-256 digest")
    return blobs / f"sha256-{digest[1]}"


def _whole_blob(name: str, blobs: Path, layer: Fields) -> Path:
    path = _blob(blobs, layer)
    try:
        if path.is_file() and path.stat().st_size == layer.get("size"):
            return path
    except OSError as error:
        raise unreadable(path, error) from error
    raise ModelError(f"{name} is incomplete, as {path} is missing or cut short; run `ollama pull {name}`")


def _options(stated: Fields) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters that are generation options here, under our names, and then the others."""
    options: dict[str, Any] = {
        own: sampling_value(stated, key) for key, own in SAMPLING.items() if key in stated
    }
    options |= {key: stated.number(key, above=-math.inf) for key in PENALTIES if key in stated}
    if stated.get("repeat_last_n") == 0 or options.get("repetition_penalty") == 0:
        options["repetition_penalty"] = 1.0
    if (seed := stated.integer("seed", -1, low=-MAX_SEED, high=MAX_SEED)) >= 0:
        options["seed"] = seed
    if (limit := stated.integer("num_predict", -1, low=-MAX_SEED, high=MAX_SEED)) > 0:
        options["max_tokens"] = limit
    if stops := stated.array("stop", str, []):
        options["stop"] = stops
    followed = (*SAMPLING, *PENALTIES, "seed", "num_predict", "stop")
    return options, {key: value for key, value in stated.values.items() if key not in followed}


def _messages(name: str, text: str) -> tuple[dict[str, str], ...]:
    try:
        messages = [Fields(name, each) for each in json.loads(text or "[]") or ()]
        return tuple({"role": each.text("role"), "content": each.text("content", "")} for each in messages)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"the stored messages of {name} are damaged; create or pull it again") from None
