"""Lays models out as the Hugging Face cache, Ollama and LM Studio do, in a home folder of the test's."""

import hashlib
import json
import os

import pytest
from huggingface_hub import constants

from sluice.catalog import ollama

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"

needs_links = pytest.mark.skipif(constants.HF_HUB_DISABLE_SYMLINKS, reason="needs symbolic links")


class Stores:
    def __init__(self, folder, monkeypatch):
        self.home, self.cache = folder / "home", folder / "cache"
        self.ollama_store, self.lmstudio_store = self.home / ".ollama/models", self.home / ".lmstudio/models"
        self.home.mkdir()
        for name in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(name, str(self.home))
        monkeypatch.setenv("HF_HUB_CACHE", str(self.cache))
        monkeypatch.setenv("SLUICE_CACHE", str(folder / "sluice"))
        monkeypatch.delenv("OLLAMA_MODELS", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(ollama, "SERVICE_STORES", ())

    def hub(self, repo, files, commit="a" * 40, revision="main"):
        root = self.cache / f"models--{repo.replace('/', '--')}"
        write(root / "refs" / revision, commit.encode())
        for name, data in files.items():
            blob = write(root / "blobs" / hashlib.sha256(data).hexdigest(), data)
            (link := root / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
            if constants.HF_HUB_DISABLE_SYMLINKS:
                blob.replace(link)
            else:
                link.symlink_to(os.path.relpath(blob, link.parent))
        return root / "snapshots" / commit

    def lmstudio(self, repo, files, store=None):
        for name, data in files.items():
            write((store or self.lmstudio_store) / repo / name, data)
        return (store or self.lmstudio_store) / repo

    def ollama(self, place, *shards, store=None, tree="manifests", **layers):
        """`place` is HOST/NAMESPACE/MODEL/TAG, or only its last two parts for Ollama's library."""
        store = store or self.ollama_store
        place = place if place.count("/") == 3 else f"registry.ollama.ai/library/{place}"
        return write(store / tree / place, manifest(store, *shards, **layers))

    def contents(self):
        paths = (path for folder in (self.home, self.cache) for path in folder.rglob("*") if path.is_file())
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def blob(store, media_type, content):
    data = (
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )
    digest = hashlib.sha256(data).hexdigest()
    write(store / "blobs" / f"sha256-{digest}", data)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, *shards, **layers):
    kinds = [*(("model", shard) for shard in shards), *layers.items()]
    config = blob(store, "application/vnd.docker.container.image.v1+json", {"model_format": "gguf"})
    listed = [blob(store, f"application/vnd.ollama.image.{kind}", content) for kind, content in kinds]
    return json.dumps(
        {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": listed}
    ).encode()
