"""A conversation resumes from the prompt cache on disk as if its engine had never stopped."""

import os
import shutil
import signal
import subprocess
import sys

import engines
import pytest
import tiny_models
from drafting import dflash_for, with_mtp
from engines import GREEDY, assert_follows, await_saved, finished, in_each_mode, paused, random_tokens

import sluice
from sluice.cache import disk_prefixes
from sluice.cache.keys import PrefixKey
from sluice.engine import state_identity

PROMPT = random_tokens(330)
KINDS = ["llama3", "mistral", "sliding", "qwen3_5", "deepseek_v3"]


@pytest.fixture
def load(load, tmp_path, monkeypatch):
    """All engines share a folder, and move a prefix in several batches."""
    monkeypatch.setattr(disk_prefixes, "BATCH_BYTES", 100_000)
    return lambda *given, **settings: load(*given, prompt_cache=tmp_path / "cache", **settings)


def ask(engine, prompt, count=5, **options):
    answer = finished(engine.stream(prompt, max_tokens=count, logprobs=0, **GREEDY, **options))
    await_saved(engine)
    return answer


def assert_resumes_exactly(first, second):
    longer = [*PROMPT, *ask(first, PROMPT).token_ids, 7, 8]
    found, expected = (ask(each, longer, 12, keep_prefix=False) for each in (second, first))
    assert found.cached_tokens == expected.cached_tokens > len(PROMPT)
    assert (found.logprobs, found.steps) == (expected.logprobs, expected.steps)
    assert second.status().prefill_tokens == len(longer) - found.cached_tokens


@in_each_mode
@pytest.mark.parametrize(
    ("variant", "kv_quant"), [*((each, "f16") for each in KINDS), ("gemma4", "q8"), ("qwen3_5", "q4")]
)
def test_another_engine_continues_with_the_same_logits(load, mode, variant, kv_quant):
    assert_resumes_exactly(*(load(mode, variant, kv_quant=kv_quant) for _ in range(2)))


@in_each_mode
@pytest.mark.parametrize("kind", ["model", "dflash", "mtp"])
def test_a_draft_resumes_too(tiny_pair, tmp_path, mode, kind):
    model = with_mtp(tiny_pair, "qwen3_5")[0] if kind == "mtp" else tiny_pair("qwen3_5")[0]
    draft = dflash_for(tiny_pair, "qwen3_5")[0] if kind == "dflash" else "mtp" if kind == "mtp" else model
    settings = {"draft": draft, "tree_budget": 3, "prompt_cache": tmp_path}
    with engines.load(model, mode, **settings) as first, engines.load(model, mode, **settings) as second:
        assert_resumes_exactly(first, second)


@engines.on_each_device
@pytest.mark.parametrize("variant", ["llama3", "mistral", "sliding", "qwen3_5"])
def test_other_sizes_of_engine_resume_from_the_part_that_is_shared(load, tiny_pair, device, variant):
    document, oracle = random_tokens(800), tiny_pair(variant)[1]
    ask(load(device, variant), document + random_tokens(30, 1))
    second = load(device, variant, context=900, max_batch=2, threads=1)
    ask(second, document[:150], keep_prefix=variant == "llama3")
    prompt = document + random_tokens(30, 2)
    answer = ask(second, prompt)
    assert answer.cached_tokens == (640 if variant == "qwen3_5" else 768)
    assert_follows(oracle, prompt, answer.token_ids)
    assert ask(load(device, variant, context=256), document[:200]).cached_tokens == 192 * (
        variant == "llama3"
    )


@in_each_mode
@pytest.mark.parametrize("variant", ["llama3", "sliding", "qwen3_5"])
def test_what_memory_has_is_extended_from_disk(load, tiny_pair, mode, variant):
    first, second = load(mode, variant), load(mode, variant)
    prompt = PROMPT[:100]
    for engine in (second, first, first):
        prompt = [*prompt, *ask(engine, prompt).token_ids, *random_tokens(90, len(prompt))]
    answer = ask(second, prompt)
    assert answer.cached_tokens >= len(prompt) - 91
    assert_follows(tiny_pair(variant)[1], prompt, answer.token_ids)


@in_each_mode
@pytest.mark.parametrize("variant", ["llama3", "sliding", "qwen3_5"])
def test_a_crowd_resumes_in_a_cache_that_holds_few(load, tiny_pair, mode, variant):
    """Each conversation is saved before the next one evicts it."""
    prompts = [random_tokens(200 + 20 * seed, seed) for seed in range(5)]
    for turn in range(2):
        engine = load(mode, variant, context=512, max_batch=3, cache_ram=0)
        with paused(engine):
            answers = engine.stream_batch([*prompts, prompts[0]], max_tokens=20, **GREEDY)
        for prompt, answer in zip(prompts, answers, strict=False):
            assert_follows(tiny_pair(variant)[1], prompt, finished(answer).token_ids)
            assert answer.cached_tokens >= turn * (len(prompt) - 64)
            prompt += [*answer.token_ids, 5]
        answers[-1].wait()
        await_saved(engine)


@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_salts_and_the_options_of_the_prefix_cache_hold_on_disk(load, variant):
    first, second = load("cpu", variant), load("cpu", variant)
    ask(first, PROMPT, cache_salt="mine")
    ask(first, PROMPT, cache_salt="secret", keep_prefix=False)
    misses = [
        {},
        {"cache_salt": "yours"},
        {"cache_salt": "secret"},
        {"cache_salt": "mine", "reuse_prefix": False},
    ]
    assert [ask(second, PROMPT, **each).cached_tokens for each in misses] == [0] * 4
    assert ask(second, PROMPT, cache_salt="mine").cached_tokens >= 320


def test_a_digest_covers_just_the_tokens_and_salts_before_its_end():
    key = PrefixKey.of(PROMPT)
    for length in (10, 64, 100):
        assert key.digest(length) == PrefixKey.of(PROMPT[:length], {length: b"salt"}).digest(length)
        assert key.digest(length) != PrefixKey.of(PROMPT, {length - 1: b"salt"}).digest(length)
        assert key.digest(length) != PrefixKey.of([*PROMPT[: length - 1], 511]).digest(length)


@engines.on_each_device
@pytest.mark.parametrize(
    ("variant", "kv_quant"), [("llama3", "q8"), ("sliding", "f16"), ("deepseek_v3", "f16")]
)
def test_a_file_holds_nothing_of_what_its_page_held_before(tiny_model, tmp_path, device, variant, kv_quant):
    ends = []
    for seed in (1, 2):
        folder = tmp_path / str(seed)
        with engines.load(tiny_model(variant), device, kv_quant=kv_quant, prompt_cache=folder) as engine:
            ask(engine, random_tokens(300, seed), keep_prefix=False)
            ask(engine, PROMPT[:100], 1)
        ends.append([file.read_bytes() for file in folder.rglob("100-end-*")])
    assert ends[0] and ends[0] == ends[1]


def cached_after_loading(model, folder, prompt=PROMPT, **settings):
    """Closing follows the answer at once, and so has to finish the writing."""
    with engines.load(model, "cpu", prompt_cache=folder, **settings) as engine:
        return finished(engine.stream(prompt, max_tokens=2, **GREEDY)).cached_tokens


def test_each_setting_that_changes_the_state_has_its_own_entries(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path / "fits"))
    model, text = tiny_model("llama3"), tmp_path / "text.txt"
    text.write_text(tiny_models.CORPUS * 4)
    choices = [
        {},
        {"kv_quant": "q8"},
        {"quant": "q8_0"},
        {"quant": "q8_0", "calib_data": text},
        {"sparsity": 0.3, "calib_data": text},
        {"sparsity": 0.5, "calib_data": text},
        {"draft": model},
        {"draft": model, "draft_quant": "q8_0"},
    ]
    assert [cached_after_loading(model, tmp_path, **each) for each in choices] == [0] * len(choices)
    for same in (choices[3], choices[5], {"draft": "lookup"}, {"compress": model}):
        assert cached_after_loading(model, tmp_path, **same) == 320
    text.write_text(tiny_models.CORPUS * 5)
    assert cached_after_loading(model, tmp_path, **choices[3]) == 0
    monkeypatch.setattr(state_identity, "_code_digest", lambda: b"another release")
    assert cached_after_loading(model, tmp_path) == 0


def test_a_compressed_prompt_resumes_as_the_tokens_that_are_left(tiny_model, tmp_path):
    model, settings = tiny_model("llama3"), {"compress_above": 100, "keep": 0.5}
    cached = [
        cached_after_loading(model, tmp_path, tiny_models.CORPUS * 3, **each)
        for each in ({}, settings | {"compress": model}, settings | {"compress": model})
    ]
    assert cached[1] < cached[2]


def test_weights_changed_under_the_same_name_size_and_date_miss(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("llama3"), tmp_path / "model")
    assert [cached_after_loading(model, tmp_path) for _ in range(2)] == [0, 320]
    before = (weights := model / "model.safetensors").stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_after_loading(model, tmp_path) == 0


def test_a_context_with_other_rope_factors_misses(tmp_path):
    factors = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512, **factors}
    tiny_models.build("llama3", model := tmp_path / "model", rope_parameters=rope)
    cached = [cached_after_loading(model, tmp_path, context=each) for each in (512, 400, 1024, 600)]
    assert cached == [0, 320, 0, 320]


def test_entries_survive_a_killed_process(tiny_model, tmp_path):
    model = tiny_model("qwen3_5")
    program = f"""if True:
        import os, pathlib, signal, time, sluice
        engine = sluice.Engine({str(model)!r}, device="cpu", threads=1, prompt_cache={str(tmp_path)!r})
        engine.generate({PROMPT}, max_tokens=2)
        while not any(pathlib.Path({str(tmp_path)!r}).rglob("329-end-*")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)"""
    assert (
        subprocess.run([sys.executable, "-c", program], check=False, timeout=120).returncode
        == -signal.SIGKILL
    )
    assert cached_after_loading(model, tmp_path) == 329


def test_settings_that_cannot_work_are_refused_before_the_model_is_opened(tmp_path):
    (tmp_path / "file").write_text("mine")
    for settings, message in [
        ({"prompt_cache": tmp_path / "file"}, r"cannot be used \(Not a directory\); give a folder"),
        ({"prompt_cache": "a\0b"}, "cannot be used"),
        ({"prompt_cache": True}, "give the path of a folder"),
        ({"prompt_cache_size": "1G"}, "name one with --prompt-cache"),
        ({"prompt_cache": tmp_path, "prompt_cache_size": 0}, "give a size"),
    ]:
        with pytest.raises(sluice.InputError, match=message):
            sluice.Engine(tmp_path / "absent", **settings)
