"""A model with random weights writes only what a schema, regex or grammar allows."""

import json
import re
import shutil

import engines
import jsonschema
import pytest
from engines import assert_follows, finished, in_each_mode, random_tokens
from tiny_models import EOS_ID

import sluice

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "floors": {"type": "integer", "minimum": -3, "maximum": 40},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "owner": {"oneOf": [{"type": "null"}, {"type": "boolean"}]},
    },
    "required": ["name", "floors", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["sea", "café", "<|im_end|>"]}},
}
HOT = {"temperature": 2, "top_k": 0, "top_p": 1, "max_tokens": 600}
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
OPENING = "<|im_start|>assistant\n"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}"
TEMPLATES = {
    "the prompt opens it": f"{TURNS}{OPENING}{SWITCH}<think>\n{{% endif %}}",
    "the model opens it": f"{TURNS}{OPENING}{SWITCH}{{% endif %}}",
}


@in_each_mode
def test_forms_hold_in_a_batch_with_free_answers_and_preemption(load, oracle, mode):
    engine = load(mode, context=704)
    prompts = [random_tokens(60 + count) for count in range(10)]
    forms = {"regex": r"[A-Z]\d{2,40}é/", "grammar": 'root ::= "(" root ")" | "x"'}
    with engines.paused(engine):  # They must all compete for the cache.
        objects = [
            engine.stream(prompt, json_schema=SCHEMA, seed=at, **HOT) for at, prompt in enumerate(prompts)
        ]
        others = [engine.stream(prompts[0], **{name: form}, seed=2, **HOT) for name, form in forms.items()]
        free = engine.stream(prompts[1], max_tokens=30, **engines.GREEDY)
    for answer in map(finished, objects):
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert len({answer.text for answer in objects}) > 5 and engine.status().preemptions > 0
    assert re.fullmatch(forms["regex"], finished(others[0]).text, re.ASCII)
    nested = finished(others[1]).text
    assert nested == "(" * (len(nested) // 2) + "x" + ")" * (len(nested) // 2)
    assert_follows(oracle, prompts[1], finished(free).token_ids)


def test_long_numbers_and_escapes_reach_the_answer_unchanged(load):
    engine = load("cpu")
    assert engine.generate("a", json_schema={"const": 1234567890123456789}) == "1234567890123456789"
    assert engine.generate("a", grammar=r'root ::= "d\u00e9cembre"') == "décembre"


def test_a_filter_narrows_a_form_and_a_finished_form_ends_the_answer(load):
    engine = load("cpu")
    allowed = [*engine.encode("7"), EOS_ID]
    assert engine.generate("a", regex=r"\d{3}", token_filter=lambda _: allowed, ignore_eos=True) == "777"


@in_each_mode
def test_a_grammar_that_fails_in_mid_answer_harms_no_other(load, mode):
    engine = load(mode)
    with engines.paused(engine):
        broken, sound = (engine.stream("a", regex="[a-z]{30}") for _ in range(2))
        broken._request.constraint.matcher.consume_token(engine.encode("7")[0])
    with pytest.raises(sluice.InputError, match="mid-answer"):
        broken.wait()
    assert re.fullmatch("[a-z]{30}", finished(sound).text)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("mode", ["cpu", "cpu-overlapped"])
def test_a_form_starts_where_the_reasoning_ends(tiny_model, tmp_path, template, mode):
    folder = shutil.copytree(tiny_model("llama3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES[template])
    with engines.load(folder, mode) as engine:
        opener = "<think>" if template == "the model opens it" else ""
        script = engine.encode(f"{opener}the gate</think>\n")

        def steer(answer):
            return script[len(answer) : len(answer) + 1] or None

        question = [("user", "Hi")]
        reply = finished(engine.stream_chat(question, regex=r"\d{4}", token_filter=steer)).reply
        assert reply.reasoning == "the gate" and re.fullmatch("[0-9]{4}", reply.content)
        eager = dict.fromkeys(script[:1], 50)
        assert re.fullmatch(
            r"\d{4}", engine.chat(question, regex=r"\d{4}", reasoning=False, logit_bias=eager)
        )


def test_with_tools_and_a_schema_the_answer_may_be_either(load):
    engine = load("cpu")
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    options = {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}
    options |= {"json_schema": {"enum": [12]}, "parallel_tool_calls": False, "temperature": 0}
    digit = engine.encode("1")[0]
    answer, call = (
        finished(engine.stream_chat([("user", "Hi")], logit_bias={digit: bias}, **options)).reply
        for bias in (99, -99)
    )
    assert (answer.content, answer.tool_calls) == ("12", ())
    assert (call.content, [one.name for one in call.tool_calls]) == ("", ["f"])


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": "{}"}, "json_schema"),
        ({"json_schema": {"type": "poem"}}, "poem"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": {"const": "\ud800"}}, "not JSON"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": nested(32)}, "32 deep"),
        ({"regex": "("}, "regex"),
        ({"regex": "a", "grammar": "b"}, "together"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "x" * (1 << 21)}, "at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_in_one_line(load, options, words):
    with pytest.raises(sluice.InputError, match=words) as caught:
        load("cpu").stream("a", **options)
    assert "\n" not in str(caught.value)


def test_a_form_cannot_continue_a_message(load):
    begun = [("user", "Hi"), ("assistant", '{"a":')]
    with pytest.raises(sluice.InputError, match="continue"):
        load("cpu").chat(begun, json_schema={}, template_options={"continue_final_message": True})
