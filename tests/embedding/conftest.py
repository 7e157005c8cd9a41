import functools

import llama_tools
import pytest
from tiny_embedders import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return functools.cache(lambda variant: Tiny(variant, tmp_path_factory.mktemp(variant)))


@pytest.fixture(scope="session")
def converted(tiny, tmp_path_factory):
    """From a variant's name to the file that llama.cpp's converter makes of it."""

    @functools.cache
    def convert(variant, dense=True):
        options = ["--outtype", "f32", *["--sentence-transformers-dense-modules"] * dense]
        return llama_tools.convert(tiny(variant).folder, tmp_path_factory.mktemp("gguf") / "x.gguf", *options)

    return convert
