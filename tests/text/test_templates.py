"""Where templates come from, the levels of effort that they know, and the text that reaches them."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import tiny_models
from templates import SMALL, calling, chat_of, from_llama_cpp, published, tool

from sluice.catalog.templates import GGUF_KEY, named_templates
from sluice.checkpoint import open_checkpoint
from sluice.errors import InputError, SluiceError
from sluice.text import load_text
from sluice.text.template.capabilities import EFFORTS
from sluice.util.fields import Fields

ASK = [{"role": "user", "content": "Go."}]
PLAIN = "{% for turn in messages %}plain {{ turn.content }}{% endfor %}"


def text_of(source, messages=ASK, **options):
    tokenizer, template = chat_of(source)
    return tokenizer.decode(template.prepare(messages, options).tokens)


def loaded_text(model, template_file=None, **options):
    with closing(open_checkpoint(model)) as checkpoint:
        tokenizer, template = load_text(checkpoint, template_file)
    return tokenizer.decode(template.prepare(ASK, options).tokens)


@pytest.mark.parametrize(
    ("source", "printed"),
    [
        ("{{ reasoning_strength }}", "low low low medium high high high"),
        (
            "{% if thinking %}"
            "{{ raise_exception('no') if reasoning_effort not in ('low', 'medium', 'xhigh') }}"
            "{{ reasoning_effort }}{% else %}off{% endif %}",
            "off low low medium xhigh xhigh xhigh",
        ),
        ("{{ 'most' if reasoning_effort == 'max' else 'usual' }}", "usual usual usual usual usual most most"),
        ("{{ 'less' if low_effort else 'full' }}", "less less less full full full full"),
        ("{{ enable_thinking }}", "False True True True True True True"),
    ],
    ids=["any word", "listed", "one marked", "flag", "no levels"],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_knows(source, printed):
    assert [text_of(source, reasoning_effort=effort) for effort in EFFORTS] == printed.split()


@pytest.mark.parametrize("source", published("qwen3.8"))
def test_qwen38_gets_its_own_levels(source):
    assert "effort is set to low" in text_of(source, reasoning_effort="minimal")
    assert "effort is set to xhigh" in text_of(source, reasoning_effort="high")
    assert text_of(source, reasoning_effort="none") == text_of(source, reasoning=False)


@pytest.mark.parametrize("source", published())
def test_no_published_template_refuses_an_effort(source):
    template = chat_of(source)[1]
    assert all("Go." in template.prepare(ASK, {"reasoning_effort": effort}).text for effort in EFFORTS)


def test_template_options_come_before_an_effort():
    options = {"reasoning_effort": "own", "enable_thinking": False}
    source = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert text_of(source, reasoning_effort="High", template_options=options) == "own False"
    with pytest.raises(InputError, match="reasoning_effort is 'much'; give one of none, minimal"):
        text_of(source, reasoning_effort="much")


@pytest.mark.parametrize("place", ["settings", "files"])
def test_a_folders_template_for_tools_serves_requests_with_tools(tiny_model, tmp_path, place):
    shutil.copytree(tiny_model("llama"), tmp_path, dirs_exist_ok=True)
    if place == "files":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(SMALL["xml"])
        (tmp_path / "chat_template.jinja").write_text(PLAIN)
    else:
        path = tmp_path / "tokenizer_config.json"
        listed = [{"name": "tool_use", "template": SMALL["xml"]}, {"name": "default", "template": PLAIN}]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": listed}))
    assert loaded_text(tmp_path) == "plain Go."
    assert loaded_text(tmp_path, tools=[tool("now")]) == text_of(SMALL["xml"], tools=[tool("now")])


def test_a_ggufs_named_templates_are_found_where_the_gguf_package_writes_them():
    writer = pytest.importorskip("gguf").GGUFWriter(None, "llama")
    named = {"default": PLAIN, "tool_use": SMALL["xml"]}
    writer.add_chat_template([{"name": name, "template": text} for name, text in named.items()])
    assert (
        named_templates(Fields("tiny", {key: each.value for key, each in writer.kv_data[0].items()})) == named
    )


def test_a_template_file_replaces_the_models_own(tiny_model, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_bytes(tiny_models.CHATML.replace("{% for", "own\r\n{% for", 1).encode("utf-8-sig"))
    assert loaded_text(tiny_model("llama"), str(path)) == "own\n" + loaded_text(tiny_model("llama"))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "cannot read"),
        ("", "is not a chat template"),
        ("{{ range .Messages }}{{ .Content }}{{ end }}", "is not a chat template"),
        ("{% for turn in messages %}", "is not valid"),
        ("{% for turn in messages %}{{ turn.absent.text }}{% endfor %}", "fails on"),
    ],
)
def test_a_broken_template_file_fails_at_load(tiny_model, tmp_path, text, problem):
    path = tmp_path / "own.jinja"
    if text is not None:
        path.write_text(text)
    with closing(open_checkpoint(tiny_model("llama"))) as checkpoint, pytest.raises(SluiceError) as caught:
        load_text(checkpoint, str(path))
    assert problem in str(caught.value) and "own.jinja" in str(caught.value)


def test_text_parts_do_not_run_together():
    parts = [{"type": "text", "text": text} for text in ("Add 12", "34")]
    assert text_of(PLAIN, [{"role": "user", "content": parts}]) == "plain Add 12\n34"


@pytest.mark.parametrize("syntax", SMALL)
def test_half_an_emoji_becomes_a_replacement_character(syntax):
    def text(word):
        answer = calling(("note", {word: [word]}), content=word) | {"reasoning_content": word}
        messages = [{"role": "user", "content": word}, answer, {"role": "tool", "content": word}]
        tools = [tool("note", **{word: {"title": word}})]
        printed = text_of(SMALL[syntax] + "{{ x }}", messages, tools=tools, template_options={"x": word})
        return printed.replace("\\ud83d", "\\ufffd")  # where a template prints the arguments' source

    assert text("cut \ud83d") == text("cut \ufffd")


def test_what_a_template_changes_is_its_own_copy():
    template = chat_of("{{ messages.pop().content }}{{ extra.append(1) or extra }}")[1]
    options = {"template_options": {"extra": []}}
    assert [template.prepare(ASK, options).text for _ in range(2)] == ["Go.[1]"] * 2
    assert ASK and options == {"template_options": {"extra": []}}


def test_the_generic_syntax_is_announced_once():
    template = chat_of(PLAIN + "{# a template that has not warned yet #}")[1]
    with pytest.warns(RuntimeWarning, match="no known syntax of tool calls.*--chat-template") as caught:
        for options in ({}, {"tools": [tool("now")]}, {"tools": [tool("then")]}):
            template.prepare(ASK, options)
    assert len(caught) == 1


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_phi_4_minis_tools_go_into_the_system_message(system):
    history = [*system, *ASK, calling(("now", {})), {"role": "tool", "content": "Noon"}]
    opening = system[0]["content"] if system else "You are a helpful assistant with some tools."
    assert text_of(SMALL["closed list"], history, tools=[tool("now")]).split("<|im_end|><|im_start|>") == [
        f"<|im_start|>system\n{opening}<|tool|>{json.dumps([tool('now')['function']])}<|/tool|>",
        "user\nGo.",
        'assistant\n<|tool_call|>[{"name": "now", "arguments": {}}]<|/tool_call|>',
        "tool_responsec0\nNoon",
        "assistant\n",
    ]


def test_tools_that_a_template_fails_on_are_described_instead():
    listed = tool("read", paths={"type": "array", "items": {"type": "string"}})
    template = chat_of(from_llama_cpp("hermes-3") + "{# a template that has not warned yet #}")[1]
    with pytest.warns(RuntimeWarning, match="fails on the schemas of some tools"):
        assert json.dumps(listed["function"]) in template.prepare(ASK, {"tools": [listed]}).text


@pytest.mark.parametrize("ends_turns", [True, False])
def test_a_gguf_without_a_template_gets_chatml_if_it_ends_its_turns_so(tiny_pair, tmp_path, ends_turns):
    path = tiny_models.write_gguf(tiny_pair("llama")[1], tmp_path / "blob")
    with closing(open_checkpoint(path)) as checkpoint:
        values = {key: value for key, value in checkpoint.text.values.items() if key != GGUF_KEY}
        stops = checkpoint.stop_ids if ends_turns else frozenset()
        tokenizer, template = load_text(replace(checkpoint, text=Fields("blob", values), stop_ids=stops))
    if not ends_turns:
        with pytest.raises(InputError, match="no Jinja chat template; give one with --chat-template"):
            template.prepare(ASK, {})
        return
    results = [{"role": "tool", "content": content} for content in ("Noon", "Night")]
    history = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        calling(("now", {}), ("now", {"a": 1})),
        *results,
    ]
    with pytest.warns(RuntimeWarning, match="assumes ChatML"):
        text = tokenizer.decode(template.prepare(history, {}).tokens)
    assert text == text_of(from_llama_cpp("qwen2.5"), history)
