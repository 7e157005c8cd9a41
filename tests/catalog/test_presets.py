"""Ollama's stored parameters, system prompt, messages and template, in an engine."""

import engines
import llama_tools
import pytest
from templates import table_of

from sluice.catalog import describe
from sluice.engine.intake import intake_of
from sluice.text.template.sandbox import compile_template
from sluice.text.template.sources import assumed_template
from sluice.text.tokenizer.gguf_vocabulary import vocabulary_from_gguf

EXAMPLES = [{"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"}]
ASK = [("user", "Hello")]


def test_parameters_take_our_names_and_the_others_are_set_apart(stores, gguf):
    followed = {"temperature": 0.25, "top_k": 7, "presence_penalty": 1.5, "seed": 3, "stop": ["User:"]}
    ignored = {"num_ctx": 4096, "num_gpu": 99, "mirostat": 2}
    weights = gguf(general__sampling__temp=0.9, general__sampling__min_p=0.5)
    params = followed | ignored | {"repeat_penalty": 1.1, "num_predict": 9}
    found = describe(stores.ollama("a/latest", weights, params=params))
    assert found.options == followed | {"repetition_penalty": 1.1, "max_tokens": 9, "min_p": 0.5}
    assert found.ignored == ignored
    off = {"seed": -1, "num_predict": -1, "repeat_penalty": 1.3, "repeat_last_n": 0}
    assert describe(stores.ollama("b/latest", gguf(), params=off)).options == {"repetition_penalty": 1}


def test_the_stored_prompt_and_sampling_are_defaults(stores, gguf, tmp_path):
    (tmp_path / "bare.gguf").write_bytes(gguf())
    params = {"temperature": 0, "repeat_penalty": 1.5, "num_ctx": 8}
    stores.ollama("pirate/latest", gguf(), system="Say arr.", messages=EXAMPLES, params=params)
    with engines.load("pirate", "cpu") as engine, engines.load(tmp_path / "bare.gguf", "cpu") as bare:
        spelled = [("system", "Say arr."), *EXAMPLES, *ASK]
        assert engine.encode_chat(ASK) == bare.encode_chat(spelled)
        own = ("system", "Be brief.")
        assert engine.encode_chat([own, *ASK]) == bare.encode_chat([own, *EXAMPLES, *ASK])
        greedy = bare.chat(spelled, temperature=0, repetition_penalty=1.5, max_tokens=16)
        assert (
            engine.chat(ASK, max_tokens=16)
            == greedy
            != engine.chat(ASK, max_tokens=16, temperature=9, seed=1)
        )
        assert engine.context == bare.context


def test_a_stop_string_that_is_a_control_token_ends_the_answer(stores, gguf):
    stores.ollama("a/latest", gguf(), params={"stop": ["<|im_start|>"]})
    with engines.load("a", "cpu") as engine:
        [start] = engine.encode("<|im_start|>", special=False)
        answer = engine.stream_chat(ASK, logit_bias={start: 100}, max_tokens=4)
        assert not "".join(answer) and answer.finish_reason == "stop"


@pytest.mark.parametrize("has_jinja", [True, False])
def test_the_go_template_serves_weights_that_have_no_jinja(stores, gguf, has_jinja):
    template = "{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ end }}[assistant]"
    weights = gguf() if has_jinja else gguf(tokenizer__chat_template=None)
    manifest = stores.ollama("a/latest", weights, template=template, system="Hi")
    with engines.load("a", "cpu") as engine:
        is_go = engine.encode_chat(ASK) == engine.encode("[system]Hi[user]Hello[assistant]")
    assert is_go == (describe(manifest).template == template) != has_jinja


def test_ollamas_placeholder_is_no_template(stores, gguf):
    stores.ollama("a/latest", gguf(tokenizer__chat_template=None), template="{{ .Prompt }}")
    with engines.load("a", "cpu") as engine, pytest.warns(RuntimeWarning, match="assumes ChatML"):
        assert "<|im_start|>user\nHello" in engine.decode(engine.encode_chat(ASK))


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
@pytest.mark.parametrize("thinks", [True, False])
def test_gemma_4s_assumed_turns_are_those_of_its_own_template(system, thinks):
    vocabulary = vocabulary_from_gguf(table_of(["<|turn>", "<turn|>"]))
    own = (llama_tools.source() / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    variables = {
        "messages": [*system, *EXAMPLES, EXAMPLES[0]],
        "bos_token": "<bos>",
        "enable_thinking": thinks,
    }
    assumed, expected = (
        compile_template(source, "")(variables | {"add_generation_prompt": True})
        for source in (assumed_template(vocabulary, frozenset([257]))[1], own)
    )
    assert assumed == expected.removesuffix("<|channel>thought\n<channel|>")  # The small models lack that.


def test_stored_stop_strings_limit_and_seed_are_defaults(stores, gguf):
    stores.ollama("a/latest", gguf(), params={"stop": ["aaa"], "num_predict": 5, "seed": 4, "temperature": 2})
    with engines.load("a", "cpu") as engine:
        only_a = {"logit_bias": {engine.encode("a", special=False)[0]: 100}}
        assert engine.chat(ASK, **only_a) == ""
        assert engine.chat(ASK, stop=[], **only_a) == "a" * 5
        assert engine.chat(ASK, stop=["b"], max_tokens=7, **only_a) == "a" * 7
        assert engine.chat(ASK) == engine.chat(ASK, seed=4) != engine.chat(ASK, seed=5)
        assert intake_of(engine).longest_answer() == 5
