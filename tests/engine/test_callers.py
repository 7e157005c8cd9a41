"""Callers that misbehave or bring too much get an error, and the engine goes on for the others."""

import os
import shutil
import subprocess
import sys

import pytest
from engines import GREEDY, assert_follows, finished, in_each_mode, paused, random_tokens
from squeezing import squeezed

import sluice
from sluice.text.template.template import Template
from sluice.text.tokenizer.turn_cache import TurnCache

PROMPT = random_tokens(20)


@in_each_mode
@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_a_notify_callback_that_raises_ends_only_its_own_answer(load, oracle, caplog, mode, error):
    engine = load(mode)
    with paused(engine):
        early, late, other = (engine.stream(PROMPT, max_tokens=12, **GREEDY) for _ in range(3))

        def fail_if(condition):
            if condition:
                raise error("mine")

        early.notify(lambda: fail_if(len(early.token_ids) == 3))
        late.notify(lambda: fail_if(late.finish_reason))
    with pytest.raises(error, match="mine"):
        early.wait()
    assert_follows(oracle, PROMPT, finished(other).token_ids)
    assert len(finished(late).token_ids) == 12 and "notify callback failed" in caplog.text
    assert engine.failure is None


def test_a_notify_callback_cannot_wait_for_the_engine(load):
    engine = load("cpu")
    for wait in (lambda _: engine.generate(PROMPT), lambda _: engine.logits(PROMPT), list):
        with paused(engine):
            answer = engine.stream(PROMPT, max_tokens=12, **GREEDY)
            answer.notify(lambda wait=wait, answer=answer: answer.token_ids and wait(answer))
        with pytest.raises(sluice.InputError, match="cannot wait"):
            answer.wait()


FORKING = """
import os, sys, sluice

pipe = os.pipe()[0]
engine = sluice.Engine(sys.argv[1], device="cpu", threads=2)
answer = engine.stream("a", max_tokens=900, ignore_eos=True, token_filter=lambda _: os.read(pipe, 1) and None)
if not (child := os.fork()):
    starts = (lambda: engine.generate("a"), lambda: engine.logits("a"))
    for use in (*starts, engine.status, answer.wait, answer.poll):
        try:
            use()
        except sluice.InputError as error:
            print(error, flush=True)
    engine.close()
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(engine.generate("a", regex="b{3}")))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_engine_raises_in_a_forked_child_and_goes_on_in_the_parent(tiny_model):
    command = [sys.executable, "-c", FORKING, tiny_model("llama3")]
    *errors, last = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout.splitlines()
    assert last == "7 3" and len(errors) == 5 and all("fork" in error for error in errors)


def test_reloading_mends_an_engine_whose_file_was_touched(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5_moe"), tmp_path / "model")
    with squeezed(folder, "cpu", ram=0.1, audit=False) as engine:
        expected = engine.generate(PROMPT, max_tokens=6, **GREEDY)
        os.utime(folder / "model.safetensors", (1, 1))
        with pytest.raises(sluice.ModelError, match="has changed"):
            engine.generate(random_tokens(150), max_tokens=6)
        folder.rename(tmp_path / "away")
        with pytest.raises(sluice.ModelError):
            engine.reload()
        assert engine.failure is not None and engine.context
        (tmp_path / "away").rename(folder)
        engine.reload()
        assert engine.failure is None and engine.generate(PROMPT, max_tokens=6, **GREEDY) == expected


@pytest.mark.parametrize(
    "text", ["The river runs. " * 400_000, "水" * 2_000_000, " " * 300_000 + "a b " * 9000], ids=len
)
def test_a_huge_prompt_is_refused_without_rendering_or_tokenizing_it(load, monkeypatch, text):
    engine = load("cpu")
    monkeypatch.delattr(TurnCache, "encode")
    monkeypatch.delattr(Template, "render")
    for use in (engine.generate, engine.logits, lambda text: engine.chat([("user", text)])):
        with pytest.raises(sluice.ContextError, match=r"about \d+ tokens, too many for a context of 1024"):
            use(text)
    assert engine.max_prompt_characters < len(text)


def test_a_reload_does_not_count_the_growth_of_the_process_twice(tiny_model, monkeypatch):
    resident = 300 << 20
    for module in ("planner.sharing", "planner.budget"):
        monkeypatch.setattr(f"sluice.{module}.resident_ram", lambda: resident)
    with sluice.Engine(tiny_model("llama3"), device="cpu") as engine:
        before = engine._loaded.plan.parts["runtime"]
        resident += 150 << 20
        engine.reload()
        assert engine._loaded.plan.parts["runtime"] == before
