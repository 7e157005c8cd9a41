import functools

import pytest


@pytest.fixture(scope="session")
def tiny_pair(tmp_path_factory):
    """From a variant's name to its folder and the transformers model that was saved there."""
    import tiny_models

    @functools.cache
    def build(variant):
        folder = tmp_path_factory.mktemp(variant)
        return folder, tiny_models.build(variant, folder)

    return build


@pytest.fixture(scope="session")
def tiny_model(tiny_pair):
    return lambda variant: tiny_pair(variant)[0]
