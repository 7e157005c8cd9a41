import functools

import pytest
import tiny_adapters


@pytest.fixture(scope="session")
def adapter(tiny_pair, tmp_path_factory):
    """From a variant and a seed to an adapter's folder and the model that peft has applied it to."""

    @functools.cache
    def build(variant="llama3", seed=0):
        folder = tmp_path_factory.mktemp("adapter") / f"tuned{seed}"
        return folder, tiny_adapters.build(tiny_pair(variant)[1], folder, seed, r=4 + 6 * seed)

    return build
