import functools

import mock_hub
import pytest
import tiny_models
from draft_files import edited
from model_stores import Stores


@pytest.fixture
def stores(tmp_path, monkeypatch):
    return Stores(tmp_path, monkeypatch)


@pytest.fixture
def hub(stores, monkeypatch):
    with mock_hub.serving(monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def gguf(tiny_pair, tmp_path_factory):
    """Return the bytes of a tiny Llama, given its type and any changed keys with `__` for their dots."""

    @functools.cache
    def build(kind="Q8_0", **keys):
        edit = edited({key.replace("__", "."): value for key, value in keys.items()})
        path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
        return tiny_models.write_gguf(tiny_pair("llama3")[1], path, kind, edit=edit).read_bytes()

    return build


@pytest.fixture(scope="session")
def shards(tiny_pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    tiny_models.write_gguf(tiny_pair("llama3")[1], folder / "tiny-Q5_0.gguf", "Q5_0", shard_tensors=8)
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@pytest.fixture(scope="session")
def safetensors(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model("llama3").iterdir()}
