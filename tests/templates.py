"""Chat templates: the published ones, where a shared/templates folder holds them, and small ones of ours."""

import json
from pathlib import Path

import pytest
import tokenizers

from sluice.text import ChatTemplate, Tokenizer
from sluice.text.vocabulary import Vocabulary

ROOT = Path(__file__).parents[1]


def published(pattern="*"):
    """A parameter with the text of each template whose name matches, or one that skips."""
    paths = [
        path for folder in (ROOT, ROOT.parent) for path in folder.glob(f"shared/templates/{pattern}.jinja")
    ]
    absent = pytest.param(None, marks=pytest.mark.skip(reason="there is no shared/templates folder"))
    return [pytest.param(path.read_text(encoding="utf-8"), id=path.stem) for path in sorted(paths)] or [
        absent
    ]


def _turns(call="", opening="", closing="", *, tools=True, first="", last=""):
    """ChatML, in which each call is `call`, an expression of its function `f`."""
    listing = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}" + first + "<|im_end|>{% endif %}"
    calls = (
        f"{{% if turn.tool_calls %}}{opening}{{% for call in turn.tool_calls %}}{{% set f = call.function %}}"
        f"{call}{{% endfor %}}{closing}{{% endif %}}"
    )
    return (
        (listing if tools else "")
        + "{% for turn in messages %}<|im_start|>{{ turn.role }}{{ turn.tool_call_id }}\n{{ turn.content }}"
        + (calls if call else "")
        + "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + last
        + "{% endif %}"
    )


def _deepseek(call):
    return _turns(
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        tools=False,
    )


SMALL = {
    "json": _turns(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        last="{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "xml": _turns(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>",
        last="<think>\n",
    ),
    "bare": _turns(
        "{{ raise_exception('one call') if loop.length > 1 }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "list": _turns(first="Answer with <|tool_call|> and a list."),
    "separated": _deepseek("{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"),
    "fenced": _deepseek("{{ 'function<｜tool▁sep｜>' + f.name + '\n```json\n' + f.arguments }}\n```"),
    "numbered": _turns(
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
        "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "generic": _turns(tools=False),
}
EVERY = [*(pytest.param(source, id=name) for name, source in SMALL.items()), *published()]

CONTROLS = (
    *("<|im_end|>", "<|im_start|>", "<|tool_call|>", "<|python_tag|>", "<｜tool▁sep｜>"),
    *(f"<｜tool▁{kind}▁{edge}｜>" for kind in ("call", "calls") for edge in ("begin", "end")),
    *(f"<|tool_{kind}_{edge}|>" for kind in ("call", "calls_section") for edge in ("begin", "end")),
    "<|tool_call_argument_begin|>",
)
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
SIZE = 256 + len(CONTROLS) + len(MARKUP)


def chat_of(source):
    """A tokenizer of single bytes and every syntax's tags, and the template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(CONTROLS))
    backend.add_tokens(list(MARKUP))
    roles = {"bos_token": "", "eos_token": CONTROLS[0]}
    tokenizer = Tokenizer(Vocabulary(backend, (), roles, source), SIZE, frozenset())
    return tokenizer, ChatTemplate("small", source, roles, tokenizer)


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(*calls, content=None):
    """The assistant's message, from each call's name and arguments. Its ids are c0, c1 and so on."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": f"c{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": listed}
