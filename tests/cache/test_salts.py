"""A salt keeps cached prefixes apart."""

import pytest
from engines import GREEDY, assert_follows, finished, in_each_mode, random_tokens

from sluice.errors import InputError

PROMPT = random_tokens(330)
pytestmark = in_each_mode


@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_only_requests_with_the_same_salt_share_a_prefix(load, tiny_pair, mode, variant):
    engine, cached = load(mode, variant, cache_tokens=4096), []
    for salt in ("mine", "yours", None, "mine"):
        answer = finished(engine.stream(PROMPT, max_tokens=3, cache_salt=salt, **GREEDY))
        assert_follows(tiny_pair(variant)[1], PROMPT, answer.token_ids)
        cached.append(answer.cached_tokens)
    assert cached == [0, 0, 0, len(PROMPT) - 1]
    with pytest.raises(InputError, match="cache_salt must be a string"):
        engine.stream(PROMPT, cache_salt=5)
