import functools
import math
import signal
from contextlib import ExitStack

import pytest
import sanitizer

pytest.register_assert_rewrite("engines", "parity")
if sanitizer.SANITIZED:
    sanitizer.keep_weights_apart()
if sanitizer.SANITIZED_CARD:
    sanitizer.keep_weights_apart_on_the_card()


@pytest.fixture(scope="session", autouse=True)
def untuned():
    """Matmuls get their first guess and trees assumed costs, so that no test depends on a timing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sluice.kernels.cuda.tuning.tuner.SMALL_PARAMETERS", math.inf)
        patch.setattr("sluice.engine.step_costs.MIN_CONTEXT", math.inf)
        yield


@pytest.fixture
def interruptible():
    """SIGINT raises KeyboardInterrupt, even in a background job, which inherits it ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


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


@pytest.fixture
def load(tiny_model):
    """Loads a tiny variant as `engines.load` does. At the end of the test no page or slot may be lost."""
    import engines

    with ExitStack() as cleanup:

        def load(mode, variant="llama3", **settings):
            engine = cleanup.enter_context(engines.load(tiny_model(variant), mode, **settings))
            cleanup.callback(engines.assert_nothing_leaked, engine)
            return engine

        yield load


@pytest.fixture
def oracle(tiny_pair):
    """The transformers twin of the model that `load` loads by default."""
    return tiny_pair("llama3")[1]
