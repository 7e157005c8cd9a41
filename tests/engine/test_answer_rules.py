"""Minimum lengths, stop tokens, reasoning budgets, and the check of a finished answer."""

import json

import engines
import pytest
from engines import GREEDY, assert_follows, finished, in_each_mode, random_tokens
from tiny_models import EOS_ID

import sluice
from sluice.server.jobs import Job

PROMPT, QUESTION = random_tokens(20) * 2, [("user", "Hi")]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
SWITCH = "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}"
with_and_without_trees = pytest.mark.parametrize("settings", [{}, {"draft": "lookup", "tree_budget": 3}])


def saying(engine, text):
    script = [*engine.encode(text), EOS_ID]
    return lambda answer: script[len(answer) : len(answer) + 1]


@pytest.fixture
def reasoner(tiny_model, tmp_path):
    """It is given its template as a file, the way that `--chat-template` does."""

    def load(mode, opens=True, **settings):
        template = tmp_path / "chat.jinja"
        template.write_text(TURNS + SWITCH + "<think>\n" * opens + "{% endif %}")
        return engines.load(tiny_model("llama3"), mode, chat_template=template, **settings)

    return load


@in_each_mode
@with_and_without_trees
def test_no_stop_token_comes_before_the_minimum(load, oracle, mode, settings):
    def without_stops(tokens, scores):
        scores[[EOS_ID, 9]] = -1e9
        return scores

    engine, eager = load(mode, **settings), {"logit_bias": {EOS_ID: 100, 9: 200}, "stop_token_ids": [9]}
    answer = finished(engine.stream(PROMPT, min_tokens=17, temperature=0, **eager))
    assert (len(answer.token_ids), answer.finish_reason) == (17, "stop")
    assert_follows(oracle, PROMPT, answer.token_ids, without_stops)
    assert engine.generate(PROMPT, regex="ab", min_tokens=9) == "ab"


@in_each_mode
@with_and_without_trees
def test_stop_token_ids_end_an_answer_even_past_the_models_own(load, mode, settings):
    engine = load(mode, **settings)
    tokens = finished(engine.stream(PROMPT, max_tokens=12, **GREEDY)).token_ids
    answer = finished(engine.stream(PROMPT, stop_token_ids=[tokens[8]], max_tokens=12, **GREEDY))
    assert (answer.token_ids, answer.finish_reason) == (tokens[: tokens.index(tokens[8])], "stop")


@in_each_mode
@with_and_without_trees
def test_a_budget_closes_the_reasoning(reasoner, mode, settings):
    with reasoner(mode, **settings) as engine:
        (a,), closing = engine.encode("a"), engine.encode("\n</think>")
        for budget in (0, 5, 150):
            options = {"reasoning_budget": budget, "max_tokens": budget + len(closing) + 3}
            answer = finished(engine.stream_chat(QUESTION, logit_bias={a: 100}, **options))
            assert answer.token_ids == [a] * budget + closing + [a] * 3
            assert (answer.reply.reasoning, answer.reply.content) == ("a" * budget, "aaa")
        bound = engine.stream_chat(QUESTION, logit_bias={a: 100}, reasoning_budget=2, regex="b{3}")
        assert (finished(bound).reply.reasoning, bound.reply.content) == ("aa", "bbb")


def test_a_budget_counts_from_the_opener_and_leaves_other_answers_alone(reasoner):
    with reasoner("cpu", opens=False) as engine:
        opener, (a,) = engine.encode("\n<think>"), engine.encode("a")
        options = {"reasoning_budget": 3, "logit_bias": {a: 100}, "max_tokens": 30}
        answer = engine.stream_chat(
            QUESTION, token_filter=lambda ids: opener[len(ids) :][:1] or None, **options
        )
        assert finished(answer).reply.reasoning == "aaa" and answer.reply.content
        assert engine.chat(QUESTION, **options) == "a" * 30


def test_stop_strings_end_the_answer_and_not_the_reasoning(reasoner):
    with reasoner("cpu") as engine:
        steer = saying(engine, "one\ntwo</think>\n\nthree\nfour")
        answer = finished(engine.stream_chat(QUESTION, stop="\n", token_filter=steer))
        assert (answer.reply.reasoning, answer.reply.content, answer.stop_string) == (
            "one\ntwo",
            "three",
            "\n",
        )


def test_a_control_token_can_be_a_stop_string(load):
    engine = load("cpu")
    answer = finished(
        engine.stream(PROMPT, stop="<|im_start|>", token_filter=saying(engine, "a<|im_start|>b"))
    )
    assert (answer.text, answer.stop_string, answer.finish_reason) == ("a", "<|im_start|>", "stop")


def test_an_answer_that_breaks_its_schema_ends_in_an_error(load):
    engine, schema = load("cpu"), {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    assert json.loads(engine.generate("a", json_schema=schema, token_filter=saying(engine, "[1,2]"))) == [
        1,
        2,
    ]
    for text, options in (("[1,1]", {}), ("[1,2]", {"stop": "2"})):
        answer = engine.stream("a", json_schema=schema, token_filter=saying(engine, text), **options)
        with pytest.raises(sluice.SluiceError, match="the answer") as raised:
            answer.wait()
        end = answer.poll()[-1]
        assert (answer.finish_reason, end.finish_reason, end.error) == (
            "cancelled",
            "cancelled",
            raised.value,
        )
    assert finished(engine.stream("a", json_schema=schema, max_tokens=1)).finish_reason == "length"


def test_the_choices_of_a_prompt_share_one_compiled_grammar(load):
    engine = load("cpu")
    compiler, compiled = engine._loaded.grammars(), []
    compile_forms = compiler._compile
    compiler._compile = lambda forms: compiled.append(forms) or compile_forms(forms)
    job = Job({"regex": "x{3}"}, prompts=["a", "b"], n=4)
    assert [finished(answer).text for answer in job.start(engine, job.prepare(engine))] == ["xxx"] * 8
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": -1},
        {"min_tokens": 9, "max_tokens": 8},
        {"reasoning_budget": "low"},
        {"stop_token_ids": range(33)},
    ],
)
def test_a_bad_rule_is_named(load, options):
    with pytest.raises(sluice.InputError, match=next(iter(options))):
        load("cpu").generate("a", **options)
