"""The `suffix` option, and how an editor's prompts resume from each other."""

import engines
import pytest
from engines import GREEDY, assert_follows, finished, on_each_device
from hub_models import fetch_or_skip
from infill_models import MIDDLE, PREFIX, SEPARATOR, SUFFIX, with_markers
from tiny_models import CORPUS

import sluice
from sluice.engine.intake import intake_of
from sluice.text.infill import Gap, Snippet


@on_each_device
def test_a_suffix_makes_the_models_prompt_and_its_tokens_end_the_answer(tiny_pair, tmp_path, device):
    folder, oracle = tiny_pair("llama3")
    with engines.load(with_markers(folder, tmp_path), device) as engine:
        answer = finished(engine.stream("the gate", suffix=" is open", max_tokens=6, **GREEDY))
        prompt = [PREFIX, *engine.encode("the gate"), SUFFIX, *engine.encode(" is open"), MIDDLE]
        assert answer.prompt_tokens == len(prompt)
        assert_follows(oracle, prompt, answer.token_ids)
        ended = finished(engine.stream("", suffix="", logit_bias={SEPARATOR: 99}))
        assert (ended.finish_reason, ended.token_ids) == ("stop", [])
        for prompt, options, words in [
            ([1], {}, "takes text"),
            ("a", {"suffix": 3}, "takes text"),
            ("a", {"raw": False}, "suffix"),
            ("a", {"compress": True}, "cannot be compressed"),
            ("a", {"suffix": CORPUS * 999}, "too many for a context"),
        ]:
            with pytest.raises(sluice.InputError, match=words):
                engine.generate(prompt, **{"suffix": "b"} | options)


def test_a_model_without_such_tokens_refuses_a_suffix(load):
    with pytest.raises(sluice.InputError, match="has no fill-in-the-middle tokens"):
        load("cpu").generate("a", suffix="")


@on_each_device
@pytest.mark.parametrize("variant", ["llama3", "sliding", "qwen3_5"])
def test_the_next_keystroke_resumes_from_the_cache(tiny_pair, tmp_path, device, variant):
    folder, oracle = tiny_pair(variant)
    snippets, options = [Snippet("a.txt", CORPUS)], {"max_tokens": 3, **GREEDY}
    with engines.load(with_markers(folder, tmp_path), device) as engine:

        def computed(*gap):
            prompt = intake_of(engine).prepare_infill(Gap(*gap, snippets), options)
            answer = finished(intake_of(engine).start([prompt], options)[0])
            assert_follows(oracle, prompt.encoded().tokens, answer.token_ids)
            return answer.prompt_tokens - answer.cached_tokens

        prefix, suffix, slack = CORPUS[:400] + "\n", CORPUS[400:], 64 * (variant == "sliding")
        before, after = len(engine.encode(prefix)), len(engine.encode(suffix))
        assert computed("", "", "") > 200
        assert computed(prefix, suffix, "w") <= before + after + 16 + slack
        for line, typed in [("", "wa"), ("", "wat"), ("", ""), ("water\n", ""), ("water\n", "r")]:
            assert computed(prefix + line, suffix, typed) <= after + 9 + slack

        for typed in ("the wa", "the wat", "the w"):
            answer = finished(engine.stream(prefix + typed, suffix="\n", **options))
        assert answer.prompt_tokens - answer.cached_tokens <= 9 + slack


def test_granite_fills_in_a_function():
    with sluice.Engine(fetch_or_skip("ibm-granite/granite-4.0-350m"), device="cpu", context=256) as engine:
        prefix, suffix = "def area(width, height):\n    result =", "\n    return result\n"
        answer = finished(engine.stream(prefix, suffix=suffix, temperature=0, max_tokens=30))
        assert (answer.text.splitlines()[0], answer.finish_reason) == (" width * height", "stop")
